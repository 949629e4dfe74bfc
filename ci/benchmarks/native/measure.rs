//! Timing rows in turns, and counting what they ask of the device.

use std::collections::HashMap;
use std::slice;
use std::time::{Duration, Instant};

use crate::row::{Row, Workload};
use crate::{census, device, usage};

/// A run does a multiple of this many operations by default, so batches, tasks and threads divide it evenly.
pub const UNIT: u64 = 128;

/// The operations in a sample, by default. They take far less than a time slice, so most samples are undisturbed.
pub const SAMPLE: u64 = 64 * UNIT;

const TIME_FOR_EACH_ROW: Duration = Duration::from_secs(1);
const TIME_FOR_PROFILE: Duration = Duration::from_secs(5);
const SAMPLES_ON_LINK: usize = 3;
/// Rows are warm once they have registered nothing for this long. One registration on the link takes less.
const SETTLED_AFTER: Duration = Duration::from_millis(300);
const LONGEST_WARM_UP: Duration = Duration::from_secs(5);

/// What one operation cost.
#[derive(Clone, Copy)]
pub struct Figure {
    /// The fifth percentile of the samples, since other work on the machine can only add time.
    pub nanoseconds: f64,
    pub median: f64,
    pub doorbells: f64,
    pub entries: f64,
    pub interrupts: f64,
    pub registrations: f64,
    pub instructions: Option<f64>,
    pub atomics: Option<f64>,
}

/// Takes one sample of each row after another, so that a noisy moment hits all alike.
///
/// Counting instructions takes several seconds for a row, because each one traps.
pub fn in_turns(rows: &[&Row], count_instructions: bool) -> HashMap<&'static str, Figure> {
    let mut samplers: Vec<_> = rows.iter().map(|row| Sampler::new(row)).collect();
    warm_up(&mut samplers);
    let end = Instant::now() + TIME_FOR_EACH_ROW * rows.len() as u32;
    while Instant::now() < end {
        // A row inherits the caches and predictors of the one before, so that one should vary.
        fastrand::shuffle(&mut samplers);
        samplers.iter_mut().for_each(Sampler::sample);
    }
    samplers.into_iter().map(|sampler| (sampler.row.name, sampler.finish(count_instructions))).collect()
}

/// Measures rows on the link. A sample there is long, so each row has only a few, and its figure is the best.
pub fn one_by_one(rows: &[&Row]) -> HashMap<&'static str, Figure> {
    let measure = |row| {
        let mut sampler = Sampler::warm(row);
        for _ in 0..SAMPLES_ON_LINK {
            sampler.sample();
        }
        sampler.finish(false)
    };
    rows.iter().map(|row| (row.name, measure(row))).collect()
}

/// What one operation of a row of rails took of the whole process.
pub struct Usage {
    pub figure: Figure,
    /// The least of the samples, since other work on the machine can only add time.
    pub cpu_nanoseconds: f64,
    pub allocations: f64,
}

/// As [`one_by_one`], with more samples, since CPU time varies more than a link's.
pub fn with_usage(rows: &[&Row]) -> HashMap<&'static str, Usage> {
    const SAMPLES: usize = 9;
    let measure = |row: &Row| {
        let mut sampler = Sampler::warm(row);
        let mut usages = [(); SAMPLES].map(|()| usage::of(|| sampler.sample()));
        usages.sort_unstable();
        let allocations = usages.iter().map(|usage| usage.1).sum::<u64>() as f64 / SAMPLES as f64;
        Usage {
            figure: sampler.finish(false),
            cpu_nanoseconds: usages[0].0.as_nanos() as f64 / row.sample as f64,
            allocations: allocations / row.sample as f64,
        }
    };
    rows.iter().map(|row| (row.name, measure(row))).collect()
}

/// Runs one row and nothing else, for a profiler.
pub fn repeat(row: &Row) {
    let (mut sampler, end) = (Sampler::warm(row), Instant::now() + TIME_FOR_PROFILE);
    while Instant::now() < end {
        sampler.sample();
    }
    println!("{}: {:.1} ns", row.name, sampler.percentile(5));
}

/// Fills pools, grows tables, and lets managed connections grow their receives, which they do in the background.
///
/// The rows take turns here too, since a connection that is left quiet gives those receives back.
fn warm_up(samplers: &mut [Sampler]) {
    let start = Instant::now();
    let mut last_registration = start;
    while last_registration.elapsed() < SETTLED_AFTER && start.elapsed() < LONGEST_WARM_UP {
        for sampler in &mut *samplers {
            let (_, counts) = device::count(|| (sampler.workload)(sampler.row.sample));
            if counts.registrations > 0 {
                last_registration = Instant::now();
            }
        }
    }
}

struct Sampler<'a> {
    row: &'a Row,
    workload: Workload,
    times: Vec<Duration>,
    counts: device::Counts,
}

impl<'a> Sampler<'a> {
    fn new(row: &'a Row) -> Self {
        let workload = device::with_costs(row.costs, &row.prepare);
        Self { row, workload, times: Vec::new(), counts: device::Counts::default() }
    }

    fn warm(row: &'a Row) -> Self {
        let mut sampler = Self::new(row);
        warm_up(slice::from_mut(&mut sampler));
        sampler
    }

    fn sample(&mut self) {
        if self.row.lead_in > 0 {
            (self.workload)(self.row.lead_in);
        }
        let (time, counts) = device::count(|| (self.workload)(self.row.sample));
        let expected = if self.row.posts_looped { self.row.sample } else { 0 };
        assert_eq!(counts.looped_requests, expected, "{} posted the wrong number of requests", self.row.name);
        self.times.push(time);
        self.counts += counts;
    }

    fn percentile(&mut self, percent: usize) -> f64 {
        self.times.sort_unstable();
        self.times[self.times.len() * percent / 100].as_nanos() as f64 / self.row.sample as f64
    }

    fn finish(mut self, count_instructions: bool) -> Figure {
        let operations = (self.times.len() as u64 * self.row.sample) as f64;
        let can_count = count_instructions && self.row.can_be_counted;
        let (instructions, atomics) = can_count.then(|| self.instructions_and_atomics()).flatten().unzip();
        Figure {
            nanoseconds: self.percentile(5),
            median: self.percentile(50),
            doorbells: self.counts.doorbells as f64 / operations,
            entries: self.counts.entries as f64 / operations,
            interrupts: self.counts.interrupts as f64 / operations,
            registrations: self.counts.registrations as f64 / operations,
            instructions,
            atomics,
        }
    }

    /// The difference between two runs leaves out what starting and ending one costs.
    fn instructions_and_atomics(&mut self) -> Option<(f64, f64)> {
        // The allocator tidies up at the first request of a new size, which must not be counted.
        for count in [UNIT, 2 * UNIT] {
            (self.workload)(count);
        }
        let short = census::take(|| _ = (self.workload)(UNIT))?;
        let long = census::take(|| _ = (self.workload)(2 * UNIT))?;
        let each = |short, long| (long as f64 - short as f64) / UNIT as f64;
        Some((each(short.instructions, long.instructions), each(short.atomics, long.atomics)))
    }
}
