//! A device that completes every send at once, in memory, for one thread.

use std::ffi::c_int;
use std::mem;

use rdma_async::verbs::Context;
use rdma_sys::{ibv_context, ibv_cq, ibv_qp, ibv_send_flags, ibv_send_wr, ibv_wc};

const DEPTH: usize = 256;

struct Queue {
    head: usize,
    tail: usize,
    /// Each completion's id, length and queue pair.
    entries: [(u64, u32, u32); DEPTH],
}

static mut QUEUE: Queue = Queue { head: 0, tail: 0, entries: [(0, 0, 0); DEPTH] };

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

unsafe extern "C" fn post_send(qp: *mut ibv_qp, first: *mut ibv_send_wr, _: *mut *mut ibv_send_wr) -> c_int {
    let queue = &raw mut QUEUE;
    // SAFETY: one thread uses the queue, and passes a valid chain with one segment in each request.
    unsafe {
        let mut next = first;
        while let Some(request) = next.as_ref() {
            if request.send_flags & ibv_send_flags::IBV_SEND_SIGNALED.0 != 0 {
                (*queue).entries[(*queue).head % DEPTH] =
                    (request.wr_id, (*request.sg_list).length, (*qp).qp_num);
                (*queue).head += 1;
            }
            next = request.next;
        }
    }
    0
}

unsafe extern "C" fn poll(_: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    let queue = &raw mut QUEUE;
    // SAFETY: one thread uses the queue, `out` has that much room, and a completion is only integers.
    unsafe {
        let mut count = 0;
        while count < room && (*queue).tail != (*queue).head {
            let mut completion: ibv_wc = mem::zeroed();
            (completion.wr_id, completion.byte_len, completion.qp_num) =
                (*queue).entries[(*queue).tail % DEPTH];
            out.add(count as usize).write(completion);
            (*queue).tail += 1;
            count += 1;
        }
        count
    }
}

unsafe extern "C" fn arm(_: *mut ibv_cq, _: c_int) -> c_int {
    0
}
