//! The settings of rails.

use std::time::Duration;

use crate::verbs::PciAddress;
use crate::{Error, ErrorKind, Result};

/// A stall is counted in this many ticks. A process that is kept from running counts none, so it blames no rail for that.
pub(super) const STALL_TICKS: u32 = 4;

/// The settings of [`Rails`](super::Rails), and of all their peers.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) choice: Choice,
    pub(super) stall_timeout: Duration,
    pub(super) timeout: Duration,
    pub(super) raw: crate::Options,
}

#[derive(Clone, Debug)]
pub(super) enum Choice {
    All,
    Named(Vec<String>),
    Near(PciAddress),
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// The default settings, which use every NIC that has an active port with an address.
    pub fn new() -> Self {
        Self {
            choice: Choice::All,
            stall_timeout: Duration::from_secs(1),
            timeout: Duration::from_secs(10),
            raw: crate::Options::new(),
        }
    }

    /// Uses these devices, each of which must be active and have an address. No names mean all, as by default.
    pub fn devices(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let names = Vec::from_iter(names.into_iter().map(Into::into));
        self.choice = if names.is_empty() { Choice::All } else { Choice::Named(names) };
        self
    }

    /// Uses the active NICs among those that are [nearest](crate::verbs::devices_near_pci) to a GPU, or any PCI device.
    pub fn near(mut self, address: PciAddress) -> Self {
        self.choice = Choice::Near(address);
        self
    }

    /// How long a rail may leave its work unanswered before the others take that over. The default is 1 second.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.stall_timeout = timeout;
        self
    }

    /// How long a peer may be out of reach before it counts as gone. It is also the longest that a cancel waits for
    /// the peer. The default is 10 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Changes the options of each rail's connection, such as its type of service. Rails choose the device, the
    /// resources, the reactor, the receives and the timeout themselves, and never spin.
    pub fn raw(mut self, change: impl FnOnce(crate::Options) -> crate::Options) -> Self {
        self.raw = change(self.raw);
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        let fits = self.stall_timeout >= Duration::from_millis(1)
            && self.timeout / 2 >= self.stall_timeout
            && self.timeout <= Duration::from_secs(24 * 3600);
        let message = "the stall timeout must be at least 1 ms, and the timeout from twice that to a day";
        if fits { Ok(()) } else { Err(Error::from_static(ErrorKind::InvalidInput, message)) }
    }

    pub(super) fn tick(&self) -> Duration {
        self.stall_timeout / STALL_TICKS
    }

    pub(super) fn ticks_in(&self, time: Duration) -> u32 {
        time.div_duration_f64(self.tick()).ceil() as u32
    }

    /// The limit on one attempt to connect. It leaves time for others before the peer counts as gone.
    pub(super) fn attempt_timeout(&self) -> Duration {
        self.timeout / 3
    }
}
