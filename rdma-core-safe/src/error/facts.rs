//! What a program can ask of an error, besides its kind.

use std::net::SocketAddr;
use std::sync::Arc;

use nix::errno::Errno;

use super::{Detail, DeviceName, Error, NOT_A_BATCH};

impl Error {
    /// The device's own code for a failed work request, unless that is 0. Its maker can decode it.
    ///
    /// As with [`status`](Self::status), a flushed request has the code of the failure that caused the flush.
    #[doc(alias = "vendor_err")]
    pub fn vendor_code(&self) -> Option<u32> {
        match self.detail {
            Detail::Work { vendor_code, .. } if vendor_code != 0 => Some(vendor_code),
            _ => None,
        }
    }

    /// The error number, if a call to the kernel or to rdma-core failed with one.
    ///
    /// ```
    /// # use rdma_core_safe::{cm::*, *};
    /// let id = Id::new(&EventChannel::new()?, Service::Connection)?;
    /// let error = id.bind("203.0.113.1:0".parse().unwrap()).unwrap_err();
    /// assert_eq!(error.raw_os_error(), Some(nix::libc::EADDRNOTAVAIL));
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "errno")]
    pub fn raw_os_error(&self) -> Option<i32> {
        match self.detail {
            Detail::Text { errno, .. } | Detail::DataPath { errno, .. } if errno != Errno::UnknownErrno => {
                Some(errno as i32)
            }
            _ => None,
        }
    }

    /// The name of the device that it concerns. The message has it too.
    pub fn device(&self) -> Option<&str> {
        self.device.get()
    }

    /// The address of the peer, if the connection manager failed to reach it or the error is from a connection in
    /// `rdma-async`. A queue pair by itself does not know its peer's address.
    pub fn peer(&self) -> Option<SocketAddr> {
        match &self.detail {
            Detail::Fixed { peer, .. }
            | Detail::Text { peer, .. }
            | Detail::DataPath { peer, .. }
            | Detail::Work { peer, .. }
            | Detail::Rejected { peer, .. } => peer.as_deref().copied(),
            Detail::Limit { .. } => None,
        }
    }

    /// For the error of [`post_send_batch`](crate::QueuePair::post_send_batch) or
    /// [`post_receive_batch`](crate::QueuePair::post_receive_batch), how many requests were posted. They are
    /// the first of the batch, and each ends in a completion as usual.
    ///
    /// If the device fails a chain without saying where, all of that chain counts, since any of it may run.
    ///
    /// For a batch of a connection in `rdma-async`, it is how many of the first pages or entries are known to have
    /// moved whole. Any of the later ones may have moved too.
    pub fn posted(&self) -> Option<usize> {
        (self.posted != NOT_A_BATCH).then_some(self.posted as usize)
    }

    /// Whether the connection or socket in `rdma-async` that gave this error has ended with it. If not, only that
    /// call has failed.
    pub fn ended_connection(&self) -> bool {
        self.ended_connection
    }

    /// Marks it as having [ended its connection](Self::ended_connection).
    pub(crate) const fn ending(mut self) -> Self {
        self.ended_connection = true;
        self
    }

    /// Names the peer. Given an `Arc`, it allocates nothing.
    ///
    /// The message stays as it is. An error that only says that an argument is above a limit takes no peer.
    pub(crate) fn with_peer(mut self, address: impl Into<Arc<SocketAddr>>) -> Self {
        match &mut self.detail {
            Detail::Fixed { peer, .. }
            | Detail::Text { peer, .. }
            | Detail::DataPath { peer, .. }
            | Detail::Work { peer, .. }
            | Detail::Rejected { peer, .. } => *peer = Some(address.into()),
            Detail::Limit { .. } => {}
        }
        self
    }

    pub(crate) fn with_device_named(self, name: &str) -> Self {
        self.on(DeviceName::new(name))
    }

    pub(crate) fn on(mut self, device: DeviceName) -> Self {
        self.device = device;
        self
    }

    /// Records the number that a call really failed with, when the message words the cause otherwise.
    pub(crate) fn caused_by(mut self, cause: Errno) -> Self {
        if let Detail::Text { errno, .. } = &mut self.detail {
            *errno = cause;
        }
        self
    }

    /// Says how many of a batch's requests were [`posted`](Self::posted).
    pub(crate) fn with_posted(mut self, count: usize) -> Self {
        self.posted = count.min(NOT_A_BATCH as usize - 1) as u32;
        self
    }
}
