//! The future that waits for a message.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use rdma_core_safe::internal::ended;
use rdma_core_safe::transport::Transport;
use rdma_core_safe::{Completion, Error, ErrorKind, Result};

use super::queue::Queue;
use crate::driver::{Driver, Key, Locked, Reader, Spin, Wait};

pub(super) const RESET: Error =
    ended(Error::from_static(ErrorKind::Cancelled, "the queue pair failed or was reset during the receive"));

/// It dequeues only in the poll that returns `Ready`, so cancelling it loses nothing.
pub(super) struct Receive<'a, T: Transport> {
    queue: &'a Queue<T>,
    message: NextMessage,
    spin: Spin,
}

struct NextMessage {
    pair: usize,
    reader: Reader,
    /// The pair's epoch at the first poll.
    epoch: Option<u32>,
    found: Option<Result<Completion>>,
}

impl Wait for NextMessage {
    /// The result is left in `found`, so that it is not copied from call to call.
    type Output = ();

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn check(&mut self, locked: &mut Locked<'_>) -> Option<()> {
        let (pair, mut scope) = locked.pair(self.pair);
        let epoch = pair.health.epoch();
        if *self.epoch.get_or_insert(epoch) != epoch {
            return self.check_slowly(locked, true);
        }
        let found = match pair.receives.receive_at_once(&mut scope, &mut self.reader) {
            Some(message) => Ok(message.ok()?),
            None => return self.check_slowly(locked, false),
        };
        // There is nothing to drop: a result is taken in the poll that finds it.
        mem::forget(self.found.replace(found));
        if self.reader.key().is_some() {
            locked.leave_readers(self.pair, &mut self.reader, false);
        }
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

impl NextMessage {
    /// With `is_stale`, the queue pair has been reset since the first poll.
    #[inline(never)]
    fn check_slowly(&mut self, locked: &mut Locked<'_>, is_stale: bool) -> Option<()> {
        let (pair, mut scope) = locked.pair(self.pair);
        self.found = Some(if is_stale { Err(RESET) } else { pair.receive(&mut scope, &mut self.reader)? });
        locked.leave_readers(self.pair, &mut self.reader, is_stale);
        Some(())
    }
}

impl<'a, T: Transport> Receive<'a, T> {
    #[inline]
    pub(super) fn new(queue: &'a Queue<T>) -> Self {
        let message =
            NextMessage { pair: queue.handle.index(), reader: Reader::default(), epoch: None, found: None };
        Self { queue, message, spin: Spin::default() }
    }
}

impl<T: Transport> Future for Receive<'_, T> {
    type Output = Result<Completion>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { queue, message, spin } = self.get_mut();
        queue.driver().check_process()?;
        ready!(poll_message(queue.driver(), message, spin, context.waker()));
        Poll::Ready(match message.found.take().expect("it has been found") {
            Ok(completion) => Ok(completion),
            Err(error) => Err(queue.locate(error)),
        })
    }
}

/// One copy serves every transport and caller.
fn poll_message(driver: &Driver, message: &mut NextMessage, spin: &mut Spin, waker: &Waker) -> Poll<()> {
    driver.poll(message, spin, waker)
}

impl<T: Transport> Drop for Receive<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.queue.handle.drop_reader(&mut self.message.reader);
    }
}
