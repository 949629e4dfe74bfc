//! All that the program has started on a connection, from its place in the driver's line to its outcome.

use std::collections::VecDeque;
use std::io::Write;

use rdma_core_safe::internal::RegionExt;
use rdma_core_safe::{Buffer, BufferPool, Error, Operation, ProtectionDomain, Region, Result};
use slab::Slab;

use super::borrower::Borrower;
use super::flights::Flight;
use super::framer::Framer;
use super::memory::Memory;
use super::work::{OneSided, Poster, Task};
use crate::driver::{Io, Key, Terms};
use crate::managed::engine::PACKED;
use crate::managed::wire::{Record, Window};

struct Work {
    /// Its entry, until that has its outcome.
    key: Option<Key>,
    task: Task,
    terms: Terms,
    /// The program's region, if the task has an alias of it. That must not look unused meanwhile.
    aliased: Option<Region>,
    /// The immediate that follows it.
    notice: Option<u32>,
    is_fenced: bool,
    is_in_line: bool,
    has_begun: bool,
    /// Whether only its notice is left to post.
    is_posted: bool,
    flights: usize,
    result: Result<()>,
}

impl Task {
    fn verb(&self) -> Option<Operation> {
        match self {
            Self::Message(..) | Self::Stream(_) => Some(Operation::Send),
            Self::OneSided(OneSided { verb, .. }) | Self::Batch(verb) => Some(*verb),
            Self::Atomic(request, _) => Some(request.operation()),
            Self::Barrier | Self::Finish | Self::Close => None,
        }
    }
}

/// What the line's work is posted with.
pub(super) struct Means<'a, 'b> {
    pub(super) io: &'a mut Io<'b>,
    pub(super) framer: &'a mut Framer,
    pub(super) borrower: &'a mut Borrower,
}

pub(super) struct Line {
    works: Slab<Work>,
    pub(super) domain: ProtectionDomain,
    overtakes_reads: bool,
    /// How many flights all the works have, and how many of those are READs and atomics.
    flights: usize,
    reads: usize,
    atomics: usize,
    /// On iWARP, the WRITEs that have left, each with a later SEND whose arrival shows theirs. Each counts as a flight.
    unconfirmed: VecDeque<(u64, usize)>,
    /// The stream's bytes that wait, and the last work in the line if it has some of those.
    staged: usize,
    last_chunk: Option<usize>,
    /// How many works have flights although a call has said Ok for them.
    promised: usize,
    /// Whether the connection's end has cost the program anything.
    has_lost: bool,
    /// The numbers of the SENDs that carry our Finish and our Close.
    pub(super) finish: Option<u64>,
    pub(super) close: Option<u64>,
    /// A region of another domain, if the first in line waits for a key to it in ours.
    pub(super) foreign: Option<Region>,
    /// Whether a job is making such a key. It holds the region, so no send of that may finish before it has.
    pub(super) is_aliasing: bool,
}

impl Line {
    pub(super) fn new(domain: ProtectionDomain, overtakes_reads: bool) -> Self {
        Self {
            works: Slab::new(),
            domain,
            overtakes_reads,
            flights: 0,
            reads: 0,
            atomics: 0,
            unconfirmed: VecDeque::new(),
            staged: 0,
            last_chunk: None,
            promised: 0,
            has_lost: false,
            finish: None,
            close: None,
            foreign: None,
            is_aliasing: false,
        }
    }

    /// Whether new data may go straight into frames.
    #[inline]
    pub(super) fn is_clear(&self, io: &Io<'_>) -> bool {
        io.line_len() == 0 && self.reads == 0
    }

    /// Whether advancing it would do nothing.
    #[inline]
    pub(super) fn is_idle(&self, io: &Io<'_>) -> bool {
        io.line_len() == 0 && self.unconfirmed.is_empty()
    }

    /// How many of the works are not in the line.
    pub(super) fn in_flight(&self, io: &Io<'_>) -> usize {
        self.works.len() - io.line_len()
    }

    pub(super) fn staged(&self) -> usize {
        self.staged
    }

    /// Whether a call has said Ok for something that is not in a SEND.
    pub(super) fn owes(&self) -> bool {
        self.staged != 0 || self.promised != 0
    }

