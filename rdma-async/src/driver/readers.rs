//! The tasks that wait for a message on one queue pair.
//!
//! A message wakes one of them, so that it costs the same however many wait. But the one that is woken may
//! have been forgotten, and nothing can tell that except that it does not come. So while others still sleep
//! beside an unread message, the driver looks again after [`PATIENCE`]. If no message has been taken by then, it
//! wakes more, twice as many each time. No wake-up is ever lost, and with one reader no alarm is ever set.

use std::task::Waker;
use std::time::Duration;

use super::state::Scope;
use crate::lists::{List, Ticket};

pub(super) const PATIENCE: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(super) struct Readers {
    asleep: List,
    /// While the pair is listed as unclaimed, how many to wake at the next look. Taking a message makes it 0.
    next_wake: Option<usize>,
}

impl Readers {
    /// Replaces a future's waker. Returns whether the future had been woken.
    #[inline]
    pub(super) fn watch(&mut self, scope: &mut Scope<'_>, ticket: &mut Ticket, waker: Option<Waker>) -> bool {
        let had_slept = ticket.is_used();
        let old = scope.tables.waiters.replace(&mut self.asleep, ticket, waker);
        let was_woken = had_slept && old.is_none();
        scope.wakeups.discard(old);
        was_woken
    }

    /// Wakes the one that has waited longest, for a message on the pair at `index`.
    #[inline]
    pub(super) fn wake_one(&mut self, scope: &mut Scope<'_>, index: usize) {
        self.wake(scope, 1);
        if !self.asleep.is_empty() && self.next_wake.is_none() {
            self.next_wake = Some(0);
            scope.tables.unclaimed.push(index);
        }
    }

    pub(super) fn wake_all(&mut self, scope: &mut Scope<'_>) {
        self.wake(scope, usize::MAX);
    }

    #[inline]
    fn wake(&mut self, scope: &mut Scope<'_>, count: usize) {
        scope.tables.waiters.drain(&mut self.asleep).take(count).for_each(|waker| scope.wakeups.push(waker));
    }

    #[inline]
    pub(super) fn note_progress(&mut self) {
        self.next_wake = self.next_wake.and(Some(0));
    }

    /// Takes the look that the alarm was set for, and tells whether another is needed.
    pub(super) fn look_again(&mut self, scope: &mut Scope<'_>, has_unread: bool) -> bool {
        let count = self.next_wake.take().filter(|_| has_unread);
        self.wake(scope, count.unwrap_or(0));
        self.next_wake = count.map(|count| (2 * count).max(1)).filter(|_| !self.asleep.is_empty());
        self.next_wake.is_some()
    }
}
