//! The faults in Soft-RoCE's state machine.

use std::ptr;

use nix::errno::Errno;

use crate::address::Path;
use crate::device::{Context, Port};
use crate::state::QueuePairState::{Init, Rtr, Rts};
use crate::sys::{self, ibv_qp_attr_mask as Mask};

/// The responder depth to give the device, whatever was asked. It is the greatest, which serves any peer.
///
/// Unless it has a recent fix, Soft-RoCE clears its old table of READs up to the new depth, even after a RESET.
pub(crate) fn fixed_responder_depth(context: &Context) -> u8 {
    context.attributes().max_responder_depth.try_into().unwrap_or(u8::MAX)
}

/// The responder depth that it would report, had it been given the one that was asked. It rounds up.
pub(crate) fn granted_responder_depth(asked: Option<u8>) -> u8 {
    asked.filter(|&depth| depth != 0).map_or(0, u8::next_power_of_two)
}

/// Starts the sends that SQD held. Soft-RoCE does that only at the next post, and counts a refused one too.
///
/// # Safety
///
/// The queue pair is alive, and is Soft-RoCE's.
pub(crate) unsafe fn resume_held_sends(queue_pair: *mut sys::ibv_qp) {
    let mut too_many = [sys::ibv_sge { addr: 0, length: 0, lkey: 0 }; 64];
    let mut request: sys::ibv_send_wr = sys::zeroed();
    request.sg_list = too_many.as_mut_ptr();
    request.num_sge = too_many.len() as i32;
    // SAFETY: the caller's promise. The request names no memory, and that device never queues more than 32 segments.
    unsafe { sys::operation!(queue_pair, post_send(&mut request, &mut ptr::null_mut())) };
}

/// Connects a queue pair in RESET to itself, with no rights, by any address that its port has now. `verb` modifies it.
///
/// Soft-RoCE neither flushes the shared receive of a message that was cut off, nor forgets it in RESET. But it completes
/// that receive when the queue pair next refuses a request, which such a queue pair does with its own.
pub(crate) fn connect_to_itself(
    context: &Context,
    port: &Port,
    number: u32,
    verb: impl Fn(&mut sys::ibv_qp_attr, Mask) -> Result<(), Errno>,
) -> Option<()> {
    let port = context.refresh_port(port).or_else(|_| context.port(port.number())).ok()?;
    let mut raw: sys::ibv_qp_attr = sys::zeroed();
    raw.ah_attr = Path::new(port.lid(), port.gid()?.gid).to_raw(&port).ok()?;
    raw.port_num = port.number();
    raw.path_mtu = port.mtu().code();
    raw.dest_qp_num = number;
    // The old peer's packets may still arrive, and must not be taken for ours.
    raw.sq_psn = fastrand::u32(..1 << 24);
    raw.rq_psn = raw.sq_psn;
    raw.timeout = 12;
    raw.retry_cnt = 3;
    let path = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
    let retries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
    for (state, mask) in [
        (Init, Mask::IBV_QP_PORT | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_ACCESS_FLAGS),
        (Rtr, path | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER),
        (Rts, retries | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC),
    ] {
        raw.qp_state = state as u32;
        verb(&mut raw, mask | Mask::IBV_QP_STATE).ok()?;
    }
    Some(())
}
