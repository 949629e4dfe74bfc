//! A receive queue, and the messages that have arrived on it.

use std::collections::{BTreeMap, VecDeque};
use std::{iter, mem};

use rdma_core_safe::internal::{CompletionExt, QueuePairKeyExt};
use rdma_core_safe::transport::Transport;
use rdma_core_safe::{Buffer, Completion, Error, Operation, QueuePair, ReceiveKey, Result};

use super::readers::{Reader, Readers};
use super::refill::Refill;
use super::scope::{Job, PairId, Scope};
use super::table::Key;
use super::tag::{Kind, Tag};
use crate::soft::SilentFailure;
use crate::stats::Stats;

/// The receives that a datagram socket has beyond its limit on unread ones, so that it sees what it must drop.
pub(crate) const SPARE_DATAGRAMS: usize = 16;

/// Where a pair's receives come from.
pub(crate) enum Receives {
    Own(Refill),
    /// The driver's shared queue. A pair may leave `quota` messages unread at no cost to the others.
    Shared {
        quota: usize,
    },
    /// The program posts them, into regions, or else a protocol does.
    Program,
}

/// The WRITEs that have arrived with one immediate.
pub(super) struct Counter {
    pub(super) count: u64,
    /// The count that its task waits for, and the entry that keeps that task's waker.
    pub(super) wanted: u64,
    pub(super) key: Key,
}

pub(crate) struct ReceiveQueue {
    pub(super) id: PairId,
    pub(super) key: ReceiveKey,
    pub(super) receives: Receives,
    /// For a datagram socket, how many messages it keeps unread.
    datagram_limit: Option<usize>,
    pub(super) inbox: VecDeque<Completion>,
    pub(crate) readers: Readers,
    pub(super) counters: BTreeMap<u32, Counter>,
    /// The values of its latest dropped counters. Nobody may ever read those, so they must not hold the sender back.
    pub(super) dropped_counters: VecDeque<u32>,
    /// How many such immediates are in the inbox. They are *bare*: their buffers have been posted again.
    pub(super) bare: usize,
    /// Whether it has receives to post again although nobody reads them, which is one of the driver's duties.
    is_self_serving: bool,
    silent_failure: Option<SilentFailure>,
}

impl ReceiveQueue {
    pub(super) fn new<T: Transport, S>(
        index: usize,
        queue_pair: &QueuePair<T, S>,
        receives: Receives,
    ) -> Self {
        let depth = queue_pair.capacities().receive_depth;
        let surely_posted = if matches!(receives, Receives::Program) { 1 } else { depth };
        Self {
            id: PairId { index, key: queue_pair.key().erase_transport() },
            key: queue_pair.key().into(),
            receives,
            datagram_limit: T::DATAGRAM.then(|| depth.saturating_sub(SPARE_DATAGRAMS).max(1)),
            inbox: VecDeque::with_capacity(depth),
            readers: Readers::new(index),
            counters: BTreeMap::new(),
            dropped_counters: VecDeque::new(),
            bare: 0,
            is_self_serving: false,
            silent_failure: SilentFailure::of(queue_pair.domain().context().quirks(), surely_posted),
        }
    }

    #[inline]
    pub(super) fn is_datagram(&self) -> bool {
        self.datagram_limit.is_some()
    }

    #[inline]
    pub(super) fn unread(&self) -> usize {
        self.inbox.len()
    }

    /// How many of the unread messages hold a receive's buffer.
    #[inline]
    fn held(&self) -> usize {
        self.inbox.len() - self.bare
    }

    /// Has the driver watch its completions from now on, whoever waits.
    pub(super) fn serve_itself(&mut self, scope: &mut Scope<'_>) {
        scope.common.duties += usize::from(!mem::replace(&mut self.is_self_serving, true));
    }

    /// The tag of its receives.
    #[inline]
    pub(super) fn tag(&self) -> Tag {
        match self.receives {
            Receives::Shared { .. } => Tag::SHARED_RECEIVE,
            _ => Tag::new(Kind::Receive, self.id.index, 0),
        }
    }

