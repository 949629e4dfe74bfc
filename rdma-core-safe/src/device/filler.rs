//! Keeping Soft-iWARP's queues away from the one place where they cannot be mapped.
//!
//! The kernel gives each queue of a context the lowest free range of offsets in the device's file. The provider
//! takes the offset 0x90000 to mean "none" and destroys such a queue, so the next one lands there too. A context
//! that got that far could never make another. So its first queue is one that reaches past that offset.

use std::ptr::{self, NonNull};

use nix::errno::Errno;

use crate::sys;

/// Entries have 32 bytes, so these take 1 MiB.
const ENTRIES: i32 = 1 << 15;

/// A completion queue that is never used.
pub(super) struct Filler(NonNull<sys::ibv_cq>);

impl Filler {
    /// # Safety
    ///
    /// `context` must be open until this has been destroyed or forgotten.
    pub(super) unsafe fn new(context: *mut sys::ibv_context) -> Result<Self, Errno> {
        // SAFETY: the caller's promise, and the queue needs no channel.
        sys::pointer(|| unsafe { sys::ibv_create_cq(context, ENTRIES, ptr::null_mut(), ptr::null_mut(), 0) })
            .map(Self)
    }

    pub(super) fn destroy(self) -> Result<(), Errno> {
        // SAFETY: we own the queue, its context is open, and no queue pair has ever known it.
        sys::returned(unsafe { sys::ibv_destroy_cq(self.0.as_ptr()) })
    }
}
