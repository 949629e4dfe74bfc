//! The future of every verb on a send queue.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, future, mem};

use rdma_core_safe::transport::{Connected, Rc, Transport};
use rdma_core_safe::{Buffer, Error, ErrorKind, Failed, Operation, RemoteKey, Request, Result};

use super::data::Returned;
use super::foreign::Foreign;
use super::queue::Queue;
use super::receive::delivery;
use crate::budget;
use crate::driver::{Flow, Locked, Outcome, Spin, Wait};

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
    submission: Submission<'a, T>,
    spin: Spin,
    foreign: Option<Box<Foreign>>,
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

struct Submission<'a, T: Transport> {
    queue: &'a Queue<T>,
    /// Until it is submitted.
    request: Option<Request<'a, T>>,
    stage: Stage,
}

enum Stage {
    /// It is new, or has finished.
    Idle,
    Failed(Failed<Option<Buffer>>),
    /// With its key in the driver.
    Submitted(usize),
}

impl<T: Transport> Wait for Submission<'_, T> {
    /// A failure is left in the stage, so that a success fits in registers.
    type Output = Result<Option<Buffer>, ()>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn is_new(&self) -> bool {
        self.request.is_some()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn start(&mut self, locked: &mut Locked<'_>) {
        if let Some(request) = self.request.take() {
            // There is nothing to drop: a transfer with a request is idle.
            mem::forget(mem::replace(
                &mut self.stage,
                Stage::Submitted(locked.submit(&self.queue.sender, request)),
            ));
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn check(&mut self, locked: &mut Locked<'_>) -> Option<Self::Output> {
        let Stage::Submitted(key) = self.stage else { return Some(Err(())) };
        let mut enter = |stage| mem::forget(mem::replace(&mut self.stage, stage));
        Some(match locked.collect(key)? {
            Ok(buffer) => {
                enter(Stage::Idle);
                Ok(buffer)
            }
            Err(failed) => {
                enter(Stage::Failed(failed));
                Err(())
            }
        })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn will_wake(&self, locked: &Locked<'_>, waker: &Waker) -> bool {
        matches!(self.stage, Stage::Submitted(key) if locked.transfer_will_wake(key, waker))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn watch(&mut self, locked: &mut Locked<'_>, waker: Waker) {
        if let Stage::Submitted(key) = self.stage {
            locked.watch_transfer(key, waker);
        }
    }
}

impl<'a, T: Transport, R> Transfer<'a, T, R> {
    #[inline]
    pub(crate) fn new(queue: &'a Queue<T>, request: Result<Request<'a, T>, Failed<Option<Buffer>>>) -> Self {
        let (request, stage) = match request {
            Ok(request) => (Some(request), Stage::Idle),
            Err(refused) => (None, Stage::Failed(refused)),
        };
        Self::of_parts(queue, request, stage)
    }

    #[inline]
    fn of_parts(queue: &'a Queue<T>, request: Option<Request<'a, T>>, stage: Stage) -> Self {
        let submission = Submission { queue, request, stage };
        Self { submission, spin: Spin::default(), foreign: None, returned: PhantomData }
    }

    /// Readies a new request whose buffer is of another domain.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn check_domain(&mut self) {
        let Submission { queue, request, .. } = &self.submission;
        if request
            .as_ref()
            .and_then(Request::buffer)
            .is_some_and(|buffer| !buffer.is_in(queue.sender.pool.domain()))
        {
            self.replace_foreign();
        }
    }

    #[cold]
    #[inline(never)]
    fn replace_foreign(&mut self) {
        let Submission { queue, request, stage } = &mut self.submission;
        match Foreign::replace(request.as_mut().expect("it is new"), &queue.sender.pool) {
            Ok(foreign) => self.foreign = foreign,
            Err(error) => {
                *stage = Stage::Failed(Failed::new(error, request.take().and_then(Request::into_buffer)))
            }
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll_with<O>(&mut self, context: &mut Context<'_>, finish: impl Fn(Outcome) -> O) -> Poll<O> {
        let driver = self.submission.queue.driver();
        if !driver.is_ours() {
            return Poll::Ready(finish(self.refuse_child()));
        }
        self.check_domain();
        match ready!(driver.poll(&mut self.submission, &mut self.spin, context.waker())) {
            Ok(buffer) if self.foreign.is_none() => Poll::Ready(finish(Ok(buffer))),
            result => Poll::Ready(finish(self.conclude(result))),
        }
    }

    #[cold]
    #[inline(never)]
    fn refuse_child(&mut self) -> Outcome {
        let error = self.submission.queue.driver().check_process().expect_err("this is a child");
        let buffer = self.submission.request.take().and_then(Request::into_buffer);
        self.submission.stage = Stage::Failed(Failed::new(error, buffer));
        self.conclude(Err(()))
    }

    #[cold]
    #[inline(never)]
    fn conclude(&mut self, result: Result<Option<Buffer>, ()>) -> Outcome {
        let mut outcome = result.map_err(|()| match mem::replace(&mut self.submission.stage, Stage::Idle) {
            Stage::Failed(failed) => failed,
            _ => panic!("a transfer was polled after it had finished"),
        });
        if let Some(foreign) = self.foreign.take() {
            outcome = foreign.restore(outcome);
        }
        outcome.map_err(|failed| {
            let (error, buffer) = failed.into_parts();
            Failed::new(self.submission.queue.locate(error), buffer)
        })
    }

    /// Adds an immediate to a SEND or WRITE. It makes a WRITE arrive as an empty
    /// [`Message`](crate::Message), once the data is in place.
    #[inline]
    pub fn immediate(self, value: u32) -> Self {
        self.adjust(|request| request.immediate(value))
    }

    /// Wakes a receiver that sleeps for solicited messages only.
    #[inline]
    pub fn solicited(self) -> Self {
        self.adjust(Request::solicited)
    }

    /// Options have no effect once it has been polled.
    #[inline]
    fn adjust(mut self, change: impl FnOnce(Request<'a, T>) -> Request<'a, T>) -> Self {
        self.submission.request = self.submission.request.take().map(change);
        self
    }
}

impl<T: Transport, R: Returned> Transfer<'_, T, R> {
    /// Finishes a SEND or WRITE once it is posted, as a socket's `write` does. That spares the device
    /// a completion, and this task a wake-up. If the send queue is full, it waits as usual. Once in 128 times
    /// it yields after posting, so that a busy loop lets other tasks run.
    /// A READ or atomic, whose result would be lost, is refused.
    ///
    /// Its buffer goes back to the pool, and a later failure shows in the queue pair's other calls.
    /// It is known to have finished when a later, ordinary transfer has, or [`drain`](crate::Connection::drain). On RC
    /// it is delivered though the connection is dropped or the process exits.
    #[inline]
    #[doc(alias = "IBV_SEND_SIGNALED")]
    pub async fn unsignalled(mut self) -> Result<()> {
        self.check_domain();
        if let Some(request) = self.submission.request.take() {
            if !matches!(request.operation(), Operation::Send | Operation::Write) {
                return Err(Error::from_static(
                    ErrorKind::InvalidInput,
                    "only a SEND or WRITE can be unsignalled; await a READ or atomic for its result",
                ));
            }
            let queue = self.submission.queue;
            match post_unsignalled(queue, request).map_err(|error| queue.locate(error))? {
                Attempt::Posted => {
                    // A task that only sends would otherwise never yield.
                    budget::spend();
                    future::poll_fn(budget::poll).await;
                    return Ok(());
                }
                Attempt::MustWait(request) => self.submission.request = Some(request),
            }
        }
        self.await.map(drop).map_err(Into::into)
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
        let Submission { queue, request, stage } = &mut self.submission;
        let queue = *queue;
        let withdrawn = match (request.take(), stage) {
            (Some(request), _) => Some(request.into_buffer()),
            (None, Stage::Submitted(key)) => queue.withdraw(*key),
            _ => None,
        };
        async move {
            if let Some(buffer) = withdrawn {
                let buffer = self.foreign.take().map(|foreign| foreign.buffer).or(buffer);
                return match queue.await_marker_reads().await {
                    Ok(()) => Ok(Cancelled::Withdrawn(buffer.filter(|_| R::IS_BUFFER))),
                    Err(error) => R::from_outcome(Err(Failed::new(error, buffer))).map(Cancelled::Finished),
                };
            }
            let mut outcome = future::poll_fn(|context| self.poll_with(context, |outcome| outcome)).await;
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
    pub fn fenced(self) -> Self {
        self.adjust(Request::fenced)
    }

    /// Makes a plain SEND invalidate the key of one of the peer's type 2 memory windows.
    pub fn invalidating(self, key: RemoteKey) -> Self {
        self.adjust(|request| request.invalidating(key))
    }
}

impl<T: Transport, R: Returned> Future for Transfer<'_, T, R> {
    type Output = Result<R, R::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_with(context, R::from_outcome)
    }
}

impl<T: Transport, R> Drop for Transfer<'_, T, R> {
    #[inline]
    fn drop(&mut self) {
        if let Stage::Submitted(key) = self.submission.stage {
            self.submission.queue.abandon(key);
        }
    }
}

enum Attempt<'a, T> {
    Posted,
    MustWait(Request<'a, T>),
}

#[inline]
fn post_unsignalled<'a, T: Transport>(
    queue: &Queue<T>,
    mut request: Request<'a, T>,
) -> Result<Attempt<'a, T>> {
    let sender = &queue.sender;
    queue.driver().check_process()?;
    let bytes = request.borrowed();
    if bytes.len() > sender.inline_len {
        let Ok(copy) = sender.pool.copy_from(bytes) else { return Ok(Attempt::MustWait(request)) };
        request = request.with_payload(copy.into());
    }
    let attempt = queue.driver().with(|locked| {
        if !locked.can_post(sender, &request) {
            // A task that only sends has no other occasion to poll.
            locked.poll_queue();
            if !locked.can_post(sender, &request) {
                return Err((request, locked.has_unpinned(sender.pair)));
            }
        }
        Ok(locked.post_detached(sender, request))
    });
    match attempt {
        Ok(posted) => posted.map(|()| Attempt::Posted),
        // An earlier request needs the copy's memory.
        Err((request, true)) if !bytes.is_empty() => {
            Ok(Attempt::MustWait(request.with_payload(bytes.into())))
        }
        Err((request, _)) => Ok(Attempt::MustWait(request)),
    }
}

impl<T: Transport> Queue<T> {
    #[inline(never)]
    pub(super) fn abandon(&self, key: usize) {
        if self.driver().is_ours() {
            self.driver().with(|locked| locked.abandon(self.pair(), key));
        }
    }

    /// See [`Locked::withdraw`].
    pub(super) fn withdraw(&self, key: usize) -> Option<Option<Buffer>> {
        self.driver().check_process().ok()?;
        self.driver().with(|locked| locked.withdraw(self.pair(), key))
    }
}

impl<T: Connected> Queue<T> {
    /// Resolves when all that was started before its first poll has finished, with whether all was delivered.
    pub(super) async fn drain(&self) -> Result<()> {
        self.driver().check_process()?;
        let stage = Stage::Submitted(self.driver().with(|locked| locked.submit_barrier(&self.sender)));
        let barrier = Transfer::<T, ()>::of_parts(self, None, stage);
        let drained = match barrier.await {
            Ok(()) => self.driver().with(|locked| locked.check_confirmable(self.pair())),
            Err(error) if self.driver().with(|locked| locked.flow(self.pair())) == Flow::Open => Err(error),
            // The connection has ended, but perhaps only after the peer had it all.
            Err(_) => delivery(self).await,
        };
        drained.map_err(|error| self.locate(error))
    }

    /// Waits until the peer has what has completed, on a device where that is still to be shown.
    pub(super) async fn confirm(&self) -> Result<()> {
        if self.resources.context().quirks().sends_complete_before_delivery() {
            self.drain().await
        } else {
            self.await_marker_reads().await
        }
    }

    /// A READ that was withdrawn may have had a marker ahead of it, which reads the same memory.
    async fn await_marker_reads(&self) -> Result<()> {
        self.driver().check_process()?;
        if self.driver().with(|locked| locked.has_marker_read(self.pair())) {
            self.drain().await
        } else {
            Ok(())
        }
    }
}

impl<T: Transport, R> fmt::Debug for Transfer<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
