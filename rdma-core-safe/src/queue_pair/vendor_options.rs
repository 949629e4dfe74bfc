//! The options that two queue pairs of one vendor agree on as they connect, which InfiniBand calls ECE.
//!
//! The client offers all that it has. The server's device keeps those that it has too, and the client takes the answer.

use nix::errno::Errno;

use super::handle::{Inner, QueuePair};
use crate::sys;

impl<T, S> QueuePair<T, S> {
    /// What it can offer, or once it has taken the peer's, what it has kept of those.
    pub(crate) fn vendor_options(&self) -> Option<sys::ibv_ece> {
        self.0.check_process().ok()?;
        let _control = self.0.control.lock();
        self.0.vendor_options()
    }
}

impl<T> Inner<T> {
    /// The caller holds `control`, since a modification writes them.
    fn vendor_options(&self) -> Option<sys::ibv_ece> {
        let mut own: sys::ibv_ece = sys::zeroed();
        // SAFETY: the queue pair is alive, and the output is valid for the call.
        sys::returned(unsafe { sys::ibv_query_ece(self.raw.as_ptr(), &mut own) }).ok().map(|()| own)
    }

    /// Makes the next edge apply the peer's options. Another vendor's mean nothing. The caller holds `control`.
    pub(super) fn take_vendor_options(&self, peer: sys::ibv_ece) -> Result<(), Errno> {
        let Some(mut agreed) = self.vendor_options() else { return Ok(()) };
        agreed.options = if peer.vendor_id == agreed.vendor_id { peer.options } else { 0 };
        // SAFETY: the queue pair is alive, and the options are valid for the call.
        match sys::returned(unsafe { sys::ibv_set_ece(self.raw.as_ptr(), &mut agreed) }) {
            // mlx5 answers a query even where its firmware has no such options.
            Err(Errno::EOPNOTSUPP) => Ok(()),
            result => result,
        }
    }
}
