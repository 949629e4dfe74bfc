//! Stopping a queue pair without losing a completion or a shared receive.

use std::time::{Duration, Instant};
use std::{ptr, thread};

use nix::errno::Errno;

use super::handle::Inner;
use crate::device::Port;
use crate::error::log_leak;
use crate::memory::OwnedWindow;
use crate::queue::ring::{Gate, Stop};
use crate::queue::staging::signalled_request;
use crate::queue::table::marker_id;
use crate::soft;
use crate::state::QueuePairState::{self, Error, Reset};
use crate::sys::ibv_qp_type::{IBV_QPT_RC, IBV_QPT_UD};
use crate::sys::{self, ibv_qp_attr_mask as Mask};

/// The longest wait for the local device to flush, which takes it microseconds. No peer has a part in it.
const PATIENCE: Duration = Duration::from_secs(2);

impl<T> Inner<T> {
    pub(super) fn close_gates(&self, gate: Gate) {
        self.sends.with_ring(|ring| ring.set_gate(gate));
        self.receives.with_ring(|ring| ring.set_gate(gate));
    }

    /// Moves the device's queue pair to RESET. The rings are left as they are.
    ///
    /// `port` is the one that it was given, so there is none if it is in RESET already.
    pub(super) fn stop(&self, port: Option<&Port>) -> Result<(), Errno> {
        let quirks = self.context().quirks();
        if let Some(port) = port
            && (self.shared.is_some() || quirks.needs_flush_to_stop || !quirks.reuses_queue_pairs())
        {
            // In ERR it takes no more shared receives, and gives back the one that it is filling.
            let may_have_receive = self.shared.is_some() && self.has_been_connected();
            let flushed = self.move_to_error().is_ok() && {
                // The marker is behind the flush of that receive only if it is posted after this event.
                if may_have_receive && !quirks.omits_last_receive {
                    self.context().events().await_last_receive(self.number, PATIENCE);
                }
                quirks.abandons_requests_in_error || self.await_flush()
            };
            if !quirks.reuses_queue_pairs() {
                return Err(if flushed { Errno::EOPNOTSUPP } else { Errno::EBUSY });
            }
            if !flushed && quirks.needs_flush_to_stop {
                return Err(Errno::EBUSY);
            }
            self.recover_shared_receive(port);
        }
        // Most providers purge the completions of a queue pair that is reset.
        self.take_completions();
        match (port, quirks.reuses_queue_pairs()) {
            (None, false) => Ok(()),
            _ => self.reset_device(),
        }
    }

    /// Takes what a destroy would purge, and tells whether it is safe to go on.
    pub(super) fn prepare_to_destroy(&self, port: Option<&Port>, windows: Vec<OwnedWindow>) -> bool {
        let needs_flush = self.context().quirks().needs_flush_to_stop;
        if self.shared.is_none() && windows.is_empty() && !needs_flush {
            self.take_completions();
            return true;
        }
        match self.stop(port) {
            // The reset has ended their outstanding binds.
            Ok(()) => windows.into_iter().for_each(OwnedWindow::end),
            // A later poll would follow the pointer in a completion that came after the destroy.
            Err(Errno::EBUSY) if needs_flush => {
                log_leak(format_args!("cannot destroy {}: the device has not flushed it", self.name()));
                return false;
            }
            Err(_) => {}
        }
        true
    }

    /// Moves it to ERR. Where that leaves requests behind for ever, the rings flush those themselves.
    pub(super) fn move_to_error(&self) -> Result<(), Errno> {
        if !self.context().quirks().abandons_requests_in_error {
            return self.move_to(Error);
        }
        self.close_gates(Gate::Failed);
        self.move_to(Error)?;
        for attached in [&self.sends, &self.receives] {
            // SAFETY: on this device the verb waits for the code that sends and receives, which runs only in
            // RTS, and no edge leaves ERR. Nothing was posted since: the gates were closed before the verb,
            // and only a holder of `control` opens them.
            unsafe { attached.queue.lock().release_all(attached.index, Stop::Error) };
        }
        Ok(())
    }

    /// Follows a move to ERR on a device that would keep a shared receive until the queue pair is dropped.
    pub(super) fn after_error(&self, port: &Port) {
        if self.may_strand() && self.await_flush() {
            self.recover_shared_receive(port);
        }
    }

