//! Owned, registered memory, and the chunks that are cut from it.

use std::any::Any;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;

use super::access::Access;
use super::mapping::Mapping;
use super::region::Region;
use super::registration::keep_in_children;
use crate::device::ProtectionDomain;
use crate::error::{Failed, Result};

/// Initialised memory, registered for local use only or not at all.
pub(super) struct Slab {
    /// It owns the memory, if that is registered. It is never given out, so only buffers reach the memory.
    pub(super) region: Option<Region>,
    /// The memory, if it is not.
    _unregistered: Option<Mapping>,
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
    /// Whether the program has asked for relaxed ordering, so that a key for peers gets it too.
    pub(super) is_relaxed_for_peers: bool,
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
        mut access: Access,
        relaxed_ordering: Option<bool>,
    ) -> Result<Self> {
        let mapping = Mapping::anonymous(len, huge_pages)?;
        access.set(Access::RELAXED_ORDERING, relaxed_ordering != Some(false));
        // SAFETY: those are the mapping's bytes, and it is new.
        let slab = unsafe { Self::register(domain, mapping.start, mapping.len, mapping, access) }?;
        Ok(Self { is_relaxed_for_peers: relaxed_ordering == Some(true), ..slab })
    }

    /// Maps `len` zeroed bytes that no device can reach.
    pub(super) fn unregistered(len: NonZeroUsize) -> Result<Self> {
        let mapping = Mapping::anonymous(len, false)?;
        let Mapping { start, len } = mapping;
        Ok(Self { region: None, _unregistered: Some(mapping), start, len, is_relaxed_for_peers: false })
    }

    pub(super) fn from_vec(domain: &ProtectionDomain, mut bytes: Vec<u8>) -> Result<Self, Failed<Vec<u8>>> {
        let start = NonNull::new(bytes.as_mut_ptr()).expect("a vector's pointer is never null");
        // SAFETY: those are the vector's bytes, and moving a vector leaves them in place.
        unsafe { Self::register(domain, start, bytes.len(), bytes, Access::RELAXED_ORDERING) }
    }

    /// # Safety
    ///
    /// The bytes are initialised, are `owner`'s alone, and stay in place for as long as that lives.
    unsafe fn register<T: Any + Send>(
        domain: &ProtectionDomain,
        start: NonNull<u8>,
        len: usize,
        owner: T,
        access: Access,
    ) -> Result<Self, Failed<T>> {
        let access = access.difference(Access::OF_PEERS | Access::BIND_WINDOW) | Access::LOCAL_WRITE;
        // SAFETY: the caller's promise. No peer, window or span can have this region, so a device reaches only the
        // bytes of a posted buffer, and the queue that owns such a buffer makes no reference to them. Where the
        // device outlasts its keys, a READ lands in a stand-in.
        let region = unsafe { Region::from_raw(domain, start.as_ptr(), len, owner, access) }?;
        keep_in_children(start.as_ptr(), len);
        Ok(Self { region: Some(region), _unregistered: None, start, len, is_relaxed_for_peers: false })
    }

    /// Deregisters the vector that it was made from and takes that out, after which the slab must only be dropped.
    pub(super) fn take_vec(&mut self) -> Result<Vec<u8>> {
        self.region.take().expect("a vector is registered").into_owner().map_err(|failed| {
            let (error, region) = failed.into_parts();
            self.region = Some(region);
            error
        })
    }
}

/// A part of a slab that no other chunk overlaps.
#[derive(Clone)]
pub(super) struct Chunk {
    pub(super) slab: Arc<Slab>,
    pub(super) offset: usize,
    pub(super) len: usize,
}
