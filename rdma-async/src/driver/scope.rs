//! What a pair works with, beside its own fields.

use std::sync::{Arc, Weak};

use rdma_core_safe::internal::Erased;
use rdma_core_safe::{BufferPool, QueuePairKey, Queues};

use super::refill::Refill;
use super::table::Table;
use crate::wake::Wakeups;

pub(crate) struct Scope<'a> {
    pub(super) queues: &'a mut Queues,
    pub(super) common: &'a mut Common,
    pub(super) wakeups: &'a mut Wakeups,
}

/// What all of a driver's pairs share.
pub(super) struct Common {
    pub(super) table: Table,
    /// The shared receive queue's.
    pub(super) refill: Option<Refill>,
    /// The pairs in whose lines something may be able to move, after the current poll.
    pub(super) unblocked: Vec<usize>,
    /// The pairs that have a message which a woken reader has yet to take; see `readers.rs`.
    pub(super) unclaimed: Vec<usize>,
    /// How many things a completion can give the driver to post, whoever waits: one for each pair with something in its
    /// line, and one for each that needs its receives posted again although nobody reads them.
    pub(super) duties: usize,
    /// Whether the last poll emptied the completion queue.
    pub(super) is_emptied: bool,
    worker: Weak<dyn Worker>,
}

/// Names a pair for a job. Another pair may have its index by then, but never its queue pair's key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PairId {
    pub(super) index: usize,
    pub(super) key: QueuePairKey<Erased>,
}

/// Slow work for a pair.
pub(super) enum Job {
    /// Grows the pool for a pair's receives, or with no pair, for the shared ones.
    Grow(Option<PairId>),
    /// Copies borrowed bytes to a pool that had no idle buffer for them.
    Pin(PairId, BufferPool, Arc<[u8]>),
}

/// The driver, as that which starts jobs in the background.
pub(super) trait Worker: Send + Sync {
    fn start(self: Arc<Self>, job: Job);
}

impl Common {
    pub(super) fn new(refill: Option<Refill>, worker: Weak<dyn Worker>) -> Self {
        Self {
            table: Table::default(),
            refill,
            unblocked: Vec::new(),
            unclaimed: Vec::new(),
            duties: 0,
            is_emptied: false,
            worker,
        }
    }
}

impl Scope<'_> {
    #[inline]
    pub(super) fn reborrow(&mut self) -> Scope<'_> {
        Scope { queues: self.queues, common: self.common, wakeups: self.wakeups }
    }

    /// Starts a job, once the lock is released.
    #[cold]
    pub(super) fn start(&mut self, job: Job) {
        let worker = self.common.worker.clone();
        self.wakeups.run(move || {
            if let Some(worker) = worker.upgrade() {
                worker.start(job);
            }
        });
    }
}
