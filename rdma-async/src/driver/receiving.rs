//! Taking received messages, and replacing their buffers.

use std::task::Waker;

use rdma_core_safe::{Completion, Result};

use super::lane::{Lane, Receives, Supply};
use super::state::{State, receive_tag};
use crate::wake::Ticket;

impl State {
    /// Takes the next message, or the lane's failure once no message is left.
    #[inline(always)]
    pub(crate) fn receive(&mut self, index: usize) -> Option<Result<Completion>> {
        if self.is_idle(index) { None } else { self.take_message(index) }
    }

    /// Whether [`receive`](Self::receive) has nothing to do. A sleep asks that several times.
    #[inline(always)]
    pub(crate) fn is_idle(&self, index: usize) -> bool {
        let lane = &self.lanes[index];
        lane.inbox.is_empty() && !lane.ended && self.supply(lane).is_none_or(|supply| supply.owed == 0)
    }

    #[inline(always)]
    fn supply<'a>(&'a self, lane: &'a Lane) -> Option<&'a Supply> {
        match (&lane.receives, &self.shared) {
            (Receives::Own(supply), _) | (_, Some((_, supply))) => Some(supply),
            _ => None,
        }
    }

    #[inline]
    fn take_message(&mut self, index: usize) -> Option<Result<Completion>> {
        let lane = &mut self.lanes[index];
        let message = lane.inbox.pop_front();
        let taken = match lane.receives {
            Receives::Own(_) => message.is_some(),
            Receives::Shared { quota } => message.is_some() && lane.inbox.len() >= quota,
        };
        if message.is_none() && lane.ended {
            return Some(Err(lane.refusal()));
        }
        lane.streak += usize::from(taken);
        match (self.refill(index, taken.into()), message) {
            (_, Some(message)) => Some(Ok(message)),
            (Err(error), None) if self.is_starved(index) => {
                Some(Err(self.cause(index).cloned().unwrap_or(error)))
            }
            _ => None,
        }
    }

    /// Posts `more` receives for a lane, and any that are owed.
    #[inline]
    pub(super) fn refill(&mut self, index: usize, more: usize) -> Result<()> {
        let lane = &mut self.lanes[index];
        match (&mut lane.receives, &lane.outlet) {
            (Receives::Own(supply), Some(outlet)) if !lane.ended => {
                supply.owed += more;
                supply.refill(|buffer| outlet.post_receive(buffer, receive_tag(index)))
            }
            (Receives::Own(supply), _) => {
                supply.owed += more;
                Ok(())
            }
            (Receives::Shared { .. }, _) => self.refill_shared(more),
        }
    }

    fn is_starved(&self, index: usize) -> bool {
        self.supply(&self.lanes[index]).is_some_and(Supply::is_exhausted)
    }

    /// Counts the lane's reuses after a failure.
    #[inline]
    pub(crate) fn epoch(&self, index: usize) -> u32 {
        self.lanes[index].epoch
    }

    pub(crate) fn watch_receives(&mut self, index: usize, ticket: &mut Ticket, waker: &Waker) {
        let lane = &mut self.lanes[index];
        self.sleepers += usize::from(lane.receivers.register(ticket, waker));
        // After a queue's worth of messages, it may have failed with no receive to flush. Soft-RoCE
        // raises no event for that, and flushes later receives only on another move to ERR.
        let (Receives::Own(supply), Some(outlet)) = (&lane.receives, &lane.outlet) else { return };
        if lane.streak >= supply.depth
            && outlet.has_failed()
            && let Err(error) = outlet.flush()
        {
            tracing::debug!("{error}");
        }
        if self.emptied && supply.owed == 0 {
            lane.streak = 0;
        }
    }

    pub(crate) fn unwatch_receives(&mut self, index: usize, ticket: &mut Ticket) -> Option<Waker> {
        self.lanes[index].receivers.remove(ticket).inspect(|_| self.sleepers -= 1)
    }
}
