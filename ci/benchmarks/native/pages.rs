//! The shape of a paged transfer, for both languages.
//!
//! A row's operation is one page. A run is whole transfers, and then the first pages of one more.

pub const PAGE: usize = 4096;
pub const TRANSFER_PAGES: usize = 4096;
/// The bytes of memory at each end.
pub const MEMORY_LEN: usize = PAGE * TRANSFER_PAGES;
/// The send depth, which holds four of C's chains of 32.
pub const PAGE_DEPTH: usize = 128;

/// Mirrors `struct page` in `baseline.c`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Page {
    pub local_offset: u64,
    pub remote_offset: u64,
}

/// One transfer's pages, in an order that differs between the ends but is the same at every call.
pub fn scattered() -> Vec<Page> {
    let [local, remote] = [1, 2].map(|seed| {
        let mut offsets: Vec<_> = (0..MEMORY_LEN as u64).step_by(PAGE).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut offsets);
        offsets
    });
    local
        .into_iter()
        .zip(remote)
        .map(|(local_offset, remote_offset)| Page { local_offset, remote_offset })
        .collect()
}
