//! The future of every verb on a send queue.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, future};

use rdma_core_safe::internal::{DestinationExt, RequestExt, UdRequestExt};
use rdma_core_safe::transport::{Connected, Rc, Transport, Ud};
use rdma_core_safe::{
    Buffer, Destination, Error, ErrorKind, Failed, Operation, Payload, RemoteKey, Request, Result,
};

use super::data::Returned;
use super::foreign::Foreign;
use super::queue::Queue;
use crate::budget;
use crate::driver::{self, Outcome, Pending, Terms};
use crate::wake::Wakeups;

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
    /// Set while the pool makes a datagram's destination again.
    renewal: Option<blocking::Task<Result<Destination>>>,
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
    /// It is posted from here, and means nothing once it has been submitted.
    request: Option<driver::Request<'a>>,
    pending: Pending<'a>,
    foreign: Option<Box<Foreign>>,
    terms: Terms,
}

impl Submission<'_> {
    /// Whether it can go to the driver as it is: this is no forked child, and any buffer is of the connection's domain.
    #[inline]
    fn is_ordinary(&self) -> bool {
        self.pending.handle.driver().is_ours() && self.foreign.is_none() && !self.has_foreign_buffer()
    }

    #[inline]
    fn has_foreign_buffer(&self) -> bool {
        let buffer = self.request.as_ref().and_then(Request::buffer);
        buffer.is_some_and(|buffer| !buffer.is_in(self.pending.handle.pool().domain()))
    }

    /// An error says that it is not ordinary, or has failed.
    #[inline(never)]
    fn poll_if_ordinary(&mut self, waker: &Waker) -> Poll<Result<Option<Buffer>, ()>> {
        if self.pending.handle.has_protocol() {
            return self.poll_managed(waker);
        } else if !self.is_ordinary() {
            return Poll::Ready(Err(()));
        }
        match self.pending.collect_at_once() {
            Some(buffer) => Poll::Ready(Ok(buffer)),
            None => self.poll(waker),
        }
    }

    /// The same on a managed connection, whose protocol takes any memory.
    #[inline(never)]
    fn poll_managed(&mut self, waker: &Waker) -> Poll<Result<Option<Buffer>, ()>> {
        let handle = self.pending.handle;
        if !handle.driver().is_ours() {
            return Poll::Ready(Err(()));
        }
        if self.pending.is_new() {
            let request = self.request.as_mut().expect("it is submitted once");
            // One that is about to yield needs an entry to keep its outcome.
            self.pending.follow(handle.submit_to_protocol(request, &self.terms, budget::is_spent()));
            if self.pending.is_finished() {
                budget::spend();
                return Poll::Ready(Ok(request.take_buffer()));
            }
        }
        self.poll(waker)
    }

    /// An error is left for [`Pending::take_failure`].
    #[inline(never)]
    fn poll(&mut self, waker: &Waker) -> Poll<Result<Option<Buffer>, ()>> {
        let handle = self.pending.handle;
        self.pending.poll_with(
            waker,
            #[cfg_attr(not(debug_assertions), inline(always))]
            |locked| handle.submit(locked, &mut self.request),
            None,
        )
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn submit_detached(pending: &mut Pending<'_>, request: &mut Option<driver::Request<'_>>) {
        let handle = pending.handle;
        let mut wakeups = Wakeups::default();
        let key = handle.submit_detached(&mut handle.driver().lock(&mut wakeups), request, true);
        pending.follow(key);
    }

    /// Deals with what makes one not [ordinary](Self::is_ordinary). It submits a new one with a buffer of another domain.
    #[cold]
    fn prepare(&mut self) -> Result<(), Failed<Option<Buffer>>> {
        let handle = self.pending.handle;
        handle.driver().check_process().map_err(|error| Failed::new(error, self.take_buffer()))?;
        if self.pending.is_new() && !handle.has_protocol() && self.has_foreign_buffer() {
            self.foreign = Foreign::submit(&mut self.request, |request| {
                if self.terms.is_detached {
                    Self::submit_detached(&mut self.pending, request);
                } else {
                    self.pending
                        .follow(Some(handle.driver().with(|locked| handle.submit(locked, request).key)));
                }
            });
        }
        Ok(())
    }

    /// The buffer of one that will not be submitted.
    fn take_buffer(&mut self) -> Option<Buffer> {
        self.request.as_mut()?.take_buffer()
    }

    /// Options have no effect once it has been polled.
    #[inline]
    fn adjust(&mut self, change: impl FnOnce(&mut driver::Request<'_>)) {
        if let Some(request) = &mut self.request {
            change(request);
        }
    }
}

impl<'a, T: Transport, R> Transfer<'a, T, R> {
    #[inline]
    pub(crate) fn new(queue: &'a Queue<T>, request: Request<'a, T>) -> Self {
        let request = Some(request.erase_transport());
        let submission = Submission {
            request,
            pending: Pending::new(&queue.handle),
            foreign: None,
            terms: Terms::default(),
        };
        Self { queue, submission, renewal: None, returned: PhantomData }
    }

    /// Makes it an operation on a managed connection's lease.
    pub(crate) fn under_lease(mut self, lease: u32) -> Self {
        self.submission.terms.lease = Some(lease);
        self
    }

    /// Makes a new one on a managed connection fail.
    #[cold]
    pub(crate) fn refused(mut self, error: Error) -> Self {
        let handle = &self.queue.handle;
        if handle.driver().is_ours() {
            let refused = Failed::new(error, self.submission.take_buffer());
            self.submission.pending.follow(Some(handle.refused_entry(refused)));
        }
        self
    }

    /// `finish` is called in two places, so that a success never has the size of an error on its way out.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll_with<O>(&mut self, waker: &Waker, finish: impl Fn(Outcome) -> O) -> Poll<O> {
        if T::DATAGRAM
            && let Err(failed) = ready!(self.poll_renewal(waker))
        {
            return Poll::Ready(finish(Err(failed)));
        }
        if let Ok(buffer) = ready!(self.submission.poll_if_ordinary(waker)) {
            return Poll::Ready(finish(Ok(buffer)));
        }
        self.poll_slowly(waker).map(finish)
    }

    /// Waits for a datagram's destination, if the pool is making that again.
    #[inline]
    fn poll_renewal(&mut self, waker: &Waker) -> Poll<Result<(), Failed<Option<Buffer>>>> {
        let Some(renewal) = &mut self.renewal else { return Poll::Ready(Ok(())) };
        let renewed = ready!(Pin::new(renewal).poll(&mut Context::from_waker(waker)));
        self.renewal = None;
        Poll::Ready(match renewed {
            Ok(destination) => {
                self.submission.adjust(|request| request.set_destination(destination));
                Ok(())
            }
            Err(error) => Err(Failed::new(error, self.submission.take_buffer())),
        })
    }

    /// Deals with a failure, a forked child, and a buffer of another domain.
    #[cold]
    #[inline(never)]
    fn poll_slowly(&mut self, waker: &Waker) -> Poll<Outcome> {
        let submission = &mut self.submission;
        let mut outcome = match submission.prepare() {
            Ok(()) => ready!(submission.poll(waker)).map_err(|()| submission.pending.take_failure()),
            Err(failed) => Err(failed),
        };
        if let Some(foreign) = submission.foreign.take() {
            outcome = foreign.restore(outcome);
        }
        Poll::Ready(outcome.map_err(|failed| {
            let (error, buffer) = failed.into_parts();
            Failed::new(self.queue.locate(error), buffer)
        }))
    }

    /// Adds an immediate to a SEND or WRITE. It makes a WRITE arrive as an empty
    /// [`Message`](crate::Message), once the data is in place.
    #[inline]
    pub fn immediate(mut self, value: u32) -> Self {
        self.submission.adjust(|request| request.set_immediate(value));
        self
    }

    /// Wakes a receiver that sleeps for solicited messages only.
    #[inline]
    pub fn solicited(mut self) -> Self {
        self.submission.adjust(|request| request.set_solicited());
        self
    }
}

