//! Lending our memory to the peer.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use futures::channel::oneshot;
use rdma_core_safe::{Access, Buffer, Error, ErrorKind, Failed, Result, Span};

use super::connection::Connection;
use super::engine::{LoanEnd, Topic};
use super::handle::Handle;
use super::jobs::Serial;
use super::lent::{Exposure, Lent};
use super::memory::Loaned;
use super::waiting::Wait;
use crate::wake::{Wakeups, in_background};

const GONE: Error = Error::from_static(ErrorKind::InvalidState, "the loan's buffer has already been taken");

/// The registrations of a connection's loans, which take their turns on the blocking pool.
#[derive(Default)]
pub(super) struct Lendings {
    serial: Serial,
    next_ticket: AtomicU64,
    /// The ticket after that of the newest lease.
    turn: AtomicU64,
}

/// Memory that has a key and is not lent yet. Dropping it revokes the key on the blocking pool.
struct Unlent(Option<Exposure>);

impl Drop for Unlent {
    fn drop(&mut self) {
        if let Some(exposure) = self.0.take() {
            in_background(|| drop(exposure));
        }
    }
}

impl Connection {
    /// Lends the selected bytes of `buffer` to the peer, for the [lease term](super::Options::lease_term).
    /// It waits while the peer holds its most leases.
    ///
    /// # Cancel safety
    ///
    /// Dropping it lends nothing, and drops the buffer.
    pub async fn lend(&self, buffer: Buffer, access: Access) -> Result<Loan, Failed<Option<Buffer>>> {
        let (resources, access) = (self.resources().clone(), access & Access::REMOTE);
        if let Err(error) = self.check_lending(access) {
            return Err(Failed::new(error, Some(buffer)));
        }
        let expose = move || match resources.expose(buffer, access).map_err(Failed::into_parts) {
            Ok(exposed) => Ok(Exposure::Buffer(exposed)),
            Err((error, buffer)) => Err(Failed::new(error, Some(buffer))),
        };
        self.start_lease(access, expose).await.map(Loan)
    }

    /// As [`lend`](Self::lend), for a [`Span`] or a whole [`Region`](crate::Region). The range gets a key of its
    /// own, so the peer reaches nothing else of the region, and the region needs no remote rights itself.
    pub async fn lend_region<'a>(&self, span: impl Into<Span<'a>>, access: Access) -> Result<RegionLoan> {
        let (span, access) = (span.into(), access & Access::REMOTE);
        self.check_lending(access)?;
        let (region, range, domain) =
            (span.region().clone(), span.range(), self.resources().domain().clone());
        let expose = move || {
            let registered =
                region.span(range).and_then(|span| span.register_at_fresh_address(&domain, access));
            registered.map(Exposure::Span).map_err(|error| Failed::new(error, None))
        };
        Ok(RegionLoan(self.start_lease(access, expose).await?))
    }

    fn check_lending(&self, access: Access) -> Result<()> {
        if !self.session.options.raw.access.contains(access) {
            let message = "cannot lend with rights that the connection's access lacks";
            return Err(Error::from_static(ErrorKind::PermissionDenied, message));
        }
        if self.session.peer.max_leases == 0 {
            return Err(Error::from_static(
                ErrorKind::LimitExceeded,
                "cannot lend: the peer holds no leases",
            ));
        }
        Ok(())
    }

    async fn start_lease(
        &self,
        access: Access,
        expose: impl FnOnce() -> Result<Exposure, Failed<Option<Buffer>>> + Send + 'static,
    ) -> Result<Lease, Failed<Option<Buffer>>> {
        let (Lendings { serial, next_ticket, turn }, (sender, receiver)) =
            (&self.session.lendings, oneshot::channel());
        let ticket = next_ticket.fetch_add(1, Relaxed);
        serial.push(&mut Wakeups::default(), || {
            drop(sender.send(expose().map(|exposure| Unlent(Some(exposure)))))
        });
        let mut unlent = receiver.await.expect("registering does not panic")?;
        // An earlier loan is ready too by now, though its future may have been polled just too soon to see that.
        // One yield lets it go first, and a future that is forgotten still holds up nobody.
        if turn.load(Relaxed) < ticket {
            crate::budget::yield_now().await;
        }
        let lent = Wait::new(&self.session, Topic::Other).until(|engine, shell| {
            Some(engine.may_lend()?.map(|()| {
                let exposure = unlent.0.take().expect("it is lent once");
                let (region, memory) = (exposure.remote(), Lent::new(exposure, true));
                let number = engine.lend(shell, Loaned(memory.clone()), region, access);
                Lease { session: self.session.clone(), number, memory }
            }))
        });
        let lent = lent.await;
        turn.fetch_max(ticket + 1, Relaxed);
        match (lent, unlent.0.take()) {
            (Ok(lease), _) => Ok(lease),
            (Err(error), Some(Exposure::Buffer(exposed))) => {
                Err(Failed::new(error, blocking::unblock(|| exposed.revoke().ok()).await))
            }
            (Err(error), other) => {
                blocking::unblock(|| drop(other)).await;
                Err(Failed::new(error, None))
            }
        }
    }
}

