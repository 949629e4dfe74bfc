//! Keeping READs clear of two faults in Soft-RoCE, by holding them back.
//!
//! - If packets are reordered while a READ of several packets follows an unacknowledged SEND or WRITE,
//!   its completer can take a later packet for a first, and fail the queue pair. Waiting until all
//!   before it is done makes that rare.
//! - A fenced request that must be repeated waits for ever for any READ or atomic that follows it.

use rdma_core_safe::transport::Transport;
use rdma_core_safe::{Mtu, Operation, Request};

/// What the guard notes of a request, which posting consumes.
#[derive(Clone, Copy)]
pub(super) struct Verb {
    is_read: bool,
    is_fenced: bool,
}

impl Verb {
    pub(super) const MARKER: Self = Self { is_read: true, is_fenced: false };

    #[inline(always)]
    pub(super) fn of<T: Transport>(request: &Request<'_, T>) -> Self {
        Self { is_read: request.operation() == Operation::Read, is_fenced: request.is_fenced() }
    }
}

/// What one lane has posted since it last had nothing outstanding.
#[derive(Clone, Copy)]
pub(super) struct ReadGuard {
    is_needed: bool,
    only_reads: bool,
    /// How many were posted after the newest fenced one.
    since_fence: usize,
}

impl ReadGuard {
    pub(super) fn new(is_needed: bool) -> Self {
        Self { is_needed, only_reads: true, since_fence: usize::MAX }
    }

    /// Whether `request` may follow the `posted` ones that are outstanding.
    #[inline(always)]
    pub(super) fn admits<T: Transport>(self, request: &Request<'_, T>, posted: usize) -> bool {
        if posted == 0 || !self.is_needed {
            return true;
        }
        match request.operation() {
            Operation::Read => {
                !self.has_fence(posted) && (self.only_reads || request.payload_len() <= Mtu::MIN.bytes())
            }
            Operation::CompareAndSwap | Operation::FetchAndAdd => !self.has_fence(posted),
            _ => true,
        }
    }

    /// Whether a fenced request is among the `posted` ones.
    pub(super) fn has_fence(self, posted: usize) -> bool {
        posted > self.since_fence
    }

    /// Notes a request that follows the `posted` ones. A fenced one must be signalled.
    #[inline(always)]
    pub(super) fn note(&mut self, verb: Verb, posted: usize) {
        self.only_reads = (self.only_reads || posted == 0) && verb.is_read;
        self.since_fence = if verb.is_fenced { 0 } else { self.since_fence.saturating_add(1) };
    }
}
