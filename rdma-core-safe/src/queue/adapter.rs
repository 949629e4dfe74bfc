//! Putting the extended verbs behind the classic calls.
//!
//! The data path posts and polls as C does: it follows a queue's first word to a table of functions, and calls
//! one with the queue. An adapter is laid out to pass for such a queue, with a function of ours in its table.
//! So a queue that needs no extended verb does not even test for them.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use crate::sys;

#[repr(C)]
struct Body<State> {
    /// It points to `table`.
    context: *mut sys::ibv_context,
    table: sys::ibv_context,
    state: State,
}

/// A leaked box, since it points into itself.
pub(crate) struct Adapter<State>(NonNull<Body<State>>);

impl<State> Adapter<State> {
    pub(super) fn new(state: State, fill: impl FnOnce(&mut sys::ibv_context_ops)) -> Self {
        let mut table: sys::ibv_context = sys::zeroed();
        fill(&mut table.ops);
        let body = NonNull::from(Box::leak(Box::new(Body { context: ptr::null_mut(), table, state })));
        // SAFETY: the body is ours alone.
        unsafe { (*body.as_ptr()).context = &raw mut (*body.as_ptr()).table };
        Self(body)
    }

    /// What takes the queue's place. Only the operation that was filled in may be called on it.
    pub(super) fn as_queue(&self) -> *mut c_void {
        self.0.as_ptr().cast()
    }

    /// The state of the adapter that a function of its table was called on.
    ///
    /// # Safety
    ///
    /// `queue` is from `as_queue` of a live adapter of this type, whose owner is borrowed mutably for `'a`.
    pub(super) unsafe fn state_of<'a>(queue: *mut c_void) -> &'a mut State {
        // SAFETY: the caller's promise.
        unsafe { &mut (*queue.cast::<Body<State>>()).state }
    }

    pub(super) fn state(&self) -> &State {
        // SAFETY: the body is alive, and `state_of` needs this adapter's owner to be borrowed mutably.
        unsafe { &(*self.0.as_ptr()).state }
    }
}

impl<State> Drop for Adapter<State> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and whoever called through it goes with it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
