//! The peer's memory, on lease to us.

use std::alloc::Layout;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Access, Buffer, Error, ErrorKind, RemoteRegion, Result, Span};

use super::closer::Closer;
use super::connection::Connection;
use super::engine::End;
use super::session::Question;
use crate::driver::Pending;
use crate::time::Deadline;
use crate::{Data, Transfer};

impl Connection {
    /// Receives the next memory that the peer [lends](Self::lend).
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no lease.
    pub async fn recv_lent(&self) -> Result<RemoteMemory> {
        let slot = self.handle.news(|session| session.take_offered()).await?;
        Ok(RemoteMemory::new(BorrowerHold { handle: self.handle.clone(), slot, handed_back: false }))
    }

    /// Asks the peer to allocate `len` zeroed bytes, aligned to 64, and to lend them with these rights.
    ///
    /// The peer's library answers by itself, within its caps. The wait is limited by the
    /// [timeout](crate::Options::timeout).
    ///
    /// # Cancel safety
    ///
    /// Memory that is granted after it was dropped is released.
    pub async fn request_memory(&self, len: usize, access: Access) -> Result<RemoteMemory> {
        self.request(len, 1, access).await
    }

    /// As [`request_memory`](Self::request_memory), with this size and alignment.
    pub async fn request_layout(&self, layout: Layout, access: Access) -> Result<RemoteMemory> {
        self.request(layout.size(), layout.align(), access).await
    }

    async fn request(&self, len: usize, align: usize, access: Access) -> Result<RemoteMemory> {
        if len == 0 {
            return Err(Error::from_static(ErrorKind::InvalidInput, "cannot ask for 0 bytes of memory"));
        }
        let slot = self.handle.try_update(|session, _| session.borrower.add_slot())?;
        let lease = BorrowerHold { handle: self.handle.clone(), slot, handed_back: false };
        let question = Question::Memory {
            len: len as u64,
            align_log2: align.ilog2() as u8,
            access: access & Access::REMOTE,
        };
        lease.ask("get memory from the peer", question).await?;
        Ok(RemoteMemory::new(lease))
    }
}

/// The borrower's hold on a lease, which it may not have been granted yet. Dropping it releases that.
struct BorrowerHold {
    handle: Arc<Closer>,
    slot: u32,
    handed_back: bool,
}

impl BorrowerHold {
    /// Puts a question to the owner, and waits for its answer up to the connection's timeout.
    async fn ask(&self, step: &'static str, question: Question) -> Result<()> {
        let queue = &self.handle.raw.queue;
        let answer = async {
            let key = self.handle.try_update(|session, io| {
                session.check_before(io, End::Closed).map(|()| session.borrower.ask(io, self.slot, question))
            })??;
            Pending::of(&queue.handle, key).await?;
            Ok(())
        };
        Deadline::after(queue.timeout).limit(step, answer).await.map_err(|error| queue.locate(error))
    }
}

impl Drop for BorrowerHold {
    fn drop(&mut self) {
        let _ = self.handle.try_update(|session, _| session.release(self.slot, self.handed_back));
    }
}

/// Memory that the peer has lent to us. Dropping it releases it.
///
/// Each operation works on the bytes from `offset`, and is otherwise as [on the connection](Connection::write). One that is
/// out of bounds or lacks its right fails here, and the connection lives on. So does one that comes after the owner has
/// recalled the lease, with [`Expired`](ErrorKind::Expired). A long one can then fail with some of its bytes moved.
///
/// If the owner has set a [term](super::Options::lease_term), it removes the key when that runs out. An operation that reaches
/// it after that fails the whole connection, so [`renew`](Self::renew) in good time.
pub struct RemoteMemory {
    lease: BorrowerHold,
    region: RemoteRegion,
    access: Access,
}

