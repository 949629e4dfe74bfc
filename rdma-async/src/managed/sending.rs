//! The future that sends a message.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

use rdma_core_safe::{Access, Buffer, Error, ErrorKind, Exposed, Failed, Result};

use super::engine::Session;
use crate::Returned;
use crate::driver::{Outcome, Spin};
use crate::raw::Borrowed;

/// A message on its way, from [`Connection::send`](super::Connection::send). It yields `R`.
///
/// Messages arrive in the order in which these were first polled. A small one is copied, and this
/// finishes as soon as the peer has room for it. A large one finishes once the peer has fetched it:
/// straight from a [`Buffer`], or from a copy of anything borrowed or chained.
///
/// # Cancel safety
///
/// The message arrives whole or not at all. If it was still waiting for room, dropping this withdraws
/// it. Otherwise **it still arrives**, and its buffer then goes to the pool. Forgetting this holds up
/// nobody.
#[must_use = "futures do nothing unless you `.await` or poll them"]
pub struct Sending<'a, R> {
    session: &'a Session,
    spin: Spin,
    /// The caller's buffer while it is not exposed, or the bytes that it lent us.
    data: Result<Buffer, Borrowed<'a>>,
    stage: Stage,
    immediate: Option<u32>,
    returned: PhantomData<fn() -> R>,
}

enum Stage {
    New,
    /// Its key among the outbound messages.
    Queued(usize),
    Finished,
}

const NOTHING: Result<Buffer, Borrowed<'_>> = Err(Borrowed::Bytes(&[]));

impl<'a, R> Sending<'a, R> {
    #[inline]
    pub(super) fn new(session: &'a Session, data: Result<Buffer, Borrowed<'a>>) -> Self {
        Self {
            session,
            spin: Spin::default(),
            data,
            stage: Stage::New,
            immediate: None,
            returned: PhantomData,
        }
    }

    /// Adds an immediate, which the peer finds in [`Message::immediate`](crate::Message::immediate).
    #[inline]
    pub fn immediate(mut self, value: u32) -> Self {
        self.immediate = Some(value);
        self
    }

    #[inline]
    fn bytes(&self) -> Borrowed<'_> {
        self.data.as_ref().map_or_else(|&borrowed| borrowed, Borrowed::Chain)
    }

    /// Gives the caller's buffer back: the one that we hold, or else the one that was exposed.
    #[inline]
    fn finish(&mut self, result: Result<()>, exposed: Option<Buffer>) -> Poll<Outcome> {
        self.stage = Stage::Finished;
        let buffer = mem::replace(&mut self.data, NOTHING).ok().or(exposed);
        Poll::Ready(match result {
            Ok(()) => Ok(buffer),
            Err(error) => Err(Failed::new(error, buffer)),
        })
    }

    #[inline]
    fn poll_outcome(&mut self, context: &mut Context<'_>) -> Poll<Outcome> {
        if let Stage::New = self.stage {
            let (bytes, immediate) = (self.bytes(), self.immediate);
            let started = match bytes.len() {
                len if len <= self.session.small_len => self.session.update(|machine, wakeups| {
                    machine.send_small(len, |out| bytes.copy_to(out), immediate, wakeups)
                }),
                _ => self.start_large().map(Some),
            };
            match started {
                Ok(Some(key)) => self.stage = Stage::Queued(key),
                finished => return self.finish(finished.map(drop), None),
            }
        }
        self.poll_queued(context)
    }

    #[inline(never)]
    fn start_large(&mut self) -> Result<usize> {
        let exposed = self.expose()?;
        Ok(self.session.update(|machine, _| machine.send_large(exposed, self.immediate)))
    }

    #[inline(never)]
    fn poll_queued(&mut self, context: &mut Context<'_>) -> Poll<Outcome> {
        let Stage::Queued(key) = self.stage else { panic!("a send was polled after it had finished") };
        let outcome = ready!(
            self.session.poll(&mut self.spin, context, |machine, _, waker| machine.outbound.poll(key, waker))
        );
        match outcome.map_err(Failed::into_parts) {
            Ok(buffer) => self.finish(Ok(()), buffer),
            Err((error, buffer)) => self.finish(Err(error), buffer),
        }
    }

    /// Exposes the caller's buffer, or a copy of what is borrowed or chained.
    fn expose(&mut self) -> Result<Exposed> {
        let session = self.session;
        check_large(session, self.bytes().len())?;
        match mem::replace(&mut self.data, NOTHING) {
            Ok(buffer) if buffer.segments().count() == 1 => {
                session.raw.resources().expose(buffer, Access::REMOTE_READ).map_err(|failed| {
                    let (error, buffer) = failed.into_parts();
                    self.data = Ok(buffer);
                    error
                })
            }
            other => {
                self.data = other;
                expose_copy(session, self.bytes())
            }
        }
    }
}

fn check_large(session: &Session, len: usize) -> Result<()> {
    let limit = session.peer.max_message_len;
    if len > limit as usize {
        let message = format_args!("cannot send a message of {len} bytes: the peer's limit is {limit}");
        return Err(Error::new(ErrorKind::LimitExceeded, message));
    }
    if !session.options.raw.access.contains(Access::REMOTE_READ) {
        let message =
            "cannot send a large message: the peer fetches it, which this connection's access does not allow";
        return Err(Error::from_static(ErrorKind::PermissionDenied, message));
    }
    Ok(())
}

pub(super) fn expose_copy(session: &Session, bytes: Borrowed<'_>) -> Result<Exposed> {
    let mut copy = session.raw.pool().with_capacity(bytes.len())?;
    copy.select(0..bytes.len());
    bytes.copy_to(&mut copy);
    Ok(session.raw.resources().expose(copy, Access::REMOTE_READ)?)
}

impl Borrowed<'_> {
    #[inline]
    fn len(self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Chain(chain) => chain.segments().map(|segment| segment.len()).sum(),
        }
    }

    #[inline]
    fn copy_to(self, mut out: &mut [u8]) {
        match self {
            Self::Bytes(bytes) => out.copy_from_slice(bytes),
            Self::Chain(chain) => {
                for segment in chain.segments() {
                    let (part, rest) = out.split_at_mut(segment.len());
                    part.copy_from_slice(segment);
                    out = rest;
                }
            }
        }
    }
}

impl<R: Returned> Future for Sending<'_, R> {
    type Output = Result<R, R::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_outcome(context).map(R::from_outcome)
    }
}

impl<R> Drop for Sending<'_, R> {
    #[inline]
    fn drop(&mut self) {
        if let Stage::Queued(key) = self.stage {
            let _dropped_unlocked = self.session.update(|machine, _| machine.outbound.withdraw(key));
        }
    }
}

impl<R> fmt::Debug for Sending<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sending").finish_non_exhaustive()
    }
}
