//! The ways to make a region, one for each kind of memory.
//!
//! They are a child of `backing` so that no other code can vouch for a backing's pointer.

use std::any::Any;
use std::ops::RangeBounds;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use nix::fcntl::{FcntlArg, OFlag, SealFlag, fcntl};
use nix::sys::stat::fstat;

use super::{Backing, Location, nonzero};
use crate::device::ProtectionDomain;
use crate::error::{Error, Failed, Result};
use crate::memory::access::Access;
use crate::memory::buffer::Buffer;
use crate::memory::mapping::{HUGE_PAGE, Mapping};
use crate::memory::range::within_len;
use crate::memory::region::Region;
use crate::memory::registration::keep_in_children;

/// Every way to make one registers memory, which is slow, and counts against the locked-memory limit.
///
/// `access` gives the peers' rights, and options such as [`RELAXED_ORDERING`](Access::RELAXED_ORDERING).
impl Region {
    /// Registers a vector's bytes, without copying them.
    pub fn from_vec(
        domain: &ProtectionDomain,
        bytes: Vec<u8>,
        access: Access,
    ) -> Result<Self, Failed<Vec<u8>>> {
        Self::of_heap(domain, bytes, access, |bytes| (bytes.as_mut_ptr(), bytes.len()))
    }

    /// Registers a boxed slice, without copying it.
    pub fn from_boxed_slice(
        domain: &ProtectionDomain,
        bytes: Box<[u8]>,
        access: Access,
    ) -> Result<Self, Failed<Box<[u8]>>> {
        Self::of_heap(domain, bytes, access, |bytes| (bytes.as_mut_ptr(), bytes.len()))
    }

    /// Registers the selected bytes of the first segment.
    pub(in crate::memory) fn from_buffer(
        domain: &ProtectionDomain,
        buffer: Buffer,
        access: Access,
    ) -> Result<Self, Failed<Buffer>> {
        Self::of_heap(domain, buffer, access, |buffer| (buffer.data(), buffer.selected_len()))
    }

    /// Registers a range of bytes that others may be reading, such as an `Arc<[u8]>` or an `Arc<Bytes>`, without
    /// copying them.
    ///
    /// The region is read-only, and has no [`read_at`](Self::read_at).
    pub fn from_shared<T: AsRef<[u8]> + Send + Sync + ?Sized + 'static>(
        domain: &ProtectionDomain,
        owner: Arc<T>,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<Self> {
        // An `Arc` can move without invalidating what is borrowed from its contents.
        let bytes: &[u8] = (*owner).as_ref();
        let bytes = &bytes[within_len(range, bytes.len())?];
        let start = bytes.as_ptr().cast_mut();
        let len = bytes.len();
        // The borrow stays valid, since no `&mut` can be had of the contents while this clone lives.
        let mut backing = Backing::new(Location::Foreign(start), len, false, Box::new(owner));
        // SAFETY: those are the bytes of a shared borrow.
        unsafe { backing.keep_from_device(domain) }?;
        let region = Self::register(domain, Arc::new(backing), 0..len, access)?;
        keep_in_children(start, len);
        Ok(region)
    }

    /// Maps and registers `len` zeros, aligned to a page.
    pub fn anonymous(domain: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        Self::mapped(domain, Mapping::anonymous(nonzero(len)?, false)?, len, true, access)
    }

    /// As [`anonymous`](Self::anonymous), in 2 MiB pages, which must be reserved in `/sys/kernel/mm/hugepages/hugepages-2048kB`.
    pub fn huge_pages(domain: &ProtectionDomain, len: usize, access: Access) -> Result<Self> {
        let whole_pages = nonzero(len.min(isize::MAX as usize).next_multiple_of(HUGE_PAGE))?;
        Self::mapped(domain, Mapping::anonymous(whole_pages, true)?, len, true, access)
    }

    /// Maps and registers the whole of a memfd, which other processes may share.
    ///
    /// It must have the seal `F_SEAL_SHRINK`, so that copying to or from it cannot fault. If it is sealed against
    /// writing or opened only for reading, the region is read-only.
    ///
    /// Linux lets anybody who can write to the memfd punch a hole in it, whatever that seal says. The device then keeps
    /// the old pages while every CPU gets new ones, so neither sees what the other writes there.
    pub fn from_memfd(domain: &ProtectionDomain, memfd: impl AsFd, access: Access) -> Result<Self> {
        // The descriptor is borrowed only once, since a second call of `as_fd` could give a file with other seals.
        let memfd = memfd.as_fd();
        let seals = SealFlag::from_bits_retain(fcntl(memfd, FcntlArg::F_GET_SEALS).unwrap_or(0));
        if !seals.contains(SealFlag::F_SEAL_SHRINK) {
            return Err(Error::invalid(
                "cannot map a file that may shrink; give a memfd the seal F_SEAL_SHRINK",
            ));
        }
        let is_writable = !seals.intersects(SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_FUTURE_WRITE)
            && fcntl(memfd, FcntlArg::F_GETFL).is_ok_and(|flags| flags & OFlag::O_RDWR.bits() != 0);
        let mapping = map_whole(memfd, is_writable)?;
        let len = mapping.len;
        Self::mapped(domain, mapping, len, is_writable, access)
    }

