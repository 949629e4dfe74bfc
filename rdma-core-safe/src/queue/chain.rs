//! Posting WRITEs or READs on regions as one request, with one doorbell and one completion.

use std::ptr;

use super::item::Item;
use super::posting::post_error;
use super::ring::Gate;
use super::staging::{CHAIN, Link};
use super::table::Table;
use crate::error::{Error, Result};
use crate::memory::{Region, RemoteRegion, Span};
use crate::status::Operation;
use crate::sys::{self, ibv_wr_opcode as opcode};
use crate::transport::Rc;
use crate::work::Request;

/// # Safety
///
/// The table has the send ring of a live RC queue pair at `index`.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) unsafe fn post<'a>(
    table: &mut Table,
    index: u32,
    operation: Operation,
    pieces: impl ExactSizeIterator<Item = (Span<'a>, RemoteRegion)>,
    tag: u64,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (ring, staging, _) = unsafe { table.for_posting(index) };
    let opcode = match (operation, pieces.len()) {
        (Operation::Write, 1..=CHAIN) => opcode::IBV_WR_RDMA_WRITE,
        (Operation::Read, 1..=CHAIN) => opcode::IBV_WR_RDMA_READ,
        _ => return Err(Error::invalid("a chain has 1 to 32 WRITEs or READs")),
    };
    let most = pieces.len().min(CHAIN);
    if most > ring.room() as usize {
        return Err(ring.refusal());
    }

    // Nothing enters the ring until every piece has passed, so an error or a panic leaves no trace.
    let (first, limits, is_read) = (staging.chain(), ring.limits, operation == Operation::Read);
    let (mut regions, mut held, mut len) = ([None::<&Region>; CHAIN], 0, 0);
    let (mut current, mut whole) = (None::<&Region>, sys::zeroed::<sys::ibv_sge>());
    // An iterator's word on its length is not to be trusted with memory.
    for (span, remote) in pieces.take(most) {
        if !current.is_some_and(|region| ptr::eq(region, span.region) || region == span.region) {
            whole = span.region.segment(0, 0, limits.domain, is_read)?;
            (current, regions[held]) = (Some(span.region), Some(span.region));
            held += 1;
        }
        limits.check_len(span.len)?;
        if span.len as u64 > remote.len {
            return Err(Error::limit(
                &"the length to access in the remote region",
                span.len as u64,
                remote.len,
            ));
        }
        // SAFETY: it is one of the first `CHAIN` entries, and nothing else refers to it.
        let (raw, segments) = unsafe { sys::ibv_send_wr::in_entry(first.add(len)) };
        segments[0] =
            sys::ibv_sge { addr: whole.addr + span.offset as u64, length: span.len as u32, ..whole };
        (raw.wr_id, raw.sg_list) = (ring.next_id(len as u32), segments.as_mut_ptr());
        (raw.num_sge, raw.opcode, raw.send_flags) = (i32::from(span.len != 0), opcode, 0);
        (raw.wr.rdma.remote_addr, raw.wr.rdma.rkey) = (remote.address, remote.key.0);
        len += 1;
    }
    let last =
        first.wrapping_add(len.checked_sub(1).ok_or_else(|| Error::invalid("a chain cannot be empty"))?);
    if ring.is_iwarp() {
        // SAFETY: those entries were just staged with the ring's next ids, and from these regions alone.
        unsafe { ring.prepare_iwarp_chain(first, len, &regions[..held]) }?;
    }
    ring.push_chain(tag, operation, len as u32, &regions[..held]);

    // SAFETY: the entries up to `last` are staged and linked, and the ring holds all that they name.
    let code = unsafe {
        (*sys::ibv_send_wr::of(last)).finish();
        let code = Request::<Rc>::post(ring, Link::of(first), &mut ptr::null_mut());
        sys::ibv_send_wr::link(last);
        code
    };
    if code != 0 {
        // Some of it may be running, and its signalled request never will.
        ring.set_gate(Gate::Broken);
        return Err(post_error::<sys::ibv_send_wr>(ring.number, code).on(ring.device));
    }
    Ok(())
}
