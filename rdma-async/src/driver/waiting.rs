//! Polling, spinning and sleeping on the completion queue.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rdma_core_safe::transport::{Rc, Transport};
use rdma_core_safe::{
    Buffer, Completion, CompletionChannel, CompletionQueue, Error, Request, Result, SharedReceiveQueue,
};

use super::lane::{Lane, Post, Supply};
use super::read_guard::Verb;
use super::sending::Sender;
use super::state::State;
use crate::reactor::{Reactor, Source};
use crate::wake::{Wakeups, callback};

/// How often a spinning future polls the queue before it yields to its executor.
const BURST: usize = 64;

pub(crate) type Guard<'a> = MutexGuard<'a, State>;

pub(crate) struct Driver {
    state: Mutex<State>,
    completions: CompletionQueue,
    channel: CompletionChannel,
    source: Source<CompletionChannel>,
    waker: Waker,
    spin: Duration,
}

/// When one future began to spin.
#[derive(Debug, Default)]
pub(crate) struct Spin(Option<Instant>);

/// Where a future stands after a poll of the driver.
pub(crate) enum Progress {
    Ready,
    /// It spins, and has been woken.
    Yielding,
    /// It must register its waker before it lets go of the lock.
    Sleeping,
}

impl Driver {
    pub(crate) fn new(
        completions: CompletionQueue,
        channel: CompletionChannel,
        reactor: Reactor,
        spin: Duration,
    ) -> Result<Arc<Self>> {
        let source = Source::new(channel.clone(), reactor)?;
        let state =
            Mutex::new(State { batch: Vec::with_capacity(2 * CompletionQueue::BATCH), ..State::default() });
        Ok(Arc::new_cyclic(|this| Self {
            state,
            completions,
            channel,
            source,
            waker: callback(this.clone(), Self::on_ready),
            spin,
        }))
    }

    pub(crate) fn completions(&self) -> &CompletionQueue {
        &self.completions
    }

