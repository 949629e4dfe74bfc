//! Polling the completion queue, and taking each completion to its pair.

use std::mem;
use std::time::Instant;

use rdma_core_safe::internal::QueuesExt;
use rdma_core_safe::{Completion, CompletionQueue, Error, Queues};

use super::pair::Pair;
use super::readers::{PATIENCE, Reader};
use super::scope::{Job, Scope};
use super::tag::{Kind, Tag};
use super::{Driver, Locked, State};
use crate::wake::Wakeups;

impl Locked<'_> {
    #[inline]
    pub(crate) fn pair(&mut self, index: usize) -> (&mut Pair, Scope<'_>) {
        let (queues, State { pairs, common, .. }) = self.guard.split();
        (&mut pairs[index], Scope { queues, common, wakeups: self.wakeups })
    }

    /// Routes one batch of completions, and returns its size.
    #[inline(never)]
    pub(crate) fn poll_queue(&mut self) -> usize {
        self.poll_inline()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn poll_inline(&mut self) -> usize {
        let (queues, state) = self.guard.split();
        let polled = queues.poll(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |queues, completion| route(state, queues, completion, self.wakeups),
        );
        let count = polled.unwrap_or_else(|error| {
            self.fail(&error);
            0
        });
        self.guard.common.is_emptied = count < CompletionQueue::BATCH;
        if count != 0 {
            let (queues, State { common, .. }) = self.guard.split();
            self.wakeups.drop_slowly(queues.take_leftover());
            if !common.unblocked.is_empty() || !common.unclaimed.is_empty() || common.refill.is_some() {
                self.follow_up();
            }
        }
        count
    }

    /// Routes all that is in the queue now. It stops after a queue's worth, so a flood cannot hold the caller.
    pub(crate) fn drain(&mut self) {
        let mut batches = 0;
        // What follows a poll may find that gathered requests must be cancelled, and no event tells of that.
        while self.poll_queue() >= CompletionQueue::BATCH || self.guard.split().0.has_backlog() {
            batches += 1;
            if batches > self.guard.split().0.capacity() / CompletionQueue::BATCH {
                break;
            }
        }
    }

    /// Does what a batch of completions has made possible. Waiting until now lets its posts share a doorbell.
    #[inline(never)]
    pub(super) fn follow_up(&mut self) {
        while let Some(index) = self.guard.common.unblocked.pop() {
            self.post_line(index);
        }
        let (queues, State { common, .. }) = self.guard.split();
        if let Some(refill) = &mut common.refill
            && !matches!(refill.post(queues, std::iter::empty(), Tag::SHARED_RECEIVE, self.wakeups), Ok(true))
            && refill.start_growing(false)
        {
            Scope { queues, common, wakeups: self.wakeups }.start(Job::Grow(None));
        }
        self.set_reader_alarm();
    }

    #[inline(never)]
    pub(super) fn post_line(&mut self, index: usize) {
        let (pair, mut scope) = self.pair(index);
        pair.post_line(&mut scope);
    }

    /// Gives up a reader's place. With `passes_on`, a message that it was woken for wakes another reader.
    #[inline(never)]
    pub(crate) fn leave_readers(&mut self, index: usize, reader: &mut Reader, passes_on: bool) {
        let (pair, mut scope) = self.pair(index);
        if pair.receives.readers.leave(&mut scope, reader) && passes_on && pair.is_readable() {
            pair.receives.readers.wake_one(&mut scope);
        }
        self.set_reader_alarm();
    }

    /// See `readers.rs`.
    fn set_reader_alarm(&mut self) {
        if !self.guard.common.unclaimed.is_empty() && self.guard.reader_alarm.is_none() {
            let Driver { clock, on_reader_alarm, .. } = self.driver;
            self.guard.reader_alarm = Some(clock.alarm(Instant::now() + PATIENCE, on_reader_alarm));
        }
    }

    pub(super) fn on_reader_alarm(&mut self) {
        self.guard.reader_alarm = None;
        let mut unclaimed = mem::take(&mut self.guard.common.unclaimed);
        unclaimed.retain(|&index| {
            let (pair, mut scope) = self.pair(index);
            let has_unread = pair.is_readable();
            pair.receives.readers.on_alarm(&mut scope, has_unread)
        });
        self.guard.common.unclaimed = unclaimed;
        self.set_reader_alarm();
    }

    #[cold]
    pub(super) fn fail(&mut self, error: &Error) {
        let State { pairs, failure: failure @ None, .. } = &mut *self.guard else { return };
        *failure = Some(error.clone());
        pairs.iter_mut().for_each(|(_, pair)| pair.abort(error.clone(), self.wakeups));
    }
}

/// The successful send comes first, and makes no call.
#[cfg_attr(not(debug_assertions), inline(always))]
fn route(state: &mut State, queues: &mut Queues, completion: Completion, wakeups: &mut Wakeups) {
    let tag = Tag(completion.tag());
    let number = completion.queue_pair();
    if !completion.is_success() || tag.kind() == Kind::Receive {
        // Passing a completion on stalls the CPU, so a protocol gets only what it needs of one.
        return match state.pairs.get_mut(tag.pair()) {
            Some(pair) if pair.protocol.is_some() && completion.is_success() && pair.number() == number => {
                pair.on_frame(&mut Scope { queues, common: &mut state.common, wakeups }, completion)
            }
            _ => route_other(state, queues, completion, wakeups),
        };
    }
    let operation = completion.operation();
    let buffer = completion.into_buffer();
    // A queue pair that could not be destroyed may complete requests after its pair has gone.
    match state.pairs.get_mut(tag.pair()).filter(|pair| pair.number() == number) {
        Some(pair) if !tag.is_transfer() && pair.protocol.is_some() => {
            pair.on_sent_for_protocol(queues, &mut state.common, wakeups, operation, buffer);
        }
        Some(pair) => pair.sends.on_sent(&mut state.common, wakeups, tag, operation, buffer),
        None => wakeups.recycle(buffer),
    }
}

#[inline(never)]
fn route_other(state: &mut State, queues: &mut Queues, completion: Completion, wakeups: &mut Wakeups) {
    let tag = Tag(completion.tag());
    let number = completion.queue_pair();
    let index = if tag == Tag::SHARED_RECEIVE { state.routes.get(number) } else { Some(tag.pair()) };
    let Some(pair) =
        index.and_then(|index| state.pairs.get_mut(index)).filter(|pair| pair.number() == number)
    else {
        return wakeups.recycle(completion.into_buffer());
    };
    let scope = &mut Scope { queues, common: &mut state.common, wakeups };
    match tag.kind() {
        Kind::Receive => pair.on_received(scope, completion),
        _ => pair.on_send_failed(scope, tag, completion),
    }
}
