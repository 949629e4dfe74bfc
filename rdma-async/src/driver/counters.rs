//! Counting the WRITEs that arrive with a given immediate, in place of keeping each as a message.

use std::task::Waker;

use rdma_core_safe::{Completion, Error, ErrorKind, Result};

use super::receive_queue::{Counter, ReceiveQueue, is_bare, write_immediate};
use super::scope::Scope;
use crate::stats::Stats;

/// How many dropped counters a pair remembers, and how many of their immediates it keeps unread.
const DROPPED_COUNTERS: usize = 4096;
pub(crate) const BARE_IMMEDIATES: usize = 1024;

impl ReceiveQueue {
    /// Starts to count the WRITEs with this immediate, beginning with those that are unread.
    pub(crate) fn add_counter(&mut self, scope: &mut Scope<'_>, immediate: u32) -> Result<()> {
        if self.counters.contains_key(&immediate) {
            let message = format_args!("cannot count the immediate {immediate}: it has a counter already");
            return Err(Error::new(ErrorKind::InvalidState, message));
        }
        let key = scope.common.table.insert(self.id.index);
        self.counters.insert(immediate, Counter { count: 0, wanted: 0, key });
        self.dropped_counters.retain(|&dropped| dropped != immediate);
        self.serve_itself(scope);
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
            self.count(scope, immediate);
            self.post_again(scope, &mut completion);
        }
        Ok(())
    }

    pub(crate) fn remove_counter(&mut self, scope: &mut Scope<'_>, immediate: u32) {
        if let Some(counter) = self.counters.remove(&immediate) {
            scope.common.table.abandon(counter.key, scope.wakeups);
        }
        if self.dropped_counters.len() == DROPPED_COUNTERS {
            self.dropped_counters.pop_front();
        }
        self.dropped_counters.push_back(immediate);
    }

    /// Counts a WRITE's immediate if it has a counter, and tells whether it has.
    pub(crate) fn count(&mut self, scope: &mut Scope<'_>, immediate: u32) -> bool {
        let Some(counter) = self.counters.get_mut(&immediate) else { return false };
        counter.count += 1;
        if counter.count >= counter.wanted {
            scope.common.table.answer(counter.key, scope.wakeups);
        }
        true
    }

    /// Whether an immediate had a counter that was dropped, so that it must not hold the sender back.
    pub(crate) fn had_counter(&self, immediate: u32) -> bool {
        self.dropped_counters.contains(&immediate)
    }

    /// The count of an immediate that has a counter.
    pub(crate) fn count_of(&mut self, immediate: u32) -> &mut u64 {
        &mut self.counters.get_mut(&immediate).expect("its handle is alive").count
    }

    /// Replaces the waker that a counter wakes at the `wanted` count.
    pub(super) fn watch_count(&mut self, scope: &mut Scope<'_>, immediate: u32, wanted: u64, waker: Waker) {
        let counter = self.counters.get_mut(&immediate).expect("its handle is alive");
        counter.wanted = wanted;
        scope.common.table.watch(counter.key, waker, scope.wakeups);
    }

    /// Keeps the immediate of a dropped counter, without its buffer.
    #[cold]
    pub(super) fn keep_bare(&mut self, scope: &mut Scope<'_>, mut completion: Completion, stats: &mut Stats) {
        self.post_again(scope, &mut completion);
        if self.bare == BARE_IMMEDIATES {
            let oldest = self.inbox.iter_mut().position(is_bare).expect("they are counted");
            self.inbox.remove(oldest);
            self.bare -= 1;
            stats.dropped += 1;
        }
        self.inbox.push_back(completion);
        self.bare += 1;
        self.readers.wake_one(scope);
    }
}
