//! Whether a queue pair has failed, and why.

use rdma_core_safe::internal::ended;
use rdma_core_safe::{Error, ErrorKind};

pub(crate) struct Health {
    /// Whether the end of its connection fails the queue pair, perhaps before the connection manager says so.
    pub(super) fails_with_connection: bool,
    /// Why it has failed, or is about to.
    cause: Option<Error>,
    /// Whether every message that arrived before the failure is in the inbox.
    has_ended: bool,
    /// Counts its reuses after a failure.
    epoch: u32,
}

impl Health {
    pub(super) fn new(fails_with_connection: bool) -> Self {
        Self { fails_with_connection, cause: None, has_ended: false, epoch: 0 }
    }

    /// On iWARP, a flush or a failure with no cause is as a rule the first sign that the connection has ended.
    #[cold]
    pub(super) fn interpret(&self, error: Error) -> Error {
        const ENDED: Error = Error::from_static(
            ErrorKind::Disconnected,
            "the peer has disconnected, or the connection has broken; on iWARP a refused key or a message \
             that finds no receive does that too",
        );
        match (self.cause(), error.kind()) {
            _ if !self.fails_with_connection => error,
            (None, ErrorKind::Cancelled | ErrorKind::Other) => ENDED,
            (Some(cause), ErrorKind::Other) => cause.clone(),
            _ => error,
        }
    }

    /// Records a failure, unless a more telling one is known, and returns the one to report.
    ///
    /// A flush says only that something else went wrong, and may be seen before that is.
    #[cold]
    pub(super) fn explain(&mut self, error: Error) -> Error {
        let error = ended(error);
        let is_vague = |error: &Error| error.kind() == ErrorKind::Cancelled;
        self.cause.take_if(|cause| is_vague(cause) && !is_vague(&error));
        let cause = self.cause.get_or_insert_with(|| error.clone());
        if is_vague(&error) { cause.clone() } else { error }
    }

    /// Gives the cause that a protocol knows better.
    pub(crate) fn replace_cause(&mut self, error: Error) {
        self.cause = Some(error);
    }

    pub(crate) fn cause(&self) -> Option<&Error> {
        self.cause.as_ref()
    }

    /// The error for what cannot be done now.
    #[cold]
    pub(super) fn refusal(&self) -> Error {
        const UNCONNECTED: Error =
            Error::from_static(ErrorKind::InvalidState, "cannot send: the queue pair is not connected");
        self.cause.clone().unwrap_or(UNCONNECTED)
    }

    /// The cause, once it has ended.
    #[inline]
    pub(crate) fn ending(&self) -> Option<Error> {
        self.has_ended.then(|| self.refusal())
    }

    pub(super) fn end(&mut self) {
        self.has_ended = true;
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended
    }

    #[inline]
    pub(crate) fn epoch(&self) -> u32 {
        self.epoch
    }

    /// Forgets the failure, for a queue pair that is used again.
    pub(super) fn renew(&mut self) {
        *self = Self {
            epoch: self.epoch + u32::from(self.cause.is_some()),
            ..Self::new(self.fails_with_connection)
        };
    }
}
