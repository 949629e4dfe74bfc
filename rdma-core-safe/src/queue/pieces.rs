//! Posting WRITEs or READs on regions as one request, with one doorbell and one completion.

use std::ptr;

use super::posting::{Posting, post_error, ring_doorbell};
use super::ring::Gate;
use super::staging::{CHAIN, Link};
use crate::error::{Error, Result};
use crate::memory::{Region, RemoteRegion, Span};
use crate::status::Operation;
use crate::sys::{self, ibv_wr_opcode as opcode};
use crate::transport::Rc;
use crate::transport::sealed::Transport as _;

impl Posting<'_, sys::ibv_send_wr> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn post_pieces<'a>(
        self,
        operation: Operation,
        pieces: impl ExactSizeIterator<Item = (Span<'a>, RemoteRegion)>,
        tag: u64,
    ) -> Result<()> {
        let Self { ring, staging, .. } = self;
        let limits = ring.limits;
        let most = pieces.len();
        let opcode = match (operation, most) {
            _ if u32::from(limits.transport) != Rc::CODE => {
                return Err(Error::invalid("only an RC queue pair takes a chain"));
            }
            (Operation::Write, 1..=CHAIN) => opcode::IBV_WR_RDMA_WRITE,
            (Operation::Read, 1..=CHAIN) => opcode::IBV_WR_RDMA_READ,
            _ => return Err(Error::invalid("a chain has 1 to 32 WRITEs or READs")),
        };
        if most > ring.room() as usize {
            return Err(ring.refusal());
        }

        // Nothing enters the ring until every piece has passed, so an error or a panic leaves no trace.
        let first = staging.chain();
        let mut regions = [None::<&Region>; CHAIN];
        let mut region_count = 0;
        let mut current = ptr::null();
        let mut whole: sys::ibv_sge = sys::zeroed();
        let mut len = 0;
        // An iterator's word on its length is not to be trusted with memory.
        for (span, remote) in pieces.take(most) {
            if !ptr::eq(current, span.region) {
                current = span.region;
                whole = span.region.segment(0, 0, limits.domain, operation == Operation::Read)?;
                if regions[..region_count].last() != Some(&Some(span.region)) {
                    regions[region_count] = Some(span.region);
                    region_count += 1;
                }
            }
            limits.check_len(span.len)?;
            remote.check_room(span.len as u64)?;
            // SAFETY: it is one of the first `CHAIN` entries, and nothing else refers to it.
            let (raw, segments) = unsafe { sys::ibv_send_wr::in_entry(first.add(len as usize)) };
            segments[0] =
                sys::ibv_sge { addr: whole.addr + span.offset as u64, length: span.len as u32, ..whole };
            raw.wr_id = ring.next_id(len);
            raw.sg_list = segments.as_mut_ptr();
            raw.num_sge = i32::from(span.len != 0);
            raw.opcode = opcode;
            raw.send_flags = 0;
            raw.wr.rdma.remote_addr = remote.address;
            raw.wr.rdma.rkey = remote.key.0;
            len += 1;
        }
        if len == 0 {
            return Err(Error::invalid("a chain cannot be empty"));
        }
        let regions = &regions[..region_count];
        if ring.has_detour() {
            // SAFETY: those entries were just staged with the ring's next ids, and from these regions alone.
            unsafe { ring.prepare_pieces(first, len, regions) }?;
        }
        ring.push_pieces(tag, operation, len, regions);
        // SAFETY: the type's invariant. Those entries are staged, and the ring holds all that they name.
        let posted = unsafe { ring_doorbell::<sys::ibv_send_wr>(ring, first, first.add(len as usize)) };
        posted.map_err(|(code, _)| {
            // Some of it may be running, and its signalled request never will.
            ring.set_gate(Gate::Broken);
            post_error::<sys::ibv_send_wr>(ring.number, code)
        })
    }
}