    /// What keeps its receives posted.
    #[inline]
    pub(super) fn refill<'a>(&'a mut self, shared: &'a mut Option<Refill>) -> Option<(&'a mut Refill, Tag)> {
        let tag = self.tag();
        match &mut self.receives {
            Receives::Own(refill) => Some((refill, tag)),
            Receives::Shared { .. } => Some((shared.as_mut()?, tag)),
            Receives::Program => None,
        }
    }

    /// Leaves the posting of its own receives to a protocol.
    pub(super) fn stop_refilling(&mut self) {
        if let Receives::Own(_) = self.receives {
            self.receives = Receives::Program;
        }
        self.inbox = VecDeque::new();
        // A protocol answers before its receives run out, and so finds that the queue pair has failed.
        self.silent_failure = None;
    }

    /// Takes in a message.
    #[inline]
    pub(super) fn deliver(&mut self, scope: &mut Scope<'_>, mut completion: Completion, stats: &mut Stats) {
        if self.datagram_limit.is_some_and(|limit| self.inbox.len() >= limit) {
            stats.dropped += 1;
            return self.post_again(scope, &mut completion);
        }
        match completion.received_len() {
            Some(len) => stats.received.add(len),
            None => stats.dropped += 1,
        }
        if let Some(immediate) = write_immediate(&completion) {
            if self.count(scope, immediate) {
                return self.post_again(scope, &mut completion);
            } else if self.had_counter(immediate) {
                return self.keep_bare(scope, completion, stats);
            }
        }
        self.change_inbox(scope, |this| this.inbox.push_back(completion));
        self.readers.wake_one(scope);
    }

    /// Posts the buffer of a completion that no reader will replace it for. The queue pair has failed if this does.
    pub(super) fn post_again(&mut self, scope: &mut Scope<'_>, completion: &mut Completion) {
        let Some(buffer) = completion.buffer_mut().take() else { return };
        self.note_taken();
        if let Err(refused) = scope.queues.post_receive(self.key, buffer, completion.tag()) {
            scope.wakeups.recycle_from(refused);
        }
    }

    /// The common case of [`receive`](Self::receive), for speed: a message in a queue of its own that lacks no other
    /// receive, and whose pool has an idle buffer. An error says that waiting is all that is left to do.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn receive_at_once(
        &mut self,
        scope: &mut Scope<'_>,
        reader: &mut Reader,
    ) -> Option<Result<Completion, ()>> {
        let Receives::Own(refill) = &mut self.receives else { return None };
        if self.bare != 0 || refill.has_ended || scope.queues.receive_room(refill.key) != refill.withheld {
            return None;
        } else if self.inbox.is_empty() {
            reader.failures.get_or_insert(refill.failures());
            return Some(Err(()));
        }
        let buffer = refill.take_idle()?;
        refill.withheld -= 1;
        let tag = Tag::new(Kind::Receive, self.id.index, 0);
        if let Err(refused) = scope.queues.post_receive(refill.key, buffer, tag.0) {
            scope.wakeups.recycle_from(refused);
        }
        self.note_read();
        self.inbox.pop_front().map(Ok)
    }

    /// Takes the next message and replaces its receive. An error says that the pool is short, and that waiting is in vain.
    ///
    /// A sender may count on that receive as soon as the program has the message. So if no buffer is idle, the message
    /// stays until the pool has grown, or has failed to.
    #[inline]
    pub(super) fn receive(
        &mut self,
        scope: &mut Scope<'_>,
        reader: &mut Reader,
    ) -> Option<Result<Completion>> {
        if self.inbox.is_empty() {
            return self.refill_for(scope, reader).err().map(Err);
        }
        let is_bare = self.is_next_bare();
        let buffer = match &mut self.receives {
            Receives::Own(refill) => refill.take_idle(),
            _ => scope.common.refill.as_mut().filter(|_| is_bare).and_then(Refill::take_idle),
        };
        if buffer.is_none() && (is_bare || self.is_replaced_at_once(scope)) {
            let shortage = self.grow_for(scope, reader)?;
            // An immediate that has given its buffer back cannot be a message without another.
            if is_bare {
                return Some(Err(shortage));
            }
        }
        let mut message = self.take(scope)?;
        if is_bare {
            *message.buffer_mut() = buffer;
        } else if let Ok(false) = self.post(scope, buffer.into_iter()) {
            // A shortage matters only once no receive is left, and the job then tells the readers.
            self.grow(scope);
        }
        Some(Ok(message))
    }

    /// Whether taking a message leaves a queue of its own with a receive missing.
    fn is_replaced_at_once(&self, scope: &Scope<'_>) -> bool {
        matches!(&self.receives, Receives::Own(refill) if !refill.has_ended && scope.queues.receive_room(refill.key) >= refill.withheld)
    }

    /// Posts the receives that are missing because memory was short before.
    #[inline]
    fn refill_for(&mut self, scope: &mut Scope<'_>, reader: &mut Reader) -> Result<()> {
        let Some((refill, _)) = self.refill(&mut scope.common.refill) else { return Ok(()) };
        reader.failures.get_or_insert(refill.failures());
        if refill.missing(scope.queues) == 0 { Ok(()) } else { self.refill_slowly(scope, reader) }
    }

    #[cold]
    fn refill_slowly(&mut self, scope: &mut Scope<'_>, reader: &mut Reader) -> Result<()> {
        let shortage = match self.post(scope, iter::empty()) {
            Ok(true) => None,
            Ok(false) => self.grow_for(scope, reader),
            Err(error) => Some(error),
        };
        let is_starved =
            self.refill(&mut scope.common.refill).is_some_and(|(it, _)| it.is_starved(scope.queues));
        shortage.filter(|_| is_starved).map_or(Ok(()), Err)
    }

    /// Has the pool grown, unless that has failed since the reader came. It then returns why.
    #[cold]
    fn grow_for(&mut self, scope: &mut Scope<'_>, reader: &mut Reader) -> Option<Error> {
        let (refill, _) = self.refill(&mut scope.common.refill)?;
        let shortage = refill.shortage_since(*reader.failures.get_or_insert(refill.failures())).cloned();
        if shortage.is_none() {
            self.grow(scope);
        }
        shortage
    }

    #[cold]
    fn grow(&mut self, scope: &mut Scope<'_>) {
        let pair = matches!(self.receives, Receives::Own(_)).then_some(self.id);
        if self.refill(&mut scope.common.refill).is_some_and(|(refill, _)| refill.start_growing(true)) {
            scope.start(Job::Grow(pair));
        }
    }

    /// Posts what is missing, from `first` and then from idle buffers. Tells whether that was enough.
    #[inline]
    pub(super) fn post(
        &mut self,
        scope: &mut Scope<'_>,
        first: impl Iterator<Item = Buffer>,
    ) -> Result<bool> {
        match self.refill(&mut scope.common.refill) {
            Some((refill, tag)) => refill.post(scope.queues, first, tag, scope.wakeups),
            None => Ok(true),
        }
    }

    #[inline]
    fn is_next_bare(&mut self) -> bool {
        self.bare != 0 && self.inbox.front_mut().is_some_and(is_bare)
    }

    /// Takes the next message, and leaves its receive for the next [`post`](Self::post) to replace.
    #[inline]
    pub(super) fn take(&mut self, scope: &mut Scope<'_>) -> Option<Completion> {
        let message = self.change_inbox(scope, |this| {
            this.bare -= usize::from(this.is_next_bare());
            this.inbox.pop_front()
        })?;
        self.note_read();
        Some(message)
    }

    #[inline]
    fn note_read(&mut self) {
        self.readers.note_progress();
        self.note_taken();
    }

    /// Drops the unread messages, whose buffers may be all that a shared queue's pool has.
    pub(super) fn clear(&mut self, scope: &mut Scope<'_>) {
        while let Some(message) = self.take(scope) {
            scope.wakeups.recycle(message.into_buffer());
        }
        scope.common.duties -= usize::from(mem::take(&mut self.is_self_serving));
    }

    /// The only way to change how many messages are [held](Self::held), which decides how many receives are withheld.
    #[inline]
    pub(super) fn change_inbox<R>(
        &mut self,
        scope: &mut Scope<'_>,
        change: impl FnOnce(&mut Self) -> R,
    ) -> R {
        let before = self.held();
        let result = change(self);
        let after = self.held();
        match (&mut self.receives, &mut scope.common.refill) {
            (Receives::Own(refill), _) => refill.withheld = after,
            (&mut Receives::Shared { quota }, Some(shared)) => {
                shared.withheld += after.saturating_sub(quota);
                shared.withheld -= before.saturating_sub(quota);
            }
            _ => {}
        }
        result
    }

    #[inline]
    fn note_taken(&mut self) {
        if let Some(silent_failure) = &mut self.silent_failure {
            silent_failure.note_taken();
        }
    }

    /// Whether the queue pair may have failed unnoticed, as a task goes to sleep.
    #[inline]
    pub(super) fn may_have_failed_silently(&mut self, scope: &Scope<'_>) -> bool {
        self.silent_failure.as_mut().is_some_and(|silent_failure| {
            silent_failure.is_possible(scope.common.is_emptied && scope.queues.receive_room(self.key) == 0)
        })
    }

    /// Forgets its end, for a queue pair that is used again.
    pub(super) fn renew(&mut self) {
        if let Receives::Own(refill) = &mut self.receives {
            refill.has_ended = false;
        }
    }

    /// Posts no more receives of its own, and wakes all who wait for a message or a count.
    pub(super) fn end(&mut self, scope: &mut Scope<'_>) {
        if let Receives::Own(refill) = &mut self.receives {
            refill.has_ended = true;
            refill.keep_spare(None, scope.wakeups);
        }
        self.readers.wake_all(scope);
        for counter in self.counters.values() {
            scope.common.table.answer(counter.key, scope.wakeups);
        }
    }
}

#[inline]
pub(super) fn write_immediate(completion: &Completion) -> Option<u32> {
    if completion.operation() == Operation::ReceiveWrite { completion.immediate() } else { None }
}

/// A receive into a region has no buffer either, but such a pair has no counters.
pub(super) fn is_bare(completion: &mut Completion) -> bool {
    completion.buffer_mut().is_none()
}
