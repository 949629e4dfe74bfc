//! Cutting a buffer in two, and joining the parts again.

use std::mem::{self, ManuallyDrop};
use std::ops::Range;
use std::sync::Arc;

use super::{Buffer, Header, Origin};
use crate::error::{Error, Failed};

impl Buffer {
    /// Cuts the buffer `at` bytes into its selection, and returns the rest, without copying.
    ///
    /// Each part owns its side of the capacity, and is posted and dropped by itself. The memory goes back
    /// to its pool with the last. A chain continues from the later part.
    ///
    /// ```
    /// # use rdma_core_safe::*;
    /// # let pool = BufferPool::new(&ProtectionDomain::new(&Context::open()?)?);
    /// let mut head = pool.copy_from(b"headbody")?;
    /// let body = head.split_off(4);
    /// assert_eq!((&head[..], &body[..]), (&b"head"[..], &b"body"[..]));
    /// head.unsplit(body)?;
    /// assert_eq!(&head[..], b"headbody");
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If that place is beyond the capacity.
    #[track_caller]
    #[must_use = "use `select` to discard the rest"]
    pub fn split_off(&mut self, at: usize) -> Self {
        let selection = self.selection();
        let capacity = self.capacity();
        let room = capacity - selection.start;
        assert!(at <= room, "cannot split at {at} of {room} bytes");
        let cut = selection.start + at;
        let next = self.unchain();
        let whole = self.make_part();
        // SAFETY: `self` gives that range up at once.
        let mut rest = unsafe { self.piece(cut..capacity, Origin::Part(whole)) };
        self.0.capacity = cut;
        self.0.clean = self.0.clean.min(cut);
        self.select(selection.start..selection.end.min(cut));
        rest.select(..selection.end.saturating_sub(cut));
        rest.0.replace_next(next);
        rest
    }

    /// As [`split_off`](Self::split_off), but returns the first `at` selected bytes and keeps the rest.
    ///
    /// # Panics
    ///
    /// If fewer are selected.
    #[track_caller]
    #[must_use = "use `select` to discard the start"]
    pub fn split_to(&mut self, at: usize) -> Self {
        assert!(at <= self.len(), "cannot split at {at} of {} bytes", self.len());
        let rest = self.split_off(at);
        mem::replace(self, rest)
    }

    /// Appends the part that follows this one, without copying. Once all are joined, it is the whole
    /// buffer again.
    ///
    /// A buffer cannot grow, so `rest` comes back if it is any other, or if unselected bytes would lie
    /// between the two selections.
    pub fn unsplit(&mut self, mut rest: Self) -> Result<(), Failed<Self>> {
        let is_next = match (&self.0.origin, &rest.0.origin) {
            (Origin::Part(ours), Origin::Part(theirs)) => {
                Arc::ptr_eq(ours, theirs) && self.0.base.wrapping_add(self.0.capacity) == rest.0.base
            }
            _ => false,
        };
        let data = if self.is_empty() && !rest.is_empty() { rest.0.data } else { self.0.data };
        let len = self.len();
        let has_gap = !rest.is_empty() && data.wrapping_add(len) != rest.0.data;
        if !is_next || has_gap || self.0.next.is_some() {
            return Err(Failed::new(
                Error::invalid("cannot join two buffers that do not follow each other"),
                rest,
            ));
        }
        let next = rest.unchain();
        let len = len + rest.len();
        let cut = self.0.capacity;
        if rest.0.clean != 0 {
            self.0.clean_to(cut);
        }
        let clean = self.0.clean + rest.0.clean;
        self.0.capacity += rest.0.capacity;
        drop(rest);
        if let Header { origin: Origin::Part(whole), capacity, .. } = &mut **self.0
            && let Some(whole) = Arc::get_mut(whole).filter(|whole| whole.capacity() == *capacity)
        {
            // The last part now covers the whole buffer, so it becomes that again, undoing `make_part`.
            let stand_in = ManuallyDrop::new(whole.0.stand_in());
            let whole = Self(mem::replace(&mut whole.0, stand_in));
            *self = whole;
        }
        self.0.clean = clean;
        self.0.select(data, len);
        self.0.replace_next(next);
        Ok(())
    }

    /// Turns it into a part that covers all of it, unless it is a part, and returns the whole.
    pub(super) fn make_part(&mut self) -> Arc<Self> {
        if let Origin::Part(whole) = &self.0.origin {
            return whole.clone();
        }
        let part = Self(ManuallyDrop::new(self.0.stand_in()));
        let base = self.0.base;
        let capacity = self.0.capacity;
        let data = self.0.data;
        let len = self.0.len;
        let whole = Arc::new(mem::replace(self, part));
        self.0.clean = whole.0.clean;
        self.0.origin = Origin::Part(whole.clone());
        self.0.base = base;
        self.0.capacity = capacity;
        self.0.select(data, len);
        whole
    }

    /// A buffer for a range of this one's capacity, with nothing selected.
    ///
    /// # Safety
    ///
    /// The range is within the capacity, and no other buffer writes to it or reads what this one writes.
    pub(super) unsafe fn piece(&self, range: Range<usize>, origin: Origin) -> Self {
        let mut header = self.0.stand_in();
        header.origin = origin;
        header.base = self.0.base.wrapping_add(range.start);
        header.capacity = range.len();
        header.clean = self.0.clean.clamp(range.start, range.end) - range.start;
        header.select(header.base, 0);
        Self(ManuallyDrop::new(header))
    }
}

impl Header {
    /// A header on the same chunk that reaches none of its bytes, and returns nothing to a pool.
    fn stand_in(&self) -> Box<Self> {
        // SAFETY: with no capacity, it reaches no byte.
        let mut header = unsafe { Self::new(self.chunk.clone(), Origin::Vector) };
        header.capacity = 0;
        header.clean = 0;
        header
    }
}
