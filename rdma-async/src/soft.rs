//! The work-arounds for faults in Soft-RoCE and Soft-iWARP. No other device runs any of this.

use rdma_core_safe::{Mtu, Operation, Quirks};

/// What the [`ReadGuard`] needs to know of a request.
#[derive(Clone, Copy)]
pub(crate) struct Verb {
    pub(crate) operation: Operation,
    /// For a batch, whose requests may be of any length, this is `usize::MAX`.
    pub(crate) len: usize,
    pub(crate) is_fenced: bool,
}

impl Verb {
    /// Whether it is a READ that can take several packets.
    fn is_long_read(self) -> bool {
        self.operation == Operation::Read && self.len > Mtu::MIN.bytes()
    }
}

/// Keeps a send queue's READs clear of the devices' faults, by holding requests back.
pub(crate) enum ReadGuard {
    /// Soft-RoCE has two such faults:
    ///
    /// - If packets are reordered while a long READ follows an unacknowledged SEND or WRITE, its completer can take a
    ///   later packet for a first, and fail the queue pair. Waiting until all before it is done makes that rare.
    /// - A fenced request that must be repeated waits for ever for any READ or atomic that follows it.
    Roce {
        /// Whether all that was posted since the queue was last empty are READs.
        has_only_reads: bool,
        /// How many requests were posted after the newest fenced one.
        since_fence: usize,
    },
    /// Soft-iWARP [stalls](Quirks::stalls_behind_reads) while a request waits inside it for READs, so such a request
    /// waits here instead.
    Iwarp {
        /// The most READs that the connection allows at once.
        read_depth: usize,
    },
}

impl ReadGuard {
    pub(crate) fn of(quirks: &Quirks) -> Option<Self> {
        if quirks.reads_may_be_cut_short() {
            Some(Self::Roce { has_only_reads: true, since_fence: usize::MAX })
        } else {
            quirks.stalls_behind_reads().then_some(Self::Iwarp { read_depth: 0 })
        }
    }

    /// Takes the READ depth that the handshake settled, and returns the longest chain that it can then admit.
    pub(crate) fn limit_reads(&mut self, depth: usize) -> usize {
        let Self::Iwarp { read_depth } = self else { return usize::MAX };
        *read_depth = depth;
        depth.div_ceil(2).max(1)
    }

    /// Whether `verb` may follow the `outstanding` requests.
    pub(crate) fn admits(&self, verb: Verb, outstanding: usize) -> bool {
        use Operation::{AtomicWrite, CompareAndSwap, FetchAndAdd, Flush, Read};
        match *self {
            _ if outstanding == 0 => true,
            Self::Roce { has_only_reads, since_fence } => {
                let has_fence = outstanding > since_fence;
                match verb.operation {
                    Read => !has_fence && (has_only_reads || !verb.is_long_read()),
                    CompareAndSwap | FetchAndAdd | AtomicWrite | Flush => !has_fence,
                    _ => true,
                }
            }
            Self::Iwarp { read_depth } => {
                // Any outstanding request may be a READ. A long one may head a chain, of up to half the depth.
                let count = if verb.is_long_read() { read_depth.div_ceil(2) } else { 1 };
                !verb.is_fenced && (verb.operation != Read || outstanding + count <= read_depth)
            }
        }
    }

    /// Whether `verb` must wait until every SEND and WRITE before it has finished.
    ///
    /// If those end in unsignalled ones, it would wait for ever. So a signalled READ of its first byte must go before
    /// it. An empty one will not do: after that, Soft-RoCE fails any earlier READ that it must repeat.
    pub(crate) fn waits_for_all(&self, verb: Verb) -> bool {
        matches!(self, Self::Roce { .. }) && verb.is_long_read()
    }

    /// Notes `count` requests that follow the `outstanding` ones. A fenced one must be signalled.
    pub(crate) fn note(&mut self, verb: Verb, outstanding: usize, count: usize) {
        if let Self::Roce { has_only_reads, since_fence } = self {
            *has_only_reads = (*has_only_reads || outstanding == 0) && verb.operation == Operation::Read;
            *since_fence = if verb.is_fenced { 0 } else { since_fence.saturating_add(count) };
        }
    }
}

/// Tells when a queue pair may have failed unnoticed.
///
/// Once a queue's worth of messages has been taken, there may have been a moment with no receive posted. If Soft-RoCE
/// failed the queue pair then, it raised no event, and it flushes later receives only on another move to ERR.
pub(crate) struct SilentFailure {
    /// The messages that were taken since the device was last known to hold all its receives.
    taken: usize,
    /// How many may be taken before it can have been left with none.
    limit: usize,
}

impl SilentFailure {
    /// For a receive queue that holds at least `limit` receives when it is refilled.
    pub(crate) fn of(quirks: &Quirks, limit: usize) -> Option<Self> {
        (quirks.misses_late_receives() && limit != 0).then_some(Self { taken: 0, limit })
    }

    pub(crate) fn note_taken(&mut self) {
        self.taken += 1;
    }

    /// Whether to ask the device, as a reader goes to sleep. `is_full` says that it is known to hold all its receives now.
    pub(crate) fn is_possible(&mut self, is_full: bool) -> bool {
        let is_possible = self.taken >= self.limit;
        if is_full {
            self.taken = 0;
        }
        is_possible
    }
}