/// The owner's hold on a lease.
struct Lease {
    session: Handle,
    number: u32,
    memory: Arc<Lent>,
}

impl Lease {
    async fn ended(&self) -> LoanEnd {
        Wait::new(&self.session, Topic::Other).until(|_, _| self.memory.outcome.lock().end).await
    }

    fn revoke(&self) {
        self.memory.revoke(LoanEnd::Expired);
        self.session.update(|engine, _| engine.on_revoked_early(self.number, &Loaned(self.memory.clone())));
    }

    fn take_buffer(&self) -> Result<Buffer> {
        self.memory.outcome.lock().buffer.take().ok_or(GONE)?
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.session.update_on_drop(|engine, shell| {
            self.memory.outcome.lock().has_loan = false;
            if let Some(buffer) = shell.keep_if_handed_back(self.memory.take_unclaimed()) {
                engine.on_unclaimed(shell, buffer);
            }
        });
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.memory.exposure.read().fmt(f)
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
pub struct Loan(Lease);

impl Loan {
    /// Copies bytes out, as [`Region::read_at`](crate::Region::read_at) does. It works after the lease has
    /// ended too, until the buffer is taken.
    pub fn read_at(&self, out: &mut [u8], offset: usize) -> Result<()> {
        if let Some(Exposure::Buffer(exposed)) = &*self.0.memory.exposure.read() {
            return exposed.read_at(out, offset);
        }
        let Some(Ok(buffer)) = &self.0.memory.outcome.lock().buffer else { return Err(GONE) };
        let outside = Error::from_static(ErrorKind::LimitExceeded, "the range is outside the lent memory");
        out.copy_from_slice(buffer.get(offset..).and_then(|rest| rest.get(..out.len())).ok_or(outside)?);
        Ok(())
    }

    /// Copies bytes in, as [`Region::write_at`](crate::Region::write_at) does. It fails with
    /// [`Expired`](ErrorKind::Expired) once the lease has ended.
    pub fn write_at(&self, bytes: &[u8], offset: usize) -> Result<()> {
        match &*self.0.memory.exposure.read() {
            Some(Exposure::Buffer(exposed)) => exposed.write_at(bytes, offset),
            _ => Err(Error::from_static(ErrorKind::Expired, "the lease has ended")),
        }
    }

    /// Waits for the lease to end, and returns the buffer, with its key revoked, and why it ended.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn ended(&mut self) -> Result<(Buffer, LoanEnd)> {
        let end = self.0.ended().await;
        Ok((self.0.take_buffer()?, end))
    }

    /// Ends the lease now. An access that the peer has under way then fails the connection.
    ///
    /// Removing the key is slow, so in async code call this through [`unblock`](crate::unblock).
    pub fn revoke(self) -> Result<Buffer> {
        self.0.revoke();
        self.0.take_buffer()
    }
}

/// The owner's view of a range of a region that it has [lent](Connection::lend_region).
///
/// The region stays in the program's hands throughout. Dropping this leaves the lease running.
#[derive(Debug)]
pub struct RegionLoan(Lease);

impl RegionLoan {
    /// Waits until the lease has ended and its key is revoked. Dropping the future loses nothing.
    pub async fn ended(&self) -> Result<LoanEnd> {
        let end = self.0.ended().await;
        self.check_revoked().map(|()| end)
    }

    /// Ends the lease now. An access that the peer has under way then fails the connection.
    ///
    /// Removing the key is slow, so in async code call this through [`unblock`](crate::unblock).
    pub fn revoke(self) -> Result<()> {
        self.0.revoke();
        self.check_revoked()
    }

    fn check_revoked(&self) -> Result<()> {
        match &self.0.memory.outcome.lock().buffer {
            Some(Err(error)) => Err(error.clone()),
            _ => Ok(()),
        }
    }
}
