//! Memory that a peer may access.

use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use super::access::Access;
use super::buffer::Buffer;
use super::cells::Cells;
use super::registration::MemoryRegion;
use super::remote::RemoteRegion;
use crate::device::ProtectionDomain;
use crate::error::{Error, ErrorKind, Failed, Result};

/// A buffer that peers may access, under a key of its own that covers exactly its selected bytes.
///
/// A peer can write at any moment, whatever it has promised, so the bytes are only ever copied in
/// and out. Revoking or dropping it removes the key before the memory is used again.
///
/// ```
/// # use rdma_core_safe::*;
/// # let domain = ProtectionDomain::new(&Context::open()?)?;
/// # let pool = BufferPool::new(&domain);
/// let exposed = Exposed::new(&domain, pool.zeroed(4096)?, Access::REMOTE_READ)?;
/// exposed.write_at(b"hello", 8)?;
/// let for_the_peer = exposed.remote().to_bytes();
/// let buffer = exposed.revoke()?;
/// assert_eq!(&buffer[8..13], b"hello");
/// # Ok::<(), Error>(())
/// ```
pub struct Exposed(pub(super) Arc<Exposure>);

pub(super) struct Exposure {
    pub(super) region: MemoryRegion,
    pub(super) access: Access,
    start: *mut u8,
    /// `None` only once revoked.
    buffer: Option<Buffer>,
}

// SAFETY: `start` points into `buffer`, and is only accessed atomically.
unsafe impl Send for Exposure {}
// SAFETY: as for `Send`.
unsafe impl Sync for Exposure {}

impl Exposed {
    /// Opens `buffer` to the peers of every queue pair in `domain` that learn or guess its key.
    ///
    /// The buffer may be from any domain. This registers memory, which is a system call.
    #[doc(alias = "ibv_reg_mr")]
    pub fn new(domain: &ProtectionDomain, buffer: Buffer, access: Access) -> Result<Self, Failed<Buffer>> {
        let address = buffer.data().expose_provenance() as u64;
        Self::at(domain, buffer, address, access)
    }

    /// As [`new`](Self::new), but peers know it by an address that no recent exposure has had.
    ///
    /// A device may hand out a revoked key again at once, and a pool its newest buffer. A peer's late WRITE
    /// to the earlier exposure would then land in the later one. With this, it is refused.
    #[doc(alias = "iova")]
    pub fn at_fresh_address(
        domain: &ProtectionDomain,
        buffer: Buffer,
        access: Access,
    ) -> Result<Self, Failed<Buffer>> {
        let real = buffer.data().expose_provenance() as u64;
        let address = fresh_address(domain, real, buffer.selected_len(), access);
        Self::at(domain, buffer, address, access)
    }

    fn at(
        domain: &ProtectionDomain,
        buffer: Buffer,
        address: u64,
        access: Access,
    ) -> Result<Self, Failed<Buffer>> {
        let start = buffer.data();
        // SAFETY: the exposure keeps the buffer until the region is gone, and never derefs it.
        match unsafe { MemoryRegion::register_at(domain, start, buffer.selected_len(), address, access) } {
            Ok(region) => Ok(Self(Arc::new(Exposure { region, access, start, buffer: Some(buffer) }))),
            Err(error) => Err(Failed::new(error, buffer)),
        }
    }

    /// The description to give to a peer.
    pub fn remote(&self) -> RemoteRegion {
        self.0.region.remote()
    }

    /// The number of exposed bytes.
    pub fn len(&self) -> usize {
        self.remote().len as usize
    }

    /// Whether that is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Copies bytes out, from `offset`.
    ///
    /// A concurrent write may be seen in part, but each aligned 8 bytes are read at once.
    pub fn read_at(&self, out: &mut [u8], offset: usize) -> Result<()> {
        self.cells().read_at(out, offset)
    }

    /// Copies bytes in, at `offset`, after all earlier writes.
    ///
    /// A concurrent read may see a part of them, but each aligned 8 bytes are written at once.
    pub fn write_at(&self, bytes: &[u8], offset: usize) -> Result<()> {
        self.cells().write_at(bytes, offset)
    }

    fn cells(&self) -> Cells<'_> {
        // SAFETY: the buffer keeps these initialised bytes alive, and they are only used as these cells.
        unsafe { Cells::new(self.0.start, self.len()) }
    }

    /// Removes the key, and then gives the buffer back.
    ///
    /// Fails while a [`MemoryWindow`](crate::MemoryWindow) on it is alive.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn revoke(mut self) -> Result<Buffer, Failed<Self>> {
        let busy = || {
            Error::from_static(
                ErrorKind::InvalidState,
                "cannot revoke memory that has windows; drop them first",
            )
        };
        let revoked = Arc::get_mut(&mut self.0).ok_or_else(busy).and_then(|exposure| {
            exposure.region.release()?;
            exposure.buffer.take().ok_or_else(busy)
        });
        revoked.map_err(|error| Failed::new(error, self))
    }

    /// The `ibv_mr` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.region.as_raw()
    }
}

/// An address for `len` bytes that has the low 31 bits of `real`, since mlx4 takes those for an offset
/// in its largest pages.
///
/// The ranges go round a space of 2⁶³ bytes, so one comes up again after two billion exposures.
pub(super) fn fresh_address(domain: &ProtectionDomain, real: u64, len: usize, access: Access) -> u64 {
    const UNIT: u64 = 1 << 31;
    static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| fastrand::u64(..).into());
    // Devices resolve a page fault by the address in the request.
    if access.contains(Access::ON_DEMAND) || !domain.context().quirks().translates_addresses {
        return real;
    }
    let slot = NEXT.fetch_add(len as u64 / UNIT + 2, Relaxed) % (1 << 32);
    slot * UNIT + real % UNIT
}

impl fmt::Debug for Exposed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exposed").field("remote", &self.remote()).field("access", &self.0.access).finish()
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        if !self.region.release_or_leak() {
            std::mem::forget(self.buffer.take());
        }
    }
}
