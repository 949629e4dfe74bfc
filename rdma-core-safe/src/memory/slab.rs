//! Owned, registered memory, and the chunks that are cut from it.

use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;

use super::access::Access;
use super::mapping::Mapping;
use super::registration::{MemoryRegion, keep_in_children};
use crate::device::ProtectionDomain;
use crate::error::{Error, Failed, Result};

/// Initialised memory, registered for local use only or not at all.
pub(super) struct Slab {
    pub(super) region: Option<MemoryRegion>,
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
    /// Whether the program has asked for relaxed ordering, so that a key for peers gets it too.
    pub(super) is_relaxed_for_peers: bool,
    /// Freed only once the region is gone.
    storage: ManuallyDrop<Storage>,
}

enum Storage {
    Mapped { _mapping: Mapping },
    Vector(Vec<u8>),
}

// SAFETY: a slab only keeps its memory alive; each chunk's bytes belong to one `Buffer`.
unsafe impl Send for Slab {}
// SAFETY: as for `Send`.
unsafe impl Sync for Slab {}

impl Slab {
    /// Maps and registers `len` zeroed bytes.
    pub(super) fn map(
        domain: &ProtectionDomain,
        len: NonZeroUsize,
        huge_pages: bool,
        access: Access,
        relaxed_ordering: Option<bool>,
    ) -> Result<Self> {
        let mapping = Mapping::anonymous(len, huge_pages)?;
        let start = mapping.start;
        let len = mapping.len;
        let mut access = access.difference(Access::OF_PEERS | Access::BIND_WINDOW) | Access::LOCAL_WRITE;
        access.set(Access::RELAXED_ORDERING, relaxed_ordering != Some(false));
        // SAFETY: the slab outlives its region, and neither a peer nor a window has any access.
        let region = unsafe { MemoryRegion::register(domain, start.as_ptr(), len, access)? };
        keep_in_children(start.as_ptr(), len);
        let mut slab = Self::of_mapping(mapping, Some(region));
        slab.is_relaxed_for_peers = relaxed_ordering == Some(true);
        Ok(slab)
    }

    /// Maps `len` zeroed bytes that no device can reach.
    pub(super) fn unregistered(len: NonZeroUsize) -> Result<Self> {
        Ok(Self::of_mapping(Mapping::anonymous(len, false)?, None))
    }

    fn of_mapping(mapping: Mapping, region: Option<MemoryRegion>) -> Self {
        let Mapping { start, len, .. } = mapping;
        Self {
            region,
            start,
            len,
            is_relaxed_for_peers: false,
            storage: ManuallyDrop::new(Storage::Mapped { _mapping: mapping }),
        }
    }

    pub(super) fn from_vec(domain: &ProtectionDomain, mut bytes: Vec<u8>) -> Result<Self, Failed<Vec<u8>>> {
        let len = bytes.len();
        // SAFETY: a vector's pointer is never null.
        let start = unsafe { NonNull::new_unchecked(bytes.as_mut_ptr()) };
        let access = Access::LOCAL_WRITE | Access::RELAXED_ORDERING;
        // SAFETY: the slab keeps the vector untouched, and no peer has any access.
        match unsafe { MemoryRegion::register(domain, start.as_ptr(), len, access) } {
            Ok(region) => {
                keep_in_children(start.as_ptr(), len);
                Ok(Self {
                    region: Some(region),
                    start,
                    len,
                    is_relaxed_for_peers: false,
                    storage: ManuallyDrop::new(Storage::Vector(bytes)),
                })
            }
            Err(error) => Err(Failed::new(error, bytes)),
        }
    }

    /// Deregisters a caller's vector and takes it out, after which the slab must only be dropped.
    pub(super) fn take_vec(&mut self) -> Result<Vec<u8>> {
        let (Storage::Vector(bytes), Some(region)) = (&mut *self.storage, &mut self.region) else {
            return Err(Error::invalid("the buffer is from a pool, not made from a vector"));
        };
        region.release()?;
        Ok(std::mem::take(bytes))
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        if self.region.as_mut().is_none_or(MemoryRegion::release_or_leak) {
            // SAFETY: this is the only place that drops it.
            unsafe { ManuallyDrop::drop(&mut self.storage) }
        }
    }
}

/// A part of a slab that no other chunk overlaps.
#[derive(Clone)]
pub(super) struct Chunk {
    pub(super) slab: Arc<Slab>,
    pub(super) offset: usize,
    pub(super) len: usize,
}