    pub(super) fn has_lost(&self) -> bool {
        self.has_lost
    }

    /// Puts work at the end of the line, for an entry that is open.
    pub(super) fn push(&mut self, io: &mut Io<'_>, key: Key, task: Task, terms: Terms) -> usize {
        let number = self.works.insert(Work {
            key: Some(key),
            has_begun: matches!(&task, Task::Message(message, _) if message.has_begun),
            task,
            terms,
            aliased: None,
            notice: None,
            is_fenced: false,
            is_in_line: true,
            is_posted: false,
            flights: 0,
            result: Ok(()),
        });
        io.enqueue(key, number);
        self.last_chunk = None;
        number
    }

    /// Gives a work that was just pushed an immediate, and makes it wait for all earlier READs and atomics.
    pub(super) fn adjust(&mut self, number: usize, notice: Option<u32>, is_fenced: bool) {
        self.works[number].notice = notice;
        self.works[number].is_fenced = is_fenced;
    }

    /// Puts a copy of a stream's bytes at the end of the line.
    pub(super) fn stage(&mut self, io: &mut Io<'_>, heap: &BufferPool, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let taken = match self.last_chunk.map(|number| &mut self.works[number].task) {
                Some(Task::Stream(chunk)) => chunk.write(bytes).expect("writing to a buffer cannot fail"),
                _ => 0,
            };
            if taken == 0 {
                let chunk = Task::Stream(heap.with_capacity(PACKED)?);
                let key = io.open_entry(false);
                self.last_chunk = Some(self.push(io, key, chunk, Terms::default()));
            }
            self.staged += taken;
            bytes = &bytes[taken..];
        }
        Ok(())
    }

    /// Ends the WRITEs that are now known to have arrived.
    #[inline]
    fn confirm(&mut self, means: &mut Means<'_, '_>) {
        while let Some((_, number)) =
            self.unconfirmed.pop_front_if(|&mut (send, _)| means.framer.flights.is_confirmed(send))
        {
            self.on_landed(means, number);
        }
    }

    /// Posts from the front of the line until something has to wait.
    #[inline]
    pub(super) fn advance(&mut self, means: &mut Means<'_, '_>) {
        self.confirm(means);
        while let Some(number) = means.io.first_in_line() {
            match self.step(means, number) {
                Ok(false) => break,
                Ok(true) => {}
                Err(error) => self.fail(means.io, number, error),
            }
            self.leave(means, number);
        }
    }

    /// Posts what it can of the first in line, and tells whether that was all.
    fn step(&mut self, means: &mut Means<'_, '_>, number: usize) -> Result<bool> {
        let Means { io, framer, borrower } = means;
        let work = &mut self.works[number];
        work.result.clone()?;
        if !work.is_posted {
            work.terms.lease.map_or(Ok(()), |lease| borrower.check_term(lease))?;
            let verb = work.task.verb();
            let follows_reads = verb != Some(Operation::Read) && !self.overtakes_reads && self.reads != 0;
            let is_fenced = work.is_fenced && self.reads + self.atomics != 0;
            let lacks_room = work.notice.is_some() && framer.flow.windows.room(Window::Notices) == 0;
            if !work.has_begun && (follows_reads || is_fenced || lacks_room) {
                return Ok(false);
            }
            let mut poster = Poster { io, framer, number, flights: 0 };
            let posted = match &mut work.task {
                Task::Message(_, Memory::Span(region, _)) if *region.domain() != self.domain => {
                    if self.is_aliasing {
                        return Ok(false);
                    }
                    match region.alias_in(&self.domain) {
                        Some(alias) => {
                            work.aliased = Some(std::mem::replace(region, alias));
                            return self.step(means, number);
                        }
                        None => {
                            self.foreign = Some(region.clone());
                            self.is_aliasing = true;
                        }
                    }
                    Ok(false)
                }
                Task::Message(message, memory) => {
                    poster.message(message, memory).inspect(|_| work.has_begun = message.has_begun)
                }
                Task::Stream(chunk) => {
                    let taken = poster.framer.put_bytes(poster.io, chunk, poster.io.line_len() > 1);
                    chunk.select(chunk.selection().start + taken..chunk.selection().end);
                    self.staged -= taken;
                    Ok(chunk.is_empty())
                }
                Task::OneSided(operation) => poster.one_sided(operation),
                Task::Atomic(request, _) => poster.atomic(request),
                Task::Batch(_) => poster.batch(work.key.expect("it is in line")),
                Task::Barrier => Ok(poster.framer.seek_delivery() && self.flights == 0),
                Task::Finish => {
                    self.finish = poster.framer.put_farewell(poster.io, Record::Finish);
                    Ok(self.finish.is_some())
                }
                Task::Close => {
                    poster.framer.post_control(poster.io);
                    let is_idle = self.flights == 0 && poster.framer.flow.outbox.is_empty();
                    if poster.framer.seek_delivery() && is_idle {
                        let close = Record::Close(poster.framer.flow.grants.arrived());
                        self.close = poster.framer.put_farewell(poster.io, close);
                    }
                    Ok(self.close.is_some())
                }
            };
            let flights = poster.flights;
            work.has_begun |= flights != 0;
            work.is_posted = posted.as_ref().is_ok_and(|&is_all| is_all);
            self.add_flights(borrower, number, flights);
            if !posted? {
                return Ok(false);
            }
        }
        let work = &self.works[number];
        let Some(value) = work.notice else { return Ok(true) };
        // A SEND never passes a WRITE, but it does pass a READ.
        let is_reading = work.flights != 0 && work.task.verb() == Some(Operation::Read);
        let is_put = !is_reading && framer.put_in_order(io, Record::Notice(value));
        framer.flow.windows.on_sent(Window::Notices, is_put.into());
        Ok(is_put)
    }

    fn responses(&mut self, number: usize) -> Option<&mut usize> {
        match self.works[number].task.verb()? {
            Operation::Read => Some(&mut self.reads),
            Operation::Send | Operation::Write => None,
            _ => Some(&mut self.atomics),
        }
    }

    fn add_flights(&mut self, borrower: &mut Borrower, number: usize, count: usize) {
        self.flights += count;
        if let Some(responses) = self.responses(number) {
            *responses += count;
        }
        let work = &mut self.works[number];
        work.flights += count;
        if let Some(lease) = work.terms.lease {
            borrower.on_posted(lease, count);
        }
    }

    /// Takes one flight off a work.
    fn on_landed(&mut self, means: &mut Means<'_, '_>, number: usize) {
        self.flights -= 1;
        if let Some(responses) = self.responses(number) {
            *responses -= 1;
        }
        let work = &mut self.works[number];
        work.flights -= 1;
        if let Some(lease) = work.terms.lease {
            means.borrower.on_landed(lease, &mut means.framer.flow);
        }
        self.settle(means, number);
    }

    /// Gives a work its first error.
    fn fail(&mut self, io: &Io<'_>, number: usize, error: Error) {
        let work = &mut self.works[number];
        self.has_lost |= io.health.cause().is_some() && work.task.verb().is_some();
        if work.result.is_ok() {
            work.result = Err(error);
        }
    }

    /// Fails the first in line if it waits for a key to this region.
    pub(super) fn on_no_alias(&mut self, io: &Io<'_>, region: &Region, error: Error) {
        if let Some(number) = io.first_in_line()
            && matches!(&self.works[number].task, Task::Message(_, Memory::Span(its, _)) if its == region)
        {
            self.fail(io, number, error);
        }
    }

    /// Takes a work out of the line, after which nothing more of it is posted.
    fn leave(&mut self, means: &mut Means<'_, '_>, number: usize) {
        let work = &mut self.works[number];
        let key = work.key.expect("it is in line");
        means.io.dequeue(key);
        means.io.release_batch(key);
        work.is_in_line = false;
        self.last_chunk.take_if(|last| *last == number);
        if work.terms.is_detached && work.flights != 0 && work.result.is_ok() {
            means.io.finish(key, Ok(()), None);
            work.key = None;
            self.promised += 1;
        }
        let flights = &means.framer.flights;
        let has_written = work.has_begun && work.task.verb() == Some(Operation::Write);
        if has_written && !flights.completes_on_delivery() && work.result.is_ok() {
            let send = means.framer.await_proof(means.framer.flow.credits.spent() + 1);
            self.unconfirmed.push_back((send, number));
            self.add_flights(means.borrower, number, 1);
        }
        self.settle(means, number);
    }

    /// Gives a work its outcome, if nothing of it is left.
    fn settle(&mut self, means: &mut Means<'_, '_>, number: usize) {
        if self.works[number].is_in_line || self.works[number].flights != 0 {
            return;
        }
        let Work { key, task, terms, aliased, result, .. } = self.works.remove(number);
        means.io.wakeups().drop_slowly(aliased.and_then(Region::recycle));
        if let Some(lease) = terms.lease {
            means.borrower.on_finished(lease, &mut means.framer.flow);
        }
        let buffer = match task {
            Task::Message(_, memory) | Task::OneSided(OneSided { memory, .. }) => {
                memory.release(means.io.wakeups())
            }
            Task::Stream(buffer) => {
                self.staged -= buffer.len();
                Some(buffer)
            }
            Task::Atomic(_, buffer) => Some(buffer),
            _ => None,
        };
        match key {
            Some(key) => means.io.finish(key, result, buffer),
            None => {
                self.promised -= 1;
                means.io.wakeups().recycle(buffer);
            }
        }
    }

    /// Takes in the completion of one of a work's flights.
    pub(super) fn on_completion(
        &mut self,
        means: &mut Means<'_, '_>,
        (number, flight): (usize, Flight),
        result: Result<(), (Error, usize)>,
        buffer: Option<Buffer>,
    ) {
        let work = &mut self.works[number];
        if let Some(batch) = work.key.and_then(|key| means.io.batch(key)) {
            batch.on_pieces_moved(result.as_ref().map_or_else(|failure| failure.1, |()| flight.pieces));
        }
        let arrived = buffer.as_deref().filter(|_| flight.has_frame && result.is_ok());
        match (&mut work.task, arrived) {
            (Task::Atomic(_, old), Some(arrived)) => old.copy_from_slice(arrived),
            (
                Task::OneSided(OneSided {
                    verb: Operation::Read,
                    memory: Memory::Copied(target, offset),
                    ..
                }),
                Some(arrived),
            ) => {
                target[*offset..][..arrived.len()].copy_from_slice(arrived);
                *offset += arrived.len();
            }
            _ => {}
        }
        match &mut work.task {
            _ if flight.has_frame => means.framer.frames.give_back(means.io.wakeups(), buffer),
            Task::Message(_, memory) | Task::OneSided(OneSided { memory, .. }) => {
                memory.on_finished(means.io.wakeups(), buffer)
            }
            _ => {}
        }
        if let Err((error, _)) = result {
            self.fail(means.io, number, error);
        }
        self.on_landed(means, number);
    }

    /// See [`Protocol::withdraw`](crate::driver::Protocol::withdraw).
    pub(super) fn withdraw(
        &mut self,
        means: &mut Means<'_, '_>,
        number: usize,
        is_dropped: bool,
    ) -> Option<Option<Buffer>> {
        let work = &mut self.works[number];
        let mut buffer = None;
        match &mut work.task {
            Task::Batch(_) => {}
            _ if work.has_begun && !is_dropped => return None,
            Task::Message(..) if work.has_begun => means.framer.abort(),
            Task::Message(_, memory) | Task::OneSided(OneSided { memory, .. }) if !work.has_begun => {
                let nothing = Memory::Owned { finished: None, rest: None };
                buffer = std::mem::replace(memory, nothing).release(means.io.wakeups());
            }
            _ => {}
        }
        self.leave(means, number);
        Some(buffer)
    }

    /// Fails all that waits, for a connection that has ended. What the device has comes back with its flush.
    pub(super) fn on_end(&mut self, means: &mut Means<'_, '_>, error: &Error) {
        self.confirm(means);
        self.has_lost |= self.flights != 0;
        while let Some(number) = means.io.first_in_line() {
            self.fail(means.io, number, error.clone());
            self.leave(means, number);
        }
        while let Some((_, number)) = self.unconfirmed.pop_front() {
            self.fail(means.io, number, error.clone());
            self.on_landed(means, number);
        }
    }
}
