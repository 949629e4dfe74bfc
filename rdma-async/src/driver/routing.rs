//! Polling the completion queue, and taking each completion to its owner.

use rdma_core_safe::{Completion, CompletionQueue, Error, QueuePairNumber, Queues};

use super::locked::Locked;
use super::pair::Pair;
use super::state::{Scope, State};
use super::tag::{Kind, Tag};
use crate::wake::Wakeups;

impl Locked<'_> {
    /// Routes one batch of completions, and returns its size.
    #[inline]
    pub(crate) fn poll_queue(&mut self) -> usize {
        let (queues, state) = self.guard.split();
        let polled = queues.poll(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |queues, completion| route(state, queues, completion, self.wakeups),
        );
        let count = polled.unwrap_or_else(|error| {
            self.fail(&error);
            0
        });
        self.guard.is_emptied = count < CompletionQueue::BATCH;
        if count != 0 {
            self.follow_up();
        }
        count
    }

    /// Routes all that is in the queue now. It stops after a queue's worth, so a flood cannot hold the caller.
    pub(crate) fn drain(&mut self) {
        let mut batches = 0;
        while self.poll_queue() >= CompletionQueue::BATCH {
            batches += 1;
            if batches > self.guard.split().0.capacity() / CompletionQueue::BATCH {
                break;
            }
        }
    }

    /// Does what a batch of completions has made possible. Waiting until now lets its posts share a doorbell.
    #[inline]
    fn follow_up(&mut self) {
        let (queues, State { tables, .. }) = self.guard.split();
        self.wakeups.drop_slowly(queues.take_leftover());
        if !tables.unblocked.is_empty() || !tables.unclaimed.is_empty() || tables.shared.is_some() {
            self.follow_up_slowly();
        }
    }

    fn follow_up_slowly(&mut self) {
        while let Some(index) = self.guard.tables.unblocked.pop() {
            let (pair, mut scope) = self.pair(index);
            pair.unpark(&mut scope);
        }
        self.refill_shared_from_idle();
        self.set_alarm();
    }

    /// The queue must hold nothing of an earlier queue pair with the same number, so it is drained first.
    pub(crate) fn add_pair(&mut self, make: impl FnOnce(usize) -> Pair) -> usize {
        self.drain();
        let State { pairs, routes, tables, .. } = &mut *self.guard;
        let index = pairs.vacant_key();
        let mut pair = make(index);
        if pair.receives.is_datagram() {
            pair.receives.serve_itself(tables);
        }
        routes.insert(pair.number(), index);
        tables.transfers.add_pair(index);
        pairs.insert(pair)
    }

    /// Takes out a pair whose queue pair has been dropped. Drop the result outside the lock.
    #[must_use]
    pub(crate) fn remove_pair(&mut self, index: usize) -> Pair {
        self.end(index);
        self.drain();
        let (pair, mut scope) = self.pair(index);
        pair.clear(&mut scope);
        let pair = self.guard.pairs.remove(index);
        self.guard.routes.remove(pair.number(), index);
        self.refill_shared_from_idle();
        pair
    }

    /// Fails every pair, for good.
    #[cold]
    pub(crate) fn fail(&mut self, error: &Error) {
        let State { pairs, failure: failure @ None, .. } = &mut *self.guard else { return };
        *failure = Some(error.clone());
        pairs.iter_mut().for_each(|(_, pair)| pair.abort(error.clone(), self.wakeups));
    }

    /// Acts on a device event that says that a queue pair has failed, if it is one of ours.
    pub(crate) fn on_failure_event(&mut self, number: QueuePairNumber, error: &Error) {
        if let Some(index) = self.guard.routes.get(number) {
            self.guard.pairs[index].end_if_failed(error.clone(), self.wakeups);
        }
    }
}

/// The successful send comes first, and makes no call.
#[cfg_attr(not(debug_assertions), inline(always))]
fn route(state: &mut State, queues: &mut Queues, completion: Completion, wakeups: &mut Wakeups) {
    let tag = Tag(completion.tag());
    if !completion.is_success() || tag.kind() == Kind::Receive {
        return route_other(state, queues, completion, wakeups);
    }
    let (number, operation) = (completion.queue_pair(), completion.operation());
    let buffer = completion.into_buffer();
    // A queue pair that could not be destroyed may complete requests after its pair has gone.
    match state.pairs.get_mut(tag.pair()).filter(|pair| pair.number() == number) {
        Some(pair) => {
            pair.on_sent(&mut Scope { queues, tables: &mut state.tables, wakeups }, tag, operation, buffer)
        }
        None => wakeups.recycle(buffer),
    }
}

#[inline(never)]
fn route_other(state: &mut State, queues: &mut Queues, completion: Completion, wakeups: &mut Wakeups) {
    let (tag, number) = (Tag(completion.tag()), completion.queue_pair());
    let index = if tag.0 == Tag::SHARED_RECEIVE.0 { state.routes.get(number) } else { Some(tag.pair()) };
    let Some(pair) =
        index.and_then(|index| state.pairs.get_mut(index)).filter(|pair| pair.number() == number)
    else {
        return wakeups.recycle(completion.into_buffer());
    };
    let scope = &mut Scope { queues, tables: &mut state.tables, wakeups };
    match tag.kind() {
        Kind::Receive => pair.on_received(scope, completion),
        _ => pair.on_send_failed(scope, tag, completion),
    }
}
