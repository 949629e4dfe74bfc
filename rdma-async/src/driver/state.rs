//! The driver's tables, and the routing of completions through them.

use std::task::Waker;

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Buffer, Completion, Error, QueuePairNumber, SharedReceiveQueue, Status};
use slab::Slab;

use super::lane::{Flow, Lane, Receives, Refused, Supply};
use super::routes::Routes;
use crate::wake::Wakeups;

/// A tag is a kind in its top 2 bits, a lane in the next 30, and a transfer in the low 32.
pub(super) const TRANSFER: u64 = 0;
/// A send that nobody awaits.
pub(super) const DETACHED: u64 = 1 << 62;
const RECEIVE: u64 = 2 << 62;
pub(super) const SHARED_RECEIVE: u64 = 3 << 62;
const KIND: u64 = 3 << 62;

#[inline]
pub(super) fn tag(kind: u64, lane: usize, transfer: usize) -> u64 {
    kind | (lane as u64) << 32 | transfer as u64
}

#[inline]
pub(super) fn receive_tag(lane: usize) -> u64 {
    tag(RECEIVE, lane, 0)
}

#[inline]
pub(super) fn transfer_of(tag: u64) -> Option<usize> {
    (tag & KIND == TRANSFER).then_some(tag as u32 as usize)
}

pub(crate) type Outcome = Result<Option<Buffer>, Refused>;

/// A send-queue request that somebody awaits, or did. It owns nothing that the device touches.
pub(super) struct Transfer {
    pub(super) lane: usize,
    /// Its serial number, while it waits for room.
    pub(super) parked: Option<u64>,
    /// Whether a completion may still come with its key, which must not be reused until then.
    pub(super) posted: bool,
    pub(super) abandoned: bool,
    pub(super) waker: Option<Waker>,
    pub(super) outcome: Option<Outcome>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(super) transfers: Slab<Transfer>,
    pub(super) lanes: Slab<Lane>,
    pub(super) routes: Routes,
    pub(super) shared: Option<(SharedReceiveQueue<Rc>, Supply)>,
    pub(super) batch: Vec<Completion>,
    pub(super) last_serial: u64,
    /// Registered wakers and parked requests: all that needs the next completion to be noticed.
    pub(super) sleepers: usize,
    /// Whether the last poll emptied the completion queue.
    pub(super) emptied: bool,
    /// Whether the queue was armed and that event has not been read.
    pub(super) armed: bool,
    /// Whether the reactor holds the driver's waker.
    pub(super) watching: bool,
    /// Why the completion queue is unusable.
    pub(super) failure: Option<Error>,
}

impl State {
    /// Whether the next completion will be noticed, or none can come.
    #[inline]
    pub(super) fn is_listening(&self) -> bool {
        (self.armed && self.watching) || self.failure.is_some()
    }

    /// Why a lane has failed, if it has.
    pub(crate) fn cause(&self, index: usize) -> Option<&Error> {
        self.lanes[index].cause.as_ref()
    }

    /// Asks the device whether a lane's queue pair is in ERR.
    pub(crate) fn has_failed(&self, index: usize) -> bool {
        self.lanes[index].outlet.as_ref().is_some_and(|outlet| outlet.has_failed())
    }

    pub(crate) fn lane_of(&self, number: QueuePairNumber) -> Option<usize> {
        self.routes.get(number)
    }

    #[inline(always)]
    pub(super) fn dispatch(&mut self, completion: Completion, wakeups: &mut Wakeups) {
        let tag = completion.tag();
        if tag & KIND == SHARED_RECEIVE {
            return self.dispatch_shared(completion, wakeups);
        }
        let index = ((tag & !KIND) >> 32) as usize;
        // A dropped queue pair's last completions may come after its lane has gone.
        let Some(lane) = self.lanes.get_mut(index).filter(|lane| lane.number == completion.queue_pair())
        else {
            return;
        };
        if tag & KIND == RECEIVE {
            return self.deliver(index, completion, wakeups);
        }
        lane.posted = lane.posted.saturating_sub(1);
        let outcome = match completion.result() {
            Ok(()) => Ok(completion.into_buffer()),
            Err(error) => Err(self.send_failed(index, error, completion.into_buffer(), wakeups)),
        };
        if let Some(key) = transfer_of(tag) {
            self.finish(key, outcome, wakeups);
        }
        let lane = &mut self.lanes[index];
        if lane.parked != 0 {
            self.unpark(index, wakeups);
        } else if lane.posted == 0 {
            self.sleepers -= lane.closers.wake(wakeups);
        }
    }

