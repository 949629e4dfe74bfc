//! The state machine, with the attributes that each edge requires and allows.

use nix::errno::Errno;

use super::QueuePair;
use crate::sys::ibv_qp_type::{IBV_QPT_RC, IBV_QPT_UC};
use crate::sys::sim::constants::*;
use crate::sys::sim::devices::{Devices, MAX_READS};
use crate::sys::sim::packet::SEQUENCE_MASK;
use crate::sys::{ibv_qp_attr, ibv_qp_attr_mask as Mask};

const NONE: Mask = Mask(0);

/// The attributes that an edge requires and those that it allows besides, if there is such an edge.
///
/// They are Linux's for RoCE, which has no alternate paths, and on which UC cannot change its path.
fn edge(transport: u32, from: u32, to: u32) -> Option<(Mask, Mask)> {
    let by_transport = |rc, uc, ud| match transport {
        IBV_QPT_RC => rc,
        IBV_QPT_UC => uc,
        _ => ud,
    };
    let reliable = |mask| by_transport(mask, NONE, NONE);
    let connected = |mask| by_transport(mask, mask, NONE);
    let admission = by_transport(Mask::IBV_QP_ACCESS_FLAGS, Mask::IBV_QP_ACCESS_FLAGS, Mask::IBV_QP_QKEY);
    let place = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT;
    let peer = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
    let responding = Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
    let requesting = Mask::IBV_QP_TIMEOUT
        | Mask::IBV_QP_RETRY_CNT
        | Mask::IBV_QP_RNR_RETRY
        | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
    let running = admission | connected(Mask::IBV_QP_PATH_MIG_STATE) | reliable(Mask::IBV_QP_MIN_RNR_TIMER);
    Some(match (from, to) {
        (_, IBV_QPS_RESET) => (NONE, NONE),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (place | admission, NONE),
        (IBV_QPS_RESET, _) => return None,
        (_, IBV_QPS_ERR) => (NONE, NONE),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (NONE, place | admission),
        (IBV_QPS_INIT, IBV_QPS_RTR) => {
            (connected(peer) | reliable(responding), admission | Mask::IBV_QP_PKEY_INDEX)
        }
        (IBV_QPS_RTR, IBV_QPS_RTS) => (Mask::IBV_QP_SQ_PSN | reliable(requesting), running),
        (IBV_QPS_RTS | IBV_QPS_SQD, IBV_QPS_RTS) => (NONE, running),
        (IBV_QPS_RTS, IBV_QPS_SQD) => (NONE, Mask::IBV_QP_EN_SQD_ASYNC_NOTIFY),
        (IBV_QPS_SQD, IBV_QPS_SQD) => {
            let drained = reliable(Mask::IBV_QP_PORT | Mask::IBV_QP_AV | requesting | responding);
            (NONE, running | Mask::IBV_QP_PKEY_INDEX | drained)
        }
        (IBV_QPS_SQE, IBV_QPS_RTS) => (NONE, admission),
        _ => return None,
    })
}

/// Copies the attributes that `mask` names, unless one of them is out of its range.
fn merge(mut merged: ibv_qp_attr, wanted: &ibv_qp_attr, mask: Mask) -> Option<ibv_qp_attr> {
    macro_rules! take {
        ($($bit:ident $field:ident $(in $range:expr)?;)*) => {$(
            if mask & Mask::$bit != NONE {
                $(($range).contains(&wanted.$field).then_some(())?;)?
                merged.$field = wanted.$field;
            }
        )*};
    }
    take! {
        IBV_QP_STATE qp_state;
        IBV_QP_EN_SQD_ASYNC_NOTIFY en_sqd_async_notify;
        IBV_QP_ACCESS_FLAGS qp_access_flags;
        IBV_QP_PKEY_INDEX pkey_index in 0..=0;
        IBV_QP_PORT port_num in 1..=1;
        IBV_QP_QKEY qkey;
        IBV_QP_AV ah_attr;
        IBV_QP_PATH_MTU path_mtu in IBV_MTU_256..=IBV_MTU_4096;
        IBV_QP_TIMEOUT timeout in 0..32;
        IBV_QP_RETRY_CNT retry_cnt in 0..8;
        IBV_QP_RNR_RETRY rnr_retry in 0..8;
        IBV_QP_RQ_PSN rq_psn;
        IBV_QP_MAX_QP_RD_ATOMIC max_rd_atomic in 0..=MAX_READS;
        IBV_QP_MIN_RNR_TIMER min_rnr_timer in 0..32;
        IBV_QP_SQ_PSN sq_psn;
        IBV_QP_MAX_DEST_RD_ATOMIC max_dest_rd_atomic in 0..=MAX_READS;
        IBV_QP_PATH_MIG_STATE path_mig_state;
        IBV_QP_DEST_QPN dest_qp_num in 0..=0xff_ffff;
    }
    merged.rq_psn &= SEQUENCE_MASK;
    merged.sq_psn &= SEQUENCE_MASK;
    Some(merged)
}

impl QueuePair {
    /// Takes an edge. A refusal changes nothing.
    pub(crate) fn modify(
        &mut self,
        wanted: &ibv_qp_attr,
        mask: Mask,
        devices: &mut Devices,
    ) -> Result<(), Errno> {
        let merged = merge(self.attributes, wanted, mask).ok_or(Errno::EINVAL)?;
        let from = self.state();
        let to = merged.qp_state;
        let (required, allowed) = edge(self.settings.transport, from, to).ok_or(Errno::EINVAL)?;
        let is_draining = self.is_draining() && to != IBV_QPS_RESET && to != IBV_QPS_ERR;
        if mask & required != required
            || mask & (required | allowed | Mask::IBV_QP_STATE) != mask
            || is_draining
        {
            return Err(Errno::EINVAL);
        }
        if mask & Mask::IBV_QP_AV != NONE {
            self.path = Some(devices.nics[self.settings.nic].path(&merged.ah_attr)?);
        }
        match (from, to) {
            (_, IBV_QPS_RESET) => self.reset(devices),
            (_, IBV_QPS_ERR) => self.fail(None, devices),
            _ => {
                if from == IBV_QPS_SQE {
                    // What was posted in SQE must not run now.
                    self.flush(devices);
                    devices.agenda.set(super::Task::Flush(self.settings.handle), None);
                }
                self.attributes = merged;
                self.advance(devices);
            }
        }
        Ok(())
    }

    pub(crate) fn query(&self) -> ibv_qp_attr {
        ibv_qp_attr {
            cur_qp_state: self.state(),
            cap: self.settings.capacities,
            sq_draining: self.is_draining().into(),
            ..self.attributes
        }
    }

    pub(super) fn is_draining(&self) -> bool {
        self.state() == IBV_QPS_SQD && self.requester.is_busy()
    }
}
