//! The end of a request.

use std::fmt;

use crate::address::header::{self, RoutingHeader};
use crate::address::{Endpoint, Path};
use crate::error::{DeviceName, Error, Failed, Result};
use crate::memory::{Buffer, RemoteKey};
use crate::raw;
use crate::status::{Operation, Status};
use crate::sys::ibv_wc_flags as flag;
use crate::values::{Lid, QueueKey, QueuePairNumber, ServiceLevel};

/// A real failure. A queue pair's first one explains the flushes after it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cause {
    pub(crate) operation: Operation,
    pub(crate) status: u16,
    pub(crate) vendor_code: u32,
}

impl Cause {
    #[cold]
    pub(crate) fn to_error(self, queue_pair: u32) -> Error {
        Error::work(self.operation, Status::from_raw(self.status.into()), self.vendor_code, queue_pair)
    }
}

/// How a request ended.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Outcome {
    Sent,
    Received(Arrival),
    Failed { moved: u8, status: u16, device: DeviceName, cause: Cause },
}

/// What the device says of a message. It is packed because completions are copied on the data path.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    /// With a datagram's header.
    len: u32,
    /// The immediate, in network byte order, or the invalidated key.
    word: u32,
    /// A datagram's service level, above the 24 bits of its sender's queue pair.
    source: u32,
    source_lid: u16,
    /// The low bits of `ibv_wc_flags`.
    flags: u8,
    /// For a datagram, [`DATAGRAM`] and the bits that tell which of our port's LIDs it came to. Otherwise it is 0.
    datagram: u8,
}

const DATAGRAM: u8 = 0x80;

impl Arrival {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn new(raw: &raw::Completion, datagram: bool, on_infiniband: bool) -> Self {
        // On RoCE, providers put the packet's type in `sl`, and anything in `slid`.
        let (level, source_lid, path_bits) =
            if on_infiniband { (raw.0.sl, raw.0.slid, raw.0.dlid_path_bits) } else { (0, 0, 0) };
        let source = u32::from(level) << 24 | raw.0.src_qp & 0xff_ffff;
        Self {
            len: raw.byte_len(),
            word: raw.word(),
            source,
            source_lid,
            flags: raw.0.wc_flags as u8,
            datagram: if datagram { DATAGRAM | path_bits } else { 0 },
        }
    }

    #[inline]
    fn has(&self, wanted: flag) -> bool {
        u32::from(self.flags) & wanted.0 != 0
    }

    /// The bytes before the payload.
    #[inline]
    pub(crate) fn header_len(&self) -> usize {
        if self.datagram != 0 { header::LEN } else { 0 }
    }
}

/// The end of one request, with the buffer that it took.
///
/// Every request that a queue accepts ends in exactly one completion, signalled or not, unless its
/// queue pair is dropped first. Those of one send or receive queue come in the order of posting.
/// [`CompletionQueue`](crate::CompletionQueue) has an example.
#[doc(alias = "ibv_wc")]
pub struct Completion {
    pub(crate) tag: u64,
    pub(crate) buffer: Option<Buffer>,
    pub(crate) queue_pair: u32,
    pub(crate) operation: Operation,
    pub(crate) outcome: Outcome,
}

// Completions are copied on the data path.
const _: () = assert!(size_of::<Completion>() <= 48);

impl Completion {
    /// Describes the end of a raw request.
    pub(crate) fn of_raw(raw: &raw::Completion) -> Self {
        let operation = raw.operation();
        let outcome = match operation {
            _ if !raw.is_success() => {
                let cause = Cause { operation, status: raw.0.status as u16, vendor_code: raw.0.vendor_err };
                Outcome::Failed { moved: 0, status: cause.status, device: DeviceName::NONE, cause }
            }
            Operation::Receive | Operation::ReceiveWrite => {
                Outcome::Received(Arrival::new(raw, false, false))
            }
            _ => Outcome::Sent,
        };
        Self { tag: raw.tag(), buffer: None, queue_pair: raw.0.qp_num, operation, outcome }
    }

