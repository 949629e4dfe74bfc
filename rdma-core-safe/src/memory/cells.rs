//! Copying in and out of memory that a device may write at any moment.

use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, fence};

/// Memory that is only ever accessed atomically.
pub(super) struct Cells<'a>(&'a [AtomicU8]);

enum Cell<'a> {
    Byte(&'a AtomicU8),
    Words(&'a [AtomicU64]),
    /// A word, the bytes of it to skip, and the bytes to use.
    Part(&'a AtomicU64, usize, usize),
}

/// Keeps later accesses behind the reads so far, as a device sees them.
///
/// On aarch64 a fence orders only among the CPUs. A device may be outside that domain, so this is rdma-core's kind of barrier.
fn after_reading() {
    // SAFETY: a barrier touches no memory or register.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags))
    };
    fence(Acquire);
}

/// Keeps later writes behind the accesses so far, likewise.
fn before_writing() {
    fence(Release);
    // SAFETY: as in `after_reading`.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("dmb osh", options(nostack, preserves_flags))
    };
}

impl Cells<'_> {
    /// # Safety
    ///
    /// The bytes are initialised, and outlive the result. This process reaches them only through cells
    /// with these very bounds, and writes to them only if they are writable.
    pub(super) unsafe fn new(start: *mut u8, len: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { slice::from_raw_parts(start.cast(), len) })
    }

    pub(super) fn read_at(&self, out: &mut [u8], offset: usize) {
        self.visit(offset, out.len(), |cell, at| match cell {
            Cell::Byte(byte) => out[at] = byte.load(Relaxed),
            Cell::Words(words) => {
                for (word, out) in words.iter().zip(out[at..].as_chunks_mut().0) {
                    *out = word.load(Relaxed).to_ne_bytes();
                }
            }
            Cell::Part(word, skip, len) => {
                out[at..][..len].copy_from_slice(&word.load(Relaxed).to_ne_bytes()[skip..][..len]);
            }
        });
        after_reading();
    }

    pub(super) fn write_at(&self, bytes: &[u8], offset: usize) {
        before_writing();
        self.visit(offset, bytes.len(), |cell, at| match cell {
            Cell::Byte(byte) => byte.store(bytes[at], Relaxed),
            Cell::Words(words) => {
                for (word, bytes) in words.iter().zip(bytes[at..].as_chunks().0) {
                    word.store(u64::from_ne_bytes(*bytes), Relaxed);
                }
            }
            Cell::Part(word, skip, len) => {
                word.update(Relaxed, Relaxed, |old| {
                    let mut merged = old.to_ne_bytes();
                    merged[skip..][..len].copy_from_slice(&bytes[at..][..len]);
                    u64::from_ne_bytes(merged)
                });
            }
        })
    }

    /// Calls `each` with the cells that hold a range, and their positions in that range. It panics
    /// unless the range is within the memory.
    ///
    /// Racing atomic accesses must be of one size, so a given byte is always reached the same way:
    /// by its word if that word is wholly within the memory, and singly otherwise.
    fn visit(&self, offset: usize, len: usize, mut each: impl FnMut(Cell<'_>, usize)) {
        let end = offset + len;
        let bytes = self.0;
        // SAFETY: any 8 aligned bytes are a valid `AtomicU64`; see above for the sizes.
        let (head, words, _) = unsafe { bytes.align_to::<AtomicU64>() };
        let in_words = head.len()..head.len() + 8 * words.len();
        let mut at = offset;
        while at < end {
            let (cell, step) = if in_words.contains(&at) {
                let index = (at - head.len()) / 8;
                let skip = (at - head.len()) % 8;
                let left = end.min(in_words.end) - at;
                if skip == 0 && left >= 8 {
                    (Cell::Words(&words[index..][..left / 8]), left / 8 * 8)
                } else {
                    (Cell::Part(&words[index], skip, left.min(8 - skip)), left.min(8 - skip))
                }
            } else {
                (Cell::Byte(&bytes[at]), 1)
            };
            each(cell, at - offset);
            at += step;
        }
    }
}
