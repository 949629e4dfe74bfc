//! The future of every verb on a send queue.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, future, mem};

use rdma_core_safe::transport::{Rc, Transport};
use rdma_core_safe::{Buffer, Error, ErrorKind, Failed, Operation, RemoteKey, Request, Result};

use super::data::Returned;
use super::queue::Queue;
use crate::budget;
use crate::driver::{Locked, Outcome, Spin, Wait};

/// A SEND, WRITE, READ, atomic or flush, which yields `R` when the device has completed it.
///
/// It is posted when first polled, or when the send queue has room, first come first served. On RC,
/// success means that the peer's device has acknowledged it. On UC and UD, and for a SEND or WRITE on iWARP,
/// it means only that it has left.
///
/// # Cancel safety
///
/// Dropping or forgetting it is always safe, and holds up nobody. If it was still waiting for room,
/// dropping it withdraws it. If it was already posted, **it may still take effect**, and its buffer
/// goes back to the pool once the device has finished.
#[must_use = "futures do nothing unless you `.await` or poll them"]
pub struct Transfer<'a, T: Transport, R> {
    submission: Submission<'a, T>,
    spin: Spin,
    returned: PhantomData<fn() -> R>,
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
    Refused(Failed<Option<Buffer>>),
    /// With its key in the driver.
    Submitted(usize),
}

impl<T: Transport> Wait for Submission<'_, T> {
    type Output = Outcome;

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
    fn check(&mut self, locked: &mut Locked<'_>) -> Option<Outcome> {
        let Stage::Submitted(key) = self.stage else { return Some(self.refusal()) };
        let outcome = locked.collect(key)?;
        mem::forget(mem::replace(&mut self.stage, Stage::Idle));
        Some(outcome)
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

impl<T: Transport> Submission<'_, T> {
    #[cold]
    fn refusal(&mut self) -> Outcome {
        match mem::replace(&mut self.stage, Stage::Idle) {
            Stage::Refused(refused) => Err(refused),
            _ => panic!("a transfer was polled after it had finished"),
        }
    }
}

impl<'a, T: Transport, R> Transfer<'a, T, R> {
    #[inline]
    pub(crate) fn new(queue: &'a Queue<T>, request: Result<Request<'a, T>, Failed<Option<Buffer>>>) -> Self {
        let (request, stage) = match request {
            Ok(request) => (Some(request), Stage::Idle),
            Err(refused) => (None, Stage::Refused(refused)),
        };
        Self {
            submission: Submission { queue, request, stage },
            spin: Spin::default(),
            returned: PhantomData,
        }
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
    /// It is known to have finished when a later, ordinary transfer has, or
    /// [`close`](crate::Connection::close); dropping the queue pair before that may lose it.
    #[inline]
    #[doc(alias = "IBV_SEND_SIGNALED")]
    pub async fn unsignalled(mut self) -> Result<()> {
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

impl<R> Transfer<'_, Rc, R> {
    /// Starts only after all earlier READs and atomics have finished.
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
        let Self { submission, spin, .. } = self.get_mut();
        let outcome = ready!(submission.queue.driver().poll(submission, spin, context.waker()));
        Poll::Ready(R::from_outcome(outcome.map_err(|failed| locate(submission.queue, failed))))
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

#[cold]
fn locate<T: Transport>(queue: &Queue<T>, failed: Failed<Option<Buffer>>) -> Failed<Option<Buffer>> {
    let (error, buffer) = failed.into_parts();
    Failed::new(queue.locate(error), buffer)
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
    if request.borrowed_len() > sender.inline_len {
        request = request.into_owned(&sender.pool)?;
    }
    queue.driver().with(|locked| {
        if !locked.can_post(sender, &request) {
            // A task that only sends has no other occasion to poll.
            locked.poll_queue();
            if !locked.can_post(sender, &request) {
                return Ok(Attempt::MustWait(request));
            }
        }
        locked.post_detached(sender, request).map(|()| Attempt::Posted)
    })
}

impl<T: Transport> Queue<T> {
    #[inline(never)]
    pub(super) fn abandon(&self, key: usize) {
        if self.driver().is_ours() {
            self.driver().with(|locked| locked.abandon(self.pair(), key));
        }
    }
}

impl<T: Transport, R> fmt::Debug for Transfer<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