    /// The tag that the request was posted with.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// Whether the request succeeded.
    #[inline]
    pub fn is_success(&self) -> bool {
        !matches!(self.outcome, Outcome::Failed { .. })
    }

    /// How this very request ended.
    #[inline]
    pub fn status(&self) -> Status {
        match self.outcome {
            Outcome::Failed { status, .. } => Status::from_raw(status.into()),
            _ => Status::Success,
        }
    }

    /// The failure, if any. A flushed request reports the failure that caused the flush.
    #[inline]
    pub fn result(&self) -> Result<()> {
        match self.outcome {
            Outcome::Failed { device, cause, .. } => Err(cause.to_error(self.queue_pair).on(device)),
            _ => Ok(()),
        }
    }

    /// For a [chain](crate::Queues::post_chain) that failed, how many of its first pieces are known to have moved.
    pub fn pieces_moved(&self) -> usize {
        match self.outcome {
            Outcome::Failed { moved, .. } => moved.into(),
            _ => 0,
        }
    }

    /// The kind of request, whether or not it succeeded.
    #[inline]
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The local queue pair.
    #[inline]
    pub fn queue_pair(&self) -> QueuePairNumber {
        QueuePairNumber(self.queue_pair)
    }

    #[inline]
    fn arrival(&self) -> Option<&Arrival> {
        match &self.outcome {
            Outcome::Received(arrival) => Some(arrival),
            _ => None,
        }
    }

    /// For a successful receive, the length of the message, or of the WRITE that consumed it.
    #[inline]
    pub fn received_len(&self) -> Option<usize> {
        self.arrival().map(|arrival| (arrival.len as usize).saturating_sub(arrival.header_len()))
    }

    /// The immediate that came with a receive.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.arrival()
            .filter(|arrival| arrival.has(flag::IBV_WC_WITH_IMM))
            .map(|arrival| u32::from_be(arrival.word))
    }

    /// The key of the local window that the peer's SEND invalidated.
    pub fn invalidated_key(&self) -> Option<RemoteKey> {
        self.arrival()
            .filter(|arrival| arrival.has(flag::IBV_WC_WITH_INV) && !arrival.has(flag::IBV_WC_WITH_IMM))
            .map(|arrival| RemoteKey(arrival.word))
    }

    /// Who sent a datagram. The wire does not say which key it expects, so supply that.
    pub fn sender(&self, queue_key: QueueKey) -> Option<Endpoint> {
        let arrival = self.arrival().filter(|arrival| arrival.datagram != 0)?;
        let header = match arrival.has(flag::IBV_WC_GRH) {
            true => Some(RoutingHeader::parse(self.buffer.as_ref()?.prefix()?)),
            false => None,
        };
        let mut path = Path::back(Lid(arrival.source_lid), arrival.datagram & !DATAGRAM, header);
        path.service_level = ServiceLevel((arrival.source >> 24) as u8 & 15);
        Some(Endpoint { queue_key, ..Endpoint::new(path, QueuePairNumber(arrival.source & 0xff_ffff)) })
    }

    /// Gives back the request's buffer, with the failure of [`result`](Self::result) if there was one.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn into_result(self) -> Result<Option<Buffer>, Failed<Option<Buffer>>> {
        let Self { buffer, queue_pair, outcome, .. } = self;
        match outcome {
            Outcome::Failed { device, cause, .. } => Err(failure(cause, device, queue_pair, buffer)),
            _ => Ok(buffer),
        }
    }

    /// Gives back the request's buffer, whether or not it succeeded.
    ///
    /// It is `None` for a request that took no [`Buffer`]. After a receive, the message is selected.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }

    /// Its buffer, to take or to replace.
    #[inline]
    pub(crate) fn buffer_mut(&mut self) -> &mut Option<Buffer> {
        &mut self.buffer
    }
}

#[cold]
fn failure(
    cause: Cause,
    device: DeviceName,
    queue_pair: u32,
    buffer: Option<Buffer>,
) -> Failed<Option<Buffer>> {
    Failed::new(cause.to_error(queue_pair).on(device), buffer)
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
