//! The future of every verb on a send queue.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::{fmt, mem};

use rdma_core_safe::transport::{Rc, Transport};
use rdma_core_safe::{
    Buffer, Error, ErrorKind, Failed, Operation, Payload, RemoteKey, Request, Result, SharedBuffer,
};

use super::message::Message;
use super::queue::Queue;
use crate::driver::{Guard, Outcome, Progress, Spin};
use crate::wake::Wakeups;

/// Bytes to send or write: a [`Buffer`], which the future gives back, or a borrowed [`SharedBuffer`],
/// `[u8]`, `str` or [`Message`].
///
/// Those last three travel inline if they fit, and are otherwise copied to a buffer from the pool.
pub trait Data<'a>: sealed::Data<'a> {
    /// `Buffer` for a buffer, and `()` for what is borrowed.
    type Returned: Returned;
}

/// What a [`Transfer`] yields on success: a [`Buffer`], `()`, or an atomic's `u64`.
pub trait Returned: sealed::Returned {
    /// [`Failed`] with the buffer for a `Buffer`, and otherwise [`Error`].
    ///
    /// The buffer is missing only if the device has failed so badly that it will not let go of it.
    type Error: Into<Error> + std::error::Error + Send + 'static;

    #[doc(hidden)]
    fn from_outcome(outcome: Result<Option<Buffer>, Failed<Option<Buffer>>>) -> Result<Self, Self::Error>;
}

pub(crate) mod sealed {
    use super::*;

    pub trait Data<'a>: Sized {
        fn into_payload(self) -> Payload<'a>;
        /// The buffer, or else the borrowed bytes.
        fn into_parts(self) -> Result<Buffer, Borrowed<'a>>;
    }

    #[derive(Clone, Copy, Debug)]
    pub enum Borrowed<'a> {
        Bytes(&'a [u8]),
        Chain(&'a Buffer),
    }

    pub trait Returned: Sized {}
}

impl<'a> sealed::Data<'a> for Buffer {
    #[inline]
    fn into_payload(self) -> Payload<'a> {
        self.into()
    }

    #[inline]
    fn into_parts(self) -> Result<Buffer, sealed::Borrowed<'a>> {
        Ok(self)
    }
}

impl Data<'_> for Buffer {
    type Returned = Buffer;
}

macro_rules! borrowed {
    ($([$($generics:tt)*] $source:ty, $variant:ident, |$this:ident| $payload:expr;)*) => {$(
        impl<'a, $($generics)*> sealed::Data<'a> for &'a $source {
            #[inline]
            fn into_payload(self) -> Payload<'a> {
                let $this = self;
                $payload.into()
            }

            #[inline]
            fn into_parts(self) -> Result<Buffer, sealed::Borrowed<'a>> {
                let $this = self;
                Err(sealed::Borrowed::$variant($payload))
            }
        }

        impl<'a, $($generics)*> Data<'a> for &'a $source {
            type Returned = ();
        }
    )*};
}

borrowed! {
    [] SharedBuffer, Chain, |shared| shared;
    [] [u8], Bytes, |bytes| bytes;
    [const N: usize] [u8; N], Bytes, |bytes| bytes;
    [] Vec<u8>, Bytes, |bytes| bytes.as_slice();
    [] str, Bytes, |text| text.as_bytes();
    [] String, Bytes, |text| text.as_bytes();
    [] Message, Bytes, |message| &message[..];
}

#[cold]
fn no_buffer() -> Error {
    Error::from_static(ErrorKind::Other, "a request came back without its buffer")
}

impl sealed::Returned for Buffer {}
impl Returned for Buffer {
    type Error = Failed<Option<Buffer>>;

    #[inline]
    fn from_outcome(outcome: Outcome) -> Result<Self, Self::Error> {
        outcome?.ok_or_else(|| Failed::new(no_buffer(), None))
    }
}

impl sealed::Returned for () {}
impl Returned for () {
    type Error = Error;

    #[inline]
    fn from_outcome(outcome: Outcome) -> Result<()> {
        outcome.map(drop).map_err(Error::from)
    }
}

impl sealed::Returned for u64 {}
impl Returned for u64 {
    type Error = Error;

    #[inline]
    fn from_outcome(outcome: Outcome) -> Result<u64> {
        outcome?
            .and_then(|buffer| buffer.first_chunk().copied())
            .map(u64::from_ne_bytes)
            .ok_or_else(no_buffer)
    }
}

/// A SEND, WRITE, READ or atomic, which yields `R` when the device has completed it.
///
/// It is posted when first polled, or when the send queue has room, first come first served. On RC,
/// success means that the peer's device has acknowledged it; otherwise only that it has left.
///
/// # Cancel safety
///
/// Dropping or forgetting it is always safe, and holds up nobody. If it was still waiting for room,
/// dropping it withdraws it. If it was already posted, **it may still take effect**, and its buffer
/// goes back to the pool once the device has finished.
#[must_use = "futures do nothing unless you `.await` or poll them"]
pub struct Transfer<'a, T: Transport, R> {
    queue: &'a Queue<T>,
    /// Until it is submitted.
    request: Option<Request<'a, T>>,
    stage: Stage,
    spin: Spin,
    committed: bool,
    returned: PhantomData<fn() -> R>,
}

enum Stage {
    /// It is new, or has finished.
    Idle,
    Refused(Failed<Option<Buffer>>),
    Submitted(usize),
}

