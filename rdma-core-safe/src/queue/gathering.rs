//! Sends that are in their ring and described, and wait for a doorbell that they will share.
//!
//! While a ring has such, it takes no other request. So they stay its newest, and no completion can pass for theirs.

use std::mem::ManuallyDrop;
use std::ptr;

use super::posting::{Posting, Refused, cancel, refuse_chain, ring_doorbell, stage};
use super::ring::Gate;
use super::staging::{CHAIN, Link, Staging};
use crate::error::Result;
use crate::sys::{ibv_send_wr, ibv_sge};
use crate::work::{Request, Segments};

/// The most borrowed bytes that an entry has room for, in the segments after its first.
const ROOM_FOR_BYTES: usize = size_of::<Segments>() - size_of::<ibv_sge>();

impl Posting<'_, ibv_send_wr> {
    /// Does all of a post but for the doorbell. Returns the request's length, or `None` if it has no room for that.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn gather<T>(self, request: &mut Request<'_, T>, tag: u64) -> Result<Option<usize>, Refused> {
        let Self { ring, spare_stagings, .. } = self;
        let bytes = request.borrowed();
        let len = ring.gathered as usize;
        if len == CHAIN || bytes.len() > ROOM_FOR_BYTES || !ring.has_room_to_gather() {
            return Ok(None);
        }
        let staging =
            ring.gathering.get_or_insert_with(|| spare_stagings.pop().unwrap_or_else(Staging::boxed));
        let entry = staging.chain().wrapping_add(len);
        // SAFETY: that is the first unused entry of a staging area that is this ring's alone, and the ring has room.
        let staged = unsafe { stage(ring, ManuallyDrop::new(request), tag, entry) }?;
        if !bytes.is_empty() {
            // SAFETY: as above. The bytes are the request's one segment, and fit behind that.
            unsafe {
                let (raw, segments) = ibv_send_wr::in_entry(entry);
                // This borrow ends the one that the list was taken from, so all is taken from it anew.
                raw.sg_list = segments.as_mut_ptr();
                let copy = raw.sg_list.add(1).cast::<u8>();
                ptr::copy_nonoverlapping(bytes.as_ptr(), copy, bytes.len());
                (*raw.sg_list).addr = copy.expose_provenance() as u64;
            }
        }
        ring.set_gathered(ring.gathered + 1);
        Ok(Some(staged))
    }

    /// Posts what has been gathered. What the device refuses comes back as cancelled completions, and so does all of it if
    /// the queue pair has failed meanwhile.
    pub(super) fn post_gathered(self) -> Result<()> {
        let Self { ring, backlog, spare_stagings, .. } = self;
        let Some(mut staging) = ring.gathering.take() else { return Ok(()) };
        let first = staging.chain();
        let end = first.wrapping_add(ring.gathered as usize);
        spare_stagings.push(staging);
        ring.set_gathered(0);
        // SAFETY: the type's invariant. By that of this module, those entries are the ring's newest requests. A RESET
        // has closed the gate before it began, and has left nothing gathered when it ends.
        unsafe {
            if first == end || ring.gate() != Gate::Open {
                cancel::<ibv_send_wr>(ring, backlog, first, end);
                return Ok(());
            }
            ring_doorbell::<ibv_send_wr>(ring, first, end)
                .map_err(|(code, bad)| refuse_chain(ring, backlog, first..end, bad, code))
        }
    }
}