    /// Maps and registers the whole of any file. It is read-only unless `access` has a right to write.
    /// Linux refuses to pin the pages of most file systems for writing.
    ///
    /// # Safety
    ///
    /// While the memory is registered, the file must not shrink, and no mapping of it may be used through a
    /// reference where a request or a peer can write.
    pub unsafe fn from_file(domain: &ProtectionDomain, file: impl AsFd, access: Access) -> Result<Self> {
        let mapping = map_whole(file.as_fd(), writes(access))?;
        // SAFETY: the mapping keeps its bytes in place, and the caller answers for all other uses of the file.
        Ok(unsafe { Self::from_raw(domain, mapping.start.as_ptr(), mapping.len, mapping, access) }?)
    }

    /// Registers `len` bytes at `start`, such as a GPU's, and keeps `owner` until the keys are gone.
    ///
    /// The memory is read-only unless `access` has [`LOCAL_WRITE`](Access::LOCAL_WRITE) or a remote right to
    /// write. `owner` may be dropped on any thread.
    ///
    /// # Safety
    ///
    /// - The memory must stay allocated at that address for as long as `owner` lives, wherever that moves.
    /// - Safe code can make a device read any of it at any time, and write to it unless it is read-only.
    ///   So no mutable reference to it may be alive meanwhile, nor a shared one unless it is read-only.
    /// - The CPU must be able to reach it on the simulated device and on the software devices. Soft-iWARP may use the
    ///   pages that a peer or a READ could reach for a moment after `owner` is dropped, so there unmap those, and do not give
    ///   them to an allocator.
    pub unsafe fn from_raw<T: Any + Send>(
        domain: &ProtectionDomain,
        start: *mut u8,
        len: usize,
        owner: T,
        access: Access,
    ) -> Result<Self, Failed<T>> {
        Self::of_backing(
            domain,
            Backing::new(Location::Foreign(start), len, writes(access), Box::new(owner)),
            access,
        )
    }

    /// As [`from_raw`](Self::from_raw), for `len` bytes at `offset` in a dma-buf.
    ///
    /// # Safety
    ///
    /// As for `from_raw`, for every mapping of that memory.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub unsafe fn from_dma_buf<T: Any + Send>(
        domain: &ProtectionDomain,
        dma_buf: OwnedFd,
        offset: u64,
        len: usize,
        owner: T,
        access: Access,
    ) -> Result<Self, Failed<T>> {
        let location = Location::DmaBuf { file: dma_buf, offset };
        Self::of_backing(domain, Backing::new(location, len, writes(access), Box::new(owner)), access)
    }

    /// Registers the first `len` bytes of a mapping that nothing else in this process reaches.
    fn mapped(
        domain: &ProtectionDomain,
        mapping: Mapping,
        len: usize,
        is_writable: bool,
        access: Access,
    ) -> Result<Self> {
        let backing =
            Backing::new(Location::Host(mapping.start.as_ptr()), len, is_writable, Box::new(mapping));
        Self::register(domain, Arc::new(backing), 0..len, access)
    }

    /// `locate` gives the start and length of initialised bytes that `owner` alone has.
    fn of_heap<T: Any + Send>(
        domain: &ProtectionDomain,
        owner: T,
        access: Access,
        locate: fn(&mut T) -> (*mut u8, usize),
    ) -> Result<Self, Failed<T>> {
        // It is boxed first, since moving a boxed slice would invalidate pointers into it.
        let mut owner = Box::new(owner);
        let (start, len) = locate(&mut owner);
        let mut backing = Backing::new(Location::Host(start), len, true, owner);
        // SAFETY: the backing is new, and has the owner.
        match unsafe { backing.keep_from_device(domain) } {
            Ok(()) => Self::of_backing(domain, backing, access),
            Err(error) => Err(Failed::new(error, backing.into_owner().expect("it has that type"))),
        }
    }

    /// After a failure it gives the owner back, which must be a `T`.
    fn of_backing<T: Any>(
        domain: &ProtectionDomain,
        backing: Backing,
        access: Access,
    ) -> Result<Self, Failed<T>> {
        let backing = Arc::new(backing);
        Self::register(domain, backing.clone(), 0..backing.len, access).map_err(|error| {
            let owner = Arc::into_inner(backing).and_then(Backing::into_owner);
            Failed::new(error, owner.expect("a failed registration keeps nothing"))
        })
    }
}

fn writes(access: Access) -> bool {
    access.for_registration().contains(Access::LOCAL_WRITE)
}

fn map_whole(file: BorrowedFd<'_>, writable: bool) -> Result<Mapping> {
    let len = fstat(file).map_err(|errno| Error::os("find a file's length", errno))?.st_size;
    Mapping::of_file(file, nonzero(len as usize)?, writable)
}
