//! The futures that wait on a lane: for a message, and for its sends to be delivered.

use std::pin::Pin;
use std::task::{Context, Poll};

use rdma_core_safe::transport::Transport;
use rdma_core_safe::{Completion, Error, ErrorKind, Result};

use super::queue::Queue;
use crate::driver::{Progress, Spin, State};
use crate::wake::{Ticket, Wakeups};

const RESET: Error =
    Error::from_static(ErrorKind::Cancelled, "the queue pair failed or was reset during the receive");

/// It dequeues only in the poll that returns `Ready`, so cancelling it loses nothing.
pub(super) struct Receive<'a, T: Transport> {
    queue: &'a Queue<T>,
    ticket: Ticket,
    spin: Spin,
    /// The lane's epoch when it first had to wait.
    epoch: Option<u32>,
}

impl<'a, T: Transport> Receive<'a, T> {
    #[inline]
    pub(super) fn new(queue: &'a Queue<T>) -> Self {
        Self { queue, ticket: Ticket::default(), spin: Spin::default(), epoch: None }
    }
}

impl<T: Transport> Future for Receive<'_, T> {
    type Output = Result<Completion>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { queue, ticket, spin, epoch } = self.get_mut();
        let (lane, waker) = (queue.lane(), context.waker());
        let mut wakeups = Wakeups::default();
        let mut state = queue.driver().lock();
        let (mut found, epoch) = (None, *epoch.get_or_insert(state.epoch(lane)));
        let mut take = |state: &mut State| {
            found = if epoch != state.epoch(lane) { Some(Err(RESET)) } else { state.receive(lane) };
            found.is_some()
        };
        let mut check =
            |state: &mut State| (epoch != state.epoch(lane) || !state.is_idle(lane)) && take(state);
        if !check(&mut state)
            && let Progress::Sleeping = queue.driver().poll(&mut state, &mut wakeups, spin, waker, check)
        {
            state.watch_receives(lane, ticket, waker);
        }
        let Some(found) = found else { return Poll::Pending };
        state.unwatch_receives(lane, ticket);
        state.wake_if_starved(&mut wakeups);
        Poll::Ready(found)
    }
}

impl<T: Transport> Drop for Receive<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.ticket.is_used() {
            let waker = self.queue.driver().lock().unwatch_receives(self.queue.lane(), &mut self.ticket);
            drop(waker);
        }
    }
}

/// Resolves when no send is left, with whether all were delivered.
pub(super) struct Delivery<'a, T: Transport> {
    queue: &'a Queue<T>,
    ticket: Ticket,
    spin: Spin,
}

impl<'a, T: Transport> Delivery<'a, T> {
    pub(super) fn new(queue: &'a Queue<T>) -> Self {
        Self { queue, ticket: Ticket::default(), spin: Spin::default() }
    }
}

impl<T: Transport> Future for Delivery<'_, T> {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { queue, ticket, spin } = self.get_mut();
        let (lane, waker) = (queue.lane(), context.waker());
        let mut wakeups = Wakeups::default();
        let mut state = queue.driver().lock();
        let is_ready = |state: &mut State| state.delivered(lane).is_some();
        if let Progress::Sleeping = queue.driver().poll(&mut state, &mut wakeups, spin, waker, is_ready) {
            state.watch_delivery(lane, ticket, waker);
        }
        state.delivered(lane).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T: Transport> Drop for Delivery<'_, T> {
    fn drop(&mut self) {
        let waker = self.queue.driver().lock().unwatch_delivery(self.queue.lane(), &mut self.ticket);
        drop(waker);
    }
}