    /// Whether it has got past INIT, by the state that libibverbs has noted. The caller holds `control`, or is the last user.
    fn has_been_connected(&self) -> bool {
        // SAFETY: the queue pair is alive, and the caller keeps this field's writers out.
        QueuePairState::from_raw(unsafe { self.raw.as_ref() }.state) != QueuePairState::Init
    }

    fn may_strand(&self) -> bool {
        let strands = self.context().quirks().strands_shared_receives;
        strands && self.shared.is_some() && self.transport == IBV_QPT_RC
    }

    fn reset_device(&self) -> Result<(), Errno> {
        // While it drains, Soft-RoCE leaves SQD only for ERR.
        self.move_to(Reset).or_else(|_| self.move_to(Error).and_then(|()| self.move_to(Reset)))?;
        self.context().events().forget_last_receive(self.number);
        if self.context().quirks().needs_second_reset { self.move_to(Reset) } else { Ok(()) }
    }

    /// Makes Soft-RoCE give back the shared receive of a message that was cut off, and leaves it in ERR.
    fn recover_shared_receive(&self, port: &Port) {
        let Some(shared) = self.shared.as_ref().filter(|_| self.may_strand()) else { return };
        let connect =
            || soft::connect_to_itself(self.context(), port, self.number.0, |raw, mask| self.verb(raw, mask));
        if self.reset_device().is_ok() && connect().is_some() {
            shared.ring().with_ring(|ring| ring.recovering.push(self.number.0));
            self.await_flush();
            shared.ring().with_ring(|ring| ring.recovering.retain(|&number| number != self.number.0));
        }
        // This fails only on a device that has failed altogether.
        let _ = self.move_to(Error);
    }

    /// Waits until the device has finished with all that was posted, and tells whether it has.
    ///
    /// Unsignalled sends that succeeded leave no completion, so an empty WRITE marks the end of the send
    /// queue. UD has no request that needs no destination, so there only the receives are awaited.
    fn await_flush(&self) -> bool {
        let deadline = Instant::now() + PATIENCE;
        let number = self.number.0;
        let mut awaited = self.transport != IBV_QPT_UD;
        let mut posted = !awaited;
        self.sends.queue.lock().markers.retain(|&marked| marked != number);
        while Instant::now() < deadline {
            self.take_completions();
            let mut table = self.sends.queue.lock();
            let ring = table.ring(self.sends.index);
            // The marker takes a request's place, in the send queue and in the completion queue.
            if !posted && (ring.outstanding() as usize) < ring.depth().max(1) {
                posted = true;
                if self.post_marker().is_err() {
                    return false;
                }
            }
            awaited &= table.markers.extract_if(.., |marked| *marked == number).count() == 0;
            drop(table);
            if !awaited && self.receives.with_ring(|ring| ring.outstanding() == 0) {
                // A shared receive may have completed on the other queue, just before the marker did.
                self.take_completions();
                return true;
            }
            thread::yield_now();
        }
        false
    }

    fn post_marker(&self) -> Result<(), Errno> {
        let mut request = signalled_request(marker_id(self.number.0), sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE);
        // SAFETY: the queue pair is alive, and the request names no memory.
        sys::returned(unsafe {
            sys::operation!(self.raw.as_ptr(), post_send(&mut request, &mut ptr::null_mut()))
        })
    }

    /// Sets the completions of both queues aside for the next poll.
    fn take_completions(&self) {
        self.sends.queue.lock().drain();
        self.receives.queue.lock().drain();
    }

    fn move_to(&self, state: QueuePairState) -> Result<(), Errno> {
        let mut raw: sys::ibv_qp_attr = sys::zeroed();
        raw.qp_state = state as u32;
        self.verb(&mut raw, Mask::IBV_QP_STATE)
    }

    pub(super) fn verb(&self, raw: &mut sys::ibv_qp_attr, mask: Mask) -> Result<(), Errno> {
        let asked = raw.max_dest_rd_atomic;
        if self.context().quirks().needs_fixed_responder_depth {
            raw.max_dest_rd_atomic = soft::fixed_responder_depth(self.context());
        }
        // SAFETY: the queue pair is alive, and `raw` is valid for the call.
        let returned = unsafe { sys::ibv_modify_qp(self.raw.as_ptr(), raw, mask.0 as i32) };
        raw.max_dest_rd_atomic = asked;
        sys::returned(returned)
    }
}
