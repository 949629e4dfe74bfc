//! Counts of the WRITEs that have arrived with a given immediate.

use std::collections::BTreeMap;
use std::task::Waker;

use crate::wake::Wakeups;

/// By pair and immediate.
#[derive(Default)]
pub(super) struct Counters(BTreeMap<(usize, u32), Counter>);

#[derive(Default)]
pub(super) struct Counter {
    count: u64,
    /// The count that a task sleeps for, with its waker.
    waiter: Option<(u64, Waker)>,
}

impl Counters {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether it is new.
    pub(super) fn add(&mut self, pair: usize, immediate: u32) -> bool {
        let before = self.0.len();
        self.0.entry((pair, immediate)).or_default();
        self.0.len() != before
    }

    pub(super) fn remove(&mut self, pair: usize, immediate: u32, wakeups: &mut Wakeups) {
        self.0.remove(&(pair, immediate)).into_iter().for_each(|mut counter| counter.watch(None, wakeups));
    }

    #[inline]
    pub(super) fn get(&mut self, pair: usize, immediate: u32) -> Option<&mut Counter> {
        self.0.get_mut(&(pair, immediate))
    }

    pub(super) fn wake_all(&mut self, pair: usize, wakeups: &mut Wakeups) {
        let waiters =
            self.0.range_mut((pair, 0)..=(pair, u32::MAX)).filter_map(|(_, counter)| counter.waiter.take());
        waiters.for_each(|(_, waker)| wakeups.push(waker));
    }

    /// Removes those that were forgotten, after `wake_all`.
    pub(super) fn remove_pair(&mut self, pair: usize) {
        self.0.extract_if((pair, 0)..=(pair, u32::MAX), |_, _| true).for_each(drop);
    }
}

impl Counter {
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    pub(super) fn increment(&mut self, wakeups: &mut Wakeups) {
        self.count += 1;
        if let Some((_, waker)) = self.waiter.take_if(|(wanted, _)| *wanted <= self.count) {
            wakeups.push(waker);
        }
    }

    /// Subtracts `wanted` if that many have arrived, and tells whether they had.
    pub(super) fn take(&mut self, wanted: u64) -> bool {
        self.count.checked_sub(wanted).map(|rest| self.count = rest).is_some()
    }

    pub(super) fn watch(&mut self, waiter: Option<(u64, Waker)>, wakeups: &mut Wakeups) {
        wakeups.discard(std::mem::replace(&mut self.waiter, waiter).map(|(_, waker)| waker));
    }
}
