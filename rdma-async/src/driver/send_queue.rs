//! A send queue, and the line of requests that wait for room in it.
//!
//! The driver posts those itself, so a future that is never polled again holds up nobody. The ring knows how
//! many requests are outstanding, and is asked whenever that matters.

use std::sync::Arc;
use std::{iter, mem};

use rdma_core_safe::transport::{Erased, Transport};
use rdma_core_safe::{
    Buffer, Error, ErrorKind, Failed, Operation, QueuePair, QueuePairKey, Queues, Request, Result,
};

use super::read_guard::{ReadGuard, Verb};
use super::state::{Scope, Tables};
use super::tag::{Kind, Tag};
use super::unpinned::{self, Unpinned};
use crate::Stats;
use crate::lists::List;
use crate::wake::detach;

/// The most requests of a batch under one doorbell, and with one completion.
const CHAIN: usize = 32;

/// The longest request that goes unsignalled. A longer one gains little by that, and would keep much memory pinned.
pub(super) const LONGEST_UNSIGNALLED: usize = 16 << 10;

/// Whether a queue's sends reach the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    /// They fail: the queue pair is not in RTS yet, or has failed.
    Stopped,
    /// They wait: the client has not confirmed that it can receive, or a failure's cause is in doubt.
    Held,
    Open,
}

pub(super) struct Parked {
    tag: Tag,
    work: Work,
}

pub(super) enum Work {
    Request(Request<'static, Erased>),
    /// It is in its transfer's entry.
    Batch,
    Barrier,
    Unpinned(Box<Unpinned>),
}

pub(super) struct SendQueue {
    key: QueuePairKey<Erased>,
    flow: Flow,
    parked: List,
    /// How many there are, and how many of those are detached or unpinned.
    parked_len: usize,
    parked_detached: usize,
    parked_unpinned: usize,
    /// Half the depth at most, so that the device has one chain to work on while the next waits for its room.
    pub(super) chain_len: usize,
    pub(super) guard: ReadGuard,
    waits_for_reads: bool,
    /// Whether the next request must wait for the newest, a READ, unless it is one too. The peer may serve a READ after
    /// what follows it, and serves it again if its response is lost.
    follows_read: bool,
    /// How many requests had been posted when a call last said Ok for one that had not finished.
    promised: Option<u64>,
    /// Whether the newest request may be unsignalled, so that only a further one can show that it has finished.
    ends_unsignalled: bool,
    /// How many READs that the driver has added as markers are under way.
    pub(super) marker_reads: usize,
    /// Whether a send has failed, or was never posted.
    has_lost: bool,
    /// Whether the outstanding sends are no longer waited for, because the device may never give them back.
    is_written_off: bool,
    /// Those who wait for the last send to finish.
    pub(super) closers: List,
    /// The whole pair's counts, most of which are of sends.
    pub(super) stats: Stats,
}

impl SendQueue {
    pub(super) fn new<T: Transport, S>(queue_pair: &QueuePair<T, S>, waits_for_reads: bool) -> Self {
        Self {
            key: queue_pair.key().erase_transport(),
            flow: Flow::Stopped,
            parked: List::default(),
            parked_len: 0,
            parked_detached: 0,
            parked_unpinned: 0,
            stats: Stats::default(),
            chain_len: (queue_pair.capacities().send_depth / 2).clamp(1, CHAIN),
            guard: ReadGuard::new(queue_pair.domain().context().quirks()),
            waits_for_reads,
            follows_read: false,
            promised: None,
            ends_unsignalled: false,
            marker_reads: 0,
            has_lost: false,
            is_written_off: false,
            closers: List::default(),
        }
    }

    #[inline]
    pub(super) fn flow(&self) -> Flow {
        self.flow
    }

    pub(super) fn set_flow(&mut self, flow: Flow) {
        self.flow = flow;
    }

    pub(super) fn limit_reads(&mut self, depth: usize) {
        self.chain_len = self.chain_len.min(self.guard.limit_reads(depth));
    }

