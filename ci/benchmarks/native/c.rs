//! The rows of `ci/null-device/baseline.c`.

use std::ffi::c_void;

use libloading::os::unix::Library;

use crate::ends::{DEPTH, SMALL, pool, queue_pair, remote};
use crate::pages::{MEMORY_LEN, PAGE_DEPTH, Page, scattered};

pub fn singly() -> impl FnMut(u64) {
    baseline("baseline_singly", DEPTH, SMALL, Vec::new())
}

pub fn in_batches() -> impl FnMut(u64) {
    baseline("baseline_in_batches", DEPTH, SMALL, Vec::new())
}

pub fn in_flight() -> impl FnMut(u64) {
    baseline("baseline_in_flight", DEPTH, SMALL, Vec::new())
}

pub fn pages() -> impl FnMut(u64) {
    baseline("baseline_pages", PAGE_DEPTH, MEMORY_LEN, scattered())
}

/// Mirrors `struct link` in `baseline.c`.
#[repr(C)]
struct Link {
    queue_pair: *mut c_void,
    pages: *const Page,
    address: u64,
    remote_address: u64,
    key: u32,
    remote_key: u32,
}

fn baseline(name: &'static str, depth: usize, len: usize, pages: Vec<Page>) -> impl FnMut(u64) {
    // SAFETY: every function there has this signature, and a preloaded library stays loaded.
    let function: unsafe extern "C" fn(&Link, u64) =
        *unsafe { Library::this().get(name.as_bytes()) }.unwrap();
    let (queue_pair, buffer, remote) = (queue_pair(depth), pool().zeroed(len).unwrap(), remote(len));
    move |count| {
        let link = Link {
            queue_pair: queue_pair.as_raw(),
            pages: pages.as_ptr(),
            address: buffer.as_ptr().expose_provenance() as u64,
            remote_address: remote.address(),
            key: buffer.local_key().get(),
            remote_key: remote.key().0,
        };
        // SAFETY: we own all that the link names, and the function returns with nothing outstanding.
        unsafe { function(&link, count) }
    }
}
