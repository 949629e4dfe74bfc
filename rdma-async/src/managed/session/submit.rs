//! Checking the program's requests, and choosing how each one's memory travels.

use rdma_core_safe::internal::RequestExt;
use rdma_core_safe::{Error, ErrorKind, Operation, RemoteRegion, Result};

use super::framer::Outgoing;
use super::memory::{Memory, is_chain};
use super::state::Session;
use super::work::{OneSided, Task};
use crate::driver::{Io, Key, Request, Terms, span_request};
use crate::managed::engine::{End, LONGEST_COPIED};

impl Session {
    /// Returns its entry's key, unless it has finished. An error leaves its buffer in the request.
    #[inline]
    pub(super) fn start(
        &mut self,
        io: &mut Io<'_>,
        request: &mut Request<'_>,
        terms: &Terms,
    ) -> Result<Option<Key>> {
        let immediate = request.plain_immediate()?;
        if request.operation() != Operation::Send {
            return self.start_one_sided(io, request, *terms, immediate).map(Some);
        }
        self.check_before(io, End::Finished)?;
        let len = request.payload_len();
        let limit = self.settings.peer.max_message_len as usize;
        if len > limit {
            let message = format_args!("cannot send a message of {len} bytes: the peer's limit is {limit}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let mut message = Outgoing { len, immediate, posted: 0, has_begun: false };
        let may_pass = self.line.is_clear(io) && !request.is_fenced();
        let is_whole = self.bytes_to_copy(request).is_some_and(|bytes| {
            may_pass && bytes.len() == len && self.framer.put_message(io, &mut message, bytes, false)
        });
        let key = if is_whole { None } else { Some(self.queue_message(io, request, *terms, message)?) };
        self.stats.sent.add(len);
        Ok(key)
    }

    /// The first segment of a message, unless that is sent from where it is.
    #[inline]
    fn bytes_to_copy<'a>(&self, request: &'a Request<'_>) -> Option<&'a [u8]> {
        let len = request.payload_len();
        match request.buffer() {
            Some(buffer) => (len <= LONGEST_COPIED || is_chain(buffer) || !buffer.is_in(&self.line.domain))
                .then_some(buffer),
            None => (request.span().is_none() || len == 0).then(|| request.borrowed()),
        }
    }

    /// Puts the rest of a message in the line.
    #[inline(never)]
    fn queue_message(
        &mut self,
        io: &mut Io<'_>,
        request: &mut Request<'_>,
        terms: Terms,
        message: Outgoing,
    ) -> Result<Key> {
        let memory = if self.bytes_to_copy(request).is_some() {
            self.chores.wants_tick |= message.len > self.settings.small_len();
            Memory::copied(request, message.posted, &self.heap)
        } else {
            Ok(Memory::in_place(request))
        };
        if memory.is_err() && message.has_begun {
            self.framer.abort();
        }
        Ok(self.queue(io, request, Task::Message(message, memory?), terms, None))
    }

    fn queue(
        &mut self,
        io: &mut Io<'_>,
        request: &Request<'_>,
        task: Task,
        terms: Terms,
        notice: Option<u32>,
    ) -> Key {
        let key = io.open_entry(true);
        let number = self.line.push(io, key, task, terms);
        self.line.adjust(number, notice, request.is_fenced());
        key
    }

    #[inline(never)]
    fn start_one_sided(
        &mut self,
        io: &mut Io<'_>,
        request: &mut Request<'_>,
        terms: Terms,
        notice: Option<u32>,
    ) -> Result<Key> {
        self.check_before(io, End::Closed)?;
        terms.lease.map_or(Ok(()), |lease| self.borrower.check_term(lease))?;
        let verb = request.operation();
        let len = request.payload_len();
        let task = if matches!(verb, Operation::Write | Operation::Read) {
            // The bounds are checked first, so that what is cut up cannot fail half way.
            let remote = request.remote().expect("it has that verb").slice(..len as u64)?;
            let memory = self.memory_of(io, request)?;
            self.stats.count(verb, 1, len);
            Task::OneSided(OneSided { verb, memory, remote })
        } else {
            io.check(request)?;
            self.stats.atomics += 1;
            Task::Atomic(request.take_owned(), self.heap.zeroed(len)?)
        };
        if let Some(lease) = terms.lease {
            self.borrower.on_started(lease);
        }
        Ok(self.queue(io, request, task, terms, notice))
    }

    /// Checks the local memory of a WRITE or READ, and takes it.
    fn memory_of(&mut self, io: &mut Io<'_>, request: &mut Request<'_>) -> Result<Memory> {
        let is_read = request.operation() == Operation::Read;
        if let Some(span) = request.span() {
            // The whole may be longer than the device takes at once.
            let start = span.region().span(..0)?;
            io.check(&span_request(request.operation(), start, RemoteRegion::default()))?;
            return Ok(Memory::in_place(request));
        }
        match request.buffer() {
            Some(buffer)
                if buffer.is_in(&self.line.domain) || is_read && (buffer.is_empty() || is_chain(buffer)) =>
            {
                if buffer.is_empty() || is_chain(buffer) {
                    io.check(request)?;
                }
                Ok(Memory::in_place(request))
            }
            _ => {
                self.chores.wants_tick |= request.payload_len() > self.settings.small_len();
                Memory::copied(request, 0, &self.heap)
            }
        }
    }

    /// Starts the batch that an entry has.
    pub(super) fn start_batch(&mut self, io: &mut Io<'_>, key: Key) -> Result<()> {
        self.check_before(io, End::Closed)?;
        let batch = io.batch(key).expect("it was just given one");
        let verb = batch.operation();
        let notice = batch.immediate;
        self.stats.count(verb, 1, batch.bytes());
        let number = self.line.push(io, key, Task::Batch(verb), Terms::default());
        self.line.adjust(number, notice, false);
        Ok(())
    }
}
