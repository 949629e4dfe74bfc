//! Large messages that the peer has yet to fetch.

use std::collections::VecDeque;

use rdma_core_safe::{Error, Exposed, Failed, Result};
use slab::Slab;

use crate::driver::Outcome;
use crate::managed::protocol::violation;

/// Its length is bounded by the peer's message window.
#[derive(Default)]
pub(crate) struct Outbound {
    /// Each with its key in `outcomes`, oldest first.
    exposed: VecDeque<(Exposed, usize)>,
    outcomes: Slab<Slot>,
}

enum Slot {
    Awaited,
    Abandoned,
    Done(Outcome),
}

impl Outbound {
    pub(crate) fn len(&self) -> usize {
        self.exposed.len()
    }

    pub(super) fn push(&mut self, exposed: Exposed) -> usize {
        let key = self.outcomes.insert(Slot::Awaited);
        self.exposed.push_back((exposed, key));
        key
    }

    pub(super) fn on_fetched(&mut self, count: u32) -> Result<()> {
        if count as usize > self.len() {
            return Err(violation("it fetched more messages than we had announced"));
        }
        self.finish(count as usize, None);
        Ok(())
    }

    /// Revokes the oldest messages' keys, and only then gives their buffers back.
    pub(super) fn finish(&mut self, count: usize, failure: Option<&Error>) {
        for (exposed, key) in self.exposed.drain(..count) {
            let outcome = match (exposed.revoke(), failure) {
                (Ok(buffer), None) => Ok(Some(buffer)),
                (Ok(buffer), Some(error)) => Err(Failed::new(error.clone(), Some(buffer))),
                (Err(stuck), _) => Err(Failed::new(stuck.into(), None)),
            };
            match self.outcomes[key] {
                Slot::Awaited => self.outcomes[key] = Slot::Done(outcome),
                _ => _ = self.outcomes.remove(key),
            }
        }
    }

    /// Takes a message's outcome, after which its key is void.
    pub(crate) fn collect(&mut self, key: usize) -> Option<Outcome> {
        match self.outcomes[key] {
            Slot::Done(_) => match self.outcomes.remove(key) {
                Slot::Done(outcome) => Some(outcome),
                _ => None,
            },
            _ => None,
        }
    }

    /// Voids a message's key. The message still goes.
    pub(crate) fn abandon(&mut self, key: usize) {
        if self.collect(key).is_none() {
            self.outcomes[key] = Slot::Abandoned;
        }
    }
}
