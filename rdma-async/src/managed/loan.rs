//! Our memory, on lease to the peer.

use std::fmt;
use std::sync::Arc;

use rdma_core_safe::{Buffer, Error, ErrorKind, Exposed, Result};

use super::engine::{Lent, LoanEnd, Topic, Wait};
use super::handle::Handle;

const GONE: Error = Error::from_static(ErrorKind::InvalidState, "the loan's buffer has already been taken");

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
pub struct Loan {
    session: Handle,
    lease: u32,
    memory: Arc<Lent>,
}

impl Loan {
    pub(super) fn new(session: Handle, lease: u32, memory: Arc<Lent>) -> Self {
        Self { session, lease, memory }
    }

    /// Copies bytes out, as [`Exposed::read_at`] does. It works after the lease has ended too, until
    /// the buffer is taken.
    pub fn read_at(&self, out: &mut [u8], offset: usize) -> Result<()> {
        let memory = self.memory.0.read();
        match (&memory.exposed, &memory.ended) {
            (Some(exposed), _) => exposed.read_at(out, offset),
            (_, Some((Ok(buffer), _))) => {
                let bytes = buffer.get(offset..).and_then(|rest| rest.get(..out.len()));
                out.copy_from_slice(bytes.ok_or(Error::from_static(
                    ErrorKind::LimitExceeded,
                    "the range is outside the lent memory",
                ))?);
                Ok(())
            }
            _ => Err(GONE),
        }
    }

    /// Copies bytes in, as [`Exposed::write_at`] does. It fails with [`Expired`](ErrorKind::Expired)
    /// once the lease has ended.
    pub fn write_at(&self, bytes: &[u8], offset: usize) -> Result<()> {
        let ended = Error::from_static(ErrorKind::Expired, "the lease has ended");
        self.memory
            .0
            .read()
            .exposed
            .as_ref()
            .map_or(Err(ended), |exposed: &Exposed| exposed.write_at(bytes, offset))
    }

    /// Waits for the lease to end, and returns the buffer, with its key revoked, and why it ended.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses nothing.
    pub async fn ended(&mut self) -> Result<(Buffer, LoanEnd)> {
        let (buffer, end) = Wait::new(&self.session, Topic::Other)
            .until(|_, _| {
                let mut memory = self.memory.0.write();
                memory.exposed.is_none().then(|| memory.ended.take())
            })
            .await
            .ok_or(GONE)?;
        Ok((buffer?, end))
    }

    /// Ends the lease now. An access that the peer has under way then fails the connection.
    pub fn revoke(self) -> Result<Buffer> {
        self.session
            .update(|machine, _| machine.lender.revoke(self.lease, &self.memory, &mut machine.outbox));
        self.memory.0.write().ended.take().ok_or(GONE)?.0
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.session.update(|machine, wakeups| {
            if machine.lender.disclaim(&self.memory) {
                machine.wake(Topic::Other, wakeups);
            }
        });
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loan").field(&self.memory.0.read().exposed).finish()
    }
}
