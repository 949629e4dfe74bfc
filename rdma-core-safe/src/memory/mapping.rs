//! Memory that the library maps itself.

use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use crate::error::{Error, ErrorKind, Result, Size, destroyed};

/// It is asked for by its size, since the default one is 512 MiB on aarch64 with 64 KiB pages.
pub(super) const HUGE_PAGE: usize = 2 << 20;

pub(super) fn page_len() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { nix::libc::sysconf(nix::libc::_SC_PAGESIZE) as usize }
}

pub(crate) struct Mapping {
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
}

// SAFETY: it only keeps the pages mapped, and never touches them.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps zeros. With huge pages, `len` must be a multiple of [`HUGE_PAGE`].
    pub(super) fn anonymous(len: NonZeroUsize, huge_pages: bool) -> Result<Self> {
        let mut flags = MapFlags::MAP_PRIVATE;
        flags.set(MapFlags::MAP_HUGETLB | MapFlags::MAP_HUGE_2MB, huge_pages);
        let size = Size(len.get() as u64);
        // SAFETY: a new anonymous mapping at an address of the kernel's choice aliases nothing.
        match unsafe { mmap_anonymous(None, len, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, flags) } {
            Ok(start) => Ok(Self { start: start.cast(), len: len.get() }),
            Err(Errno::ENOMEM) if huge_pages => Err(Error::new(
                ErrorKind::OutOfResources,
                format_args!(
                    "cannot map {size} of huge pages: too few are free; reserve more in \
                     /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages"
                ),
            )),
            Err(Errno::EINVAL) if huge_pages => Err(Error::new(
                ErrorKind::Unsupported,
                format_args!(
                    "cannot map {size} of huge pages: this kernel has none of 2 MiB; use ordinary pages"
                ),
            )),
            Err(errno) => Err(Error::os(format_args!("map {size}"), errno)),
        }
    }

    /// Maps the start of a file, shared with all who have it open.
    pub(super) fn of_file(file: BorrowedFd<'_>, len: NonZeroUsize, writable: bool) -> Result<Self> {
        let mut protection = ProtFlags::PROT_READ;
        protection.set(ProtFlags::PROT_WRITE, writable);
        // SAFETY: a new mapping at an address of the kernel's choice replaces nothing.
        let start =
            unsafe { mmap(None, len, protection, MapFlags::MAP_SHARED, file, 0) }.map_err(|errno| {
                let purpose = if writable { "reading and writing" } else { "reading" };
                Error::os(format_args!("map {} of a file for {purpose}", Size(len.get() as u64)), errno)
            })?;
        Ok(Self { start: start.cast(), len: len.get() })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: we own the mapping, and whatever points into it holds its owner, so none is left.
        destroyed("memory mapping", unsafe { munmap(self.start.cast(), self.len) });
    }
}
