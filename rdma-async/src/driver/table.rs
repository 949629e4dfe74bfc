//! The table in which an outcome meets the future that awaits it, and in which all that waits stands in line.
//!
//! A ring's slot would not do for this. It is reused as soon as its request completes, which may be long before the
//! future is polled again, and a request that waits for room has none yet. So each has an entry here, whose key travels
//! in the request's tag. An entry owns nothing that the device touches.

use std::mem;
use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;

use rdma_core_safe::internal::Erased;
use rdma_core_safe::{Buffer, Error, Failed};

use super::batch::Batch;
use super::tag::Kind;
use crate::wake::Wakeups;

/// A request of any transport.
pub(crate) type Request<'a> = rdma_core_safe::Request<'a, Erased>;

/// How a transfer ended, with its buffer.
pub(crate) type Outcome = Result<Option<Buffer>, Failed<Option<Buffer>>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(pub(super) u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Life {
    #[default]
    Free,
    /// It is awaited, and all that it waits for is the completion of its one request.
    Posted,
    Awaited,
    /// These two have an outcome to collect.
    Succeeded,
    Failed,
    /// No future has its key. It is freed once it is out of its line, and no completion can come with that key.
    Abandoned,
}

/// A free one holds no waker, buffer, error, batch or work.
#[derive(Default)]
pub(super) struct Entry {
    life: Life,
    /// The completions that are still to come with its key.
    in_flight: u32,
    /// Its pair, or in a free one, the next free key.
    pair: u32,
    waker: Option<Waker>,
    buffer: Option<Buffer>,
    pub(super) batch: Option<Box<Batch>>,
    error: Option<Error>,
    previous: Option<Key>,
    next: Option<Key>,
    /// It is in a line for as long as it has this.
    pub(super) work: Option<Work>,
}

/// What an entry stands in line for.
pub(super) enum Work {
    Request {
        request: Request<'static>,
        kind: Kind,
        /// The bytes that it had borrowed, while the pool has no buffer for them.
        unpinned: Option<Arc<[u8]>>,
    },
    /// The rest of the entry's batch.
    Batch,
    Barrier,
    /// What the pair's protocol knows by this number.
    Protocol(usize),
    /// A message.
    Read,
    News(Topic),
}

/// Something about a whole pair that any number of tasks can wait for.
#[derive(Clone, Copy)]
pub(crate) enum Topic {
    End,
    /// The last sends of a pair that has stopped.
    Delivery,
}

/// Entries in the order of their coming, of which any can leave in constant time.
#[derive(Default)]
pub(super) struct Line {
    first: Option<Key>,
    last: Option<Key>,
    len: usize,
}

impl Line {
    #[inline]
    pub(super) fn first(&self) -> Option<Key> {
        self.first
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Entry {
    /// Whether a future still has its key, and no outcome yet.
    #[inline]
    pub(super) fn is_awaited(&self) -> bool {
        matches!(self.life, Life::Posted | Life::Awaited)
    }

    #[inline]
    pub(super) fn is_answered(&self) -> bool {
        matches!(self.life, Life::Succeeded | Life::Failed)
    }

    /// The one behind it in its line.
    pub(super) fn next(&self) -> Option<Key> {
        self.next
    }

    /// Notes a request with its key that the device has been given.
    #[inline]
    pub(super) fn count_post(&mut self) {
        self.in_flight += 1;
    }

    /// Makes `error` its outcome, unless it has had an earlier one. Follow this with `complete` or `settle`.
    #[cold]
    pub(super) fn record_failure(&mut self, error: Error) {
        if self.is_awaited() {
            self.life = Life::Awaited;
            self.error.get_or_insert(error);
        }
    }

    #[inline]
    fn keep(&mut self, buffer: Option<Buffer>) {
        // A transfer has at most one buffer, so there is nothing to drop.
        debug_assert!(self.buffer.is_none());
        mem::forget(mem::replace(&mut self.buffer, buffer));
    }

    #[inline]
    fn wake(&mut self, asleep: &mut usize, wakeups: &mut Wakeups) {
        if self.waker.is_some()
            && let Some(waker) = self.waker.take()
        {
            *asleep -= 1;
            wakeups.push(waker);
        }
    }

    #[inline]
    pub(super) fn will_wake(&self, waker: &Waker) -> bool {
        self.waker.as_ref().is_some_and(|kept| kept.will_wake(waker))
    }
}

/// Its entries stay initialised and are changed in place, which costs a fraction of moving them in and out of a slab.
#[derive(Default)]
pub(super) struct Table {
    entries: Vec<Entry>,
    /// The first free key, which may be one past the end.
    free: u32,
    /// How many entries each pair has, so that a pair with none need not search for them.
    of_pair: Vec<u32>,
    /// How many entries hold a waker.
    asleep: usize,
}

impl Index<Key> for Table {
    type Output = Entry;

    #[inline]
    fn index(&self, key: Key) -> &Entry {
        &self.entries[key.0 as usize]
    }
}

impl IndexMut<Key> for Table {
    #[inline]
    fn index_mut(&mut self, key: Key) -> &mut Entry {
        &mut self.entries[key.0 as usize]
    }
}

impl Table {
    pub(super) fn add_pair(&mut self, pair: usize) {
        self.of_pair.resize(self.of_pair.len().max(pair + 1), 0);
    }

    #[inline]
    pub(super) fn has_sleepers(&self) -> bool {
        self.asleep != 0
    }

    /// The key that the next [`insert`](Self::insert) will return.
    #[inline]
    pub(super) fn next_key(&self) -> Key {
        Key(self.free)
    }

    /// Adds an awaited entry, of which nothing has been posted.
    pub(super) fn insert(&mut self, pair: usize) -> Key {
        self.insert_as(pair, Life::Awaited, 0)
    }

    /// Adds one whose only request has been posted.
    #[inline]
    pub(super) fn insert_posted(&mut self, pair: usize) -> Key {
        self.insert_as(pair, Life::Posted, 1)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn insert_as(&mut self, pair: usize, life: Life, in_flight: u32) -> Key {
        let key = self.free;
        let entry = match self.entries.get_mut(key as usize) {
            Some(entry) => entry,
            None => Self::grow(&mut self.entries),
        };
        self.free = mem::replace(&mut entry.pair, pair as u32);
        entry.life = life;
        entry.in_flight = in_flight;
        self.of_pair[pair] += 1;
        Key(key)
    }

    /// Adds an entry that is awaited, or else abandoned from the start.
    pub(super) fn insert_for(&mut self, pair: usize, is_awaited: bool) -> Key {
        if is_awaited { self.insert(pair) } else { self.insert_abandoned(pair) }
    }

    /// Adds an entry that no future awaits. Put it in a line, or [`settle`](Self::settle) it.
    pub(super) fn insert_abandoned(&mut self, pair: usize) -> Key {
        self.insert_as(pair, Life::Abandoned, 0)
    }

    #[cold]
    fn grow(entries: &mut Vec<Entry>) -> &mut Entry {
        let pair = entries.len() as u32 + 1;
        entries.push_mut(Entry { pair, ..Entry::default() })
    }

    #[inline]
    fn release(entry: &mut Entry, key: Key, free: &mut u32, of_pair: &mut [u32]) {
        debug_assert!(entry.waker.is_none() && entry.buffer.is_none() && entry.error.is_none());
        debug_assert!(entry.in_flight == 0 && entry.work.is_none() && entry.batch.is_none());
        entry.life = Life::Free;
        let pair = mem::replace(&mut entry.pair, *free);
        *free = key.0;
        of_pair[pair as usize] -= 1;
    }

    /// Takes in the success of one of its requests. Tells whether that has given it an outcome to collect.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn succeed(&mut self, key: Key, buffer: Option<Buffer>, wakeups: &mut Wakeups) -> bool {
        let entry = &mut self.entries[key.0 as usize];
        if entry.life != Life::Posted {
            return self.succeed_in_part(key, buffer, wakeups);
        }
        entry.life = Life::Succeeded;
        entry.in_flight = 0;
        entry.keep(buffer);
        entry.wake(&mut self.asleep, wakeups);
        true
    }

    #[inline(never)]
    fn succeed_in_part(&mut self, key: Key, buffer: Option<Buffer>, wakeups: &mut Wakeups) -> bool {
        if let Some(batch) = &mut self[key].batch {
            batch.on_chain_moved();
        }
        self.complete(key, buffer, wakeups)
    }

    /// As `succeed`, for any completion.
    pub(super) fn complete(&mut self, key: Key, buffer: Option<Buffer>, wakeups: &mut Wakeups) -> bool {
        self[key].in_flight -= 1;
        self.settle(key, buffer, wakeups)
    }

    /// Gives it its buffer back, and ends it if nothing of it is posted or in line. Returns as `complete` does.
    pub(super) fn settle(&mut self, key: Key, buffer: Option<Buffer>, wakeups: &mut Wakeups) -> bool {
        let entry = &mut self.entries[key.0 as usize];
        let is_over = entry.in_flight == 0 && entry.work.is_none();
        if entry.life == Life::Abandoned {
            wakeups.recycle(buffer);
            if is_over {
                Self::release(entry, key, &mut self.free, &mut self.of_pair);
            }
            return false;
        }
        entry.keep(buffer);
        if is_over {
            self.answer(key, wakeups);
        }
        is_over
    }

    /// Wakes its future, which then finds its outcome.
    pub(super) fn answer(&mut self, key: Key, wakeups: &mut Wakeups) {
        let entry = &mut self.entries[key.0 as usize];
        entry.life = if entry.error.is_some() { Life::Failed } else { Life::Succeeded };
        entry.wake(&mut self.asleep, wakeups);
    }

    /// Fails it now, although the device may still hold its requests.
    #[cold]
    pub(super) fn fail_early(&mut self, key: Key, error: Error, wakeups: &mut Wakeups) {
        if self[key].is_awaited() {
            self[key].record_failure(error);
            self.answer(key, wakeups);
        }
    }

    /// Takes the buffer of one that has succeeded, after which the key is void. A failure is left for `take_failure`, so
    /// that a success fits in registers.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn collect(&mut self, key: Key) -> Option<Result<Option<Buffer>, ()>> {
        let entry = &mut self.entries[key.0 as usize];
        if entry.life != Life::Succeeded {
            return (entry.life == Life::Failed).then_some(Err(()));
        }
        let buffer = entry.buffer.take();
        Self::release(entry, key, &mut self.free, &mut self.of_pair);
        Some(Ok(buffer))
    }

    /// Takes the outcome of one that has failed, after which the key is void.
    #[cold]
    pub(super) fn take_failure(&mut self, key: Key, wakeups: &mut Wakeups) -> Failed<Option<Buffer>> {
        let entry = &mut self[key];
        let failed = Failed::new(entry.error.take().expect("it has failed"), entry.buffer.take());
        self.abandon(key, wakeups);
        failed
    }

    /// Drops its waker, unwoken.
    pub(super) fn unwatch(&mut self, key: Key, wakeups: &mut Wakeups) {
        let waker = self[key].waker.take();
        self.asleep -= usize::from(waker.is_some());
        wakeups.discard(waker);
    }

    /// Voids the key of one that is in no line, and whose future has gone.
    pub(super) fn abandon(&mut self, key: Key, wakeups: &mut Wakeups) {
        self.unwatch(key, wakeups);
        let entry = &mut self[key];
        entry.life = Life::Abandoned;
        entry.error = None;
        entry.batch = None;
        let buffer = entry.buffer.take();
        self.settle(key, buffer, wakeups);
    }

    /// Keeps `waker` until it is next answered.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn watch(&mut self, key: Key, waker: Waker, wakeups: &mut Wakeups) {
        let entry = &mut self.entries[key.0 as usize];
        match entry.waker.replace(waker) {
            None => self.asleep += 1,
            old => wakeups.discard(old),
        }
    }

    /// Puts it at the end of a line.
    #[inline]
    pub(super) fn push_back(&mut self, line: &mut Line, key: Key, work: Work) {
        let previous = line.last.replace(key);
        match previous {
            Some(previous) => self[previous].next = Some(key),
            None => line.first = Some(key),
        }
        line.len += 1;
        let entry = &mut self[key];
        if entry.life == Life::Succeeded {
            // A reader that was woken for nothing.
            entry.life = Life::Awaited;
        }
        entry.previous = previous;
        entry.next = None;
        debug_assert!(entry.work.is_none());
        mem::forget(entry.work.replace(work));
    }

    /// Moves the last of a line to its front.
    pub(super) fn move_last_to_front(&mut self, line: &mut Line) {
        let (Some(first), Some(last)) = (line.first, line.last) else { return };
        let Some(previous) = self[last].previous.take() else { return };
        self[previous].next = None;
        self[last].next = Some(first);
        self[first].previous = Some(last);
        line.first = Some(last);
        line.last = Some(previous);
    }

    /// Takes it out of its line, which must be this one, and returns its work.
    #[inline]
    pub(super) fn unlink(&mut self, line: &mut Line, key: Key) -> Work {
        let Entry { previous, next, .. } = self[key];
        match previous {
            Some(previous) => self[previous].next = next,
            None => line.first = next,
        }
        match next {
            Some(next) => self[next].previous = previous,
            None => line.last = previous,
        }
        line.len -= 1;
        self[key].work.take().expect("it is in a line")
    }

    /// Takes up to `count` from the front of a line, and answers them.
    #[inline]
    pub(super) fn wake(&mut self, line: &mut Line, count: usize, wakeups: &mut Wakeups) {
        for _ in 0..count {
            let Some(key) = line.first else { break };
            // Those who wait in such a line have nothing to drop.
            mem::forget(self.unlink(line, key));
            self.answer(key, wakeups);
        }
    }

    /// The keys of one pair, by a search of the whole table.
    pub(super) fn keys_of(&self, pair: usize) -> Vec<Key> {
        let is_its = |&key: &Key| self[key].life != Life::Free && self[key].pair as usize == pair;
        (0..self.entries.len() as u32).map(Key).filter(is_its).take(self.of_pair[pair] as usize).collect()
    }

    /// The keys of one pair's entries of which the device has a request.
    pub(super) fn keys_in_flight(&self, pair: usize) -> Vec<Key> {
        self.keys_of(pair).into_iter().filter(|&key| self[key].in_flight != 0).collect()
    }

    /// Frees the entries of a pair whose queue pair is gone. Only forgotten futures can still have their keys.
    pub(super) fn remove_pair(&mut self, pair: usize, wakeups: &mut Wakeups) {
        for key in self.keys_of(pair) {
            self[key].in_flight = 0;
            self.abandon(key, wakeups);
        }
    }
}
