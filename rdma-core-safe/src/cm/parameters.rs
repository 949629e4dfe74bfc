//! What the two ends tell each other while they connect.

use crate::error::{Error, ErrorKind, Result};
use crate::queue_pair::QueuePair;
use crate::sys;
use crate::transport::Transport;
use crate::values::{QueuePairNumber, RetryCount};

/// The room for private data in each message of a connection.
pub(super) const REQUEST_LEN: u8 = 56;
pub(super) const RESPONSE_LEN: u8 = 196;
pub(super) const REJECTION_LEN: u8 = 148;

/// What to tell the peer in [`Id::connect`](super::Id::connect) or [`accept`](super::Id::accept).
#[derive(Clone, Copy, Debug)]
#[doc(alias = "rdma_conn_param")]
#[must_use]
pub struct Parameters<'a> {
    private_data: &'a [u8],
    queue_pair: QueuePairNumber,
    shared_receive_queue: bool,
    initiator_depth: u8,
    responder_depth: u8,
    retries: RetryCount,
    rnr_retries: RetryCount,
    /// Whether the device reports the answer's two depths in each other's place.
    answer_is_swapped: bool,
    /// The queue pair's vendor and its options for the connection, if it has any.
    options: Option<(u32, u32)>,
}

impl<'a> Parameters<'a> {
    /// Announces `queue_pair`. The READ depths are its own if it is in RTS, and otherwise the defaults.
    pub fn new<T: Transport, S>(queue_pair: &QueuePair<T, S>) -> Self {
        let (initiator_depth, responder_depth) = queue_pair.read_depths();
        Self {
            queue_pair: queue_pair.number(),
            shared_receive_queue: queue_pair.uses_shared_receive_queue(),
            initiator_depth,
            responder_depth,
            answer_is_swapped: queue_pair.domain().context().quirks().swaps_answered_depths,
            options: queue_pair.vendor_options().map(|own| (own.vendor_id, own.options)),
            ..Self::lookup()
        }
    }

    /// Announces no queue pair, for looking up a datagram service.
    pub fn lookup() -> Self {
        Self {
            private_data: &[],
            queue_pair: QueuePairNumber(0),
            shared_receive_queue: false,
            initiator_depth: 0,
            responder_depth: 0,
            retries: RetryCount(6),
            rnr_retries: RetryCount(7),
            answer_is_swapped: false,
            options: None,
        }
    }

    /// Bytes for the peer: up to 56 to connect and 196 to accept, or 180 and 136 for datagrams.
    pub fn private_data(mut self, bytes: &'a [u8]) -> Self {
        self.private_data = bytes;
        self
    }

    /// How many READs and atomics we want to have outstanding.
    pub fn initiator_depth(mut self, depth: u8) -> Self {
        self.initiator_depth = depth;
        self
    }

    /// How many READs and atomics we serve at once.
    #[doc(alias = "responder_resources")]
    pub fn responder_depth(mut self, depth: u8) -> Self {
        self.responder_depth = depth;
        self
    }

    /// The retry count that a client proposes for both ends. The default is 6.
    pub fn retries(mut self, count: RetryCount) -> Self {
        self.retries = count;
        self
    }

    /// How often the peer should retry when we have no receive posted. The default is 7, for ever.
    pub fn rnr_retries(mut self, count: RetryCount) -> Self {
        self.rnr_retries = count;
        self
    }

    /// What a client must remember in order to [read the answer](Self::correct).
    pub(super) fn without_private_data(self) -> Parameters<'static> {
        Parameters { private_data: &[], ..self }
    }

    /// Puts an iWARP server's answer to these parameters in the terms of the other transports.
    pub(super) fn correct(self, mut answer: Offer) -> Offer {
        if self.answer_is_swapped {
            std::mem::swap(&mut answer.initiator_depth, &mut answer.responder_depth);
        }
        // A server may answer with more than was asked, which the client's device has not made room for.
        answer.initiator_depth = answer.initiator_depth.min(self.initiator_depth);
        answer.responder_depth = answer.responder_depth.min(self.responder_depth);
        answer.padded(RESPONSE_LEN)
    }

    /// Puts the vendor's options into the next message of `id`.
    ///
    /// # Safety
    ///
    /// The id is alive, and no other call uses it.
    pub(super) unsafe fn offer_options(self, id: *mut sys::rdma_cm_id) {
        if let Some((vendor_id, options)) = self.options {
            // SAFETY: the caller's promise. The call only stores the options, and fails only if they name no vendor.
            unsafe { sys::rdma_set_local_ece(id, &mut sys::ibv_ece { vendor_id, options, comp_mask: 0 }) };
        }
    }

    /// The C struct, which borrows the private data.
    pub(super) fn to_raw(self, step: &str, limit: u8) -> Result<sys::rdma_conn_param> {
        let mut raw: sys::rdma_conn_param = sys::zeroed();
        raw.private_data_len = check_private_data(step, self.private_data, limit)?;
        raw.private_data = self.private_data.as_ptr().cast();
        raw.qp_num = self.queue_pair.0;
        raw.srq = self.shared_receive_queue.into();
        raw.flow_control = 1;
        raw.initiator_depth = self.initiator_depth;
        raw.responder_resources = self.responder_depth;
        raw.retry_count = self.retries.0;
        raw.rnr_retry_count = self.rnr_retries.0;
        Ok(raw)
    }
}

pub(super) fn check_private_data(step: &str, bytes: &[u8], limit: u8) -> Result<u8> {
    u8::try_from(bytes.len()).ok().filter(|&len| len <= limit).ok_or_else(|| {
        let message =
            format!("cannot {step} with {} bytes of private data: the limit is {limit}", bytes.len());
        Error::new(ErrorKind::LimitExceeded, message)
    })
}

/// What the peer said in its request or response. The depths are the limits on our own.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Offer {
    /// Its private data. The wire has no length, so this is padded with zeros to the limit.
    pub private_data: Vec<u8>,
    /// The most READs and atomics that we may have outstanding.
    pub initiator_depth: u8,
    /// The most READs and atomics that it will have outstanding.
    pub responder_depth: u8,
}

impl Offer {
    /// iWARP delivers private data at its true length, and programs may count on the zeros that follow it.
    pub(super) fn padded(mut self, len: u8) -> Self {
        self.private_data.resize(self.private_data.len().max(len.into()), 0);
        self
    }
}
