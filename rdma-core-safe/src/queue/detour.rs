//! All that lies between a send ring and its device, where that is more than one call of `ibv_post_send`.
//!
//! An ordinary queue pair on an InfiniBand or RoCE NIC has none of this, and only tests that it has none.

use super::extended_posting::Poster;
use super::sinks::Sinks;
use crate::device::ProtectionDomain;
use crate::soft::{Canary, Statuses};
use crate::sys;

#[derive(Default)]
pub(super) struct Detour {
    /// Set if the queue pair has extended verbs.
    pub(super) extended: Option<Poster>,
    /// Set on iWARP.
    pub(super) sinks: Option<Sinks>,
    /// Set if the device's word on a READ cannot be trusted.
    pub(super) canary: Option<Canary>,
    /// Set if the device completes requests out of order.
    pub(super) statuses: Option<Statuses>,
}

impl Detour {
    /// The one that the device needs, if any, for a ring of so many `slots`.
    pub(super) fn of_device(domain: &ProtectionDomain, slots: usize, has_proofs: bool) -> Option<Box<Self>> {
        let quirks = domain.context().quirks();
        let detour = Self {
            extended: None,
            sinks: quirks.registers_read_destinations().then(|| Sinks::new(domain, slots)),
            canary: has_proofs.then(Canary::new),
            statuses: quirks.completes_out_of_order.then(|| Statuses::new(slots)),
        };
        (detour.sinks.is_some() || detour.canary.is_some() || detour.statuses.is_some())
            .then(|| detour.into())
    }

    /// Does what `ibv_post_send` does. `has_canary` tells whether the READ with an id has a secret word in its buffer.
    ///
    /// # Safety
    ///
    /// The queue pair is alive and is this detour's, nothing else posts on it, and `first` heads a staged chain.
    pub(super) unsafe fn post(
        &self,
        queue_pair: *mut sys::ibv_qp,
        first: *mut sys::ibv_send_wr,
        bad: &mut *mut sys::ibv_send_wr,
        has_canary: impl Fn(u64) -> bool,
    ) -> i32 {
        // SAFETY: the caller's promise.
        let post = |bad: &mut _| unsafe {
            match &self.extended {
                Some(poster) => poster.post(queue_pair, first, bad),
                None => sys::operation!(queue_pair, post_send(first, bad)),
            }
        };
        match self.canary {
            // SAFETY: the caller's promise, and a ring with a canary has asked the device for the proofs' places.
            Some(_) => unsafe { Canary::post_with_proofs(first, bad, has_canary, post) },
            None => post(bad),
        }
    }
}
