//! One queue pair: its two queues, and what a failure of either means for both.

use std::sync::Weak;
use std::task::Waker;

use async_io::Timer;
use futures::FutureExt;
use rdma_core_safe::transport::Transport;
use rdma_core_safe::{
    Buffer, Completion, Error, ErrorKind, Failed, Operation, QueuePair, QueuePairNumber, Queues, Result,
    Span, Status,
};

use super::doubt::Doubt;
use super::health::Health;
use super::protocol::{Io, Protocol};
use super::readers::Reader;
use super::receive_queue::{ReceiveQueue, Receives};
use super::scope::{Common, Scope};
use super::send_queue::{Flow, SendQueue};
use super::table::{Key, Line};
use super::tag::{Kind, Tag};
use crate::stats::Stats;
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
}

pub(crate) struct Pair {
    pub(super) index: usize,
    pub(crate) sends: SendQueue,
    pub(crate) receives: ReceiveQueue,
    pub(crate) health: Health,
    pub(super) protocol: Option<Box<dyn Protocol>>,
    owner: Weak<dyn Owner>,
    pub(super) is_reliable: bool,
    /// Whether the connection manager would tell of the peer's death.
    hears_of_death: bool,
    /// Whether a job is pinning the bytes in its line.
    pub(super) is_pinning: bool,
    /// Whether a send has failed, or was never posted.
    pub(super) has_lost: bool,
    /// Whether the outstanding sends are no longer waited for, because the device may never give them back.
    is_written_off: bool,
    pub(super) doubt: Option<Box<Doubt>>,
    /// Those who wait for it to end.
    pub(super) end_watchers: Line,
}

impl Pair {
    pub(crate) fn new<T: Transport, S>(
        index: usize,
        queue_pair: &QueuePair<T, S>,
        receives: Receives,
        owner: Weak<dyn Owner>,
        waits_for_reads: bool,
    ) -> Self {
        Self {
            index,
            sends: SendQueue::new(index, queue_pair, waits_for_reads),
            receives: ReceiveQueue::new(index, queue_pair, receives),
            health: Health::new(queue_pair.domain().context().quirks().needs_connection_manager()),
            protocol: None,
            owner,
            is_reliable: T::RELIABLE,
            hears_of_death: false,
            is_pinning: false,
            has_lost: false,
            is_written_off: false,
            doubt: None,
            end_watchers: Line::default(),
        }
    }

    #[inline]
    pub(super) fn number(&self) -> QueuePairNumber {
        self.sends.key.number()
    }

    pub(super) fn stats(&self, queues: &Queues) -> Stats {
        Stats {
            in_flight: self.sends.outstanding(queues),
            waiting: self.sends.line.len(),
            unread: self.receives.unread(),
            ..self.sends.stats
        }
    }

    #[inline]
    pub(crate) fn is_readable(&self) -> bool {
        self.protocol.as_ref().map_or_else(|| self.receives.unread() != 0, |protocol| protocol.is_readable())
    }

    /// Runs `work` on its protocol, which it must have.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn with_protocol<R>(
        &mut self,
        scope: &mut Scope<'_>,
        work: impl FnOnce(&mut dyn Protocol, &mut Io<'_>) -> R,
    ) -> R {
        let mut refusal = None;
        let Self { sends, receives, health, protocol, .. } = self;
        let io = &mut Io { sends, receives, health, scope: scope.reborrow(), refusal: &mut refusal };
        let result = work(protocol.as_deref_mut().expect("it has a protocol"), io);
        if let Some(error) = refusal {
            self.abort(error, scope.wakeups);
        }
        result
    }

    #[inline(never)]
    pub(super) fn on_sent_for_protocol(
        &mut self,
        queues: &mut Queues,
        common: &mut Common,
        wakeups: &mut Wakeups,
        verb: Operation,
        buffer: Option<Buffer>,
    ) {
        self.sends.has_reached_memory |= verb != Operation::Send;
        self.with_protocol(&mut Scope { queues, common, wakeups }, |protocol, io| {
            protocol.on_sent(io, Ok(()), buffer)
        });
    }

    /// Tells it that the connection manager connects it, with this initiator depth.
    pub(crate) fn on_handshake(&mut self, depth: u8) {
        self.hears_of_death = true;
        self.sends.chain_len = self.sends.chain_len.min(self.sends.order.limit_reads(depth.into()));
    }

