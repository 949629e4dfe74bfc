//! The future of every verb on a send queue.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, future};

use rdma_core_safe::internal::RequestExt;
use rdma_core_safe::transport::{Connected, Rc, Transport};
use rdma_core_safe::{Buffer, Error, ErrorKind, Failed, Operation, RemoteKey, Request, Result};

use super::data::Returned;
use super::foreign::Foreign;
use super::queue::Queue;
use crate::budget;
use crate::driver::{self, Outcome, Pair, Pending};

/// A SEND, WRITE, READ, atomic or flush, which yields `R` when the device has completed it.
///
/// It is posted when first polled, or when the send queue has room, and takes effect in that order. On RC,
/// success means that the peer's device has acknowledged it. On UC and UD, and for a SEND or WRITE on iWARP,
/// it means only that it has left.
///
/// # Cancel safety
///
/// Dropping or forgetting it is always safe, and holds up nobody. If it was still waiting for room,
/// dropping it withdraws it. If it was already posted, it may still take effect, and its buffer
/// goes back to the pool once the device has finished. To learn which it was and when it is over, [`cancel`](Self::cancel) it.
#[must_use = "futures do nothing unless you `.await` or poll them"]
pub struct Transfer<'a, T: Transport, R> {
    queue: &'a Queue<T>,
    submission: Submission<'a>,
    returned: PhantomData<fn() -> R>,
}

/// What became of a [`Transfer`] that was [cancelled](Transfer::cancel). Either way, nothing more of it moves.
#[derive(Debug)]
pub enum Cancelled<R> {
    /// It never reached the device. This has its buffer, if it took one.
    Withdrawn(Option<Buffer>),
    /// It had been posted, and all of it has taken effect.
    Finished(R),
}

/// All of a transfer that is the same for every transport and result.
struct Submission<'a> {
    /// It is posted from here, and is empty afterwards.
    request: driver::Request<'a>,
    pending: Pending<'a>,
    foreign: Option<Box<Foreign>>,
}

impl Submission<'_> {
    #[inline]
    fn poll(&mut self, waker: &Waker) -> Poll<Outcome> {
        let handle = self.pending.handle;
        if let Err(error) = self.prepare() {
            return Poll::Ready(Err(Failed::new(error, self.request.take_buffer())));
        }
        let outcome = ready!(self.pending.poll_with(
            waker,
            #[cfg_attr(not(debug_assertions), inline(always))]
            |locked| handle.submit(locked, &mut self.request),
            Pair::collect
        ));
        Poll::Ready(match self.foreign.take() {
            None => outcome,
            Some(foreign) => foreign.restore(outcome),
        })
    }

    /// Fails in a forked child, and replaces a buffer of another domain.
    #[inline]
    fn prepare(&mut self) -> Result<()> {
        let handle = self.pending.handle;
        handle.driver().check_process()?;
        if self.request.buffer().is_some_and(|buffer| !buffer.is_in(handle.pool().domain())) {
            self.replace_foreign()?;
        }
        Ok(())
    }

    #[cold]
    fn replace_foreign(&mut self) -> Result<()> {
        self.foreign = Foreign::replace(&mut self.request, self.pending.handle.pool())?;
        Ok(())
    }
}

impl<'a, T: Transport, R> Transfer<'a, T, R> {
    #[inline]
    pub(crate) fn new(queue: &'a Queue<T>, request: Request<'a, T>) -> Self {
        let submission = Submission {
            request: request.erase_transport(),
            pending: Pending::new(&queue.handle),
            foreign: None,
        };
        Self { queue, submission, returned: PhantomData }
    }

    #[inline]
    fn poll_outcome(&mut self, context: &mut Context<'_>) -> Poll<Outcome> {
        self.submission.poll(context.waker()).map_err(|failed| self.locate(failed))
    }

    #[cold]
    fn locate(&self, failed: Failed<Option<Buffer>>) -> Failed<Option<Buffer>> {
        let (error, buffer) = failed.into_parts();
        Failed::new(self.queue.locate(error), buffer)
    }

    /// Adds an immediate to a SEND or WRITE. It makes a WRITE arrive as an empty
    /// [`Message`](crate::Message), once the data is in place.
    #[inline]
    pub fn immediate(mut self, value: u32) -> Self {
        self.submission.request.set_immediate(value);
        self
    }

