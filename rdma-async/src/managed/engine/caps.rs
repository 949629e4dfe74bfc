//! The limits on how much of our memory the peer can have on lease, or make us keep.

use std::alloc::Layout;

use rdma_core_safe::{Access, Error, ErrorKind, Result};

use super::settings::Settings;
use crate::managed::wire::Refusal;

/// A number of leases, and their bytes.
#[derive(Default)]
struct Tally {
    leases: usize,
    bytes: usize,
}

pub(crate) struct Caps {
    /// How many leases the peer holds or has been promised.
    borrowed: usize,
    /// What it has asked for, and has neither released nor had taken by the program.
    requested: Tally,
    /// The buffers that it has handed back after their `Loan` had gone.
    unclaimed: Tally,
    settings: Settings,
}

impl Caps {
    pub(crate) fn new(settings: Settings) -> Self {
        Self { borrowed: 0, requested: Tally::default(), unclaimed: Tally::default(), settings }
    }

    /// How many more leases the peer can hold.
    pub(crate) fn room(&self) -> usize {
        usize::from(self.settings.peer.max_leases) - self.borrowed
    }

    pub(crate) fn on_borrowed(&mut self) {
        self.borrowed += 1;
    }

    pub(crate) fn on_released(&mut self) {
        self.borrowed -= 1;
    }

    /// Counts a request that is within the limits as borrowed. Returns what to allocate, and the bytes that are charged for it.
    pub(crate) fn charge(
        &mut self,
        len: u64,
        align_log2: u8,
        access: Access,
    ) -> Result<(Layout, usize), Refusal> {
        if !(self.settings.max_requested_access & self.settings.access).contains(access) {
            return Err(Refusal::Rights);
        }
        let align = 1usize.checked_shl(align_log2.into()).ok_or(Refusal::Bytes)?;
        let layout = usize::try_from(len).ok().and_then(|len| Layout::from_size_align(len, align).ok());
        let layout = layout.ok_or(Refusal::Bytes)?;
        // The pool pads for any alignment above its own.
        let charge = layout.size().saturating_add(align.saturating_sub(64));
        if len == 0 || charge > self.settings.max_requested_bytes - self.requested.bytes {
            return Err(Refusal::Bytes);
        }
        if self.room() == 0 || self.requested.leases == self.settings.own.max_leases.into() {
            return Err(Refusal::Leases);
        }
        self.requested.bytes += charge;
        self.requested.leases += 1;
        self.borrowed += 1;
        Ok((layout, charge))
    }

    pub(crate) fn discharge(&mut self, charge: Option<usize>) {
        if let Some(bytes) = charge {
            self.requested.bytes -= bytes;
            self.requested.leases -= 1;
        }
    }

    /// Nobody can claim the memory of a lease that has expired, so its bytes count no more. The lease counts until its release.
    pub(crate) fn on_expired(&mut self, charge: &mut Option<usize>) {
        self.requested.bytes -= charge.as_mut().map_or(0, std::mem::take);
    }

    pub(crate) fn on_unclaimed(&mut self, len: usize) {
        self.unclaimed.leases += 1;
        self.unclaimed.bytes += len;
    }

    pub(crate) fn on_claimed(&mut self, len: usize) {
        self.unclaimed.leases -= 1;
        self.unclaimed.bytes -= len;
    }

    /// Fails if so much is unclaimed that no further buffer may be lent.
    pub(crate) fn check_unclaimed(&self) -> Result<()> {
        let Tally { leases, bytes } = self.unclaimed;
        if leases == 0
            || leases < self.settings.own.max_leases.into() && bytes < self.settings.max_requested_bytes
        {
            return Ok(());
        }
        let message = format_args!(
            "cannot lend a buffer: {leases} that were handed back wait for `recv_handed_back`; take those, or keep each `Loan`"
        );
        Err(Error::new(ErrorKind::LimitExceeded, message))
    }
}
