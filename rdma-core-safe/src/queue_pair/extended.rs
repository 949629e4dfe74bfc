//! Creating a queue pair with extended verbs.

use std::ptr::NonNull;

use nix::errno::Errno;

use crate::device::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{self, extended as raw};
use crate::transport::Transport;
use crate::work::ExtendedVerbs;

impl ExtendedVerbs {
    /// Asks the kernel's side. Soft-RoCE's provider agrees to these verbs even if its driver lacks them.
    pub(super) fn check<T: Transport>(self, context: &Context) -> Result<()> {
        let device = context.extended_attributes();
        let lacks_flushes = !device.global_flushes && !device.persistent_flushes;
        if self != Self::default() && !T::RELIABLE {
            return Err(Error::invalid("only an RC queue pair has atomic writes and flushes"));
        } else if self.atomic_writes && !device.atomic_writes {
            return Err(context.lacks("create a queue pair with atomic writes"));
        } else if self.flushes && lacks_flushes {
            return Err(context.lacks("create a queue pair with flushes"));
        }
        Ok(())
    }

    /// The error for a provider that lacks what its device has.
    pub(super) fn unknown_to_provider(self, context: &Context) -> Error {
        let (verb, version) = if self.flushes { ("flushes", 45) } else { ("atomic writes", 44) };
        let message = format_args!(
            "cannot create a queue pair with {verb} on {}: unsupported by its provider; that takes rdma-core \
             {version} or newer",
            context.name()
        );
        context.error(ErrorKind::Unsupported, message)
    }

    /// Does what `ibv_create_qp` does.
    ///
    /// # Safety
    ///
    /// The domain and the queues in `classic` are alive, and are of this context.
    pub(super) unsafe fn create(
        self,
        context: &Context,
        domain: *mut sys::ibv_pd,
        classic: &mut sys::ibv_qp_init_attr,
    ) -> Result<NonNull<sys::ibv_qp>, Errno> {
        let create = context.extended_verbs().create_qp_ex.ok_or(Errno::EOPNOTSUPP)?;
        let mut settings: raw::ibv_qp_init_attr_ex = sys::zeroed();
        settings.send_cq = classic.send_cq;
        settings.recv_cq = classic.recv_cq;
        settings.srq = classic.srq;
        settings.cap = classic.cap;
        settings.qp_type = classic.qp_type;
        settings.pd = domain;
        settings.comp_mask = raw::IBV_QP_INIT_ATTR_PD | raw::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        let flag = |is_wanted, bit| if is_wanted { u64::from(bit) } else { 0 };
        settings.send_ops_flags = flag(self.atomic_writes, raw::IBV_QP_EX_WITH_ATOMIC_WRITE)
            | flag(self.flushes, raw::IBV_QP_EX_WITH_FLUSH);
        // SAFETY: the caller's promise, and the settings are valid for the call.
        let created = sys::pointer(|| unsafe { create(context.raw(), &mut settings) })?;
        classic.cap = settings.cap;
        Ok(created)
    }
}
