//! The state machine on iWARP.
//!
//! There the connection manager moves a queue pair from idle to RTS by itself, and the device knows nothing of
//! the states between. The library keeps those, so that one sequence of edges connects on every transport.

use nix::errno::Errno;

use super::handle::{BY_HAND, Control, Inner};
use super::query::QueuePairAttributes;
use super::transition::Changes;
use crate::device::Qos;
use crate::memory::Access;
use crate::state::QueuePairState::{self, Error, Init, Reset, Sqd, Sqe};
use crate::sys::{self, ibv_qp_attr_mask as Mask};

/// Why iWARP cannot take an edge, if it cannot.
pub(super) fn refusal(changes: &Changes, to: QueuePairState) -> Option<&'static str> {
    if changes.path.is_some() || changes.mask.contains(Mask::IBV_QP_DEST_QPN) {
        Some(BY_HAND)
    } else if changes.qos != Qos::default() {
        Some("an edge cannot set the class of traffic on iWARP; set the type of service on the id")
    } else if changes.alternate.is_some() || changes.mask.contains(Mask::IBV_QP_PATH_MIG_STATE) {
        Some("alternate paths are unsupported on iWARP")
    } else {
        (to == Sqd).then_some("draining is unsupported on iWARP; stop posting, and wait for the completions")
    }
}

impl<T> Inner<T> {
    pub(super) fn is_iwarp(&self) -> bool {
        self.context().quirks().needs_connection_manager()
    }

    /// Tells the device of the two edges that mean something to it, and remembers the rest.
    ///
    /// Any other call could do harm: Soft-iWARP ignores arriving data and refuses posts while it lasts.
    pub(super) fn take_iwarp_edge(
        &self,
        changes: &Changes,
        control: &mut Control,
        from: QueuePairState,
        to: QueuePairState,
    ) -> Result<(), Errno> {
        let mut raw: sys::ibv_qp_attr = sys::zeroed();
        raw.qp_state = to as u32;
        match (from, to) {
            (Reset, Init) => {
                // These are the rights that the kernel gives every iWARP queue pair. A READ's response needs the
                // first, and confirming delivery needs the second.
                raw.qp_access_flags = (Access::REMOTE_WRITE | Access::REMOTE_READ).bits();
                raw.port_num = changes.raw.port_num;
                self.verb(&mut raw, Mask::IBV_QP_STATE | Mask::IBV_QP_ACCESS_FLAGS | Mask::IBV_QP_PORT)?;
            }
            (_, Error) => self.move_to_error()?,
            _ => {}
        }
        control.recalled_state = Some(to);
        Ok(())
    }

    /// Corrects what the device says of the queue pair by what only the library knows.
    pub(super) fn recall_iwarp(&self, real: QueuePairAttributes, control: &Control) -> QueuePairAttributes {
        let state = match real.state {
            // SQD and SQE stand for iWARP's two ways of ending a connection, from which there is no way back.
            Error | Sqd | Sqe => Error,
            _ => control.recalled_state.unwrap_or(Reset),
        };
        QueuePairAttributes {
            state,
            draining: false,
            port: control.port.as_ref().map_or(real.port, |port| port.number()),
            initiator_depth: control.initiator_depth.unwrap_or(0),
            responder_depth: control.responder_depth.unwrap_or(0),
            ..real
        }
    }
}
