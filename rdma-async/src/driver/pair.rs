//! One queue pair: its two queues, and what a failure of either means for both.

use std::sync::Weak;

use async_io::Timer;
use futures::FutureExt;
use rdma_core_safe::transport::{Erased, Transport};
use rdma_core_safe::{
    Buffer, Completion, Error, ErrorKind, Failed, Operation, QueuePair, QueuePairKey, QueuePairNumber,
    Queues, Request, Status,
};

use super::doubt::Doubt;
use super::health::Health;
use super::receive_queue::{ReceiveQueue, Source};
use super::send_queue::{Flow, SendQueue};
use super::state::Scope;
use super::tag::{Kind, Tag};
use super::unpinned::{Attempt, Next};
use crate::Stats;
use crate::lists::List;
use crate::wake::{Wakeups, detach};

/// Whoever holds the queue pair's handle. These calls are slow and take the lock, so the driver defers them.
pub(crate) trait Owner: Send + Sync {
    /// If the queue pair is in ERR, moves it there again.
    fn flush_if_failed(&self);
    /// If the queue pair is in ERR, ends its pair with this cause.
    fn end_if_failed(&self, error: Error);
    /// Ends the pair's [doubt](super::doubt), if it still has one.
    fn end_doubt(&self);
    /// Ends the pair on a device that may never flush it.
    fn abort(&self, error: Error);
    /// Passes it to [`Locked::on_attempt`](super::Locked::on_attempt).
    fn on_attempt(&self, attempt: Attempt) -> Next;
}

/// What a pair does for a program that uses it directly.
#[derive(Clone, Copy)]
pub(crate) struct Conduct {
    /// Whether other requests wait for the READs before them.
    pub(crate) waits_for_reads: bool,
    /// Whether it holds a failure back while its cause is in [doubt](super::doubt), and [waits for memory](super::unpinned).
    pub(crate) is_raw: bool,
}

pub(crate) struct Pair {
    index: usize,
    key: QueuePairKey<Erased>,
    pub(super) owner: Weak<dyn Owner>,
    /// Whether the end of its connection fails the queue pair, perhaps before the connection manager says so.
    fails_with_connection: bool,
    pub(super) is_raw: bool,
    /// Whether the connection manager would tell of the peer's death.
    pub(super) hears_of_death: bool,
    /// Whether a request on the peer's memory has succeeded.
    has_reached_memory: bool,
    doubt: Option<Box<Doubt>>,
    pub(super) health: Health,
    pub(super) sends: SendQueue,
    pub(super) receives: ReceiveQueue,
    /// Those who wait for it to end.
    pub(super) end_watchers: List,
}

impl Pair {
    pub(crate) fn new<T: Transport, S>(
        index: usize,
        queue_pair: &QueuePair<T, S>,
        source: Source,
        owner: Weak<dyn Owner>,
        conduct: Conduct,
    ) -> Self {
        let sends = SendQueue::new(queue_pair, conduct.waits_for_reads);
        let receives = ReceiveQueue::new(index, queue_pair, source);
        let fails_with_connection = queue_pair.domain().context().quirks().needs_connection_manager();
        let (key, health) = (queue_pair.key().erase_transport(), Health::default());
        Self {
            index,
            key,
            owner,
            fails_with_connection,
            is_raw: conduct.is_raw,
            hears_of_death: false,
            has_reached_memory: false,
            doubt: None,
            health,
            sends,
            receives,
            end_watchers: List::default(),
        }
    }

    #[inline]
    pub(super) fn number(&self) -> QueuePairNumber {
        self.key.number()
    }

    pub(super) fn key(&self) -> QueuePairKey<Erased> {
        self.key
    }

    pub(super) fn stats(&self, queues: &Queues) -> Stats {
        let (in_flight, waiting) = self.sends.load(queues);
        Stats { in_flight, waiting, unread: self.receives.unread(), ..self.sends.stats }
    }

