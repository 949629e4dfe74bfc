//! What the program's calls ask of a session, beside posting. Each that returns an `Option` gives `None` while it must wait.

use std::io::IoSlice;

use rdma_core_safe::{Error, ErrorKind, Result};

use super::lent::Lent;
use super::state::Session;
use super::timers::Timer;
use super::work::Task;
use crate::Stats;
use crate::driver::{Io, Key, Terms};
use crate::managed::engine::{End, Ending, Inbox, LONGEST_COPIED, Unread};
use crate::managed::wire::Window;

/// How many of a stream's bytes may wait at the writer's end.
const STREAM_BUFFER: usize = 4 << 20;

/// Receiving.
impl Session {
    /// Moves the next message to `found`. Only `for_stream` does a stream's bytes stay in their receive, and count until they are consumed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn take_message(&mut self, io: &mut Io<'_>, for_stream: bool, found: &mut Option<Unread>) {
        let windows = &mut self.framer.flow.windows;
        *found = self.inbox.take(windows);
        let Some(unread) = found else { return };
        if unread.is_stream && !for_stream {
            windows.free(Window::StreamBytes, unread.buffer.len());
            io.wakeups().recycle(Inbox::unpin(&self.heap, unread));
        }
        self.stats.received.add(unread.buffer.len());
        if self.framer.flow.is_due() {
            self.advance(io);
        }
    }

    /// Why no more messages will arrive, if none will.
    #[inline]
    pub(crate) fn end_of_messages(&self) -> Option<Error> {
        // A thread that still reads while the process exits must not take a gap for the end.
        const EXITING: Error = Error::from_static(
            ErrorKind::Cancelled,
            "the process is exiting, and unread messages are discarded",
        );
        if self.chores.discards {
            Some(EXITING)
        } else {
            self.ending.end_of_messages(self.has_peer_finished())
        }
    }

    /// Notes that a stream's reader has consumed bytes that it had taken.
    pub(crate) fn consume(&mut self, count: usize) {
        self.framer.flow.windows.free(Window::StreamBytes, count);
    }

    /// Whether the peer has said that no more messages follow.
    #[inline]
    pub(crate) fn has_peer_finished(&self) -> bool {
        self.inbox.is_finished()
    }

    fn or_failure<T>(&self, found: Option<T>) -> Option<Result<T>> {
        found.map(Ok).or_else(|| self.failure().cloned().map(Err))
    }

    pub(crate) fn take_immediate(&mut self) -> Option<Result<u32>> {
        let found = self.inbox.take_notice(&mut self.framer.flow.windows);
        self.or_failure(found)
    }

    /// Adds a counter, which begins with the immediates that are unread.
    pub(crate) fn add_counter(&mut self, io: &mut Io<'_>, value: u32) -> Result<()> {
        io.receives.add_counter(&mut io.scope, value)?;
        *io.receives.count_of(value) =
            self.inbox.take_notices_of(&mut self.framer.flow.windows, value) as u64;
        Ok(())
    }

    pub(crate) fn take_offered(&mut self) -> Option<Result<u32>> {
        let found = self.borrower.take_offered();
        self.or_failure(found)
    }

    pub(crate) fn take_handed_back(&mut self) -> Option<Result<Lent>> {
        // What was handed back just before the end may still be losing its key.
        let found = self.lender.take_handed_back();
        if found.is_none() && !self.lender.is_settled() { None } else { self.or_failure(found) }
    }

    pub(crate) fn release(&mut self, slot: u32, handed_back: bool) {
        self.borrower.release(slot, handed_back, &mut self.framer.flow);
    }

    pub(crate) fn stats(&self, io: &Io<'_>) -> Stats {
        Stats {
            in_flight: self.line.in_flight(io),
            waiting: io.line_len(),
            unread: self.inbox.len(),
            ..self.stats
        }
    }
}

