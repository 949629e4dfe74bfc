//! What the program asks of an engine. `None` means that it must wait for news on the [`Topic`] that is named.

use std::sync::Arc;

use rdma_core_safe::{Access, Error, ErrorKind, RemoteRegion, Result};

use super::ending::End;
use super::{Answer, Contents, Engine, Host, Lease, Memory, Operation, Topic};
use crate::lists::Position;
use crate::managed::protocol::{Class, Frame};

const WITHDRAWN: Error = Error::from_static(ErrorKind::Cancelled, "it was withdrawn");

impl<M: Memory> Engine<M> {
    /// Why the connection has ended, if it has.
    #[inline]
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// `found`, or else the failure.
    pub(crate) fn or_failure<R>(&self, found: Option<R>) -> Option<Result<R>> {
        found.map(Ok).or_else(|| self.failure.clone().map(Err))
    }

    /// How many sends and operations are in flight, how many wait, and how many messages are unread.
    pub(crate) fn load(&self) -> [usize; 3] {
        let (posted, waiting) = self.line.load();
        [posted + self.outbound.bodies.len(), waiting + self.outbound.waiting(), self.inbound.len()]
    }

    /// Fails unless messages may still be sent.
    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        self.failure.clone().map_or_else(|| self.ending.check_open(), Err)
    }

    /// Sends a message that fits a frame, and tells whether the peer had room for it.
    #[inline]
    pub(crate) fn try_send(
        &mut self,
        host: &mut impl Host<M>,
        payload: &[u8],
        immediate: Option<u32>,
    ) -> Result<bool> {
        self.check_open()?;
        self.note_use(host);
        let after = Some(self.line.mark()).filter(|&mark| !self.line.has_posted(mark));
        Ok(self.outbound.try_send((host, &mut self.framer), payload, immediate, after))
    }

    /// Queues what [`try_send`](Self::try_send) had no room for. The host hears of it under `id`.
    pub(crate) fn queue_small(&mut self, id: usize, payload: &[u8], immediate: Option<u32>) -> Position {
        self.outbound.queue_small(id, payload, immediate, self.line.mark())
    }

    /// Refuses a long message that could never be sent. It `is_readable` unless the CPU must not touch it.
    pub(crate) fn check_long(&self, len: usize, is_readable: bool) -> Result<()> {
        self.outbound.bodies.check(len, is_readable).and(self.check_open())
    }

    /// Queues a checked message that is not empty, on a connection that is open. With no `id`, it is a part of a stream.
    pub(crate) fn queue_long(
        &mut self,
        host: &mut impl Host<M>,
        id: Option<usize>,
        message: (M::Source, usize),
        immediate: Option<u32>,
    ) -> Position {
        self.note_use(host);
        self.outbound.queue_long(id, message, immediate, self.line.mark())
    }

    /// Fails a message, if it is still waiting for room.
    pub(crate) fn withdraw_message(&mut self, host: &mut impl Host<M>, position: Position) {
        self.outbound.withdraw(host, position, &WITHDRAWN);
    }

    /// How many bytes a stream may write now. [`Topic::Send`].
    #[inline]
    pub(crate) fn stream_room(&self) -> Option<Result<usize>> {
        Some(self.check_open().map(|()| self.outbound.stream_room())).filter(|room| !matches!(room, Ok(0)))
    }

    /// Writes bytes for which [`stream_room`](Self::stream_room) had room.
    #[inline]
    pub(crate) fn write(&mut self, host: &mut impl Host<M>, bytes: &[u8]) {
        self.note_use(host);
        self.outbound.gather(bytes, self.line.mark());
    }

    /// Stops waiting for more bytes to join those that have been written.
    pub(crate) fn push(&mut self) {
        self.outbound.seal();
    }

    /// Takes the next message. [`Topic::Receive`].
    #[inline]
    pub(crate) fn take_message(
        &mut self,
        host: &mut impl Host<M>,
    ) -> Option<Result<(M::Buffer, Option<u32>)>> {
        let taken = self.inbound.take_message(host);
        self.or_end(host, taken)
    }

    /// Takes the next bytes of a stream, to be [consumed](Self::consume). [`Topic::Receive`].
    #[inline]
    pub(crate) fn take_bytes(&mut self, host: &mut impl Host<M>) -> Option<Result<Contents<M::Buffer>>> {
        let taken = self.inbound.take_bytes(host);
        self.or_end(host, taken)
    }

    #[inline]
    fn or_end<T>(&self, host: &mut impl Host<M>, taken: Option<Result<T>>) -> Option<Result<T>> {
        if self.failure.is_none() && !self.ending.peer_has_finished() {
            return taken;
        }
        // Taking the last message is news for the other readers.
        let end = self.end_of_messages().inspect(|_| host.wake(Topic::Receive));
        taken.or(end.map(Err))
    }

    #[inline]
    pub(crate) fn consume(&mut self, len: usize) {
        self.inbound.window.consume(len);
    }

    /// Takes back the vector of bytes that have been consumed.
    pub(crate) fn recycle(&mut self, bytes: Vec<u8>) {
        self.inbound.recycle(bytes);
    }

    /// Whether a reader would find something.
    pub(crate) fn has_message(&self) -> bool {
        self.inbound.is_next_whole()
    }

    /// Why no further message will come, if none will.
    #[inline]
    pub(crate) fn end_of_messages(&self) -> Option<Error> {
        let is_empty = self.inbound.len() == 0;
        if is_empty && self.ending.peer_has_finished() {
            return Some(Error::from_static(ErrorKind::Closed, "the peer has sent its last message"));
        }
        match self.failure.as_ref().filter(|_| !self.inbound.is_next_whole())? {
            // A message that never became whole must not pass for a clean end.
            error if error.kind() == ErrorKind::Closed && !is_empty => Some(Error::from_static(
                ErrorKind::Disconnected,
                "the connection was closed with messages unread",
            )),
            error => Some(error.clone()),
        }
    }

    pub(crate) fn peer_has_finished(&self) -> bool {
        self.ending.peer_has_finished()
    }

    /// Takes the next immediate of a WRITE. [`Topic::Other`].
    pub(crate) fn take_immediate(&mut self) -> Option<u32> {
        self.notices.pop_front().inspect(|_| self.framer.credits.free(Class::Notice))
    }

    /// Whether an operation may be submitted. If it has an immediate, that spends a credit. [`Topic::Send`].
    pub(crate) fn admit(&mut self, has_immediate: bool) -> Option<Result<()>> {
        match &self.failure {
            Some(error) => Some(Err(error.clone())),
            None => (!has_immediate || self.framer.credits.spend(Class::Notice)).then_some(Ok(())),
        }
    }

    /// Queues an operation that was admitted. The host hears of it under `id`.
    pub(crate) fn submit(&mut self, id: usize, operation: Operation<M::Work>) -> Position {
        self.line.push(Some(id), operation)
    }

    /// Fails an operation, unless some of it has been posted.
    pub(crate) fn withdraw_operation(&mut self, host: &mut impl Host<M>, position: Position) {
        self.line
            .withdraw(position, &WITHDRAWN)
            .into_iter()
            .for_each(|ended| self.end_operation(host, ended));
    }

    /// Whether [`lend`](Self::lend) may be called. [`Topic::Other`].
    pub(crate) fn may_lend(&self) -> Option<Result<()>> {
        self.failure.clone().map(Err).or(self.lender.has_room().then_some(Ok(())))
    }

    /// Starts a lease, and returns its number.
    pub(crate) fn lend(
        &mut self,
        host: &mut impl Host<M>,
        loan: M::Loan,
        region: RemoteRegion,
        access: Access,
    ) -> u32 {
        let grant = self.lender.lend(host, loan, region, access);
        self.framer.outbox.push_back(Frame::Lend { request: 0, grant });
        grant.lease
    }

    /// Tells the peer of a key that the program has revoked, unless its lease had ended anyway.
    pub(crate) fn on_revoked_early(&mut self, lease: u32, loan: &M::Loan) {
        self.framer.outbox.extend(self.lender.on_revoked_early(lease, loan));
    }

    /// Takes a buffer that was handed back to a `Loan`, which has gone without it.
    pub(crate) fn on_unclaimed(&mut self, host: &mut impl Host<M>, buffer: M::Buffer) {
        self.lender.on_unclaimed(buffer);
        host.wake(Topic::Other);
    }

    /// Takes the next buffer that was handed back. [`Topic::Other`].
    pub(crate) fn take_handed_back(&mut self) -> Option<Result<M::Buffer>> {
        // One whose key is being revoked has still to come.
        self.lender
            .take_handed_back()
            .map(Ok)
            .or_else(|| self.failure.clone().filter(|_| self.lender.is_settled()).map(Err))
    }

    /// Takes the next lease that the peer has offered. [`Topic::Other`].
    pub(crate) fn take_offered(&mut self) -> Option<Arc<Lease>> {
        self.borrower.offered.pop_front()
    }

    /// Puts the request that `frame` makes from its number, and returns its key. [`Topic::Other`].
    pub(crate) fn ask(&mut self, host: &impl Host<M>, frame: impl FnOnce(u16) -> Frame) -> Option<usize> {
        let (key, frame) = self.borrower.ask(frame, host.now())?;
        match (frame, self.deferred.back()) {
            // It may need the room that the releases before it will make.
            (Frame::Request { .. }, Some(&(after, _))) => self.deferred.push_back((after, frame)),
            _ => self.framer.outbox.push_back(frame),
        }
        Some(key)
    }

    /// Takes a request's answer, after which its key is void. [`Topic::Other`].
    pub(crate) fn take_answer(&mut self, key: usize) -> Option<Answer> {
        self.borrower.collect(key)
    }

    /// Voids a request's key. Memory that is granted for it is released.
    pub(crate) fn abandon_request(&mut self, key: usize) {
        self.borrower.abandon(key, &mut self.framer.outbox);
    }

    /// Ends a lease that we hold, after all the operations that have been started.
    pub(crate) fn release(&mut self, lease: &Lease, handed_back: bool) {
        self.deferred.push_back((self.line.mark(), Frame::Release { lease: lease.grant.lease, handed_back }));
    }

    /// Ends our messages.
    pub(crate) fn finish(&mut self, host: &mut impl Host<M>) {
        if self.ending.wanted == End::Open && self.failure.is_none() {
            self.ending.wanted = End::Finished;
            self.outbound.seal();
            host.trace("finishing");
            host.wake(Topic::Send);
        }
    }

    /// Ends our messages, and the connection once they have arrived or have stopped moving.
    pub(crate) fn close(&mut self, host: &mut impl Host<M>) {
        if self.ending.wanted != End::Closed && self.failure.is_none() {
            self.outbound.seal();
            self.outbound.has_moved = false;
            self.ending.close(host.now(), self.settings.timeout, self.line.mark());
            self.ending.next_look.into_iter().for_each(|at| host.tick_at(at));
            host.trace("closing");
            host.wake(Topic::Send);
        }
    }

    /// After `finish`: whether all our messages reached a peer that still wanted them. [`Topic::Send`].
    pub(crate) fn finished(&self) -> Option<Result<()>> {
        match &self.failure {
            Some(error) => Some(self.ending.verdict(error)),
            None => (self.ending.delivered != End::Open && self.outbound.bodies.len() == 0).then_some(Ok(())),
        }
    }

    /// As [`finished`](Self::finished), once the connection has ended and every key has gone. [`Topic::Send`].
    pub(crate) fn closed(&self) -> Option<Result<()>> {
        let is_over = self.is_disconnected && self.lender.is_settled() && self.outbound.bodies.len() == 0;
        is_over.then(|| self.finished())?
    }
}
