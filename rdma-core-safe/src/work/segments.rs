//! Turning buffers into scatter/gather lists.

use std::iter;

use crate::error::{Error, Result};
use crate::memory::{Header, RemoteRegion};
use crate::sys;

/// The most segments in one request.
pub(crate) const MAX_SEGMENTS: usize = 32;

/// The longest request. mlx5 reads the top bit of a segment's length as a flag.
pub(crate) const MAX_LEN: u32 = i32::MAX as u32;

pub(crate) type Segments = [sys::ibv_sge; MAX_SEGMENTS];

/// The verbs that a queue pair has only if it is created with them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ExtendedVerbs {
    pub(crate) atomic_writes: bool,
    pub(crate) flushes: bool,
}

/// What one queue accepts.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub(crate) domain: usize,
    /// At most [`MAX_LEN`].
    pub(crate) len: u32,
    pub(crate) inline: u32,
    /// From 1 to [`MAX_SEGMENTS`].
    pub(crate) segments: u8,
    pub(crate) read_segments: u8,
    pub(crate) atomics: bool,
    /// A bit for each opcode with an immediate or a key to invalidate that the device lacks.
    pub(crate) lacking_opcodes: u16,
    /// The code of its queue pair's transport.
    pub(crate) transport: u8,
    /// Whether a receive needs memory that the CPU can reach.
    pub(crate) receives_by_cpu: bool,
    pub(crate) extended: ExtendedVerbs,
}

impl RemoteRegion {
    /// Fails unless a request of `len` bytes fits.
    #[inline]
    pub(crate) fn check_room(self, len: u64) -> Result<()> {
        if len > self.len {
            return Err(Error::limit(&"the length to access in the remote region", len, self.len));
        }
        Ok(())
    }
}

impl Limits {
    #[inline]
    pub(crate) fn is_datagram(&self) -> bool {
        u32::from(self.transport) == sys::ibv_qp_type::IBV_QPT_UD
    }

    /// The selection of a buffer, if it needs no more checks and no list.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn ready<'a>(&self, buffer: &'a Header, datagram: bool) -> Option<&'a sys::ibv_sge> {
        buffer.ready(self.domain).filter(|segment| !datagram || segment.length <= self.len)
    }

    /// Lists the selections, or the `whole` capacities, of a chain. Returns their number and length.
    ///
    /// Empty ones are left out, because some devices read a length of 0 as 2 GiB.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn gather(
        &self,
        first: &Header,
        whole: bool,
        most: u8,
        out: &mut Segments,
    ) -> Result<(usize, usize)> {
        let mut count = 0;
        let mut total = 0;
        for buffer in iter::successors(Some(first), |buffer| buffer.next()) {
            if buffer.domain_id() != self.domain {
                return Err(Error::invalid(
                    "cannot post a buffer from another protection domain than the queue's",
                ));
            }
            let (segment, len) = buffer.segment(whole);
            if let Some(place) = out.get_mut(count) {
                *place = segment;
            }
            count += usize::from(len != 0);
            total += len;
        }
        if count > most.into() {
            return Err(Error::limit(&"the request's number of segments", count as u64, most.into()));
        }
        // This also shows that no segment's length was truncated.
        self.check_len(total)?;
        Ok((count, total))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn check_len(&self, len: usize) -> Result<()> {
        if len > self.len as usize {
            return Err(Error::limit(&"the request's length", len as u64, self.len.into()));
        }
        Ok(())
    }
}
