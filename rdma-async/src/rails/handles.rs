//! The two ends' handles on a transfer.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::channel::oneshot;

use super::control::Outcome;
use super::plan::Plan;
use super::session::Session;
use super::state::State;
use super::task::within;
use super::transfers::Request;
use super::wire::{LONGEST_MESSAGE, LONGEST_NOTICE};
use crate::{Error, ErrorKind, Result};

const CANCELLED: Error = Error::from_static(ErrorKind::Cancelled, "the transfer was cancelled");

/// What all the program's handles on a peer share. Dropping it closes the peer.
pub(super) struct Owner {
    pub(super) session: Arc<Session>,
    /// On a server, what accepts the rails that return.
    pub(super) _acceptors: Option<Arc<dyn Send + Sync>>,
    /// How many receives have begun.
    pub(super) receives: AtomicU32,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.session.update(State::close);
    }
}

impl Owner {
    /// Waits for the end of what was cancelled. A peer that does not confirm that in time is given up, and fenced.
    async fn quiet(&self, mut outcome: oneshot::Receiver<Outcome>) -> Result<Option<Vec<u8>>> {
        let timeout = self.session.nics.options.timeout;
        let outcome = match within(timeout, &mut outcome).await {
            Some(outcome) => outcome,
            None => {
                let message = format_args!("the peer has not confirmed a cancel within {timeout:?}");
                self.session.update(|state| state.end(Error::new(ErrorKind::TimedOut, message)));
                outcome.await
            }
        };
        match outcome.expect(KEPT) {
            Outcome::Done(notice) => Ok(Some(notice)),
            Outcome::Failed(_) => Ok(None),
            Outcome::Unfenced(error) => Err(error),
        }
    }
}

const KEPT: &str = "the session keeps every promise";
const FINISHED: &str = "it has already given its result";

/// Takes the receiver once it has given its result.
fn poll_outcome(
    receiver: &mut Option<oneshot::Receiver<Outcome>>,
    context: &mut Context<'_>,
) -> Poll<Result<Vec<u8>>> {
    receiver.as_mut().expect(FINISHED).poll_unpin(context).map(|outcome| {
        *receiver = None;
        match outcome.expect(KEPT) {
            Outcome::Done(notice) => Ok(notice),
            Outcome::Failed(error) | Outcome::Unfenced(error) => Err(error),
        }
    })
}

/// WRITEs or READs that are striped over a peer's rails. It starts when it is first polled, and then goes on by itself.
///
/// Ok means that all its data has moved, and that the peer has its notice. However it ends, our pages are quiet then,
/// unless our device has refused to fence. The peer's are quiet too, unless the peer itself has [ended](super::Peer::closed).
///
/// # Cancel safety
///
/// Dropping it cancels it. The slices that rails already hold still move, so [`cancel`](Self::cancel) it before you
/// reuse its pages.
#[must_use = "futures do nothing unless you `.await` or poll them"]
pub struct Transfer {
    owner: Arc<Owner>,
    /// Until it starts.
    request: Option<Request>,
    id: u64,
    /// From its start until it has given its result.
    outcome: Option<oneshot::Receiver<Outcome>>,
}

impl Transfer {
    pub(super) fn new(owner: &Arc<Owner>, plan: Result<Option<Plan>>) -> Self {
        let failure = plan.as_ref().err().cloned();
        let request = Request { plan: plan.unwrap_or_default(), ticket: None, notice: None, failure };
        Self { owner: owner.clone(), request: Some(request), id: 0, outcome: None }
    }

    /// Makes it the transfer that the peer [expects](super::Peer::expect) with this ticket. The peer can then cancel it,
    /// and hears of its end, whatever that is. A ticket serves once.
    pub fn ticket(mut self, ticket: u64) -> Self {
        if let Some(request) = &mut self.request {
            request.ticket = Some(ticket);
        }
        self
    }

