//! Messages that wait for credit, and large ones that the peer has yet to fetch.
//!
//! The machine posts them in order by itself, so a future that is never polled again holds up nobody.

use std::collections::VecDeque;
use std::task::Waker;

use rdma_core_safe::{Buffer, Error, Exposed, Failed, RemoteRegion, Result};
use slab::Slab;

use crate::driver::Outcome;
use crate::managed::protocol::violation;
use crate::wake::Wakeups;

/// The most large messages to have announced and unfetched, whatever credit the peer gives.
const MAX_UNFETCHED: usize = 64;

pub(crate) enum Body {
    /// A whole frame, but for its header.
    Small(Buffer),
    Large(Exposed),
}

/// What to post for a message.
pub(super) enum Next {
    Small(Buffer),
    Large(RemoteRegion),
}

/// Each message has a key in `slots`. Both queues have the oldest first.
#[derive(Default)]
pub(crate) struct Outbound {
    backlog: VecDeque<(usize, Body, Option<u32>)>,
    announced: VecDeque<(usize, Exposed)>,
    slots: Slab<Slot>,
}

#[derive(Default)]
struct Slot {
    waker: Option<Waker>,
    outcome: Option<Outcome>,
    detached: bool,
}

impl Outbound {
    pub(super) fn is_empty(&self) -> bool {
        self.backlog.is_empty() && self.announced.is_empty()
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub(crate) fn unfetched(&self) -> usize {
        self.announced.len()
    }

    pub(super) fn push(&mut self, body: Body, immediate: Option<u32>) -> usize {
        let key = self.slots.insert(Slot::default());
        self.backlog.push_back((key, body, immediate));
        key
    }

    /// Gives a message that cannot go a key, with its outcome.
    pub(super) fn refuse(&mut self, exposed: Exposed, error: &Error) -> usize {
        self.slots.insert(Slot { outcome: Some(revoke(exposed, Some(error))), ..Slot::default() })
    }

    /// Takes the oldest waiting message, and its immediate, for the caller to post.
    pub(super) fn next(&mut self, wakeups: &mut Wakeups) -> Option<(Next, Option<u32>)> {
        let (key, body, immediate) = self.backlog.pop_front_if(|(_, body, _)| {
            matches!(body, Body::Small(_)) || self.announced.len() < MAX_UNFETCHED
        })?;
        match body {
            Body::Small(frame) => {
                self.resolve(key, Ok(None), wakeups);
                Some((Next::Small(frame), immediate))
            }
            Body::Large(exposed) => {
                let region = exposed.remote();
                self.announced.push_back((key, exposed));
                Some((Next::Large(region), immediate))
            }
        }
    }

    pub(super) fn on_fetched(&mut self, count: u32, wakeups: &mut Wakeups) -> Result<()> {
        for _ in 0..count {
            let oldest = self.announced.pop_front();
            let (key, exposed) =
                oldest.ok_or_else(|| violation("it fetched more messages than we had announced"))?;
            self.resolve(key, revoke(exposed, None), wakeups);
        }
        Ok(())
    }

    pub(super) fn fail(&mut self, error: &Error, wakeups: &mut Wakeups) {
        for (key, exposed) in std::mem::take(&mut self.announced) {
            self.resolve(key, revoke(exposed, Some(error)), wakeups);
        }
        for (key, body, _) in std::mem::take(&mut self.backlog) {
            let outcome = match body {
                Body::Small(_) => Err(Failed::new(error.clone(), None)),
                Body::Large(exposed) => revoke(exposed, Some(error)),
            };
            self.resolve(key, outcome, wakeups);
        }
    }

    fn resolve(&mut self, key: usize, outcome: Outcome, wakeups: &mut Wakeups) {
        let slot = &mut self.slots[key];
        slot.outcome = Some(outcome);
        if let Some(waker) = slot.waker.take() {
            wakeups.push(waker);
        } else if slot.detached {
            self.slots.remove(key);
        }
    }

    /// Takes a message's outcome, after which its key is void, or else keeps `waker`.
    pub(crate) fn poll(&mut self, key: usize, waker: Option<&Waker>) -> Option<Outcome> {
        let slot = &mut self.slots[key];
        if slot.outcome.is_some() {
            return self.slots.remove(key).outcome;
        }
        slot.waker = waker.cloned();
        None
    }

    /// Voids a message's key. It still goes, unless it has already failed.
    pub(crate) fn detach(&mut self, key: usize) -> Result<()> {
        self.slots[key].detached = true;
        self.poll(key, None).transpose().map(drop).map_err(Error::from)
    }

    /// As `detach`, but a message that still waits never goes. Returns what is to be dropped outside
    /// the lock.
    pub(crate) fn withdraw(&mut self, key: usize) -> (Option<Waker>, Option<Body>) {
        let waker = self.slots[key].waker.take();
        let place = self.backlog.iter().position(|waiting| waiting.0 == key);
        let body = place.and_then(|place| self.backlog.remove(place)).map(|(_, body, _)| body);
        match body {
            Some(_) => _ = self.slots.remove(key),
            None => _ = self.detach(key),
        }
        (waker, body)
    }
}

/// Revokes a message's key, and only then gives its buffer back.
fn revoke(exposed: Exposed, failure: Option<&Error>) -> Outcome {
    match (exposed.revoke(), failure) {
        (Ok(buffer), None) => Ok(Some(buffer)),
        (Ok(buffer), Some(error)) => Err(Failed::new(error.clone(), Some(buffer))),
        (Err(stuck), _) => Err(Failed::new(failure.cloned().unwrap_or_else(|| stuck.into()), None)),
    }
}
