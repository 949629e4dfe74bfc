//! Memory registration, and its protection from `fork`.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::OnceLock;

use nix::errno::Errno;
use parking_lot::RwLock;

use super::access::Access;
use super::locked_memory::with_locked_memory;
use super::remote::{RemoteKey, RemoteRegion};
use super::rights::Claim;
use super::{address, mapping, mappings, refusal};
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
    crate::device::require(sys::Library::Verbs, "protect from fork")?;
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
///
/// It is `false` if libibverbs cannot be loaded.
#[doc(alias = "ibv_is_fork_initialized")]
pub fn is_fork_protected() -> bool {
    let _shared = FORK_STATE.read();
    // SAFETY: the lock keeps `ibv_fork_init` out.
    sys::load(sys::Library::Verbs).is_ok()
        && unsafe { sys::ibv_is_fork_initialized() != sys::IBV_FORK_DISABLED }
}

/// Undoes what libibverbs does to registered memory after `ibv_fork_init`, where the kernel has no need of it.
///
/// With `RDMAV_FORK_SAFE` set, it keeps whole pages from child processes even then. A page of the heap holds
/// other data too, and a child that touched that would die.
pub(super) fn keep_in_children(start: *mut u8, len: usize) {
    let _shared = FORK_STATE.read();
    // SAFETY: the lock keeps `ibv_fork_init` out.
    if unsafe { sys::ibv_is_fork_initialized() } == sys::IBV_FORK_UNNEEDED {
        let offset = start.addr() % mapping::page_len();
        // SAFETY: the pages are mapped, and this advice is their default. A failure changes nothing.
        unsafe {
            nix::libc::madvise(start.wrapping_sub(offset).cast(), offset + len, nix::libc::MADV_DOFORK)
        };
    }
}

