//! The futures' ways of waiting on a session.

use std::task::{Context, Poll, ready};

use super::engine::{Engine, Host, Topic};
use super::memory::Real;
use super::session::Session;
use super::shell::Shell;
use crate::budget;
use crate::driver::{Outcome, Spin};
use crate::lists::{Position, Ticket};

/// One future's place among those who wait for news on a topic.
#[derive(Debug)]
pub(super) struct Waiting {
    topic: Topic,
    ticket: Ticket,
    spin: Spin,
}

impl Waiting {
    #[inline]
    pub(super) fn new(topic: Topic) -> Self {
        Self { topic, ticket: Ticket::default(), spin: Spin::default() }
    }

    /// Returns what `check` finds, or waits for news on the topic. A loop that always finds something yields now
    /// and then.
    #[inline]
    pub(super) fn poll<R>(
        &mut self,
        session: &Session,
        context: &mut Context<'_>,
        check: impl FnMut(&mut Engine<Real>, &mut Shell<'_>) -> Option<R>,
    ) -> Poll<R> {
        ready!(budget::poll(context));
        let found = ready!(self.poll_at_once(session, context, check));
        budget::spend();
        Poll::Ready(found)
    }

    /// As `poll`, for a future that must do its work at the first poll.
    #[inline]
    pub(super) fn poll_at_once<R>(
        &mut self,
        session: &Session,
        context: &mut Context<'_>,
        mut check: impl FnMut(&mut Engine<Real>, &mut Shell<'_>) -> Option<R>,
    ) -> Poll<R> {
        // A new reader mostly has to wait, and one that has been woken mostly has not.
        let may_be_ready = self.topic == Topic::Send || self.ticket.is_used();
        session.poll((&mut self.spin, may_be_ready), context, |engine, shell, waker| {
            let found = check(engine, shell);
            let old =
                shell.io.sleepers.watch(self.topic, &mut self.ticket, waker.take_if(|_| found.is_none()));
            shell.wakeups.discard(old);
            found
        })
    }

    /// Gives up its place. A message that it was woken for wakes another reader.
    #[inline]
    pub(super) fn leave(&mut self, session: &Session) {
        if self.ticket.is_used() {
            session.update_on_drop(|engine, shell| {
                let old = shell.io.sleepers.watch(self.topic, &mut self.ticket, None);
                if self.topic == Topic::Receive && old.is_none() && engine.has_message() {
                    shell.wake(Topic::Receive);
                }
                shell.wakeups.discard(old);
            });
        }
    }
}

/// A `Waiting` that gives up its place when it is dropped.
pub(super) struct Wait<'a> {
    session: &'a Session,
    pub(super) waiting: Waiting,
}

impl<'a> Wait<'a> {
    #[inline]
    pub(super) fn new(session: &'a Session, topic: Topic) -> Self {
        Self { session, waiting: Waiting::new(topic) }
    }

    /// Waits until `check` finds something. That happens only in the poll that returns it.
    #[inline]
    pub(super) fn until<R>(
        mut self,
        mut check: impl FnMut(&mut Engine<Real>, &mut Shell<'_>) -> Option<R>,
    ) -> impl Future<Output = R> {
        std::future::poll_fn(move |context| match self.waiting.topic {
            Topic::Receive => self.waiting.poll(self.session, context, &mut check),
            _ => self.waiting.poll_at_once(self.session, context, &mut check),
        })
    }
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        self.waiting.leave(self.session);
    }
}

/// Withdraws what waits at a position in one of the engine's lines.
pub(super) type Withdraw = fn(&mut Engine<Real>, &mut Shell<'_>, Position);

/// A send or an operation that the engine has. Dropping it withdraws that, if it still can.
pub(super) struct Submitted<'a> {
    session: &'a Session,
    /// `None` once its outcome has been taken.
    id: Option<usize>,
    position: Position,
    withdraw: Withdraw,
    spin: Spin,
}

impl<'a> Submitted<'a> {
    /// `submit` is given the id under which the engine is to report.
    pub(super) fn new(
        session: &'a Session,
        shell: &mut Shell<'_>,
        withdraw: Withdraw,
        submit: impl FnOnce(&mut Shell<'_>, usize) -> Position,
    ) -> Self {
        let id = shell.io.outcomes.insert();
        Self { session, id: Some(id), position: submit(shell, id), withdraw, spin: Spin::default() }
    }

    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Outcome> {
        let id = self.id.expect("a future was polled after it had finished");
        let outcome = ready!(
            self.session
                .poll((&mut self.spin, false), context, |_, shell, waker| shell.io.outcomes.poll(id, waker))
        );
        self.id = None;
        Poll::Ready(outcome)
    }
}

impl Drop for Submitted<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.session.update_on_drop(|engine, shell| {
                shell.io.outcomes.abandon(id, shell.wakeups);
                (self.withdraw)(engine, shell, self.position);
            });
        }
    }
}