    #[cold]
    fn send_failed(
        &mut self,
        index: usize,
        error: Error,
        buffer: Option<Buffer>,
        wakeups: &mut Wakeups,
    ) -> Refused {
        self.lanes[index].undelivered = true;
        let error = self.lanes[index].explain(error);
        self.end(index, wakeups);
        Refused::new(error, buffer)
    }

    #[inline(never)]
    fn deliver(&mut self, index: usize, completion: Completion, wakeups: &mut Wakeups) {
        let lane = &mut self.lanes[index];
        // A bad datagram fails one receive. If it also fails the queue pair, flushes follow.
        if let Err(error) = completion.result()
            && (!lane.datagram || matches!(completion.status(), Status::Flushed | Status::Cancelled))
        {
            lane.explain(error);
            return self.end(index, wakeups);
        }
        lane.inbox.push_back(completion);
        self.sleepers -= lane.receivers.wake(wakeups);
        if lane.flow == Flow::Held {
            // A message proves that the client is ready, even if its confirmation was lost.
            self.release(index, wakeups);
        }
    }

    #[inline(never)]
    fn dispatch_shared(&mut self, completion: Completion, wakeups: &mut Wakeups) {
        let mut withheld = false;
        if let Some(index) = self.routes.get(completion.queue_pair()) {
            let lane = &self.lanes[index];
            withheld = completion.is_success()
                && matches!(lane.receives, Receives::Shared { quota } if lane.inbox.len() >= quota);
            self.deliver(index, completion, wakeups);
        }
        // A reader that finds the queue empty is told of a failure to refill it.
        let _ = self.refill_shared(usize::from(!withheld));
    }

    pub(super) fn refill_shared(&mut self, more: usize) -> rdma_core_safe::Result<()> {
        let Some((queue, supply)) = &mut self.shared else { return Ok(()) };
        supply.owed += more;
        supply.refill(|buffer| queue.post_receive(buffer, SHARED_RECEIVE))
    }

    /// Gives a transfer that the device has let go of its outcome.
    #[inline(always)]
    pub(super) fn finish(&mut self, key: usize, outcome: Outcome, wakeups: &mut Wakeups) {
        let Some(transfer) = self.transfers.get_mut(key) else { return };
        (transfer.posted, transfer.parked) = (false, None);
        if transfer.abandoned {
            return self.remove_transfer(key);
        }
        self.resolve(key, outcome, wakeups);
    }

    #[inline(always)]
    pub(super) fn resolve(&mut self, key: usize, outcome: Outcome, wakeups: &mut Wakeups) {
        let transfer = &mut self.transfers[key];
        transfer.outcome = Some(outcome);
        if let Some(waker) = transfer.waker.take() {
            self.sleepers -= 1;
            wakeups.push(waker);
        }
    }

    #[inline(always)]
    pub(super) fn remove_transfer(&mut self, key: usize) {
        self.lanes[self.transfers[key].lane].transfers -= 1;
        self.transfers.remove(key);
    }

    /// Reports a lane's cause to all who wait on it, but for sends that the device still holds.
    #[cold]
    pub(crate) fn end(&mut self, index: usize, wakeups: &mut Wakeups) {
        let lane = &mut self.lanes[index];
        let error = lane.refusal();
        lane.ended = true;
        lane.undelivered |= lane.parked != 0;
        self.sleepers -=
            std::mem::take(&mut lane.parked) + lane.receivers.wake(wakeups) + lane.closers.wake(wakeups);
        while let Some((tag, buffer)) =
            self.lanes[index].outlet.as_mut().and_then(|outlet| outlet.take_next())
        {
            if let Some(key) = transfer_of(tag) {
                self.finish(key, Err(Refused::new(error.clone(), buffer)), wakeups);
            }
        }
    }

    /// Fails the transfers of an ended lane that the device will not give back, without their buffers.
    #[cold]
    pub(super) fn give_up(&mut self, index: usize, wakeups: &mut Wakeups) {
        let lane = &mut self.lanes[index];
        if std::mem::take(&mut lane.posted) == 0 {
            return;
        }
        lane.undelivered = true;
        for (_, transfer) in self.transfers.iter_mut().filter(|(_, transfer)| transfer.lane == index) {
            transfer.outcome.get_or_insert_with(|| Err(Refused::new(lane.refusal(), None)));
            if let Some(waker) = transfer.waker.take() {
                self.sleepers -= 1;
                wakeups.push(waker);
            }
        }
    }
}
