//! The futures that wait on a queue pair: for a message, for its sends to be delivered, and for its end.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use rdma_core_safe::transport::Transport;
use rdma_core_safe::{Completion, Error, ErrorKind, Result};

use super::queue::Queue;
use crate::budget;
use crate::driver::{Driver, Locked, Spin, Ticket, Wait};

pub(super) const RESET: Error =
    Error::from_static(ErrorKind::Cancelled, "the queue pair failed or was reset during the receive")
        .ending();

/// It dequeues only in the poll that returns `Ready`, so cancelling it loses nothing.
pub(super) struct Receive<'a, T: Transport> {
    queue: &'a Queue<T>,
    message: Message,
    spin: Spin,
}

struct Message {
    pair: usize,
    ticket: Ticket,
    /// The pair's epoch at the first poll.
    epoch: Option<u32>,
}

impl Wait for Message {
    type Output = Result<Completion>;

    #[inline]
    fn check(&mut self, locked: &mut Locked<'_>) -> Option<Self::Output> {
        let epoch = locked.epoch(self.pair);
        let is_stale = *self.epoch.get_or_insert(epoch) != epoch;
        let found = if is_stale { Err(RESET) } else { locked.receive(self.pair)? };
        if self.ticket.is_used() {
            locked.unwatch_messages(self.pair, &mut self.ticket, is_stale);
        }
        Some(found)
    }

    fn will_wake(&self, locked: &Locked<'_>, waker: &Waker) -> bool {
        locked.will_wake(&self.ticket, waker)
    }

    fn watch(&mut self, locked: &mut Locked<'_>, waker: Waker) {
        locked.watch_messages(self.pair, &mut self.ticket, waker);
    }
}

impl<'a, T: Transport> Receive<'a, T> {
    #[inline]
    pub(super) fn new(queue: &'a Queue<T>) -> Self {
        let message = Message { pair: queue.pair(), ticket: Ticket::default(), epoch: None };
        Self { queue, message, spin: Spin::default() }
    }
}

impl<T: Transport> Future for Receive<'_, T> {
    type Output = Result<Completion>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { queue, message, spin } = self.get_mut();
        queue.driver().check_process()?;
        ready!(budget::poll(context));
        let found = ready!(poll_message(queue.driver(), message, spin, context.waker()));
        budget::spend();
        Poll::Ready(found.map_err(|error| queue.locate(error)))
    }
}

/// One copy serves every transport and caller.
fn poll_message(
    driver: &Driver,
    message: &mut Message,
    spin: &mut Spin,
    waker: &Waker,
) -> Poll<Result<Completion>> {
    driver.poll(message, spin, waker)
}

impl<T: Transport> Drop for Receive<'_, T> {
    #[inline]
    fn drop(&mut self) {
        let Message { pair, ticket, .. } = &mut self.message;
        if ticket.is_used() && self.queue.driver().is_ours() {
            self.queue.driver().with(|locked| locked.unwatch_messages(*pair, ticket, true));
        }
    }
}

/// Resolves when a queue pair that has stopped holds no more sends, with whether all were delivered.
pub(super) async fn delivery<T: Transport>(queue: &Queue<T>) -> Result<()> {
    let watch: Watch = |locked, pair, ticket, waker| locked.watch_delivery(pair, ticket, waker);
    Condition { queue, ticket: Ticket::default(), check: |locked, pair| locked.delivered(pair), watch }
        .wait()
        .await
}

/// Resolves when the queue pair has failed or disconnected, with the cause.
pub(super) async fn ending<T: Transport>(queue: &Queue<T>) -> Error {
    if let Err(error) = queue.driver().check_process() {
        return error;
    }
    let watch: Watch = |locked, pair, ticket, waker| locked.watch_end(pair, ticket, waker);
    queue.locate(
        Condition { queue, ticket: Ticket::default(), check: |locked, pair| locked.ending(pair), watch }
            .wait()
            .await,
    )
}

/// Replaces a pair's waker for a condition.
type Watch = fn(&mut Locked<'_>, usize, &mut Ticket, Option<Waker>);

/// Something about a whole pair that any number of tasks can wait for.
struct Condition<'a, T: Transport, R> {
    queue: &'a Queue<T>,
    ticket: Ticket,
    check: fn(&mut Locked<'_>, usize) -> Option<R>,
    watch: Watch,
}

impl<T: Transport, R> Condition<'_, T, R> {
    async fn wait(mut self) -> R {
        let (driver, mut spin) = (self.queue.driver(), Spin::default());
        std::future::poll_fn(|context| driver.poll(&mut self, &mut spin, context.waker())).await
    }
}

impl<T: Transport, R> Wait for Condition<'_, T, R> {
    type Output = R;

    fn check(&mut self, locked: &mut Locked<'_>) -> Option<R> {
        (self.check)(locked, self.queue.pair())
    }

    fn watch(&mut self, locked: &mut Locked<'_>, waker: Waker) {
        (self.watch)(locked, self.queue.pair(), &mut self.ticket, Some(waker));
    }
}

impl<T: Transport, R> Drop for Condition<'_, T, R> {
    fn drop(&mut self) {
        if self.ticket.is_used() && self.queue.driver().is_ours() {
            self.queue
                .driver()
                .with(|locked| (self.watch)(locked, self.queue.pair(), &mut self.ticket, None));
        }
    }
}
