//! A receive queue, the messages that have arrived on it, and the buffers that replace theirs.
//!
//! How many receives are missing is never stored. It is the ring's room, less the unread messages that must
//! hold the sender back.

use std::collections::VecDeque;
use std::{iter, mem};

use rdma_core_safe::transport::Transport;
use rdma_core_safe::{Buffer, BufferPool, Completion, Operation, QueuePair, Queues, ReceiveKey, Result};

use super::readers::Readers;
use super::state::{Scope, Tables};
use super::tag::{Kind, Tag};
use crate::Stats;

/// The receives that a datagram socket has beyond its limit on unread ones, so that it sees what it must drop.
pub(crate) const SPARE_DATAGRAMS: usize = 16;

/// How many dropped counters a pair remembers, and how many of their immediates it keeps unread.
const DROPPED_COUNTERS: usize = 4096;
const BARE_IMMEDIATES: usize = 1024;

/// Keeps one queue full of receives of one size.
#[derive(Clone)]
pub(crate) struct Refill {
    pub(crate) key: ReceiveKey,
    pub(crate) pool: BufferPool,
    pub(crate) len: usize,
    pub(crate) depth: usize,
}

impl Refill {
    /// Posts `first` and then idle buffers, as one chain of up to `count`, and returns how many.
    ///
    /// It never grows the pool, which would register memory under the lock.
    #[inline]
    pub(super) fn post(
        &self,
        queues: &mut Queues,
        first: impl Iterator<Item = Buffer>,
        count: usize,
        tag: Tag,
    ) -> Result<usize> {
        let mut buffers = first.chain(iter::from_fn(|| self.pool.take_idle(self.len)));
        if count != 1 {
            return Ok(queues
                .post_receive_batch(self.key, &mut buffers.take(count).map(|buffer| (buffer, tag.0)))?);
        }
        buffers.next().map_or(Ok(0), |buffer| Ok(queues.post_receive(self.key, buffer, tag.0).map(|()| 1)?))
    }
}

/// The driver's shared receive queue.
pub(super) struct SharedReceives {
    pub(super) refill: Refill,
    /// The unread messages beyond their pairs' quotas. Their receives are replaced only as they are read.
    withheld: usize,
    /// Whether the pool is being grown on the blocking pool.
    pub(super) is_growing: bool,
    /// Whether the readers have been woken to hear that no receive could be posted. Telling them once keeps
    /// that linear.
    pub(super) has_told_readers: bool,
}

impl SharedReceives {
    pub(super) fn new(refill: Refill) -> Self {
        Self { refill, withheld: 0, is_growing: false, has_told_readers: false }
    }

    #[inline]
    pub(super) fn missing(&self, queues: &Queues) -> usize {
        // A queue that has refused a post has no room, whatever is withheld.
        queues.receive_room(self.refill.key).saturating_sub(self.withheld)
    }
}

/// Where a pair's receives come from.
pub(crate) enum Source {
    Own(Refill),
    /// The driver's shared queue. A pair may leave `quota` messages unread at no cost to the others.
    Shared {
        quota: usize,
    },
    /// The program posts them, into regions.
    Program,
}

pub(super) struct ReceiveQueue {
    index: usize,
    pub(super) key: ReceiveKey,
    source: Source,
    is_datagram: bool,
    inbox: VecDeque<Completion>,
    /// The values of its latest dropped counters. Nobody may ever read those, so they must not hold the sender back.
    dropped_counters: VecDeque<u32>,
    /// How many such immediates are in the inbox. They are *bare*: their buffers have been posted again.
    bare: usize,
    /// Whether it counts in [`Tables::self_serving`](super::state::Tables::self_serving).
    is_self_serving: bool,
    pub(super) readers: Readers,
    /// On a device that misses late receives: the messages taken since it was last known to hold all of them.
    taken_since_full: Option<usize>,
    depth: usize,
}

