//! Waiting for a message, as one of the driver's readers.

use std::task::{Context, Poll, Waker, ready};

use rdma_core_safe::{Error, Result};

use super::engine::Unread;
use super::session::{Core, Session};
use crate::driver::{Key, Locked, Reader, Spin, Wait};

/// One future's or stream's place among the readers. It takes a message only in the poll that returns it.
pub(super) struct Receiver {
    taking: Taking,
    spin: Spin,
}

struct Taking {
    pair: usize,
    for_stream: bool,
    reader: Reader,
    found: Option<Unread>,
}

impl Wait for Taking {
    /// A message is left in `found`, so that it is not copied from call to call. With none, the messages have ended.
    type Output = ();

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn check(&mut self, locked: &mut Locked<'_>) -> Option<()> {
        if !locked.pair(self.pair).0.is_readable() {
            return None;
        }
        locked.with_protocol(self.pair, |session: &mut Session, io| {
            session.take_message(io, self.for_stream, &mut self.found);
            io.receives.readers.note_progress();
            io.receives.readers.leave(&mut io.scope, &mut self.reader);
        });
        Some(())
    }

    #[inline]
    fn key(&self) -> Option<Key> {
        self.reader.key()
    }

    fn watch(&mut self, locked: &mut Locked<'_>, waker: Waker) {
        let (pair, mut scope) = locked.pair(self.pair);
        pair.watch_messages(&mut scope, &mut self.reader, waker);
    }
}

impl Receiver {
    #[inline]
    pub(super) fn new(core: &Core, for_stream: bool) -> Self {
        let taking = Taking {
            pair: core.raw.queue.handle.index(),
            for_stream,
            reader: Reader::default(),
            found: None,
        };
        Self { taking, spin: Spin::default() }
    }

    #[inline]
    pub(super) fn poll(&mut self, core: &Core, context: &mut Context<'_>) -> Poll<Result<Unread>> {
        core.raw.queue.driver().check_process()?;
        ready!(self.poll_taking(core, context));
        Poll::Ready(self.taking.found.take().ok_or_else(|| end_of_messages(core)))
    }

    fn poll_taking(&mut self, core: &Core, context: &mut Context<'_>) -> Poll<()> {
        ready!(core.raw.queue.driver().poll(&mut self.taking, &mut self.spin, context.waker()));
        self.spin = Spin::default();
        Poll::Ready(())
    }

    /// Gives up its place. A message that it was woken for wakes another reader.
    #[inline]
    pub(super) fn leave(&mut self, core: &Core) {
        core.raw.queue.handle.drop_reader(&mut self.taking.reader);
    }
}

#[cold]
fn end_of_messages(core: &Core) -> Error {
    core.raw.queue.locate(core.update(|session, _| session.end_of_messages()).expect("they have ended"))
}

/// A [`Receiver`] that gives up its place when it is dropped.
pub(super) struct Receive<'a>(pub(super) &'a Core, pub(super) Receiver);

impl Drop for Receive<'_> {
    #[inline]
    fn drop(&mut self) {
        self.1.leave(self.0);
    }
}
