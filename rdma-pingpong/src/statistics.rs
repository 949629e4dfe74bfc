//! Round-trip times.

use std::time::Duration;

use hdrhistogram::Histogram;

/// Recording allocates nothing, unless every time is kept.
pub(crate) struct Statistics {
    nanoseconds: Histogram<u64>,
    max: u64,
    each: Option<Vec<u64>>,
}

/// The round trips that took from `from` up to but not including `to` nanoseconds.
#[derive(Debug, PartialEq)]
pub(crate) struct Bucket {
    pub(crate) from: u64,
    pub(crate) to: u64,
    pub(crate) count: u64,
}

impl Statistics {
    pub(crate) fn new(keep_each: bool) -> Self {
        // The histogram reaches to 13 days, which is above the longest timeout.
        let nanoseconds = Histogram::new_with_max(1 << 50, 3).expect("the bounds are valid");
        Self { nanoseconds, max: 0, each: keep_each.then(Vec::new) }
    }

    #[inline]
    pub(crate) fn record(&mut self, time: Duration) {
        let time = time.as_nanos() as u64;
        self.nanoseconds.saturating_record(time);
        self.max = self.max.max(time);
        if let Some(each) = &mut self.each {
            each.push(time);
        }
    }

    /// The p50 and p99, to three digits, and the exact maximum, in nanoseconds.
    pub(crate) fn percentiles(&self) -> Option<[u64; 3]> {
        let at = |quantile| self.nanoseconds.value_at_quantile(quantile).min(self.max);
        (!self.nanoseconds.is_empty()).then(|| [at(0.5), at(0.99), self.max])
    }

    pub(crate) fn each(&self) -> Option<&[u64]> {
        self.each.as_deref()
    }

    /// Four buckets to each doubling, from the quickest round trip to the slowest.
    pub(crate) fn buckets(&self) -> Vec<Bucket> {
        let width = |time: u64| 1 << time.max(4).ilog2() >> 2;
        let quickest = self.nanoseconds.min();
        let mut from = quickest - quickest % width(quickest);
        let mut buckets = Vec::new();
        while !self.nanoseconds.is_empty() && from <= self.nanoseconds.max() {
            let to = from + width(from);
            buckets.push(Bucket { from, to, count: self.nanoseconds.count_between(from, to - 1) });
            from = to;
        }
        buckets
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(times: impl IntoIterator<Item = u64>) -> Statistics {
        let mut statistics = Statistics::new(false);
        for time in times {
            statistics.record(Duration::from_nanos(time));
        }
        statistics
    }

    #[test]
    fn percentiles_are_ranks_and_never_exceed_the_maximum() {
        assert_eq!(of(1..=1000).percentiles(), Some([500, 990, 1000]));
        assert_eq!(of([1_234_567]).percentiles(), Some([1_234_567; 3]));
        assert_eq!(of([]).percentiles(), None);
    }

    #[test]
    fn buckets_hold_each_time_once() {
        let bucket = |from, to, count| Bucket { from, to, count };
        let expected = [bucket(896, 1024, 2), bucket(1024, 1280, 0), bucket(1280, 1536, 1)];
        assert_eq!(of([1000, 1023, 1280]).buckets(), expected);
        assert_eq!(of([]).buckets(), []);
        let spread = of((0..50).map(|power| 1 << power).chain([0]));
        assert_eq!(spread.buckets().iter().map(|bucket| bucket.count).sum::<u64>(), 51);
    }
}