/// Streams.
impl Session {
    /// Takes some of a stream's bytes, and returns how many.
    pub(crate) fn write(&mut self, io: &mut Io<'_>, slices: &[IoSlice<'_>]) -> Option<Result<usize>> {
        if let Err(error) = self.check_before(io, End::Finished) {
            return Some(Err(error));
        }
        // The bytes are copied under the lock, so one call takes only so many.
        let most = LONGEST_COPIED.min(STREAM_BUFFER - self.line.staged());
        let mut written = 0;
        for (index, slice) in slices.iter().enumerate() {
            let bytes = &slice[..slice.len().min(most - written)];
            let has_company = index + 1 < slices.len();
            let is_clear = self.line.is_clear(io);
            let framed = if is_clear { self.framer.put_bytes(io, bytes, has_company) } else { 0 };
            written += framed;
            if framed < bytes.len() {
                // What only waits for the link goes soon, and keeping it meanwhile would cost another copy.
                if is_clear && self.framer.flow.windows.room(Window::StreamBytes) != 0 {
                    self.is_writer_blocked = written == 0;
                    break;
                }
                self.chores.wants_tick = true;
                let staged = self.line.staged();
                let result = self.line.stage(io, &self.heap, &bytes[framed..]);
                written += self.line.staged() - staged;
                match result {
                    Err(error) if written == 0 => return Some(Err(error)),
                    Err(_) => break,
                    Ok(()) => {}
                }
            }
        }
        (written != 0).then(|| {
            self.stats.sent.add(written);
            Ok(written)
        })
    }

    /// Has the device given all that a stream has written.
    pub(crate) fn flush_stream(&mut self, io: &mut Io<'_>) -> Option<Result<()>> {
        if self.failure().is_some() {
            return Some(self.check_nothing_lost());
        }
        (self.line.staged() == 0).then(|| {
            self.framer.post(io, false);
            Ok(())
        })
    }
}

/// Draining and closing.
impl Session {
    fn push(&mut self, io: &mut Io<'_>, task: Task, is_awaited: bool) -> Key {
        let key = io.open_entry(is_awaited);
        self.line.push(io, key, task, Terms::default());
        key
    }

    /// Returns the key of an entry that succeeds once all before it has been delivered, unless the connection has ended.
    pub(crate) fn start_drain(&mut self, io: &mut Io<'_>) -> Option<Key> {
        self.failure().is_none().then(|| self.push(io, Task::Barrier, true))
    }

    fn check_nothing_lost(&self) -> Result<()> {
        if self.line.has_lost() || !self.framer.is_delivered() { Err(self.ending.loss()) } else { Ok(()) }
    }

    /// Once it has disconnected and removed all its keys, whether the peer had all that we started.
    pub(crate) fn drained(&self) -> Option<Result<()>> {
        (self.chores.is_disconnected && self.lender.is_settled()).then(|| self.check_nothing_lost())
    }

    /// Ends our messages, unless that has been done. Tells how that has gone, once the peer has them all.
    pub(crate) fn finish(&mut self, io: &mut Io<'_>) -> Option<Result<()>> {
        if self.check_before(io, End::Finished).is_ok() {
            self.ending.wanted = End::Finished;
            self.push(io, Task::Finish, false);
        }
        if self.has_finished() { Some(Ok(())) } else { self.closed() }
    }

    fn has_finished(&self) -> bool {
        self.line.finish.is_some_and(|send| self.framer.flights.is_confirmed(send))
    }

    /// Starts to close, unless that has been done.
    pub(crate) fn close(&mut self, io: &mut Io<'_>) {
        if self.check_before(io, End::Closed).is_ok() {
            self.ending.wanted = End::Closed;
            self.push(io, Task::Close, false);
            self.trace(io, "closing", None);
            self.watch_delivery();
        }
    }

    fn watch_delivery(&mut self) {
        if self.failure().is_none() && !self.timers.is_set(Timer::Delivery) {
            self.ending.has_progressed = false;
            self.timers.set(Timer::Delivery, Ending::check_period(self.settings.timeout));
        }
    }

    /// How closing has gone, once it is over.
    pub(crate) fn closed(&self) -> Option<Result<()>> {
        let failure = self.failure()?;
        let is_orderly = failure.kind() == ErrorKind::Closed || self.has_finished();
        Some(
            self.drained()?
                .and_then(|()| if is_orderly { Ok(()) } else { Err::<(), Error>(failure.clone()) }),
        )
    }

    /// Closes for a program that has dropped its last handle.
    pub(crate) fn abandon(&mut self, io: &mut Io<'_>) {
        self.ending.is_unattended = true;
        self.close(io);
        self.advance(io);
        if self.line.close.is_none() {
            self.discard();
        }
    }

    /// For a process that exits: whether nothing is left to wait for.
    pub(crate) fn is_settled(&mut self) -> bool {
        self.ending.is_unattended = true;
        self.watch_delivery();
        if self.line.owes() {
            self.discard();
        }
        let has_release = self.borrower.is_releasing() || self.framer.has_release();
        let is_delivered = self.framer.seek_delivery() && !self.line.owes() && !has_release;
        self.failure().is_some() || is_delivered && self.ending.wanted != End::Closed
    }
}