impl ReceiveQueue {
    pub(super) fn new<T: Transport, S>(index: usize, queue_pair: &QueuePair<T, S>, source: Source) -> Self {
        let (depth, quirks) = (queue_pair.capacities().receive_depth, queue_pair.domain().context().quirks());
        Self {
            index,
            key: queue_pair.key().into(),
            source,
            is_datagram: T::DATAGRAM,
            inbox: VecDeque::with_capacity(depth),
            dropped_counters: VecDeque::new(),
            bare: 0,
            is_self_serving: false,
            readers: Readers::default(),
            taken_since_full: (quirks.misses_late_receives() && depth != 0).then_some(0),
            depth,
        }
    }

    pub(super) fn is_datagram(&self) -> bool {
        self.is_datagram
    }

    #[inline]
    pub(super) fn source(&self) -> &Source {
        &self.source
    }

    #[inline]
    pub(super) fn unread(&self) -> usize {
        self.inbox.len()
    }

    /// How many of the unread messages hold a receive's buffer.
    #[inline]
    pub(super) fn held(&self) -> usize {
        self.inbox.len() - self.bare
    }

    #[inline]
    pub(super) fn is_next_bare(&mut self) -> bool {
        self.bare != 0 && self.inbox.front_mut().is_some_and(is_bare)
    }

    /// Has the driver watch its completions from now on, whoever waits.
    pub(super) fn serve_itself(&mut self, tables: &mut Tables) {
        tables.self_serving += usize::from(!mem::replace(&mut self.is_self_serving, true));
    }

    /// The tag of its own receives.
    #[inline]
    pub(super) fn tag(&self, number: u32) -> Tag {
        Tag::new(Kind::Receive, self.index, number as usize)
    }

    #[inline]
    pub(super) fn deliver(&mut self, scope: &mut Scope<'_>, mut completion: Completion, stats: &mut Stats) {
        if self.is_datagram && self.inbox.len() + SPARE_DATAGRAMS >= self.depth.max(SPARE_DATAGRAMS + 1) {
            stats.dropped += 1;
            return self.post_again(scope, &mut completion);
        }
        match completion.received_len().filter(|_| completion.is_success()) {
            Some(len) => stats.received.add(len),
            None => stats.dropped += 1,
        }
        let immediate = write_immediate(&completion);
        if immediate.is_some_and(|immediate| self.count(scope, immediate, &mut completion)) {
            return;
        }
        if immediate.is_some_and(|immediate| self.dropped_counters.contains(&immediate)) {
            self.keep_bare(scope, completion, stats);
        } else {
            self.change_inbox(scope, |this| this.inbox.push_back(completion));
        }
        self.wake_a_reader(scope);
    }

    #[cold]
    fn keep_bare(&mut self, scope: &mut Scope<'_>, mut completion: Completion, stats: &mut Stats) {
        self.post_again(scope, &mut completion);
        if self.bare == BARE_IMMEDIATES {
            let oldest = self.inbox.iter_mut().position(is_bare).expect("they are counted");
            self.inbox.remove(oldest);
            self.bare -= 1;
            stats.dropped += 1;
        }
        self.inbox.push_back(completion);
        self.bare += 1;
    }

    #[inline]
    pub(super) fn wake_a_reader(&mut self, scope: &mut Scope<'_>) {
        self.readers.wake_one(scope, self.index);
    }

    /// Counts a WRITE's immediate if it has a counter, and tells whether it has.
    #[inline]
    fn count(&mut self, scope: &mut Scope<'_>, immediate: u32, completion: &mut Completion) -> bool {
        let Some(counter) = scope.tables.counters.get(self.index, immediate) else { return false };
        counter.increment(scope.wakeups);
        self.post_again(scope, completion);
        true
    }

