//! Memory registration, and its protection from `fork`.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use parking_lot::RwLock;

use super::access::Access;
use super::remote::{RemoteKey, RemoteRegion};
use crate::device::ProtectionDomain;
use crate::error::{Error, ErrorKind, Failed, Result, Size, log_leak};
use crate::sys;

/// `ibv_fork_init` sets up, without a lock, state that every registration reads.
static FORK_STATE: RwLock<()> = RwLock::new(());

/// Keeps registered memory out of child processes, so that `fork` cannot divert the device's writes.
///
/// Call it before registering any memory. Linux 5.12 and later need no protection, and this then
/// succeeds at any time.
#[doc(alias = "ibv_fork_init")]
pub fn protect_from_fork() -> Result<()> {
    if is_fork_protected() {
        return Ok(());
    }
    let _alone = FORK_STATE.write();
    // SAFETY: the lock keeps our registrations out.
    sys::returned(unsafe { sys::ibv_fork_init() }).map_err(|errno| match errno {
        Errno::EINVAL => Error::from_static(
            ErrorKind::InvalidState,
            "cannot protect from fork: memory is already registered; call this first",
        ),
        errno => Error::os("protect from fork", errno),
    })
}

/// Whether `fork` is harmless, by [`protect_from_fork`] or by the kernel's own doing.
#[doc(alias = "ibv_is_fork_initialized")]
pub fn is_fork_protected() -> bool {
    let _shared = FORK_STATE.read();
    // SAFETY: the lock keeps `ibv_fork_init` out.
    unsafe { sys::ibv_is_fork_initialized() != sys::IBV_FORK_DISABLED }
}

/// The key with which the local device reaches memory. It means nothing to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "lkey")]
pub struct LocalKey(pub(crate) u32);

impl LocalKey {
    /// The number, for vendor extensions.
    pub fn get(self) -> u32 {
        self.0
    }
}

/// A registration of memory that the caller manages, for the [`raw`](crate::raw) path.
///
/// Safe code uses [`Buffer`](crate::Buffer) and [`Exposed`](crate::Exposed), which own their memory.
#[derive(Debug)]
#[doc(alias = "ibv_mr", alias = "MR")]
pub struct MemoryRegion {
    /// `None` once released.
    raw: Option<NonNull<sys::ibv_mr>>,
    local_key: LocalKey,
    remote: RemoteRegion,
    domain: ProtectionDomain,
}

// SAFETY: libibverbs calls are thread-safe.
unsafe impl Send for MemoryRegion {}
// SAFETY: as for `Send`.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Registers `len` bytes at `start`: host, GPU or, with [`Access::ON_DEMAND`], pageable memory.
    ///
    /// # Safety
    ///
    /// The memory must stay mapped until the region is deregistered. While `access` lets a peer or a
    /// window write to it, no Rust reference to it may exist, other than to atomics or `UnsafeCell`s.
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn register(
        domain: &ProtectionDomain,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let address = start.expose_provenance() as u64;
        let manner = if access.contains(Access::ON_DEMAND) { " with on-demand paging" } else { "" };
        Self::create(domain, address, len, access, manner, |flags| {
            // SAFETY: the caller vouches for the memory.
            unsafe { sys::ibv_reg_mr_iova2(domain.raw(), start.cast(), len, address, flags) }
        })
    }

    /// Registers `len` bytes of a dma-buf from `offset`. Requests address its first byte as `address`.
    ///
    /// # Safety
    ///
    /// Whatever else uses the dma-buf must tolerate the access that `access` grants. `address` must
    /// have the same offset in its page as `offset`.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub unsafe fn register_dma_buf(
        domain: &ProtectionDomain,
        dma_buf: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        address: u64,
        access: Access,
    ) -> Result<Self> {
        Self::create(domain, address, len, access, " of a dma-buf", |flags| {
            // SAFETY: the caller vouches for the memory, and the kernel takes its own reference.
            unsafe {
                sys::ibv_reg_dmabuf_mr(domain.raw(), offset, len, address, dma_buf.as_raw_fd(), flags as i32)
            }
        })
    }

    fn create(
        domain: &ProtectionDomain,
        address: u64,
        len: usize,
        access: Access,
        manner: &str,
        register: impl FnOnce(u32) -> *mut sys::ibv_mr,
    ) -> Result<Self> {
        if len == 0 {
            return Err(Error::invalid("cannot register 0 bytes"));
        }
        let mut remote = RemoteRegion::new(address, len as u64, RemoteKey(0))?;
        let raw = {
            let _shared = FORK_STATE.read();
            sys::pointer(|| register(access.for_registration().bits()))
        };
        let raw = raw.map_err(|errno| match errno {
            // Older kernels refuse on-demand paging so.
            Errno::EINVAL if access.contains(Access::ON_DEMAND) => {
                refusal(domain, len, manner, Errno::EOPNOTSUPP)
            }
            errno => refusal(domain, len, manner, errno),
        })?;
        // SAFETY: the region was just created, and nobody else has it.
        let created = unsafe { raw.as_ref() };
        remote.key = RemoteKey(created.rkey);
        Ok(Self { raw: Some(raw), local_key: LocalKey(created.lkey), remote, domain: domain.clone() })
    }

    /// The key for local requests.
    pub fn local_key(&self) -> LocalKey {
        self.local_key
    }

    /// The description to give to a peer.
    pub fn remote(&self) -> RemoteRegion {
        self.remote
    }

    /// Removes the keys. Once this succeeds, the device no longer touches the memory.
    ///
    /// Dropping the region does the same, but can only log a failure.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn deregister(mut self) -> Result<(), Failed<Self>> {
        self.release().map_err(|error| Failed::new(error, self))
    }

    /// The `ibv_mr` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.map_or(std::ptr::null_mut(), |raw| raw.as_ptr().cast())
    }

    pub(super) fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    pub(super) fn release(&mut self) -> Result<()> {
        let Some(raw) = self.raw else { return Ok(()) };
        let _shared = FORK_STATE.read();
        // SAFETY: we own the region, and forget the pointer once it is freed.
        sys::returned(unsafe { sys::ibv_dereg_mr(raw.as_ptr()) }).map_err(|errno| {
            Error::os(
                format_args!("deregister {} on {}", Size(self.remote.len), self.domain.context().name()),
                errno,
            )
        })?;
        self.raw = None;
        Ok(())
    }

    /// Releases the region for good, and tells whether its memory may be freed.
    pub(super) fn release_or_leak(&mut self) -> bool {
        let Err(error) = self.release() else { return true };
        log_leak(format_args!("{error}"));
        self.raw = None;
        std::mem::forget(self.domain.clone());
        false
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        self.release_or_leak();
    }
}

#[cold]
fn refusal(domain: &ProtectionDomain, len: usize, manner: &str, errno: Errno) -> Error {
    let step = format!("register {}{manner} on {}", Size(len as u64), domain.context().name());
    match (errno, getrlimit(Resource::RLIMIT_MEMLOCK)) {
        // The kernel says EPERM when the limit is 0.
        (Errno::ENOMEM | Errno::EPERM, Ok((limit, _))) if limit != RLIM_INFINITY => Error::new(
            ErrorKind::OutOfResources,
            format_args!(
                "cannot {step}: the locked-memory limit is {}; raise it with `ulimit -l` or LimitMEMLOCK=",
                Size(limit)
            ),
        ),
        _ => Error::os(step, errno),
    }
}
