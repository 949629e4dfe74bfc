//! The keys through which the responses to a send queue's READs come in, on iWARP.

use super::staging::{Entry, Link};
use crate::device::ProtectionDomain;
use crate::error::Result;
use crate::memory::{Region, Sink};
use crate::sys::{self, ibv_send_flags as flag};

pub(super) struct Sinks {
    /// One for each of the ring's slots. Those of free slots are empty.
    places: Box<[Option<Sink>]>,
    domain: ProtectionDomain,
}

impl Sinks {
    pub(super) fn new(domain: &ProtectionDomain, slots: usize) -> Self {
        Self { places: (0..slots).map(|_| None).collect(), domain: domain.clone() }
    }

    fn at(&mut self, position: u32) -> &mut Option<Sink> {
        &mut self.places[position as usize % self.places.len()]
    }

    /// Points the READ in `entry` at a key that lets the response in.
    ///
    /// # Safety
    ///
    /// `entry` describes a READ that the device has yet to be given. Its destination is in one of `regions`, or else in
    /// the buffer of the ring's slot at its id, which stays there until [`close`](Self::close) has returned true.
    pub(super) unsafe fn open(&mut self, entry: *mut Entry, regions: &[Option<&Region>]) -> Result<()> {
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
                // SAFETY: the caller's promise, and a slot never derefs its buffer.
                None => Some(unsafe { Sink::in_buffer(&self.domain, &segment) }?),
            };
            segment = sink.as_ref().map_or(segment, Sink::segment);
            *self.at(raw.wr_id as u32) = sink;
        }
        // Even an empty READ gets a segment. Soft-iWARP would otherwise use that of an earlier request.
        segments[0] = segment;
        raw.sg_list = segments.as_mut_ptr();
        raw.num_sge = 1;
        // The peer serves READs in order, and Soft-iWARP stops for good at a fenced one.
        raw.send_flags &= !flag::IBV_SEND_FENCE.0;
        Ok(())
    }

    /// Removes the key of the request at `position`, if it has one. If this returns false, its buffer must be leaked.
    #[must_use]
    pub(super) fn close(&mut self, position: u32) -> bool {
        self.at(position).take().is_none_or(Sink::close)
    }
}
