//! Submitting requests, with back-pressure, and collecting their outcomes.

use std::task::Waker;

use rdma_core_safe::state::Any;
use rdma_core_safe::transport::Transport;
use rdma_core_safe::{BufferPool, QueuePair, Request, Result};

use super::lane::{Flow, Post, Refused};
use super::state::{DETACHED, State, TRANSFER, tag, transfer_of};
use super::transfers::{Outcome, Owner, Place};
use crate::wake::{Ticket, Wakeups};

/// A lane, with what its owner needs in order to post.
pub(crate) struct Sender<T> {
    pub(crate) lane: usize,
    pub(crate) queue_pair: QueuePair<T, Any>,
    pub(crate) pool: BufferPool,
}

/// Makes it unsignalled, unless the lane's guard must hear when it ends.
#[inline(always)]
fn quietly<T: Transport>(request: Request<'_, T>) -> Request<'_, T> {
    if request.is_fenced() { request } else { request.unsignalled() }
}

impl State {
    /// Posts a request, or queues it behind those that wait for room. Returns its key.
    pub(crate) fn submit<T: Transport>(
        &mut self,
        sender: &Sender<T>,
        request: Request<'_, T>,
        wakeups: &mut Wakeups,
    ) -> usize {
        let key = self.add_transfer(sender.lane);
        self.enqueue(sender, request, tag(TRANSFER, sender.lane, key), wakeups);
        key
    }

    /// Whether a request may go straight to the device.
    #[inline(always)]
    pub(crate) fn can_post<T: Transport>(&self, sender: &Sender<T>, request: &Request<'_, T>) -> bool {
        let lane = &self.lanes[sender.lane];
        lane.is_clear()
            && lane.guard.admits(request, lane.posted)
            && request.borrowed_len() <= sender.queue_pair.capacities().inline_len
    }

    /// As `submit`, for an unsignalled request whose failure only shows as the lane's.
    #[inline]
    pub(crate) fn submit_detached<T: Transport>(
        &mut self,
        sender: &Sender<T>,
        request: Request<'_, T>,
        wakeups: &mut Wakeups,
    ) {
        self.enqueue(sender, quietly(request), tag(DETACHED, sender.lane, 0), wakeups);
    }

    /// Posts an unsignalled request after [`can_post`](Self::can_post). Nobody awaits it.
    #[inline]
    pub(crate) fn post_unsignalled<T: Transport>(
        &mut self,
        sender: &Sender<T>,
        request: Request<'_, T>,
        wakeups: &mut Wakeups,
    ) -> Result<()> {
        let post = Post::on(&sender.queue_pair, quietly(request), tag(DETACHED, sender.lane, 0));
        let failed = post.result.is_err();
        match post.result {
            Err(invalid) if sender.queue_pair.send_room() != 0 => return Err(invalid.into()),
            _ => self.count_post(sender.lane, post, wakeups),
        }
        if failed { Err(self.lanes[sender.lane].refusal()) } else { Ok(()) }
    }

    /// Whether only a further request can show that a lane's last sends have finished.
    pub(crate) fn ends_quietly(&self, index: usize) -> bool {
        self.lanes[index].posted != 0 && self.lanes[index].ends_quietly
    }

    #[inline(always)]
    fn enqueue<T: Transport>(
        &mut self,
        sender: &Sender<T>,
        request: Request<'_, T>,
        tag: u64,
        wakeups: &mut Wakeups,
    ) {
        if !self.can_post(sender, &request) {
            return self.park(sender, request, tag, wakeups);
        }
        self.count_post(sender.lane, Post::on(&sender.queue_pair, request, tag), wakeups);
    }

    /// The tag of the transfer that is added next.
    #[inline(always)]
    pub(super) fn next_tag(&self, lane: usize) -> u64 {
        tag(TRANSFER, lane, self.transfers.next_key())
    }

    #[inline(always)]
    pub(super) fn add_transfer(&mut self, lane: usize) -> usize {
        self.lanes[lane].transfers += 1;
        self.transfers.insert(lane)
    }

    #[inline(always)]
    pub(super) fn count_post(&mut self, index: usize, post: Post, wakeups: &mut Wakeups) {
        if let Err(refused) = post.result {
            return self.post_failed(index, post.tag, refused, wakeups);
        }
        let lane = &mut self.lanes[index];
        lane.guard.note(post.verb, lane.posted);
        lane.ends_quietly = transfer_of(post.tag).is_none();
        lane.posted += 1;
    }

    #[inline(never)]
    fn park<T: Transport>(
        &mut self,
        sender: &Sender<T>,
        request: Request<'_, T>,
        tag: u64,
        wakeups: &mut Wakeups,
    ) {
        let lane = &mut self.lanes[sender.lane];
        if lane.flow == Flow::Stopped {
            let refused = Refused::new(lane.refusal(), request.into_buffer());
            return self.refuse(sender.lane, tag, refused, wakeups);
        }
        match request.into_owned(&sender.pool) {
            Ok(request) => {
                self.last_serial += 1;
                self.sleepers += 1;
                lane.park(self.last_serial, tag, request);
                if let Some(key) = transfer_of(tag) {
                    (self.transfers[key].place, self.transfers[key].serial) =
                        (Place::Parked, self.last_serial);
                }
                self.unpark(sender.lane, wakeups);
            }
            Err(error) => self.refuse(sender.lane, tag, Refused::new(error, None), wakeups),
        }
    }

    /// Posts waiting requests, oldest first, while there is room.
    #[inline(never)]
    pub(super) fn unpark(&mut self, index: usize, wakeups: &mut Wakeups) {
        loop {
            let lane = &mut self.lanes[index];
            let outlet = lane.outlet.as_mut().filter(|_| lane.flow == Flow::Open && lane.posted < lane.depth);
            let Some(outlet) = outlet.filter(|_| lane.parked != 0) else {
                if lane.posted + lane.parked == 0 {
                    self.sleepers -= lane.closers.wake(wakeups);
                }
                return;
            };
            let Some(post) = outlet.post_next(lane.guard, lane.posted) else {
                // A marker is a READ itself, so it too must stay clear of a fence.
                if lane.ends_quietly && !lane.guard.has_fence(lane.posted) {
                    let marker = outlet.post_marker(tag(DETACHED, index, 0));
                    self.count_post(index, marker, wakeups);
                    self.lanes[index].ends_quietly = false;
                }
                return;
            };
            lane.parked -= 1;
            self.sleepers -= 1;
            if let Some(key) = transfer_of(post.tag) {
                self.transfers[key].place = Place::Posted;
            }
            self.count_post(index, post, wakeups);
        }
    }

    /// Lets a held lane's sends go.
    pub(crate) fn release(&mut self, index: usize, wakeups: &mut Wakeups) {
        if self.lanes[index].flow == Flow::Held {
            self.lanes[index].flow = Flow::Open;
            self.unpark(index, wakeups);
        }
    }

    #[cold]
    fn post_failed(&mut self, index: usize, tag: u64, refused: Refused, wakeups: &mut Wakeups) {
        let lane = &mut self.lanes[index];
        if lane.outlet.as_ref().is_some_and(|outlet| outlet.takes_sends()) {
            return self.refuse(index, tag, refused, wakeups);
        }
        // The queue pair has failed, or the device may have kept the request despite refusing it.
        // So its key stays taken.
        let (error, buffer) = refused.into_parts();
        let error = lane.explain(error);
        lane.undelivered = true;
        if let Some(key) = transfer_of(tag) {
            self.fail_early(key, Refused::new(error, buffer), wakeups);
        }
        self.end(index, wakeups);
    }

    /// Fails a request that never reached the device.
    #[cold]
    fn refuse(&mut self, index: usize, tag: u64, refused: Refused, wakeups: &mut Wakeups) {
        match transfer_of(tag) {
            Some(key) => self.fail(key, refused, wakeups),
            None => {
                let lane = &mut self.lanes[index];
                lane.undelivered = true;
                // A lane that is already stopped ends once its last messages are in.
                if lane.flow != Flow::Stopped {
                    lane.explain(refused.into());
                    self.end(index, wakeups);
                }
            }
        }
    }

    #[inline(always)]
    pub(crate) fn is_answered(&self, key: usize) -> bool {
        self.transfers[key].owner == Owner::Answered
    }

    /// Takes a transfer's outcome if it has one, after which its key is void.
    #[inline(always)]
    pub(crate) fn collect(&mut self, key: usize) -> Option<Outcome> {
        let transfer = &mut self.transfers[key];
        if transfer.owner != Owner::Answered {
            return None;
        }
        let (error, buffer) = (transfer.error.take(), transfer.buffer.take());
        match transfer.place {
            Place::Back => self.remove_transfer(key),
            _ => transfer.owner = Owner::Gone,
        }
        Some(match error {
            None => Ok(buffer),
            Some(error) => Err(Refused::new(error, buffer)),
        })
    }

    /// Wakes `waker` when an unfinished transfer has its outcome.
    pub(crate) fn watch_transfer(&mut self, key: usize, waker: &Waker) {
        match &mut self.transfers[key].waker {
            Some(old) => old.clone_from(waker),
            none => {
                *none = Some(waker.clone());
                self.sleepers += 1;
            }
        }
    }

    /// As `watch_transfer`, for one that may have been refused at once.
    pub(crate) fn watch_or_wake(&mut self, key: usize, waker: &Waker, wakeups: &mut Wakeups) {
        match self.is_answered(key) {
            true => wakeups.push(waker.clone()),
            false => self.watch_transfer(key, waker),
        }
    }

    /// Voids a transfer's key. If it still waits for room and `withdraw` is set, it is never posted.
    ///
    /// Returns its waker, to be dropped outside the lock.
    pub(crate) fn abandon(&mut self, key: usize, withdraw: bool, wakeups: &mut Wakeups) -> Option<Waker> {
        let transfer = &mut self.transfers[key];
        let (index, waker) = (transfer.lane, transfer.waker.take());
        self.sleepers -= usize::from(waker.is_some());
        (transfer.owner, transfer.buffer, transfer.error) = (Owner::Gone, None, None);
        match transfer.place {
            Place::Parked if withdraw => {
                let (lane, serial) = (&mut self.lanes[index], transfer.serial);
                lane.outlet.iter_mut().for_each(|outlet| outlet.withdraw(serial));
                lane.parked -= 1;
                self.sleepers -= 1;
                self.remove_transfer(key);
                self.unpark(index, wakeups);
            }
            Place::Back => self.remove_transfer(key),
            _ => {}
        }
        waker
    }

    /// Once nothing is left to send: whether all of it was delivered.
    pub(crate) fn delivered(&self, index: usize) -> Option<Result<()>> {
        let lane = &self.lanes[index];
        (lane.posted + lane.parked == 0).then(|| if lane.undelivered { Err(lane.refusal()) } else { Ok(()) })
    }

    pub(crate) fn watch_delivery(&mut self, index: usize, ticket: &mut Ticket, waker: &Waker) {
        self.sleepers += usize::from(self.lanes[index].closers.register(ticket, waker));
    }

    pub(crate) fn unwatch_delivery(&mut self, index: usize, ticket: &mut Ticket) -> Option<Waker> {
        self.lanes[index].closers.remove(ticket).inspect(|_| self.sleepers -= 1)
    }
}
