//! Lending our memory to the peer.

use std::fmt;
use std::sync::Arc;

use futures_lite::future::yield_now;
use rdma_core_safe::{Access, Buffer, Error, ErrorKind, Failed, Result, Span};

use super::closer::Closer;
use super::connection::Connection;
use super::engine::End;
use super::session::{Contents, Lent, LoanEnd, Offer, Stage};

impl Connection {
    /// Lends the selected bytes of `buffer` to the peer. It waits while the peer holds its most leases.
    ///
    /// # Cancel safety
    ///
    /// Dropping it lends nothing, and drops the buffer.
    pub async fn lend(&self, buffer: Buffer, access: Access) -> Result<Loan, Failed<Option<Buffer>>> {
        let len = buffer.len();
        let memory = Lent::new(Contents::Buffer(buffer));
        let lease = self.start_lease(&memory, access, Some(len));
        // Until the lease is dropped, the buffer is not.
        let failed = |error| Failed::new(error, memory.take_buffer().ok());
        let lease = lease.map_err(failed)?;
        lease.offer().await.map_err(failed)?;
        Ok(Loan(lease))
    }

    /// As [`lend`](Self::lend), for a [`Span`] or a whole [`Region`](crate::Region). The range gets a key of its
    /// own, so the peer reaches nothing else of the region, and the region needs no remote rights itself.
    ///
    /// For a dma-buf the kernel maps all of it for each key, so lend that once and let the peer take slices.
    pub async fn lend_region<'a>(&self, span: impl Into<Span<'a>>, access: Access) -> Result<RegionLoan> {
        let span = span.into();
        let access = access | span.region().access() & Access::RELAXED_ORDERING;
        let lease =
            self.start_lease(&Lent::new(Contents::Span(span.region().clone(), span.range())), access, None)?;
        lease.offer().await?;
        Ok(RegionLoan { lease, is_detached: false })
    }

    /// Receives the next memory of ours that the peer [hands back](super::RemoteMemory::hand_back), unless
    /// a [`Loan`] takes it. What the peer had asked for counts against its cap until it is received.
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no buffer.
    pub async fn recv_handed_back(&self) -> Result<Buffer> {
        self.handle.news(|session| session.take_handed_back()).await?.take_buffer()
    }

    fn start_lease(&self, memory: &Lent, access: Access, buffer_len: Option<usize>) -> Result<OwnerHold> {
        let access = access & (Access::REMOTE | Access::RELAXED_ORDERING);
        if !self.handle.settings.access.contains(access & Access::REMOTE) {
            let message = "cannot lend with rights that the connection's access lacks";
            return Err(Error::from_static(ErrorKind::PermissionDenied, message));
        }
        if self.handle.settings.peer.max_leases == 0 {
            return Err(Error::from_static(
                ErrorKind::LimitExceeded,
                "cannot lend: the peer holds no leases",
            ));
        }
        let number = self.handle.try_update(|session, io| {
            session.check_before(io, End::Closed)?;
            session.lender.lend(memory, access, buffer_len)
        })??;
        Ok(OwnerHold { handle: self.handle.clone(), number, memory: memory.clone(), has_taken_buffer: false })
    }
}

/// The owner's hold on a lease.
struct OwnerHold {
    handle: Arc<Closer>,
    number: u32,
    memory: Lent,
    has_taken_buffer: bool,
}

impl OwnerHold {
    /// Offers it to the peer, once it has its key and the peer has room. After a failure it has no key.
    async fn offer(&self) -> Result<()> {
        for has_yielded in [false, true] {
            let offer = self.handle.until(|session, io| match session.lender.stage(self.number) {
                Stage::Failed(error) => Ok(Err(error.clone())),
                Stage::Ended(_) => {
                    Ok(Err(session.failure().expect("only its end ends what is not offered").clone()))
                }
                _ => match session
                    .with_lender(io, |lender, around| lender.offer(around, self.number, has_yielded))
                {
                    Offer::Wait => Err(session.lender.changes(self.number).watch(io)),
                    offer => Ok(Ok(offer)),
                },
            });
            match offer.await.flatten().map_err(|error| self.handle.raw.queue.locate(error))? {
                Offer::Yield => yield_now().await,
                _ => break,
            }
        }
        Ok(())
    }

    /// Waits until its key is gone.
    async fn ended(&self) -> Result<LoanEnd> {
        let end = self.handle.until(|session, io| match *session.lender.stage(self.number) {
            Stage::Ended(end) => Ok(end),
            _ => Err(session.lender.changes(self.number).watch(io)),
        });
        let end = end.await?;
        self.memory.check_revoked().map(|()| end)
    }

    fn start_recall(&self) {
        let _ = self.handle.try_update(|session, io| {
            session.with_lender(io, |lender, around| lender.recall(around, self.number))
        });
    }

    /// Runs a future on this thread, which watches the connection's completions itself meanwhile.
    fn block_on<T>(handle: Arc<Closer>, future: impl Future<Output = Result<T>>) -> Result<T> {
        let driver = handle.raw.queue.driver();
        driver.check_process()?;
        driver.block_on(future)
    }
}

