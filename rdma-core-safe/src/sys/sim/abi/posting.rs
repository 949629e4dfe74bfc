//! The data path, which is in each context's own table: posting, polling and arming.

use std::ffi::c_int;
use std::{ptr, slice};

use nix::errno::Errno;

use super::memory::{alloc_mw, dealloc_mw};
use super::object::tag;
use super::require;
use crate::sys::ibv_wr_opcode::*;
use crate::sys::sim::completions::Armed;
use crate::sys::sim::memory::{Bind, Domain};
use crate::sys::sim::packet::{Remote, Verb};
use crate::sys::sim::queue_pair::{Datagram, Payload, Send, Work};
use crate::sys::sim::receives::total_len;
use crate::sys::{self, ibv_cq, ibv_qp, ibv_recv_wr, ibv_send_flags as flag, ibv_send_wr, ibv_sge};

pub(super) fn fill(table: &mut sys::ibv_context_ops) {
    table.alloc_mw = Some(alloc_mw);
    table.bind_mw = Some(bind_mw);
    table.dealloc_mw = Some(dealloc_mw);
    table.poll_cq = Some(poll_cq);
    table.req_notify_cq = Some(req_notify_cq);
    table.post_srq_recv = Some(post_srq_recv);
    table.post_send = Some(post_send);
    table.post_recv = Some(post_recv);
}

/// # Safety
///
/// `list` has `count` segments during `'a`, if that is positive.
unsafe fn segments<'a>(list: *const ibv_sge, count: c_int) -> &'a [ibv_sge] {
    // SAFETY: the caller's promise.
    if count > 0 { unsafe { slice::from_raw_parts(list, count as usize) } } else { &[] }
}

/// Posts a chain up to the first request that is refused, which it names in `bad`.
///
/// # Safety
///
/// The chain and `bad` are valid.
unsafe fn post_chain<Request>(
    mut request: *mut Request,
    bad: *mut *mut Request,
    mut post: impl FnMut(&Request) -> Result<*mut Request, Errno>,
) -> c_int {
    // SAFETY: the caller's promise.
    while let Some(current) = unsafe { request.as_ref() } {
        match post(current) {
            Ok(next) => request = next,
            Err(errno) => {
                // SAFETY: the caller's promise.
                unsafe { *bad = request };
                return errno as c_int;
            }
        }
    }
    0
}

/// # Safety
///
/// The region is live, unless the length is 0.
unsafe fn bind(new_key: u32, info: sys::ibv_mw_bind_info) -> Work {
    // SAFETY: the caller's promise.
    let region_key = if info.length == 0 { 0 } else { unsafe { (*info.mr).rkey } };
    Work::Bind(Bind {
        new_key,
        region_key,
        address: info.addr,
        len: info.length as usize,
        access: info.mw_access_flags,
    })
}

/// Copies a request, as a provider does into its queue.
///
/// # Safety
///
/// The request is valid for a queue pair of this transport.
unsafe fn decode(request: &ibv_send_wr, transport: u32, inline_len: u32) -> Result<Send, Errno> {
    let has = |wanted: flag| request.send_flags & wanted.0 != 0;
    // SAFETY: the caller's promise. The opcode and the transport tell which members of the unions are set, and
    // inline bytes are readable during the post.
    unsafe {
        let word = || Some(request.imm_data_invalidated_rkey_union.imm_data);
        let remote = || Remote { address: request.wr.rdma.remote_addr, key: request.wr.rdma.rkey };
        let word_at = || Remote { address: request.wr.atomic.remote_addr, key: request.wr.atomic.rkey };
        let work = match request.opcode {
            IBV_WR_SEND => Work::Remote(Verb::Send { immediate: None, invalidate: None }),
            IBV_WR_SEND_WITH_IMM => Work::Remote(Verb::Send { immediate: word(), invalidate: None }),
            IBV_WR_SEND_WITH_INV => Work::Remote(Verb::Send { immediate: None, invalidate: word() }),
            IBV_WR_RDMA_WRITE => Work::Remote(Verb::Write { remote: remote(), immediate: None }),
            IBV_WR_RDMA_WRITE_WITH_IMM => Work::Remote(Verb::Write { remote: remote(), immediate: word() }),
            IBV_WR_RDMA_READ => Work::Remote(Verb::Read(remote())),
            IBV_WR_ATOMIC_FETCH_AND_ADD => {
                Work::Remote(Verb::FetchAndAdd { remote: word_at(), addend: request.wr.atomic.compare_add })
            }
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                let sys::atomic_t { compare_add, swap, .. } = request.wr.atomic;
                Work::Remote(Verb::CompareAndSwap { remote: word_at(), expected: compare_add, new: swap })
            }
            IBV_WR_LOCAL_INV => Work::Invalidate(request.imm_data_invalidated_rkey_union.invalidated_rkey),
            IBV_WR_BIND_MW => {
                let wanted = request.bind_mw_tso_union.bind_mw;
                bind(wanted.rkey, wanted.bind_info)
            }
            _ => return Err(Errno::EINVAL),
        };
        let datagram = match work {
            Work::Remote(Verb::Send { .. }) if transport == sys::ibv_qp_type::IBV_QPT_UD => {
                let sys::ud_t { ah, remote_qpn, remote_qkey } = request.wr.ud;
                require(!ah.is_null())?;
                Some(Datagram {
                    address_handle: tag(ah).handle,
                    queue_pair: remote_qpn,
                    queue_key: remote_qkey,
                })
            }
            _ => None,
        };
        let segments = segments(request.sg_list, request.num_sge);
        let payload = if has(flag::IBV_SEND_INLINE) {
            require(total_len(segments) <= inline_len.into())?;
            let mut bytes = Vec::new();
            for segment in segments.iter().filter(|segment| segment.length != 0) {
                let start = ptr::with_exposed_provenance(segment.addr as usize);
                bytes.extend_from_slice(slice::from_raw_parts(start, segment.length as usize));
            }
            Payload::Inline(bytes)
        } else {
            Payload::Segments(segments.into())
        };
        Ok(Send {
            id: request.wr_id,
            work,
            payload,
            datagram,
            is_signalled: has(flag::IBV_SEND_SIGNALED),
            is_solicited: has(flag::IBV_SEND_SOLICITED),
            is_fenced: has(flag::IBV_SEND_FENCE),
        })
    }
}

