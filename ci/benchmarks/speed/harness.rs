//! Running workloads under criterion, and keeping their figures.
//!
//! A workload is a closure that does so many turns. It is made only if the filter selects it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode};

use crate::{c, counting};

/// What one operation cost.
#[derive(Clone, Copy, Default)]
pub struct Figure {
    /// Nanoseconds, which under `--icount` are instructions; or bytes.
    pub cost: f64,
    pub allocations: Option<f64>,
}

pub struct Harness {
    criterion: Criterion,
    pub figures: HashMap<String, Figure>,
}

impl Harness {
    pub fn new() -> Self {
        Self { criterion: Criterion::default().configure_from_args(), figures: HashMap::new() }
    }

    /// As [`rust`](Self::rust), if there is a C baseline.
    pub fn c<W: FnMut(u64)>(&mut self, name: &str, operations: usize, prepare: impl FnOnce() -> W) {
        if c::is_available() {
            self.rust(name, operations, prepare);
        }
    }

    /// Measures a workload that does so many `operations` in each turn.
    pub fn rust<W: FnMut(u64)>(&mut self, name: &str, operations: usize, prepare: impl FnOnce() -> W) {
        // Enough to fill pools and to grow tables.
        let few = match operations {
            ..=64 if name.contains("large/") => 8,
            ..=64 => 64,
            _ => 1,
        };
        let (mut prepare, mut prepared) = (Some(prepare), None);
        let (mut turns, mut total) = (0, Duration::ZERO);
        let (group, function) = name.split_once('/').unwrap();
        let mut group = self.criterion.benchmark_group(group);
        group.sampling_mode(SamplingMode::Flat).bench_function(function, |bencher| {
            let workload = prepared.get_or_insert_with(|| {
                let mut workload = prepare.take().unwrap()();
                workload(few);
                workload
            });
            bencher.iter_custom(|count| {
                let start = Instant::now();
                workload(count);
                let elapsed = start.elapsed();
                (turns, total) = (turns + count, total + elapsed);
                elapsed / operations as u32
            });
        });
        group.finish();
        let Some(mut workload) = prepared else { return };
        let each = |sum: f64, turns: u64| sum / (turns * operations as u64) as f64;
        let mut figure = Figure { cost: each(total.as_nanos() as f64, turns), ..Figure::default() };

        // The difference between two runs leaves out what starting and ending one costs.
        let [short, long] = [few, 5 * few].map(|count| {
            let before = counting::process_allocations();
            workload(count);
            (counting::process_allocations() - before) as u64
        });
        figure.allocations = Some(each(long.saturating_sub(short) as f64, 4 * few));
        self.figures.insert(name.into(), figure);
    }

    /// Keeps a figure that criterion cannot take, unless a filter is given and does not occur in `name`.
    pub fn other(&mut self, name: &str, measure: impl FnOnce() -> f64) {
        let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
        if filter.is_none_or(|filter| format!("^{name}").contains(&filter)) {
            self.figures.insert(name.into(), Figure { cost: measure(), ..Figure::default() });
        }
    }
}
