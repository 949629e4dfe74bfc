//! Where the outcome of a send or an operation meets the future that awaits it.

use std::mem;
use std::task::Waker;

use slab::Slab;

use crate::driver::Outcome;
use crate::wake::Wakeups;

enum Slot {
    Awaited(Option<Waker>),
    Finished(Outcome),
    /// Its future has gone, but the engine has still to finish with its id.
    Abandoned,
}

#[derive(Default)]
pub(super) struct Outcomes(Slab<Slot>);

impl Outcomes {
    /// Returns a new id.
    pub(super) fn insert(&mut self) -> usize {
        self.0.insert(Slot::Awaited(None))
    }

    pub(super) fn finish(&mut self, id: usize, outcome: Outcome, wakeups: &mut Wakeups) {
        match mem::replace(&mut self.0[id], Slot::Finished(outcome)) {
            Slot::Awaited(waker) => waker.into_iter().for_each(|waker| wakeups.push(waker)),
            _ => self.abandon(id, wakeups),
        }
    }

    /// Takes the outcome, after which the id is void, or else keeps `waker`.
    pub(super) fn poll(&mut self, id: usize, waker: &mut Option<Waker>) -> Option<Outcome> {
        if let Slot::Awaited(kept) = &mut self.0[id] {
            mem::swap(kept, waker);
            return None;
        }
        let Slot::Finished(outcome) = self.0.remove(id) else { unreachable!("its future is here") };
        Some(outcome)
    }

    /// Voids the id of a future that is being dropped.
    pub(super) fn abandon(&mut self, id: usize, wakeups: &mut Wakeups) {
        match mem::replace(&mut self.0[id], Slot::Abandoned) {
            Slot::Awaited(waker) => wakeups.discard(waker),
            Slot::Finished(outcome) => {
                self.0.remove(id);
                wakeups.recycle(outcome.unwrap_or_else(|failed| failed.into_parts().1));
            }
            Slot::Abandoned => unreachable!("a future is dropped once"),
        }
    }
}
