//! Thread domains, in which a provider takes no locks.

use std::ptr::NonNull;

use super::domain::ProtectionDomain;
use crate::error::{Error, Result};
use crate::sys::{self, extended as raw};

/// A thread domain, and the parent domain that joins it to a protection domain.
///
/// Whoever makes queues in it must see to it that only one thread at a time uses any of them.
#[derive(Debug)]
pub(crate) struct ThreadDomain {
    threads: NonNull<raw::ibv_td>,
    /// It is `None` only while `new` runs.
    parent: Option<NonNull<sys::ibv_pd>>,
    domain: ProtectionDomain,
}

impl ThreadDomain {
    pub(crate) fn new(domain: &ProtectionDomain) -> Result<Self> {
        let context = domain.context();
        let step = "allocate a thread domain";
        let verbs = context.extended_verbs();
        let (Some(allocate), Some(_), Some(join)) =
            (verbs.alloc_td, verbs.dealloc_td, verbs.alloc_parent_domain)
        else {
            return Err(context.lacks(step));
        };
        // SAFETY: the context is open, and the settings are valid for the call.
        let threads =
            sys::pointer(|| unsafe { allocate(context.raw(), &mut raw::ibv_td_init_attr { comp_mask: 0 }) })
                .map_err(|errno| context.refused(step, errno))?;
        let mut this = Self { threads, parent: None, domain: domain.clone() };

        let mut settings: raw::ibv_parent_domain_init_attr = sys::zeroed();
        settings.pd = domain.raw();
        settings.td = threads.as_ptr();
        // SAFETY: both domains are alive and of this context.
        let parent = sys::pointer(|| unsafe { join(context.raw(), &mut settings) });
        this.parent = Some(parent.map_err(|errno| context.refused(step, errno))?);
        Ok(this)
    }

    /// The parent domain, which is passed in place of the protection domain when a queue is created.
    pub(crate) fn parent(&self) -> *mut sys::ibv_pd {
        self.parent.expect("`new` has set it").as_ptr()
    }

    /// As [`parent`](Self::parent), if `domain` is its own.
    pub(crate) fn standing_for(&self, domain: &ProtectionDomain) -> Result<*mut sys::ibv_pd> {
        if domain.id() != self.domain.id() {
            return Err(Error::invalid(
                "cannot create a queue: its completion queue's thread domain is of another protection domain",
            ));
        }
        Ok(self.parent())
    }
}

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        let context = self.domain.context();
        let free = context.extended_verbs().dealloc_td.expect("`new` has seen it");
        // SAFETY: its owner has destroyed every queue in it, and the parent goes before the thread domain.
        let destroy = || unsafe {
            self.parent.map_or(Ok(()), |parent| sys::returned(sys::ibv_dealloc_pd(parent.as_ptr())))?;
            sys::returned(free(self.threads.as_ptr()))
        };
        if !context.process().destroys("thread domain", destroy) {
            std::mem::forget(self.domain.clone());
        }
    }
}
