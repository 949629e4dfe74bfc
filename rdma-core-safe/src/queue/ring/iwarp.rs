//! What a send ring does differently on iWARP.
//!
//! - A READ's destination gets a [`Sink`], which is closed before that memory is released.
//! - Soft-iWARP lends an unsignalled request's pages to TCP beyond later completions, and completes a SEND or
//!   WRITE while an earlier READ still fills its buffer. So there every request is signalled, a completion
//!   counts for its own request alone, and the ring puts the completions back in order.

use std::mem;

use super::{Gate, Proof, Ring};
use crate::device::ProtectionDomain;
use crate::error::Result;
use crate::memory::{Region, Sink};
use crate::queue::staging::{Entry, Link, SIGNALLED};
use crate::raw;
use crate::sys::ibv_wc_status::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};
use crate::sys::{self, ibv_send_flags as flag};
use crate::work::{Completion, Outcome};

pub(super) struct Iwarp {
    /// One for each of the ring's slots. Those of free slots are empty.
    places: Box<[Place]>,
    is_unordered: bool,
    domain: ProtectionDomain,
}

#[derive(Default)]
struct Place {
    sink: Option<Sink>,
    /// The status of a request that has completed, while one before it has not.
    status: Option<u32>,
}

impl Iwarp {
    pub(super) fn new(domain: &ProtectionDomain, slots: usize) -> Box<Self> {
        Box::new(Self {
            places: (0..slots).map(|_| Place::default()).collect(),
            is_unordered: domain.context().quirks().completes_out_of_order,
            domain: domain.clone(),
        })
    }

    fn place(&mut self, position: u32) -> &mut Place {
        &mut self.places[position as usize % self.places.len()]
    }

    /// Points the READ in `entry` at a key that lets the response in.
    ///
    /// # Safety
    ///
    /// `entry` describes a READ that the device has yet to be given. Its destination is in one of `regions`,
    /// or else in the buffer of the ring's slot at its id.
    unsafe fn open_sink(&mut self, entry: *mut Entry, regions: &[Option<&Region>]) -> Result<()> {
        // SAFETY: the caller's promise. The ring's limits allow a READ one segment at most.
        let mut segment = unsafe {
            let raw = &*sys::ibv_send_wr::of(entry);
            if raw.num_sge == 0 { sys::zeroed() } else { raw.sg_list.read() }
        };
        // SAFETY: the caller's promise, so nothing else refers to the entry.
        let (raw, segments) = unsafe { sys::ibv_send_wr::in_entry(entry) };
        if segment.length != 0 {
            let sink = match regions.iter().flatten().find(|region| region.local_key().0 == segment.lkey) {
                Some(region) => Sink::in_region(region, &segment)?,
                // SAFETY: the slot owns the buffer and never derefs it. `close_sinks` runs before the
                // slot lets go of it, and leaks it if the key stays.
                None => Some(unsafe { Sink::in_buffer(&self.domain, &segment) }?),
            };
            segment = sink.as_ref().map_or(segment, Sink::segment);
            self.place(raw.wr_id as u32).sink = sink;
        }
        // Even an empty READ gets a segment. Soft-iWARP would otherwise use that of an earlier request.
        segments[0] = segment;
        (raw.sg_list, raw.num_sge) = (segments.as_mut_ptr(), 1);
        // The peer serves READs in order, and Soft-iWARP stops for good at a fenced one.
        raw.send_flags &= !flag::IBV_SEND_FENCE.0;
        Ok(())
    }
}

impl Ring {
    #[inline]
    pub(in crate::queue) fn is_iwarp(&self) -> bool {
        self.iwarp.is_some()
    }

    pub(super) fn is_unordered(&self) -> bool {
        self.iwarp.as_ref().is_some_and(|iwarp| iwarp.is_unordered)
    }

    /// # Safety
    ///
    /// As for [`prepare_read`](Self::prepare_read).
    pub(super) unsafe fn prepare_iwarp_read(&mut self, entry: *mut Entry, id: u64) -> Result<()> {
        // That makes its release go by way of `close_sinks`.
        self.slot(id as u32).is_plain = false;
        let region = self.latest.as_ref().filter(|_| self.latest_id == id).map(|held| &held.region);
        // SAFETY: the caller's promise. A READ with no region has moved its buffer into the slot.
        self.iwarp.as_mut().map_or(Ok(()), |iwarp| unsafe { iwarp.open_sink(entry, &[region]) })
    }

