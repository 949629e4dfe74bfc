//! Protection domains.

use std::ffi::c_void;
use std::hash::{Hash, Hasher};
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::context::Context;
use crate::error::Result;
use crate::sys;

/// The scope of memory keys: a queue pair, and its peer, reach only memory of the same domain.
///
/// Clones share it, and are equal.
#[derive(Clone, Debug)]
#[doc(alias = "ibv_pd", alias = "PD")]
pub struct ProtectionDomain(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    raw: NonNull<sys::ibv_pd>,
    context: Context,
    /// See `memory/rights.rs`.
    claims: Mutex<[isize; 3]>,
    is_deferred: bool,
}

// SAFETY: libibverbs calls are thread-safe.
unsafe impl Send for Inner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Inner {}

impl ProtectionDomain {
    /// Allocates a domain on the device.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn new(context: &Context) -> Result<Self> {
        Self::allocate(context, false)
    }

    /// Allocates a domain that registers nothing, for memory that is to be registered in parts or on other devices.
    ///
    /// A [`Region`](crate::Region) of it owns its memory as any other does, but locks none and has no keys, so it may be
    /// longer than the device's largest registration. Its [spans](crate::Span::register_at_fresh_address) can be
    /// registered in other domains. No queue pair can be made in it.
    pub fn deferred(context: &Context) -> Result<Self> {
        Self::allocate(context, true)
    }

    fn allocate(context: &Context, is_deferred: bool) -> Result<Self> {
        context.process().check()?;
        // SAFETY: the context is open.
        let raw = sys::pointer(|| unsafe { sys::ibv_alloc_pd(context.raw()) })
            .map_err(|errno| context.refused("allocate a protection domain", errno))?;
        Ok(Self(Arc::new(Inner { raw, context: context.clone(), claims: Mutex::default(), is_deferred })))
    }

    /// The device.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The `ibv_pd` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_pd {
        self.0.raw.as_ptr()
    }

    pub(crate) fn is_deferred(&self) -> bool {
        self.0.is_deferred
    }

    pub(crate) fn claims(&self) -> MutexGuard<'_, [isize; 3]> {
        self.0.claims.lock()
    }

    /// A number that tells live domains apart.
    #[inline]
    pub(crate) fn id(&self) -> usize {
        self.0.raw.addr().get()
    }
}

impl PartialEq for ProtectionDomain {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for ProtectionDomain {}

impl Hash for ProtectionDomain {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: every child holds a handle, so none is left.
        let destroy = || sys::returned(unsafe { sys::ibv_dealloc_pd(self.raw.as_ptr()) });
        if !self.context.process().destroys("protection domain", destroy) {
            std::mem::forget(self.context.clone());
        }
    }
}
