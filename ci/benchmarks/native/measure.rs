//! Timing rows in turns, and counting what they ask of the device.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::row::{Row, Workload};
use crate::{census, device};

/// Every run does a multiple of this many operations, so batches, tasks and threads divide it evenly.
pub const UNIT: u64 = 128;

/// The operations in a sample. They take far less than a time slice, so most samples are undisturbed.
const SAMPLE: u64 = 64 * UNIT;

const TIME_FOR_EACH_ROW: Duration = Duration::from_secs(1);
const TIME_FOR_PROFILE: Duration = Duration::from_secs(5);

/// What one operation cost.
#[derive(Clone, Copy)]
pub struct Figure {
    /// The fifth percentile of the samples, since other work on the machine can only add time.
    pub nanoseconds: f64,
    pub median: f64,
    pub doorbells: f64,
    pub entries: f64,
    pub has_registered: bool,
    pub instructions: Option<f64>,
    pub atomics: Option<f64>,
}

/// Takes one sample of each row after another, so that a noisy moment hits all alike.
///
/// Counting instructions takes several seconds for a row, because each one traps.
pub fn in_turns(rows: &[&Row], count_instructions: bool) -> HashMap<&'static str, Figure> {
    let mut samplers: Vec<_> = rows.iter().map(|row| Sampler::new(row)).collect();
    let end = Instant::now() + TIME_FOR_EACH_ROW * rows.len() as u32;
    while Instant::now() < end {
        // A row inherits the caches and predictors of the one before, so that one should vary.
        fastrand::shuffle(&mut samplers);
        samplers.iter_mut().for_each(Sampler::sample);
    }
    samplers.into_iter().map(|sampler| (sampler.row.name, sampler.finish(count_instructions))).collect()
}

/// Runs one row and nothing else, for a profiler.
pub fn repeat(row: &Row) {
    let (mut sampler, end) = (Sampler::new(row), Instant::now() + TIME_FOR_PROFILE);
    while Instant::now() < end {
        sampler.sample();
    }
    println!("{}: {:.1} ns", row.name, sampler.percentile(5));
}

struct Sampler<'a> {
    row: &'a Row,
    workload: Workload,
    times: Vec<Duration>,
    counts: device::Counts,
}

impl<'a> Sampler<'a> {
    fn new(row: &'a Row) -> Self {
        let mut workload = (row.prepare)();
        // This fills pools and grows tables.
        workload(2 * SAMPLE);
        Self { row, workload, times: Vec::new(), counts: device::Counts::default() }
    }

    fn sample(&mut self) {
        let (time, counts) = device::count(|| (self.workload)(SAMPLE));
        let expected = if self.row.posts { SAMPLE } else { 0 };
        assert_eq!(counts.requests, expected, "{} posted the wrong number of requests", self.row.name);
        self.times.push(time);
        self.counts += counts;
    }

    fn percentile(&mut self, percent: usize) -> f64 {
        self.times.sort_unstable();
        self.times[self.times.len() * percent / 100].as_nanos() as f64 / SAMPLE as f64
    }

    fn finish(mut self, count_instructions: bool) -> Figure {
        let operations = (self.times.len() as u64 * SAMPLE) as f64;
        let can_count = count_instructions && self.row.is_single_threaded;
        let (instructions, atomics) = can_count.then(|| self.instructions_and_atomics()).flatten().unzip();
        Figure {
            nanoseconds: self.percentile(5),
            median: self.percentile(50),
            doorbells: self.counts.doorbells as f64 / operations,
            entries: self.counts.entries as f64 / operations,
            has_registered: self.counts.registrations != 0,
            instructions,
            atomics,
        }
    }

    /// The difference between two runs leaves out what starting and ending one costs.
    fn instructions_and_atomics(&mut self) -> Option<(f64, f64)> {
        let short = census::take(|| _ = (self.workload)(UNIT))?;
        let long = census::take(|| _ = (self.workload)(2 * UNIT))?;
        let each = |short, long| (long as f64 - short as f64) / UNIT as f64;
        Some((each(short.instructions, long.instructions), each(short.atomics, long.atomics)))
    }
}
