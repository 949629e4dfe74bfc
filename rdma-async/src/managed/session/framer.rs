//! Putting records into frames, and posting those.
//!
//! At most one frame is *open*. It has its credit and its place in the send queue, so it can be posted at any moment, and must
//! be before anything else is.
//!
//! **Packing.** The first frames of a burst go at once. After those, the open frame is held back while a signalled request
//! is in flight, and takes more messages until it is full or that completes. So a request and its answer never wait, and a
//! flood takes few SENDs.

use std::time::{Duration, Instant};

use rdma_core_safe::internal::{BufferExt, RequestExt};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Buffer, Request};

use super::flights::{Flight, Flights};
use super::frames::{Frames, Supply};
use crate::driver::Io;
use crate::managed::engine::{FlowControl, PACKED, Settings};
use crate::managed::wire::{Record, SLACK, Window};

/// How many frames of a burst go at once.
const BURST: usize = 4;

/// No completion comes sooner than this after its request.
const QUICKEST_ANSWER: Duration = Duration::from_micros(1);

/// How many messages a quick task packs before it looks for that completion.
const UNPOLLED: u32 = 16;

/// The shortest payload that is aligned. Some CPUs copy a longer one twenty times as slowly if its place in a page moves by
/// just a few bytes.
const LEAST_ALIGNED: usize = 2 << 10;

/// The longest frame that is sent inline.
const LONGEST_INLINE: usize = 256;

/// The least room in which a frame is of use for any record, and for some bytes after it.
const LEAST_FRAME: usize = Record::LONGEST_FIXED + 8;
const _: () = assert!(LEAST_FRAME <= Settings::TINY_FRAME_LEN);

pub(super) struct Framer {
    pub(super) flow: FlowControl,
    pub(super) flights: Flights,
    pub(super) frames: Frames,
    /// The open frame has `len` of at most `limit` bytes, in `buffer` or else in `inline`. With no such frame, `limit` is 0.
    len: usize,
    limit: usize,
    buffer: Option<Buffer>,
    inline: [u8; LONGEST_INLINE],
    inline_len: usize,
    /// How many frames with data have been opened since the peer last sent a message, or no completion was due.
    burst: usize,
    /// When the last frame that went at once did, and how many more messages may be packed before a poll.
    burst_ended: Option<Instant>,
    unpolled: u32,
    /// Whether a completion has come since the open frame was opened.
    is_overdue: bool,
    /// Whether something waits for a completion.
    is_blocked: bool,
    /// Whether an Abort waits among the control records. No data may pass it.
    owes_abort: bool,
    /// Set until the client has spoken, on a transport where it must speak first.
    pub(super) is_muted: bool,
    /// The newest SEND with something of the program's, and the newest whose arrival somebody waits to know of.
    owed: u64,
    awaited: u64,
}

/// How far a message has been posted.
#[derive(Clone, Copy)]
pub(super) struct Outgoing {
    pub(super) len: usize,
    pub(super) immediate: Option<u32>,
    pub(super) posted: usize,
    pub(super) has_begun: bool,
}

/// How many of `len` bytes to put where `room` fit. What must be cut anyway leaves the slack alone, so that it fills whole packets.
pub(super) fn cut(len: usize, room: usize) -> usize {
    match room {
        _ if len <= room => len,
        ..1024 => room,
        _ => room - SLACK,
    }
}

impl Framer {
    pub(super) fn new(flow: FlowControl, flights: Flights, frames: Frames, inline_len: usize) -> Self {
        Self {
            flow,
            flights,
            frames,
            len: 0,
            limit: 0,
            buffer: None,
            inline: [0; LONGEST_INLINE],
            inline_len: inline_len.min(LONGEST_INLINE),
            burst: 0,
            burst_ended: None,
            unpolled: 0,
            is_overdue: false,
            is_blocked: false,
            owes_abort: false,
            is_muted: false,
            owed: 0,
            awaited: 0,
        }
    }

    #[inline]
    pub(super) fn inline_len(&self) -> usize {
        self.inline_len
    }

    /// Whether the open frame is held back for a completion that may have come by now. None can while a task sends faster
    /// than a link answers, and then it is enough to look now and then.
    #[inline]
    pub(super) fn wants_poll(&mut self) -> bool {
        if !self.is_open() || self.burst <= BURST {
            return false;
        }
        self.unpolled = match self.burst_ended.take() {
            Some(at) if at.elapsed() < QUICKEST_ANSWER => UNPOLLED,
            _ => self.unpolled.saturating_sub(1),
        };
        self.unpolled == 0
    }

