//! All of a connection's deadlines, behind one alarm.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::clock::{Alarm, Clock};

#[derive(Clone, Copy)]
pub(super) enum Timer {
    KeepAlive,
    /// Judges the use of memory, while the connection is busy or has more than it needs.
    Tick,
    /// Checks for progress, while the last data is delivered.
    Delivery,
    /// The first end of a term, or of the wait for a recalled lease.
    Leases,
    /// Wakes further lenders, in case those that were woken never come.
    Offers,
}

impl Timer {
    const ALL: [Self; 5] = [Self::KeepAlive, Self::Tick, Self::Delivery, Self::Leases, Self::Offers];
}

pub(super) struct Timers {
    deadlines: [Option<Instant>; Timer::ALL.len()],
    alarm: Option<Alarm>,
    clock: Arc<Clock>,
    waker: Waker,
}

impl Timers {
    pub(super) fn new(clock: Arc<Clock>, waker: Waker) -> Self {
        Self { deadlines: Default::default(), alarm: None, clock, waker }
    }

    #[inline]
    pub(super) fn is_set(&self, timer: Timer) -> bool {
        self.deadlines[timer as usize].is_some()
    }

    /// Makes it expire at that time, unless it does sooner.
    pub(super) fn set_at(&mut self, timer: Timer, at: Instant) {
        let deadline = &mut self.deadlines[timer as usize];
        *deadline = Some(deadline.map_or(at, |old| old.min(at)));
        if self.alarm.as_ref().is_none_or(|alarm| at < alarm.at()) {
            self.alarm = Some(self.clock.alarm(at, &self.waker));
        }
    }

    /// The same after a pause, which may be endless. Returns the time at which that ends.
    pub(super) fn set(&mut self, timer: Timer, pause: Duration) -> Option<Instant> {
        Instant::now().checked_add(pause).inspect(|&at| self.set_at(timer, at))
    }

    /// Takes those that have expired, once the alarm has gone off.
    pub(super) fn expire(&mut self, now: Instant) -> impl Iterator<Item = Timer> + use<> {
        let expired = self.deadlines.each_mut().map(|deadline| deadline.take_if(|at| *at <= now).is_some());
        self.alarm = self.deadlines.iter().flatten().min().map(|&at| self.clock.alarm(at, &self.waker));
        Timer::ALL.into_iter().filter(move |&timer| expired[timer as usize])
    }

    pub(super) fn clear(&mut self) {
        self.deadlines = Default::default();
        self.alarm = None;
    }
}