    /// Wakes a receiver that sleeps for solicited messages only.
    #[inline]
    pub fn solicited(mut self) -> Self {
        self.submission.request.set_solicited();
        self
    }
}

impl<T: Transport, R: Returned> Transfer<'_, T, R> {
    /// Finishes a SEND or WRITE once it is posted, as a socket's `write` does. That spares the device
    /// a completion, and this task a wake-up. If the send queue is full, it waits for room. Once in 128 times
    /// it yields after posting, so that a busy loop lets other tasks run.
    /// A READ or atomic, whose result would be lost, is refused.
    ///
    /// Its buffer goes back to the pool, and a later failure shows in the queue pair's other calls.
    /// It is known to have finished when a later, ordinary transfer has, or [`drain`](crate::Connection::drain). On RC
    /// it is delivered though the connection is dropped or the process exits.
    #[inline]
    #[doc(alias = "IBV_SEND_SIGNALED")]
    pub async fn unsignalled(mut self) -> Result<()> {
        if !self.submission.pending.is_new() {
            return self.await.map(drop).map_err(Into::into);
        }
        if !matches!(self.submission.request.operation(), Operation::Send | Operation::Write) {
            return Err(Error::from_static(
                ErrorKind::InvalidInput,
                "only a SEND or WRITE can be unsignalled; await a READ or atomic for its result",
            ));
        }
        self.submission.prepare().map_err(|error| self.queue.locate(error))?;
        let handle = &self.queue.handle;
        let request = &mut self.submission.request;
        if let Some(key) = handle.driver().with(|locked| handle.submit_detached(locked, request, true)) {
            Pending::of(handle, key).await.map_err(|failed| self.queue.locate(failed.into()))?;
        }
        // A task that only sends would otherwise never yield.
        budget::spend();
        future::poll_fn(budget::poll).await;
        Ok(())
    }
}

impl<'a, T: Connected, R: Returned> Transfer<'a, T, R> {
    /// Withdraws it now if it has not been posted, and otherwise waits until it has finished. To keep it for this while
    /// you race it against something else, await `&mut` it.
    ///
    /// # Errors
    ///
    /// Its own. If that has [ended the connection](Error::ended_connection), our memory is free again, but packets may
    /// still be on their way to the peer's, which must [`fence`](crate::Connection::fence).
    ///
    /// # Panics
    ///
    /// If it has already given its result.
    pub fn cancel(mut self) -> impl Future<Output = Result<Cancelled<R>, R::Error>> + use<'a, T, R> {
        let queue = self.queue;
        let Submission { request, pending, .. } = &mut self.submission;
        let withdrawn = if pending.is_new() { Some(request.take_buffer()) } else { pending.withdraw() };
        async move {
            if let Some(buffer) = withdrawn {
                let buffer = self.submission.foreign.take().map(|foreign| foreign.buffer).or(buffer);
                return match queue.await_marker_reads().await {
                    Ok(()) => Ok(Cancelled::Withdrawn(buffer.filter(|_| R::IS_BUFFER))),
                    Err(error) => R::from_outcome(Err(Failed::new(error, buffer))).map(Cancelled::Finished),
                };
            }
            let mut outcome = future::poll_fn(|context| self.poll_outcome(context)).await;
            if let Ok(buffer) = &mut outcome
                && let Err(error) = queue.confirm().await
            {
                outcome = Err(Failed::new(error, buffer.take()));
            }
            R::from_outcome(outcome).map(Cancelled::Finished)
        }
    }
}

impl<R> Transfer<'_, Rc, R> {
    /// Starts only after all earlier READs and atomics have finished, even if the connection
    /// [overtakes READs](crate::Options::overtake_reads).
    #[inline]
    pub fn fenced(mut self) -> Self {
        self.submission.request.set_fenced();
        self
    }

    /// Makes a plain SEND invalidate the key of one of the peer's type 2 memory windows.
    pub fn invalidating(mut self, key: RemoteKey) -> Self {
        self.submission.request.set_invalidating(key);
        self
    }
}

impl<T: Transport, R: Returned> Future for Transfer<'_, T, R> {
    type Output = Result<R, R::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_outcome(context).map(R::from_outcome)
    }
}

impl<T: Transport, R> fmt::Debug for Transfer<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
