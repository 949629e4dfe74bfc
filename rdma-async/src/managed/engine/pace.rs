//! How many bytes to leave with the device at once.
//!
//! A control record cannot pass what has been posted. So that must drain soon even on a slow link, and yet fill a fast one.

use std::time::{Duration, Instant};

use super::settings::Settings;

const FIRST: usize = 128 << 10;
const LEAST: usize = 8 << 10;
/// Half of this is the longest receive.
const MOST: usize = 8 << 20;

/// The most by which one sample widens the window. A short one says little about the link's speed.
const STEP: usize = 8;

pub(crate) struct Pace {
    window: usize,
    in_flight: usize,
    sample: Option<Sample>,
    /// How long a full window should take to drain.
    target: Duration,
}

/// The timing of what was in flight at one moment.
struct Sample {
    start: Instant,
    bytes: usize,
    left: usize,
}

impl Pace {
    pub(crate) fn new(settings: &Settings) -> Self {
        let patience = settings.keep_alive.unwrap_or(Duration::MAX).min(settings.timeout);
        Self {
            window: FIRST,
            in_flight: 0,
            sample: None,
            target: (patience / 8).min(Duration::from_millis(250)),
        }
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.in_flight < self.window
    }

    pub(crate) fn room(&self) -> usize {
        self.window.saturating_sub(self.in_flight)
    }

    /// The most bytes for one request. It is a power of two.
    #[inline]
    pub(crate) fn piece(&self) -> usize {
        self.window / 2
    }

    /// Notes a request, and tells whether it must be signalled because it is timed.
    #[inline]
    pub(crate) fn on_post(&mut self, len: usize, now: impl FnOnce() -> Instant) -> bool {
        self.in_flight += len;
        let starts = self.in_flight >= self.piece() && self.sample.is_none();
        if starts {
            self.sample = Some(Sample { start: now(), bytes: self.in_flight, left: self.in_flight });
        }
        starts
    }

    #[inline]
    pub(crate) fn on_completion(&mut self, len: usize, now: impl FnOnce() -> Instant) {
        self.in_flight -= len;
        let Some(sample) = &mut self.sample else { return };
        sample.left = sample.left.saturating_sub(len);
        if sample.left == 0 {
            let fitting = sample.bytes as f64 * self.target.div_duration_f64(now() - sample.start);
            self.window = 1 << (fitting as usize).clamp(LEAST, MOST.min(STEP * self.window)).ilog2();
            self.sample = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The window after a link of so many bytes a second has been kept full for a while.
    fn settled(rate: f64, first: usize) -> usize {
        let mut pace = Pace { window: first, in_flight: 0, sample: None, target: Duration::from_millis(250) };
        let mut now = Instant::now();
        for _ in 0..10 {
            let len = pace.piece();
            assert!(pace.on_post(len, || now));
            now += Duration::from_secs_f64(len as f64 / rate);
            pace.on_completion(len, || now);
        }
        pace.window
    }

    #[test]
    fn the_window_follows_the_links_speed_within_its_bounds() {
        assert_eq!(settled(50e9, FIRST), MOST);
        assert_eq!(settled(2.5e6, FIRST), 512 << 10);
        assert_eq!(settled(2.5e6, MOST), 512 << 10);
        assert_eq!(settled(1e3, FIRST), LEAST);
    }
}
