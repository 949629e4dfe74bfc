//! The transitions that the connection manager has negotiated.

use super::channel::Message;
use super::id::Id;
use crate::device::Context;
use crate::error::Result;
use crate::memory::Access;
use crate::queue_pair::Transition;
use crate::state::{Init, QueuePairState, Reset, Rtr, Rts};
use crate::sys::{self, ibv_qp_attr_mask as Mask};
use crate::transport::Rc;
use crate::values::{AckTimeout, QueueKey};

impl Id {
    /// The key of every datagram service and group that the connection manager knows.
    #[doc(alias = "RDMA_UDP_QKEY")]
    pub const QUEUE_KEY: QueueKey = QueueKey(0x0123_4567);

    /// The edge to INIT, on the port and partition of the id's address.
    ///
    /// These edges and [`Parameters`](super::Parameters) also negotiate the vendor's options for the connection (ECE), as
    /// librdmacm does for its own queue pairs.
    #[doc(alias = "rdma_init_qp_attr")]
    pub fn reset_to_init(&self, context: &Context, access: Access) -> Result<Transition<Rc, Reset, Init>> {
        let mut edge = Transition::reset_to_init(&self.port(context)?, access);
        edge.0.peer_options = self.offered_options(Message::Request).filter(|offer| offer.vendor_id != 0);
        Ok(edge)
    }

    /// The place of its partition in its port's table.
    pub(super) fn partition_index(&self) -> Result<u16> {
        Ok(self.negotiated::<Reset, Init>(QueuePairState::Init)?.0.raw.pkey_index)
    }

    /// The ack timeout that [`rtr_to_rts`](Self::rtr_to_rts) would set. On a server it is the client's choice.
    pub fn ack_timeout(&self) -> Result<AckTimeout> {
        Ok(AckTimeout(self.rtr_to_rts()?.0.raw.timeout & 31))
    }

    /// The edge to RTR, after the peer's request or response. Its RNR timer is this library's
    /// default, not the connection manager's 655 ms.
    pub fn init_to_rtr(&self) -> Result<Transition<Rc, Init, Rtr>> {
        let mut edge = self.negotiated(QueuePairState::Rtr)?;
        edge.0.mask.remove(Mask::IBV_QP_MIN_RNR_TIMER);
        edge.0.peer_options = self.offered_options(Message::Response);
        if let Some((_, responder)) = self.iwarp_depths() {
            edge = edge.responder_depth(responder);
        }
        Ok(edge)
    }

    /// The edge to RTS, with the ack timeout and retry counts that were negotiated. A client chooses
    /// those for its server, so a server may want to override them.
    pub fn rtr_to_rts(&self) -> Result<Transition<Rc, Rtr, Rts>> {
        let mut edge = self.negotiated(QueuePairState::Rts)?;
        if let Some((initiator, _)) = self.iwarp_depths() {
            edge = edge.initiator_depth(initiator);
        }
        Ok(edge)
    }

    /// The initiator and responder depths, on iWARP. They are all that its handshake settles.
    fn iwarp_depths(&self) -> Option<(u8, u8)> {
        if self.is_iwarp() { self.raw.handshake().offered_depths } else { None }
    }

    fn negotiated<From, To>(&self, state: QueuePairState) -> Result<Transition<Rc, From, To>> {
        let mut edge = Transition::new();
        edge.0.raw.qp_state = state as u32;
        if self.is_iwarp() {
            return Ok(edge);
        }
        let mut mask = 0;
        self.call_on_device(&format!("get the attributes for {state}"), |raw| {
            // SAFETY: the id has a device, and both outputs are valid for the call.
            unsafe { sys::rdma_init_qp_attr(raw, &mut edge.0.raw, &mut mask) }
        })?;
        edge.0.mask = Mask(mask as u32);
        Ok(edge)
    }
}
