//! The end of a posted request: what proves that the device has finished with its memory, and giving that back.

use std::mem;

use super::{Gate, Kind, Ring, Slot};
use crate::queue::kept::HeldRegion;
use crate::raw;
use crate::status::{CANCELLED, Operation};
use crate::sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM;
use crate::sys::ibv_wc_status::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};
use crate::work::{Arrival, Cause, Completion, Outcome};

impl Slot {
    /// Empties it. This is the only place that lets go of a posted buffer.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn release(&mut self, queue_pair: u32, outcome: Outcome) -> Completion {
        Completion {
            tag: self.tag,
            buffer: self.buffer.take(),
            queue_pair,
            operation: self.operation,
            outcome,
        }
    }
}

/// Selects what has arrived in the buffer of a successful receive.
#[cfg_attr(not(debug_assertions), inline(always))]
fn with_message(mut completion: Completion, raw: &raw::Completion) -> Completion {
    let mut len = raw.byte_len() as usize;
    if raw.0.opcode == IBV_WC_RECV_RDMA_WITH_IMM {
        completion.operation = Operation::ReceiveWrite;
        len = 0;
    }
    if let (Some(buffer), Outcome::Received(arrival)) = (&mut completion.buffer, &completion.outcome) {
        buffer.received(arrival.header_len(), len);
    }
    completion
}

/// A way to stop a queue pair that proves that the device has finished with all of its requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    Reset,
    /// A move to ERR, on a device where that is for good and flushes nothing.
    Error,
}

/// What one of the device's completions proves of a ring's oldest request.
pub(in crate::queue) enum Proof {
    /// Nothing: it is stale.
    Nothing,
    /// That request has ended, but it is an unsignalled one before the completion's own. Ask again.
    Earlier(Completion),
    /// It is that request's completion.
    Own(Completion),
}

impl Ring {
    /// Takes back the newest request, which the device has certainly not queued.
    #[cold]
    pub(crate) fn withdraw(&mut self, id: u64) -> Completion {
        self.head = self.head.wrapping_sub(1);
        // It may have been the signalled one, so the next must be.
        self.quiet = self.head.wrapping_sub(self.depth)..self.head;
        if self.kind == Kind::Shared {
            self.free.push(id as u32);
        }
        // If earlier requests use its region too, the one before it takes that over.
        match self.take_region(id) {
            Some(held) if held.first != id && self.outstanding() != 0 => {
                let place = &mut self.kept(self.id(self.head.wrapping_sub(1))).region;
                debug_assert!(place.is_none());
                *place = Some(held);
            }
            held => self.leftovers.extend(held.and_then(HeldRegion::recycle)),
        }
        self.release_failed(id as u32, CANCELLED, 0)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn release(&mut self, position: u32, queue_pair: u32, outcome: Outcome) -> Completion {
        if !self.slot(position).is_plain || self.id(position) == self.latest_id {
            self.release_kept(position, matches!(outcome, Outcome::Sent));
        }
        let slot = self.slot(position);
        let completion = slot.release(queue_pair, outcome);
        // That is how a shared ring knows a free slot.
        slot.operation = Operation::Unknown;
        completion
    }

    fn release_kept(&mut self, position: u32, succeeded: bool) {
        if self.has_detour() {
            let followers = self.kept.get((position & self.mask) as usize).map_or(0, |kept| kept.followers);
            self.close_sinks(position, followers);
        }
        let region = self.take_region(self.id(position));
        self.leftovers.extend(region.and_then(HeldRegion::recycle));
        let Some(kept) = self.kept.get_mut((position & self.mask) as usize).map(mem::take) else { return };
        for further in 1..=kept.further_regions {
            let region = self.take_region(self.id(position.wrapping_add(further)));
            self.leftovers.extend(region.and_then(HeldRegion::recycle));
        }
        kept.release(succeeded, &mut self.leftovers);
    }

    #[inline]
    fn arrival(&self, raw: &raw::Completion) -> Arrival {
        Arrival::new(raw, self.limits.is_datagram(), self.on_infiniband)
    }

    /// Gives a flushed request its cause, and a failed receive no length.
    #[cold]
    fn release_failed(&mut self, position: u32, status: u32, vendor_code: u32) -> Completion {
        let earlier = self.fault.lock().filter(|_| matches!(status, IBV_WC_WR_FLUSH_ERR | CANCELLED));
        let own = Cause { operation: self.slot(position).operation, status: status as u16, vendor_code };
        let moved = self.kept.get((position & self.mask) as usize).map_or(0, |kept| kept.moved);
        let outcome =
            Outcome::Failed { status: own.status, moved, device: self.device, cause: earlier.unwrap_or(own) };
        let mut completion = self.release(position, self.number, outcome);
        if let Some(buffer) = completion.buffer.as_mut().filter(|_| self.kind != Kind::Send) {
            buffer.received(0, 0);
        }
        completion
    }

    /// If `raw` is the success of an outstanding send, the position of the oldest. All from there on to its
    /// own have succeeded.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in crate::queue) fn oldest_proven_by(&self, raw: &raw::Completion) -> Option<u32> {
        // An id of another epoch differs in its high bits, so it is never this near.
        let distance = raw.tag().wrapping_sub(self.ordered_key | u64::from(self.tail));
        (distance < self.outstanding().into() && raw.is_success() && self.kind == Kind::Send)
            .then_some(self.tail)
    }

