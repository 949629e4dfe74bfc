//! What a row of the table is made of.

use std::time::{Duration, Instant};

use crate::threads::Pair;

/// Does so many operations, and returns how long they took.
pub type Workload = Box<dyn FnMut(u64) -> Duration>;

/// How a row is compared with its reference.
#[derive(Clone, Copy)]
pub enum Target {
    /// By time, with no limit.
    Unset,
    /// The most time that it may take, as a multiple of the reference's.
    AtMost(f64),
    /// The most instructions, for a row whose time is mostly that of cache misses.
    InstructionsAtMost(f64),
    /// By throughput, with no limit.
    Throughput,
    /// The least throughput, as a multiple of the reference's.
    ThroughputAtLeast(f64),
}

pub struct Row {
    /// What filters and other rows call it.
    pub name: &'static str,
    /// What the table calls it.
    pub work: &'static str,
    /// Called only if the row is selected.
    pub prepare: Box<dyn Fn() -> Workload>,
    pub reference: Option<&'static str>,
    pub target: Target,
    /// The row whose cost is subtracted before the comparison.
    pub less: Option<&'static str>,
    /// Whether the device must see one request for each operation, or else none.
    pub posts: bool,
    pub is_single_threaded: bool,
}

impl Row {
    pub fn new<W: FnMut(u64) + 'static>(name: &'static str, work: &'static str, prepare: fn() -> W) -> Self {
        let prepare = Box::new(move || -> Workload {
            let mut operations = prepare();
            Box::new(move |count| {
                let start = Instant::now();
                operations(count);
                start.elapsed()
            })
        });
        let (reference, target, less) = (None, Target::Unset, None);
        Self { name, work, prepare, reference, target, less, posts: true, is_single_threaded: true }
    }

    /// Two threads each call `prepare`, and do half of the operations at the same time.
    pub fn on_two_threads<W: FnMut(u64) + 'static>(
        name: &'static str,
        work: &'static str,
        prepare: fn() -> W,
    ) -> Self {
        let on_both = Box::new(move || -> Workload {
            let mut pair = Pair::new(prepare);
            Box::new(move |count| pair.run(count / 2))
        });
        Self { prepare: on_both, is_single_threaded: false, ..Self::new(name, work, prepare) }
    }

    pub fn against(self, reference: &'static str, target: Target) -> Self {
        Self { reference: Some(reference), target, ..self }
    }

    pub fn less(self, other: &'static str) -> Self {
        Self { less: Some(other), ..self }
    }

    pub fn posting_nothing(self) -> Self {
        Self { posts: false, ..self }
    }
}
