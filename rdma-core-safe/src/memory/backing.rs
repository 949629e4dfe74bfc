//! The kinds of memory that a region can be made of.

mod constructors;

use std::any::Any;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use super::access::Access;
use super::address;
use super::cells::Cells;
use super::mapping::{Mapping, page_len};
use super::registration::{LocalKey, MemoryRegion, Pages, keep_in_children};
use crate::device::ProtectionDomain;
use crate::error::{Error, ErrorKind, Result};

/// Memory with its owner. All its registrations share it.
pub(super) struct Backing {
    location: Location,
    len: usize,
    is_writable: bool,
    /// Whether `location` is in the heap or a pool, which use their pages again.
    is_reused: bool,
    /// The owner's own bytes, where `location` is a [copy](Self::keep_from_device) of them.
    original: Option<(*mut u8, Mapping)>,
    owner: Box<dyn Any + Send>,
}

enum Location {
    /// Initialised memory that this process reaches only through [`Cells`].
    Host(*mut u8),
    /// Memory that the CPU may be unable to reach.
    Foreign(*mut u8),
    DmaBuf {
        file: OwnedFd,
        offset: u64,
    },
}

// SAFETY: the memory is only reached atomically or by devices, and the owner is `Send`.
unsafe impl Send for Backing {}
// SAFETY: as for `Send`, and no shared method reaches the owner.
unsafe impl Sync for Backing {}

impl Backing {
    fn new(location: Location, len: usize, is_writable: bool, owner: Box<dyn Any + Send>) -> Self {
        Self { location, len, is_writable, is_reused: false, original: None, owner }
    }

    /// Where the device outlasts its keys, puts a copy of the memory in its place. The heap and the pools use
    /// their pages again, but the copy's are unmapped, and the kernel frees those once the device lets go of them.
    ///
    /// # Safety
    ///
    /// The memory is initialised and not yet registered, and nothing writes to it but through this backing.
    unsafe fn keep_from_device(&mut self, domain: &ProtectionDomain) -> Result<()> {
        let (Location::Host(start) | Location::Foreign(start)) = &mut self.location else { return Ok(()) };
        if domain.context().quirks().outlasts_keys() {
            let copy = Mapping::anonymous(nonzero(self.len)?, false)?;
            let original = std::mem::replace(start, copy.start.as_ptr());
            // SAFETY: the caller's promise, and the mapping is new and as long.
            unsafe { original.copy_to_nonoverlapping(*start, self.len) };
            self.original = Some((original, copy));
        } else {
            self.is_reused = true;
        }
        Ok(())
    }

    /// Registers a range that is within it, and returns the registration with the rights that it really has.
    pub(super) fn register(
        &self,
        domain: &ProtectionDomain,
        range: Range<usize>,
        access: Access,
    ) -> Result<(MemoryRegion, Access)> {
        let mut access = access.for_registration();
        if access.contains(Access::LOCAL_WRITE) && !self.is_writable {
            return Err(Error::invalid(
                "cannot give a right to write to memory that is read-only; leave out LOCAL_WRITE, REMOTE_WRITE and REMOTE_ATOMIC",
            ));
        }
        if self.is_reused && domain.context().quirks().outlasts_keys() {
            let message = format_args!(
                "cannot register another device's region of heap memory on {}, which may use the pages after their key has \
                 gone; make the region for this device first, or with `Region::anonymous`",
                domain.context().name()
            );
            return Err(domain.context().error(ErrorKind::Unsupported, message));
        }
        access.set(Access::LOCAL_WRITE, self.is_writable);
        let len = range.len();
        let (pages, real) = match self.location {
            Location::Host(start) | Location::Foreign(start) => {
                let start = start.wrapping_add(range.start);
                (Pages::At(start), start.expose_provenance() as u64)
            }
            Location::DmaBuf { ref file, offset } => {
                let offset = offset + range.start as u64;
                (Pages::InDmaBuf(file.as_fd(), offset), offset % page_len() as u64)
            }
        };
        let address = address::choose(domain, real, len, access);
        // SAFETY: a region keeps its backing until its keys are gone, and yields no reference to it. A device that
        // outlasts its keys lets no peer or READ reach pages that are used again. The address has the same place in its page
        // as the first byte.
        let registration = unsafe { MemoryRegion::create(domain, pages, len, address, access) }?;
        if let Location::Host(start) = self.location {
            keep_in_children(start.wrapping_add(range.start), len);
        }
        Ok((registration, access.within(domain.context().attributes())))
    }

    /// The real address of the byte at `offset`, and a key for that, if the CPU may write there.
    ///
    /// # Safety
    ///
    /// `registration` is of this memory from `offset`, with `access`.
    pub(super) unsafe fn for_cpu(
        &self,
        registration: &MemoryRegion,
        offset: usize,
        access: Access,
    ) -> Option<Result<(*mut u8, LocalKey)>> {
        let Location::Host(start) = self.location else { return None };
        let start = start.wrapping_add(offset);
        // SAFETY: the caller's promise.
        Some(unsafe { registration.key_for_pointers(start, access) }.map(|key| (start, key)))
    }

    /// The memory, for atomic access. The cells always cover all of it, since their bounds decide the size of each
    /// access, and racing accesses must agree on that.
    pub(super) fn cells(&self, to_write: bool) -> Result<Cells<'_>> {
        match self.location {
            Location::Host(_) if to_write && !self.is_writable => {
                Err(Error::invalid("cannot write to a read-only region"))
            }
            // SAFETY: the invariant of `Location::Host`, and the owner keeps the memory alive.
            Location::Host(start) => Ok(unsafe { Cells::new(start, self.len) }),
            _ => Err(Error::from_static(
                ErrorKind::Unsupported,
                "cannot copy to or from a region that may be out of the CPU's reach; use its owner's means",
            )),
        }
    }

    pub(super) fn is_owned_by<T: Any>(&mut self) -> bool {
        self.owner.is::<T>()
    }

    pub(super) fn into_owner<T: Any>(self) -> Option<T> {
        if let Some((original, copy)) = self.original.as_ref().filter(|_| self.is_writable) {
            // SAFETY: the owner keeps its bytes alive and nobody has a reference to them. The copy is as long, and
            // is plain bytes, which a device that is late can only change.
            unsafe { original.copy_from_nonoverlapping(copy.start.as_ptr(), self.len) };
        }
        self.owner.downcast().ok().map(|owner| *owner)
    }
}

fn nonzero(len: usize) -> Result<NonZeroUsize> {
    NonZeroUsize::new(len).ok_or_else(|| Error::invalid("cannot register 0 bytes; give it at least one"))
}
