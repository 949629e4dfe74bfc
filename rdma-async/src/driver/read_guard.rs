//! Keeping READs clear of two faults in Soft-RoCE, by holding them back.
//!
//! - If packets are reordered while a READ of several packets follows an unacknowledged SEND or WRITE,
//!   its completer can take a later packet for a first, and fail the queue pair. Waiting until all
//!   before it is done makes that rare.
//! - A fenced request that must be repeated waits for ever for any READ or atomic that follows it.

use rdma_core_safe::transport::Transport;
use rdma_core_safe::{Operation, Request};

/// The longest READ that is one packet at any MTU.
const ONE_PACKET: usize = 256;

/// What one lane has posted since it last had nothing outstanding.
#[derive(Clone, Copy)]
pub(super) struct ReadGuard {
    is_needed: bool,
    only_reads: bool,
    /// How many were posted after the newest fenced one.
    since_fence: usize,
    /// Whether the newest may be unsignalled, so that waiting for it needs a further request.
    pub(super) ends_quietly: bool,
}

impl ReadGuard {
    pub(super) fn new(is_needed: bool) -> Self {
        Self { is_needed, only_reads: true, since_fence: usize::MAX, ends_quietly: false }
    }

    /// Whether `request` may follow the `posted` ones that are outstanding.
    #[inline(always)]
    pub(super) fn admits<T: Transport>(self, request: &Request<'_, T>, posted: usize) -> bool {
        if posted == 0 || !self.is_needed {
            return true;
        }
        match request.operation() {
            Operation::Read => {
                !self.has_fence(posted) && (self.only_reads || request.payload_len() <= ONE_PACKET)
            }
            Operation::CompareAndSwap | Operation::FetchAndAdd => !self.has_fence(posted),
            _ => true,
        }
    }

    /// Whether a request that it holds back needs a marker, which is a READ itself.
    pub(super) fn wants_marker(self, posted: usize) -> bool {
        self.ends_quietly && !self.has_fence(posted)
    }

    fn has_fence(self, posted: usize) -> bool {
        posted > self.since_fence
    }

    /// Notes a request that follows the `posted` ones. A fenced one must be signalled.
    #[inline(always)]
    pub(super) fn note(&mut self, (operation, fenced): (Operation, bool), posted: usize, quiet: bool) {
        self.only_reads = (self.only_reads || posted == 0) && operation == Operation::Read;
        self.since_fence = if fenced { 0 } else { self.since_fence.saturating_add(1) };
        self.ends_quietly = quiet;
    }
}
