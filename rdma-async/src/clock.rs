//! Alarms that stay set for a long time, on one timer descriptor.
//!
//! While async-io has a timer of its own pending, each turn of its reactor costs two more system calls
//! and an allocation. A keep-alive is always pending, so it would tax every wake-up in the process.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use parking_lot::Mutex;
use rdma_core_safe::Result;

use crate::reactor::{Reactor, Source, reactor_error};
use crate::wake::{Wakeups, callback};

/// The descriptor is set no further ahead, which keeps any time within its range.
const LONGEST: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Clock {
    timer: Arc<TimerFd>,
    source: Source<Arc<TimerFd>>,
    waker: Waker,
    /// The alarms that are set, and the last serial number that was given to one.
    alarms: Mutex<(BTreeMap<Key, Waker>, u64)>,
}

/// An alarm's time and serial number.
type Key = (Instant, u64);

/// Wakes a waker at a given time, unless it is dropped first.
pub(crate) struct Alarm {
    clock: Arc<Clock>,
    key: Key,
}

impl Clock {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let timer =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC);
        let timer = Arc::new(timer.map_err(|errno| reactor_error(io::Error::from(errno)))?);
        let source = Source::new(timer.clone(), Reactor::AsyncIo)?;
        let clock = Arc::new_cyclic(|this| Self {
            timer,
            source,
            waker: callback(this.clone(), Self::on_ready),
            alarms: Mutex::default(),
        });
        clock.source.watch(&clock.waker)?;
        Ok(clock)
    }

    /// The waker is woken by the reactor, never during this call, so the caller may hold locks.
    pub(crate) fn alarm(self: &Arc<Self>, at: Instant, waker: &Waker) -> Alarm {
        let (alarms, serial) = &mut *self.alarms.lock();
        *serial += 1;
        let key = (at, *serial);
        alarms.insert(key, waker.clone());
        if alarms.keys().next() == Some(&key) {
            self.set(Some(at));
        }
        Alarm { clock: self.clone(), key }
    }

    /// Sets the descriptor to become readable at that time, or never. Until then it is not readable.
    fn set(&self, at: Option<Instant>) {
        let result = match at.map(|at| at.saturating_duration_since(Instant::now())) {
            // Zero would mean never.
            Some(left) => {
                let left = left.clamp(Duration::from_nanos(1), LONGEST);
                self.timer.set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty())
            }
            None => self.timer.unset(),
        };
        result.expect("the descriptor and the time are valid");
    }

    fn on_ready(self: &Arc<Self>) {
        let mut wakeups = Wakeups::default();
        let now = Instant::now();
        let (alarms, _) = &mut *self.alarms.lock();
        while let Some(due) = alarms.first_entry().filter(|first| first.key().0 <= now) {
            wakeups.push(due.remove());
        }
        self.set(alarms.keys().next().map(|&(at, _)| at));
        if let Err(error) = self.source.watch(&self.waker) {
            tracing::error!("{error}; leases and keep-alives on this device no longer expire");
        }
    }
}

impl Alarm {
    pub(crate) fn at(&self) -> Instant {
        self.key.0
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        if self.clock.source.is_ours() {
            self.clock.alarms.lock().0.remove(&self.key);
        }
    }
}
