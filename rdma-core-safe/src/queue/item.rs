//! The things that can be posted, and how each is described to the device and kept.

use std::mem::ManuallyDrop;

use super::kept::HeldRegion;
use super::ring::{Kind, Ring};
use super::staging::{Link, SIGNALLED};
use crate::address::{Destination, header};
use crate::error::{Error, Result};
use crate::memory::{Buffer, SharedBuffer, Span};
use crate::status::Operation;
use crate::sys;
use crate::work::{Data, Limits, Request, Segments};

/// A request for a send ring, or memory for a receive ring.
///
/// # Safety
///
/// `describe` must let the device reach only memory that `keep` then puts in the ring's care, or that
/// the device copies during the post and the item borrows.
pub(crate) unsafe trait Item {
    type Raw: Link;

    /// Checks `item`, describes it in `raw`, and returns its length.
    fn describe(limits: &Limits, item: &Self, raw: &mut Self::Raw, segments: &mut Segments) -> Result<usize>;

    /// Moves its memory into the ring, which has room, and sets its id.
    fn keep(ring: &mut Ring, item: Self, tag: u64, raw: &mut Self::Raw);

    fn give_back(item: Self) -> Option<Buffer>;

    #[inline]
    fn is_read(_: &Self) -> bool {
        false
    }
}

/// A request is posted from where it stands, and is left owning nothing.
// SAFETY: `describe` points only at the request's data, which the ring takes or holds, or is inline.
unsafe impl<T> Item for &mut Request<'_, T> {
    type Raw = sys::ibv_send_wr;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn describe(
        limits: &Limits,
        request: &Self,
        raw: &mut Self::Raw,
        segments: &mut Segments,
    ) -> Result<usize> {
        request.describe(limits, raw, segments)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn keep(ring: &mut Ring, request: Self, tag: u64, raw: &mut Self::Raw) {
        if !request.is_signalled() && ring.ends_quiet_run() {
            raw.send_flags |= SIGNALLED;
        }
        let buffer = request.take_buffer();
        let has_buffer = buffer.is_some();
        let id = ring.push(Kind::Send, tag, request.operation, buffer);
        raw.wr_id = id;
        if !has_buffer && request.holds_memory() {
            match request.take_data() {
                Data::Shared(shared) => keep_shared(ring, id, shared),
                Data::Span(region, ..) => ring.hold(&region, id),
                _ => {}
            }
        }
        if request.destination.is_some() {
            keep_destination(ring, id, request.destination.take());
        }
    }

    #[inline]
    fn give_back(request: Self) -> Option<Buffer> {
        request.take_buffer()
    }

    #[inline]
    fn is_read(request: &Self) -> bool {
        request.operation == Operation::Read
    }
}

#[inline(never)]
fn keep_shared(ring: &mut Ring, id: u64, shared: SharedBuffer) {
    ring.kept(id).shared = Some(shared);
}

#[inline(never)]
fn keep_destination(ring: &mut Ring, id: u64, destination: Option<Destination>) {
    ring.kept(id).destination = destination;
}

// SAFETY: it does what a borrowed one does.
unsafe impl<T> Item for Request<'_, T> {
    type Raw = sys::ibv_send_wr;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn describe(
        limits: &Limits,
        request: &Self,
        raw: &mut Self::Raw,
        segments: &mut Segments,
    ) -> Result<usize> {
        request.describe(limits, raw, segments)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn keep(ring: &mut Ring, request: Self, tag: u64, raw: &mut Self::Raw) {
        // That leaves nothing in it to drop.
        <&mut Self>::keep(ring, &mut ManuallyDrop::new(request), tag, raw);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn give_back(request: Self) -> Option<Buffer> {
        request.into_buffer()
    }

    #[inline]
    fn is_read(request: &Self) -> bool {
        request.operation == Operation::Read
    }
}

// SAFETY: the segments are those of the buffer, which is moved into the ring.
unsafe impl Item for Buffer {
    type Raw = sys::ibv_recv_wr;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn describe(
        limits: &Limits,
        buffer: &Self,
        raw: &mut Self::Raw,
        segments: &mut Segments,
    ) -> Result<usize> {
        if limits.is_datagram() && buffer.capacity() < header::LEN {
            return Err(Error::invalid(
                "a UD receive buffer needs 40 bytes for the header, on top of the payload",
            ));
        }
        let (count, len) = limits.gather(buffer.header(), true, limits.segments, segments)?;
        raw.sg_list = segments.as_mut_ptr();
        raw.num_sge = count as i32;
        Ok(len)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn keep(ring: &mut Ring, mut buffer: Self, tag: u64, raw: &mut Self::Raw) {
        if ring.limits.is_datagram() {
            // The device may leave the header unwritten, and an earlier one must not pass for it; see `RoutingHeader::parse`.
            buffer.select_to_overwrite(header::LEN).fill(0);
        }
        raw.wr_id = ring.push(ring.kind(), tag, Operation::Receive, Some(buffer));
    }

    #[inline]
    fn give_back(buffer: Self) -> Option<Buffer> {
        Some(buffer)
    }
}

// SAFETY: the segment is within the region, of which the ring keeps a clone.
unsafe impl Item for Span<'_> {
    type Raw = sys::ibv_recv_wr;

    fn describe(limits: &Limits, span: &Self, raw: &mut Self::Raw, segments: &mut Segments) -> Result<usize> {
        if limits.is_datagram() {
            return Err(Error::invalid(
                "cannot receive a datagram into a region, since its header must be read",
            ));
        }
        limits.check_len(span.len)?;
        segments[0] = span.region.segment(span.offset, span.len as u32, limits.domain, true)?;
        if limits.receives_by_cpu {
            span.region.point_for_cpu(&mut segments[0])?;
        }
        raw.sg_list = segments.as_mut_ptr();
        raw.num_sge = i32::from(span.len != 0);
        Ok(span.len)
    }

    fn keep(ring: &mut Ring, span: Self, tag: u64, raw: &mut Self::Raw) {
        raw.wr_id = ring.push(ring.kind(), tag, Operation::Receive, None);
        ring.kept(raw.wr_id).region = Some(HeldRegion { region: span.region.clone(), first: raw.wr_id });
    }

    fn give_back(_: Self) -> Option<Buffer> {
        None
    }
}
