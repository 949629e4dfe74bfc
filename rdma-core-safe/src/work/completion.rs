//! The end of a request.

use std::fmt;

use crate::address::{Endpoint, Path, header};
use crate::device::Gid;
use crate::error::{Error, Result};
use crate::memory::{Buffer, RemoteKey};
use crate::raw;
use crate::status::{Operation, Status};
use crate::sys::{ibv_wc_flags, ibv_wc_opcode};
use crate::values::{Lid, QueueKey, QueuePairNumber, ServiceLevel};

/// The first real failure of a queue pair, which explains the flushes after it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cause {
    pub(crate) operation: Operation,
    pub(crate) status: u16,
}

impl Cause {
    pub(crate) fn to_error(self, queue_pair: u32) -> Error {
        Error::work(self.operation, Status::from_raw(self.status.into()), queue_pair)
    }
}

/// What the queue knows of a request, which the device's completion does not say.
#[derive(Clone, Copy, Debug)]
#[repr(align(8))]
pub(crate) struct Notes {
    pub(crate) operation: Operation,
    pub(crate) datagram: bool,
    /// Whether the slot keeps more alive than a buffer.
    pub(crate) keeps: bool,
    pub(crate) cause: Option<Cause>,
}

impl Notes {
    #[inline(always)]
    pub(crate) const fn new(operation: Operation) -> Self {
        Self { operation, datagram: false, keeps: false, cause: None }
    }
}

/// The end of one request, with the buffer that it took.
///
/// Every request that a queue accepts ends in exactly one completion, signalled or not, unless its
/// queue pair is dropped first. Those of one send or receive queue come in the order of posting.
#[doc(alias = "ibv_wc")]
pub struct Completion {
    /// Its id is the caller's tag.
    pub(crate) raw: raw::Completion,
    pub(crate) buffer: Option<Buffer>,
    pub(crate) notes: Notes,
}

impl Completion {
    /// The tag that the request was posted with, or the id of a raw request.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.raw.id()
    }

    /// Whether the request succeeded.
    #[inline]
    pub fn is_success(&self) -> bool {
        self.raw.is_success()
    }

    /// How this very request ended.
    #[inline]
    pub fn status(&self) -> Status {
        self.raw.status()
    }

    /// The failure, if any. A flushed request reports the failure that caused the flush.
    #[inline]
    pub fn result(&self) -> Result<()> {
        if self.is_success() { Ok(()) } else { Err(self.error()) }
    }

    #[cold]
    fn error(&self) -> Error {
        match self.notes.cause {
            Some(cause) => cause.to_error(self.raw.0.qp_num),
            None => Error::work(self.operation(), self.status(), self.raw.0.qp_num),
        }
    }

    /// The kind of request, whether or not it succeeded.
    #[inline]
    pub fn operation(&self) -> Operation {
        match self.notes.operation {
            Operation::Receive
                if self.is_success() && self.raw.0.opcode == ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM =>
            {
                Operation::ReceiveWrite
            }
            operation => operation,
        }
    }

    /// The local queue pair.
    #[inline]
    pub fn queue_pair(&self) -> QueuePairNumber {
        self.raw.queue_pair()
    }

    /// For a successful receive, the length of the message, or of the WRITE that consumed it.
    #[inline]
    pub fn received_len(&self) -> Option<usize> {
        let skip = if self.notes.datagram { header::LEN } else { 0 };
        let received = matches!(self.notes.operation, Operation::Receive | Operation::ReceiveWrite);
        (received && self.is_success()).then(|| (self.raw.byte_len() as usize).saturating_sub(skip))
    }

    /// The immediate that came with a receive.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.raw.immediate()
    }

    /// The key of the local window that the peer's SEND invalidated.
    pub fn invalidated_key(&self) -> Option<RemoteKey> {
        // Soft-RoCE sets the kernel's own flag for this, which in user space is the checksum one.
        // That has no other use on a connection.
        let soft_roce = if self.notes.datagram { 0 } else { ibv_wc_flags::IBV_WC_IP_CSUM_OK.0 };
        let flags = ibv_wc_flags::IBV_WC_WITH_INV.0 | soft_roce;
        self.raw.word_if(flags).filter(|_| self.immediate().is_none()).map(RemoteKey)
    }

    /// Who sent a datagram. The wire does not say which key it expects, so supply that.
    pub fn sender(&self, queue_key: QueueKey) -> Option<Endpoint> {
        if !self.notes.datagram || !self.is_success() {
            return None;
        }
        let raw = &self.raw.0;
        let gid = match raw.wc_flags & ibv_wc_flags::IBV_WC_GRH.0 {
            0 => Gid::default(),
            _ => header::source(self.buffer.as_ref()?.prefix()?),
        };
        let mut path = Path::new(Lid(raw.slid), gid);
        path.service_level = ServiceLevel(raw.sl & 15);
        Some(Endpoint { queue_key, ..Endpoint::new(path, QueuePairNumber(raw.src_qp & 0xff_ffff)) })
    }

    /// Gives back the request's buffer, whether or not it succeeded.
    ///
    /// It is `None` for a request that took no [`Buffer`]. After a receive, the message is selected.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("tag", &self.tag())
            .field("operation", &self.operation())
            .field("status", &self.status())
            .field("buffer", &self.buffer)
            .finish_non_exhaustive()
    }
}
