//! Noticing a peer that has gone silent.

use std::time::{Duration, Instant};

use rdma_core_safe::{Error, ErrorKind, Result};

/// The periods of silence after which the peer counts as dead.
const PATIENCE: u32 = 3;

pub(super) struct KeepAlive {
    period: Duration,
    /// The time of the next check, if there is one.
    pub(super) next: Option<Instant>,
    /// The checks since the peer was last heard.
    silence: u32,
}

impl KeepAlive {
    pub(super) fn new(period: Option<Duration>, now: Instant) -> Self {
        let period = period.unwrap_or(Duration::MAX);
        Self { period, next: now.checked_add(period), silence: 0 }
    }

    #[inline]
    pub(super) fn heard(&mut self) {
        self.silence = 0;
    }

    /// Makes the check if it is due, and tells whether to ping the peer.
    pub(super) fn check(&mut self, now: Instant) -> Result<bool> {
        if self.next.is_none_or(|at| now < at) {
            return Ok(false);
        }
        if self.silence == PATIENCE {
            let silence = self.period * PATIENCE;
            let message = format_args!("the peer has been silent for {silence:?}, and is taken for dead");
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        self.next = now.checked_add(self.period);
        self.silence += 1;
        // The first check came less than a period after the peer was heard.
        Ok(self.silence == 2)
    }
}
