//! A peer's state behind its lock, and the clock that ticks for all peers.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::{io, mem};

use async_io::Async;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use parking_lot::Mutex;

use super::news::{Watchers, tell};
use super::nics::{Nics, random};
use super::plan::Ends;
use super::state::State;
use super::task;
use super::wire::Greeting;
use crate::{Error, ErrorKind, Result};

pub(super) struct Session {
    /// What a client asks for rails by, if we are its server.
    pub(super) key: u64,
    pub(super) nics: Arc<Nics>,
    pub(super) theirs: Greeting,
    /// The state, and those who wait for news of it.
    shared: Mutex<(State, Watchers)>,
}

impl Session {
    /// Changes the state, and sets going whatever follows from that.
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        self.update_watchers(|state, _| change(state))
    }

    fn update_watchers<R>(&self, change: impl FnOnce(&mut State, &mut Watchers) -> R) -> R {
        task::hold(|| {
            let mut shared = self.shared.lock();
            let (state, watchers) = &mut *shared;
            let result = change(state, watchers);
            state.advance();
            state.wake_rails();
            let watchers =
                if mem::take(&mut state.has_news) { mem::take(watchers) } else { Watchers::default() };
            let finished = mem::take(&mut state.control.finished);
            drop(shared);
            for (promise, outcome) in finished {
                tell(promise, outcome);
            }
            watchers.tell_all();
            result
        })
    }

    /// Asks again at each change of the rails or the inbox, until there is an answer.
    pub(super) async fn until<R>(&self, mut ask: impl FnMut(&mut State) -> Option<R>) -> R {
        loop {
            match self.update_watchers(|state, watchers| ask(state).ok_or_else(|| watchers.add())) {
                Ok(answer) => return answer,
                Err(news) => _ = news.await,
            }
        }
    }

    /// Our NIC and the address of the peer's, for a trace.
    pub(super) fn names(&self, ends: Ends) -> (&str, IpAddr) {
        (self.nics.list[ends.ours].name(), self.theirs.nics[ends.theirs].ip())
    }

    /// Waits until the peer has been given up.
    pub(super) async fn given_up(&self) {
        self.until(|state| state.is_ending().then_some(())).await
    }

    /// Waits for the first rail.
    pub(super) async fn up(&self) -> Result<()> {
        self.until(|state| if state.has_been_up { Some(Ok(())) } else { state.ending().map(Err) }).await
    }
}

/// The sessions on one set of NICs.
pub(super) struct Sessions {
    pub(super) nics: Arc<Nics>,
    by_key: Arc<Mutex<HashMap<u64, Weak<Session>>>>,
}

impl Sessions {
    /// Starts a task that ticks until the NICs have gone. It has a descriptor of its own, because each turn of async-io's
    /// reactor costs two more system calls while one of its timers is pending.
    pub(super) fn start(nics: Nics) -> Result<Self> {
        let make_timer = || -> io::Result<_> {
            let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
            timer.set(Expiration::Interval(nics.options.tick().into()), TimerSetTimeFlags::empty())?;
            Async::new(timer)
        };
        let timer = make_timer().map_err(|error| {
            Error::new(ErrorKind::OutOfResources, format_args!("cannot make a timer for rails: {error}"))
        })?;
        let this = Self { nics: nics.into(), by_key: Arc::default() };
        let nics = Arc::downgrade(&this.nics);
        let by_key = this.by_key.clone();
        let ticks = async move {
            let mut live = Vec::new();
            while timer.read_with(|timer| Ok(timer.wait()?)).await.is_ok() && nics.strong_count() > 0 {
                by_key
                    .lock()
                    .retain(|_, session| session.upgrade().map(|session| live.push(session)).is_some());
                live.drain(..).for_each(|session| session.update(State::tick));
            }
        };
        task::spawn(ticks).detach();
        Ok(this)
    }

    pub(super) fn add(&self, theirs: Greeting) -> Arc<Session> {
        let state = State::new(self.nics.clone(), theirs.nics.iter().map(|nic| nic.ip()).collect());
        let shared = Mutex::new((state, Watchers::default()));
        let session = Arc::new(Session { key: random(), nics: self.nics.clone(), theirs, shared });
        self.by_key.lock().insert(session.key, Arc::downgrade(&session));
        session
    }

    /// The session with this key, unless it is ending.
    pub(super) fn find(&self, key: u64) -> Option<Arc<Session>> {
        let session = self.by_key.lock().get(&key)?.upgrade();
        session.filter(|session| !session.update(|state| state.is_ending()))
    }
}
