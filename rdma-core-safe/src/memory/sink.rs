//! The destination of a READ on iWARP.
//!
//! There the response names its destination by a key, as a WRITE does, so that key must let the peer write.
//! A pool's key must never do that, because it covers other buffers. So each READ gets a key of its own.

use std::num::NonZeroUsize;
use std::ptr;

use super::access::Access;
use super::address;
use super::mapping::Mapping;
use super::region::Region;
use super::registration::{MemoryRegion, Pages};
use crate::device::ProtectionDomain;
use crate::error::Result;
use crate::sys;

/// A registration of exactly one READ's destination, with the right to write it.
pub(crate) enum Sink {
    InBuffer {
        part: MemoryRegion,
        /// The pages that it covers in the buffer's stead, if any. Their bytes go to `destination` in the end.
        stand_in: Option<Mapping>,
        destination: *mut u8,
    },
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
        let destination = ptr::with_exposed_provenance_mut(segment.addr as usize);
        let len = NonZeroUsize::new(segment.length as usize).expect("an empty READ has no sink");
        // A device that outlasts its keys may still be placing a packet when the key is gone, so it gets pages that
        // are never used again.
        let stand_in =
            domain.context().quirks().outlasts_keys().then(|| Mapping::anonymous(len, false)).transpose()?;
        let start = stand_in.as_ref().map_or(destination, |mapping| mapping.start.as_ptr());
        let access = Access::REMOTE_WRITE;
        let address = address::choose(domain, start.expose_provenance() as u64, len.get(), access);
        // SAFETY: the caller's promise covers all the time for which the key exists. A stand-in outlives the key, and
        // no reference to it is ever made.
        let part = unsafe { MemoryRegion::create(domain, Pages::At(start), len.get(), address, access) }?;
        Ok(Self::InBuffer { part, stand_in, destination })
    }

    /// Opens the part of `region` that `segment` names. There is no need if peers may write to it anyway.
    pub(crate) fn in_region(region: &Region, segment: &sys::ibv_sge) -> Result<Option<Self>> {
        if region.access().contains(Access::REMOTE_WRITE) {
            return Ok(None);
        }
        let offset = (segment.addr - region.remote().address) as usize;
        let access = Access::REMOTE_WRITE | region.access() & (Access::ON_DEMAND | Access::RELAXED_ORDERING);
        let part = region.span(offset..offset + segment.length as usize)?.register_as_sink(access)?;
        Ok(Some(Self::InRegion(part)))
    }

    /// The destination, by this key.
    pub(crate) fn segment(&self) -> sys::ibv_sge {
        let (remote, key) = match self {
            Self::InBuffer { part, .. } => (part.remote(), part.local_key()),
            Self::InRegion(part) => (part.remote(), part.local_key()),
        };
        sys::ibv_sge { addr: remote.address, length: remote.len as u32, lkey: key.0 }
    }

    /// Removes the key. If this returns false, the buffer must be leaked.
    #[must_use]
    pub(crate) fn close(self) -> bool {
        let Self::InBuffer { mut part, stand_in, destination } = self else { return true };
        let is_released = part.release_or_leak();
        if let Some(mapping) = &stand_in {
            // SAFETY: the promise of `in_buffer`, and the mapping is as long.
            unsafe { destination.copy_from_nonoverlapping(mapping.start.as_ptr(), mapping.len) };
        }
        // With a stand-in, the key has never covered the buffer.
        is_released || stand_in.is_some()
    }
}
