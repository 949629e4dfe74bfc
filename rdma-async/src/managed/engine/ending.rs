//! How far each end has closed.

use rdma_core_safe::{Error, ErrorKind};

use crate::time::Deadline;

pub(super) const PEER_CLOSED: Error =
    Error::from_static(ErrorKind::Closed, "the peer has closed the connection");

/// How far one end has closed.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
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
    /// The frame under way, and the key of its SEND.
    pub(super) posted: Option<(End, usize)>,
    pub(super) delivered: End,
    pub(super) peer: End,
    pub(super) deadline: Option<Deadline>,
    /// Whether the connection ended with messages that had not been sent or fetched.
    pub(super) lost_messages: bool,
}

impl Ending {
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.wanted > self.delivered && self.posted.is_none()
    }

    #[inline]
    pub(super) fn peer_has_finished(&self) -> bool {
        self.peer != End::Open
    }

    /// Whatever follows the peer's farewell is no fault, unless it breaks the protocol.
    pub(super) fn explain(&self, error: Error) -> Error {
        if self.peer == End::Closed && error.kind() != ErrorKind::Protocol { PEER_CLOSED } else { error }
    }
}
