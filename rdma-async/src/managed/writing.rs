//! The future that writes to leased memory.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Buffer, Failed, Request, Result};

use super::engine::{Session, Topic, Wait};
use super::protocol::Class;
use crate::{Returned, Transfer};

/// A WRITE, from [`RemoteMemory::write`](super::RemoteMemory::write). It yields `R`.
///
/// # Cancel safety
///
/// As for [`Transfer`]: once polled, it may still take effect.
#[must_use = "futures do nothing unless you `.await` or poll them"]
pub struct Writing<'a, R> {
    wait: Wait<'a>,
    request: Option<Result<Request<'a, Rc>, Failed<Option<Buffer>>>>,
    transfer: Option<Transfer<'a, Rc, R>>,
    /// Whether it consumes one of the peer's receives, and so a credit.
    notifies: bool,
}

impl<'a, R> Writing<'a, R> {
    pub(super) fn new(
        session: &'a Session,
        request: Result<Request<'a, Rc>, Failed<Option<Buffer>>>,
    ) -> Self {
        Self {
            wait: Wait::new(session, Topic::Send),
            request: Some(request),
            transfer: None,
            notifies: false,
        }
    }

    /// Adds an immediate, which the peer gets from
    /// [`recv_immediate`](super::Connection::recv_immediate) once the data is in place. It waits while
    /// the peer has 8 unread.
    pub fn immediate(mut self, value: u32) -> Self {
        self.notifies |= matches!(self.request, Some(Ok(_)));
        self.request = self.request.map(|request| request.map(|request| request.immediate(value)));
        self
    }
}

impl<R: Returned> Future for Writing<'_, R> {
    type Output = Result<R, R::Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { wait, request, transfer, notifies } = self.get_mut();
        if *notifies && request.is_some() {
            let credit = ready!(wait.poll(context, |machine, _| {
                let spent = machine.credits.spend(Class::Notice);
                machine.or_failure(spent.then_some(()))
            }));
            if let Err(error) = credit {
                *request = request.take().map(|request| Err(Failed::new(error, request?.into_buffer())));
            }
        }
        if let Some(request) = request.take() {
            // A credit is spent on it, so cancelling must not withdraw it.
            *transfer = Some(Transfer::new(&wait.session.raw.queue, request).committed(*notifies));
        }
        let result =
            ready!(Pin::new(transfer.as_mut().expect("the request has become a transfer")).poll(context));
        if result.is_err() && *notifies {
            // If the connection is still alive, the request was invalid and never left.
            wait.session.update(|machine, wakeups| {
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