    /// Gives the peer up to 4,096 bytes, once, after all the data of this transfer. They are the result of the peer's
    /// [`Expected`], or with no ticket they arrive as a [message](super::Peer::recv).
    pub fn notice(mut self, bytes: impl AsRef<[u8]>) -> Self {
        let bytes = bytes.as_ref();
        if let Some(request) = &mut self.request {
            let (what, limit) = match request.plan {
                Some(_) => ("notice", LONGEST_NOTICE),
                None => ("message", LONGEST_MESSAGE),
            };
            if bytes.len() <= limit {
                request.notice = Some(bytes.into());
            } else {
                let message =
                    format_args!("cannot send a {what} of {} bytes: the limit is {limit}", bytes.len());
                request.failure.get_or_insert(Error::new(ErrorKind::LimitExceeded, message));
            }
        }
        self
    }

    /// Cancels it now, and waits until our pages are quiet. That takes at most the [timeout](super::Options::timeout), and
    /// then a fence. To keep it for this while you race it against something else, await `&mut` it.
    ///
    /// The result is true if it had finished all the same, and delivered its notice. If it is false, the notice never arrives,
    /// unless the peer has [ended](super::Peer::closed) before it could confirm that.
    ///
    /// # Errors
    ///
    /// Only those of [`Connection::fence`](crate::Connection::fence). The pages may then still be in use.
    ///
    /// # Panics
    ///
    /// If it has already given its result.
    pub fn cancel(mut self) -> impl Future<Output = Result<bool>> + use<> {
        self.withdraw();
        let outcome = self.outcome.take().expect(FINISHED);
        async move { Ok(self.owner.quiet(outcome).await?.is_some()) }
    }

    fn start(&mut self) {
        if let Some(request) = self.request.take() {
            let (promise, outcome) = oneshot::channel();
            self.id = self
                .owner
                .session
                .update(|state| state.transfers.start(request, promise, &mut state.control));
            self.outcome = Some(outcome);
        }
    }

    fn withdraw(&mut self) {
        if let Some(request) = &mut self.request {
            // It starts as a failure, so that a peer that expects it is told.
            request.failure = Some(CANCELLED);
            self.start();
        } else if self.outcome.is_some() {
            self.owner.session.update(|state| state.transfers.fail(self.id, CANCELLED, &mut state.control));
        }
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.start();
        poll_outcome(&mut self.outcome, context).map_ok(drop)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}

/// A transfer that the peer is to make, to or from our memory. It yields that transfer's notice, which may be empty.
///
/// **However it ends, nothing more of that transfer touches our pages**, unless our device has refused to fence. The error
/// is [`Cancelled`](ErrorKind::Cancelled) if the peer cancelled it or could not make it.
///
/// # Cancel safety
///
/// Dropping it cancels the transfer, but does not tell when its pages are quiet. [`cancel`](Self::cancel) does.
#[must_use = "dropping it cancels the transfer"]
pub struct Expected {
    owner: Arc<Owner>,
    ticket: u64,
    outcome: Option<oneshot::Receiver<Outcome>>,
}

impl Expected {
    pub(super) fn new(owner: &Arc<Owner>) -> Result<Self> {
        let (promise, outcome) = oneshot::channel();
        let ticket = owner.session.update(|state| state.expect(promise))?;
        Ok(Self { owner: owner.clone(), ticket, outcome: Some(outcome) })
    }

    /// The number that the peer gives to [`Transfer::ticket`]. Send it by any means.
    pub fn ticket(&self) -> u64 {
        self.ticket
    }

    /// As [`Transfer::cancel`], whether or not the peer has started it. The result has the notice, if it had finished.
    /// Otherwise any part of it may have landed.
    pub fn cancel(mut self) -> impl Future<Output = Result<Option<Vec<u8>>>> + use<> {
        let outcome = self.outcome.take().expect(FINISHED);
        self.owner.session.update(|state| state.cancel_expected(self.ticket));
        async move { self.owner.quiet(outcome).await }
    }
}

impl Future for Expected {
    type Output = Result<Vec<u8>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        poll_outcome(&mut self.outcome, context)
    }
}

impl Drop for Expected {
    fn drop(&mut self) {
        if self.outcome.is_some() {
            self.owner.session.update(|state| state.cancel_expected(self.ticket));
        }
    }
}

impl fmt::Debug for Expected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Expected").field("ticket", &self.ticket).finish()
    }
}
