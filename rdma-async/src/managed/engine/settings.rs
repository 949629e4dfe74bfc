//! What is fixed for the life of a connection.

use std::time::Duration;

use rdma_core_safe::Access;

use crate::managed::wire::{Hello, SLACK};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) own: Hello,
    pub(crate) peer: Hello,
    /// What the peer may do through this connection.
    pub(crate) access: Access,
    pub(crate) max_requested_bytes: usize,
    pub(crate) max_requested_access: Access,
    pub(crate) lease_term: Duration,
    pub(crate) keep_alive: Option<Duration>,
    pub(crate) timeout: Duration,
    pub(crate) overtakes_reads: bool,
}

impl Settings {
    /// How many small frames a connection with receives of its own keeps to send from.
    pub(crate) const FRAMES: usize = 8;

    /// The size of the one frame that a connection on shared receives keeps. It is shorter than any small one.
    pub(crate) const TINY_FRAME_LEN: usize = 64;

    /// The longest small message.
    pub(crate) fn small_len(&self) -> usize {
        self.own.small_len.min(self.peer.small_len) as usize
    }

    pub(crate) fn byte_window(&self) -> usize {
        self.own.byte_window.min(self.peer.byte_window) as usize
    }

    /// The length of our small receives and frames.
    pub(crate) fn frame_len(&self) -> usize {
        self.own.small_len as usize + SLACK
    }
}
