//! Holding a WRITE's end back until it has landed, on a device whose completions do not prove that.
//!
//! Programs count on it, for instance when they tell the owner of the memory by another connection, and so does the
//! line's pacing. The answer to one ping confirms all the WRITEs that had completed when it was sent. An empty READ
//! would do the same, but Soft-iWARP ends the connection if one arrives while it is sending.

use std::collections::VecDeque;

use rdma_core_safe::{Error, Result};

use super::framer::{Framer, Receipt};
use super::host::Memory;

pub(super) struct Landings<M: Memory> {
    /// Work that the device has completed, oldest first, since the line takes it back in that order.
    held: VecDeque<Held<M::Work>>,
    /// How many of those the unanswered ping follows, if there is one.
    asked: Option<usize>,
}

struct Held<W> {
    work: W,
    /// `None` for a WRITE that is not known to have landed.
    result: Option<Result<()>>,
}

impl<M: Memory> Landings<M> {
    pub(super) fn new() -> Self {
        Self { held: VecDeque::new(), asked: None }
    }

    pub(super) fn hold(&mut self, work: M::Work, result: Result<()>) {
        let result = Some(result).filter(|result| result.is_err() || !M::is_write(&work));
        self.held.push_back(Held { work, result });
    }

    /// The oldest work, if its result is final. On a connection that has failed, every result is.
    pub(super) fn take(&mut self, failure: Option<&Error>) -> Option<(M::Work, Result<()>)> {
        let result = self.held.front_mut()?.result.take().or_else(|| failure.cloned().map(Err))?;
        self.asked = self.asked.map(|count| count.saturating_sub(1));
        self.held.pop_front().map(|held| (held.work, result))
    }

    /// Asks about all that is held, unless an earlier question is on the wire.
    pub(super) fn ask(&mut self, framer: &mut Framer) {
        if !self.held.is_empty() && self.asked.is_none() {
            framer.ping(Receipt::Landing);
        } else if !framer.has_unsent_ping(Receipt::Landing) {
            return;
        }
        self.asked = Some(self.held.len());
    }

    pub(super) fn on_answer(&mut self) {
        let count = self.asked.take().unwrap_or(0);
        self.held.range_mut(..count).for_each(|held| _ = held.result.get_or_insert(Ok(())));
    }
}
