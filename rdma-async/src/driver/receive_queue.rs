//! A receive queue, the messages that have arrived on it, and the buffers that replace theirs.
//!
//! How many receives are missing is never stored. It is the ring's room, less the unread messages that must
//! hold the sender back.

use std::collections::VecDeque;
use std::{iter, mem};

use rdma_core_safe::transport::Transport;
use rdma_core_safe::{Buffer, BufferPool, Completion, Operation, QueuePair, Queues, ReceiveKey, Result};

use super::readers::Readers;
use super::state::Scope;
use super::tag::{Kind, Tag};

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
            return Ok(
                queues.post_receive_batch(self.key, buffers.take(count).map(|buffer| (buffer, tag.0)))?
            );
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

    /// The tag of its own receives.
    #[inline]
    pub(super) fn tag(&self, number: u32) -> Tag {
        Tag::new(Kind::Receive, self.index, number as usize)
    }

    #[inline]
    pub(super) fn deliver(&mut self, scope: &mut Scope<'_>, completion: Completion) {
        let Some(completion) = self.count(scope, completion) else { return };
        self.change_inbox(scope, |inbox| inbox.push_back(completion));
        self.wake_a_reader(scope);
    }

    #[inline]
    pub(super) fn wake_a_reader(&mut self, scope: &mut Scope<'_>) {
        self.readers.wake_one(scope, self.index);
    }

    /// Gives the completion back, unless it is a WRITE's immediate that the program counts.
    #[inline]
    fn count(&mut self, scope: &mut Scope<'_>, completion: Completion) -> Option<Completion> {
        let immediate = completion.immediate().filter(|_| completion.operation() == Operation::ReceiveWrite);
        let Some(counter) = immediate.and_then(|immediate| scope.tables.counters.get(self.index, immediate))
        else {
            return Some(completion);
        };
        counter.increment(scope.wakeups);
        self.note_taken();
        // Nobody will read this one and replace its buffer. The queue pair has failed if this does.
        let (tag, buffer) = (completion.tag(), completion.into_buffer()?);
        if let Err(refused) = scope.queues.post_receive(self.key, buffer, tag) {
            scope.wakeups.recycle(refused.into_parts().1);
        }
        None
    }

    /// Counts what is unread, for a counter that is new.
    pub(super) fn count_unread(&mut self, scope: &mut Scope<'_>) {
        for completion in self.change_inbox(scope, mem::take) {
            let kept = self.count(scope, completion);
            self.change_inbox(scope, |inbox| inbox.extend(kept));
        }
    }

    #[inline]
    pub(super) fn take(&mut self, scope: &mut Scope<'_>) -> Option<Completion> {
        let message = self.change_inbox(scope, VecDeque::pop_front)?;
        self.readers.note_progress();
        self.note_taken();
        Some(message)
    }

    /// Drops the unread messages, whose buffers may be all that a shared queue's pool has.
    pub(super) fn clear(&mut self, scope: &mut Scope<'_>) {
        while let Some(message) = self.take(scope) {
            scope.wakeups.recycle(message.into_buffer());
        }
    }

    /// The only way to change the inbox, since its length decides what a shared queue withholds.
    #[inline]
    fn change_inbox<R>(
        &mut self,
        scope: &mut Scope<'_>,
        change: impl FnOnce(&mut VecDeque<Completion>) -> R,
    ) -> R {
        let (before, result) = (self.inbox.len(), change(&mut self.inbox));
        if let (Source::Shared { quota }, Some(shared)) = (&self.source, &mut scope.tables.shared) {
            shared.withheld += self.inbox.len().saturating_sub(*quota);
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