impl<'a, T: Transport, R> Transfer<'a, T, R> {
    #[inline]
    pub(crate) fn new(queue: &'a Queue<T>, request: Result<Request<'a, T>, Failed<Option<Buffer>>>) -> Self {
        let (request, stage) = match request {
            Ok(request) => (Some(request), Stage::Idle),
            Err(refused) => (None, Stage::Refused(refused)),
        };
        Self { queue, request, stage, spin: Spin::default(), committed: false, returned: PhantomData }
    }

    /// Whether it is posted even if it is dropped while it waits for room.
    pub(crate) fn committed(mut self, committed: bool) -> Self {
        self.committed = committed;
        self
    }

    /// Adds an immediate to a SEND or WRITE. It makes a WRITE arrive as an empty
    /// [`Message`], once the data is in place.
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
        self.request = self.request.take().map(change);
        self
    }
}

impl<T: Transport, R: Returned> Transfer<'_, T, R> {
    /// Finishes a SEND or WRITE once it is posted, as a socket's `write` does. That spares the device
    /// a completion, and this task a wake-up. If the send queue is full, it waits as usual.
    /// A READ or atomic, whose result would be lost, is refused.
    ///
    /// Its buffer goes back to the pool, and a later failure shows in the queue pair's other calls.
    /// It is known to have finished when a later, ordinary transfer has, or
    /// [`close`](crate::Connection::close); dropping the queue pair before that may lose it.
    #[inline]
    #[doc(alias = "IBV_SEND_SIGNALED")]
    pub async fn unsignalled(mut self) -> Result<()> {
        if let Some(request) = self.request.take() {
            if !matches!(request.operation(), Operation::Send | Operation::Write) {
                return Err(Error::from_static(
                    ErrorKind::InvalidInput,
                    "only a SEND or WRITE can be unsignalled; await a READ or atomic for its result",
                ));
            }
            match self.queue.post_unsignalled(request) {
                Ok(posted) => return posted,
                Err(request) => self.request = Some(request),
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
        let this = self.get_mut();
        let (queue, mut wakeups) = (this.queue, Wakeups::default());
        let mut state = queue.driver().lock();
        let mut posted = None;
        if let Some(request) = this.request.take_if(|request| state.can_post(&queue.sender, request)) {
            match queue.driver().post_and_poll(&mut state, &queue.sender, request, &mut wakeups) {
                Ok(buffer) => return Poll::Ready(R::from_outcome(Ok(buffer))),
                Err(key) => posted = Some(key),
            }
        }
        this.poll_on(posted, state, &mut wakeups, context.waker()).map(R::from_outcome)
    }
}

impl<T: Transport, R> Transfer<'_, T, R> {
    /// The rest of `poll`. It is given a key if the request was just posted, and the queue polled.
    #[inline(never)]
    fn poll_on(
        &mut self,
        posted: Option<usize>,
        mut state: Guard<'_>,
        wakeups: &mut Wakeups,
        waker: &Waker,
    ) -> Poll<Outcome> {
        let key = match (posted, &self.stage) {
            (Some(key), _) | (_, &Stage::Submitted(key)) => key,
            _ => match (self.request.take(), mem::replace(&mut self.stage, Stage::Idle)) {
                (Some(request), _) => state.submit(&self.queue.sender, request, wakeups),
                (None, Stage::Refused(refused)) => return Poll::Ready(Err(refused)),
                (None, _) => panic!("a transfer was polled after it had finished"),
            },
        };
        self.stage = Stage::Submitted(key);
        let driver = self.queue.driver();
        if posted.is_none() && !state.is_answered(key) {
            driver.drain_batch(&mut state, wakeups);
        }
        match driver.wait(&mut state, wakeups, &mut self.spin, waker, |state| state.is_answered(key)) {
            Progress::Ready => self.stage = Stage::Idle,
            Progress::Yielding => {}
            Progress::Sleeping => state.watch_transfer(key, waker),
        }
        state.collect(key).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T: Transport, R> Drop for Transfer<'_, T, R> {
    #[inline]
    fn drop(&mut self) {
        if let Stage::Submitted(key) = self.stage {
            self.queue.abandon(key, !self.committed);
        }
    }
}

impl<T: Transport> Queue<T> {
    /// Gives the request back if it would have to wait.
    #[inline]
    fn post_unsignalled<'a>(&self, mut request: Request<'a, T>) -> Result<Result<()>, Request<'a, T>> {
        if request.borrowed_len() > self.queue_pair().capacities().inline_len {
            request = match request.into_owned(&self.sender.pool) {
                Ok(request) => request,
                Err(error) => return Ok(Err(error)),
            };
        }
        let mut wakeups = Wakeups::default();
        let mut state = self.driver().lock();
        if !state.can_post(&self.sender, &request) {
            // A task that only sends has no other occasion to poll.
            self.driver().drain_batch(&mut state, &mut wakeups);
            if !state.can_post(&self.sender, &request) {
                return Err(request);
            }
        }
        Ok(state.post_unsignalled(&self.sender, request, &mut wakeups))
    }

    #[inline(never)]
    pub(crate) fn abandon(&self, key: usize, withdraw: bool) {
        let mut wakeups = Wakeups::default();
        let waker = self.driver().lock().abandon(key, withdraw, &mut wakeups);
        drop(waker);
    }
}

impl<T: Transport, R> fmt::Debug for Transfer<'_, T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