/// Tries again to register a range that starts or ends within a huge page, where the kernel needs no fork protection.
///
/// With `RDMAV_FORK_SAFE` set, libibverbs advises the kernel of just that range, and fails because a huge page cannot be
/// split. Advice that changes nothing needs no split, so the whole pages get it first.
#[cold]
fn within_huge_pages(
    range: Range<usize>,
    register: impl Fn() -> *mut sys::ibv_mr,
) -> Result<NonNull<sys::ibv_mr>, Errno> {
    let whole = mappings::in_whole_huge_pages(&range).ok_or(Errno::EINVAL)?;
    // SAFETY: the pages are mapped, and this advice only says whether a child gets them. A failure changes nothing.
    let advise = |advice| unsafe {
        nix::libc::madvise(std::ptr::without_provenance_mut(whole.start), whole.len(), advice)
    };
    with_locked_memory(|| {
        // Another registration in the same pages would undo the advice too early.
        let _alone = FORK_STATE.write();
        // SAFETY: the lock keeps `ibv_fork_init` out.
        if unsafe { sys::ibv_is_fork_initialized() } != sys::IBV_FORK_UNNEEDED {
            return Err(Errno::EINVAL);
        }
        advise(nix::libc::MADV_DONTFORK);
        let registered = sys::pointer(&register);
        advise(nix::libc::MADV_DOFORK);
        registered
    })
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

/// Where the memory of a registration starts.
#[derive(Clone, Copy)]
pub(super) enum Pages<'a> {
    At(*mut u8),
    /// At this offset.
    InDmaBuf(BorrowedFd<'a>, u64),
}

/// A registration of memory that the caller manages, for the [`raw`](crate::raw) path.
///
/// Safe code uses [`Buffer`](crate::Buffer) and [`Exposed`](crate::Exposed), which own their memory.
#[derive(Debug)]
#[doc(alias = "ibv_mr", alias = "MR")]
pub struct MemoryRegion {
    /// `None` once released, and in a [deferred](ProtectionDomain::deferred) domain.
    raw: Option<NonNull<sys::ibv_mr>>,
    local_key: LocalKey,
    remote: RemoteRegion,
    domain: ProtectionDomain,
    /// A second registration of the memory, at its real address and with no remote right. It is made only if this one
    /// has a fresh address and something must name the memory by a pointer.
    local: OnceLock<Box<Self>>,
    claim: Option<Box<Claim>>,
}

// SAFETY: libibverbs calls are thread-safe.
unsafe impl Send for MemoryRegion {}
// SAFETY: as for `Send`.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Registers `len` bytes at `start`: host, GPU or, with [`Access::ON_DEMAND`], pageable memory.
    ///
    /// Local requests name it by pointers, and peers by the fresh address in [`remote`](Self::remote). So with a remote
    /// right it takes two registrations, and counts twice against the limit on locked memory.
    ///
    /// # Safety
    ///
    /// The memory must stay mapped until the region is deregistered. While `access` lets a peer or a
    /// window write to it, no Rust reference to it may exist, other than to atomics or `UnsafeCell`s.
    /// The last condition of [`Region::from_raw`](crate::Region::from_raw) holds here too.
    #[doc(alias = "ibv_reg_mr")]
    pub unsafe fn register(
        domain: &ProtectionDomain,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let address = address::choose(domain, start.expose_provenance() as u64, len, access);
        // SAFETY: the caller's promise.
        unsafe {
            let mut region = Self::register_at(domain, start, len, address, access)?;
            region.local_key = region.key_for_pointers(start, access)?;
            Ok(region)
        }
    }

    /// Registers it once, at an address of your choice. Both local requests and peers name its first byte by that.
    ///
    /// A device may reuse a key. So if an earlier registration had this address too, its descriptor may open this one.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    #[doc(alias = "ibv_reg_mr_iova")]
    pub unsafe fn register_at(
        domain: &ProtectionDomain,
        start: *mut u8,
        len: usize,
        address: u64,
        access: Access,
    ) -> Result<Self> {
        let claim = Claim::grant(domain, access)?;
        // SAFETY: the caller's promise.
        Ok(unsafe { Self::create(domain, Pages::At(start), len, address, access) }?.with_claim(claim))
    }

    /// Keeps the record of its rights in its domain. That is made before it is registered, so that no key ever has a right
    /// which a queue pair there withholds in vain.
    pub(super) fn with_claim(mut self, claim: Option<Claim>) -> Self {
        self.claim = claim.map(Box::new);
        self
    }

    /// A local key under which the memory has its real address. The first call may have to register it again.
    ///
    /// # Safety
    ///
    /// `start` and `access` are those that it was registered with.
    pub(super) unsafe fn key_for_pointers(&self, start: *mut u8, access: Access) -> Result<LocalKey> {
        let real = start.expose_provenance() as u64;
        if self.remote.address == real {
            return Ok(self.local_key);
        }
        if let Some(local) = self.local.get() {
            return Ok(local.local_key);
        }
        let access = access.for_registration().difference(Access::OF_PEERS | Access::BIND_WINDOW);
        // SAFETY: it is the same memory with fewer rights, and `release` removes this key first.
        let local =
            unsafe { Self::create(&self.domain, Pages::At(start), self.remote.len as usize, real, access) }?;
        Ok(self.local.get_or_init(|| local.into()).local_key)
    }

    /// Registers `len` bytes of a dma-buf from `offset`. Requests address its first byte as `address`,
    /// as for [`register_at`](Self::register_at).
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
        let claim = Claim::grant(domain, access)?;
        // SAFETY: the caller's promise.
        Ok(unsafe { Self::create(domain, Pages::InDmaBuf(dma_buf, offset), len, address, access) }?
            .with_claim(claim))
    }

    /// Registers memory at `address`, with no [`Claim`].
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register) or [`register_dma_buf`](Self::register_dma_buf).
    pub(super) unsafe fn create(
        domain: &ProtectionDomain,
        pages: Pages<'_>,
        len: usize,
        address: u64,
        access: Access,
    ) -> Result<Self> {
        let context = domain.context();
        context.process().check()?;
        if len == 0 {
            return Err(Error::invalid("cannot register 0 bytes; give it at least one"));
        }
        let mut region = Self {
            raw: None,
            local_key: LocalKey(0),
            remote: RemoteRegion::new(address, len as u64, RemoteKey(0))?,
            domain: domain.clone(),
            local: OnceLock::new(),
            claim: None,
        };
        if domain.is_deferred() {
            return Ok(region);
        }
        let access = access.for_registration().within(context.attributes());
        if access.flushes_beyond(context.extended_attributes()) {
            return Err(context.lacks("allow flushes"));
        }
        let flags = access.bits();
        // SAFETY: the caller vouches for the memory, and the kernel takes its own reference to a dma-buf.
        let register = || unsafe {
            match pages {
                Pages::At(start) => sys::ibv_reg_mr_iova2(domain.raw(), start.cast(), len, address, flags),
                Pages::InDmaBuf(file, offset) => {
                    sys::ibv_reg_dmabuf_mr(domain.raw(), offset, len, address, file.as_raw_fd(), flags as i32)
                }
            }
        };
        let raw = with_locked_memory(|| {
            let _shared = FORK_STATE.read();
            sys::pointer(register)
        });
        let mapped_at = if let Pages::At(start) = pages { Some(start.addr()) } else { None };
        let raw = match (raw, mapped_at) {
            (Err(Errno::EINVAL), Some(start)) => {
                within_huge_pages(start..start.saturating_add(len), register)
            }
            (raw, _) => raw,
        };
        let raw = raw.map_err(|errno| refusal::explain(context, mapped_at, len, access, errno))?;
        // SAFETY: the region was just created, and nobody else has it.
        let created = unsafe { raw.as_ref() };
        region.raw = Some(raw);
        region.local_key = LocalKey(created.lkey);
        region.remote.key = RemoteKey(created.rkey);
        Ok(region)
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
        self.domain.context().process().check()?;
        if let Some(local) = self.local.get_mut() {
            local.release()?;
            self.local.take();
        }
        let _shared = FORK_STATE.read();
        // SAFETY: we own the region, and forget the pointer once it is freed.
        sys::returned(unsafe { sys::ibv_dereg_mr(raw.as_ptr()) }).map_err(|errno| {
            self.domain.context().refused(format_args!("deregister {}", Size(self.remote.len)), errno)
        })?;
        self.raw = None;
        self.claim = None;
        Ok(())
    }

    /// Releases the region for good, and tells whether its memory may be freed.
    pub(super) fn release_or_leak(&mut self) -> bool {
        // A forked child must not remove the keys, since they are its parent's.
        if self.domain.context().process().is_current() {
            let Err(error) = self.release() else { return true };
            log_leak(format_args!("{error}"));
        }
        self.raw = None;
        std::mem::forget((self.domain.clone(), self.claim.take()));
        false
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        self.release_or_leak();
    }
}
