//! Buffers that are only read, by many at once.

use std::ops::{Deref, RangeBounds};
use std::sync::Arc;

use super::{Buffer, Origin};
use crate::error::{Error, ErrorKind, Failed};
use crate::memory::Leftover;
use crate::memory::range::expect_within;

/// A read-only [`Buffer`] that many sends can use at once. Clones share it.
#[derive(Clone, Debug)]
pub struct SharedBuffer(pub(super) Arc<Buffer>);

impl SharedBuffer {
    /// A part of the selected bytes, without copying them. Of a chain, it sees only the first segment.
    ///
    /// ```
    /// # use rdma_core_safe::*;
    /// # let pool = BufferPool::new(&ProtectionDomain::new(&Context::open()?)?);
    /// let record = pool.copy_from(b"key=value")?.freeze();
    /// assert_eq!(&record.slice(4..)[..], b"value");
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If the range is not within the selection.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let range = expect_within(range, self.len());
        let skipped = self.selection().start;
        let whole = match &self.0.0.origin {
            Origin::View(whole) => whole,
            _ => &self.0,
        };
        let capacity = skipped + range.start..skipped + range.end;
        // SAFETY: the view is frozen at once, and it keeps the whole frozen, so both are only read.
        let mut view = unsafe { self.0.piece(capacity, Origin::View(whole.clone())) };
        view.select(..);
        view.freeze()
    }

    /// Gives the buffer back, unless a clone, a slice or a posted request still holds it.
    ///
    /// A slice gives the whole buffer back, with its own bytes selected.
    pub fn thaw(mut self) -> Result<Buffer, Failed<Self>> {
        let is_unique = Arc::get_mut(&mut self.0).is_some_and(|buffer| match &mut buffer.0.origin {
            Origin::View(whole) => Arc::get_mut(whole).is_some(),
            _ => true,
        });
        if !is_unique {
            let message = "cannot thaw a buffer that is still shared";
            return Err(Failed::new(Error::from_static(ErrorKind::InvalidState, message), self));
        }
        Ok(Arc::into_inner(self.0).expect("it is unique").into_whole())
    }

    /// As [`Buffer::recycle`], if this is the last holder.
    pub(crate) fn recycle(self) -> Option<Leftover> {
        Arc::into_inner(self.0)?.recycle()
    }
}

impl Buffer {
    /// Makes it read-only and shareable, so that it can be in many sends at once.
    pub fn freeze(self) -> SharedBuffer {
        SharedBuffer(Arc::new(self))
    }

    /// Turns the only view of a buffer into that buffer.
    fn into_whole(self) -> Self {
        let Origin::View(whole) = &self.0.origin else { return self };
        let whole = whole.clone();
        let data = self.0.data;
        let len = self.0.len;
        drop(self);
        let mut whole = Arc::into_inner(whole).expect("the view was its only holder");
        whole.0.select(data, len);
        whole
    }
}

impl AsRef<[u8]> for SharedBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Deref for SharedBuffer {
    type Target = Buffer;

    #[inline]
    fn deref(&self) -> &Buffer {
        &self.0
    }
}