    pub(super) fn channel(&self) -> &CompletionChannel {
        &self.channel
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_> {
        self.state.lock()
    }

    pub(crate) fn share_receives(&self, queue: SharedReceiveQueue<Rc>, supply: Supply) -> Result<()> {
        let mut state = self.lock();
        state.shared = Some((queue, supply));
        state.refill_shared(0)
    }

    /// Posts a request after `State::can_post`, and polls once. Returns its buffer if that finds it
    /// done and nothing else, and otherwise the key of a new transfer.
    ///
    /// So the tables are touched only for a request that has to be waited for.
    #[inline(always)]
    pub(crate) fn post_and_poll<T: Transport>(
        &self,
        state: &mut State,
        sender: &Sender<T>,
        request: Request<'_, T>,
        wakeups: &mut Wakeups,
    ) -> Result<Option<Buffer>, usize> {
        let (tag, verb) = (state.next_tag(sender.lane), Verb::of(&request));
        if let Err(refused) = sender.queue_pair.post_send(request, tag) {
            let key = state.add_transfer(sender.lane);
            state.count_post(sender.lane, Post { tag, verb, result: Err(refused) }, wakeups);
            return Err(key);
        }
        let polled = self.completions.poll(&mut state.batch);
        if let (Ok(_), [done]) = (&polled, &state.batch[..])
            && done.tag() == tag
            && done.is_success()
        {
            return Ok(state.batch.pop().and_then(Completion::into_buffer));
        }
        let key = state.add_transfer(sender.lane);
        state.count_post(sender.lane, Post { tag, verb, result: Ok(()) }, wakeups);
        self.route(state, polled, wakeups);
        Err(key)
    }

    /// The body of a future's `poll`: looks for completions until `is_ready`, or it is time to return.
    #[inline(always)]
    pub(crate) fn poll(
        &self,
        state: &mut Guard<'_>,
        wakeups: &mut Wakeups,
        spin: &mut Spin,
        waker: &Waker,
        is_ready: impl FnMut(&mut State) -> bool,
    ) -> Progress {
        self.drain_batch(state, wakeups);
        self.wait(state, wakeups, spin, waker, is_ready)
    }

    /// As `poll`, just after a poll of the queue.
    #[inline]
    pub(crate) fn wait(
        &self,
        state: &mut Guard<'_>,
        wakeups: &mut Wakeups,
        spin: &mut Spin,
        waker: &Waker,
        mut is_ready: impl FnMut(&mut State) -> bool,
    ) -> Progress {
        if is_ready(state) {
            return Progress::Ready;
        }
        if self.is_spinning(spin) {
            self.burst(state, wakeups);
            if is_ready(state) {
                return Progress::Ready;
            }
            wakeups.push(waker.clone());
            return Progress::Yielding;
        }
        while !state.is_listening() {
            self.listen(state, wakeups);
            if is_ready(state) {
                return Progress::Ready;
            }
        }
        Progress::Sleeping
    }

    /// Whether a future should still spin.
    #[inline]
    pub(crate) fn is_spinning(&self, spin: &mut Spin) -> bool {
        !self.spin.is_zero() && spin.0.get_or_insert_with(Instant::now).elapsed() < self.spin
    }

    /// Polls until something completes, for a short while.
    #[inline(never)]
    pub(crate) fn burst(&self, state: &mut State, wakeups: &mut Wakeups) {
        (0..BURST).find(|_| self.drain_batch(state, wakeups) != 0);
    }

    /// Makes sure that wakers which were registered without `poll` will be woken.
    pub(crate) fn keep_listening(&self) {
        let mut wakeups = Wakeups::default();
        let mut state = self.lock();
        while state.sleepers != 0 && !state.is_listening() {
            self.listen(&mut state, &mut wakeups);
        }
    }

    /// Arms, registers, and then polls again: a completion from before the arming raises no event.
    ///
    /// The lock is released meanwhile, so the caller must check again that the driver is listening.
    #[inline(never)]
    fn listen(&self, state: &mut Guard<'_>, wakeups: &mut Wakeups) {
        let mut arm_and_watch = || {
            if !state.armed {
                self.completions.arm()?;
                state.armed = true;
            }
            if !state.is_watched() {
                state.watching = self.source.watch(&self.waker)?;
            }
            if !state.is_watched() {
                self.take_event(state)?;
            }
            Ok(())
        };
        match arm_and_watch() {
            Ok(()) => self.drain(state, wakeups),
            Err(error) => self.fail_locked(state, &error, wakeups),
        }
    }

    /// Reads the one event that can be pending, as the queue is armed again only after that.
    fn take_event(&self, state: &mut State) -> Result<()> {
        self.source.clear();
        state.armed &= self.channel.wait(Some(Duration::ZERO))?.is_none();
        Ok(())
    }

    /// Runs on the reactor's thread.
    fn on_ready(self: &Arc<Self>) {
        self.take_event_and_listen(|state| state.watching = false);
    }

    /// Handles a readable channel for an attendant, and tells whether the queue still works.
    pub(super) fn on_event(&self) -> bool {
        self.take_event_and_listen(|_| {})
    }

    fn take_event_and_listen(&self, first: impl FnOnce(&mut State)) -> bool {
        let mut wakeups = Wakeups::default();
        let mut state = self.lock();
        first(&mut state);
        match self.take_event(&mut state) {
            Ok(()) => _ = self.drain_batch(&mut state, &mut wakeups),
            Err(error) => self.fail_locked(&mut state, &error, &mut wakeups),
        }
        // With nobody left asleep, the next to sleep arms it. That may spare a system call.
        while state.sleepers != 0 && !state.is_listening() {
            self.listen(&mut state, &mut wakeups);
        }
        state.failure.is_none()
    }

    /// Routes one batch, and returns its size.
    pub(crate) fn drain_batch(&self, state: &mut State, wakeups: &mut Wakeups) -> usize {
        let polled = self.completions.poll(&mut state.batch);
        self.route(state, polled, wakeups)
    }

    #[inline(always)]
    fn route(&self, state: &mut State, polled: Result<usize>, wakeups: &mut Wakeups) -> usize {
        let count = match polled {
            Ok(count) => count,
            Err(error) => return self.poll_failed(state, &error, wakeups),
        };
        state.emptied = count < CompletionQueue::BATCH;
        if count > 1 {
            state.batch.reverse();
        }
        while state.dispatch(wakeups) {}
        count
    }

    #[cold]
    fn poll_failed(&self, state: &mut State, error: &Error, wakeups: &mut Wakeups) -> usize {
        self.fail_locked(state, error, wakeups);
        0
    }

    /// Routes all that is in the queue now, releasing the lock between batches to wake tasks.
    ///
    /// It stops after a queue's worth, so a flood cannot hold the caller.
    pub(crate) fn drain(&self, state: &mut Guard<'_>, wakeups: &mut Wakeups) {
        let mut batches = 0;
        while self.drain_batch(state, wakeups) >= CompletionQueue::BATCH {
            batches += 1;
            if batches > self.completions.capacity() / CompletionQueue::BATCH {
                break;
            }
            MutexGuard::unlocked(state, || wakeups.flush());
        }
    }

    pub(crate) fn add_lane(&self, lane: Lane) -> Result<usize> {
        let mut wakeups = Wakeups::default();
        let mut state = self.lock();
        self.drain(&mut state, &mut wakeups);
        state.add_lane(lane)
    }

    /// Removes a lane, once its owner has dropped every other handle of the queue pair.
    pub(crate) fn remove_lane(&self, index: usize) {
        let mut wakeups = Wakeups::default();
        let mut state = self.lock();
        state.end(index, &mut wakeups);
        let outlet = state.lanes[index].outlet.take();
        MutexGuard::unlocked(&mut state, || drop(outlet));
        self.drain(&mut state, &mut wakeups);
        let lane = state.remove_lane(index, &mut wakeups);
        drop(state);
        drop(lane);
    }

    /// Fails every lane, for good.
    pub(crate) fn fail(&self, error: &Error) {
        let mut wakeups = Wakeups::default();
        self.fail_locked(&mut self.lock(), error, &mut wakeups);
    }

    #[cold]
    fn fail_locked(&self, state: &mut State, error: &Error, wakeups: &mut Wakeups) {
        if state.failure.is_none() {
            state.failure = Some(error.clone());
            for index in state.lanes.iter().map(|(index, _)| index).collect::<Vec<_>>() {
                self.abort(state, index, error, wakeups);
            }
        }
    }

    /// Fails a lane on a device that may never flush it. A reset gets the buffers back if anything can.
    #[cold]
    pub(crate) fn abort(&self, state: &mut State, index: usize, error: &Error, wakeups: &mut Wakeups) {
        state.stop(index, error.clone());
        if let Some(Err(error)) = state.lanes[index].outlet.as_ref().map(|outlet| outlet.reset()) {
            tracing::warn!("{error}; its buffers stay posted until it is dropped");
        }
        // The reset moved all of this lane's completions to where one poll finds them.
        self.drain_batch(state, wakeups);
        state.end(index, wakeups);
        state.give_up(index, wakeups);
    }
}
