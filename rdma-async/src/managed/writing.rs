//! The future that writes to leased memory.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Access, Buffer, Failed, Request, Result};

use super::engine::{Lease, Session, Topic, Wait};
use super::protocol::Class;
use crate::{Returned, Transfer};

/// A WRITE, from [`RemoteMemory::write`](super::RemoteMemory::write). It yields `R`.
///
/// # Cancel safety
///
/// As for [`Transfer`]: once polled, it may still take effect.
#[must_use = "futures do nothing unless you `.await` or poll them"]
pub struct Writing<'a, R> {
    session: &'a Session,
    lease: &'a Lease,
    wait: Wait<'a>,
    request: Option<Result<Request<'a, Rc>, Failed<Option<Buffer>>>>,
    transfer: Option<Transfer<'a, Rc, R>>,
    /// Whether it consumes one of the peer's receives, and so has a credit once it is a transfer.
    notifies: bool,
}

impl<'a, R> Writing<'a, R> {
    pub(super) fn new(
        session: &'a Session,
        lease: &'a Lease,
        request: Result<Request<'a, Rc>, Failed<Option<Buffer>>>,
    ) -> Self {
        Self {
            session,
            lease,
            wait: Wait::new(session, Topic::Send),
            request: Some(request),
            transfer: None,
            notifies: false,
        }
    }

    /// Adds an immediate, which the peer gets from
    /// [`recv_immediate`](super::Connection::recv_immediate) once the data is in place. It may wait
    /// while the peer has more than 4 unread.
    pub fn immediate(mut self, value: u32) -> Self {
        self.notifies |= matches!(self.request, Some(Ok(_)));
        self.request = self.request.map(|request| request.map(|request| request.immediate(value)));
        self
    }
}

impl<R: Returned> Future for Writing<'_, R> {
    type Output = Result<R, R::Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { session, lease, wait, request, transfer, notifies } = self.get_mut();
        if let Some(Ok(_)) = request {
            // The lease is checked last of all, as it may have run out during the wait for credit.
            let allowed = match notifies {
                false => lease.check(Access::REMOTE_WRITE),
                true => ready!(wait.poll(context, |machine, _| match lease.check(Access::REMOTE_WRITE) {
                    Ok(()) => {
                        let spent = machine.credits.spend(Class::Notice);
                        machine.or_failure(spent.then_some(()))
                    }
                    refused => Some(refused),
                })),
            };
            if let Err(error) = allowed {
                *notifies = false;
                *request = request.take().map(|request| Err(Failed::new(error, request?.into_buffer())));
            }
        }
        if let Some(request) = request.take() {
            // A credit is spent on it, so cancelling must not withdraw it.
            *transfer = Some(Transfer::new(&session.raw.queue, request).committed(*notifies));
        }
        let result =
            ready!(Pin::new(transfer.as_mut().expect("the request has become a transfer")).poll(context));
        if result.is_err() && *notifies {
            // If the connection is still alive, the request was invalid and never left.
            session.update(|machine, wakeups| {
                machine.credits.refund(Class::Notice);
                machine.wake(Topic::Send, wakeups);
            });
        }
        Poll::Ready(result)
    }
}

impl<R> fmt::Debug for Writing<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writing").finish_non_exhaustive()
    }
}
