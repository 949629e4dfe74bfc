//! Where an id's events wait for a task, or go to an observer.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use rdma_core_safe::cm::{EventKind, Offer};
use rdma_core_safe::{Error, Process};

use super::link::Link;
use crate::clock::{Alarm, Clock};
use crate::lists::{List, Lists, Ticket};
use crate::stats::ListenerStats;
use crate::time::Deadline;
use crate::wake::{Wakeups, callback};

/// The most requests that wait for a listener, after which more are rejected.
pub(super) const BACKLOG: usize = 1024;

/// What an id hears.
pub(crate) enum Notice {
    Progress(EventKind),
    Request(Arc<Link>, Offer),
    /// The id is of no more use. This one is repeated to all who ask.
    Failed(Error),
}

type Observer = Arc<dyn Fn(Notice) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Mailbox(Mutex<State>);

#[derive(Default)]
struct State {
    notices: VecDeque<Notice>,
    failure: Option<Error>,
    /// How many requests have come, and how many of those found the backlog full.
    requests: u64,
    dropped: u64,
    /// A notice wakes them all. Waking one would stall the rest if that one were never polled again.
    asleep: List,
    wakers: Lists<Waker>,
    observer: Option<Observer>,
    /// What is still expected to happen, and by when.
    expected: Option<(Alarm, Error)>,
}

impl State {
    /// Replaces a future's waker, and returns the old one, to be dropped outside the lock.
    #[must_use]
    fn watch(&mut self, ticket: &mut Ticket, waker: Option<Waker>) -> Option<Waker> {
        self.wakers.replace(&mut self.asleep, ticket, waker)
    }
}

impl Mailbox {
    /// The next notice. Cancelling it loses none.
    pub(crate) fn next(&self) -> impl Future<Output = Notice> + Unpin + Send {
        Next { mailbox: self, ticket: Ticket::default(), process: Process::current() }
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        self.0.lock().failure.clone()
    }

    pub(crate) fn stats(&self) -> ListenerStats {
        let State { requests, dropped, ref notices, .. } = *self.0.lock();
        let waiting = notices.iter().filter(|notice| matches!(notice, Notice::Request(..))).count();
        ListenerStats { requests, dropped, waiting, ..ListenerStats::default() }
    }

    /// Hands every notice, past and future, to `observer`, which may be on the reactor's thread.
    pub(crate) fn observe(&self, observer: impl Fn(Notice) + Send + Sync + 'static) {
        let observer = Arc::new(observer);
        let mut state = self.0.lock();
        state.observer = Some(observer.clone());
        let (notices, failure) = (std::mem::take(&mut state.notices), state.failure.clone());
        drop(state);
        notices.into_iter().chain(failure.map(Notice::Failed)).for_each(&*observer);
    }

    /// Reports a timeout to the observer, unless any notice comes before the deadline.
    pub(crate) fn expect(
        self: &Arc<Self>,
        clock: &Arc<Clock>,
        deadline: Deadline,
        step: impl std::fmt::Display,
    ) {
        let waker = callback(Arc::downgrade(self), |mailbox| {
            let mut state = mailbox.0.lock();
            if let (Some((_, error)), Some(observer)) = (state.expected.take(), state.observer.clone()) {
                drop(state);
                observer(Notice::Failed(error));
            }
        });
        let mut state = self.0.lock();
        state.expected = deadline.instant().map(|at| (clock.alarm(at, &waker), deadline.missed(step)));
    }

    pub(super) fn deliver(&self, notice: Notice) {
        let mut wakeups = Wakeups::default();
        let mut state = self.0.lock();
        state.expected = None;
        if let Some(observer) = state.observer.clone() {
            drop(state);
            return observer(notice);
        }
        let State { asleep, wakers, .. } = &mut *state;
        wakers.drain(asleep).for_each(|waker| wakeups.push(waker));
        state.requests += u64::from(matches!(notice, Notice::Request(..)));
        match notice {
            Notice::Failed(error) => state.failure = state.failure.take().or(Some(error)),
            // Dropping a request rejects it.
            Notice::Request(..) if state.notices.len() >= BACKLOG => {
                state.dropped += 1;
                drop(state);
            }
            notice => state.notices.push_back(notice),
        }
    }
}

struct Next<'a> {
    mailbox: &'a Mailbox,
    ticket: Ticket,
    process: Process,
}

impl Future for Next<'_> {
    type Output = Notice;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Notice> {
        if let Err(error) = self.process.check() {
            return Poll::Ready(Notice::Failed(error));
        }
        let (mut waker, mut wakeups) = (Some(context.waker().clone()), Wakeups::default());
        let mut state = self.mailbox.0.lock();
        let notice = state.notices.pop_front().or_else(|| state.failure.clone().map(Notice::Failed));
        if let Some(waker) = waker.take_if(|_| notice.is_none()) {
            wakeups.discard(state.watch(&mut self.ticket, Some(waker)));
        }
        notice.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Next<'_> {
    fn drop(&mut self) {
        if self.process.is_current() {
            let waker = self.mailbox.0.lock().watch(&mut self.ticket, None);
            drop(waker);
        }
    }
}
