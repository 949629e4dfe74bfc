//! Adding, reusing and removing lanes.

use rdma_core_safe::{Error, Result};

use super::lane::{Flow, Lane, Receives};
use super::state::State;
use super::transfers::Transfer;
use crate::wake::Wakeups;

impl State {
    /// The completion queue must have been drained, so that nothing of an earlier queue pair with the
    /// same number or index is taken for this one's.
    pub(super) fn add_lane(&mut self, lane: Lane) -> Result<usize> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let number = lane.number;
        let index = self.lanes.insert(lane);
        self.routes.insert(number, index);
        Ok(index)
    }

    /// Takes out a lane whose queue pair is gone. Only forgotten futures can still refer to it.
    pub(super) fn remove_lane(&mut self, index: usize, wakeups: &mut Wakeups) -> Lane {
        self.end(index, wakeups);
        if self.lanes[index].transfers != 0 {
            self.give_up(index, wakeups);
            for key in self.transfers.of_lane(index) {
                self.transfers[key] = Transfer::default();
                self.transfers.remove(key);
            }
        }
        let mut lane = self.lanes.remove(index);
        self.routes.remove(lane.number, index);
        if let Receives::Shared { quota } = lane.receives {
            // Its messages go first, since their buffers may be all that the pool has.
            let unread = lane.inbox.drain(..).count();
            let _ = self.refill_shared(unread.saturating_sub(quota));
            self.wake_if_starved(wakeups);
        }
        lane
    }

    /// Stops a lane's sends, and makes `error` the explanation of the flushes to come.
    pub(crate) fn stop(&mut self, index: usize, error: Error) {
        self.lanes[index].explain(error);
    }

    pub(crate) fn flow(&self, index: usize) -> Flow {
        self.lanes[index].flow
    }

    pub(crate) fn shares_receives(&self) -> bool {
        self.shared.is_some()
    }

    /// At least this many sends that nobody awaits are waiting for room.
    pub(crate) fn parked_detached(&self, index: usize) -> usize {
        self.lanes[index].parked.saturating_sub(self.lanes[index].transfers)
    }

    /// Starts a lane's sends, or holds them, unless it has failed.
    pub(crate) fn start(&mut self, index: usize, flow: Flow) {
        let lane = &mut self.lanes[index];
        if lane.cause.is_none() {
            lane.flow = flow;
        }
    }

    /// Forgets a lane's failure, and fills its receive queue if that was `emptied`.
    pub(crate) fn renew(&mut self, index: usize, emptied: bool) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let lane = &mut self.lanes[index];
        lane.epoch += u32::from(lane.cause.take().is_some());
        (lane.ended, lane.undelivered) = (false, false);
        if let (Receives::Own(supply), true) = (&mut lane.receives, emptied) {
            supply.owed = supply.depth;
        }
        self.refill(index, 0)
    }
}
