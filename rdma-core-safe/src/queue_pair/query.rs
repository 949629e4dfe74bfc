//! Reading a queue pair's real state and attributes.

use super::handle::{Control, Inner, QueuePair};
use super::transition::Migration;
use crate::address::Path;
use crate::error::{ErrorKind, Result};
use crate::memory::Access;
use crate::soft;
use crate::state::QueuePairState;
use crate::sys::{self, ibv_qp_attr_mask as Mask};
use crate::transport::Transport;
use crate::values::{AckTimeout, Mtu, QueueKey, QueuePairNumber, RetryCount, RnrTimer, SequenceNumber};

/// A queue pair as the device sees it. A field means nothing before an edge has set it, or on a
/// transport that lacks it. [`Transition`](crate::Transition) explains each.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_qp_attr")]
#[non_exhaustive]
pub struct QueuePairAttributes {
    /// The real state.
    pub state: QueuePairState,
    /// Whether it is in SQD with sends still under way.
    pub draining: bool,
    /// The local port's number.
    pub port: u8,
    /// The index of its partition in the port's table.
    pub partition_index: u16,
    /// What the peer may do.
    pub access: Access,
    /// The key that incoming datagrams must carry.
    pub queue_key: QueueKey,
    /// The peer's queue pair.
    pub peer: QueuePairNumber,
    /// The route to the peer.
    pub path: Path,
    /// The route to fail over to.
    pub alternate_path: Path,
    /// The state of path migration.
    pub migration: Migration,
    /// The path MTU.
    pub mtu: Option<Mtu>,
    /// The sequence number for sending.
    pub send_sequence: SequenceNumber,
    /// The sequence number for receiving.
    pub receive_sequence: SequenceNumber,
    /// The wait for an acknowledgement.
    pub ack_timeout: AckTimeout,
    /// The retries after the ack timeout.
    pub retries: RetryCount,
    /// The retries when the peer has no receive posted.
    pub rnr_retries: RetryCount,
    /// The peer's wait when we have no receive posted.
    pub rnr_timer: RnrTimer,
    /// The most outstanding READs and atomics.
    pub initiator_depth: u8,
    /// The most READs and atomics served at once.
    pub responder_depth: u8,
}

impl<T: Transport, S> QueuePair<T, S> {
    /// Asks the device for the real state and attributes.
    #[doc(alias = "ibv_query_qp")]
    pub fn query(&self) -> Result<QueuePairAttributes> {
        self.0.check_process()?;
        self.0.query(&self.0.control.lock())
    }

    /// The initiator and responder depths that it was given for RTS, or would get by default. A device's own answer may
    /// be rounded up, even from 0.
    pub(crate) fn read_depths(&self) -> (u8, u8) {
        let control = self.0.control.lock();
        let device = self.0.context().attributes();
        let defaults = (device.default_initiator_depth(), device.default_responder_depth());
        control.initiator_depth.zip(control.responder_depth).unwrap_or(defaults)
    }
}

impl<T: Transport> Inner<T> {
    /// The caller holds `control`, because libibverbs stores the state that it reads.
    fn query(&self, control: &Control) -> Result<QueuePairAttributes> {
        let mut raw: sys::ibv_qp_attr = sys::zeroed();
        let mask = Mask((Mask::IBV_QP_DEST_QPN.0 << 1) - 1);
        // SAFETY: the queue pair is alive, and both outputs are valid for the call.
        sys::returned(unsafe {
            sys::ibv_query_qp(self.raw.as_ptr(), &mut raw, mask.0 as i32, &mut sys::zeroed())
        })
        .map_err(|errno| self.context().refused(format_args!("query QP {}", self.number), errno))?;
        if self.context().quirks().needs_fixed_responder_depth {
            raw.max_dest_rd_atomic = soft::granted_responder_depth(control.responder_depth);
        }
        let real = QueuePairAttributes::from_raw(&raw);
        Ok(if self.is_iwarp() { self.recall_iwarp(real, control) } else { real })
    }

    /// As `query`. A device that cannot be asked is taken to be in the state of the last edge.
    pub(super) fn query_or_recall(&self, control: &Control) -> Result<QueuePairAttributes> {
        match self.query(control) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                let mut raw: sys::ibv_qp_attr = sys::zeroed();
                // SAFETY: the queue pair is alive, and the caller's lock keeps this field's writers out.
                raw.qp_state = unsafe { self.raw.as_ref() }.state;
                Ok(QueuePairAttributes::from_raw(&raw))
            }
            result => result,
        }
    }
}

impl QueuePairAttributes {
    fn from_raw(raw: &sys::ibv_qp_attr) -> Self {
        let state = QueuePairState::from_raw(raw.qp_state);
        let migrations = [Migration::Migrated, Migration::Rearm, Migration::Armed];
        Self {
            state,
            draining: state == QueuePairState::Sqd && raw.sq_draining != 0,
            port: raw.port_num,
            partition_index: raw.pkey_index,
            access: Access::from_bits_retain(raw.qp_access_flags) & Access::OF_PEERS,
            queue_key: QueueKey(raw.qkey),
            peer: QueuePairNumber(raw.dest_qp_num & 0xff_ffff),
            path: Path::from_raw(&raw.ah_attr),
            alternate_path: Path::from_raw(&raw.alt_ah_attr),
            migration: migrations.get(raw.path_mig_state as usize).copied().unwrap_or(Migration::Unknown),
            mtu: Mtu::from_code(raw.path_mtu),
            send_sequence: SequenceNumber(raw.sq_psn & 0xff_ffff),
            receive_sequence: SequenceNumber(raw.rq_psn & 0xff_ffff),
            ack_timeout: AckTimeout(raw.timeout & 31),
            retries: RetryCount(raw.retry_cnt & 7),
            rnr_retries: RetryCount(raw.rnr_retry & 7),
            rnr_timer: RnrTimer(raw.min_rnr_timer & 31),
            initiator_depth: raw.max_rd_atomic,
            responder_depth: raw.max_dest_rd_atomic,
        }
    }
}