    /// Whether it waits for a completion, a credit or a proof.
    #[inline]
    pub(super) fn is_waiting(&self) -> bool {
        let has_control = self.flow.is_due() | self.flow.credits.is_next_unwanted();
        self.is_open() | self.is_blocked | has_control | !self.flights.is_confirmed(self.awaited)
    }

    #[inline]
    fn is_open(&self) -> bool {
        self.limit != 0
    }

    #[inline]
    fn is_packing(&self) -> bool {
        self.burst >= BURST && self.flights.awaits_completion()
    }

    /// Notes that something waits for a completion, and returns false.
    pub(super) fn wait_for_completion(&mut self) -> bool {
        self.is_blocked = true;
        false
    }

    /// Posts the open frame, and tells whether `count` requests with data may follow now.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn make_way(&mut self, io: &mut Io<'_>, count: usize) -> bool {
        self.post(io, false);
        !self.is_muted
            && (io.send_room() >= count && self.flights.pace.has_room() || self.wait_for_completion())
    }

    /// Opens a frame of `wanted` bytes, or as near to that as it can. There must be a credit, and room in the queue.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn open(&mut self, wanted: usize) -> bool {
        let limit = self.flow.credits.next_len().min(self.flights.pace.piece() + SLACK);
        let wanted = wanted.min(limit);
        self.limit = limit.min(self.inline_len);
        if wanted > self.inline_len {
            match self.frames.take(wanted, wanted.saturating_sub(SLACK)) {
                Some(mut buffer) => {
                    self.limit = limit.min(buffer.capacity()).min(wanted.max(PACKED) + SLACK);
                    buffer.select_to_overwrite(self.limit);
                    self.buffer = Some(buffer);
                }
                // With no buffer to wait for, short frames at least make progress.
                None if self.frames.supply == Supply::Refused && self.inline_len >= LEAST_FRAME => {}
                None => {
                    self.limit = 0;
                    return self.wait_for_completion();
                }
            }
        }
        self.flow.credits.spend();
        self.len = 0;
        self.is_overdue = false;
        true
    }

    /// Returns the room for data in a frame. That is the open one if it has `least` bytes, or else a new one for `wanted`.
    /// `has_company` says that more waits behind.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn room(
        &mut self,
        io: &mut Io<'_>,
        least: usize,
        wanted: usize,
        has_company: bool,
    ) -> Option<usize> {
        if self.owes_abort {
            self.post_control(io);
            if self.owes_abort {
                return None;
            }
        }
        if self.limit < self.len + least {
            if !self.make_way(io, 1) || self.flow.credits.for_data() == 0 {
                return None;
            }
            let packs = has_company || self.is_packing();
            if !self.open(if packs { wanted.max(PACKED) } else { wanted }) {
                return None;
            }
            self.burst += 1;
            if self.flow.is_worthwhile() {
                self.put_control(if wanted <= self.limit { wanted } else { self.limit / 2 });
            }
        }
        self.owed = self.flow.credits.spent();
        Some(self.limit - self.len)
    }

    /// Adds a record that the open frame has room for.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn put(&mut self, record: Record<'_>) {
        let frame = self.buffer.as_deref_mut().unwrap_or(&mut self.inline);
        self.len += record.encode(&mut frame[self.len..self.limit]);
    }

    /// Pads the open frame for a record with so long a payload, if that leaves `needed` bytes of it.
    #[inline]
    fn align(&mut self, payload_len: usize, needed: usize) {
        let filler = (self.len + 2 * Record::HEAD_LEN).wrapping_neg() % SLACK;
        if payload_len >= LEAST_ALIGNED && self.len + Record::HEAD_LEN + filler + needed <= self.limit {
            self.put(Record::Pad(&[0; SLACK][..filler]));
        }
    }

    /// Adds the control records that fit the open frame, and leave so many bytes of it.
    fn put_control(&mut self, left: usize) {
        while let Some(record) = self.flow.poll_record((self.limit - self.len).saturating_sub(left)) {
            match record {
                Record::Abort => self.owes_abort = false,
                Record::Ping => self.flights.on_ping(self.flow.credits.spent()),
                Record::Release { handed_back: true, .. } => self.owed = self.flow.credits.spent(),
                _ => {}
            }
            self.put(record);
        }
    }

    /// Posts the open frame, if there is one.
    #[inline]
    pub(super) fn post(&mut self, io: &mut Io<'_>, is_signalled: bool) {
        if self.is_open() {
            self.post_open(io, is_signalled);
        }
    }

    fn post_open(&mut self, io: &mut Io<'_>, is_signalled: bool) {
        self.limit = 0;
        let mut flight =
            Flight { len: self.len, send: self.flow.credits.spent(), is_signalled, ..Flight::default() };
        flight.has_data = self.owed == flight.send;
        if self.burst >= BURST && flight.has_data {
            flight.is_signalled = true;
            self.burst_ended = (self.burst == BURST).then(Instant::now);
        }
        let mut request = match self.buffer.take() {
            Some(mut buffer) => {
                flight.has_frame = true;
                flight.is_signalled |= self.frames.wants_back(&buffer);
                buffer.select_to_overwrite(self.len);
                Request::<Rc>::send(buffer).erase_transport()
            }
            None => Request::<Rc>::send(&self.inline[..self.len]).erase_transport(),
        };
        self.len = 0;
        // A refusal ends the connection, and what the frame had stays owed.
        if let Err(refused) = self.flights.post(io, &mut request, flight)
            && flight.has_frame
        {
            self.frames.give_back(io.wakeups(), refused.into_parts().1);
        }
    }

    /// Posts the open frame if it has no room for another record like its last.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn post_if_full(&mut self, io: &mut Io<'_>, last_len: usize) {
        if self.limit - self.len < last_len {
            self.post_open(io, false);
        }
    }

    /// Adds what begins a message, to a frame that has room for that. It is whole if `payload` is given.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn begin(&mut self, message: &mut Outgoing, payload: Option<&[u8]>) {
        self.flow.windows.on_message_sent(message.len);
        message.has_begun = true;
        if let Some(value) = message.immediate {
            self.put(Record::Immediate(value));
        }
        match payload {
            Some(payload) => {
                self.align(payload.len(), Record::HEAD_LEN + payload.len());
                self.put(Record::Message(payload));
            }
            None => self.put(Record::Start(message.len as u32)),
        }
    }

    /// Copies as much as it can of `rest`, which is the next of what a message has yet to post. Tells whether all of that is posted.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn put_message(
        &mut self,
        io: &mut Io<'_>,
        message: &mut Outgoing,
        rest: &[u8],
        has_company: bool,
    ) -> bool {
        if !message.has_begun {
            let whole = message.len + Record::HEAD_LEN * (1 + usize::from(message.immediate.is_some()));
            let room = self
                .flow
                .windows
                .admits_message(message.len)
                .then(|| self.room(io, whole, whole, has_company));
            let Some(room) = room.flatten() else { return false };
            if room >= whole && rest.len() == message.len {
                self.begin(message, Some(rest));
                message.posted = message.len;
                self.post_if_full(io, whole);
                return true;
            }
            self.begin(message, None);
        }
        message.posted += self.put_pieces(io, rest, has_company, Record::Part);
        message.posted == message.len
    }

    /// Withdraws the message that has begun.
    pub(super) fn abort(&mut self) {
        self.flow.outbox.push_back(Record::Abort);
        self.owes_abort = true;
    }

    /// Copies as much of a stream's bytes as it can, and returns how many.
    pub(super) fn put_bytes(&mut self, io: &mut Io<'_>, bytes: &[u8], has_company: bool) -> usize {
        let admitted = &bytes[..bytes.len().min(self.flow.windows.room(Window::StreamBytes))];
        let taken = self.put_pieces(io, admitted, has_company, Record::Bytes);
        self.flow.windows.on_sent(Window::StreamBytes, taken);
        taken
    }

    fn put_pieces<'a>(
        &mut self,
        io: &mut Io<'_>,
        bytes: &'a [u8],
        has_company: bool,
        record: fn(&'a [u8]) -> Record<'a>,
    ) -> usize {
        let mut rest = bytes;
        while !rest.is_empty()
            && let Some(room) =
                self.room(io, Record::HEAD_LEN + 1, Record::HEAD_LEN + rest.len(), has_company)
        {
            let whole = Record::HEAD_LEN + rest.len();
            self.align(rest.len(), if whole <= room { whole } else { LEAST_ALIGNED });
            let len = cut(whole, self.limit - self.len);
            self.put(record(rest.split_off(..len - Record::HEAD_LEN).expect("it is no longer")));
            self.post_if_full(io, if rest.is_empty() { len } else { usize::MAX });
        }
        bytes.len() - rest.len()
    }

    /// Adds a record with no payload that keeps its place among the data. Tells whether there was room.
    pub(super) fn put_in_order(&mut self, io: &mut Io<'_>, record: Record<'static>) -> bool {
        let len = Record::HEAD_LEN;
        self.room(io, len, len, io.line_len() > 1).inspect(|_| self.put(record)).is_some()
    }

    /// The same for one that is nothing of the program's. It returns the number of its SEND.
    pub(super) fn put_farewell(&mut self, io: &mut Io<'_>, record: Record<'static>) -> Option<u64> {
        let owed = self.owed;
        let is_put = self.put_in_order(io, record);
        self.owed = owed;
        is_put.then(|| self.await_proof(self.flow.credits.spent()))
    }

    /// Notes a SEND with no records, which is about to be posted. Returns its number.
    pub(super) fn spend_on_direct(&mut self) -> u64 {
        self.flow.credits.spend();
        self.owed = self.flow.credits.spent();
        self.owed
    }

    /// Makes sure that the arrival of this SEND becomes known, and returns its number.
    pub(super) fn await_proof(&mut self, send: u64) -> u64 {
        self.awaited = self.awaited.max(send);
        send
    }

    /// Whether the peer is known to have all of the program's that has been put in a SEND.
    pub(super) fn is_delivered(&self) -> bool {
        self.flights.is_confirmed(self.owed)
    }

    /// The same, and if not, makes sure that it becomes known.
    pub(super) fn seek_delivery(&mut self) -> bool {
        self.await_proof(self.owed);
        self.is_delivered()
    }

    /// Whether memory that was handed back has yet to be put in a frame.
    pub(super) fn has_release(&self) -> bool {
        self.flow.outbox.iter().any(|record| matches!(record, Record::Release { handed_back: true, .. }))
    }

    /// Lets the next frames go at once, as an answer to a message from the peer should.
    #[inline]
    pub(super) fn end_burst(&mut self) {
        self.burst = 0;
    }

    /// Takes in a completion, and returns its flight.
    #[inline]
    pub(super) fn on_completion(&mut self, has_succeeded: bool) -> Option<Flight> {
        let flight = self.flights.on_completion(has_succeeded)?;
        if flight.is_signalled {
            self.is_overdue = true;
            if !self.flights.awaits_completion() {
                self.burst = 0;
            }
        }
        Some(flight)
    }

    /// Opens a frame for control records, unless one is open. Tells whether one is now.
    fn open_for_control(&mut self, io: &mut Io<'_>) -> bool {
        if self.limit < self.len + LEAST_FRAME {
            self.post(io, false);
        }
        self.is_open()
            || !self.is_muted
                && self.flow.may_send_control()
                && (io.send_room() != 0 || self.wait_for_completion())
                && self.open(LEAST_FRAME)
    }

    /// Posts the control records that are due, and uses up the receives that the peer wants back.
    #[inline]
    pub(super) fn post_control(&mut self, io: &mut Io<'_>) {
        while (self.flow.is_due() || self.flow.credits.is_next_unwanted()) && self.open_for_control(io) {
            self.put_control(0);
            self.post_open(io, false);
        }
    }

    /// Posts all that must not wait. Every change to the connection ends with this.
    #[inline]
    pub(super) fn flush(&mut self, io: &mut Io<'_>) {
        let needs_proof = !self.flights.is_confirmable(self.awaited);
        self.flow.owes_ping |= needs_proof && !self.flights.completes_on_delivery();
        self.post_control(io);
        // Unsignalled requests complete only with a later one that is signalled, if need be an empty frame.
        let is_stuck = self.is_blocked && !self.flights.awaits_completion() && !self.flights.is_empty();
        if (is_stuck || needs_proof && self.flights.completes_on_delivery()) && self.open_for_control(io) {
            self.put_control(0);
            self.post_open(io, true);
        } else if self.is_overdue || self.burst <= BURST || !self.flights.awaits_completion() {
            self.post(io, false);
        }
    }

    /// Forgets that anything waits, before all that waits tries again.
    #[inline]
    pub(super) fn unblock(&mut self) {
        self.is_blocked = false;
    }

    /// Gives up its memory, for a connection that has ended.
    pub(super) fn on_end(&mut self, io: &mut Io<'_>) {
        self.limit = 0;
        self.len = 0;
        io.wakeups().recycle(self.buffer.take());
        self.frames.clear(io.wakeups());
    }
}