    /// The common case of [`complete`](Self::complete), for speed: it releases the send at `position`, if that
    /// is still the oldest and keeps nothing else alive.
    ///
    /// # Safety
    ///
    /// A completion has proved that this request succeeded.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in crate::queue) unsafe fn release_plain_send(&mut self, position: u32) -> Option<Completion> {
        if self.tail != position || self.id(position) == self.latest_id || !self.slot(position).is_plain {
            return None;
        }
        self.tail = position.wrapping_add(1);
        let number = self.number;
        Some(self.slot(position).release(number, Outcome::Sent))
    }

    /// The same for receives: it releases the oldest, if `raw` is its success and it has only a buffer.
    #[inline]
    pub(in crate::queue) fn release_plain_receive(&mut self, raw: &raw::Completion) -> Option<Completion> {
        let position = self.tail;
        let is_next = raw.tag() == self.id(position) && position != self.head;
        if !is_next || !raw.is_success() || self.kind != Kind::Receive || !self.slot(position).is_plain {
            return None;
        }
        self.tail = position.wrapping_add(1);
        let outcome = Outcome::Received(self.arrival(raw));
        Some(with_message(self.slot(position).release(raw.0.qp_num, outcome), raw))
    }

    /// Releases one request that a device's completion proves finished, if it is of this ring and epoch.
    pub(in crate::queue) fn complete(&mut self, raw: &raw::Completion) -> Proof {
        let mut position = raw.tag() as u32;
        if raw.tag() != self.ordered_key | u64::from(position) {
            return self.complete_out_of_order(raw);
        }
        if self.kind == Kind::Shared {
            if position >= self.depth || self.slot(position).operation == Operation::Unknown {
                return Proof::Nothing;
            }
            self.free.push(position);
            self.tail = self.tail.wrapping_add(1);
        } else {
            let distance = position.wrapping_sub(self.tail);
            let followers = self.followers();
            if distance >= self.outstanding() {
                return Proof::Nothing;
            } else if distance > followers {
                return Proof::Earlier(self.pass_over(raw.0.status));
            } else if distance < followers {
                // A chain has failed part of the way. Its memory is in use until its last request is flushed.
                self.note_moved(self.tail, raw);
                self.record_failure(self.tail, raw.0.status, raw.0.vendor_err);
                return Proof::Nothing;
            }
            position = self.pop_oldest();
        }
        let status = if self.has_detour() { self.verify(position, raw.0.status) } else { raw.0.status };
        Proof::Own(match (status, self.kind) {
            (IBV_WC_SUCCESS, Kind::Send) => self.release(position, self.number, Outcome::Sent),
            (IBV_WC_SUCCESS, _) => {
                with_message(self.release(position, raw.0.qp_num, Outcome::Received(self.arrival(raw))), raw)
            }
            (status, _) => {
                let status =
                    if self.recovering.contains(&raw.0.qp_num) { IBV_WC_WR_FLUSH_ERR } else { status };
                self.note_moved(position, raw);
                self.record_failure(position, status, raw.0.vendor_err);
                Completion {
                    queue_pair: raw.0.qp_num,
                    ..self.release_failed(position, status, raw.0.vendor_err)
                }
            }
        })
    }

    /// If `raw` is the first failure of the chain at `first`, notes how many of its requests the device passed over.
    #[cold]
    fn note_moved(&mut self, first: u32, raw: &raw::Completion) {
        let moved = (raw.tag() as u32).wrapping_sub(first);
        if moved != 0 && raw.0.status != IBV_WC_WR_FLUSH_ERR {
            self.kept[(first & self.mask) as usize].moved = moved as u8;
        }
    }

    /// How many further requests of the device the oldest one stands for. Only a chain has any.
    #[inline]
    pub(super) fn followers(&mut self) -> u32 {
        if self.slot(self.tail).is_plain {
            0
        } else {
            self.kept.get((self.tail & self.mask) as usize).map_or(0, |kept| kept.followers)
        }
    }

    /// Moves past the oldest request, and returns its position, for it to be released.
    #[inline]
    fn pop_oldest(&mut self) -> u32 {
        let next = self.tail.wrapping_add(1 + self.followers());
        mem::replace(&mut self.tail, next)
    }

    /// A queue completes in order, and reports every failure. So a request that it passed over was an
    /// unsignalled send that succeeded; behind a flush, we do not claim even that.
    #[inline(never)]
    fn pass_over(&mut self, status: u32) -> Completion {
        self.release_oldest(match (self.kind, status) {
            (Kind::Send, IBV_WC_WR_FLUSH_ERR) => IBV_WC_WR_FLUSH_ERR,
            (Kind::Send, _) => IBV_WC_SUCCESS,
            _ => CANCELLED,
        })
    }

    #[cold]
    fn record_failure(&mut self, position: u32, status: u32, vendor_code: u32) {
        let flushed = status == IBV_WC_WR_FLUSH_ERR;
        // A shared queue outlives its queue pairs' failures, and UD may survive a bad receive.
        if self.kind == Kind::Shared || (self.kind == Kind::Receive && self.limits.is_datagram() && !flushed)
        {
            return;
        }
        self.set_gate(Gate::Failed);
        if !flushed {
            let cause =
                Cause { operation: self.slot(position).operation, status: status as u16, vendor_code };
            self.fault.lock().get_or_insert(cause);
        }
    }

    /// Ends all that is outstanding, and disowns any completion that may still surface for it.
    ///
    /// # Safety
    ///
    /// The ring is not shared, and its queue pair has stopped in that way since the last post.
    pub(in crate::queue) unsafe fn release_all(&mut self, stop: Stop, mut each: impl FnMut(Completion)) {
        while self.tail != self.head {
            let status = match stop {
                Stop::Reset => CANCELLED,
                Stop::Error => self.take_status().unwrap_or(IBV_WC_WR_FLUSH_ERR),
            };
            each(self.release_oldest(status));
        }
        self.advance_epoch();
        self.gate = if stop == Stop::Reset { Gate::NotReady } else { Gate::Failed };
        self.set_gathered(0);
    }

    /// Releases the oldest request, with which the device has finished.
    #[inline]
    pub(super) fn release_oldest(&mut self, status: u32) -> Completion {
        let position = self.pop_oldest();
        if status == IBV_WC_SUCCESS {
            return self.release(position, self.number, Outcome::Sent);
        }
        if !matches!(status, IBV_WC_WR_FLUSH_ERR | CANCELLED) {
            self.record_failure(position, status, 0);
        }
        self.release_failed(position, status, 0)
    }
}