    /// Posts a request for which the send queue is [clear](SendQueue::is_clear).
    ///
    /// An error is that of a request which the queue pair has survived, and which nobody has been told of.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn post<T>(
        &mut self,
        scope: &mut Scope<'_>,
        key: QueuePairKey<T>,
        request: Request<'_, T>,
        tag: Tag,
    ) -> Result<(), Failed<Option<Buffer>>> {
        self.sends.post(scope, key, request, tag).or_else(|refused| self.on_refused(scope, tag, refused))
    }

    #[cold]
    fn on_refused(
        &mut self,
        scope: &mut Scope<'_>,
        tag: Tag,
        refused: Failed<Option<Buffer>>,
    ) -> Result<(), Failed<Option<Buffer>>> {
        if scope.queues.send_room(self.key) != 0 {
            return Err(refused);
        }
        if self.fails_with_connection {
            // The connection is ending, and its last messages may still be unpolled. The flush ends the request.
            tag.transfer().into_iter().for_each(|key| scope.tables.transfers.count_post(key));
            self.abort(self.interpret(refused.into()), scope.wakeups);
            return Ok(());
        }
        // The device may run the request despite refusing it, so the queue has kept it and takes no more.
        let error = self.stop(refused.into());
        self.sends.note_loss();
        if let Some(key) = tag.transfer() {
            scope.tables.transfers.count_post(key);
            scope.tables.transfers.fail_early(key, error, scope.wakeups);
        }
        self.sends.stop_waiting();
        self.end(scope);
        Ok(())
    }

    /// Fails a request that never reached the device.
    #[cold]
    pub(super) fn refuse(&mut self, scope: &mut Scope<'_>, tag: Tag, refused: Failed<Option<Buffer>>) {
        let (error, buffer) = refused.into_parts();
        self.sends.stats.errors += 1;
        if let Some(key) = tag.transfer() {
            scope.tables.transfers.record_failure(key, error);
            return scope.tables.transfers.settle(key, buffer, scope.wakeups);
        }
        // Nobody would hear that this one is missing, so nothing may follow it.
        scope.wakeups.recycle(buffer);
        self.sends.note_loss();
        // A pair that is stopped already ends once its last messages are in.
        if self.sends.flow() != Flow::Stopped {
            self.stop(error);
            self.end(scope);
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn on_sent(
        &mut self,
        scope: &mut Scope<'_>,
        tag: Tag,
        operation: Operation,
        buffer: Option<Buffer>,
    ) {
        self.has_reached_memory |= operation != Operation::Send && tag.kind() != Kind::Marker;
        match tag.transfer() {
            Some(key) => scope.tables.transfers.batch(key).map_or((), |batch| batch.on_chain_moved()),
            None if operation == Operation::Read => {
                self.sends.marker_reads = self.sends.marker_reads.saturating_sub(1)
            }
            None => {}
        }
        self.on_finished(scope, tag, buffer);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn on_finished(&mut self, scope: &mut Scope<'_>, tag: Tag, buffer: Option<Buffer>) {
        match tag.transfer() {
            Some(key) => scope.tables.transfers.complete(key, buffer, scope.wakeups),
            None => scope.wakeups.recycle(buffer),
        }
        if self.sends.has_followers() && scope.tables.unblocked.last() != Some(&self.index) {
            scope.tables.unblocked.push(self.index);
        }
    }

    #[cold]
    pub(super) fn on_send_failed(&mut self, scope: &mut Scope<'_>, tag: Tag, completion: Completion) {
        let Err(error) = completion.result().map_err(|error| self.interpret(error)) else { return };
        self.has_reached_memory |= completion.pieces_moved() != 0;
        if let Some(doubt) = self.doubt_of(&error, scope.wakeups) {
            return doubt.held.push((tag, completion));
        }
        // A flush repeats the queue pair's first failure, of which more may be known by now.
        let is_flush = matches!(completion.status(), Status::Flushed | Status::Cancelled);
        let error = match self.health.cause() {
            Some(cause) if is_flush && cause.kind() != ErrorKind::Cancelled => cause.clone(),
            Some(cause) if cause.kind() == ErrorKind::Disconnected && self.is_doubtful(&error) => {
                cause.clone()
            }
            _ => self.stop(error),
        };
        self.fail_send(scope, tag, completion, error);
        self.end(scope);
    }

    fn fail_send(&mut self, scope: &mut Scope<'_>, tag: Tag, completion: Completion, error: Error) {
        self.sends.stats.errors += 1;
        if tag.kind() != Kind::Marker {
            self.sends.note_loss();
        }
        if let Some(key) = tag.transfer() {
            if let Some(batch) = scope.tables.transfers.batch(key) {
                batch.on_chain_failed(completion.pieces_moved());
            }
            scope.tables.transfers.record_failure(key, error);
        }
        self.on_finished(scope, tag, completion.into_buffer());
    }

    #[inline]
    pub(super) fn on_received(&mut self, scope: &mut Scope<'_>, completion: Completion) {
        // A bad datagram fails one receive. If it also fails the queue pair, flushes follow.
        if let Err(error) = completion.result()
            && (!self.receives.is_datagram()
                || matches!(completion.status(), Status::Flushed | Status::Cancelled))
        {
            scope.wakeups.recycle(completion.into_buffer());
            return self.on_failed(scope, self.interpret(error));
        }
        self.receives.deliver(scope, completion, &mut self.sends.stats);
        // A message proves that the client is ready, even if its confirmation was lost.
        self.release(scope);
    }

    /// Ends it for a failure that the device has reported, unless that is in doubt.
    #[cold]
    pub(super) fn on_failed(&mut self, scope: &mut Scope<'_>, error: Error) {
        if self.doubt_of(&error, scope.wakeups).is_none() {
            self.stop(error);
            self.end(scope);
        }
    }

    fn is_doubtful(&self, error: &Error) -> bool {
        self.is_raw && Doubt::is_raised_by(error, self.hears_of_death && self.has_reached_memory)
    }

    /// Unless `error` explains itself: the doubt that it joins, or raises as the first failure. New requests wait meanwhile.
    fn doubt_of(&mut self, error: &Error, wakeups: &mut Wakeups) -> Option<&mut Doubt> {
        if !self.is_doubtful(error) {
            return None;
        }
        if let Some(doubt) = &mut self.doubt {
            doubt.add_sign(error);
        } else if self.health.cause().is_none() {
            let patience = self.doubt.insert(Doubt::new(error.clone()).into()).patience();
            self.sends.set_flow(Flow::Held);
            let end_doubt = self.call_owner(|owner| owner.end_doubt());
            wakeups.run(move || detach(Timer::after(patience).map(|_| end_doubt())));
        }
        self.doubt.as_deref_mut()
    }

    pub(super) fn has_doubt(&self) -> bool {
        self.doubt.is_some()
    }

    /// Ends it, if it is still in doubt.
    pub(super) fn end_doubt(&mut self, scope: &mut Scope<'_>, is_port_down: bool) {
        if let Some(doubt) = &self.doubt {
            self.health.explain(doubt.unexplained(is_port_down));
            self.end(scope);
        }
    }

    /// Lets sends that were held go.
    #[inline]
    pub(super) fn release(&mut self, scope: &mut Scope<'_>) {
        if self.sends.flow() == Flow::Held && self.doubt.is_none() {
            self.sends.set_flow(Flow::Open);
            self.unpark(scope);
        }
    }

    pub(super) fn unpark(&mut self, scope: &mut Scope<'_>) {
        // Parked requests have been checked, so only a device that is failing refuses them.
        if let Err(error) = self.sends.unpark(scope) {
            self.abort(self.interpret(error), scope.wakeups);
        }
    }

    /// On iWARP, a flush or a failure with no cause is as a rule the first sign that the connection has ended.
    #[cold]
    fn interpret(&self, error: Error) -> Error {
        const ENDED: Error = Error::from_static(
            ErrorKind::Disconnected,
            "the peer has disconnected, or the connection has broken; on iWARP a refused key or a message \
             that finds no receive does that too",
        );
        match (self.health.cause(), error.kind()) {
            _ if !self.fails_with_connection => error,
            (None, ErrorKind::Cancelled | ErrorKind::Other) => ENDED,
            (Some(cause), ErrorKind::Other) => cause.clone(),
            _ => error,
        }
    }

    /// Stops its sends, and records why. Returns the error to report.
    pub(super) fn stop(&mut self, error: Error) -> Error {
        self.sends.set_flow(Flow::Stopped);
        match &self.doubt {
            Some(doubt) => self.health.explain(doubt.explained_by(error)),
            None => self.health.explain(error),
        }
    }

    /// Reports the cause to all who wait on it, but for sends that the device still holds.
    #[cold]
    pub(super) fn end(&mut self, scope: &mut Scope<'_>) {
        if let Some(doubt) = self.doubt.take() {
            let cause = self.health.cause().cloned().unwrap_or_else(|| doubt.unexplained(false));
            let cause = self.stop(cause);
            for (tag, completion) in doubt.held {
                self.fail_send(scope, tag, completion, cause.clone());
            }
        }
        if !self.health.has_ended() && crate::is_traced() {
            let (queue_pair, cause) = (self.number().get(), self.health.refusal());
            scope.wakeups.run(move || tracing::debug!(queue_pair, %cause, "queue pair ended"));
        }
        self.health.end();
        scope.tables.waiters.drain(&mut self.end_watchers).for_each(|waker| scope.wakeups.push(waker));
        self.sends.fail_parked(scope, &self.health.refusal());
        self.receives.readers.wake_all(scope);
        scope.tables.counters.wake_all(self.index, scope.wakeups);
    }

    /// Fails the transfers that the device will not give back, without their buffers.
    #[cold]
    pub(super) fn give_up(&mut self, scope: &mut Scope<'_>) {
        if !self.sends.is_idle(scope.queues) {
            self.sends.note_loss();
            self.sends.stop_waiting();
        }
        for key in scope.tables.transfers.keys_of(self.index) {
            scope.tables.transfers.fail_early(key, self.health.refusal(), scope.wakeups);
        }
        self.end(scope);
    }

    /// Removes all trace of it from the shared tables.
    pub(super) fn clear(&mut self, scope: &mut Scope<'_>) {
        self.give_up(scope);
        self.receives.clear(scope);
        scope.tables.transfers.remove_pair(self.index, scope.wakeups);
        scope.tables.counters.remove_pair(self.index);
        scope.tables.unclaimed.retain(|&index| index != self.index);
        scope.tables.unblocked.retain(|&index| index != self.index);
    }

    #[cold]
    pub(super) fn abort(&mut self, error: Error, wakeups: &mut Wakeups) {
        let error = self.stop(error);
        wakeups.run_slow(self.call_owner(|owner| owner.abort(error)));
    }

    pub(super) fn end_if_failed(&self, error: Error, wakeups: &mut Wakeups) {
        wakeups.run_slow(self.call_owner(|owner| owner.end_if_failed(error)));
    }

    /// Only Soft-RoCE needs this, and there a query is an ordinary system call.
    pub(super) fn flush_if_failed(&self, wakeups: &mut Wakeups) {
        wakeups.run(self.call_owner(|owner| owner.flush_if_failed()));
    }

    /// If the owner has gone by then, it has removed the pair, and there is nothing to do.
    fn call_owner<F: FnOnce(&dyn Owner) + Send + 'static>(&self, call: F) -> impl FnOnce() + Send + use<F> {
        let owner = self.owner.clone();
        move || owner.upgrade().map_or((), |owner| call(&*owner))
    }
}