    /// Gets a chain ready, before it is pushed. An error leaves no trace.
    ///
    /// # Safety
    ///
    /// The `len` entries at `first` describe the ring's next requests, whose memory is all in `regions`.
    #[cold]
    pub(in crate::queue) unsafe fn prepare_iwarp_chain(
        &mut self,
        first: *mut Entry,
        len: usize,
        regions: &[Option<&Region>],
    ) -> Result<()> {
        let Some(iwarp) = &mut self.iwarp else { return Ok(()) };
        for index in 0..len {
            // SAFETY: the caller's promise.
            let opened = unsafe {
                let (entry, raw) = (first.add(index), sys::ibv_send_wr::of(first.add(index)));
                (*raw).send_flags |= if iwarp.is_unordered { SIGNALLED } else { 0 };
                let is_read = (*raw).opcode == sys::ibv_wr_opcode::IBV_WR_RDMA_READ;
                if is_read { iwarp.open_sink(entry, regions) } else { Ok(()) }
            };
            opened.inspect_err(|_| {
                (0..index as u32).for_each(|earlier| iwarp.place(self.head.wrapping_add(earlier)).sink = None)
            })?;
        }
        Ok(())
    }

    /// Removes the keys of the request or chain at `position`, so that its memory can be released.
    #[cold]
    pub(super) fn close_sinks(&mut self, position: u32) {
        let followers = self.kept[(position & self.mask) as usize].followers;
        (0..=followers).for_each(|offset| self.close_sink(position.wrapping_add(offset)));
    }

    fn close_sink(&mut self, position: u32) {
        let sink = self.iwarp.as_mut().and_then(|iwarp| iwarp.place(position).sink.take());
        if sink.is_some_and(|sink| !sink.close()) {
            // The peer can still write to it.
            mem::forget(self.slot(position).buffer.take());
        }
    }

    /// Notes a completion that counts for its own request alone, and releases the oldest request if that has
    /// finished. On any other ring, a completion that comes here is stale.
    #[cold]
    pub(super) fn complete_out_of_order(&mut self, raw: &raw::Completion) -> Proof {
        let position = raw.tag() as u32;
        if !self.is_unordered() || raw.tag() != self.id(position) {
            return Proof::Nothing;
        }
        // The table asks again after each release, and by then this request may have left the ring.
        if position.wrapping_sub(self.tail) < self.outstanding() {
            self.iwarp.iter_mut().for_each(|iwarp| iwarp.place(position).status = Some(raw.0.status));
            if !raw.is_success() {
                self.set_gate(Gate::Failed);
            }
        }
        self.take_status().map_or(Proof::Nothing, |status| Proof::Earlier(self.release_oldest(status)))
    }

    /// The status of the oldest request, if the device has completed it. A chain has that of its first failure.
    pub(super) fn take_status(&mut self) -> Option<u32> {
        if self.outstanding() == 0 {
            return None;
        }
        let (tail, followers) = (self.tail, self.followers());
        let iwarp = self.iwarp.as_mut()?;
        // From the back, since that is where a chain that is still under way lacks one.
        let positions = (0..=followers).rev().map(|offset| tail.wrapping_add(offset));
        let status = positions.clone().try_fold(IBV_WC_SUCCESS, |later, position| {
            let status = iwarp.place(position).status?;
            Some(if status == IBV_WC_SUCCESS { later } else { status })
        })?;
        positions.for_each(|position| iwarp.place(position).status = None);
        Some(status)
    }

    /// Releases the oldest request, with which the device has finished.
    pub(super) fn release_oldest(&mut self, status: u32) -> Completion {
        let position = self.pop_oldest();
        if status == IBV_WC_SUCCESS {
            return self.release(position, self.number, Outcome::Sent);
        }
        if status != IBV_WC_WR_FLUSH_ERR {
            self.record_failure(position, status, 0);
        }
        self.release_failed(position, status, 0)
    }
}

/// A ring is dropped with requests in it once its queue pair is gone. Other queue pairs of the domain could
/// still use their keys.
impl Drop for Ring {
    fn drop(&mut self) {
        if self.iwarp.is_some() {
            (0..=self.mask).for_each(|position| self.close_sink(position));
        }
    }
}
