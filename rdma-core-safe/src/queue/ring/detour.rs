//! A send ring's steps through its [detour](crate::queue::detour). A ring that has none calls nothing here.

use std::mem;

use super::release::Proof;
use super::{Gate, Ring};
use crate::device::ProtectionDomain;
use crate::error::Result;
use crate::memory::Region;
use crate::queue::detour::Detour;
use crate::queue::extended_posting::Poster;
use crate::queue::staging::{Entry, Link, SIGNALLED};
use crate::raw;
use crate::status::Operation;
use crate::sys;
use crate::sys::ibv_wc_status::{IBV_WC_BAD_RESP_ERR, IBV_WC_SUCCESS};

impl Ring {
    /// Gives a send ring the detour that its device and its verbs need, if they need one.
    pub(crate) fn set_detour(&mut self, domain: &ProtectionDomain, extended: Option<Poster>) {
        self.detour = Detour::of_device(domain, self.slots.len(), self.places_each != 1);
        if extended.is_some() {
            self.detour.get_or_insert_default().extended = extended;
        }
        if self.is_unordered() {
            self.longest_quiet = 1;
        }
        self.update_ordered_key();
    }

    pub(super) fn is_unordered(&self) -> bool {
        self.detour.as_ref().is_some_and(|detour| detour.statuses.is_some())
    }

    /// Gets the newest request, a READ, ready. After an error, withdraw it.
    ///
    /// # Safety
    ///
    /// `entry` holds that request's description, which the device has yet to be given.
    #[inline(never)]
    pub(in crate::queue) unsafe fn prepare_read(&mut self, entry: *mut Entry, id: u64) -> Result<()> {
        let Some(detour) = &mut self.detour else { return Ok(()) };
        let slot = &mut self.slots[(id as u32 & self.mask) as usize];
        if let (Some(canary), Some(buffer)) = (detour.canary, &mut slot.buffer) {
            slot.is_plain &= !canary.plant(id, buffer);
        }
        let Some(sinks) = &mut detour.sinks else { return Ok(()) };
        // Its release then goes by way of `close_sinks`.
        slot.is_plain = false;
        let region = self.latest.as_ref().filter(|_| self.latest_id == id).map(|held| &held.region);
        // SAFETY: the caller's promise. A READ with no region has moved its buffer into the slot.
        unsafe { sinks.open(entry, &[region]) }
    }

    /// Gets a chain of pieces ready, before it is pushed. An error leaves no trace.
    ///
    /// # Safety
    ///
    /// The `len` entries at `first` describe the ring's next requests, whose memory is all in `regions`.
    #[inline(never)]
    pub(in crate::queue) unsafe fn prepare_pieces(
        &mut self,
        first: *mut Entry,
        len: u32,
        regions: &[Option<&Region>],
    ) -> Result<()> {
        let flags = if self.is_unordered() { SIGNALLED } else { 0 };
        let Some(sinks) = self.detour.as_mut().and_then(|detour| detour.sinks.as_mut()) else {
            return Ok(());
        };
        for index in 0..len {
            // SAFETY: the caller's promise.
            let opened = unsafe {
                let entry = first.add(index as usize);
                let raw = sys::ibv_send_wr::of(entry);
                (*raw).send_flags |= flags;
                let is_read = (*raw).opcode == sys::ibv_wr_opcode::IBV_WR_RDMA_READ;
                if is_read { sinks.open(entry, regions) } else { Ok(()) }
            };
            if opened.is_err() {
                // The sink of a region keeps that alive by itself, so there is nothing to leak.
                for earlier in 0..index {
                    _ = sinks.close(self.head.wrapping_add(earlier));
                }
                return opened;
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The ring has a detour, its queue pair is alive, and `first` heads a staged chain.
    #[inline(never)]
    pub(in crate::queue) unsafe fn post_by_detour(
        &self,
        first: *mut sys::ibv_send_wr,
        bad: &mut *mut sys::ibv_send_wr,
    ) -> i32 {
        let has_canary = |id| {
            let slot = &self.slots[(id as u32 & self.mask) as usize];
            slot.buffer.is_some() && !slot.is_plain
        };
        // SAFETY: the caller's promise.
        unsafe { self.detour.as_ref().expect("it has one").post(self.queue.cast(), first, bad, has_canary) }
    }

    /// The true status of a send that the device has finished with.
    pub(super) fn verify(&mut self, position: u32, status: u32) -> u32 {
        let Some(canary) = self.detour.as_ref().and_then(|detour| detour.canary) else { return status };
        let id = self.id(position);
        let slot = self.slot(position);
        let is_cut_short = status == IBV_WC_SUCCESS
            && slot.operation == Operation::Read
            && slot.buffer.as_mut().is_some_and(|buffer| canary.survives(id, buffer));
        if is_cut_short { IBV_WC_BAD_RESP_ERR } else { status }
    }

    /// Removes the keys of the request at `first` and of its `followers`, so that their memory can be released.
    #[cold]
    pub(super) fn close_sinks(&mut self, first: u32, followers: u32) {
        let Some(sinks) = self.detour.as_mut().and_then(|detour| detour.sinks.as_mut()) else { return };
        for position in (0..=followers).map(|offset| first.wrapping_add(offset)) {
            if !sinks.close(position) {
                // The peer can still write to it.
                mem::forget(self.slots[(position & self.mask) as usize].buffer.take());
            }
        }
    }

    /// Notes a completion that counts for its own request alone, and releases the oldest request if that has
    /// finished. On a ring whose device keeps the order, a completion that comes here is stale.
    #[cold]
    pub(super) fn complete_out_of_order(&mut self, raw: &raw::Completion) -> Proof {
        let position = raw.tag() as u32;
        // The table asks again after each release, and by then this request may have left the ring.
        let is_outstanding = position.wrapping_sub(self.tail) < self.outstanding();
        let is_current = raw.tag() == self.id(position);
        let statuses = self.detour.as_mut().and_then(|detour| detour.statuses.as_mut());
        let Some(statuses) = statuses.filter(|_| is_current) else { return Proof::Nothing };
        if is_outstanding {
            statuses.note(position, raw.0.status);
            if !raw.is_success() {
                self.set_gate(Gate::Failed);
            }
        }
        self.take_status().map_or(Proof::Nothing, |status| Proof::Earlier(self.release_oldest(status)))
    }

    /// The status of the oldest request, if the device has completed it out of order.
    pub(super) fn take_status(&mut self) -> Option<u32> {
        let followers = (self.outstanding() != 0).then(|| self.followers())?;
        self.detour.as_mut()?.statuses.as_mut()?.take(self.tail, followers)
    }
}

/// A ring is dropped with requests in it once its queue pair is gone. Other queue pairs of the domain could
/// still use their keys.
impl Drop for Ring {
    fn drop(&mut self) {
        self.close_sinks(0, self.mask);
    }
}
