//! Turning buffers into scatter/gather lists.

use std::mem::MaybeUninit;

use crate::error::{Error, Result};
use crate::memory::Buffer;
use crate::sys;

/// The most segments in one request.
pub(crate) const MAX_SEGMENTS: usize = 32;

/// The longest request. mlx5 reads the top bit of a segment's length as a flag.
pub(crate) const MAX_LEN: usize = i32::MAX as usize;

pub(crate) type Segments = [MaybeUninit<sys::ibv_sge>; MAX_SEGMENTS];

/// What one queue accepts.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub(crate) domain: usize,
    /// At most [`MAX_LEN`].
    pub(crate) len: usize,
    pub(crate) inline: usize,
    /// From 1 to [`MAX_SEGMENTS`].
    pub(crate) segments: u8,
    pub(crate) read_segments: u8,
    pub(crate) atomics: bool,
}

impl Limits {
    /// Lists the selections, or the `whole` capacities, of a chain. Returns their number and length.
    ///
    /// Empty ones are left out, because some devices read a length of 0 as 2 GiB. The caller must
    /// [check](Self::check_len) the length, which also shows that no segment's was truncated.
    #[inline(always)]
    pub(crate) fn gather(
        &self,
        buffer: &Buffer,
        whole: bool,
        most: u8,
        out: &mut Segments,
    ) -> Result<(usize, usize)> {
        if buffer.next().is_some() || buffer.domain_id() != self.domain {
            return self.gather_chain(buffer, whole, most, out);
        }
        let (segment, len) = buffer.segment(whole);
        out[0].write(segment);
        Ok((usize::from(len != 0), len))
    }

    #[inline(never)]
    fn gather_chain(
        &self,
        buffer: &Buffer,
        whole: bool,
        most: u8,
        out: &mut Segments,
    ) -> Result<(usize, usize)> {
        let (mut count, mut total) = (0, 0);
        for buffer in buffer.segments() {
            if buffer.domain_id() != self.domain {
                return Err(Error::invalid(
                    "cannot post a buffer from another protection domain than the queue's",
                ));
            }
            let (segment, len) = buffer.segment(whole);
            if let Some(place) = out.get_mut(count) {
                place.write(segment);
            }
            count += usize::from(len != 0);
            total += len;
        }
        if count > most.into() {
            return Err(Error::limit(&"the request's number of segments", count as u64, most.into()));
        }
        Ok((count, total))
    }

    #[inline(always)]
    pub(crate) fn check_len(&self, len: usize) -> Result<()> {
        if len > self.len {
            return Err(Error::limit(&"the request's length", len as u64, self.len as u64));
        }
        Ok(())
    }
}
