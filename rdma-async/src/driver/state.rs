//! The driver's tables, and the routing of completions through them.

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Buffer, Completion, Error, QueuePairNumber, SharedReceiveQueue, Status};
use slab::Slab;

use super::lane::{Flow, Lane, Receives, Refused, Supply};
use super::routes::Routes;
use super::transfers::{Owner, Place, Transfers};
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

#[derive(Default)]
pub(crate) struct State {
    pub(super) transfers: Transfers,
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
    /// The threads that watch the channel in the reactor's place.
    pub(super) attendants: usize,
    /// Why the completion queue is unusable.
    pub(super) failure: Option<Error>,
}

impl State {
    /// Whether the next completion will be noticed, or none can come.
    #[inline]
    pub(super) fn is_listening(&self) -> bool {
        (self.armed && self.is_watched()) || self.failure.is_some()
    }

    #[inline]
    pub(super) fn is_watched(&self) -> bool {
        self.watching || self.attendants != 0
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

    /// Routes the last completion of the batch, if one is left.
    #[inline(always)]
    pub(super) fn dispatch(&mut self, wakeups: &mut Wakeups) -> bool {
        let Some(completion) = self.batch.last() else { return false };
        let (tag, number) = (completion.tag(), completion.queue_pair());
        // Any other kind is past the last lane.
        let index = (tag >> 32) as usize;
        match self.lanes.get_mut(index) {
            Some(lane) if lane.number == number && completion.is_success() => {
                lane.posted = lane.posted.saturating_sub(1);
                let has_followers = lane.parked != 0 || !lane.closers.is_empty();
                let buffer = self.batch.pop().and_then(Completion::into_buffer);
                self.finish(tag as u32 as usize, buffer, wakeups);
                if has_followers {
                    self.unpark(index, wakeups);
                }
            }
            _ => self.dispatch_other(wakeups),
        }
        true
    }

    /// As `dispatch`, for all but the success of a transfer.
    #[inline(never)]
    fn dispatch_other(&mut self, wakeups: &mut Wakeups) {
        let Some(completion) = self.batch.pop() else { return };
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
        if let Err(failed) = completion.into_result() {
            let (error, buffer) = failed.into_parts();
            lane.undelivered = true;
            let error = lane.explain(error);
            self.end(index, wakeups);
            if let Some(key) = transfer_of(tag) {
                self.fail(key, Refused::new(error, buffer), wakeups);
            }
        }
        if self.lanes[index].parked != 0 || !self.lanes[index].closers.is_empty() {
            self.unpark(index, wakeups);
        }
    }

    #[inline]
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
        let _ = self.refill_shared(usize::from(!withheld));
        self.wake_if_starved(wakeups);
    }

    /// Wakes the shared queue's readers if no receive could be posted. Each tries again, or is told why.
    #[inline]
    pub(crate) fn wake_if_starved(&mut self, wakeups: &mut Wakeups) {
        if self.shared.as_ref().is_some_and(|(_, supply)| supply.is_exhausted()) {
            self.wake_sharers(wakeups);
        }
    }

    #[cold]
    fn wake_sharers(&mut self, wakeups: &mut Wakeups) {
        for (_, lane) in &mut self.lanes {
            if let Receives::Shared { .. } = lane.receives {
                self.sleepers -= lane.receivers.wake(wakeups);
            }
        }
    }

    pub(super) fn refill_shared(&mut self, more: usize) -> rdma_core_safe::Result<()> {
        let Some((queue, supply)) = &mut self.shared else { return Ok(()) };
        supply.owed += more;
        supply.refill(|buffer| queue.post_receive(buffer, SHARED_RECEIVE))
    }

    /// Ends a transfer that the device has let go of.
    #[inline(always)]
    fn finish(&mut self, key: usize, buffer: Option<Buffer>, wakeups: &mut Wakeups) {
        let transfer = &mut self.transfers[key];
        if transfer.owner != Owner::Waiting {
            return self.finish_late(key, buffer);
        }
        transfer.place = Place::Back;
        self.answer(key, buffer, wakeups);
    }

    /// As `finish`, for one whose owner has gone or already has an error.
    #[cold]
    fn finish_late(&mut self, key: usize, buffer: Option<Buffer>) {
        let transfer = &mut self.transfers[key];
        transfer.place = Place::Back;
        match transfer.owner {
            Owner::Gone => self.remove_transfer(key),
            _ => transfer.buffer = transfer.buffer.take().or(buffer),
        }
    }

    /// As `finish`, with an error.
    #[cold]
    pub(super) fn fail(&mut self, key: usize, failed: Refused, wakeups: &mut Wakeups) {
        let (transfer, (error, buffer)) = (&mut self.transfers[key], failed.into_parts());
        if transfer.owner == Owner::Waiting {
            transfer.error = Some(error);
        }
        self.finish(key, buffer, wakeups);
    }

    /// Gives a transfer's owner an error, although the device may still hold the request.
    #[cold]
    pub(super) fn fail_early(&mut self, key: usize, failed: Refused, wakeups: &mut Wakeups) {
        let (transfer, (error, buffer)) = (&mut self.transfers[key], failed.into_parts());
        if transfer.owner == Owner::Waiting {
            transfer.error = Some(error);
            self.answer(key, buffer, wakeups);
        }
    }

    #[inline(always)]
    fn answer(&mut self, key: usize, buffer: Option<Buffer>, wakeups: &mut Wakeups) {
        let transfer = &mut self.transfers[key];
        transfer.owner = Owner::Answered;
        // While its owner waits it holds no buffer, so there is nothing to drop.
        std::mem::forget(std::mem::replace(&mut transfer.buffer, buffer));
        if let Some(waker) = transfer.waker.take() {
            self.sleepers -= 1;
            wakeups.push(waker);
        }
    }

    #[inline(always)]
    pub(super) fn remove_transfer(&mut self, key: usize) {
        let lane = self.transfers.remove(key);
        self.lanes[lane].transfers -= 1;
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
                self.fail(key, Refused::new(error.clone(), buffer), wakeups);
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
        let error = lane.refusal();
        for key in self.transfers.of_lane(index) {
            self.fail_early(key, Refused::new(error.clone(), None), wakeups);
        }
    }
}
