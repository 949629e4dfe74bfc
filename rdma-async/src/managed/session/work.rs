//! One thing that the program has started, and posting its next pieces.

use rdma_core_safe::internal::{BufferExt, RequestExt};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Buffer, Failed, Operation, RemoteRegion, Result};

use super::flights::Flight;
use super::framer::{Framer, Outgoing, cut};
use super::frames::Supply;
use super::memory::Memory;
use crate::driver::{Io, Key, Request};
use crate::managed::engine::PACKED;
use crate::managed::wire::{Record, SLACK};

/// What a message that goes in place needs in the frame before it: an Immediate, a Start and a Direct.
const ANNOUNCEMENT_LEN: usize = 3 * Record::HEAD_LEN;

pub(super) enum Task {
    Message(Outgoing, Memory),
    /// Bytes of a stream, from the start of the selection.
    Stream(Buffer),
    /// A WRITE or a READ.
    OneSided(OneSided),
    /// With the buffer that gets its result.
    Atomic(Request<'static>, Buffer),
    /// Its entry has the batch.
    Batch(Operation),
    Barrier,
    Finish,
    Close,
}

pub(super) struct OneSided {
    pub(super) verb: Operation,
    pub(super) memory: Memory,
    /// The part of the peer's memory that has yet to be posted.
    pub(super) remote: RemoteRegion,
}

/// The posting of one work's pieces. Each method tells whether all of them are posted now.
pub(super) struct Poster<'a, 'b> {
    pub(super) io: &'a mut Io<'b>,
    pub(super) framer: &'a mut Framer,
    /// The work's number.
    pub(super) number: usize,
    /// How many flights this has added.
    pub(super) flights: usize,
}

impl Poster<'_, '_> {
    fn post(&mut self, request: &mut Request<'_>, flight: Flight) -> Result<(), Failed<Option<Buffer>>> {
        let flight = Flight { len: request.payload_len(), work: Some(self.number), ..flight };
        self.framer.flights.post(self.io, request, flight)?;
        self.flights += 1;
        Ok(())
    }

    /// Posts the next piece of memory that is used in place.
    fn post_in_place(
        &mut self,
        memory: &mut Memory,
        verb: Operation,
        remote: RemoteRegion,
        flight: Flight,
    ) -> Result<()> {
        let posted = self.post(&mut memory.next_piece(verb, flight.len, remote), flight);
        posted.map_err(|refused| {
            let (error, piece) = refused.into_parts();
            memory.on_refused(self.io.wakeups(), piece);
            error
        })
    }

    /// Posts a request whose buffer is one of the connection's frames.
    fn post_in_frame(&mut self, mut request: Request<'_>) -> Result<()> {
        let flight = Flight { has_frame: true, is_signalled: true, ..Flight::default() };
        self.post(&mut request, flight).map_err(|refused| {
            let (error, frame) = refused.into_parts();
            self.framer.frames.give_back(self.io.wakeups(), frame);
            error
        })
    }

    /// Whether a request of this kind may be posted now.
    fn may_post(&mut self, verb: Operation, len: usize) -> bool {
        self.framer.make_way(self.io, 1) && (self.io.admits(verb, len) || self.framer.wait_for_completion())
    }

    pub(super) fn message(&mut self, message: &mut Outgoing, memory: &mut Memory) -> Result<bool> {
        while let Some((bytes, offset)) = memory.next_to_copy() {
            let before = message.posted;
            let has_company = self.io.line_len() > 1 || before + bytes.len() < message.len;
            let is_whole = self.framer.put_message(self.io, message, bytes, has_company);
            *offset += message.posted - before;
            if is_whole || bytes.is_empty() || message.posted - before < bytes.len() {
                return Ok(is_whole);
            }
        }
        while message.posted < message.len {
            let is_admitted = message.has_begun || self.framer.flow.windows.admits_message(message.len);
            let Some(mut left) = is_admitted.then(|| self.announce(message)).flatten() else {
                return Ok(false);
            };
            message.posted += left;
            let longest = self.framer.flights.pace.piece() + SLACK;
            while left != 0 {
                let len = cut(left, self.framer.flow.credits.next_len().min(longest));
                left -= len;
                let flight = Flight {
                    len,
                    send: self.framer.spend_on_direct(),
                    is_signalled: left == 0,
                    ..Flight::default()
                };
                self.post_in_place(memory, Operation::Send, RemoteRegion::default(), flight)?;
            }
        }
        Ok(true)
    }

