//! The results of a run, as text or JSON.

use std::time::Duration;

use serde_json::{Value, json};

use crate::common::Common;
use crate::failure::{Result, say};
use crate::statistics::Statistics;

const BAR_WIDTH: u64 = 40;

pub(crate) struct Report {
    pub(crate) size: usize,
    /// The payload of one round trip, in both directions together.
    pub(crate) bytes_per_iter: u64,
    pub(crate) elapsed: Duration,
    pub(crate) statistics: Statistics,
}

fn micros(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

impl Report {
    /// `object` holds the JSON fields that are the program's own.
    pub(crate) fn print(&self, common: &Common, mut object: Value) -> Result<()> {
        let iters = common.iters;
        let seconds = self.elapsed.as_secs_f64();
        let bytes = self.bytes_per_iter * u64::from(iters);
        let mbit_per_sec = bytes as f64 * 8e-6 / seconds;
        let usec_per_iter = seconds * 1e6 / f64::from(iters);
        let percentiles = self.statistics.percentiles().map(|times| times.map(micros));
        if common.json {
            object["size"] = json!(self.size);
            object["iters"] = json!(iters);
            object["bytes"] = json!(bytes);
            object["seconds"] = json!(seconds);
            object["mbit_per_sec"] = json!(mbit_per_sec);
            object["usec_per_iter"] = json!(usec_per_iter);
            for (index, name) in ["p50_usec", "p99_usec", "max_usec"].into_iter().enumerate() {
                object[name] = json!(percentiles.map(|times| times[index]));
            }
            if common.histogram {
                object["histogram"] = self.histogram_json();
            }
            if let Some(each) = self.statistics.each() {
                object["each_nsec"] = json!(each);
            }
            return say(object);
        }
        if let Some(times) = self.statistics.each() {
            times.iter().try_for_each(say)?;
        }
        say(format_args!("{bytes} bytes in {seconds:.2} seconds = {mbit_per_sec:.2} Mbit/sec"))?;
        say(format_args!("{iters} iters in {seconds:.2} seconds = {usec_per_iter:.2} usec/iter"))?;
        if let Some([p50, p99, max]) = percentiles {
            say(format_args!("round trip: p50 {p50:.2} usec, p99 {p99:.2} usec, max {max:.2} usec"))?;
        }
        if common.histogram { self.print_histogram() } else { Ok(()) }
    }

    fn histogram_json(&self) -> Value {
        let buckets = self.statistics.buckets().into_iter();
        buckets
            .map(|b| json!({"from_usec": micros(b.from), "to_usec": micros(b.to), "count": b.count}))
            .collect()
    }

    fn print_histogram(&self) -> Result<()> {
        let buckets = self.statistics.buckets();
        let most = buckets.iter().map(|bucket| bucket.count).max().unwrap_or(1);
        say(format_args!("{:>12} {:>12} {:>10}", "from usec", "to usec", "count"))?;
        buckets.iter().try_for_each(|bucket| {
            let bar = "#".repeat((bucket.count * BAR_WIDTH).div_ceil(most) as usize);
            let from = micros(bucket.from);
            let to = micros(bucket.to);
            let count = bucket.count;
            say(format!("{from:12.2} {to:12.2} {count:10} {bar}").trim_end())
        })
    }
}
