//! The future that sends a message.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

use rdma_core_safe::{Buffer, Failed, Result};
use smallvec::SmallVec;

use super::engine::Engine;
use super::memory::Source;
use super::session::Session;
use super::shell::LONGEST_SPARE;
use super::waiting::{Submitted, Withdraw};
use crate::Returned;
use crate::driver::Outcome;
use crate::raw::Parts;

const WITHDRAW: Withdraw = |engine, shell, position| Engine::withdraw_message(engine, shell, position);

/// A message on its way, from [`Connection::send`](super::Connection::send). It yields `R`.
///
/// Messages arrive in the order in which these were first polled. A small one is copied, and this
/// finishes as soon as the peer has room for it. A larger one finishes once the peer has it.
///
/// # Cancel safety
///
/// The message arrives whole or not at all. If it was still waiting for room, dropping this withdraws
/// it. Otherwise **it still arrives**, and its buffer then goes to the pool. Forgetting this holds up
/// nobody.
#[must_use = "futures do nothing unless you `.await` or poll them"]
pub struct Sending<'a, R> {
    session: &'a Session,
    /// What is to be sent. A buffer stays here if the engine gets a copy of it.
    data: Parts<'a>,
    submitted: Option<Submitted<'a>>,
    is_started: bool,
    immediate: Option<u32>,
    returned: PhantomData<fn() -> R>,
}

impl<'a, R> Sending<'a, R> {
    #[inline]
    pub(super) fn new(session: &'a Session, data: Parts<'a>) -> Self {
        Self { session, data, submitted: None, is_started: false, immediate: None, returned: PhantomData }
    }

    /// Adds an immediate, which the peer finds in [`Message::immediate`](crate::Message::immediate).
    #[inline]
    pub fn immediate(mut self, value: u32) -> Self {
        self.immediate = Some(value);
        self
    }

    #[inline]
    fn poll_outcome(&mut self, context: &mut Context<'_>) -> Poll<Outcome> {
        if !mem::replace(&mut self.is_started, true) {
            match self.start() {
                Ok(Some(submitted)) => self.submitted = Some(submitted),
                finished => return Poll::Ready(self.finish(finished.map(drop), None)),
            }
        }
        let submitted = self.submitted.as_mut().expect("a send was polled after it had finished");
        Poll::Ready(match ready!(submitted.poll(context)).map_err(Failed::into_parts) {
            Ok(buffer) => self.finish(Ok(()), buffer),
            Err((error, buffer)) => self.finish(Err(error), buffer),
        })
    }

    /// Gives the caller's buffer back: the one that is still here, or else the one that the engine had.
    #[inline]
    fn finish(&mut self, result: Result<()>, returned: Option<Buffer>) -> Outcome {
        let buffer = mem::take(&mut self.data).into_buffer().or(returned);
        match result {
            Ok(()) => Ok(buffer),
            Err(error) => Err(Failed::new(error, buffer)),
        }
    }

    /// Returns `None` if that was all.
    #[inline]
    fn start(&mut self) -> Result<Option<Submitted<'a>>> {
        match self.data.as_slice() {
            Some(bytes) if bytes.len() <= self.session.small_len => self.start_small(bytes),
            _ => self.start_other(),
        }
    }

    #[inline]
    fn start_small(&self, bytes: &[u8]) -> Result<Option<Submitted<'a>>> {
        self.session.update(|engine, shell| {
            let is_sent = engine.try_send(shell, bytes, self.immediate)?;
            shell.io.stats.sent.add(bytes.len());
            Ok((!is_sent).then(|| {
                Submitted::new(self.session, shell, WITHDRAW, |_, id| {
                    engine.queue_small(id, bytes, self.immediate)
                })
            }))
        })
    }

    #[inline(never)]
    fn start_other(&mut self) -> Result<Option<Submitted<'a>>> {
        let (session, len, is_plain) = (self.session, self.data.len(), self.data.as_slice().is_some());
        let is_span = matches!(self.data, Parts::Span(_));
        if len == 0 || len <= session.small_len && !is_span {
            let mut joined = SmallVec::<[u8; 4096]>::new();
            self.data.for_each_slice(|bytes| joined.extend_from_slice(bytes));
            return self.start_small(&joined);
        }
        // Nothing is copied for a message that is refused.
        session.update(|engine, _| engine.check_long(len, !is_span))?;
        let source = match mem::take(&mut self.data) {
            Parts::Buffer(buffer) if is_plain => Source::Buffer(buffer.freeze()),
            Parts::Shared(shared) if is_plain => Source::Buffer(shared.clone()),
            #[cfg(feature = "bytes")]
            Parts::Bytes(bytes) => Source::Bytes(bytes.clone()),
            Parts::Span(span) => Source::Span(span.region().clone(), span.range()),
            other => {
                self.data = other;
                session.copy(&self.data)
            }
        };
        session.update(|engine, shell| {
            if let Err(error) = engine.check_open() {
                shell.recycle(source).into_iter().for_each(|buffer| self.data = Parts::Buffer(buffer));
                return Err(error);
            }
            shell.io.stats.sent.add(len);
            Ok(Some(Submitted::new(session, shell, WITHDRAW, |shell, id| {
                engine.queue_long(shell, Some(id), (source, len), self.immediate)
            })))
        })
    }
}

impl Session {
    /// Copies a long message to memory that is not registered.
    pub(super) fn copy(&self, data: &Parts<'_>) -> Source {
        let spare =
            (data.len() <= LONGEST_SPARE).then(|| self.update(|_, shell| shell.io.spare_copies.pop()));
        let mut copy = spare.flatten().unwrap_or_default();
        copy.clear();
        copy.reserve_exact(data.len());
        data.for_each_slice(|bytes| copy.extend_from_slice(bytes));
        Source::Heap(Arc::new(copy))
    }
}

impl<R: Returned> Future for Sending<'_, R> {
    type Output = Result<R, R::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_outcome(context).map(R::from_outcome)
    }
}

impl<R> fmt::Debug for Sending<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sending").finish_non_exhaustive()
    }
}