impl Drop for OwnerHold {
    fn drop(&mut self) {
        let _ = self.handle.try_update(|session, io| {
            session.lender.let_go(io, self.number, self.has_taken_buffer);
            session.news.notify(io);
        });
    }
}

impl fmt::Debug for OwnerHold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.memory.fmt(f)
    }
}

/// The owner's view of memory that it has [lent](super::Connection::lend).
///
/// While you hold this, the buffer comes back through it, however the lease ends. Dropping it leaves
/// the lease running: the buffer then goes to [`recv_handed_back`](super::Connection::recv_handed_back) if
/// the peer hands it back or already has, and otherwise to the pool.
///
/// ```
/// use rdma_async::Access;
/// use rdma_async::managed::{Connection, Listener, LoanEnd};
///
/// # async_io::block_on(async {
/// # let listener = Listener::bind((rdma_async::Resources::open()?.port().ip().unwrap(), 0)).await?;
/// # let (owner, (borrower, _)) = futures::try_join!(Connection::connect(listener.local_addr()), listener.accept())?;
/// let mut loan = owner.lend(owner.pool().zeroed(6)?, Access::REMOTE_WRITE).await?;
///
/// let remote = borrower.recv_lent().await?;
/// remote.write("filled", 0).await?;
/// remote.hand_back()?;
///
/// let (buffer, end) = loan.ended().await?;
/// assert_eq!((&buffer[..], end), (&b"filled"[..], LoanEnd::HandedBack));
/// # Ok::<(), rdma_async::Error>(()) }).unwrap();
/// ```
#[derive(Debug)]
pub struct Loan(OwnerHold);

impl Loan {
    /// Copies bytes out, as [`Region::read_at`](crate::Region::read_at) does. It works after the lease has
    /// ended too, until the buffer is taken.
    pub fn read_at(&self, out: &mut [u8], offset: usize) -> Result<()> {
        self.0.memory.read_at(out, offset)
    }

    /// Copies bytes in, as [`Region::write_at`](crate::Region::write_at) does. It fails with
    /// [`Expired`](ErrorKind::Expired) once the lease has ended.
    pub fn write_at(&self, bytes: &[u8], offset: usize) -> Result<()> {
        self.0.memory.write_at(bytes, offset)
    }

    /// Waits for the lease to end, and returns the buffer, with its key revoked, and why it ended.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn ended(&mut self) -> Result<(Buffer, LoanEnd)> {
        let end = self.0.ended().await?;
        self.0.has_taken_buffer = true;
        Ok((self.0.memory.take_buffer()?, end))
    }

    /// Ends the lease, and returns the buffer with its key revoked.
    ///
    /// The peer's library finishes the operations that it has posted, fails the others with
    /// [`Expired`](ErrorKind::Expired), and says so. The connection lives on. A peer that does not answer within the
    /// [timeout](crate::Options::timeout) loses its connection, and the buffer comes back all the same.
    ///
    /// # Cancel safety
    ///
    /// Once it has been polled the recall goes on, and the buffer is then as for a `Loan` that was dropped.
    pub async fn recall(mut self) -> Result<Buffer> {
        self.0.start_recall();
        Ok(self.ended().await?.0)
    }

    /// As [`recall`](Self::recall), for code that is not async. It blocks until the peer has answered.
    pub fn revoke(self) -> Result<Buffer> {
        OwnerHold::block_on(self.0.handle.clone(), self.recall())
    }
}

/// The owner's view of a range of a region that it has [lent](Connection::lend_region).
///
/// The region stays in the program's hands throughout. Dropping this recalls the lease, in the background. The peer's
/// operations that are under way still take effect, so await [`recall`](Self::recall) before you use the range for anything else.
#[derive(Debug)]
#[must_use = "dropping it recalls the lease"]
pub struct RegionLoan {
    lease: OwnerHold,
    is_detached: bool,
}

impl RegionLoan {
    /// Waits until the lease has ended and its key is revoked. Dropping the future loses nothing.
    pub async fn ended(&self) -> Result<LoanEnd> {
        self.lease.ended().await
    }

    /// As [`Loan::recall`]. Once it has returned Ok, the peer reaches nothing of the range.
    pub async fn recall(self) -> Result<()> {
        self.lease.start_recall();
        self.ended().await.map(drop)
    }

    /// As [`recall`](Self::recall), for code that is not async. It blocks until the peer has answered.
    pub fn revoke(self) -> Result<()> {
        OwnerHold::block_on(self.lease.handle.clone(), self.recall())
    }

    /// Leaves the lease running, until the peer releases it, its term runs out or the connection ends.
    pub fn detach(mut self) {
        self.is_detached = true;
    }
}

impl Drop for RegionLoan {
    fn drop(&mut self) {
        if !self.is_detached {
            self.lease.start_recall();
        }
    }
}
