//! What a row of the table is made of.

use std::time::{Duration, Instant};

use crate::device::Costs;
use crate::link::SLOWDOWN;
use crate::measure::SAMPLE;
use crate::messages::BURST;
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
    /// The least percentage of the link to fill.
    ShareAtLeast(f64),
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
    /// The most doorbells that an operation may take.
    pub most_doorbells: Option<f64>,
    /// Whether it must cause no interrupt.
    pub forbids_interrupts: bool,
    /// The operations that run just before each sample, and are neither timed nor counted.
    pub lead_in: u64,
    /// Whether looped queue pairs must see one request for each operation, or else none.
    pub posts_looped: bool,
    /// Whether stepping through it gives a count of instructions that means something.
    pub can_be_counted: bool,
    /// The operations in a sample.
    pub sample: u64,
    pub costs: Costs,
    /// The bytes of one operation, if the row's figure is its share of the link.
    pub len_on_link: Option<usize>,
    /// In the table of rails, the row whose CPU time it is compared with.
    pub cpu_reference: Option<&'static str>,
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
        Self {
            name,
            work,
            prepare,
            reference: None,
            target: Target::Unset,
            less: None,
            most_doorbells: None,
            forbids_interrupts: false,
            lead_in: 0,
            posts_looped: true,
            can_be_counted: true,
            sample: SAMPLE,
            costs: Costs::default(),
            len_on_link: None,
            cpu_reference: None,
        }
    }

    /// Its queue pairs are connected to each other, and none is looped.
    ///
    /// A managed connection arms its queue while other rows have their turn. The lead-in takes that interrupt.
    pub fn between_peers<W: FnMut(u64) + 'static>(
        name: &'static str,
        work: &'static str,
        prepare: fn() -> W,
    ) -> Self {
        Self { posts_looped: false, lead_in: BURST, ..Self::new(name, work, prepare) }
    }

    /// Each operation moves `len` bytes over the link.
    pub fn on_link<W: FnMut(u64) + 'static>(
        name: &'static str,
        work: &'static str,
        len: usize,
        prepare: fn() -> W,
    ) -> Self {
        // A sample lasts for 30 round trips or more, since the link is idle for one at its ends.
        let sample = ((8 << 20) / len).max(16) as u64;
        let costs = Costs { slowdown: SLOWDOWN, ..Costs::default() };
        Self { sample, costs, lead_in: 0, len_on_link: Some(len), ..Self::between_peers(name, work, prepare) }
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
        Self { prepare: on_both, can_be_counted: false, ..Self::new(name, work, prepare) }
    }

    pub fn against(self, reference: &'static str, target: Target) -> Self {
        Self { reference: Some(reference), target, ..self }
    }

    pub fn less(self, other: &'static str) -> Self {
        Self { less: Some(other), ..self }
    }

    pub fn posting_nothing(self) -> Self {
        Self { posts_looped: false, ..self }
    }

    /// Its instructions are not counted, since most would be those of the busy wait.
    pub fn with_doorbell_ns(self, doorbell_ns: u32) -> Self {
        Self { costs: Costs { doorbell_ns, ..self.costs }, can_be_counted: false, ..self }
    }

    pub fn slowed(self, slowdown: u32) -> Self {
        Self { costs: Costs { slowdown, ..self.costs }, ..self }
    }

    pub fn doorbells_at_most(self, most: f64) -> Self {
        Self { most_doorbells: Some(most), ..self }
    }

    pub fn with_no_interrupts(self) -> Self {
        Self { forbids_interrupts: true, ..self }
    }

    /// For a row that moves many bytes. Its instructions are not counted, since a copy can trap at each byte.
    pub fn in_samples_of(self, sample: u64) -> Self {
        Self { sample, can_be_counted: false, ..self }
    }

    /// Puts it in the table of rails. The device copies no page, so that CPU time is the library's and the kernel's.
    pub fn beside(self, cpu_reference: &'static str) -> Self {
        Self { cpu_reference: Some(cpu_reference), costs: Costs { skips_copies: true, ..self.costs }, ..self }
    }

    pub fn filling_at_least(self, percent: f64) -> Self {
        Self { target: Target::ShareAtLeast(percent), ..self }
    }
}
