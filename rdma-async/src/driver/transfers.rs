//! The table in which a send's outcome meets the future that awaits it.
//!
//! A ring's slot is reused as soon as its request completes, which may be long before the future is polled
//! again. So outcomes wait here, under a key that travels in the request's tag.

use std::task::Waker;

use rdma_core_safe::{Buffer, Error, Failed};

use super::batch::Batch;
use crate::lists::Position;
use crate::wake::Wakeups;

/// How a transfer ended, with its buffer.
pub(crate) type Outcome = Result<Option<Buffer>, Failed<Option<Buffer>>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Free,
    Awaited,
    /// It has an outcome to collect.
    Answered,
    /// Its future has gone, but a completion may still come with its key, which must not be reused until then.
    Abandoned,
}

/// It owns nothing that the device touches. A free one holds no waker, buffer, batch or error.
#[derive(Default)]
struct Transfer {
    stage: Stage,
    /// The completions that are still to come with its key.
    in_flight: u32,
    batch: Option<Box<Batch>>,
    /// Its pair, or in a free one, the next free key.
    link: usize,
    parked: Option<Position>,
    waker: Option<Waker>,
    buffer: Option<Buffer>,
    error: Option<Error>,
}

/// Its entries stay initialised and are changed in place, which costs a fraction of moving them in and out of
/// a slab.
#[derive(Default)]
pub(super) struct Transfers {
    entries: Vec<Transfer>,
    /// The first free key, which may be one past the end.
    free: usize,
    /// How many entries each pair has, so that a pair with none need not search for them.
    of_pair: Vec<u32>,
    /// How many entries hold a waker.
    asleep: usize,
}

impl Transfers {
    pub(super) fn add_pair(&mut self, pair: usize) {
        self.of_pair.resize(self.of_pair.len().max(pair + 1), 0);
    }

    #[inline]
    pub(super) fn has_sleepers(&self) -> bool {
        self.asleep != 0
    }

    /// Adds one that is neither posted nor parked yet, and returns its key.
    #[inline]
    pub(super) fn insert(&mut self, pair: usize) -> usize {
        let key = self.free;
        let entry = match self.entries.get_mut(key) {
            Some(entry) => entry,
            None => self.grow(),
        };
        let next = std::mem::replace(&mut entry.link, pair);
        entry.stage = Stage::Awaited;
        self.free = next;
        self.of_pair[pair] += 1;
        key
    }

    #[cold]
    fn grow(&mut self) -> &mut Transfer {
        let link = self.entries.len() + 1;
        self.entries.push_mut(Transfer { link, ..Transfer::default() })
    }

    #[inline]
    fn remove(&mut self, key: usize) {
        let entry = &mut self.entries[key];
        debug_assert!(entry.waker.is_none() && entry.buffer.is_none() && entry.error.is_none());
        debug_assert!(entry.in_flight == 0 && entry.parked.is_none() && entry.batch.is_none());
        entry.stage = Stage::Free;
        let pair = std::mem::replace(&mut entry.link, self.free);
        self.free = key;
        self.of_pair[pair] -= 1;
    }

    /// Notes a request with its key that the device has been given.
    #[inline]
    pub(super) fn count_post(&mut self, key: usize) {
        self.entries[key].in_flight += 1;
    }

    pub(super) fn set_batch(&mut self, key: usize, batch: Batch) {
        self.entries[key].batch = Some(batch.into());
    }

    #[inline]
    pub(super) fn batch(&mut self, key: usize) -> Option<&mut Batch> {
        self.entries[key].batch.as_deref_mut()
    }

    /// Takes the batch of one that has its outcome. That must come before `collect`.
    pub(super) fn take_batch(&mut self, key: usize) -> Option<Box<Batch>> {
        let entry = &mut self.entries[key];
        entry.batch.take_if(|_| entry.stage == Stage::Answered)
    }

    /// Notes where the rest of it waits for room, or that nothing of it does any more.
    pub(super) fn set_parked(&mut self, key: usize, position: Option<Position>) {
        self.entries[key].parked = position;
    }

    pub(super) fn parked(&self, key: usize) -> Option<Position> {
        self.entries[key].parked
    }

    /// Takes in the completion of one of its requests.
    #[inline]
    pub(super) fn complete(&mut self, key: usize, buffer: Option<Buffer>, wakeups: &mut Wakeups) {
        self.entries[key].in_flight -= 1;
        self.settle(key, buffer, wakeups);
    }

