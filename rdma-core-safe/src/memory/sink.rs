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
use super::registration::MemoryRegion;
use crate::device::ProtectionDomain;
use crate::error::Result;
use crate::sys;

/// A registration of exactly one READ's destination, with the right to write it.
pub(crate) enum Sink {
    InBuffer(MemoryRegion),
    /// Pages of its own, whose bytes go to the buffer at this address in the end.
    BesideBuffer((MemoryRegion, Mapping), usize),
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
        let start = ptr::with_exposed_provenance_mut(segment.addr as usize);
        let len = segment.length as usize;
        // A device that outlasts its keys may still be placing a packet when the key is gone, so it gets pages that
        // are never used again.
        if domain.context().quirks().outlasts_keys {
            return Ok(Self::BesideBuffer(Self::stand_in(domain, len)?, segment.addr as usize));
        }
        let address = address::choose(domain, segment.addr, len, Access::REMOTE_WRITE);
        // SAFETY: the caller's promise covers all the time for which the key exists.
        unsafe { MemoryRegion::of_pages(domain, start, len, address, Access::REMOTE_WRITE) }
            .map(Self::InBuffer)
    }

    fn stand_in(domain: &ProtectionDomain, len: usize) -> Result<(MemoryRegion, Mapping)> {
        let mapping = Mapping::anonymous(NonZeroUsize::new(len).expect("an empty READ has no sink"), false)?;
        let start = mapping.start.as_ptr();
        let address = start.expose_provenance() as u64;
        // SAFETY: the mapping outlives the key, and no reference to it is ever made.
        Ok((unsafe { MemoryRegion::of_pages(domain, start, len, address, Access::REMOTE_WRITE) }?, mapping))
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
            Self::InBuffer(part) | Self::BesideBuffer((part, _), _) => (part.remote(), part.local_key()),
            Self::InRegion(part) => (part.remote(), part.local_key()),
        };
        sys::ibv_sge { addr: remote.address, length: remote.len as u32, lkey: key.0 }
    }

    /// Removes the key. If this returns false, the buffer must be leaked.
    #[must_use]
    pub(crate) fn close(self) -> bool {
        match self {
            Self::InBuffer(mut part) => part.release_or_leak(),
            Self::BesideBuffer((mut part, mapping), address) => {
                part.release_or_leak();
                let target = ptr::with_exposed_provenance_mut::<u8>(address);
                // SAFETY: the promise of `in_buffer`, and the mapping is as long.
                unsafe { target.copy_from_nonoverlapping(mapping.start.as_ptr(), mapping.len) };
                true
            }
            Self::InRegion(_) => true,
        }
    }
}
