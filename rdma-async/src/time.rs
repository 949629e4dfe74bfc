//! Deadlines.

use std::fmt;
use std::pin::{Pin, pin};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use async_io::Timer;
use futures::future::{Either, select};
use rdma_core_safe::{Error, ErrorKind, Result};

/// One limit on the time of several steps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    at: Option<Instant>,
    allowed: Duration,
}

impl Deadline {
    pub(crate) fn after(allowed: Duration) -> Self {
        Self { at: Instant::now().checked_add(allowed), allowed }
    }

    /// Runs a step. If time runs out, the error is "cannot `step` within …".
    pub(crate) async fn limit<T>(
        self,
        step: impl fmt::Display,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        match select(pin!(work), self.at.map_or_else(Timer::never, Timer::at)).await {
            Either::Left((result, _)) => result,
            Either::Right(_) => Err(self.missed(step)),
        }
    }

    pub(crate) fn missed(self, step: impl fmt::Display) -> Error {
        Error::new(ErrorKind::TimedOut, format_args!("cannot {step} within {:?}: timed out", self.allowed))
    }

    pub(crate) fn instant(self) -> Option<Instant> {
        self.at
    }
}

/// Wakes a waker at a given time, unless it is dropped first.
#[derive(Debug)]
pub(crate) struct Alarm {
    _timer: Timer,
}

impl Alarm {
    /// The waker is woken by the reactor, never during this call, so the caller may hold locks.
    pub(crate) fn new(at: Instant, waker: &Waker) -> Self {
        let mut at = at;
        loop {
            let mut timer = Timer::at(at);
            if Pin::new(&mut timer).poll(&mut Context::from_waker(waker)).is_pending() {
                return Self { _timer: timer };
            }
            at = Instant::now() + Duration::from_millis(1);
        }
    }
}
