//! Memory windows.

use std::ffi::c_void;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::access::Access;
use super::exposed::{Exposed, Exposure};
use super::remote::RemoteKey;
use crate::device::ProtectionDomain;
use crate::error::{Error, ErrorKind, Result, destroyed};
use crate::sys;

/// The two kinds of [`MemoryWindow`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_mw_type")]
#[non_exhaustive]
pub enum WindowKind {
    /// Usable through any queue pair of the domain. Binding it again, or to an empty range, ends
    /// the earlier key.
    Type1,
    /// Usable only through the queue pair that bound it. Either end must invalidate its key before
    /// it is bound again.
    Type2,
}

/// A second key to a part of [`Exposed`] memory, which is bound and invalidated without a system call.
///
/// Bind it with [`QueuePair::bind_window`](crate::QueuePair::bind_window). Clones share it, and its
/// key ends with the last of them. Soft-RoCE does not enforce a window's bounds, only its memory's.
#[derive(Clone)]
#[doc(alias = "ibv_mw")]
pub struct MemoryWindow(Arc<Inner>);

struct Inner {
    raw: NonNull<sys::ibv_mw>,
    kind: WindowKind,
    /// The latest key. Its lock also covers the `rkey` field, which a type 1 bind writes.
    key: Mutex<RemoteKey>,
    memory: Arc<Exposure>,
}

// SAFETY: libibverbs calls are thread-safe, and `key` guards the one field that changes.
unsafe impl Send for Inner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Inner {}

impl MemoryWindow {
    /// Allocates an unbound window on `memory`, which needs [`Access::BIND_WINDOW`].
    #[doc(alias = "ibv_alloc_mw")]
    pub fn new(memory: &Exposed, kind: WindowKind) -> Result<Self> {
        if !memory.0.access.contains(Access::BIND_WINDOW) {
            return Err(Error::invalid("cannot make a window: expose the memory with Access::BIND_WINDOW"));
        }
        let domain = memory.0.region.domain();
        let (name, device) = (domain.context().name(), domain.context().attributes());
        let (code, supported) = match kind {
            WindowKind::Type1 => (sys::ibv_mw_type::IBV_MW_TYPE_1, device.type_1_windows),
            WindowKind::Type2 => (sys::ibv_mw_type::IBV_MW_TYPE_2, device.type_2_windows),
        };
        if !supported {
            let message = format_args!("cannot allocate a type {code} window: unsupported by {name}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // SAFETY: the domain is alive.
        let raw = sys::pointer(|| unsafe { sys::operation!(domain.raw(), alloc_mw(code)) })
            .map_err(|errno| Error::os(format_args!("allocate a type {code} window on {name}"), errno))?;
        // SAFETY: the window was just created, and nobody else has it.
        let key = Mutex::new(RemoteKey(unsafe { raw.as_ref() }.rkey));
        Ok(Self(Arc::new(Inner { raw, kind, key, memory: memory.0.clone() })))
    }

    /// The window's kind.
    pub fn kind(&self) -> WindowKind {
        self.0.kind
    }

    /// The `ibv_mw` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw.as_ptr().cast()
    }

    pub(crate) fn domain(&self) -> &ProtectionDomain {
        self.0.memory.region.domain()
    }

    pub(crate) fn memory(&self) -> &super::region::MemoryRegion {
        &self.0.memory.region
    }

    pub(crate) fn lock_key(&self) -> MutexGuard<'_, RemoteKey> {
        self.0.key.lock()
    }
}

impl fmt::Debug for MemoryWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryWindow").field(&self.kind()).finish()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: every posted bind holds a handle, so none is left.
        let result = sys::returned(unsafe { sys::operation!(self.raw.as_ptr(), dealloc_mw()) });
        if !destroyed("memory window", result) {
            std::mem::forget(self.memory.clone());
        }
    }
}
