//! Starting a session, and what the driver and the process's exit call.

use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::future::BoxFuture;
use rdma_core_safe::internal::RequestExt;
use rdma_core_safe::{Buffer, Error, Result};

use super::state::{Core, Session};
use super::timers::Timer;
use crate::driver::{Io, Key, Pending, Protocol, Request, Terms};
use crate::exit::{Debtor, Registration};
use crate::managed::engine::Settings;
use crate::managed::wire::violation;
use crate::wake::callback;
use crate::{Connection, budget};

impl Core {
    pub(crate) fn start(raw: Connection, settings: Settings, is_client: bool) -> Arc<Self> {
        let [local, remote] =
            [raw.local_addr(), raw.peer_addr()].map(|end| end.map_or("?".into(), |end| end.to_string()));
        let name = format!("{local} to {remote}").into();
        let core = Arc::new(Self { raw, settings, name, debtor: OnceLock::new() });
        tracing::debug!(
            connection = &*core.name,
            queue_pair = core.raw.number().get(),
            "managed connection open"
        );

        let mut session = Box::new(Session::new(&core, callback(Arc::downgrade(&core), Self::on_alarm)));
        let resources = core.raw.resources();
        if resources.context().quirks().client_speaks_first() {
            session.framer.flow.owes_ping = is_client;
            session.framer.is_muted = !is_client;
        }
        // The pool is not trimmed below what it has now.
        resources.upkeep();
        let heap = session.heap.clone();
        core.raw.queue.handle.start_protocol(session, heap);
        if let Some(period) = settings.keep_alive {
            core.update(|session, _| {
                session.failure().is_none().then(|| session.timers.set(Timer::KeepAlive, period))
            });
        }
        core.debtor.get_or_init(|| Registration::new(Arc::<Self>::downgrade(&core)));
        core
    }

    /// Waits until `check` finds something. It gives the key of an entry to wait for meanwhile.
    pub(crate) async fn until<R>(
        &self,
        mut check: impl FnMut(&mut Session, &mut Io<'_>) -> Result<R, Key>,
    ) -> Result<R> {
        loop {
            match self.try_update(&mut check)? {
                Ok(found) => return Ok(found),
                // A signal has no outcome.
                Err(key) => drop(Pending::of(&self.raw.queue.handle, key).await),
            }
        }
    }

    /// The same for what [`Session::news`] tells of.
    pub(crate) async fn news<R>(&self, check: impl Fn(&mut Session) -> Option<Result<R>>) -> Result<R> {
        budget::take().await;
        let found = self.until(|session, io| check(session).ok_or_else(|| session.news.watch(io))).await;
        found.flatten().map_err(|error| self.raw.queue.locate(error))
    }
}

impl Debtor for Core {
    fn settle(self: Arc<Self>) -> BoxFuture<'static, ()> {
        async move { drop(self.news(|session| session.is_settled().then_some(Ok(()))).await) }.boxed()
    }
}

impl Protocol for Session {
    fn submit(&mut self, io: &mut Io<'_>, request: &mut Request<'_>, terms: &Terms) -> Option<Key> {
        let started = self.start(io, request, terms);
        let key = started.unwrap_or_else(|error| Some(io.finished_entry(Err(error), request.take_buffer())));
        self.advance(io);
        key
    }

    fn submit_batch(&mut self, io: &mut Io<'_>, key: Key) {
        if let Err(error) = self.start_batch(io, key) {
            io.release_batch(key);
            io.finish(key, Err(error), None);
        }
        self.advance(io);
    }

    fn withdraw(&mut self, io: &mut Io<'_>, work: usize, is_dropped: bool) -> Option<Option<Buffer>> {
        let withdrawn = self.with_line(io, |line, means| line.withdraw(means, work, is_dropped));
        // It may have been what held the others back.
        self.advance(io);
        withdrawn
    }

    fn on_received(&mut self, io: &mut Io<'_>, mut buffer: Buffer, is_send: bool) {
        if !self.chores.ignores_frames {
            let result = match is_send {
                true => self.on_frame(io, &mut buffer),
                false => Err(violation("it sent a WRITE with an immediate")),
            };
            if let Err(error) = result {
                self.chores.ignores_frames = true;
                self.fail(io, error);
            }
        }
        self.receives.replace(io, &mut self.framer.flow, buffer);
        if self.is_waiting || self.framer.flow.is_due() {
            io.advance_later();
        }
    }

    fn on_sent(&mut self, io: &mut Io<'_>, result: Result<(), (Error, usize)>, buffer: Option<Buffer>) {
        let Some(flight) = self.framer.on_completion(result.is_ok()) else {
            return io.wakeups().recycle(buffer);
        };
        self.ending.has_progressed |= flight.has_data || flight.work.is_some();
        match flight.work {
            Some(number) => {
                self.is_waiting = true;
                let result = result.map_err(|(error, pieces)| (self.ending.explain(error), pieces));
                self.with_line(io, |line, means| line.on_completion(means, (number, flight), result, buffer));
            }
            None if flight.has_frame => self.framer.frames.give_back(io.wakeups(), buffer),
            None => {}
        }
        if self.is_waiting {
            io.advance_later();
        }
    }

    fn advance(&mut self, io: &mut Io<'_>) {
        self.wake_writer(io);
        Self::advance(self, io);
        if self.ending.is_under_way() {
            self.news.notify(io);
        }
    }

    fn on_end(&mut self, io: &mut Io<'_>, cause: Error) {
        Self::on_end(self, io, cause);
    }

    fn wants_poll(&mut self) -> bool {
        Self::wants_poll(self)
    }

    fn is_readable(&self) -> bool {
        self.inbox.len() != 0 || self.has_peer_finished() || self.failure().is_some()
    }
}