    /// Starts its sends, or holds them, unless it has failed.
    pub(crate) fn start(&mut self, flow: Flow) {
        if self.health.cause().is_none() && self.doubt.is_none() {
            self.sends.flow = flow;
        }
    }

    /// Forgets its failure, for a queue pair that is used again.
    pub(super) fn renew(&mut self) {
        self.health.renew();
        self.has_lost = false;
        self.is_written_off = false;
        self.sends.marker_reads = 0;
        self.sends.order.renew();
        self.receives.renew();
    }

    /// Takes the next message, or once none is left, gives its failure.
    #[inline(never)]
    pub(crate) fn receive(
        &mut self,
        scope: &mut Scope<'_>,
        reader: &mut Reader,
    ) -> Option<Result<Completion>> {
        if self.health.has_ended() && self.receives.unread() == 0 {
            return Some(Err(self.health.refusal()));
        }
        let received = self.receives.receive(scope, reader)?;
        Some(received.map_err(|shortage| self.health.cause().cloned().unwrap_or(shortage)))
    }

    /// Posts a receive into the program's memory.
    pub(crate) fn post_receive(&mut self, scope: &mut Scope<'_>, span: Span<'_>, tag: u32) -> Result<()> {
        self.health.cause().cloned().map_or(Ok(()), Err)?;
        scope.queues.post_receive_into(self.receives.key, span, Tag::new(Kind::Receive, self.index, tag).0)
    }

    /// Wakes `waker` for a message, or for its end.
    #[inline]
    pub(crate) fn watch_messages(&mut self, scope: &mut Scope<'_>, reader: &mut Reader, waker: Waker) {
        self.receives.readers.watch(scope, reader, waker);
        self.check_for_silent_failure(scope);
    }

    /// Wakes `waker` when a counter has the `wanted` count, or for its end.
    pub(crate) fn watch_count(&mut self, scope: &mut Scope<'_>, immediate: u32, wanted: u64, waker: Waker) {
        self.receives.watch_count(scope, immediate, wanted, waker);
        self.check_for_silent_failure(scope);
    }

    #[inline]
    fn check_for_silent_failure(&mut self, scope: &mut Scope<'_>) {
        if self.receives.may_have_failed_silently(scope) {
            // Only Soft-RoCE needs this, and there a query is an ordinary system call.
            scope.wakeups.run(self.call_owner(|owner| owner.flush_if_failed()));
        }
    }

    #[inline]
    pub(super) fn on_received(&mut self, scope: &mut Scope<'_>, completion: Completion) {
        // A bad datagram fails one receive. If it also fails the queue pair, flushes follow.
        if !completion.is_success()
            && (!self.receives.is_datagram()
                || matches!(completion.status(), Status::Flushed | Status::Cancelled))
        {
            return self.on_receive_failed(scope, completion);
        }
        if self.protocol.is_some() {
            return self.on_frame(scope, completion);
        }
        self.receives.deliver(scope, completion, &mut self.sends.stats);
        // A message proves that the client is ready, even if its confirmation was lost.
        self.release(scope);
    }

