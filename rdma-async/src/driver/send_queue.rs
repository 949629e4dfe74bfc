//! A send queue, and the line of requests that wait for room in it.
//!
//! The driver posts those itself, so a future that is never polled again holds up nobody. The ring knows how
//! many requests are outstanding, and is asked whenever that matters.

use std::iter;

use rdma_core_safe::transport::{Erased, Transport};
use rdma_core_safe::{Buffer, Error, ErrorKind, Failed, QueuePair, QueuePairKey, Queues, Request, Result};

use super::batch::Batch;
use super::read_guard::{ReadGuard, Verb};
use super::state::{Scope, Tables};
use super::tag::{Kind, Tag};
use crate::Stats;
use crate::lists::List;

/// The most requests of a batch under one doorbell, and with one completion.
const CHAIN: usize = 32;

/// Whether a queue's sends reach the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    /// They fail: the queue pair is not in RTS yet, or has failed.
    Stopped,
    /// They wait: the client has not confirmed that it can receive.
    Held,
    Open,
}

pub(super) struct Parked {
    tag: Tag,
    work: Work,
}

pub(super) enum Work {
    Request(Request<'static, Erased>),
    Batch(Batch),
}

pub(super) struct SendQueue {
    key: QueuePairKey<Erased>,
    flow: Flow,
    parked: List,
    /// How many there are, and how many of those are detached.
    parked_len: usize,
    parked_detached: usize,
    /// Half the depth at most, so that the device has one chain to work on while the next waits for its room.
    chain_len: usize,
    pub(super) guard: ReadGuard,
    /// Whether the newest request may be unsignalled, so that only a further one can show that it has finished.
    ends_unsignalled: bool,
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
    pub(super) fn new<T: Transport, S>(queue_pair: &QueuePair<T, S>) -> Self {
        Self {
            key: queue_pair.key().erase_transport(),
            flow: Flow::Stopped,
            parked: List::default(),
            parked_len: 0,
            parked_detached: 0,
            stats: Stats::default(),
            chain_len: (queue_pair.capacities().send_depth / 2).clamp(1, CHAIN),
            guard: ReadGuard::new(queue_pair.domain().context().quirks()),
            ends_unsignalled: false,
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
            && (!self.guard.is_needed()
                || self.guard.admits(Verb::of(request), queues.outstanding_sends(self.key)))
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
        request: Request<'_, T>,
        tag: Tag,
    ) -> Result<(), Failed<Option<Buffer>>> {
        let verb = self.guard.is_needed().then(|| Verb::of(&request));
        let (operation, len) = (request.operation(), request.payload_len());
        scope.queues.post_send(key, request, tag.0)?;
        self.stats.count(operation, 1, len);
        if let Some(verb) = verb {
            self.guard.note(verb, scope.queues.outstanding_sends(key) - 1);
        }
        self.ends_unsignalled = tag.kind() == Kind::Detached;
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
                Some(Parked { work: Work::Batch(_), .. }) => self.post_chain_of_batch(scope)?,
                None => false,
            };
            if !has_moved {
                break;
            }
        }
        if self.is_idle(scope.queues) {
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
        let (mut outstanding, mut newest) = (scope.queues.outstanding_sends(key), None);
        let requests = iter::from_fn(|| {
            let Work::Request(request) = &tables.parked.front_mut(&self.parked)?.work else { return None };
            let verb = Some(Verb::of(request)).filter(|&verb| self.guard.admits(verb, outstanding))?;
            let parked = tables.parked.pop_front(&mut self.parked)?;
            self.leave_line(tables, parked.tag);
            let Parked { tag, work: Work::Request(request) } = parked else { return None };
            tag.transfer().into_iter().for_each(|key| tables.transfers.count_post(key));
            self.guard.note(verb, outstanding);
            self.stats.count(request.operation(), 1, request.payload_len());
            (outstanding, self.ends_unsignalled) = (outstanding + 1, false);
            newest = Some(tag);
            Some((request, tag.0))
        });
        match scope.queues.post_send_batch(key, requests) {
            Ok(posted) => Ok(posted != 0),
            Err(refused) => self.fail_alone(scope, newest.and_then(Tag::transfer), refused),
        }
    }

