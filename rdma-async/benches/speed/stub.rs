//! A device that completes every send at once, in memory, for one thread.

use std::ffi::c_int;

use rdma_async::verbs::Context;
use rdma_sys::ibv_wc_opcode::IBV_WC_RDMA_WRITE;
use rdma_sys::ibv_wc_status::IBV_WC_SUCCESS;
use rdma_sys::{ibv_context, ibv_cq, ibv_qp, ibv_send_flags, ibv_send_wr, ibv_wc};

struct Queue {
    head: u8,
    tail: u8,
    /// Each completion's id and queue pair.
    entries: [(u64, u32); 256],
}

static mut QUEUE: Queue = Queue { head: 0, tail: 0, entries: [(0, 0); 256] };

/// Replaces the context's `post_send`, `poll_cq` and `req_notify_cq`.
///
/// # Safety
///
/// Only one thread may use stubbed contexts, and it must poll each queue empty before using another.
pub unsafe fn install(context: &Context) {
    // SAFETY: the context is open, and no other thread uses it.
    let operations = unsafe { &mut (*context.as_raw().cast::<ibv_context>()).ops };
    operations.post_send = Some(post_send);
    operations.poll_cq = Some(poll);
    operations.req_notify_cq = Some(arm);
}

/// Makes every other poll of a stubbed context find nothing.
///
/// # Safety
///
/// As for [`install`].
pub unsafe fn delay(context: &Context) {
    unsafe extern "C" fn poll_late(queue: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
        static mut EARLY: bool = false;
        // SAFETY: one thread polls, and the arguments are passed on.
        unsafe {
            EARLY = !EARLY;
            if EARLY { 0 } else { poll(queue, room, out) }
        }
    }
    // SAFETY: the context is open, and no other thread uses it.
    unsafe { (*context.as_raw().cast::<ibv_context>()).ops.poll_cq = Some(poll_late) };
}

unsafe extern "C" fn post_send(qp: *mut ibv_qp, first: *mut ibv_send_wr, _: *mut *mut ibv_send_wr) -> c_int {
    let (queue, mut next) = (&raw mut QUEUE, first);
    // SAFETY: one thread uses the queue, and passes a valid chain.
    unsafe {
        let (mut head, number) = ((*queue).head, (*qp).qp_num);
        while let Some(request) = next.as_ref() {
            if request.send_flags & ibv_send_flags::IBV_SEND_SIGNALED.0 != 0 {
                (*queue).entries[usize::from(head)] = (request.wr_id, number);
                head = head.wrapping_add(1);
            }
            next = request.next;
        }
        (*queue).head = head;
    }
    0
}

unsafe extern "C" fn poll(_: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    let queue = &raw mut QUEUE;
    // SAFETY: one thread uses the queue, and `out` has that much room.
    unsafe {
        let (mut tail, head, mut count) = ((*queue).tail, (*queue).head, 0);
        while count < room && tail != head {
            let out = out.add(count as usize);
            ((*out).wr_id, (*out).qp_num) = (*queue).entries[usize::from(tail)];
            ((*out).status, (*out).opcode) = (IBV_WC_SUCCESS, IBV_WC_RDMA_WRITE);
            (tail, count) = (tail.wrapping_add(1), count + 1);
        }
        (*queue).tail = tail;
        count
    }
}

unsafe extern "C" fn arm(_: *mut ibv_cq, _: c_int) -> c_int {
    0
}