unsafe extern "C" fn post_send(
    raw: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: C's contract.
    unsafe {
        let mut world = tag(raw).fabric.lock();
        let (queue_pair, devices) = world.queue_pair(tag(raw).handle);
        let transport = queue_pair.settings.transport;
        let inline_len = queue_pair.settings.capacities.max_inline_data;
        post_chain(first, bad, |request| {
            queue_pair.post_send(decode(request, transport, inline_len)?, devices).map(|()| request.next)
        })
    }
}

/// A type 1 window's next key is the device's choice.
unsafe extern "C" fn bind_mw(
    raw: *mut ibv_qp,
    window: *mut sys::ibv_mw,
    wanted: *mut sys::ibv_mw_bind,
) -> c_int {
    // SAFETY: C's contract, by which this call writes the window's key.
    unsafe {
        let sys::ibv_mw_bind { wr_id, send_flags, bind_info } = *wanted;
        let rkey = Domain::next_key((*window).rkey);
        let mut request = ibv_send_wr { wr_id, send_flags, opcode: IBV_WR_BIND_MW, ..sys::zeroed() };
        request.bind_mw_tso_union.bind_mw = sys::bind_mw_t { mw: window, rkey, bind_info };
        let code = post_send(raw, &mut request, &mut ptr::null_mut());
        if code == 0 {
            (*window).rkey = rkey;
        }
        code
    }
}

unsafe extern "C" fn post_recv(
    raw: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: C's contract.
    unsafe {
        let mut world = tag(raw).fabric.lock();
        let (queue_pair, devices) = world.queue_pair(tag(raw).handle);
        post_chain(first, bad, |request| {
            let segments = segments(request.sg_list, request.num_sge);
            queue_pair.post_receive(request.wr_id, segments, devices).map(|()| request.next)
        })
    }
}

unsafe extern "C" fn post_srq_recv(
    raw: *mut sys::ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: C's contract.
    unsafe {
        let mut world = tag(raw).fabric.lock();
        let queue = &mut world.devices.shared_queue(tag(raw).handle).queue;
        post_chain(first, bad, |request| {
            queue.post(request.wr_id, segments(request.sg_list, request.num_sge)).map(|()| request.next)
        })
    }
}

/// A poll that finds nothing may go on to run the network, so that a program which spins needs no second core. What
/// that completes has just missed the poll.
unsafe extern "C" fn poll_cq(raw: *mut ibv_cq, room: c_int, out: *mut sys::ibv_wc) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(raw) };
    let mut world = tag.fabric.lock();
    let mut count = 0;
    while count < room
        && let Some(entry) = world.devices.completion_queue(tag.handle).entries.pop_front()
    {
        world.queue_pair(entry.queue_pair).0.free_sends(entry.sends);
        // SAFETY: by C's contract there is room for this many.
        unsafe { out.add(count as usize).write(entry.completion) };
        count += 1;
    }
    if count == 0 {
        world.run_now_and_then();
    }
    count
}

/// It may first run the network. What that completes has just missed the arming, and raises no event.
unsafe extern "C" fn req_notify_cq(raw: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(raw) };
    let mut world = tag.fabric.lock();
    world.run_now_and_then();
    let queue = world.devices.completion_queue(tag.handle);
    queue.armed = queue.armed.max(Some(if solicited_only == 0 { Armed::Any } else { Armed::Solicited }));
    0
}
