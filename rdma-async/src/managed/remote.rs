//! The peer's memory, on lease to us.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdma_core_safe::{Access, Buffer, Failed, Result, Span};

use super::engine::{Answer, Lease, Topic};
use super::handle::Handle;
use super::memory::Verb;
use super::operation::{Operation, Target};
use super::protocol::Frame;
use super::session::Session;
use super::waiting::Wait;
use super::writing::Writing;
use crate::Data;
use crate::time::Deadline;

/// Memory that the peer has lent to us, for a term. Dropping it releases it.
///
/// Each operation works on the bytes from `offset`. One that is out of bounds, lacks its right or
/// comes after the term fails here, and the connection lives on. One that reaches the peer after it
/// has revoked the key fails the whole connection, so [`renew`](Self::renew) in good time. The term is
/// checked as each part of an operation is posted, so a long one can fail with some of its bytes moved.
///
/// Cancelling an operation is as for [`Writing`].
pub struct RemoteMemory {
    session: Handle,
    lease: Arc<Lease>,
    handed_back: bool,
}

impl RemoteMemory {
    pub(super) fn new(session: Handle, lease: Arc<Lease>) -> Self {
        Self { session, lease, handed_back: false }
    }

    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.lease.grant.region.len()
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Our rights.
    pub fn access(&self) -> Access {
        self.lease.grant.access
    }

    /// How much longer we may use it. That ends an eighth of the term early, or a second if less, to
    /// leave time for operations under way.
    pub fn remaining(&self) -> Duration {
        self.lease.remaining(Instant::now())
    }

    /// Fills the selected bytes of `buffer`.
    pub async fn read(&self, buffer: Buffer, offset: u64) -> Result<Buffer, Failed<Option<Buffer>>> {
        Operation::read(&self.session, buffer, self.at(offset)).await
    }

    /// Fills a [`Span`] or a whole [`Region`](crate::Region).
    pub async fn read_into<'a>(&self, span: impl Into<Span<'a>>, offset: u64) -> Result<()> {
        Operation::read_into(&self.session, span.into(), self.at(offset)).await
    }

    /// Writes `data`. See [`Writing::immediate`] for telling the peer.
    pub fn write<'a, D: Data<'a>>(&'a self, data: D, offset: u64) -> Writing<'a, D::Returned> {
        Writing::new(Operation::write(&self.session, data.into_parts(), self.at(offset)))
    }

    /// Replaces the `u64` at `offset`, which must be aligned to 8, with `new` if it equals `expected`.
    /// Returns the earlier value either way.
    pub async fn compare_and_swap(&self, offset: u64, expected: u64, new: u64) -> Result<u64> {
        Operation::atomic(&self.session, Verb::CompareAndSwap { expected, new }, self.at(offset)).await
    }

    /// Adds to the `u64` at `offset`, which must be aligned to 8, and returns the earlier value.
    pub async fn fetch_and_add(&self, offset: u64, addend: u64) -> Result<u64> {
        Operation::atomic(&self.session, Verb::FetchAndAdd(addend), self.at(offset)).await
    }

    /// Starts the term again. Fails with [`Expired`](crate::ErrorKind::Expired) if the owner has ended it.
    ///
    /// If this is cancelled, the term may or may not be renewed.
    pub async fn renew(&self) -> Result<()> {
        let lease = self.lease.grant.lease;
        ask(&self.session, "renew a lease", |request| Frame::Renew { request, lease }).await.map(drop)
    }

    /// Gives it back, so that its owner receives it as local memory, after all our earlier operations.
    ///
    /// If the term or the connection has ended, this fails and only releases it. It does not wait for
    /// the owner; [`close`](super::Connection::close) does.
    pub fn hand_back(mut self) -> Result<()> {
        self.session.update(|engine, _| engine.or_failure(None)).unwrap_or(Ok(()))?;
        self.lease.check(Access::empty(), Instant::now())?;
        self.handed_back = true;
        Ok(())
    }

    fn at(&self, offset: u64) -> Target<'_> {
        Target { region: self.lease.grant.region.slice(offset..), lease: Some(&self.lease) }
    }
}

/// Puts a request to the peer, and waits for its answer up to the connection's timeout.
pub(super) async fn ask(session: &Session, step: &'static str, frame: impl Fn(u16) -> Frame) -> Answer {
    struct Asked<'a>(&'a Session, Option<usize>);

    impl Drop for Asked<'_> {
        fn drop(&mut self) {
            if let Some(key) = self.1 {
                self.0.update_on_drop(|engine, _| engine.abandon_request(key));
            }
        }
    }

    let mut asked = Asked(session, None);
    let answer = Wait::new(session, Topic::Other).until(|engine, shell| {
        asked.1 = asked.1.or_else(|| engine.ask(shell, &frame));
        let answer = asked.1.and_then(|key| engine.take_answer(key)).inspect(|_| asked.1 = None);
        engine.or_failure(answer).map(Result::flatten)
    });
    Deadline::after(session.options.raw.timeout).limit(step, answer).await
}

impl fmt::Debug for RemoteMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteMemory").field("len", &self.len()).field("access", &self.access()).finish()
    }
}

impl Drop for RemoteMemory {
    fn drop(&mut self) {
        self.session.update_on_drop(|engine, _| engine.release(&self.lease, self.handed_back));
    }
}
