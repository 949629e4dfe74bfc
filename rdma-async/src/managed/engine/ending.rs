//! How far each end has closed, and how long a peer may be silent or take nothing.

use std::mem;
use std::time::Duration;

use rdma_core_safe::internal::ended;
use rdma_core_safe::{Error, ErrorKind, Result};

pub(crate) const CLOSED: Error = ended(Error::from_static(ErrorKind::Closed, "the connection was closed"));
const FINISHED: Error = Error::from_static(ErrorKind::Closed, "cannot send after closing");
const PEER_CLOSED: Error = ended(Error::from_static(ErrorKind::Closed, "the peer has closed the connection"));

/// How often in each timeout an end that delivers checks for progress.
const CHECKS: u32 = 4;

/// For how many timeouts a peer that answers pings may take nothing, once no program is left to decide.
const LINGER: u32 = 30;

/// How far we have closed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum End {
    #[default]
    Open,
    /// We send no more messages.
    Finished,
    /// We want nothing more, and disconnect.
    Closed,
}

#[derive(Default)]
pub(crate) struct Ending {
    pub(crate) wanted: End,
    pub(crate) has_peer_closed: bool,
    /// Why the connection has ended, once it has.
    failure: Option<Error>,
    /// Whether no call is left that could be told of a loss, because the handles are gone or the process exits.
    pub(crate) is_unattended: bool,
    /// Whether the peer has taken more since the last check, and whether it has sent anything.
    pub(crate) has_progressed: bool,
    pub(crate) has_heard: bool,
    /// The checks in a row that have found neither.
    fruitless: u32,
    silent: u32,
}

impl Ending {
    #[inline]
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Whether somebody may wait for a step of closing.
    #[inline]
    pub(crate) fn is_under_way(&self) -> bool {
        (self.wanted != End::Open) | self.is_unattended
    }

    /// Fails if we have closed as far as `end`, or the connection is ending.
    #[inline]
    pub(crate) fn check_before(&self, end: End) -> Result<()> {
        match &self.failure {
            Some(error) => Err(error.clone()),
            None if self.wanted >= end => Err(FINISHED),
            None if self.has_peer_closed => Err(PEER_CLOSED),
            None => Ok(()),
        }
    }

    /// Why there are no more messages, given whether the peer has said so.
    #[inline]
    pub(crate) fn end_of_messages(&self, is_finished: bool) -> Option<Error> {
        match &self.failure {
            Some(error) if !is_finished || error.kind() == ErrorKind::Protocol => Some(error.clone()),
            _ => is_finished.then_some(PEER_CLOSED),
        }
    }

    /// Whatever follows the peer's Close is no fault, unless it breaks the protocol.
    pub(crate) fn explain(&self, error: Error) -> Error {
        if self.has_peer_closed && error.kind() != ErrorKind::Protocol { PEER_CLOSED } else { error }
    }

    pub(crate) fn on_end(&mut self, error: Error) {
        self.failure = Some(error);
    }

    /// The error for what the peer never had, on a connection that has ended.
    pub(crate) fn loss(&self) -> Error {
        const TOO_SOON: Error = ended(Error::from_static(
            ErrorKind::Disconnected,
            "the peer closed the connection before it had taken all that we sent",
        ));
        self.failure.clone().filter(|_| !self.has_peer_closed).unwrap_or(TOO_SOON)
    }

    pub(crate) fn check_period(timeout: Duration) -> Duration {
        timeout / CHECKS
    }

    /// Makes the check that is due in each [period](Self::check_period) while we deliver the last data.
    pub(crate) fn check_progress(&mut self, timeout: Duration) -> Result<()> {
        self.fruitless = if mem::take(&mut self.has_progressed) { 0 } else { self.fruitless + 1 };
        self.silent = if mem::take(&mut self.has_heard) { 0 } else { self.silent + 1 };
        let is_alive = self.silent < CHECKS && !self.has_peer_closed;
        let timeouts = if self.is_unattended && is_alive { LINGER } else { 1 };
        if self.fruitless < timeouts * CHECKS {
            return Ok(());
        }
        let waited = timeout.saturating_mul(timeouts);
        let message = format_args!("cannot deliver what was sent: the peer has taken nothing for {waited:?}");
        Err(Error::new(ErrorKind::TimedOut, message))
    }
}

/// Notices a peer that has gone silent.
#[derive(Default)]
pub(crate) struct KeepAlive {
    /// The checks since the peer was last heard.
    silence: u32,
}

impl KeepAlive {
    /// The periods of silence after which the peer counts as dead.
    const PATIENCE: u32 = 3;

    #[inline]
    pub(crate) fn on_heard(&mut self) {
        self.silence = 0;
    }

    /// Makes the check that is due in each period, and tells whether to ping the peer.
    pub(crate) fn check(&mut self, period: Duration) -> Result<bool> {
        if self.silence == Self::PATIENCE {
            let silence = period * Self::PATIENCE;
            let message = format_args!("the peer has been silent for {silence:?}, and is taken for dead");
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        self.silence += 1;
        // The first check came less than a period after the peer was heard.
        Ok(self.silence == 2)
    }
}
