//! All that the driver's lock covers, beside the queues themselves.

use std::task::Waker;

use rdma_core_safe::{Error, Queues};
use slab::Slab;

use super::counters::Counters;
use super::pair::Pair;
use super::receive_queue::{Refill, SharedReceives};
use super::routes::Routes;
use super::send_queue::Parked;
use super::sleep::Sleep;
use super::transfers::Transfers;
use crate::clock::Alarm;
use crate::lists::Lists;
use crate::wake::Wakeups;

#[derive(Default)]
pub(super) struct State {
    pub(super) pairs: Slab<Pair>,
    pub(super) tables: Tables,
    pub(super) routes: Routes,
    pub(super) sleep: Sleep,
    /// Whether the last poll emptied the completion queue.
    pub(super) is_emptied: bool,
    /// Set while a pair has a message that a woken reader has yet to take; see `readers.rs`.
    pub(super) alarm: Option<Alarm>,
    /// Set while a spinning task stands in for the reactor.
    pub(super) spin_alarm: Option<Alarm>,
    /// How often that may still go off before the last task that spun is taken to have left.
    pub(super) spin_grace: u8,
    /// Why the completion queue is unusable.
    pub(super) failure: Option<Error>,
}

/// What all pairs share.
#[derive(Default)]
pub(super) struct Tables {
    pub(super) transfers: Transfers,
    pub(super) parked: Lists<Parked>,
    /// The wakers of those who wait for a message, or for all sends to be delivered.
    pub(super) waiters: Lists<Waker>,
    pub(super) counters: Counters,
    pub(super) shared: Option<SharedReceives>,
    /// The pairs whose parked requests may have got room in the current poll.
    pub(super) unblocked: Vec<usize>,
    /// The pairs that the alarm is for.
    pub(super) unclaimed: Vec<usize>,
    /// How many pairs need receives posted again although nobody reads them.
    pub(super) self_serving: usize,
}

/// What a pair works with, beside its own fields.
pub(super) struct Scope<'a> {
    pub(super) queues: &'a mut Queues,
    pub(super) tables: &'a mut Tables,
    pub(super) wakeups: &'a mut Wakeups,
}

impl State {
    pub(super) fn new(shared: Option<Refill>) -> Self {
        let tables = Tables { shared: shared.map(SharedReceives::new), ..Tables::default() };
        Self { tables, ..Self::default() }
    }

    /// Whether anything depends on the next completion being noticed. It is derived from where the wakers are
    /// kept, so it cannot drift.
    #[inline]
    pub(super) fn has_sleepers(&self) -> bool {
        let Tables { transfers, waiters, counters, .. } = &self.tables;
        let has_waiters = transfers.has_sleepers() || !waiters.is_empty() || !counters.is_empty();
        (has_waiters || self.has_duties() && self.spin_grace == 0) && self.failure.is_none()
    }

    /// Whether a completion can give the driver something to post, whoever waits.
    #[inline]
    pub(super) fn has_duties(&self) -> bool {
        !self.tables.parked.is_empty() || self.tables.self_serving != 0
    }
}
