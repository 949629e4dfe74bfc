//! Filling a buffer through the `bytes` crate.

use std::slice;

use bytes::BufMut;
use bytes::buf::UninitSlice;

use super::Buffer;

/// Appends to the selection, up to the capacity, as [`Write`](std::io::Write) does. Putting more panics.
///
/// ```
/// # use rdma_core_safe::*;
/// use bytes::BufMut;
///
/// # let pool = BufferPool::new(&ProtectionDomain::new(&Context::open()?)?);
/// let mut buffer = pool.with_capacity(64)?;
/// buffer.put_u16(5);
/// buffer.put_slice(b"hello");
/// assert_eq!(&buffer[..], b"\0\x05hello");
/// # Ok::<(), Error>(())
/// ```
// SAFETY: the chunk is all of the capacity behind the selection, and `advance_mut` selects its start.
unsafe impl BufMut for Buffer {
    #[inline]
    fn remaining_mut(&self) -> usize {
        self.capacity() - self.selection().end
    }

    #[inline]
    unsafe fn advance_mut(&mut self, count: usize) {
        let room = self.remaining_mut();
        assert!(count <= room, "cannot advance by {count} bytes: the buffer has room for {room}");
        self.extend(count);
    }

    #[inline]
    fn chunk_mut(&mut self) -> &mut UninitSlice {
        // SAFETY: the whole capacity is initialised and ours alone. Safe code cannot undo the first
        // through an `UninitSlice`.
        UninitSlice::new(unsafe {
            slice::from_raw_parts_mut(self.data().add(self.selected_len()), self.remaining_mut())
        })
    }
}
