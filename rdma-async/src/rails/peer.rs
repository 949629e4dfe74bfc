//! The program's handle on a peer.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_lite::future::yield_now;

use super::descriptor::Descriptor;
use super::handles::{Expected, Owner, Transfer};
use super::memory::Memory;
use super::plan::{Plan, Verb};
use super::session::Session;
use super::state::State;
use super::stats::RailStats;
use crate::{Error, ErrorKind, PageLayout, Result};

/// All the rails to one other program. Clones share it, and any number of tasks may use it at once.
///
/// Transfers that are under way together may land in any order, so keep them off each other's ranges. Messages and notices
/// arrive in the order of their first poll, each once all the transfers before it have ended. Those may have failed, so a
/// notice vouches only for its own transfer.
///
/// Dropping the last clone and the last handle on a transfer [closes](Self::close) it in the background.
#[derive(Clone)]
pub struct Peer(pub(super) Arc<Owner>);

impl Peer {
    pub(super) fn new(session: Arc<Session>, acceptors: Option<Arc<dyn Send + Sync>>) -> Self {
        Self(Arc::new(Owner { session, _acceptors: acceptors, receives: 0.into() }))
    }

    /// Writes all of `local` to the start of `remote`.
    pub fn write(&self, local: &Memory, remote: &Descriptor) -> Transfer {
        self.write_batch(local, remote, [(0..local.len(), 0)])
    }

    /// Fills all of `local` from the start of `remote`.
    pub fn read(&self, local: &Memory, remote: &Descriptor) -> Transfer {
        self.read_batch(local, remote, [(0..local.len(), 0)])
    }

    /// Writes each range of `local` to its offset in `remote`.
    pub fn write_batch(
        &self,
        local: &Memory,
        remote: &Descriptor,
        ranges: impl IntoIterator<Item = (Range<usize>, u64)>,
    ) -> Transfer {
        self.transfer(Plan::of_ranges(Verb::Write, local, remote, ranges.into_iter()))
    }

    /// Fills each range of `local` from its offset in `remote`.
    pub fn read_batch(
        &self,
        local: &Memory,
        remote: &Descriptor,
        ranges: impl IntoIterator<Item = (Range<usize>, u64)>,
    ) -> Transfer {
        self.transfer(Plan::of_ranges(Verb::Read, local, remote, ranges.into_iter()))
    }

    /// Writes page `local_pages[i]` of `local` to page `remote_pages[i]` of `remote`, for every `i`.
    ///
    /// `layout` is the length of a page, or a [`PageLayout`] with a stride for each end.
    pub fn write_pages(
        &self,
        layout: impl Into<PageLayout>,
        local: &Memory,
        local_pages: &[u32],
        remote: &Descriptor,
        remote_pages: &[u32],
    ) -> Transfer {
        self.transfer(Plan::of_pages(
            Verb::Write,
            layout.into(),
            (local, local_pages),
            (remote, remote_pages),
        ))
    }

    /// As [`write_pages`](Self::write_pages), but reads the remote pages into the local ones.
    pub fn read_pages(
        &self,
        layout: impl Into<PageLayout>,
        local: &Memory,
        local_pages: &[u32],
        remote: &Descriptor,
        remote_pages: &[u32],
    ) -> Transfer {
        self.transfer(Plan::of_pages(Verb::Read, layout.into(), (local, local_pages), (remote, remote_pages)))
    }

    fn transfer(&self, plan: Result<Plan>) -> Transfer {
        let session = &self.0.session;
        let check = |plan: Plan| {
            let keys = &plan.remote.keys;
            if !Arc::ptr_eq(&plan.local.registered.nics, &session.nics) {
                let message = "cannot start a transfer: the memory is registered with other rails";
                Err(Error::from_static(ErrorKind::InvalidInput, message))
            } else if keys.incarnation != session.theirs.incarnation || keys.nics != session.theirs.nics.len()
            {
                let message = "cannot start a transfer: the descriptor is another peer's, or from before this one restarted";
                Err(Error::from_static(ErrorKind::PermissionDenied, message))
            } else {
                Ok(Some(plan))
            }
        };
        Transfer::new(&self.0, plan.and_then(check))
    }

    /// Makes our handle on a transfer that the peer is to make. Give the peer its [ticket](Expected::ticket).
    ///
    /// It fails if 65,536 are expected already, or the peer has ended.
    pub fn expect(&self) -> Result<Expected> {
        Expected::new(&self.0)
    }

    /// Sends a message of up to 1 MiB, and finishes once the peer has it. It waits while the peer has 1 MiB unread.
    ///
    /// # Cancel safety
    ///
    /// If it is dropped, the message arrives whole or not at all.
    pub fn send<M: AsRef<[u8]>>(
        &self,
        message: M,
    ) -> impl Future<Output = Result<()>> + Send + Unpin + use<M> {
        Transfer::new(&self.0, Ok(None)).notice(message)
    }

    /// Receives the next message, or the notice of a transfer that had no ticket. After the last, it says why the peer
    /// has [ended](Self::closed).
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no message.
    pub async fn recv(&self) -> Result<Vec<u8>> {
        // A loop that always finds a message would otherwise never yield.
        if self.0.receives.fetch_add(1, Relaxed) % 128 == 127 {
            yield_now().await;
        }
        self.0.session.until(State::next_message).await
    }

    /// Tells the peer, and fences every rail. What is unfinished fails with [`Closed`](ErrorKind::Closed) at both ends.
    ///
    /// Once this has returned Ok, nothing of the peer's can land or be read, though it is dead or its packets are late. It
    /// waits for the peer no longer than for a [stalled](super::Options::stall_timeout) rail.
    ///
    /// # Errors
    ///
    /// Only those of [`Connection::fence`](crate::Connection::fence).
    pub async fn close(&self) -> Result<()> {
        self.0.session.update(State::close);
        self.0.session.until(|state| state.ending().map(|_| state.unfenced.clone().map_or(Ok(()), Err))).await
    }

    /// Waits until the peer has ended and every rail is fenced, and returns why.
    ///
    /// [`Closed`](ErrorKind::Closed) means that one end closed it. A peer that has died or is out of reach gives
    /// [`Disconnected`](ErrorKind::Disconnected) or [`Unreachable`](ErrorKind::Unreachable). If our device has
    /// refused to fence, it is that error.
    pub async fn closed(&self) -> Error {
        self.0
            .session
            .until(|state| state.ending().map(|cause| state.unfenced.clone().unwrap_or(cause)))
            .await
    }

    /// The number of the peer's [`Rails`](super::Rails). It is another after a restart.
    pub fn incarnation(&self) -> u64 {
        self.0.session.theirs.incarnation
    }

    /// Each rail's state and bytes, in the order of our NICs.
    pub fn stats(&self) -> Vec<RailStats> {
        self.0.session.update(|state| state.stats.values().cloned().collect())
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.0.session.theirs.nics).finish()
    }
}