    /// Fails just the transfer whose READ could not get its destination registered, as it must on iWARP. Any
    /// other refusal of parked work is the device's, and is passed on.
    #[cold]
    fn fail_alone(
        &mut self,
        scope: &mut Scope<'_>,
        transfer: Option<usize>,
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
        self.withdraw(scope, key);
        scope.tables.transfers.record_failure(key, error);
        scope.tables.transfers.complete(key, buffer, scope.wakeups);
        Ok(true)
    }

    /// Posts one chain of the batch at the front, which then goes to the back so that others get their turn.
    fn post_chain_of_batch(&mut self, scope: &mut Scope<'_>) -> Result<bool> {
        let Scope { queues, tables, wakeups } = scope;
        let Some(Parked { tag, work }) = tables.parked.front_mut(&self.parked) else { return Ok(false) };
        let (tag, Some(key), Work::Batch(batch)) = (*tag, tag.transfer(), &mut *work) else {
            return Ok(false);
        };
        let (count, outstanding) =
            (batch.remaining().min(self.chain_len), queues.outstanding_sends(self.key));
        let verb = Verb::of_batch(batch.operation());
        // Waiting for a whole chain's room is what keeps doorbells and completions few.
        if queues.send_room(self.key) < count || (count != 0 && !self.guard.admits(verb, outstanding)) {
            return Ok(false);
        }
        if count != 0 {
            self.guard.note_many(verb, outstanding, count);
            self.stats.count(batch.operation(), count, batch.bytes_of_next(count));
            self.ends_unsignalled = false;
            tables.transfers.count_post(key);
            if let Err(error) = queues.post_chain(self.key, batch.operation(), batch.take(count), tag.0) {
                return self.fail_alone(scope, Some(key), Failed::new(error, None));
            }
            *tables.transfers.batch_posted(key) += count as u32;
        }
        if batch.remaining() != 0 {
            tables.parked.rotate(&mut self.parked);
        } else if let Some(immediate) = batch.finish(wakeups) {
            *work = Work::Request(immediate);
        } else {
            tables.parked.pop_front(&mut self.parked);
            self.leave_line(tables, tag);
            tables.transfers.settle(key, None, wakeups);
        }
        Ok(true)
    }

    fn leave_line(&mut self, tables: &mut Tables, tag: Tag) {
        self.parked_len -= 1;
        match tag.transfer() {
            Some(key) => tables.transfers.set_parked(key, None),
            None => self.parked_detached -= 1,
        }
    }

    /// Takes whatever is parked of a transfer out of the line.
    pub(super) fn withdraw(&mut self, scope: &mut Scope<'_>, key: usize) {
        let position = scope.tables.transfers.parked(key);
        if let Some(parked) =
            position.and_then(|position| scope.tables.parked.remove(&mut self.parked, position))
        {
            let buffer = self.discard(scope, parked);
            scope.wakeups.recycle(buffer);
        }
    }

    /// Fails all that is parked.
    #[cold]
    pub(super) fn fail_parked(&mut self, scope: &mut Scope<'_>, error: &Error) {
        while let Some(parked) = scope.tables.parked.pop_front(&mut self.parked) {
            self.note_loss();
            self.stats.errors += 1;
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

    fn discard(&mut self, scope: &mut Scope<'_>, Parked { tag, work }: Parked) -> Option<Buffer> {
        self.leave_line(scope.tables, tag);
        match work {
            Work::Request(request) => {
                let (buffer, leftover) = request.recycle();
                scope.wakeups.drop_slowly(leftover);
                buffer
            }
            Work::Batch(mut batch) => batch.finish(scope.wakeups).and(None),
        }
    }

    fn wake_closers(&mut self, scope: &mut Scope<'_>) {
        scope.tables.waiters.drain(&mut self.closers).for_each(|waker| scope.wakeups.push(waker));
    }

    /// How many requests are posted, and how many are parked.
    pub(super) fn load(&self, queues: &Queues) -> (usize, usize) {
        (queues.outstanding_sends(self.key), self.parked_len)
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
        (self.has_lost, self.is_written_off) = (false, false);
    }
}
