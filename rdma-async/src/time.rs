//! Deadlines.

use std::fmt;
use std::pin::pin;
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

    /// The limit for the first of `count` tries that share what is left of this one.
    pub(crate) fn share(self, count: usize) -> Self {
        match self.at.filter(|_| count > 1) {
            Some(at) => {
                let millis = at.saturating_duration_since(Instant::now()).as_millis() / count as u128;
                Self::after(Duration::from_millis(millis as u64))
            }
            None => self,
        }
    }

    pub(crate) fn has_passed(self) -> bool {
        self.at.is_some_and(|at| at <= Instant::now())
    }

    pub(crate) fn instant(self) -> Option<Instant> {
        self.at
    }
}