    /// Makes `error` its outcome, unless it has had an earlier one. Follow this with `complete` or `settle`.
    #[cold]
    pub(super) fn record_failure(&mut self, key: usize, error: Error) {
        let entry = &mut self.entries[key];
        if entry.stage == Stage::Awaited {
            entry.error.get_or_insert(error);
        }
    }

    /// Gives it its buffer back, and ends it if nothing of it is posted or parked.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn settle(&mut self, key: usize, buffer: Option<Buffer>, wakeups: &mut Wakeups) {
        let entry = &mut self.entries[key];
        let is_over = entry.in_flight == 0 && entry.parked.is_none();
        if entry.stage == Stage::Abandoned {
            wakeups.recycle(buffer);
            if is_over {
                self.remove(key);
            }
            return;
        }
        // A transfer has at most one buffer, so there is nothing to drop.
        debug_assert!(entry.buffer.is_none());
        std::mem::forget(std::mem::replace(&mut entry.buffer, buffer));
        if is_over {
            self.answer(key, wakeups);
        }
    }

    #[inline]
    fn answer(&mut self, key: usize, wakeups: &mut Wakeups) {
        self.entries[key].stage = Stage::Answered;
        if let Some(waker) = self.replace_waker(key, None) {
            wakeups.push(waker);
        }
    }

    /// Fails it now, although the device may still hold its requests.
    #[cold]
    pub(super) fn fail_early(&mut self, key: usize, error: Error, wakeups: &mut Wakeups) {
        if self.entries[key].stage == Stage::Awaited {
            self.record_failure(key, error);
            self.answer(key, wakeups);
        }
    }

    /// Takes its outcome if it has one, after which the key is void.
    #[inline]
    pub(super) fn collect(&mut self, key: usize) -> Option<Outcome> {
        let entry = &mut self.entries[key];
        if entry.stage != Stage::Answered {
            return None;
        }
        let outcome = match (entry.buffer.take(), entry.error.is_some()) {
            (buffer, false) => Ok(buffer),
            (buffer, true) => Err(Failed::new(entry.error.take()?, buffer)),
        };
        match entry.in_flight {
            0 => self.remove(key),
            _ => entry.stage = Stage::Abandoned,
        }
        Some(outcome)
    }

    /// Voids the key of one whose future has gone.
    pub(super) fn abandon(&mut self, key: usize, wakeups: &mut Wakeups) {
        wakeups.discard(self.replace_waker(key, None));
        let entry = &mut self.entries[key];
        entry.stage = Stage::Abandoned;
        entry.error = None;
        entry.batch = None;
        let buffer = entry.buffer.take();
        self.settle(key, buffer, wakeups);
    }

    #[inline]
    pub(super) fn will_wake(&self, key: usize, waker: &Waker) -> bool {
        self.entries[key].waker.as_ref().is_some_and(|kept| kept.will_wake(waker))
    }

    /// Wakes `waker` when it has its outcome, which may be at once.
    #[inline]
    pub(super) fn watch(&mut self, key: usize, waker: Waker, wakeups: &mut Wakeups) {
        match self.entries[key].stage {
            Stage::Answered => wakeups.push(waker),
            _ => wakeups.discard(self.replace_waker(key, Some(waker))),
        }
    }

    /// The only place that changes an entry's waker, and so the count of them.
    #[inline]
    fn replace_waker(&mut self, key: usize, waker: Option<Waker>) -> Option<Waker> {
        self.asleep += usize::from(waker.is_some());
        let old = std::mem::replace(&mut self.entries[key].waker, waker);
        self.asleep -= usize::from(old.is_some());
        old
    }

    /// The keys of one pair, by a search of the whole table.
    pub(super) fn keys_of(&self, pair: usize) -> Vec<usize> {
        let is_its = |&key: &usize| self.entries[key].stage != Stage::Free && self.entries[key].link == pair;
        (0..self.entries.len()).filter(is_its).take(self.of_pair[pair] as usize).collect()
    }

    /// Whether the device has a request of any of a pair's.
    pub(super) fn has_in_flight(&self, pair: usize) -> bool {
        self.keys_of(pair).into_iter().any(|key| self.entries[key].in_flight != 0)
    }

    /// Frees the entries of a pair whose queue pair is gone. Only forgotten futures can still have their keys.
    pub(super) fn remove_pair(&mut self, pair: usize, wakeups: &mut Wakeups) {
        for key in self.keys_of(pair) {
            self.entries[key].in_flight = 0;
            self.abandon(key, wakeups);
        }
    }
}