impl<'a, R> Transfer<'a, Ud, R> {
    /// A datagram whose source address may have moved to another slot. Making its destination again can wait for the peer.
    #[cold]
    pub(super) fn after_renewal(
        queue: &'a Queue<Ud>,
        payload: Payload<'a>,
        destination: &Destination,
    ) -> Self {
        let mut transfer = Self::new(queue, Request::send_to_stale(payload, destination));
        // A forked child has no pool, and its poll fails.
        if queue.driver().is_ours() {
            let stale = destination.clone();
            transfer.renewal = Some(blocking::unblock(move || stale.current().cloned()));
        }
        transfer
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
    pub fn unsignalled(mut self) -> impl Future<Output = Result<()>> {
        future::poll_fn(move |context| {
            if T::DATAGRAM {
                ready!(self.poll_renewal(context.waker()))?;
            }
            if self.submission.pending.is_new() {
                self.submit_unsignalled()?;
            }
            if !self.submission.pending.is_finished() {
                return self.poll_with(context.waker(), <()>::from_outcome);
            }
            // A task that only sends would otherwise never yield.
            ready!(budget::poll(context));
            budget::spend();
            Poll::Ready(Ok(()))
        })
    }

    #[inline]
    fn submit_unsignalled(&mut self) -> Result<()> {
        let submission = &mut self.submission;
        let operation = submission.request.as_ref().map(Request::operation);
        if !matches!(operation, Some(Operation::Send | Operation::Write)) {
            return Err(Error::from_static(
                ErrorKind::InvalidInput,
                "only a SEND or WRITE can be unsignalled; await a READ or atomic for its result",
            ));
        }
        submission.terms.is_detached = true;
        if submission.pending.handle.has_protocol() {
            return Ok(());
        }
        if !submission.is_ordinary() {
            return submission.prepare().map_err(|failed| self.queue.locate(failed.into()));
        }
        Submission::submit_detached(&mut submission.pending, &mut submission.request);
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
        let submission = &mut self.submission;
        let withdrawn = if submission.pending.is_new() {
            Some(submission.take_buffer())
        } else {
            submission.pending.withdraw()
        };
        async move {
            if let Some(buffer) = withdrawn {
                let buffer = self.submission.foreign.take().map(|foreign| foreign.buffer).or(buffer);
                return match queue.await_marker_reads().await {
                    Ok(()) => Ok(Cancelled::Withdrawn(buffer.filter(|_| R::IS_BUFFER))),
                    Err(error) => R::from_outcome(Err(Failed::new(error, buffer))).map(Cancelled::Finished),
                };
            }
            let mut outcome =
                future::poll_fn(|context| self.poll_with(context.waker(), |outcome| outcome)).await;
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
        self.submission.adjust(|request| request.set_fenced());
        self
    }

    /// Makes a plain SEND invalidate the key of one of the peer's type 2 memory windows.
    pub fn invalidating(mut self, key: RemoteKey) -> Self {
        self.submission.adjust(|request| request.set_invalidating(key));
        self
    }
}

impl<T: Transport, R: Returned> Future for Transfer<'_, T, R> {
    type Output = Result<R, R::Error>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_with(context.waker(), R::from_outcome)
    }
}

impl<T: Transport, R> fmt::Debug for Transfer<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
