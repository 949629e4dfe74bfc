//! The hold on a driver's lock, which keeps the invariant of sleeping whenever it lets go.

use std::time::{Duration, Instant};

use rdma_core_safe::{Error, QueueGuard, Result};

use super::Driver;
use super::pair::Pair;
use super::sleep::{self, Sleep};
use super::state::{Scope, State};
use crate::wake::Wakeups;

/// How often the reactor's thread looks whether a task still spins, while the driver has duties.
const SPIN_CHECK: Duration = Duration::from_millis(10);

/// Its methods are in the files that are named for what they do: `sending`, `receiving`, `routing` and
/// `waiting`. They find the types that do the work, and join them up.
pub(crate) struct Locked<'a> {
    pub(super) guard: QueueGuard<'a, State>,
    pub(super) driver: &'a Driver,
    pub(super) wakeups: &'a mut Wakeups,
}

impl Driver {
    /// `wakeups` gets all that must wait until this lock, and any that the caller holds, is released.
    #[inline]
    pub(crate) fn lock<'a>(&'a self, wakeups: &'a mut Wakeups) -> Locked<'a> {
        Locked { guard: self.state.lock(), driver: self, wakeups }
    }
}

impl Locked<'_> {
    #[inline]
    pub(super) fn pair(&mut self, index: usize) -> (&mut Pair, Scope<'_>) {
        let (queues, State { pairs, tables, .. }) = self.guard.split();
        (&mut pairs[index], Scope { queues, tables, wakeups: self.wakeups })
    }

    /// Runs `work` with the lock released. Anything may have changed afterwards.
    pub(super) fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        self.before_unlock();
        self.guard.unlocked(work)
    }

    /// Makes sure that the next completion will be noticed.
    #[inline]
    pub(super) fn listen(&mut self) {
        if !self.guard.sleep.is_listening() {
            self.with_sleep(Sleep::listen);
        }
    }

    pub(super) fn on_readable(&mut self, by_reactor: bool) {
        self.with_sleep(|sleep, queue| sleep.on_readable(queue, by_reactor));
    }

    #[inline]
    fn before_unlock(&mut self) {
        // This covers the test of `Sleep`, and is here so that the common case makes no call.
        if !self.guard.sleep.is_listening() && (self.guard.has_sleepers() || self.guard.has_duties()) {
            self.keep_watch();
        }
    }

    /// A task that spins sees to the driver's duties, and arming would cost it interrupts. But it may never poll again,
    /// and only time can tell that. So the alarm hands the queue to the reactor once nobody has spun for a while.
    #[inline(never)]
    fn keep_watch(&mut self) {
        self.with_sleep(Sleep::before_unlock);
        if !self.guard.sleep.is_listening() && self.guard.spin_grace != 0 && self.guard.spin_alarm.is_none() {
            let Driver { clock, on_spin_alarm, .. } = self.driver;
            self.guard.spin_alarm = Some(clock.alarm(Instant::now() + SPIN_CHECK, on_spin_alarm));
        }
    }

    /// Notes that a task spins. The first alarm may come at once, so it takes two to show that none has since.
    #[inline]
    pub(super) fn note_spinning(&mut self) {
        self.guard.spin_grace = 2;
    }

    pub(super) fn on_spin_alarm(&mut self) {
        self.guard.spin_alarm = None;
        self.guard.spin_grace = self.guard.spin_grace.saturating_sub(1);
    }

    /// Nothing that `step` reaches releases the lock or looks at the state's own `Sleep`, so a copy will do.
    #[inline(never)]
    fn with_sleep(&mut self, step: impl FnOnce(&mut Sleep, &mut Self) -> Result<()>) {
        if self.guard.failure.is_none() {
            let mut sleep = self.guard.sleep;
            let result = step(&mut sleep, self);
            self.guard.sleep = sleep;
            result.unwrap_or_else(|error| self.fail(&error));
        }
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.before_unlock();
    }
}

impl sleep::Queue for Locked<'_> {
    type Error = Error;

    fn has_sleepers(&self) -> bool {
        self.guard.has_sleepers()
    }

    fn arm(&mut self) -> Result<()> {
        self.driver.completions().arm()
    }

    fn watch(&mut self) -> Result<bool> {
        self.driver.source.watch(&self.driver.on_readable)
    }

    fn take_event(&mut self) -> Result<bool> {
        self.driver.source.clear();
        Ok(self.driver.channel.wait(Some(Duration::ZERO))?.is_some())
    }

    fn poll(&mut self) {
        self.drain();
    }
}
