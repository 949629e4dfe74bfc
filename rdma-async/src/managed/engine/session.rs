//! Running a machine: its lock, its wakers and its timer.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use parking_lot::Mutex;

use super::machine::{Machine, Topic};
use crate::Connection;
use crate::clock::Alarm;
use crate::driver::Spin;
use crate::managed::options::Options;
use crate::managed::protocol::Hello;
use crate::time::Deadline;
use crate::wake::{Ticket, Wakeups, callback};

pub(crate) struct Session {
    state: Mutex<State>,
    pub(crate) raw: Connection,
    pub(crate) options: Options,
    pub(crate) peer: Hello,
    /// The longest message to send in a frame.
    pub(crate) small_len: usize,
    on_timer: Waker,
}

struct State {
    machine: Machine,
    alarm: Option<Alarm>,
    /// Keeps a session with no handles alive while it closes.
    lingering: Option<Arc<Session>>,
}

impl Session {
    pub(crate) fn start(raw: Connection, options: &Options, own: Hello, peer: Hello) -> Arc<Self> {
        let session = Arc::new_cyclic(|this| {
            let machine =
                Machine::new(raw.clone(), callback(this.clone(), Self::on_completion), options, own, peer);
            let state = Mutex::new(State { machine, alarm: None, lingering: None });
            Self {
                state,
                raw,
                options: options.clone(),
                peer,
                small_len: own.small_len.min(peer.small_len).min(peer.max_message_len) as usize,
                on_timer: callback(this.clone(), Self::on_timer),
            }
        });
        session.on_completion();
        session
    }

    /// Changes the machine, and then does all that follows from that. Wake-ups come after the unlock.
    #[inline]
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut Machine, &mut Wakeups) -> R) -> R {
        let mut wakeups = Wakeups::default();
        let mut state = self.state.lock();
        let was_alive = state.machine.failure.is_none();
        let result = change(&mut state.machine, &mut wakeups);
        state.machine.flush(&mut wakeups);
        match &state.machine.failure {
            None => {
                let sooner = |at: &Instant| state.alarm.as_ref().is_none_or(|alarm| *at < alarm.at());
                if let Some(at) = state.machine.next_tick().filter(sooner) {
                    state.alarm = Some(self.raw.resources().clock().alarm(at, &self.on_timer));
                }
            }
            Some(error) if was_alive => {
                let (error, _lingering) = (error.clone(), state.lingering.take());
                state.alarm = None;
                drop(state);
                self.raw.shut_down(error);
            }
            Some(_) => {}
        }
        result
    }

    /// The body of a future's `poll`. If `check` finds nothing, it keeps the waker that it is given.
    /// It is given none while the future spins.
    #[inline]
    pub(crate) fn poll<R>(
        &self,
        spin: &mut Spin,
        context: &mut Context<'_>,
        check: impl FnOnce(&mut Machine, &mut Wakeups, Option<&Waker>) -> Option<R>,
    ) -> Poll<R> {
        let driver = self.raw.queue.driver();
        let waker = (!driver.is_spinning(spin)).then_some(context.waker());
        if let Some(found) = self.update(|machine, wakeups| check(machine, wakeups, waker)) {
            *spin = Spin::default();
            return Poll::Ready(found);
        }
        if waker.is_none() {
            let mut wakeups = Wakeups::default();
            driver.burst(&mut driver.lock(), &mut wakeups);
            wakeups.push(context.waker().clone());
        }
        Poll::Pending
    }

    /// Runs on whichever thread drained the completion queue.
    fn on_completion(self: &Arc<Self>) {
        self.update(Machine::step);
        self.raw.queue.driver().keep_listening();
    }

    /// Runs on async-io's thread.
    fn on_timer(self: &Arc<Self>) {
        // The peer must not be judged silent because another reactor is stalled.
        let (driver, mut wakeups) = (self.raw.queue.driver(), Wakeups::default());
        driver.drain(&mut driver.lock(), &mut wakeups);
        drop(wakeups);
        self.state.lock().alarm = None;
        self.update(Machine::tick);
    }

    pub(crate) fn deadline(&self) -> Deadline {
        Deadline::after(self.options.raw.timeout)
    }

    /// Closes in the background, for a session whose last handle is going.
    pub(crate) fn linger(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.lingering = state.machine.failure.is_none().then(|| self.clone());
        drop(state);
        self.update(|machine, wakeups| machine.close(self.deadline(), wakeups));
    }
}

/// One future's place among those who wait on a session.
#[derive(Debug)]
pub(crate) struct Waiting {
    topic: Topic,
    ticket: Ticket,
    spin: Spin,
}

impl Waiting {
    #[inline]
    pub(crate) fn new(topic: Topic) -> Self {
        Self { topic, ticket: Ticket::default(), spin: Spin::default() }
    }

    /// Returns what `check` finds, or waits for news on the topic.
    #[inline]
    pub(crate) fn poll<R>(
        &mut self,
        session: &Session,
        context: &mut Context<'_>,
        check: impl FnOnce(&mut Machine, &mut Wakeups) -> Option<R>,
    ) -> Poll<R> {
        session.poll(&mut self.spin, context, |machine, wakeups, waker| {
            let found = check(machine, wakeups);
            let waiters = &mut machine.waiters[self.topic as usize];
            match (&found, waker) {
                (None, Some(waker)) => _ = waiters.register(&mut self.ticket, waker),
                _ => _ = waiters.remove(&mut self.ticket),
            }
            found
        })
    }
}

/// A `Waiting` that gives up its place when it is dropped.
pub(crate) struct Wait<'a> {
    session: &'a Session,
    waiting: Waiting,
}

impl<'a> Wait<'a> {
    #[inline]
    pub(crate) fn new(session: &'a Session, topic: Topic) -> Self {
        Self { session, waiting: Waiting::new(topic) }
    }

    #[inline]
    pub(crate) fn poll<R>(
        &mut self,
        context: &mut Context<'_>,
        check: impl FnOnce(&mut Machine, &mut Wakeups) -> Option<R>,
    ) -> Poll<R> {
        self.waiting.poll(self.session, context, check)
    }

    /// Waits until `check` finds something. That happens only in the poll that returns it.
    #[inline]
    pub(crate) fn until<R>(
        mut self,
        mut check: impl FnMut(&mut Machine, &mut Wakeups) -> Option<R>,
    ) -> impl Future<Output = R> {
        std::future::poll_fn(move |context| self.poll(context, &mut check))
    }
}

impl Drop for Wait<'_> {
    #[inline]
    fn drop(&mut self) {
        let Waiting { topic, ticket, .. } = &mut self.waiting;
        if ticket.is_used() {
            let waker = self.session.state.lock().machine.waiters[*topic as usize].remove(ticket);
            drop(waker);
        }
    }
}
