//! An allocator that counts. A program installs it as its `#[global_allocator]`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static OWN_ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// The allocations and reallocations of the whole process so far.
pub fn process_allocations() -> usize {
    ALLOCATIONS.load(Relaxed)
}

/// The allocations and reallocations of this thread so far.
pub fn thread_allocations() -> usize {
    OWN_ALLOCATIONS.get()
}

/// The bytes that the whole process has allocated and not freed. C's `malloc` is not seen.
pub fn live_bytes() -> usize {
    LIVE_BYTES.load(Relaxed)
}

/// How often this thread allocates during `work`.
pub fn allocations_in(work: impl FnOnce()) -> usize {
    let before = thread_allocations();
    work();
    thread_allocations() - before
}

pub struct Counting;

// SAFETY: every call goes to the system's allocator unchanged. The default `realloc` and
// `alloc_zeroed` are made of these two.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        OWN_ALLOCATIONS.set(OWN_ALLOCATIONS.get() + 1);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}