    /// Posts the buffer of a completion that no reader will replace it for. The queue pair has failed if this does.
    #[inline]
    fn post_again(&mut self, scope: &mut Scope<'_>, completion: &mut Completion) {
        let Some(buffer) = completion.buffer_mut().take() else { return };
        self.note_taken();
        if let Err(refused) = scope.queues.post_receive(self.key, buffer, completion.tag()) {
            scope.wakeups.recycle(refused.into_parts().1);
        }
    }

    /// Counts those of a new counter's immediates that are unread.
    pub(super) fn on_counter_added(&mut self, scope: &mut Scope<'_>, immediate: u32) {
        self.dropped_counters.retain(|&dropped| dropped != immediate);
        let mut counted = Vec::new();
        self.change_inbox(scope, |this| {
            for _ in 0..this.inbox.len() {
                let mut completion = this.inbox.pop_front().expect("it has that many");
                if write_immediate(&completion) == Some(immediate) {
                    this.bare -= usize::from(is_bare(&mut completion));
                    counted.push(completion);
                } else {
                    this.inbox.push_back(completion);
                }
            }
        });
        for mut completion in counted {
            self.count(scope, immediate, &mut completion);
        }
    }

    pub(super) fn on_counter_dropped(&mut self, scope: &mut Scope<'_>, immediate: u32) {
        if self.dropped_counters.len() == DROPPED_COUNTERS {
            self.dropped_counters.pop_front();
        }
        self.dropped_counters.push_back(immediate);
        self.serve_itself(scope.tables);
    }

    #[inline]
    pub(super) fn take(&mut self, scope: &mut Scope<'_>) -> Option<Completion> {
        let message = self.change_inbox(scope, |this| {
            this.bare -= usize::from(this.is_next_bare());
            this.inbox.pop_front()
        })?;
        self.readers.note_progress();
        self.note_taken();
        Some(message)
    }

    /// Drops the unread messages, whose buffers may be all that a shared queue's pool has.
    pub(super) fn clear(&mut self, scope: &mut Scope<'_>) {
        while let Some(message) = self.take(scope) {
            scope.wakeups.recycle(message.into_buffer());
        }
        scope.tables.self_serving -= usize::from(mem::take(&mut self.is_self_serving));
    }

    /// The only way to change how many messages are [held](Self::held), which decides what a shared queue withholds.
    #[inline]
    fn change_inbox<R>(&mut self, scope: &mut Scope<'_>, change: impl FnOnce(&mut Self) -> R) -> R {
        let before = self.held();
        let result = change(self);
        if let (Source::Shared { quota }, Some(shared)) = (&self.source, &mut scope.tables.shared) {
            shared.withheld += self.held().saturating_sub(*quota);
            shared.withheld -= before.saturating_sub(*quota);
        }
        result
    }

    #[inline]
    fn note_taken(&mut self) {
        self.taken_since_full.iter_mut().for_each(|taken| *taken += 1);
    }

    /// Whether the queue pair may have failed unnoticed, as a reader goes to sleep.
    ///
    /// Once a queue's worth of messages has been taken, there may have been a moment with no receive posted. If
    /// Soft-RoCE failed the queue pair then, it raised no event, and flushes later receives only on another move
    /// to ERR. `is_current` says that the completion queue was found empty.
    pub(super) fn may_have_failed_silently(&mut self, queues: &Queues, is_current: bool) -> bool {
        let Some(taken) = &mut self.taken_since_full else { return false };
        let may_have = *taken >= self.depth || matches!(self.source, Source::Program) && *taken != 0;
        if is_current && queues.receive_room(self.key) == 0 {
            *taken = 0;
        }
        may_have
    }
}

#[inline]
fn write_immediate(completion: &Completion) -> Option<u32> {
    completion.immediate().filter(|_| completion.operation() == Operation::ReceiveWrite)
}

/// A receive into a region has no buffer either, but such a pair has no counters.
fn is_bare(completion: &mut Completion) -> bool {
    completion.buffer_mut().is_none()
}
