//! A world's one table of deadlines.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::Handle;
use super::link::Way;

/// Something that happens by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Task {
    /// A lane puts a packet on the wire, or delivers one.
    Carry(Way),
    /// A queue pair's ack timeout ends, or its wait for a receiver that was not ready.
    Retry(Handle),
    /// A queue pair that has failed flushes its requests.
    Flush(Handle),
    /// Such a queue pair gives back the shared receive that it was filling, and says that it will take no more.
    LeaveSharedQueue(Handle),
    /// A connection-manager id stops waiting.
    EndWait(Handle),
    /// A connection manager's message that was lost is sent again.
    Resend(Handle),
}

#[derive(Default)]
pub(super) struct Agenda {
    by_time: BTreeSet<(Instant, Task)>,
    by_task: BTreeMap<Task, Instant>,
}

impl Agenda {
    /// Replaces the task's time. `None` cancels it.
    pub(super) fn set(&mut self, task: Task, time: Option<Instant>) {
        if let Some(old) = self.by_task.remove(&task) {
            self.by_time.remove(&(old, task));
        }
        if let Some(time) = time {
            self.by_task.insert(task, time);
            self.by_time.insert((time, task));
        }
    }

    pub(super) fn after(&mut self, wait: Duration, task: Task) {
        self.set(task, Instant::now().checked_add(wait));
    }

    pub(super) fn has(&self, task: Task) -> bool {
        self.by_task.contains_key(&task)
    }

    pub(super) fn earliest(&self) -> Option<Instant> {
        self.by_time.first().map(|&(time, _)| time)
    }

    pub(super) fn take_due(&mut self, now: Instant) -> Option<Task> {
        let &(_, task) = self.by_time.first().filter(|&&(time, _)| time <= now)?;
        self.set(task, None);
        Some(task)
    }
}