    /// The same for a receive that has succeeded, on a pair with a protocol.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn on_frame(&mut self, scope: &mut Scope<'_>, completion: Completion) {
        self.sends.stats.received.add(completion.received_len().unwrap_or(0));
        let is_send = completion.operation() == Operation::Receive;
        let buffer = completion.into_buffer().expect("a receive has its buffer");
        self.with_protocol(scope, |protocol, io| protocol.on_received(io, buffer, is_send));
        self.release(scope);
    }

    #[cold]
    fn on_receive_failed(&mut self, scope: &mut Scope<'_>, completion: Completion) {
        if let Err(failed) = completion.into_result() {
            let error = scope.wakeups.recycle_from(failed);
            self.on_failed(scope, self.health.interpret(error));
        }
    }

    /// Deals with the failed post of an entry's request, which is in no line.
    #[cold]
    pub(super) fn on_refused(
        &mut self,
        scope: &mut Scope<'_>,
        kind: Kind,
        key: Key,
        refused: Failed<Option<Buffer>>,
    ) {
        // While anything is gathered, the queue shows no room.
        self.post_line(scope);
        if scope.queues.send_room(self.sends.key) != 0 {
            return self.refuse(scope, key, refused);
        }
        // The device may run the request despite refusing it, so the queue has kept it and takes no more.
        let error = self.health.interpret(scope.wakeups.recycle_from(refused));
        let entry = &mut scope.common.table[key];
        if kind == Kind::Transfer {
            entry.count_post();
        } else {
            entry.record_failure(self.health.explain(error.clone()));
            scope.common.table.settle(key, None, scope.wakeups);
        }
        if self.health.fails_with_connection {
            // The connection is ending, and its last messages may still be unpolled. The flush ends the request.
            return self.abort(error, scope.wakeups);
        }
        let error = self.stop(error);
        self.has_lost = true;
        self.is_written_off = true;
        if kind == Kind::Transfer {
            scope.common.table.fail_early(key, error, scope.wakeups);
        }
        self.end(scope);
    }

    /// Fails an entry whose request never reached the device.
    #[cold]
    pub(super) fn refuse(&mut self, scope: &mut Scope<'_>, key: Key, refused: Failed<Option<Buffer>>) {
        let (error, buffer) = refused.into_parts();
        self.sends.stats.errors += 1;
        scope.common.table[key].record_failure(error.clone());
        if scope.common.table.settle(key, buffer, scope.wakeups) {
            return;
        }
        // Nobody would hear that this one is missing, so nothing may follow it.
        self.has_lost = true;
        // A pair that is stopped already ends once its last messages are in.
        if self.sends.flow() != Flow::Stopped {
            self.stop(error);
            self.end(scope);
        }
    }

    #[cold]
    pub(super) fn on_send_failed(&mut self, scope: &mut Scope<'_>, tag: Tag, completion: Completion) {
        let Err(error) = completion.result().map_err(|error| self.health.interpret(error)) else { return };
        self.sends.has_reached_memory |= completion.pieces_moved() != 0;
        // The queue has failed, so it cancels these, and the poll that is under way hands them out.
        let _ = self.sends.post_gathered(scope);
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
        match &mut self.doubt {
            // Completions are given out in their order.
            Some(doubt) => doubt.held.push((tag, completion)),
            None => self.fail_send(scope, tag, completion, error),
        }
        self.end(scope);
    }

    fn fail_send(&mut self, scope: &mut Scope<'_>, tag: Tag, completion: Completion, error: Error) {
        self.sends.stats.errors += 1;
        if self.protocol.is_some() {
            let failure = Err((error, completion.pieces_moved()));
            return self.with_protocol(scope, |protocol, io| {
                protocol.on_sent(io, failure, completion.into_buffer())
            });
        }
        // Where a marker is what confirms delivery, all before it is in doubt without it.
        self.has_lost |= tag.kind() != Kind::Marker || self.sends.order.confirms_by_read();
        if tag.kind() == Kind::Transfer {
            let entry = &mut scope.common.table[Key(tag.number())];
            if let Some(batch) = &mut entry.batch {
                batch.on_pieces_moved(completion.pieces_moved());
            }
            entry.record_failure(error);
            scope.common.table.complete(Key(tag.number()), completion.into_buffer(), scope.wakeups);
        } else {
            scope.wakeups.recycle(completion.into_buffer());
        }
        self.sends.unblock(scope.common);
    }

    /// Ends it for a failure that the device has reported, unless that is in doubt.
    #[cold]
    pub(crate) fn on_failed(&mut self, scope: &mut Scope<'_>, error: Error) {
        if self.doubt_of(&error, scope.wakeups).is_none() {
            self.stop(error);
            self.end(scope);
        }
    }

    fn is_doubtful(&self, error: &Error) -> bool {
        !self.receives.is_datagram()
            && Doubt::is_raised_by(error, self.hears_of_death && self.sends.has_reached_memory)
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
            self.sends.flow = Flow::Held;
            let end_doubt = self.call_owner(|owner| owner.end_doubt());
            wakeups.run(move || detach(Timer::after(patience).map(|_| end_doubt())));
        }
        self.doubt.as_deref_mut()
    }

    /// Ends it, if it is still in doubt.
    pub(crate) fn end_doubt(&mut self, scope: &mut Scope<'_>, is_port_down: bool) {
        if let Some(doubt) = &self.doubt {
            self.health.explain(doubt.unexplained(is_port_down));
            self.end(scope);
        }
    }

    /// Lets sends that were held go.
    #[inline]
    pub(crate) fn release(&mut self, scope: &mut Scope<'_>) {
        if self.sends.flow() == Flow::Held && self.doubt.is_none() {
            self.sends.flow = Flow::Open;
            self.post_line(scope);
        }
    }

    /// Posts what can go from its line.
    pub(super) fn post_line(&mut self, scope: &mut Scope<'_>) {
        if self.protocol.is_some() {
            return self.with_protocol(scope, |protocol, io| protocol.advance(io));
        }
        // What waits has been checked, so only a device that is failing refuses it.
        if let Err(error) = self.sends.post_line(scope) {
            self.abort(self.health.interpret(error), scope.wakeups);
        }
        if !self.sends.closers.is_empty()
            && (self.sends.flow() == Flow::Stopped || self.is_idle(scope.queues))
        {
            scope.common.table.wake(&mut self.sends.closers, usize::MAX, scope.wakeups);
        }
    }

    /// Whether there is no send left to wait for.
    pub(super) fn is_idle(&self, queues: &Queues) -> bool {
        self.sends.line.is_empty() && (self.is_written_off || self.sends.outstanding(queues) == 0)
    }

    /// Refuses all further requests with `error`, and makes that the explanation of the flushes to come.
    pub(crate) fn stop_posting(&mut self, scope: &mut Scope<'_>, error: Error) {
        self.stop(error);
        // What was gathered counts as posted, and must reach the device before that is stopped.
        self.post_line(scope);
    }

    /// Stops its sends, and records why. Returns the error to report.
    pub(super) fn stop(&mut self, error: Error) -> Error {
        self.sends.flow = Flow::Stopped;
        match &self.doubt {
            Some(doubt) => self.health.explain(doubt.explained_by(error)),
            None => self.health.explain(error),
        }
    }

    /// Reports the cause to all who wait on it, but for sends that the device still holds.
    #[cold]
    pub(crate) fn end(&mut self, scope: &mut Scope<'_>) {
        if let Some(doubt) = self.doubt.take() {
            let cause = self.health.cause().cloned().unwrap_or_else(|| doubt.unexplained(false));
            let cause = self.stop(cause);
            for (tag, completion) in doubt.held {
                self.fail_send(scope, tag, completion, cause.clone());
            }
        }
        if !self.health.has_ended() && crate::is_traced() {
            let queue_pair = self.number().get();
            let cause = self.health.refusal();
            scope.wakeups.run(move || tracing::debug!(queue_pair, %cause, "queue pair ended"));
        }
        self.health.end();
        if self.protocol.is_some() {
            let cause = self.health.refusal();
            self.with_protocol(scope, |protocol, io| protocol.on_end(io, cause));
        }
        self.has_lost |= self.sends.fail_line(scope, &self.health.refusal());
        scope.common.table.wake(&mut self.sends.closers, usize::MAX, scope.wakeups);
        scope.common.table.wake(&mut self.end_watchers, usize::MAX, scope.wakeups);
        self.receives.end(scope);
    }

    /// As `end`, and also fails the transfers that the device will not give back, without their buffers.
    #[cold]
    pub(crate) fn give_up(&mut self, scope: &mut Scope<'_>) {
        self.end(scope);
        if !self.is_idle(scope.queues) {
            self.has_lost = true;
            self.is_written_off = true;
        }
        for key in scope.common.table.keys_in_flight(self.index) {
            scope.common.table.fail_early(key, self.health.refusal(), scope.wakeups);
        }
    }

    /// Removes all trace of it from what the pairs share.
    pub(super) fn clear(&mut self, scope: &mut Scope<'_>) {
        self.give_up(scope);
        // Its queue pair has gone with all that was gathered, so this only ends the duty.
        let _ = self.sends.post_gathered(scope);
        self.receives.clear(scope);
        scope.common.table.remove_pair(self.index, scope.wakeups);
        scope.common.unclaimed.retain(|&index| index != self.index);
        scope.common.unblocked.retain(|&index| index != self.index);
    }

    #[cold]
    pub(super) fn abort(&mut self, error: Error, wakeups: &mut Wakeups) {
        let error = self.stop(error);
        wakeups.run_slow(self.call_owner(|owner| owner.abort(error)));
    }

    pub(super) fn end_if_failed(&self, error: Error, wakeups: &mut Wakeups) {
        wakeups.run_slow(self.call_owner(|owner| owner.end_if_failed(error)));
    }

    /// If the owner has gone by then, it has removed the pair, and there is nothing to do.
    fn call_owner<F: FnOnce(&dyn Owner) + Send + 'static>(&self, call: F) -> impl FnOnce() + Send + use<F> {
        let owner = self.owner.clone();
        move || owner.upgrade().map_or((), |owner| call(&*owner))
    }
}
