//! Where requests are described to the device.

use std::array;
use std::mem::offset_of;
use std::ptr::{self, NonNull};

use crate::sys;
use crate::work::Segments;

pub(crate) const SIGNALLED: u32 = sys::ibv_send_flags::IBV_SEND_SIGNALED.0;

/// A request that names no memory, and so needs no entry.
pub(crate) fn signalled_request(id: u64, opcode: u32) -> sys::ibv_send_wr {
    sys::ibv_send_wr { wr_id: id, opcode, send_flags: SIGNALLED, ..sys::zeroed() }
}

/// The most requests in one call to the device.
pub(super) const CHAIN: usize = 32;

/// Entries that start as zeros and are reused, so a field that a verb does not read may hold an
/// earlier request's value.
///
/// Between posts, each of the chain's entries links to the next, and the single one to nothing.
pub(super) struct Staging {
    single: Entry,
    /// A leaked box, since its entries point to each other.
    chain: NonNull<[Entry; CHAIN]>,
}

#[repr(C)]
pub(crate) struct Entry {
    send: sys::ibv_send_wr,
    segments: Segments,
    receive: sys::ibv_recv_wr,
}

impl Staging {
    pub(super) fn new() -> Self {
        let entry = || Entry {
            send: sys::zeroed(),
            segments: array::from_fn(|_| sys::zeroed()),
            receive: sys::zeroed(),
        };
        let mut this =
            Self { single: entry(), chain: Box::leak(Box::new(array::from_fn(|_| entry()))).into() };
        for index in 0..CHAIN {
            let entry = this.chain().wrapping_add(index);
            // SAFETY: it is one of the entries, and nothing else refers to it.
            unsafe { (sys::ibv_send_wr::link(entry), sys::ibv_recv_wr::link(entry)) };
        }
        this
    }

    #[cold]
    pub(super) fn boxed() -> Box<Self> {
        Self::new().into()
    }

    #[inline]
    pub(super) fn single(&mut self) -> *mut Entry {
        &raw mut self.single
    }

    /// The first of [`CHAIN`] entries.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn chain(&mut self) -> *mut Entry {
        self.chain.as_ptr().cast()
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the device reads entries only during a post.
        drop(unsafe { Box::from_raw(self.chain.as_ptr()) });
    }
}

/// A C work request.
pub(crate) trait Link: sys::Plain {
    const STEP: &'static &'static str;
    /// Its place in an entry.
    const OFFSET: usize;
    fn id(&self) -> u64;
    fn set_next(&mut self, next: *mut Self);
    fn signal(&mut self);

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn of(entry: *mut Entry) -> *mut Self {
        entry.wrapping_byte_add(Self::OFFSET).cast()
    }

    /// Its place in an entry, with the room for its segments.
    ///
    /// # Safety
    ///
    /// `entry` must be one of a staging area, and unused for `'a`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn in_entry<'a>(entry: *mut Entry) -> (&'a mut Self, &'a mut Segments) {
        // SAFETY: the caller's promise, and the two are different fields.
        unsafe { (&mut *Self::of(entry), &mut (*entry).segments) }
    }

    /// Links an entry to the next.
    ///
    /// # Safety
    ///
    /// `entry` must be one of a chain's, and not in use.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn link(entry: *mut Entry) {
        // SAFETY: the caller's promise.
        unsafe { (*Self::of(entry)).set_next(Self::of(entry.add(1))) }
    }

    /// Makes it the last of a chain.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn finish(&mut self) {
        self.set_next(ptr::null_mut());
        self.signal();
    }
}

impl Link for sys::ibv_send_wr {
    const STEP: &'static &'static str = &"post a send on QP";
    const OFFSET: usize = offset_of!(Entry, send);
    fn id(&self) -> u64 {
        self.wr_id
    }
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn set_next(&mut self, next: *mut Self) {
        self.next = next;
    }
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn signal(&mut self) {
        self.send_flags |= SIGNALLED;
    }
}

impl Link for sys::ibv_recv_wr {
    const STEP: &'static &'static str = &"post a receive on queue";
    const OFFSET: usize = offset_of!(Entry, receive);
    fn id(&self) -> u64 {
        self.wr_id
    }
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn set_next(&mut self, next: *mut Self) {
        self.next = next;
    }
    /// Receives always are.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn signal(&mut self) {}
}
