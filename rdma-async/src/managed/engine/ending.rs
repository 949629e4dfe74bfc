//! How far each end has closed, and how long closing may go without progress.

use std::mem;
use std::time::{Duration, Instant};

use rdma_core_safe::internal::ended;
use rdma_core_safe::{Error, ErrorKind, Result};

use super::line::Mark;

pub(super) const CLOSED: Error = ended(Error::from_static(ErrorKind::Closed, "the connection was closed"));
const FINISHED: Error = Error::from_static(ErrorKind::Closed, "cannot send after closing");
const PEER_CLOSED: Error = ended(Error::from_static(ErrorKind::Closed, "the peer has closed the connection"));

/// How often in each timeout a closing end looks for progress.
const LOOKS: u32 = 4;

/// How far one end has closed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum End {
    #[default]
    Open,
    /// It sends no more messages.
    Finished,
    /// It wants nothing more, and disconnects.
    Closed,
}

#[derive(Default)]
pub(super) struct Ending {
    pub(super) wanted: End,
    pub(super) sent: End,
    pub(super) delivered: End,
    pub(super) peer: End,
    /// The program's operations that `Close` waits for.
    pub(super) after: Mark,
    /// Whether the connection ended with messages that had not been sent or fetched.
    pub(super) has_lost_messages: bool,
    /// Whether the peer has taken any more of what we sent since the last look.
    pub(super) has_progressed: bool,
    pub(super) next_look: Option<Instant>,
    fruitless_looks: u32,
}

impl Ending {
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.wanted > self.sent
    }

    #[inline]
    pub(super) fn peer_has_finished(&self) -> bool {
        self.peer != End::Open
    }

    /// Fails unless messages may still be sent.
    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        match (self.wanted, self.peer) {
            (End::Open, End::Closed) => Err(PEER_CLOSED),
            (End::Open, _) => Ok(()),
            _ => Err(FINISHED),
        }
    }

    pub(super) fn close(&mut self, now: Instant, timeout: Duration, after: Mark) {
        (self.wanted, self.after, self.has_progressed) = (End::Closed, after, false);
        self.next_look = now.checked_add(timeout / LOOKS);
    }

    /// Takes the look if it is due, and tells whether to ask the peer how far it has got.
    pub(super) fn look(&mut self, now: Instant, timeout: Duration) -> Result<bool> {
        if self.next_look.is_none_or(|at| now < at) {
            return Ok(false);
        }
        self.next_look = now.checked_add(timeout / LOOKS);
        self.fruitless_looks = if mem::take(&mut self.has_progressed) { 0 } else { self.fruitless_looks + 1 };
        if self.fruitless_looks == LOOKS {
            let message =
                format_args!("cannot deliver what was sent: the peer has taken nothing for {timeout:?}");
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        Ok(self.sent != End::Closed)
    }

    /// Whatever follows the peer's farewell is no fault, unless it breaks the protocol.
    pub(super) fn explain(&self, error: Error) -> Error {
        if self.peer == End::Closed && error.kind() != ErrorKind::Protocol { PEER_CLOSED } else { error }
    }

    /// Whether all our messages reached a peer that still wanted them, on a connection that ended with `error`.
    pub(super) fn verdict(&self, error: &Error) -> Result<()> {
        match (error.kind(), self.has_lost_messages) {
            (ErrorKind::Closed, true) => Err(Error::from_static(
                ErrorKind::Disconnected,
                "the peer closed the connection before it had taken all our messages",
            )),
            (ErrorKind::Closed, false) => Ok(()),
            (_, false) if self.delivered != End::Open => Ok(()),
            _ => Err(error.clone()),
        }
    }
}
