//! The bindings of `rdma-sys`, which links the program to both libraries.

pub(crate) use rdma_sys::*;

use super::Library;

unsafe extern "C" {
    pub(crate) fn _ibv_query_gid_table(
        context: *mut ibv_context,
        entries: *mut ibv_gid_entry,
        max_entries: usize,
        flags: u32,
        entry_size: usize,
    ) -> isize;
}

/// The program would not have started without the library.
pub(crate) fn load(_: Library) -> Result<(), String> {
    Ok(())
}