impl RemoteMemory {
    fn new(lease: BorrowerHold) -> Self {
        let grant = lease.handle.update(|session, _| session.borrower.grant(lease.slot));
        Self { lease, region: grant.region, access: grant.access }
    }

    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.region.len()
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Our rights.
    pub fn access(&self) -> Access {
        self.access
    }

    /// How much longer we may use it, which is `Duration::MAX` if it has no term. A term ends an eighth early, or a second if
    /// that is less, to leave time for operations under way.
    pub fn remaining(&self) -> Duration {
        self.lease
            .handle
            .try_update(|session, _| session.borrower.remaining(self.lease.slot))
            .unwrap_or_default()
    }

    /// Fills the selected bytes of `buffer`.
    pub fn read(&self, buffer: Buffer, offset: u64) -> Transfer<'_, Rc, Buffer> {
        self.at(offset, Access::REMOTE_READ, |raw, remote| raw.read(buffer, remote))
    }

    /// Fills a [`Span`] or a whole [`Region`](crate::Region).
    pub fn read_into<'a>(&'a self, span: impl Into<Span<'a>>, offset: u64) -> Transfer<'a, Rc, ()> {
        self.at(offset, Access::REMOTE_READ, |raw, remote| raw.read_into(span, remote))
    }

    /// Writes `data`. See [`Connection::write`] for telling the peer.
    pub fn write<'a, D: Data<'a>>(&'a self, data: D, offset: u64) -> Transfer<'a, Rc, D::Returned> {
        self.at(offset, Access::REMOTE_WRITE, |raw, remote| raw.write(data, remote))
    }

    /// Replaces the `u64` at `offset`, which must be aligned to 8, with `new` if it equals `expected`.
    /// Yields the earlier value either way.
    pub fn compare_and_swap(&self, offset: u64, expected: u64, new: u64) -> Transfer<'_, Rc, u64> {
        self.at(offset, Access::REMOTE_ATOMIC, |raw, remote| raw.compare_and_swap(remote, expected, new))
    }

    /// Adds to the `u64` at `offset`, which must be aligned to 8, and yields the earlier value.
    pub fn fetch_and_add(&self, offset: u64, addend: u64) -> Transfer<'_, Rc, u64> {
        self.at(offset, Access::REMOTE_ATOMIC, |raw, remote| raw.fetch_and_add(remote, addend))
    }

    /// Starts the term again. Fails with [`Expired`](ErrorKind::Expired) if the owner has ended the lease.
    ///
    /// If this is cancelled, the term may or may not be renewed.
    pub async fn renew(&self) -> Result<()> {
        self.lease.ask("renew a lease", Question::Renewal).await
    }

    /// Gives it back, so that its owner receives it as local memory, after all our operations on it.
    ///
    /// If the lease or the connection has ended, this fails and only releases it. It does not wait for
    /// the owner; [`close`](Connection::close) does.
    pub fn hand_back(mut self) -> Result<()> {
        let BorrowerHold { handle, slot, handed_back } = &mut self.lease;
        handle.try_update(|session, io| {
            session.check_before(io, End::Closed).and(session.borrower.check_term(*slot))
        })??;
        *handed_back = true;
        Ok(())
    }

    /// An operation from `offset` that needs `right`.
    fn at<'a, R>(
        &'a self,
        offset: u64,
        right: Access,
        verb: impl FnOnce(&'a crate::Connection, RemoteRegion) -> Transfer<'a, Rc, R>,
    ) -> Transfer<'a, Rc, R> {
        const DENIED: Error = Error::from_static(
            ErrorKind::PermissionDenied,
            "the memory was not lent with the right to do that",
        );
        let raw = &self.lease.handle.raw;
        match if self.access.contains(right) { self.region.slice(offset..) } else { Err(DENIED) } {
            Ok(remote) => verb(raw, remote).under_lease(self.lease.slot),
            Err(error) => verb(raw, RemoteRegion::default()).refused(error),
        }
    }
}

impl fmt::Debug for RemoteMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteMemory").field("len", &self.len()).field("access", &self.access()).finish()
    }
}
