//! Posting the verbs that `ibv_post_send` lacks: atomic writes and flushes.
//!
//! They are staged as classic requests, and picked out of a chain here. All other requests stay with
//! `ibv_post_send`. That also keeps clear of the extended calls for payloads, which on Soft-RoCE before
//! rdma-core 64 send the wrong bytes and report success.

use std::ffi::c_int;
use std::{mem, ptr};

use crate::sys::extended::{self as raw, ibv_qp_ex};
use crate::sys::{self, ibv_send_wr};
use crate::work::ExtendedVerbs;

/// An extended queue pair's calls.
pub(crate) struct Poster {
    extended: *mut ibv_qp_ex,
    start: unsafe extern "C" fn(*mut ibv_qp_ex),
    complete: unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int,
    atomic_write: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, *const std::ffi::c_void)>,
    flush: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, usize, u8, u8)>,
}

impl Poster {
    /// `None` if the provider has left out a call that it was asked for.
    ///
    /// # Safety
    ///
    /// The provider has just agreed to make `classic` with these verbs, so it knows them. The queue pair must be
    /// alive whenever this posts.
    pub(crate) unsafe fn new(classic: *mut sys::ibv_qp, verbs: ExtendedVerbs) -> Option<Self> {
        // SAFETY: the caller's promise, and only the entries of verbs that the provider knows are read.
        unsafe {
            let extended = ptr::NonNull::new(sys::ibv_qp_to_qp_ex(classic))?.as_ptr().cast::<ibv_qp_ex>();
            Some(Self {
                extended,
                start: (*extended).wr_start?,
                complete: (*extended).wr_complete?,
                atomic_write: if verbs.atomic_writes { Some((*extended).wr_atomic_write?) } else { None },
                flush: if verbs.flushes { Some((*extended).wr_flush?) } else { None },
            })
        }
    }

    /// Does what `ibv_post_send` does. A refused extended request is never named in `bad`, because that call can fail
    /// after it has queued the request.
    ///
    /// # Safety
    ///
    /// `classic` is its queue pair, and `next` heads a staged chain. The provider's own lock keeps other posts out, and
    /// a queue pair without one has a single owner.
    pub(super) unsafe fn post(
        &self,
        classic: *mut sys::ibv_qp,
        mut next: *mut ibv_send_wr,
        bad: &mut *mut ibv_send_wr,
    ) -> c_int {
        let mut code = 0;
        // SAFETY: the caller's promise. A run of classic requests is cut off from the rest only during its post.
        unsafe {
            while code == 0 && !next.is_null() {
                let first = next;
                if is_extended(&*first) {
                    code = self.post_extended(&*first);
                    next = (*first).next;
                    continue;
                }
                let mut last = first;
                while (*last).next.as_ref().is_some_and(|request| !is_extended(request)) {
                    last = (*last).next;
                }
                next = mem::take(&mut (*last).next);
                code = sys::operation!(classic, post_send(first, bad));
                (*last).next = next;
            }
        }
        code
    }

    /// # Safety
    ///
    /// `request` is a staged atomic write or flush.
    unsafe fn post_extended(&self, request: &ibv_send_wr) -> c_int {
        const ADMITTED: &str = "a request is staged only if the queue pair has its verb";
        let pair = self.extended;
        // SAFETY: the caller's promise, so the operands are as `Request::describe` set them. The value outlives
        // the post, during which it is copied.
        unsafe {
            let sys::atomic_t { remote_addr, compare_add: operand, swap: manner, rkey } = request.wr.atomic;
            (self.start)(pair);
            (*pair).wr_id = request.wr_id;
            (*pair).wr_flags = request.send_flags;
            if request.opcode == raw::IBV_WR_ATOMIC_WRITE {
                self.atomic_write.expect(ADMITTED)(pair, rkey, remote_addr, (&raw const operand).cast());
            } else {
                let [placement, extent, ..] = manner.to_le_bytes();
                self.flush.expect(ADMITTED)(pair, rkey, remote_addr, operand as usize, placement, extent);
            }
            (self.complete)(pair)
        }
    }
}

fn is_extended(request: &ibv_send_wr) -> bool {
    matches!(request.opcode, raw::IBV_WR_ATOMIC_WRITE | raw::IBV_WR_FLUSH)
}
