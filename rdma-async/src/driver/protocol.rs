//! A protocol that runs a queue pair under the driver's lock, and all that the driver does for it.
//!
//! The program's futures are the same as without one, and so are their entries and the line that they wait in. But the
//! protocol decides what is posted for each, and takes in every completion.

use std::any::Any;

use rdma_core_safe::internal::{QueuesExt, RequestExt};
use rdma_core_safe::{Buffer, Completion, Error, ErrorKind, Failed, Operation, Result};

use super::batch::Batch;
use super::health::Health;
use super::receive_queue::ReceiveQueue;
use super::scope::Scope;
use super::send_queue::{Flow, SendQueue};
use super::table::{Key, Request, Work};
use super::tag::{Kind, Tag};
use crate::soft::Verb;
use crate::wake::Wakeups;

/// What a future asks of a request, beside what that says itself.
#[derive(Clone, Copy, Default)]
pub(crate) struct Terms {
    /// The protocol's number for the lease that it is made under.
    pub(crate) lease: Option<u32>,
    /// Whether it has finished once it is posted.
    pub(crate) is_detached: bool,
}

pub(crate) trait Protocol: Any + Send {
    /// Returns its entry's key, unless it has finished and has left any buffer in the request.
    fn submit(&mut self, io: &mut Io<'_>, request: &mut Request<'_>, terms: &Terms) -> Option<Key>;
    /// Starts the checked batch that an entry has.
    fn submit_batch(&mut self, io: &mut Io<'_>, key: Key);
    /// Takes work out of the line. Unless `is_dropped`, a single request that has begun stays. Returns as
    /// [`Pending::withdraw`](super::Pending::withdraw) does.
    fn withdraw(&mut self, io: &mut Io<'_>, work: usize, is_dropped: bool) -> Option<Option<Buffer>>;
    fn on_received(&mut self, io: &mut Io<'_>, buffer: Buffer, is_send: bool);
    /// Takes in the oldest request that it has posted. A chain that has failed had moved so many pieces.
    fn on_sent(&mut self, io: &mut Io<'_>, result: Result<(), (Error, usize)>, buffer: Option<Buffer>);
    /// Posts what it can. This follows a batch of completions, if one has [asked for it](Io::advance_later).
    fn advance(&mut self, io: &mut Io<'_>);
    /// Empties the line, for a pair that has ended.
    fn on_end(&mut self, io: &mut Io<'_>, cause: Error);
    /// Whether it holds data back for a completion that may have come by now.
    fn wants_poll(&mut self) -> bool;
    /// Whether a reader would get a message or an error.
    fn is_readable(&self) -> bool;
}

/// A pair, as its protocol uses it.
pub(crate) struct Io<'a> {
    pub(super) sends: &'a mut SendQueue,
    pub(crate) receives: &'a mut ReceiveQueue,
    pub(crate) health: &'a mut Health,
    pub(crate) scope: Scope<'a>,
    /// Why the device has refused a post, for the pair to end with.
    pub(super) refusal: &'a mut Option<Error>,
}

/// Posting.
impl Io<'_> {
    #[inline]
    pub(crate) fn wakeups(&mut self) -> &mut Wakeups {
        self.scope.wakeups
    }

    /// How many requests the device would take now.
    #[inline]
    pub(crate) fn send_room(&self) -> usize {
        if self.sends.flow == Flow::Open { self.scope.queues.send_room(self.sends.key) } else { 0 }
    }

    /// Whether the device's faults let a READ or an atomic follow what is outstanding.
    pub(crate) fn admits(&self, operation: Operation, len: usize) -> bool {
        let verb = Verb { operation, len, is_fenced: false };
        self.sends.order.admits_unfenced(verb, self.sends.outstanding(self.scope.queues))
    }

    pub(crate) fn check(&mut self, request: &Request<'_>) -> Result<()> {
        self.scope.queues.check_send(self.sends.key, request)
    }

    /// Gives the device a request that there is room for. Unless the fault is that request's alone, a failure ends the pair.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn post(&mut self, request: &mut Request<'_>) -> Result<(), Failed<Option<Buffer>>> {
        let tag = Tag::new(Kind::Detached, self.sends.index, 0);
        match self.scope.queues.post_send_in_place(self.sends.key, request, tag.0) {
            Ok(Some(len)) => {
                let queues = &*self.scope.queues;
                let key = self.sends.key;
                self.sends.note(request, len, Kind::Detached, false, || queues.outstanding_sends(key) - 1);
                Ok(())
            }
            // The queue has failed since its room was seen.
            Ok(None) => Err(Failed::new(self.health.refusal(), request.take_buffer())),
            Err(refused) => {
                let (error, buffer) = refused.into_parts();
                Err(Failed::new(self.on_refused(error, request.operation()), buffer))
            }
        }
    }

    /// Posts the next pieces of an entry's batch, which come to `bytes` at most. Returns their number and length, unless they
    /// must wait for a completion.
    pub(crate) fn post_pieces(&mut self, key: Key, bytes: usize) -> Result<Option<(usize, usize)>> {
        let batch = self.scope.common.table[key].batch.as_mut().expect("its entry keeps it while it waits");
        let operation = batch.operation();
        let count = batch.cut_chain(bytes);
        let tag = Tag::new(Kind::Detached, self.sends.index, 0);
        let posted = self.sends.post_chain(self.scope.queues, batch, count, tag);
        Ok(posted.map_err(|error| self.on_refused(error, operation))?.map(|len| (count, len)))
    }

    /// Returns the error to report. On iWARP a READ can fail by itself, for want of a key to its destination.
    #[cold]
    fn on_refused(&mut self, error: Error, operation: Operation) -> Error {
        if operation == Operation::Read && self.send_room() != 0 && error.kind() != ErrorKind::Other {
            return error;
        }
        self.sends.flow = Flow::Stopped;
        let error = self.health.explain(self.health.interpret(error));
        self.refusal.insert(error).clone()
    }

    #[inline]
    pub(crate) fn receive_room(&self) -> usize {
        self.scope.queues.receive_room(self.receives.key)
    }

    /// Tells whether the queue has taken it. If not, that has failed, which a completion or an event will say.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn post_receive(&mut self, buffer: Buffer) -> bool {
        let posted = self.scope.queues.post_receive(self.receives.key, buffer, self.receives.tag().0);
        posted.map_err(|refused| self.scope.wakeups.recycle_from(refused)).is_ok()
    }

    /// Posts nothing more, and makes `error` the pair's cause unless it has one.
    pub(crate) fn stop(&mut self, error: Error) {
        self.sends.flow = Flow::Stopped;
        self.health.explain(error);
    }

    /// Has [`Protocol::advance`] called after the current poll.
    #[inline]
    pub(crate) fn advance_later(&mut self) {
        if self.scope.common.unblocked.last() != Some(&self.sends.index) {
            self.scope.common.unblocked.push(self.sends.index);
        }
    }
}

/// Entries and the line.
impl Io<'_> {
    /// Makes an entry that lasts until it is [finished](Self::finish), whatever becomes of its future.
    pub(crate) fn open_entry(&mut self, is_awaited: bool) -> Key {
        let key = self.scope.common.table.insert_for(self.sends.index, is_awaited);
        self.scope.common.table[key].count_post();
        key
    }

    /// Gives an entry that is in no line its outcome.
    pub(crate) fn finish(&mut self, key: Key, result: Result<()>, buffer: Option<Buffer>) {
        if let Err(error) = result {
            self.scope.common.table[key].record_failure(error);
        }
        self.scope.common.table.complete(key, buffer, self.scope.wakeups);
    }

    /// Makes an entry that has its outcome already.
    pub(crate) fn finished_entry(&mut self, result: Result<()>, buffer: Option<Buffer>) -> Key {
        let key = self.open_entry(true);
        self.finish(key, result, buffer);
        key
    }

    pub(crate) fn is_awaited(&self, key: Key) -> bool {
        self.scope.common.table[key].is_awaited()
    }

    /// An entry's batch, unless its future has gone.
    pub(crate) fn batch(&mut self, key: Key) -> Option<&mut Batch> {
        self.scope.common.table[key].batch.as_deref_mut()
    }

    /// Lets go of the regions of an entry's batch, if it has one.
    pub(crate) fn release_batch(&mut self, key: Key) {
        if let Some(batch) = &mut self.scope.common.table[key].batch {
            batch.release(self.scope.wakeups);
        }
    }

    /// Puts an entry at the end of the line, for the work that the protocol knows by this number.
    pub(crate) fn enqueue(&mut self, key: Key, work: usize) {
        self.scope.common.table.push_back(&mut self.sends.line, key, Work::Protocol(work));
    }

    pub(crate) fn dequeue(&mut self, key: Key) {
        self.scope.common.table.unlink(&mut self.sends.line, key);
    }

    #[inline]
    pub(crate) fn line_len(&self) -> usize {
        self.sends.line.len()
    }

    /// The work at the front of the line.
    #[inline]
    pub(crate) fn first_in_line(&self) -> Option<usize> {
        match self.scope.common.table[self.sends.line.first()?].work {
            Some(Work::Protocol(work)) => Some(work),
            _ => unreachable!("only the protocol puts entries in its line"),
        }
    }
}

impl Io<'_> {
    /// Takes the receives over from the driver, and returns what has arrived in them so far.
    pub(super) fn take_over(&mut self) -> Vec<Completion> {
        self.receives.serve_itself(&mut self.scope);
        let arrived = Vec::from_iter(std::iter::from_fn(|| self.receives.take(&mut self.scope)));
        self.receives.stop_refilling();
        arrived
    }
}

/// The entries of those who wait for one thing to change.
#[derive(Default)]
pub(crate) struct Signal(Vec<Key>);

impl Signal {
    /// Returns the key of an entry that is answered at the next [`notify`](Self::notify).
    pub(crate) fn watch(&mut self, io: &mut Io<'_>) -> Key {
        // A loop that starts to wait and gives up must not pile up entries. Looking only when full keeps this linear.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|&key| {
                let is_awaited = io.is_awaited(key);
                if !is_awaited {
                    io.finish(key, Ok(()), None);
                }
                is_awaited
            });
            self.0.reserve(self.0.len());
        }
        *self.0.push_mut(io.open_entry(true))
    }

    #[inline]
    pub(crate) fn notify(&mut self, io: &mut Io<'_>) {
        if !self.0.is_empty() {
            self.0.drain(..).for_each(|key| io.finish(key, Ok(()), None));
        }
    }
}
