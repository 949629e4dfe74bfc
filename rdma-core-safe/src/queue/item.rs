//! The things that can be posted, and how each is described to the device and kept.

use std::mem::ManuallyDrop;

use super::kept::HeldRegion;
use super::read_proof::post_with_proofs;
use super::ring::{Kind, Ring};
use super::staging::{Link, SIGNALLED};
use crate::address::{Destination, header};
use crate::error::{Error, Result};
use crate::memory::{Buffer, SharedBuffer, Span};
use crate::status::Operation;
use crate::sys;
use crate::work::{Request, Segments};

/// A request for a send ring, or memory for a receive ring.
///
/// # Safety
///
/// `describe` must let the device reach only memory that `keep` then puts in the ring's care, or that
/// the device copies during the post and the item borrows.
pub(crate) unsafe trait Item {
    type Raw: Link;

    /// Checks `item`, and describes it in `raw`.
    fn describe(ring: &Ring, item: &Self, raw: &mut Self::Raw, segments: &mut Segments) -> Result<()>;

    /// Moves its memory into the ring, which has room, and sets its id. Tells whether it is a READ that needs
    /// [`Ring::prepare_read`].
    fn keep(ring: &mut Ring, item: Self, tag: u64, raw: &mut Self::Raw) -> bool;

    fn give_back(item: Self) -> Option<Buffer>;

    /// # Safety
    ///
    /// The ring takes this kind of item, its queue is alive, and `first` heads a staged chain.
    unsafe fn post(ring: &Ring, first: *mut Self::Raw, bad: &mut *mut Self::Raw) -> i32;
}

// SAFETY: `describe` points only at the request's data, which the ring takes or holds, or is inline.
unsafe impl<T> Item for Request<'_, T> {
    type Raw = sys::ibv_send_wr;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn describe(ring: &Ring, request: &Self, raw: &mut Self::Raw, segments: &mut Segments) -> Result<()> {
        request.describe(&ring.limits, raw, segments)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn keep(ring: &mut Ring, request: Self, tag: u64, raw: &mut Self::Raw) -> bool {
        let request = ManuallyDrop::new(request);
        let (operation, signalled) = (request.operation, request.is_signalled());
        if let Some(region) = request.region() {
            ring.hold(region, ring.next_id(0));
        }
        let (buffer, shared, destination) = ManuallyDrop::into_inner(request).into_parts();
        let kept = ManuallyDrop::new((shared, destination));
        if ring.signal(signalled) != signalled {
            raw.send_flags |= SIGNALLED;
        }
        raw.wr_id = ring.push(Kind::Send, tag, operation, buffer);
        if kept.0.is_some() || kept.1.is_some() {
            let (shared, destination) = ManuallyDrop::into_inner(kept);
            keep_more(ring, raw.wr_id, shared, destination);
        }
        operation == Operation::Read && ring.prepares_reads
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn give_back(request: Self) -> Option<Buffer> {
        let (buffer, shared, destination) = request.into_parts();
        drop_all_but(buffer, shared, destination)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn post(ring: &Ring, first: *mut Self::Raw, bad: &mut *mut Self::Raw) -> i32 {
        // SAFETY: the caller's promise, and a send ring's queue is a queue pair or passes for one.
        let post =
            |bad: &mut _| unsafe { sys::operation!(ring.queue.cast::<sys::ibv_qp>(), post_send(first, bad)) };
        if ring.places_each == 1 {
            return post(bad);
        }
        // SAFETY: the caller's promise, and that is how many places the ring has asked the device for.
        unsafe { post_with_proofs(first, bad, |id| ring.has_canary(id), post) }
    }
}

#[inline(never)]
fn keep_more(ring: &mut Ring, id: u64, shared: Option<SharedBuffer>, destination: Option<Destination>) {
    let kept = ring.kept(id);
    (kept.shared, kept.destination) = (shared, destination);
}

#[cold]
fn drop_all_but(buffer: Option<Buffer>, _: Option<SharedBuffer>, _: Option<Destination>) -> Option<Buffer> {
    buffer
}

// SAFETY: the segments are those of the buffer, which is moved into the ring.
unsafe impl Item for Buffer {
    type Raw = sys::ibv_recv_wr;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn describe(ring: &Ring, buffer: &Self, raw: &mut Self::Raw, segments: &mut Segments) -> Result<()> {
        if ring.datagram && buffer.capacity() < header::LEN {
            return Err(Error::invalid(
                "a UD receive buffer needs 40 bytes for the header, on top of the payload",
            ));
        }
        let (count, _) = ring.limits.gather(buffer.header(), true, ring.limits.segments, segments)?;
        (raw.sg_list, raw.num_sge) = (segments.as_mut_ptr(), count as i32);
        Ok(())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn keep(ring: &mut Ring, mut buffer: Self, tag: u64, raw: &mut Self::Raw) -> bool {
        if ring.datagram {
            // The device may leave the header unwritten, and an earlier one must not pass for it; see
            // `RoutingHeader::parse`.
            buffer.select_to_overwrite(header::LEN).fill(0);
        }
        raw.wr_id = ring.push(ring.kind(), tag, Operation::Receive, Some(buffer));
        false
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn give_back(buffer: Self) -> Option<Buffer> {
        Some(buffer)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn post(ring: &Ring, first: *mut Self::Raw, bad: &mut *mut Self::Raw) -> i32 {
        // SAFETY: the caller's promise, and the ring's kind tells its queue's type.
        unsafe {
            match ring.kind() {
                Kind::Shared => sys::operation!(ring.queue.cast::<sys::ibv_srq>(), post_srq_recv(first, bad)),
                _ => sys::operation!(ring.queue.cast::<sys::ibv_qp>(), post_recv(first, bad)),
            }
        }
    }
}

// SAFETY: the segment is within the region, of which the ring keeps a clone.
unsafe impl Item for Span<'_> {
    type Raw = sys::ibv_recv_wr;

    fn describe(ring: &Ring, span: &Self, raw: &mut Self::Raw, segments: &mut Segments) -> Result<()> {
        if ring.datagram {
            return Err(Error::invalid(
                "cannot receive a datagram into a region, since its header must be read",
            ));
        }
        ring.limits.check_len(span.len)?;
        segments[0] = span.region.segment(span.offset, span.len as u32, ring.limits.domain, true)?;
        if ring.limits.receives_by_cpu {
            span.region.point_for_cpu(&mut segments[0])?;
        }
        (raw.sg_list, raw.num_sge) = (segments.as_mut_ptr(), i32::from(span.len != 0));
        Ok(())
    }

    fn keep(ring: &mut Ring, span: Self, tag: u64, raw: &mut Self::Raw) -> bool {
        raw.wr_id = ring.push(ring.kind(), tag, Operation::Receive, None);
        ring.kept(raw.wr_id).region = Some(HeldRegion { region: span.region.clone(), first: raw.wr_id });
        false
    }

    fn give_back(_: Self) -> Option<Buffer> {
        None
    }

    unsafe fn post(ring: &Ring, first: *mut Self::Raw, bad: &mut *mut Self::Raw) -> i32 {
        // SAFETY: the caller's promise.
        unsafe { Buffer::post(ring, first, bad) }
    }
}
