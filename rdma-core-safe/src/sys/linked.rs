//! The functions of `rdma-sys`, which links the program to both libraries.

use std::ffi::c_void;

pub(super) use rdma_sys::*;

unsafe extern "C" {
    /// `rdma-sys` lacks it.
    pub(super) fn _ibv_query_gid_table(
        context: *mut ibv_context,
        entries: *mut c_void,
        max_entries: usize,
        flags: u32,
        entry_size: usize,
    ) -> isize;
}