    /// Posts a Direct for as many of a message's next bytes as can follow it at once, and returns that number.
    fn announce(&mut self, message: &mut Outgoing) -> Option<usize> {
        let framer = &mut *self.framer;
        framer.post_control(self.io);
        if !framer.make_way(self.io, 2) || framer.flow.credits.for_data() < 2 {
            return None;
        }
        // Nothing can be packed behind a Direct, so its frame needs no buffer.
        framer.end_burst();
        framer.room(self.io, ANNOUNCEMENT_LEN, ANNOUNCEMENT_LEN, false)?;
        let sends = framer.flow.credits.for_data().min(self.io.send_room() - 1);
        let pace = &framer.flights.pace;
        let mut len = 0;
        for receive in framer.flow.credits.lens().take(sends) {
            if len < pace.room() {
                len += cut(message.len - message.posted - len, receive.min(pace.piece() + SLACK));
            }
        }
        if !message.has_begun {
            framer.begin(message, None);
        }
        framer.put(Record::Direct(len as u32));
        framer.post(self.io, false);
        Some(len)
    }

    pub(super) fn one_sided(&mut self, OneSided { verb, memory, remote }: &mut OneSided) -> Result<bool> {
        loop {
            let left = remote.len() as usize;
            let len = if memory.is_indivisible() { left } else { left.min(self.framer.flights.pace.piece()) };
            if !self.may_post(*verb, len) {
                return Ok(false);
            }
            let len = match memory.next_to_copy() {
                Some((bytes, offset)) => {
                    let Some(len) = self.copy_piece(*verb, &bytes[..len.min(bytes.len())], *remote)? else {
                        return Ok(false);
                    };
                    // A READ's bytes are copied when they have come.
                    *offset += if *verb == Operation::Write { len } else { 0 };
                    len
                }
                None => {
                    self.post_in_place(
                        memory,
                        *verb,
                        *remote,
                        Flight { len, is_signalled: true, ..Flight::default() },
                    )?;
                    len
                }
            };
            *remote = remote.slice(len as u64..).expect("it has that many");
            if remote.is_empty() {
                return Ok(true);
            }
        }
    }

    /// Posts a WRITE of the first of these bytes, or a READ of as many. Returns how many, unless it has no buffer.
    fn copy_piece(&mut self, verb: Operation, bytes: &[u8], remote: RemoteRegion) -> Result<Option<usize>> {
        type Typed<'a> = rdma_core_safe::Request<'a, Rc>;
        let inline_len = self.framer.inline_len();
        let is_short_of_memory = self.framer.frames.supply == Supply::Refused && inline_len != 0;
        if verb == Operation::Write && (bytes.len() <= inline_len || is_short_of_memory) {
            let bytes = &bytes[..bytes.len().min(inline_len)];
            let flight = Flight { is_signalled: true, ..Flight::default() };
            self.post(&mut Typed::write(bytes, remote).erase_transport(), flight)?;
            return Ok(Some(bytes.len()));
        }
        let Some(mut frame) = self.take_frame(bytes.len()) else { return Ok(None) };
        let len = cut(bytes.len(), frame.capacity());
        let piece = frame.select_to_overwrite(len);
        let request = if verb == Operation::Write {
            piece.copy_from_slice(&bytes[..len]);
            Typed::write(frame, remote)
        } else {
            Typed::read(frame, remote)
        };
        self.post_in_frame(request.erase_transport()).map(|()| Some(len))
    }

    fn take_frame(&mut self, len: usize) -> Option<Buffer> {
        let frame = self.framer.frames.take(len.min(PACKED), 0);
        if frame.is_none() {
            self.framer.wait_for_completion();
        }
        frame
    }

    pub(super) fn atomic(&mut self, request: &mut Request<'static>) -> Result<bool> {
        let frame = if self.may_post(request.operation(), 8) { self.take_frame(8) } else { None };
        let Some(mut frame) = frame else { return Ok(false) };
        frame.select_to_overwrite(8);
        request.replace_buffer(frame);
        self.post_in_frame(request.take_owned()).map(|()| true)
    }

    pub(super) fn batch(&mut self, key: Key) -> Result<bool> {
        while self.io.batch(key).is_some_and(|batch| batch.remaining() != 0) {
            if !self.framer.make_way(self.io, 1) {
                return Ok(false);
            }
            let Some((pieces, len)) = self.io.post_pieces(key, self.framer.flights.pace.piece())? else {
                return Ok(self.framer.wait_for_completion());
            };
            self.framer.flights.on_chain(Flight {
                len,
                pieces,
                work: Some(self.number),
                ..Flight::default()
            });
            self.flights += 1;
        }
        Ok(true)
    }
}
