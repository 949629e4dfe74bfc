//! What a send queue has posted, as far as that decides what may follow and what is still owed to the peer.
//!
//! The ring knows how many requests are outstanding, so each question is asked with that number.

use rdma_core_safe::internal::RequestExt;
use rdma_core_safe::{Operation, Quirks};

use super::table::Request;
use crate::soft::{ReadGuard, Verb};

/// The longest request that goes unsignalled. A longer one gains little by that, and would keep much memory pinned.
const LONGEST_UNSIGNALLED: usize = 16 << 10;

/// One request in so many is signalled, however deep the queue is. The others keep their memory until it completes.
pub(super) const SIGNAL_EVERY: u32 = 32;

pub(super) struct Order {
    /// Whether other requests wait for the READs before them. The peer may serve a READ after what follows it, and serves
    /// it again if its response is lost.
    waits_for_reads: bool,
    /// Whether they do, and the newest request is a READ.
    follows_read: bool,
    /// How many of the newest requests may be unsignalled, so that only a further one can show that they have finished.
    unsignalled: u32,
    posted: u64,
    /// How many requests had been posted when a call last said Ok for one that had not finished.
    promised: Option<u64>,
    /// Whether `guard` or `iwarp` is set.
    is_special: bool,
    guard: Option<ReadGuard>,
    iwarp: Option<Iwarp>,
}

/// On iWARP a SEND or WRITE completes when it has left, and only a later READ shows that it has arrived.
struct Iwarp {
    can_read: bool,
    /// Whether a SEND or WRITE was posted after the newest READ.
    is_unconfirmed: bool,
}

#[inline]
pub(super) fn verb_of(request: &Request<'_>) -> Verb {
    Verb { operation: request.operation(), len: request.payload_len(), is_fenced: request.is_fenced() }
}

pub(super) fn verb_of_batch(operation: Operation) -> Verb {
    Verb { operation, len: usize::MAX, is_fenced: false }
}

impl Order {
    pub(super) fn new(quirks: &Quirks, waits_for_reads: bool) -> Self {
        let guard = ReadGuard::of(quirks);
        let iwarp = quirks
            .sends_complete_before_delivery()
            .then_some(Iwarp { can_read: false, is_unconfirmed: false });
        Self {
            waits_for_reads,
            follows_read: false,
            unsignalled: 0,
            posted: 0,
            promised: None,
            is_special: guard.is_some() || iwarp.is_some(),
            guard,
            iwarp,
        }
    }

    /// Takes the READ depth that the handshake settled, and returns the longest chain that it can then admit.
    pub(super) fn limit_reads(&mut self, depth: usize) -> usize {
        if let Some(iwarp) = &mut self.iwarp {
            iwarp.can_read = depth != 0;
        }
        self.guard.as_mut().map_or(usize::MAX, |guard| guard.limit_reads(depth))
    }

    /// Whether a request may follow the `outstanding` ones. The device's own fence keeps it behind a READ, but that of
    /// the software devices has faults.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn admits(&self, request: &Request<'_>, outstanding: impl FnOnce() -> usize) -> bool {
        !self.is_special || self.guard.is_none() || self.admits_unfenced(verb_of(request), outstanding())
    }

    /// The same for requests that get no fence, as those of a batch.
    #[inline(never)]
    pub(super) fn admits_unfenced(&self, verb: Verb, outstanding: usize) -> bool {
        let would_overtake = self.follows_read && outstanding != 0 && verb.operation != Operation::Read;
        !would_overtake && self.guard.as_ref().is_none_or(|guard| guard.admits(verb, outstanding))
    }

    /// Fences an admitted request that follows a READ.
    #[inline]
    pub(super) fn fence(&self, request: &mut Request<'_>) {
        if self.follows_read && request.operation() != Operation::Read && self.guard.is_none() {
            request.set_fenced();
        }
    }

    /// Makes a detached request unsignalled, unless it is long, it is due, or the end of its fence must be known.
    #[inline]
    pub(super) fn quieten(&self, request: &mut Request<'_>) {
        if self.unsignalled + 1 < SIGNAL_EVERY
            && !request.is_fenced()
            && request.payload_len() <= LONGEST_UNSIGNALLED
        {
            request.set_unsignalled();
        }
    }

    /// Notes `count` requests that have been posted. `before` gives how many were outstanding before them.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn note(
        &mut self,
        verb: Verb,
        count: usize,
        is_unsignalled: bool,
        before: impl FnOnce() -> usize,
    ) {
        self.posted += count as u64;
        self.follows_read = verb.operation == Operation::Read && self.waits_for_reads;
        self.unsignalled = if is_unsignalled { self.unsignalled + 1 } else { 0 };
        if self.is_special {
            self.note_specially(verb.operation, verb.len, verb.is_fenced, count, before());
        }
    }

    /// It takes the verb in parts, so that the ordinary case need not put one together.
    #[inline(never)]
    fn note_specially(
        &mut self,
        operation: Operation,
        len: usize,
        is_fenced: bool,
        count: usize,
        before: usize,
    ) {
        let verb = Verb { operation, len, is_fenced };
        if let Some(guard) = &mut self.guard {
            guard.note(verb, before, count);
        }
        if let Some(iwarp) = &mut self.iwarp {
            iwarp.is_unconfirmed = verb.operation != Operation::Read;
        }
    }

    /// Whether `verb` would be held back until every SEND and WRITE before it has finished.
    #[inline]
    pub(super) fn waits_for_all(&self, verb: impl FnOnce() -> Verb) -> bool {
        self.guard.as_ref().is_some_and(|guard| guard.waits_for_all(verb()))
    }

    /// Whether no completion will show the end of the newest request.
    pub(super) fn ends_unsignalled(&self, outstanding: usize) -> bool {
        self.unsignalled != 0 && outstanding != 0
    }

    /// Whether a completion is sure to come for the newest request, unless the peer stalls.
    #[inline]
    pub(super) fn awaits_completion(&self, outstanding: usize) -> bool {
        self.unsignalled == 0 && outstanding != 0
    }

    /// Whether only a further READ can show that the peer has all that was sent.
    pub(super) fn is_unconfirmed(&self) -> bool {
        self.iwarp.as_ref().is_some_and(|iwarp| iwarp.is_unconfirmed)
    }

    /// Whether a READ is what confirms delivery here, and the connection allows one.
    pub(super) fn confirms_by_read(&self) -> bool {
        self.iwarp.as_ref().is_some_and(|iwarp| iwarp.can_read)
    }

    pub(super) fn completes_on_delivery(&self, operation: Operation) -> bool {
        self.iwarp.is_none() || operation == Operation::Read
    }

    /// How many requests have finished.
    pub(super) fn finished(&self, outstanding: usize) -> u64 {
        self.posted.wrapping_sub(outstanding as u64)
    }

    /// Notes that a call says Ok for the newest request.
    #[inline]
    pub(super) fn promise(&mut self) {
        self.promised = Some(self.posted);
    }

    /// How many requests are outstanding, up to the newest for which a call has said Ok.
    pub(super) fn promised(&self, outstanding: usize) -> u64 {
        self.promised.map_or(0, |promised| promised.saturating_sub(self.finished(outstanding)))
    }

    /// Whether a call has said Ok for a request that the peer may still lack.
    pub(super) fn owes(&self, outstanding: usize) -> bool {
        self.promised(outstanding) != 0 || self.is_unconfirmed() || self.iwarp.is_some() && outstanding != 0
    }

    /// Forgets its promises, for a queue pair that is used again.
    pub(super) fn renew(&mut self) {
        self.promised = None;
    }
}
