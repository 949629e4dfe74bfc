//! The state of one end, and the events that move it: completions, timers and failure.
//!
//! All of it runs under the session's lock, so it never drains the completion queue and never wakes
//! anybody: wakers go to the caller's `Wakeups`.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Instant;

use rdma_core_safe::{Error, Result};

use super::borrower::Borrower;
use super::ending::Ending;
use super::inbound::Inbound;
use super::keep_alive::KeepAlive;
use super::lender::Lender;
use super::outbound::Outbound;
use crate::Connection;
use crate::managed::options::Options;
use crate::managed::protocol::{Class, Credits, Frame, Hello};
use crate::time::Deadline;
use crate::wake::{Ticket, Waiters, Wakeups};

/// What a future waits for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Topic {
    Receive,
    Send,
    Other,
}

pub(crate) struct Machine {
    pub(super) raw: Connection,
    /// Runs `step`.
    pub(super) waker: Waker,
    pub(super) ticket: Ticket,
    pub(super) own: Hello,
    pub(super) peer: Hello,
    pub(crate) credits: Credits,
    pub(super) inbound: Inbound,
    pub(crate) outbound: Outbound,
    pub(crate) lender: Lender,
    pub(crate) borrower: Borrower,
    /// Control frames that wait for credit.
    pub(crate) outbox: VecDeque<Frame>,
    /// Frames that waited for room in the send queue, when the last was posted.
    pub(super) unsent: usize,
    /// The immediates of the peer's WRITEs.
    pub(super) notices: VecDeque<u32>,
    pub(super) waiters: [Waiters; 3],
    pub(super) ending: Ending,
    pub(super) keep_alive: KeepAlive,
    pub(super) failure: Option<Error>,
}

impl Machine {
    pub(super) fn new(raw: Connection, waker: Waker, options: &Options, own: Hello, peer: Hello) -> Self {
        let windows = own.windows_with(&peer);
        Self {
            raw,
            waker,
            ticket: Ticket::default(),
            own,
            peer,
            credits: Credits::new(windows),
            inbound: Inbound::new(windows[Class::Message as usize].into(), options.prefetch),
            outbound: Outbound::default(),
            lender: Lender::new(options, &own, &peer),
            borrower: Borrower::new(own.max_leases.into()),
            outbox: VecDeque::new(),
            unsent: 0,
            notices: VecDeque::new(),
            waiters: Default::default(),
            ending: Ending::default(),
            keep_alive: KeepAlive::new(options.keep_alive),
            failure: None,
        }
    }

    /// Takes in all that the raw connection has for us.
    pub(super) fn step(&mut self, wakeups: &mut Wakeups) {
        if self.failure.is_some() {
            return;
        }
        let received = self.take_frames(wakeups);
        // What finished before a failure still counts.
        let (fetched, ended) = (self.take_fetches(wakeups), self.take_end(wakeups));
        match received.and(fetched).and(ended) {
            Ok(()) if self.inbound.has_news() || self.ending.peer_has_finished() => {
                self.wake(Topic::Receive, wakeups)
            }
            Ok(()) => {}
            Err(error) => self.fail(error, wakeups),
        }
    }

    /// When `tick` is next needed.
    #[inline]
    pub(super) fn next_tick(&self) -> Option<Instant> {
        let times =
            [self.lender.next_expiry, self.keep_alive.next, self.ending.deadline.and_then(Deadline::instant)];
        times.into_iter().flatten().min()
    }

    pub(super) fn tick(&mut self, wakeups: &mut Wakeups) {
        let now = Instant::now();
        if self.lender.next_expiry.is_some_and(|at| at <= now) {
            self.lender.expire(now, &mut self.outbox);
            self.wake(Topic::Other, wakeups);
        }
        match self.keep_alive.check(now) {
            Ok(ping) => self.outbox.extend(ping.then_some(Frame::Ping)),
            Err(error) => self.fail(error, wakeups),
        }
        if let Some(deadline) = self.ending.deadline
            && deadline.instant().is_some_and(|at| at <= now)
        {
            self.fail(deadline.missed("deliver what was sent"), wakeups);
        }
    }

    /// Ends the connection: revokes every key, and tells all who wait.
    #[cold]
    pub(super) fn fail(&mut self, error: Error, wakeups: &mut Wakeups) {
        if self.failure.is_some() {
            return;
        }
        let (queue, error) = (&self.raw.queue, self.ending.explain(error));
        self.lender.end_all();
        self.ending.lost_messages = !self.outbound.is_empty();
        self.outbound.fail(&error, wakeups);
        self.inbound.abandon(queue, wakeups);
        let mut driver = queue.driver().lock();
        if let Some((_, key)) = self.ending.posted.take() {
            driver.abandon(key, true, wakeups);
        }
        driver.unwatch_receives(queue.lane(), &mut self.ticket);
        self.waiters.iter_mut().for_each(|waiters| _ = waiters.wake(wakeups));
        self.failure = Some(error);
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.failure.is_none()
    }

    /// `found`, or else the failure.
    pub(crate) fn or_failure<R>(&self, found: Option<R>) -> Option<Result<R>> {
        found.map(Ok).or_else(|| self.failure.clone().map(Err))
    }

    #[inline]
    pub(crate) fn wake(&mut self, topic: Topic, wakeups: &mut Wakeups) {
        self.waiters[topic as usize].wake(wakeups);
    }
}
