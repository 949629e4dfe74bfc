//! Attaching UD queue pairs to multicast groups.

use super::handle::QueuePair;
use crate::address::{Endpoint, Path};
use crate::error::Result;
use crate::sys;
use crate::transport::Ud;

impl<S> QueuePair<Ud, S> {
    /// Delivers a group's datagrams to this queue pair, until it detaches or is dropped.
    ///
    /// The network must also route the group to this port, which
    /// [`cm::Id::join_multicast`](crate::cm::Id::join_multicast) arranges.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach_multicast(&self, group: &Endpoint) -> Result<()> {
        self.0.check_process()?;
        let Path { gid, lid, .. } = group.path;
        let mut control = self.0.control.lock();
        if !control.groups.contains(&(gid, lid)) {
            // SAFETY: the queue pair is alive, and the GID is valid for the call.
            sys::returned(unsafe { sys::ibv_attach_mcast(self.raw(), &gid.to_raw(), lid.0) }).map_err(
                |errno| {
                    self.0
                        .context()
                        .refused(format_args!("attach QP {} to group {gid}", self.0.number), errno)
                },
            )?;
            control.groups.push((gid, lid));
        }
        Ok(())
    }

    /// Stops delivering a group's datagrams.
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach_multicast(&self, group: &Endpoint) -> Result<()> {
        self.0.check_process()?;
        let Path { gid, lid, .. } = group.path;
        let mut control = self.0.control.lock();
        // SAFETY: the queue pair is alive, and the GID is valid for the call.
        sys::returned(unsafe { sys::ibv_detach_mcast(self.raw(), &gid.to_raw(), lid.0) }).map_err(
            |errno| {
                self.0.context().refused(format_args!("detach QP {} from group {gid}", self.0.number), errno)
            },
        )?;
        control.groups.retain(|&attached| attached != (gid, lid));
        Ok(())
    }
}
