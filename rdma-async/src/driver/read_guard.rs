//! Keeping long READs clear of a fault in Soft-RoCE.
//!
//! If packets are reordered while a READ of several packets follows an unacknowledged SEND or WRITE,
//! its completer can take a later packet for a first. It then fails the queue pair, but reports the
//! half-filled READ as a success. So on that device, such a READ waits until all before it is done.

use rdma_core_safe::transport::Transport;
use rdma_core_safe::{Operation, Request};

/// The longest READ that is one packet at any MTU.
const ONE_PACKET: usize = 256;

/// What one lane has posted since it last had nothing outstanding.
#[derive(Clone, Copy)]
pub(super) struct ReadGuard {
    is_needed: bool,
    only_reads: bool,
    /// Whether the newest may be unsignalled, so that waiting for it needs a further request.
    pub(super) ends_quietly: bool,
}

impl ReadGuard {
    pub(super) fn new(is_needed: bool) -> Self {
        Self { is_needed, only_reads: true, ends_quietly: false }
    }

    /// Whether `request` may follow the `posted` ones that are outstanding.
    #[inline(always)]
    pub(super) fn admits<T: Transport>(self, request: &Request<'_, T>, posted: usize) -> bool {
        request.operation() != Operation::Read
            || posted == 0
            || self.only_reads
            || !self.is_needed
            || request.payload_len() <= ONE_PACKET
    }

    /// Notes a request that follows the `posted` ones.
    #[inline(always)]
    pub(super) fn note(&mut self, operation: Operation, posted: usize, quiet: bool) {
        self.only_reads = (self.only_reads || posted == 0) && operation == Operation::Read;
        self.ends_quietly = quiet;
    }
}
