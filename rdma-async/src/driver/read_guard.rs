//! Keeping READs clear of faults in the software devices, by holding them back. Soft-RoCE has two:
//!
//! - If packets are reordered while a READ of several packets follows an unacknowledged SEND or WRITE,
//!   its completer can take a later packet for a first, and fail the queue pair. Waiting until all
//!   before it is done makes that rare.
//! - A fenced request that must be repeated waits for ever for any READ or atomic that follows it.
//!
//! Soft-iWARP [stalls](Quirks::stalls_behind_reads) while a request waits inside it for READs, so such a request
//! waits here instead. On any iWARP device the guard also notes whether a READ has confirmed what was sent.

use rdma_core_safe::{Mtu, Operation, Quirks, Request};

/// What the guard needs to know of a request.
#[derive(Clone, Copy)]
pub(super) struct Verb {
    operation: Operation,
    /// Whether it can take several packets.
    is_long: bool,
    is_fenced: bool,
}

impl Verb {
    #[inline]
    pub(super) fn operation(self) -> Operation {
        self.operation
    }

    /// That of a batch's requests, which may be of any length.
    pub(super) fn of_batch(operation: Operation) -> Self {
        Self { operation, is_long: true, is_fenced: false }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn of<T>(request: &Request<'_, T>) -> Self {
        let operation = request.operation();
        let is_long = operation == Operation::Read && request.payload_len() > Mtu::MIN.bytes();
        Self { operation, is_long, is_fenced: request.is_fenced() }
    }
}

/// What one send queue has posted since it last had nothing outstanding.
pub(super) struct ReadGuard {
    is_needed: bool,
    only_reads: bool,
    /// How many were posted after the newest fenced one.
    since_fence: usize,
    iwarp: Option<Iwarp>,
}

struct Iwarp {
    stalls: bool,
    /// The most READs that the connection allows at once.
    read_depth: usize,
    /// Whether a SEND or WRITE was posted after the newest READ.
    is_unconfirmed: bool,
}

impl ReadGuard {
    pub(super) fn new(quirks: &Quirks) -> Self {
        let iwarp = Iwarp { stalls: quirks.stalls_behind_reads(), read_depth: 0, is_unconfirmed: false };
        let iwarp = Some(iwarp).filter(|_| quirks.sends_complete_before_delivery());
        let is_needed = quirks.reads_may_be_cut_short() || iwarp.is_some();
        Self { is_needed, only_reads: true, since_fence: usize::MAX, iwarp }
    }

    /// Takes the depth that the handshake settled, and returns the longest chain that it can then admit.
    pub(super) fn limit_reads(&mut self, depth: usize) -> usize {
        let Some(iwarp) = &mut self.iwarp else { return usize::MAX };
        iwarp.read_depth = depth;
        if iwarp.stalls { depth.div_ceil(2).max(1) } else { usize::MAX }
    }

    /// Whether only a further READ can show that the peer has all that was sent.
    pub(super) fn is_unconfirmed(&self) -> bool {
        self.iwarp.as_ref().is_some_and(|iwarp| iwarp.is_unconfirmed)
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.iwarp.is_some()
    }

    pub(super) fn can_read_on_iwarp(&self) -> bool {
        self.iwarp.as_ref().is_some_and(|iwarp| iwarp.read_depth != 0)
    }

    /// Takes back the note of a READ that was not posted after all.
    pub(super) fn forget_read(&mut self) {
        self.iwarp.iter_mut().for_each(|iwarp| iwarp.is_unconfirmed = true);
    }

    #[inline]
    pub(super) fn is_needed(&self) -> bool {
        self.is_needed
    }

    /// Whether `verb` may follow the `outstanding` requests.
    #[inline]
    pub(super) fn admits(&self, verb: Verb, outstanding: usize) -> bool {
        let has_fence = outstanding > self.since_fence;
        match verb.operation {
            _ if outstanding == 0 || !self.is_needed => true,
            _ if let Some(iwarp) = &self.iwarp => !iwarp.stalls || !iwarp.would_wait(verb, outstanding),
            Operation::Read => !has_fence && (self.only_reads || !verb.is_long),
            Operation::CompareAndSwap
            | Operation::FetchAndAdd
            | Operation::AtomicWrite
            | Operation::Flush => !has_fence,
            _ => true,
        }
    }

    /// Whether `verb` must wait until every SEND and WRITE before it has finished.
    pub(super) fn waits_for_all(&self, verb: Verb) -> bool {
        self.is_needed && self.iwarp.is_none() && verb.operation == Operation::Read && verb.is_long
    }

    /// Notes a request that follows the `outstanding` ones. A fenced one must be signalled.
    #[inline]
    pub(super) fn note(&mut self, verb: Verb, outstanding: usize) {
        self.note_many(verb, outstanding, 1);
    }

    #[inline]
    pub(super) fn note_many(&mut self, verb: Verb, outstanding: usize, count: usize) {
        self.only_reads = (self.only_reads || outstanding == 0) && verb.operation == Operation::Read;
        self.since_fence = if verb.is_fenced { 0 } else { self.since_fence.saturating_add(count) };
        if let Some(iwarp) = &mut self.iwarp {
            iwarp.is_unconfirmed = verb.operation != Operation::Read;
        }
    }
}

impl Iwarp {
    /// Any outstanding request may be a READ. A long one may head a chain, of up to half the depth.
    fn would_wait(&self, verb: Verb, outstanding: usize) -> bool {
        let count = if verb.is_long { self.read_depth.div_ceil(2) } else { 1 };
        verb.is_fenced || verb.operation == Operation::Read && outstanding + count > self.read_depth
    }
}