    /// Whether a request may go straight to the device, without passing one that waits.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn is_clear<T>(&self, queues: &Queues, request: &Request<'_, T>) -> bool {
        self.flow == Flow::Open
            && self.parked.is_empty()
            && queues.send_room(self.key) != 0
            && (!self.guard.is_needed() || self.admits(Verb::of(request), queues.outstanding_sends(self.key)))
    }

    /// Whether `verb` may be posted behind the `outstanding` requests. The device's own fence would keep it behind a READ,
    /// but the software devices have faults in that, and a chain has none.
    #[inline]
    fn admits(&self, verb: Verb, outstanding: usize) -> bool {
        let would_overtake = self.follows_read && outstanding != 0 && verb.operation() != Operation::Read;
        !would_overtake && self.guard.admits(verb, outstanding)
    }

    /// Fences a request that follows a READ, where the device can be left to that.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn order<T>(&self, request: &mut Request<'_, T>) {
        if self.follows_read && request.operation() != Operation::Read && !self.guard.is_needed() {
            request.set_fenced();
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn note_posted(&mut self, operation: Operation, is_unsignalled: bool) {
        self.follows_read = operation == Operation::Read && self.waits_for_reads;
        self.ends_unsignalled = is_unsignalled;
    }

    /// What `note_posted` changes, to take that back if the post is refused.
    fn ending(&self) -> (bool, bool) {
        (self.follows_read, self.ends_unsignalled)
    }

    /// How many of the program's requests have been posted.
    fn posted(&self) -> u64 {
        let Stats { sent, written, read, atomics, .. } = self.stats;
        [sent.operations, written.operations, read.operations].into_iter().fold(atomics, u64::wrapping_add)
    }

    /// A number that changes whenever one of those finishes.
    pub(super) fn finished(&self, queues: &Queues) -> u64 {
        self.posted().wrapping_sub(queues.outstanding_sends(self.key) as u64)
    }

    /// Notes that a call says Ok for the newest request.
    #[inline]
    pub(super) fn promise(&mut self) {
        self.promised = Some(self.posted());
    }

    /// How many requests are outstanding, up to the newest for which a call has said Ok.
    fn promised(&self, queues: &Queues) -> u64 {
        let later = self.promised.map_or(u64::MAX, |promised| self.posted().wrapping_sub(promised));
        (queues.outstanding_sends(self.key) as u64).saturating_sub(later)
    }

    /// At most how many finish before a completion shows it. The ring signals a request in each half of its depth.
    pub(super) fn unseen(&self, queues: &Queues) -> u32 {
        let depth = queues.outstanding_sends(self.key) + queues.send_room(self.key);
        self.promised(queues).min(depth.div_ceil(2) as u64) as u32
    }

    /// Whether a call has said Ok for a request that the peer may still lack. On iWARP, that is so until a READ behind
    /// it has finished.
    pub(super) fn owes(&self, queues: &Queues) -> bool {
        let is_unconfirmed =
            self.guard.is_unconfirmed() || self.guard.is_iwarp() && queues.outstanding_sends(self.key) != 0;
        self.flow != Flow::Stopped && (self.promised(queues) != 0 || is_unconfirmed)
    }

    /// How many SENDs may go straight to the device.
    #[inline]
    pub(super) fn room(&self, queues: &Queues) -> usize {
        if self.flow == Flow::Open && self.parked.is_empty() { queues.send_room(self.key) } else { 0 }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn post<T>(
        &mut self,
        scope: &mut Scope<'_>,
        key: QueuePairKey<T>,
        mut request: Request<'_, T>,
        tag: Tag,
    ) -> Result<(), Failed<Option<Buffer>>> {
        self.order(&mut request);
        let verb = self.guard.is_needed().then(|| Verb::of(&request));
        let (operation, len) = (request.operation(), request.payload_len());
        scope.queues.post_send(key, request, tag.0)?;
        self.stats.count(operation, 1, len);
        if let Some(verb) = verb {
            self.guard.note(verb, scope.queues.outstanding_sends(key) - 1);
        }
        self.note_posted(operation, tag.kind() == Kind::Detached && len <= LONGEST_UNSIGNALLED);
        if let Some(key) = tag.transfer() {
            scope.tables.transfers.count_post(key);
        }
        Ok(())
    }

    /// Whether the guard would hold `verb` back for sends whose end no completion will show.
    pub(super) fn needs_marker(&self, queues: &Queues, verb: Verb) -> bool {
        self.guard.waits_for_all(verb) && self.ends_unsignalled(queues)
    }

    /// The last request of each chain of parked ones is signalled. But a parked transfer may yet be withdrawn,
    /// so only a detached one can be counted on for that.
    pub(super) fn ends_unsignalled(&self, queues: &Queues) -> bool {
        self.ends_unsignalled && self.parked_detached == 0 && queues.outstanding_sends(self.key) != 0
    }

    /// Puts checked work at the end of the line.
    pub(super) fn park(&mut self, tables: &mut Tables, tag: Tag, work: Work) {
        self.parked_len += 1;
        self.parked_unpinned += usize::from(matches!(work, Work::Unpinned(_)));
        let position = tables.parked.push_back(&mut self.parked, Parked { tag, work });
        match tag.transfer() {
            Some(key) => tables.transfers.set_parked(key, Some(position)),
            None => self.parked_detached += 1,
        }
    }

    /// Whether a completion can let something else happen.
    #[inline]
    pub(super) fn has_followers(&self) -> bool {
        !self.parked.is_empty() || !self.closers.is_empty()
    }

    /// Posts from the front of the line while there is room. An error is the device's refusal of a chain.
    pub(super) fn unpark(&mut self, scope: &mut Scope<'_>) -> Result<()> {
        while self.flow == Flow::Open && scope.queues.send_room(self.key) != 0 {
            let has_moved = match scope.tables.parked.front_mut(&self.parked) {
                Some(Parked { work: Work::Request(_), .. }) => self.post_requests(scope)?,
                Some(&mut Parked { work: Work::Batch, tag }) => self.post_chain_of_batch(scope, tag)?,
                Some(&mut Parked { work: Work::Barrier, tag }) => self.pass_barrier(scope, tag),
                Some(Parked { work: Work::Unpinned(unpinned), .. }) => {
                    if let Some((pool, owner)) = unpinned.pool.take() {
                        let pin = unpinned::pin(unpinned.bytes.clone(), pool, owner);
                        scope.wakeups.run(|| detach(pin));
                    }
                    false
                }
                None => false,
            };
            if !has_moved {
                break;
            }
        }
        if self.flow == Flow::Stopped || self.is_idle(scope.queues) {
            self.wake_closers(scope);
        }
        Ok(())
    }

    /// Posts the single requests at the front as one chain.
    ///
    /// Each keeps its own completion. A later one may wait for the peer indefinitely, and must not hold back
    /// the news of an earlier one.
    fn post_requests(&mut self, scope: &mut Scope<'_>) -> Result<bool> {
        let (key, tables) = (self.key, &mut *scope.tables);
        let (mut outstanding, mut newest, mut before) =
            (scope.queues.outstanding_sends(key), None, self.ending());
        let mut requests = iter::from_fn(|| {
            let Work::Request(request) = &tables.parked.front_mut(&self.parked)?.work else { return None };
            let verb = Verb::of(request);
            if self.guard.is_needed() && !self.admits(verb, outstanding) {
                return None;
            }
            let parked = tables.parked.pop_front(&mut self.parked)?;
            self.leave_line(tables, parked.tag);
            let Parked { tag, work: Work::Request(mut request) } = parked else { return None };
            self.order(&mut request);
            tag.transfer().into_iter().for_each(|key| tables.transfers.count_post(key));
            self.guard.note(verb, outstanding);
            if tag.kind() != Kind::Marker {
                self.stats.count(request.operation(), 1, request.payload_len());
            }
            before = self.ending();
            self.note_posted(request.operation(), false);
            outstanding += 1;
            newest = Some(tag);
            Some((request, tag.0))
        });
        match scope.queues.post_send_batch(key, &mut requests) {
            Ok(posted) => Ok(posted != 0),
            Err(refused) => self.fail_alone(scope, newest.and_then(Tag::transfer), before, refused),
        }
    }

    /// Fails just the transfer whose READ could not get its destination registered, as it must on iWARP. Any
    /// other refusal of parked work is the device's, and is passed on.
    #[cold]
    fn fail_alone(
        &mut self,
        scope: &mut Scope<'_>,
        transfer: Option<usize>,
        before: (bool, bool),
        refused: Failed<Option<Buffer>>,
    ) -> Result<bool> {
        let (error, buffer) = refused.into_parts();
        let has_survived = self.guard.can_read_on_iwarp()
            && error.kind() == ErrorKind::OutOfResources
            && scope.queues.send_room(self.key) != 0;
        let Some(key) = transfer.filter(|_| has_survived) else {
            scope.wakeups.recycle(buffer);
            return Err(error);
        };
        self.guard.forget_read();
        (self.follows_read, self.ends_unsignalled) = before;
        self.withdraw(scope, key);
        scope.tables.transfers.record_failure(key, error);
        scope.tables.transfers.complete(key, buffer, scope.wakeups);
        Ok(true)
    }

    /// Posts one chain of the batch at the front.
    fn post_chain_of_batch(&mut self, scope: &mut Scope<'_>, tag: Tag) -> Result<bool> {
        let Scope { queues, tables, wakeups } = scope;
        let key = tag.transfer().expect("a batch is awaited");
        let batch = tables.transfers.batch(key).expect("its entry keeps it while it is parked");
        let (count, outstanding) =
            (batch.remaining().min(batch.chain_len), queues.outstanding_sends(self.key));
        let (operation, verb) = (batch.operation(), Verb::of_batch(batch.operation()));
        // Waiting for a whole chain's room is what keeps doorbells and completions few.
        if queues.send_room(self.key) < count || (count != 0 && !self.admits(verb, outstanding)) {
            return Ok(false);
        }
        let (mut posted, before) = (Ok(()), self.ending());
        if count != 0 {
            self.guard.note_many(verb, outstanding, count);
            self.stats.count(operation, count, batch.bytes_of_next(count));
            self.note_posted(operation, false);
            posted = queues.post_chain(self.key, operation, batch.take(count), tag.0);
        }
        let last = (posted.is_ok() && batch.remaining() == 0).then(|| batch.finish(wakeups));
        if count != 0 {
            tables.transfers.count_post(key);
        }
        match (posted, last) {
            (Err(error), _) => return self.fail_alone(scope, Some(key), before, Failed::new(error, None)),
            (_, Some(Some(immediate))) => _ = self.replace_front(tables, Work::Request(immediate)),
            (_, Some(None)) => self.end_front(scope, tag),
            (_, None) => {}
        }
        Ok(true)
    }

    /// Returns the tag and the work that were there.
    pub(super) fn replace_front(&mut self, tables: &mut Tables, work: Work) -> (Tag, Work) {
        let front = tables.parked.front_mut(&self.parked).expect("something is at the front");
        self.parked_unpinned -= usize::from(matches!(front.work, Work::Unpinned(_)));
        (front.tag, mem::replace(&mut front.work, work))
    }

    /// Whether later copies must wait too, or they would take the memory that an earlier one waits for.
    pub(super) fn has_unpinned(&self) -> bool {
        self.parked_unpinned != 0
    }

    pub(super) fn is_pinning(&self, tables: &Tables, bytes: &Arc<[u8]>) -> bool {
        let front = tables.parked.front(&self.parked).map(|parked| &parked.work);
        matches!(front, Some(Work::Unpinned(unpinned)) if Arc::ptr_eq(&unpinned.bytes, bytes))
    }

    /// Whether a completion is sure to come, unless the peer stalls.
    pub(super) fn awaits_completion(&self, queues: &Queues) -> bool {
        !self.ends_unsignalled && queues.outstanding_sends(self.key) != 0
    }

    fn pass_barrier(&mut self, scope: &mut Scope<'_>, tag: Tag) -> bool {
        let is_clear = scope.queues.outstanding_sends(self.key) == 0;
        if is_clear {
            self.end_front(scope, tag);
        }
        is_clear
    }

    /// Takes a transfer that has nothing more to post from the front.
    fn end_front(&mut self, scope: &mut Scope<'_>, tag: Tag) {
        scope.tables.parked.pop_front(&mut self.parked);
        self.leave_line(scope.tables, tag);
        scope.tables.transfers.settle(tag.transfer().expect("it is awaited"), None, scope.wakeups);
    }

    fn leave_line(&mut self, tables: &mut Tables, tag: Tag) {
        self.parked_len -= 1;
        match tag.transfer() {
            Some(key) => tables.transfers.set_parked(key, None),
            None => self.parked_detached -= 1,
        }
    }

    /// Takes whatever is parked of a transfer out of the line. If anything was, it returns that request's buffer.
    pub(super) fn withdraw(&mut self, scope: &mut Scope<'_>, key: usize) -> Option<Option<Buffer>> {
        let position = scope.tables.transfers.parked(key)?;
        let parked = scope.tables.parked.remove(&mut self.parked, position)?;
        Some(self.discard(scope, parked))
    }

    /// Fails all that is parked.
    #[cold]
    pub(super) fn fail_parked(&mut self, scope: &mut Scope<'_>, error: &Error) {
        while let Some(parked) = scope.tables.parked.pop_front(&mut self.parked) {
            if !matches!(parked.work, Work::Barrier) && parked.tag.kind() != Kind::Marker {
                self.note_loss();
                self.stats.errors += 1;
            }
            match (parked.tag.transfer(), self.discard(scope, parked)) {
                (Some(key), buffer) => {
                    scope.tables.transfers.record_failure(key, error.clone());
                    scope.tables.transfers.settle(key, buffer, scope.wakeups);
                }
                (None, buffer) => scope.wakeups.recycle(buffer),
            }
        }
        self.wake_closers(scope);
    }

    /// As `fail_parked`, on a raw connection that lives on. Each request's own future is told, so none is lost.
    pub(super) fn refuse_parked(&mut self, scope: &mut Scope<'_>, error: &Error) {
        let has_lost = self.has_lost;
        self.fail_parked(scope, error);
        self.has_lost = has_lost;
    }

    fn discard(&mut self, scope: &mut Scope<'_>, Parked { tag, work }: Parked) -> Option<Buffer> {
        self.leave_line(scope.tables, tag);
        match work {
            Work::Request(request) => {
                let (buffer, leftover) = request.recycle();
                scope.wakeups.drop_slowly(leftover);
                buffer
            }
            Work::Batch => {
                scope.tables.transfers.batch(tag.transfer()?)?.release(scope.wakeups);
                None
            }
            Work::Barrier => None,
            Work::Unpinned(unpinned) => {
                self.parked_unpinned -= 1;
                scope.wakeups.run_slow(|| drop(unpinned));
                None
            }
        }
    }

    fn wake_closers(&mut self, scope: &mut Scope<'_>) {
        scope.tables.waiters.drain(&mut self.closers).for_each(|waker| scope.wakeups.push(waker));
    }

    /// How many requests are posted, and how many are parked.
    pub(super) fn load(&self, queues: &Queues) -> (usize, usize) {
        (queues.outstanding_sends(self.key), self.parked_len)
    }

    pub(super) fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    pub(super) fn parked_detached(&self) -> usize {
        self.parked_detached
    }

    /// Whether there is nothing left to wait for.
    pub(super) fn is_idle(&self, queues: &Queues) -> bool {
        self.parked.is_empty() && (self.is_written_off || queues.outstanding_sends(self.key) == 0)
    }

    pub(super) fn note_loss(&mut self) {
        self.has_lost = true;
    }

    pub(super) fn has_lost(&self) -> bool {
        self.has_lost
    }

    pub(super) fn stop_waiting(&mut self) {
        self.is_written_off = true;
    }

    /// Forgets its losses, for a queue pair that is used again.
    pub(super) fn renew(&mut self) {
        self.has_lost = false;
        self.is_written_off = false;
        self.promised = None;
        self.marker_reads = 0;
    }
}
