//! Memory that a peer may access.

use std::ffi::c_void;
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, fence};
use std::{fmt, slice};

use super::access::Access;
use super::buffer::Buffer;
use super::region::MemoryRegion;
use super::remote::{RemoteRegion, within};
use crate::device::ProtectionDomain;
use crate::error::{Error, ErrorKind, Failed, Result};

/// A buffer that peers may access, under a key of its own that covers exactly its selected bytes.
///
/// A peer can write at any moment, whatever it has promised, so the bytes are only ever copied in
/// and out. Revoking or dropping it removes the key before the memory is used again.
///
/// ```
/// # use rdma_core_safe::*;
/// # let domain = ProtectionDomain::new(&Context::open()?)?;
/// # let pool = BufferPool::new(&domain);
/// let exposed = Exposed::new(&domain, pool.zeroed(4096)?, Access::REMOTE_READ)?;
/// exposed.write_at(b"hello", 8)?;
/// let for_the_peer = exposed.remote().to_bytes();
/// let buffer = exposed.revoke()?;
/// assert_eq!(&buffer[8..13], b"hello");
/// # Ok::<(), Error>(())
/// ```
pub struct Exposed(pub(super) Arc<Exposure>);

pub(super) struct Exposure {
    pub(super) region: MemoryRegion,
    pub(super) access: Access,
    start: *const AtomicU8,
    /// `None` only once revoked.
    buffer: Option<Buffer>,
}

// SAFETY: `start` points into `buffer`, and is only accessed atomically.
unsafe impl Send for Exposure {}
// SAFETY: as for `Send`.
unsafe impl Sync for Exposure {}

impl Exposed {
    /// Opens `buffer` to the peers of every queue pair in `domain` that learn or guess its key.
    ///
    /// The buffer may be from any domain. This registers memory, which is a system call.
    #[doc(alias = "ibv_reg_mr")]
    pub fn new(domain: &ProtectionDomain, buffer: Buffer, access: Access) -> Result<Self, Failed<Buffer>> {
        let start = buffer.data();
        // SAFETY: the exposure keeps the buffer until the region is gone, and never derefs it.
        match unsafe { MemoryRegion::register(domain, start, buffer.selected_len(), access) } {
            Ok(region) => {
                Ok(Self(Arc::new(Exposure { region, access, start: start.cast(), buffer: Some(buffer) })))
            }
            Err(error) => Err(Failed::new(error, buffer)),
        }
    }

    /// The description to give to a peer.
    pub fn remote(&self) -> RemoteRegion {
        self.0.region.remote()
    }

    /// The number of exposed bytes.
    pub fn len(&self) -> usize {
        self.remote().len as usize
    }

    /// Whether that is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies bytes out, from `offset`.
    ///
    /// A concurrent write may be seen in part, but each aligned 8 bytes are read at once.
    pub fn read_at(&self, out: &mut [u8], offset: usize) -> Result<()> {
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
        })?;
        fence(Acquire);
        Ok(())
    }

    /// Copies bytes in, at `offset`, after all earlier writes.
    ///
    /// A concurrent read may see a part of them, but each aligned 8 bytes are written at once.
    pub fn write_at(&self, bytes: &[u8], offset: usize) -> Result<()> {
        fence(Release);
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

    /// Calls `each` with the cells that hold a range, and their positions in that range.
    ///
    /// Racing atomic accesses must be of one size, so a given byte is always reached the same way:
    /// by its word if that word is wholly exposed, and singly otherwise.
    fn visit(&self, offset: usize, len: usize, mut each: impl FnMut(Cell<'_>, usize)) -> Result<()> {
        let (total, end) = (self.remote().len, offset.saturating_add(len));
        within(Bound::Included(offset as u64), Bound::Excluded(end as u64), total)?;
        // SAFETY: the buffer keeps these initialised bytes alive, and they are only used as atomics.
        let bytes = unsafe { slice::from_raw_parts(self.0.start, total as usize) };
        // SAFETY: any 8 aligned bytes are a valid `AtomicU64`; see above for the sizes.
        let (head, words, _) = unsafe { bytes.align_to::<AtomicU64>() };
        let in_words = head.len()..head.len() + 8 * words.len();
        let mut at = offset;
        while at < end {
            let (cell, step) = if in_words.contains(&at) {
                let (index, skip) = ((at - head.len()) / 8, (at - head.len()) % 8);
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
        Ok(())
    }

    /// Removes the key, and then gives the buffer back.
    ///
    /// Fails while a [`MemoryWindow`](crate::MemoryWindow) on it is alive.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn revoke(mut self) -> Result<Buffer, Failed<Self>> {
        let busy = || {
            Error::from_static(
                ErrorKind::InvalidState,
                "cannot revoke memory that has windows; drop them first",
            )
        };
        let revoked = Arc::get_mut(&mut self.0).ok_or_else(busy).and_then(|exposure| {
            exposure.region.release()?;
            exposure.buffer.take().ok_or_else(busy)
        });
        revoked.map_err(|error| Failed::new(error, self))
    }

    /// The `ibv_mr` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.region.as_raw()
    }
}

enum Cell<'a> {
    Byte(&'a AtomicU8),
    Words(&'a [AtomicU64]),
    /// A word, the bytes of it to skip, and the bytes to use.
    Part(&'a AtomicU64, usize, usize),
}

impl fmt::Debug for Exposed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exposed").field("remote", &self.remote()).field("access", &self.0.access).finish()
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        if !self.region.release_or_leak() {
            std::mem::forget(self.buffer.take());
        }
    }
}
