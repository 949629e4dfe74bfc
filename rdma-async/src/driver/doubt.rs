//! Failures whose first sign does not tell their cause.
//!
//! - The kernel removes a killed process's keys before it disconnects, so a dead peer first denies access.
//! - A port that goes down, or a request of the peer's that is refused, can show as a bare flush.
//!
//! Reported at once, these would look like the program's own mistake. So the pair holds them back for a moment, in
//! which a disconnect or a device event can explain them.

use std::time::Duration;

use rdma_core_safe::{Completion, Error, ErrorKind, Status};

use super::tag::Tag;

pub(super) struct Doubt {
    sign: Error,
    /// The sends that have failed meanwhile.
    pub(super) held: Vec<(Tag, Completion)>,
}

impl Doubt {
    /// `may_be_death` says that a key has worked on this connection, and that its peer's death would be announced.
    pub(super) fn is_raised_by(error: &Error, may_be_death: bool) -> bool {
        match error.status() {
            Some(Status::RemoteAccess) => may_be_death,
            Some(Status::LocalOperation) => error.kind() == ErrorKind::Other,
            _ => error.kind() == ErrorKind::Cancelled,
        }
    }

    pub(super) fn new(sign: Error) -> Self {
        Self { sign, held: Vec::new() }
    }

    /// A flush may be seen before the failure that caused it.
    pub(super) fn add_sign(&mut self, sign: &Error) {
        if self.sign.kind() == ErrorKind::Cancelled {
            self.sign = sign.clone();
        }
    }

    /// How long to wait. The end that has refused a request waits longer than the one that made it, so that its own
    /// disconnect does not pass for a death.
    pub(super) fn patience(&self) -> Duration {
        Duration::from_millis(if self.sign.kind() == ErrorKind::Cancelled { 1000 } else { 500 })
    }

    /// The cause, given what else has now ended the pair.
    pub(super) fn explained_by(&self, news: Error) -> Error {
        match news.kind() {
            _ if self.sign.kind() == ErrorKind::Cancelled => news,
            ErrorKind::Disconnected | ErrorKind::Unreachable | ErrorKind::DeviceRemoved => {
                Error::new(news.kind(), format_args!("{news}; just before, {}", self.sign))
            }
            _ => self.sign.clone(),
        }
    }

    /// The cause, if nothing else has ended the pair in time.
    pub(super) fn unexplained(&self, is_port_down: bool) -> Error {
        const PORT_DOWN: Error =
            Error::from_static(ErrorKind::Unreachable, "the connection's port has gone down; check its link");
        const BROKEN: Error = Error::from_static(
            ErrorKind::Disconnected,
            "the device has ended the connection and gave no cause; it has refused a request of the peer's, or could \
             not send",
        );
        match self.sign.kind() {
            ErrorKind::Cancelled | ErrorKind::Other if is_port_down => PORT_DOWN,
            ErrorKind::Cancelled => BROKEN,
            _ => self.sign.clone(),
        }
    }
}
