//! Taking in the peer's frames. It is not trusted, and an error ends the connection.

use std::ops::Range;

use rdma_core_safe::{Buffer, Result};

use super::state::Session;
use super::timers::Timer;
use crate::driver::{BARE_IMMEDIATES, Io};
use crate::managed::engine::{Ending, LONGEST_COPIED};
use crate::managed::wire::{MAX_REQUESTS, Record, SLACK, Window, violation};

/// The shortest frame that counts as a sign that longer receives would help.
const WELL_FILLED: usize = 1 << 10;

/// The fewest bytes of a stream that wait in their receive, and so are copied only by their reader.
const LEAST_KEPT: usize = 16 << 10;

impl Session {
    /// Takes in one SEND. If it keeps the receive for the program, it leaves another in its place.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn on_frame(&mut self, io: &mut Io<'_>, frame: &mut Buffer) -> Result<()> {
        self.framer.flow.grants.on_arrival()?;
        self.framer.is_muted = false;
        self.keep_alive.on_heard();
        self.ending.has_heard = true;
        let unread = self.inbox.len();
        let result = match self.inbox.unfinished() {
            None if frame.len() < WELL_FILLED => self.on_records(io, frame),
            unfinished => self.on_long_frame(io, frame, unfinished.map(|(len, _)| len)),
        };
        for _ in unread..self.inbox.len() {
            io.receives.readers.wake_one(&mut io.scope);
        }
        if self.chores.discards {
            self.discard();
        }
        result
    }

    #[inline(never)]
    fn on_long_frame(
        &mut self,
        io: &mut Io<'_>,
        frame: &mut Buffer,
        message_len: Option<usize>,
    ) -> Result<()> {
        self.receive_growth.on_traffic(frame.len(), message_len.unwrap_or(frame.len().saturating_sub(SLACK)));
        self.is_waiting = true;
        if self.inbox.direct_message_len().is_none() {
            return self.on_records(io, frame);
        }
        let is_kept = self.inbox.is_whole(frame.len()) && self.keep(frame, 0..frame.len(), false)?;
        if is_kept { Ok(()) } else { self.inbox.on_part(frame) }
    }

    /// Hands the receive itself to the inbox, with a payload selected, if that is worth it and another can replace it.
    fn keep(&mut self, frame: &mut Buffer, payload: Range<usize>, is_stream: bool) -> Result<bool> {
        // A program may keep a message for long, so that must fill a fair part of a receive that has a slab of its own.
        let is_worth_it =
            is_stream || payload.len() > LONGEST_COPIED + SLACK && 4 * payload.len() > frame.capacity();
        let Some(mut kept) = is_worth_it.then(|| self.receives.hand_out(frame)).flatten() else {
            return Ok(false);
        };
        kept.select(payload);
        self.inbox.keep(&mut self.framer.flow.windows, kept, is_stream).map(|()| true)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn on_records(&mut self, io: &mut Io<'_>, frame: &mut Buffer) -> Result<()> {
        let mut rest = &frame[..];
        while !rest.is_empty() {
            match Record::decode(&mut rest)? {
                record @ (Record::Message(payload) | Record::Bytes(payload)) => {
                    self.framer.end_burst();
                    let is_stream = matches!(record, Record::Bytes(_));
                    if payload.len() >= LEAST_KEPT && rest.is_empty() {
                        let range = frame.len() - payload.len()..frame.len();
                        let is_kept = self.keep(frame, range.clone(), is_stream)?;
                        return if is_kept { Ok(()) } else { self.on_payload(&frame[range], is_stream) };
                    }
                    self.on_payload(payload, is_stream)?;
                }
                Record::Pad(_) => {}
                Record::Direct(_) if !rest.is_empty() => {
                    return Err(violation("it sent a record after a Direct"));
                }
                record => self.on_record(io, record)?,
            }
        }
        Ok(())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn on_payload(&mut self, payload: &[u8], is_stream: bool) -> Result<()> {
        let windows = &mut self.framer.flow.windows;
        if is_stream {
            self.inbox.on_bytes(windows, payload)
        } else {
            self.inbox.on_message(windows, payload)
        }
    }

    #[inline(never)]
    fn on_record(&mut self, io: &mut Io<'_>, record: Record<'_>) -> Result<()> {
        // All others may call for an answer, a job or a timer.
        self.is_waiting |=
            !matches!(record, Record::Credit { .. } | Record::Freed(..) | Record::Immediate(_));
        let flow = &mut self.framer.flow;
        match record {
            Record::Message(_) | Record::Bytes(_) | Record::Pad(_) => unreachable!("the caller takes those"),
            Record::Start(len) => {
                self.receive_growth.on_traffic(1, len as usize);
                self.unfinished = None;
                self.inbox.on_start(&mut flow.windows, len as usize)?;
            }
            Record::Part(payload) => self.inbox.on_part(payload)?,
            Record::Direct(len) => self.inbox.on_direct(len as usize)?,
            Record::Abort => self.inbox.on_abort(&mut flow.windows)?,
            Record::Immediate(value) => self.inbox.on_immediate(value)?,
            Record::Notice(value) => self.on_notice(io, value)?,
            Record::Credit { count, len } => flow.credits.on_credit(count, len)?,
            Record::Freed(window, amount) => {
                flow.windows.on_freed(window, amount)?;
                self.ending.has_progressed |= amount != 0;
            }
            Record::Shrink => flow.credits.on_shrink(),
            Record::Ping => flow.owes_pong = true,
            Record::Pong(sends) => self.framer.flights.confirm(flow.credits.arrived(sends)?),
            Record::Finish => self.on_finish(io)?,
            Record::Close(sends) => {
                self.framer.flights.confirm(flow.credits.arrived(sends)?);
                self.on_finish(io)?;
                self.ending.has_peer_closed = true;
                self.stream_room.notify(io);
                self.trace(io, "closed by the peer", None);
                // It has this long to disconnect.
                self.timers.set(Timer::Delivery, Ending::check_period(self.settings.timeout));
            }
            Record::Lend { request, grant } => {
                self.borrower.on_lend(io, flow, request, grant)?;
                self.news.notify(io);
            }
            Record::Renewed { request } => self.borrower.on_renewed(io, flow, request)?,
            Record::Refuse { request, reason } => self.borrower.on_refuse(io, flow, request, reason)?,
            Record::Recall(lease) => self.borrower.on_recall(flow, lease),
            Record::Request { request, access, align_log2, len } => {
                self.lender.on_request(request, len, align_log2, access)?
            }
            Record::Renew { request, lease } => {
                self.with_lender(io, |lender, around| lender.on_renew(around, request, lease))?
            }
            Record::Release { lease, handed_back } => {
                self.with_lender(io, |lender, around| lender.on_release(around, lease, handed_back))?
            }
            Record::Stopped(lease) => self.lender.on_stopped(lease)?,
        }
        // Each lease of either end accounts for two records at most, and each request for one.
        let leases = usize::from(self.settings.own.max_leases) + usize::from(self.settings.peer.max_leases);
        if self.framer.flow.outbox.len() > 2 * (leases + MAX_REQUESTS) + 16 {
            return Err(violation("it keeps asking, and takes no answers"));
        }
        Ok(())
    }

    fn on_finish(&mut self, io: &mut Io<'_>) -> Result<()> {
        io.receives.readers.wake_all(&mut io.scope);
        self.inbox.on_finish()
    }

    fn on_notice(&mut self, io: &mut Io<'_>, value: u32) -> Result<()> {
        let windows = &mut self.framer.flow.windows;
        self.inbox.admit_notice(windows)?;
        if io.receives.count(&mut io.scope, value) {
            windows.free(Window::Notices, 1);
            return Ok(());
        }
        if io.receives.had_counter(value) {
            windows.free(Window::Notices, 1);
            self.stats.dropped += u64::from(self.inbox.keep_uncharged_notice(value, BARE_IMMEDIATES));
        } else {
            self.inbox.keep_notice(value);
        }
        self.news.notify(io);
        Ok(())
    }

    /// Frees all that is unread, now and from now on. If the peer is delivering its last data too, each end would otherwise wait for the other.
    pub(super) fn discard(&mut self) {
        self.chores.discards = true;
        let windows = &mut self.framer.flow.windows;
        while let Some(unread) = self.inbox.take(windows) {
            windows.free(Window::StreamBytes, if unread.is_stream { unread.buffer.len() } else { 0 });
        }
        while self.inbox.take_notice(windows).is_some() {}
    }
}
