//! The destination of a READ on iWARP.
//!
//! There the response names its destination by a key, as a WRITE does, so that key must let the peer write.
//! A pool's key must never do that, because it covers other buffers. So each READ gets a key of its own.

use std::ptr;

use super::access::Access;
use super::region::Region;
use super::registration::MemoryRegion;
use crate::device::ProtectionDomain;
use crate::error::Result;
use crate::sys;

/// A registration of exactly one READ's destination, with the right to write it.
pub(crate) enum Sink {
    InBuffer(MemoryRegion),
    /// This keeps its memory alive by itself.
    InRegion(Region),
}

impl Sink {
    /// Opens the part of a buffer that `segment` names.
    ///
    /// # Safety
    ///
    /// The caller owns those bytes. It must keep them alive, and make no reference to them, until
    /// [`close`](Self::close) has returned true.
    pub(crate) unsafe fn in_buffer(domain: &ProtectionDomain, segment: &sys::ibv_sge) -> Result<Self> {
        let (start, len) = (ptr::with_exposed_provenance_mut(segment.addr as usize), segment.length as usize);
        // SAFETY: the caller's promise covers all the time for which the key exists.
        unsafe { MemoryRegion::register(domain, start, len, Access::REMOTE_WRITE) }.map(Self::InBuffer)
    }

    /// Opens the part of `region` that `segment` names. There is no need if peers may write to it anyway.
    pub(crate) fn in_region(region: &Region, segment: &sys::ibv_sge) -> Result<Option<Self>> {
        if region.access().contains(Access::REMOTE_WRITE) {
            return Ok(None);
        }
        let offset = (segment.addr - region.remote().address) as usize;
        let access = Access::REMOTE_WRITE | region.access() & (Access::ON_DEMAND | Access::RELAXED_ORDERING);
        let part = region
            .span(offset..offset + segment.length as usize)?
            .register_at_fresh_address(region.domain(), access)?;
        Ok(Some(Self::InRegion(part)))
    }

    /// The destination, by this key.
    pub(crate) fn segment(&self) -> sys::ibv_sge {
        let (remote, key) = match self {
            Self::InBuffer(part) => (part.remote(), part.local_key()),
            Self::InRegion(part) => (part.remote(), part.local_key()),
        };
        sys::ibv_sge { addr: remote.address, length: remote.len as u32, lkey: key.0 }
    }

    /// Removes the key. If this returns false, the buffer must be leaked.
    #[must_use]
    pub(crate) fn close(self) -> bool {
        match self {
            Self::InBuffer(mut part) => part.release_or_leak(),
            Self::InRegion(_) => true,
        }
    }
}
