//! The tasks that wait for a message on one queue pair.
//!
//! A message wakes one of them, so that it costs the same however many wait. But the one that is woken may
//! have been forgotten, and nothing can tell that except that it does not come. So while others still sleep
//! beside an unread message, an alarm goes off after [`PATIENCE`]. If no message has been taken by then, it
//! wakes more, twice as many each time. No wake-up is ever lost, and with one reader no alarm is ever set.

use std::task::Waker;
use std::time::Duration;

use super::scope::Scope;
use super::table::{Key, Line, Work};

pub(crate) const PATIENCE: Duration = Duration::from_millis(2);

/// What the driver knows of one future that receives.
#[derive(Debug, Default)]
pub(crate) struct Reader {
    /// Its entry, once it has slept.
    key: Option<Key>,
    /// How often its pool had failed to grow when it first lacked a buffer or slept.
    pub(super) failures: Option<u32>,
}

impl Reader {
    #[inline]
    pub(crate) fn key(&self) -> Option<Key> {
        self.key
    }
}

pub(crate) struct Readers {
    pair: usize,
    asleep: Line,
    /// While the pair is listed as unclaimed, how many to wake at the next alarm. Taking a message makes it 0.
    next_wake: Option<usize>,
}

impl Readers {
    pub(super) fn new(pair: usize) -> Self {
        Self { pair, asleep: Line::default(), next_wake: None }
    }

    /// Keeps `waker` until there may be a message.
    #[inline]
    pub(crate) fn watch(&mut self, scope: &mut Scope<'_>, reader: &mut Reader, waker: Waker) {
        let table = &mut scope.common.table;
        let key = *reader.key.get_or_insert_with(|| table.insert(self.pair));
        if table[key].work.is_none() {
            table.push_back(&mut self.asleep, key, Work::Read);
        }
        table.watch(key, waker, scope.wakeups);
    }

    /// Gives up a reader's place. Tells whether it had been woken.
    #[inline]
    pub(crate) fn leave(&mut self, scope: &mut Scope<'_>, reader: &mut Reader) -> bool {
        let Some(key) = reader.key.take() else { return false };
        let table = &mut scope.common.table;
        let was_woken = table.collect(key).is_some();
        if !was_woken {
            table.unlink(&mut self.asleep, key);
            table.abandon(key, scope.wakeups);
        }
        was_woken
    }

    /// Wakes the one that has waited longest.
    #[inline]
    pub(crate) fn wake_one(&mut self, scope: &mut Scope<'_>) {
        if !self.asleep.is_empty() {
            self.wake_first(scope);
        }
    }

    fn wake_first(&mut self, scope: &mut Scope<'_>) {
        scope.common.table.wake(&mut self.asleep, 1, scope.wakeups);
        if !self.asleep.is_empty() && self.next_wake.is_none() {
            self.next_wake = Some(0);
            scope.common.unclaimed.push(self.pair);
        }
    }

    pub(crate) fn wake_all(&mut self, scope: &mut Scope<'_>) {
        scope.common.table.wake(&mut self.asleep, usize::MAX, scope.wakeups);
    }

    #[inline]
    pub(crate) fn note_progress(&mut self) {
        self.next_wake = self.next_wake.and(Some(0));
    }

    /// Wakes more readers if none has taken a message since the last alarm. Tells whether another alarm is needed.
    pub(super) fn on_alarm(&mut self, scope: &mut Scope<'_>, has_unread: bool) -> bool {
        let count = self.next_wake.take().filter(|_| has_unread);
        scope.common.table.wake(&mut self.asleep, count.unwrap_or(0), scope.wakeups);
        self.next_wake = count.map(|count| (2 * count).max(1)).filter(|_| !self.asleep.is_empty());
        self.next_wake.is_some()
    }
}
