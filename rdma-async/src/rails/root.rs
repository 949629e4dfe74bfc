//! The program's handle on its NICs.

use std::fmt;
use std::sync::Arc;

use super::dialer;
use super::listener::Listener;
use super::memory::Memory;
use super::nics::Nics;
use super::options::Options;
use super::peer::Peer;
use super::session::Sessions;
use crate::verbs::ProtectionDomain;
use crate::{Result, Span, ToSocketAddrs};

/// Some of this machine's NICs, opened as one. Clones share them.
///
/// **All their peers share their memory**: a peer that learns or guesses a descriptor reaches that memory. Open other
/// `Rails` for peers that must be kept apart.
#[derive(Clone)]
pub struct Rails {
    sessions: Arc<Sessions>,
    domain: ProtectionDomain,
}

impl Rails {
    /// Opens every NIC that has an active port with an address. This blocks, so in async code use [`unblock`](crate::unblock).
    pub fn open() -> Result<Self> {
        Self::open_with(&Options::new())
    }

    /// As [`open`](Self::open), with these options.
    pub fn open_with(options: &Options) -> Result<Self> {
        let nics = Nics::open(options)?;
        // Soft-iWARP must be kept from the heap's pages, which is decided by the device that a region is made for.
        let contexts = nics.list.iter().map(|nic| nic.resources.context());
        let context =
            contexts.max_by_key(|context| context.quirks().outlasts_keys()).expect("there is a NIC");
        Ok(Self { domain: ProtectionDomain::deferred(context)?, sessions: Sessions::start(nics)?.into() })
    }

    /// The domain in which to make a [`Region`](crate::Region) for [`register`](Self::register), by any of its ways. It is
    /// [deferred](ProtectionDomain::deferred), so the region may have any size, and locks no memory by itself.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    /// Registers a region's memory, or a span of it, with every NIC, with the region's rights, and in parts if a device needs that. Keep the
    /// region to read and write the memory, or to take it back.
    ///
    /// This blocks, and the memory counts against the locked-memory limit once for each NIC.
    pub fn register<'a>(&self, memory: impl Into<Span<'a>>) -> Result<Memory> {
        Memory::register(&self.sessions.nics, memory.into())
    }

    /// Listens on one address, which may be a wildcard. The rails connect to a free port on every NIC, which clients are told.
    pub async fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        Listener::bind(&self.sessions, address).await
    }

    /// Connects to a listener, and returns once one rail is up. The others follow in the background.
    ///
    /// # Cancel safety
    ///
    /// Dropping it abandons the attempt. The server may still accept a peer, which is then closed.
    pub async fn connect(&self, address: impl ToSocketAddrs) -> Result<Peer> {
        dialer::connect(&self.sessions, address).await
    }

    /// The names of its NICs.
    pub fn devices(&self) -> impl Iterator<Item = &str> {
        self.sessions.nics.list.iter().map(|nic| nic.name())
    }

    /// A random number by which peers tell these rails from those of an earlier run.
    pub fn incarnation(&self) -> u64 {
        self.sessions.nics.incarnation
    }
}

impl fmt::Debug for Rails {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Rails").field(&Vec::from_iter(self.devices())).finish()
    }
}
