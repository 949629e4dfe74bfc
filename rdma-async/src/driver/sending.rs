//! Submitting requests, with back-pressure, and collecting their outcomes.

use std::task::Waker;

use rdma_core_safe::transport::{Connected, Rc, Transport};
use rdma_core_safe::{
    Buffer, BufferPool, Error, ErrorKind, Failed, Operation, QueuePair, QueuePairKey, RemoteRegion, Request,
    Result,
};

use super::batch::Batch;
use super::locked::Locked;
use super::read_guard::Verb;
use super::send_queue::{Flow, LONGEST_UNSIGNALLED, Work};
use super::tag::{Kind, Tag};
use super::transfers::Outcome;
use crate::lists::Ticket;

/// A pair's index, with what its owner needs in order to post.
pub(crate) struct Sender<T> {
    pub(crate) pair: usize,
    key: QueuePairKey<T>,
    pub(crate) inline_len: usize,
    pub(crate) pool: BufferPool,
}

impl<T: Transport> Sender<T> {
    pub(crate) fn new<S>(pair: usize, queue_pair: &QueuePair<T, S>, pool: BufferPool) -> Self {
        Self { pair, key: queue_pair.key(), inline_len: queue_pair.capacities().inline_len, pool }
    }
}

/// Makes it unsignalled, unless it is long or the read guard must hear when it ends.
#[inline]
fn quietly<T: Transport>(request: Request<'_, T>) -> Request<'_, T> {
    if request.is_fenced() || request.payload_len() > LONGEST_UNSIGNALLED {
        request
    } else {
        request.unsignalled()
    }
}

impl Locked<'_> {
    /// Posts a request, or parks it behind those that wait for room. Returns its transfer's key.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn submit<T: Transport>(&mut self, sender: &Sender<T>, request: Request<'_, T>) -> usize {
        let key = self.guard.tables.transfers.insert(sender.pair);
        self.post_or_park(sender, request, Tag::new(Kind::Transfer, sender.pair, key));
        key
    }

    /// As `submit`, for an unsignalled request whose failure only shows as the pair's.
    #[inline]
    pub(crate) fn submit_detached<T: Transport>(&mut self, sender: &Sender<T>, request: Request<'_, T>) {
        self.post_or_park(sender, quietly(request), Tag::new(Kind::Detached, sender.pair, 0));
    }

    /// As `submit_detached`, for valid SENDs, which then share a doorbell.
    pub(crate) fn submit_chain(&mut self, sender: &Sender<Rc>, chain: &mut Vec<Request<'static, Rc>>) {
        if chain.len() == 1 || self.flow(sender.pair) == Flow::Stopped {
            return chain.drain(..).for_each(|request| self.submit_detached(sender, request));
        }
        let ((pair, mut scope), tag) = (self.pair(sender.pair), Tag::new(Kind::Detached, sender.pair, 0));
        chain.drain(..).for_each(|request| {
            pair.sends.park(scope.tables, tag, Work::Request(quietly(request).erase_transport()))
        });
        pair.unpark(&mut scope);
    }

    /// How many SENDs would go straight to the device.
    #[inline]
    pub(crate) fn send_room(&mut self, index: usize) -> usize {
        let (pair, scope) = self.pair(index);
        pair.sends.room(scope.queues)
    }

    /// Whether a request would go straight to the device.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn can_post<T>(&mut self, sender: &Sender<T>, request: &Request<'_, T>) -> bool {
        let (pair, scope) = self.pair(sender.pair);
        request.borrowed_len() <= sender.inline_len && pair.sends.is_clear(scope.queues, request)
    }

    /// Posts a detached request after [`can_post`](Self::can_post), and reports a refusal to the caller.
    #[inline]
    pub(crate) fn post_detached<T: Transport>(
        &mut self,
        sender: &Sender<T>,
        request: Request<'_, T>,
    ) -> Result<()> {
        let (pair, mut scope) = self.pair(sender.pair);
        let posted =
            pair.post(&mut scope, sender.key, quietly(request), Tag::new(Kind::Detached, sender.pair, 0));
        posted.map_err(|refused| {
            let (error, buffer) = refused.into_parts();
            scope.wakeups.recycle(buffer);
            error
        })?;
        if pair.sends.flow() != Flow::Open {
            return Err(pair.health.refusal());
        }
        pair.sends.promise();
        Ok(())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn post_or_park<T: Transport>(&mut self, sender: &Sender<T>, request: Request<'_, T>, tag: Tag) {
        if !self.can_post(sender, &request) {
            return self.copy_and_submit(sender, request, tag);
        }
        let (pair, mut scope) = self.pair(sender.pair);
        if let Err(refused) = pair.post(&mut scope, sender.key, request, tag) {
            pair.refuse(&mut scope, tag, refused);
        }
    }

    /// Submits a request that cannot be posted as it is, or not now.
    #[inline(never)]
    fn copy_and_submit<T: Transport>(&mut self, sender: &Sender<T>, request: Request<'_, T>, tag: Tag) {
        let can_wait = tag.transfer().is_some() && self.guard.pairs[sender.pair].is_raw;
        let owned = match (request.borrowed(), self.flow(sender.pair)) {
            ([], _) => request.into_owned(&sender.pool),
            (_, Flow::Stopped) => Err(self.guard.pairs[sender.pair].health.refusal()),
            _ if can_wait && self.has_unpinned(sender.pair) => {
                return self.park_unpinned(sender, request, tag);
            }
            // The pool may have to register memory for the copy.
            (bytes, _) => match self.unlocked(|| sender.pool.copy_from(bytes)) {
                Err(error) if can_wait && error.kind() == ErrorKind::OutOfResources => {
                    return self.park_unpinned(sender, request, tag);
                }
                copy => copy.map(|buffer| request.with_payload(buffer.into())),
            },
        };
        let result = owned.map_err(|error| Failed::new(error, None)).and_then(|request| {
            if self.can_post(sender, &request) {
                let (pair, mut scope) = self.pair(sender.pair);
                return pair.post(&mut scope, sender.key, request, tag);
            }
            let checked = self.guard.split().0.check_send(sender.key, &request);
            let remote = request.remote().unwrap_or_default();
            match checked.and_then(|()| self.prepare_to_park(sender, Verb::of(&request), remote)) {
                Ok(()) => self.park(sender.pair, tag, Work::Request(request.erase_transport())),
                Err(error) => return Err(Failed::new(error, request.into_buffer())),
            }
            Ok(())
        });
        let (pair, mut scope) = self.pair(sender.pair);
        result.unwrap_or_else(|refused| pair.refuse(&mut scope, tag, refused));
    }

    /// Checks a whole batch, and then starts it. Returns its transfer's key.
    pub(crate) fn submit_batch(&mut self, sender: &Sender<Rc>, mut batch: Batch) -> usize {
        let key = self.guard.tables.transfers.insert(sender.pair);
        let (tag, queues) = (Tag::new(Kind::Transfer, sender.pair, key), self.guard.split().0);
        let checked = batch.samples().try_for_each(|sample| queues.check_send(sender.key, &sample));
        let verb = Verb::of_batch(batch.operation());
        let prepared = checked.and_then(|()| self.prepare_to_park(sender, verb, batch.first_remote()));
        let (pair, mut scope) = self.pair(sender.pair);
        batch.chain_len = pair.sends.chain_len;
        batch.completes_on_delivery = !pair.sends.guard.is_iwarp() || batch.operation() == Operation::Read;
        if prepared.is_err() {
            batch.release(scope.wakeups);
        }
        scope.tables.transfers.set_batch(key, batch);
        match prepared {
            Ok(()) => self.park(sender.pair, tag, Work::Batch),
            Err(error) => pair.refuse(&mut scope, tag, Failed::new(error, None)),
        }
        key
    }

    /// Starts a barrier, and returns its transfer's key. It fails if the pair ends first.
    ///
    /// Where no completion would show that the peer has all that came before, a request of ours goes ahead of it.
    pub(crate) fn submit_barrier<T: Connected>(&mut self, sender: &Sender<T>) -> usize {
        self.drain();
        let key = self.guard.tables.transfers.insert(sender.pair);
        let (pair, scope) = self.pair(sender.pair);
        let has_doubt = pair.has_doubt();
        let sends = &mut pair.sends;
        let needs_read =
            sends.guard.can_read_on_iwarp() && (sends.guard.is_unconfirmed() || sends.has_parked());
        let is_idle = sends.is_idle(scope.queues) && !needs_read && !has_doubt;
        if sends.flow() == Flow::Stopped {
            scope.tables.transfers.fail_early(key, pair.health.refusal(), scope.wakeups);
            return key;
        } else if is_idle {
            scope.tables.transfers.settle(key, None, scope.wakeups);
            return key;
        } else if needs_read {
            // The peer answers this only once it has all that came before.
            let read = Work::Request(Request::empty_read().erase_transport());
            sends.park(scope.tables, Tag::new(Kind::Detached, sender.pair, 0), read);
        } else if sends.ends_unsignalled(scope.queues) {
            self.mark::<T>(sender.pair);
        }
        self.park(sender.pair, Tag::new(Kind::Transfer, sender.pair, key), Work::Barrier);
        key
    }

    /// Submits a marker, unless a signalled request is under way, which tests the peer just as well.
    pub(crate) fn probe<T: Connected>(&mut self, sender: &Sender<T>) {
        self.drain();
        let (pair, scope) = self.pair(sender.pair);
        let is_quiet = pair.sends.is_idle(scope.queues) || pair.sends.ends_unsignalled(scope.queues);
        if pair.sends.flow() == Flow::Open && is_quiet {
            self.mark::<T>(sender.pair);
        }
    }

    pub(super) fn mark<T: Connected>(&mut self, index: usize) {
        let marker = Request::<T>::write(b"", RemoteRegion::default()).erase_transport();
        self.park(index, Tag::new(Kind::Marker, index, 0), Work::Request(marker));
    }

    /// Fails if the pair has stopped. Otherwise it makes sure that parked work will get its turn.
    ///
    /// A READ that waits for unsignalled sends would wait for ever. So a signalled READ of its first byte goes
    /// before it, as a marker. An empty one will not do: after that, Soft-RoCE fails any earlier READ that it
    /// must repeat.
    fn prepare_to_park<T>(&mut self, sender: &Sender<T>, verb: Verb, remote: RemoteRegion) -> Result<()> {
        let needs_marker = |this: &mut Self| {
            let (pair, scope) = this.pair(sender.pair);
            pair.sends.flow() != Flow::Stopped
                && !remote.is_empty()
                && pair.sends.needs_marker(scope.queues, verb)
        };
        let byte = needs_marker(self).then(|| self.unlocked(|| sender.pool.zeroed(1))).transpose()?;
        if self.flow(sender.pair) == Flow::Stopped {
            self.wakeups.recycle(byte);
            return Err(self.guard.pairs[sender.pair].health.refusal());
        }
        if let Some(byte) = byte {
            let marker = Work::Request(Request::read(byte, remote).erase_transport());
            let (pair, scope) = self.pair(sender.pair);
            pair.sends.marker_reads += 1;
            pair.sends.park(scope.tables, Tag::new(Kind::Detached, sender.pair, 0), marker);
        }
        Ok(())
    }

    pub(super) fn park(&mut self, index: usize, tag: Tag, work: Work) {
        let (pair, mut scope) = self.pair(index);
        pair.sends.park(scope.tables, tag, work);
        pair.unpark(&mut scope);
    }

    /// Takes a transfer's outcome if it has one, after which its key is void.
    #[inline]
    pub(crate) fn collect(&mut self, key: usize) -> Option<Outcome> {
        self.guard.tables.transfers.collect(key)
    }

    /// The batch of a transfer that has its outcome. Take it before that.
    pub(crate) fn take_batch(&mut self, key: usize) -> Option<Box<Batch>> {
        self.guard.tables.transfers.take_batch(key)
    }

    /// As `collect`, or else leaves `waker`, which is one of the library's own.
    pub(crate) fn collect_or_watch(&mut self, key: usize, waker: &Waker) -> Option<Outcome> {
        let outcome = self.collect(key);
        if outcome.is_none() && !self.transfer_will_wake(key, waker) {
            self.watch_transfer(key, waker.clone());
        }
        outcome
    }

    #[inline]
    pub(crate) fn transfer_will_wake(&self, key: usize, waker: &Waker) -> bool {
        self.guard.tables.transfers.will_wake(key, waker)
    }

    /// Wakes `waker` when a transfer has its outcome, which may be at once.
    #[inline]
    pub(crate) fn watch_transfer(&mut self, key: usize, waker: Waker) {
        self.guard.tables.transfers.watch(key, waker, self.wakeups);
    }

    /// Voids a transfer's key. What is parked of it is never posted.
    pub(crate) fn abandon(&mut self, index: usize, key: usize) {
        let (pair, mut scope) = self.pair(index);
        let buffer = pair.sends.withdraw(&mut scope, key).flatten();
        scope.wakeups.recycle(buffer);
        scope.tables.transfers.abandon(key, scope.wakeups);
        // It may have been what held the others back.
        pair.unpark(&mut scope);
    }

    /// Makes sure that no more of a transfer is posted. It then ends with what was. If anything was still parked, this
    /// returns that request's buffer.
    pub(crate) fn withdraw(&mut self, index: usize, key: usize) -> Option<Option<Buffer>> {
        let (pair, mut scope) = self.pair(index);
        let buffer = pair.sends.withdraw(&mut scope, key)?;
        scope.tables.transfers.settle(key, None, scope.wakeups);
        pair.unpark(&mut scope);
        Some(buffer)
    }

    /// For a pair that has stopped: once the device has given back all that it will, whether all was delivered.
    pub(crate) fn delivered(&mut self, index: usize) -> Option<Result<()>> {
        // A failure may have left the ring, and still wait in the queue's backlog.
        self.drain();
        let (pair, scope) = self.pair(index);
        let sends = &pair.sends;
        if pair.has_doubt() {
            return None;
        } else if sends.is_idle(scope.queues) {
            let is_whole = !sends.has_lost() && !sends.guard.is_unconfirmed();
            return Some(if is_whole { Ok(()) } else { Err(pair.health.refusal()) });
        }
        // Unsignalled sends that have succeeded are never flushed, and no request can follow them now to show it.
        let is_unknowable = pair.health.has_ended() && sends.ends_unsignalled(scope.queues);
        (is_unknowable && !scope.tables.transfers.has_in_flight(index)).then(|| Err(pair.health.refusal()))
    }

    /// Replaces the waker that is woken when nothing is left to send.
    pub(crate) fn watch_delivery(&mut self, index: usize, ticket: &mut Ticket, waker: Option<Waker>) {
        let (pair, scope) = self.pair(index);
        scope.wakeups.discard(scope.tables.waiters.replace(&mut pair.sends.closers, ticket, waker));
    }

    /// Fails if a barrier could not show that the peer has what was sent.
    pub(crate) fn check_confirmable(&self, index: usize) -> Result<()> {
        const NO_READS: Error = Error::from_static(
            ErrorKind::Unsupported,
            "cannot confirm delivery: on iWARP that takes a READ, and this connection's READ depth is 0",
        );
        let guard = &self.guard.pairs[index].sends.guard;
        if guard.is_unconfirmed() && !guard.can_read_on_iwarp() { Err(NO_READS) } else { Ok(()) }
    }

    /// Whether a call has said Ok for something that the peer may still lack.
    pub(crate) fn owes(&mut self, index: usize) -> bool {
        self.drain();
        let (pair, scope) = self.pair(index);
        pair.sends.owes(scope.queues)
    }

    /// A number that changes whenever a pair's request completes, and how many may finish unseen before the next does.
    pub(crate) fn progress(&mut self, index: usize) -> (u64, u32) {
        let (pair, scope) = self.pair(index);
        (pair.sends.finished(scope.queues), pair.sends.unseen(scope.queues))
    }

    /// Whether a marker that reads the peer's memory may be under way.
    pub(crate) fn has_marker_read(&self, index: usize) -> bool {
        self.guard.pairs[index].sends.marker_reads != 0
    }

    /// Tells a pair that the connection manager connects it, with this initiator depth.
    pub(crate) fn on_handshake(&mut self, index: usize, depth: u8) {
        let pair = &mut self.guard.pairs[index];
        pair.hears_of_death = true;
        pair.sends.limit_reads(depth.into());
    }

    pub(crate) fn parked_detached(&self, index: usize) -> usize {
        self.guard.pairs[index].sends.parked_detached()
    }

    pub(crate) fn flow(&self, index: usize) -> Flow {
        self.guard.pairs[index].sends.flow()
    }

    /// Starts a pair's sends, or holds them, unless it has failed.
    pub(crate) fn start(&mut self, index: usize, flow: Flow) {
        if self.cause(index).is_none() && !self.guard.pairs[index].has_doubt() {
            self.guard.pairs[index].sends.set_flow(flow);
        }
    }

    /// Lets a pair's held sends go.
    pub(crate) fn release(&mut self, index: usize) {
        let (pair, mut scope) = self.pair(index);
        pair.release(&mut scope);
    }

    /// Stops a pair's sends, and makes `error` the explanation of the flushes to come.
    pub(crate) fn stop(&mut self, index: usize, error: Error) {
        self.guard.pairs[index].stop(error);
    }

    /// Why a pair has failed, if it has.
    pub(crate) fn cause(&self, index: usize) -> Option<&Error> {
        self.guard.pairs[index].health.cause()
    }

    /// Reports a stopped pair's cause to all who wait on it. Drain the queue first, or messages are lost.
    pub(crate) fn end(&mut self, index: usize) {
        let (pair, mut scope) = self.pair(index);
        pair.end(&mut scope);
    }

    /// Ends a pair for a device event, unless that leaves its cause in doubt.
    pub(crate) fn on_failed(&mut self, index: usize, error: Error) {
        let (pair, mut scope) = self.pair(index);
        pair.on_failed(&mut scope, error);
    }

    pub(crate) fn end_doubt(&mut self, index: usize, is_port_down: bool) {
        self.drain();
        let (pair, mut scope) = self.pair(index);
        pair.end_doubt(&mut scope, is_port_down);
    }

    /// As `end`, and also fails the sends that the device still holds.
    pub(crate) fn give_up(&mut self, index: usize) {
        let (pair, mut scope) = self.pair(index);
        pair.end(&mut scope);
        pair.give_up(&mut scope);
    }
}
