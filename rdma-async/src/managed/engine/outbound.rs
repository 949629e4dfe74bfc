//! Messages and a stream's bytes, in the order in which they are announced.
//!
//! A message *waits* until it gets a message credit, and can be withdrawn until then. After that it is
//! *committed*: it will arrive, unless the connection fails. Neither stage holds any locked memory of ours. The
//! engine moves messages on by itself, so a future that is never polled again holds up nobody.

use std::collections::VecDeque;
use std::mem;

use rdma_core_safe::Error;

use super::bodies::{Announcement, Bodies};
use super::framer::{Framer, Receipt};
use super::host::{Host, Memory, Returned, Settings, Topic};
use super::line::Mark;
use super::spare::Spare;
use crate::lists::{List, Lists, Position};
use crate::managed::protocol::{Class, Frame, HEADER_LEN};

/// The most bytes that a stream's writer may be ahead of the wire.
const STREAM_BACKLOG: usize = 4 << 20;

struct Entry<Long> {
    /// What the host knows the send by. A stream's bytes have nobody to tell.
    id: Option<usize>,
    contents: Contents<Long>,
    immediate: Option<u32>,
    /// The program's one-sided operations that were started before it, which it must not pass.
    after: Mark,
}

enum Contents<Long> {
    Small(Vec<u8>),
    /// One frame's worth of a stream.
    Chunk(Vec<u8>),
    Long(Long),
}

pub(super) struct Outbound<M: Memory> {
    pub(super) bodies: Bodies<M>,
    /// A long message waits with its source and length.
    waiting: Lists<Entry<(M::Source, usize)>>,
    line: List,
    /// A long message is committed with its key in `bodies`.
    committed: VecDeque<Entry<usize>>,
    /// How many more of those may hold a credit. It bounds them if the peer returns credits too early.
    room: usize,
    /// The newest bytes of a stream, which come after every entry, and the mark that they must not pass.
    gathered: (Vec<u8>, Mark),
    /// The bytes of a stream that are gathered or in an entry.
    stream_len: usize,
    /// How many short chunks have been sent and have not completed.
    short_chunks: usize,
    chunk_len: usize,
    spare: Spare,
    is_bulk: bool,
    carries_immediates: bool,
    /// Whether anything has gone on the wire since this was last cleared.
    pub(super) has_moved: bool,
}

impl<M: Memory> Outbound<M> {
    pub(super) fn new(settings: &Settings) -> Self {
        // With its header, a frame then fills a whole number of packets.
        let payload_len = settings.own.small_len.min(settings.peer.small_len) as usize - HEADER_LEN;
        Self {
            bodies: Bodies::new(settings, payload_len),
            waiting: Lists::default(),
            line: List::default(),
            committed: VecDeque::new(),
            room: settings.own.windows_with(&settings.peer)[Class::Message as usize].into(),
            gathered: Default::default(),
            stream_len: 0,
            short_chunks: 0,
            chunk_len: payload_len.min(settings.small_len()),
            spare: Spare::default(),
            is_bulk: settings.is_bulk(),
            carries_immediates: settings.carries_immediates,
            has_moved: false,
        }
    }

    /// Whether anything has yet to be announced.
    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.line.is_empty() || !self.committed.is_empty() || !self.gathered.0.is_empty()
    }

    /// Whether `flush` could do anything. A stream that only gathers makes no call.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        !self.line.is_empty()
            || !self.committed.is_empty()
            || self.bodies.is_due()
            || !self.gathered.0.is_empty() && self.short_chunks == 0
    }

    /// Whether all has been put on the wire, and the peer has every long message.
    pub(super) fn is_empty(&self) -> bool {
        !self.has_backlog() && !self.bodies.has_undelivered()
    }

    pub(super) fn waiting(&self) -> usize {
        self.waiting.len() + self.committed.len()
    }

    /// Commits a small message, unless it would have to wait. `after` is `None` if it has nothing to stay behind.
    #[inline]
    pub(super) fn try_send(
        &mut self,
        (host, framer): (&mut impl Host<M>, &mut Framer),
        payload: &[u8],
        immediate: Option<u32>,
        after: Option<Mark>,
    ) -> bool {
        if !self.gathered.0.is_empty() {
            self.seal();
            self.commit(host, framer);
        }
        if !self.line.is_empty() || self.room == 0 || !framer.credits.spend(Class::Message) {
            return false;
        }
        let is_next = self.committed.is_empty() && after.is_none();
        if is_next
            && (self.carries_immediates || immediate.is_none())
            && framer.can_send(host, &Frame::Message, payload.len())
        {
            framer.send(host, (Frame::Message, payload), immediate, None);
        } else {
            let (contents, after) = (Contents::Small(self.spare.copy_of(payload)), after.unwrap_or_default());
            self.committed.push_back(Entry { id: None, contents, immediate, after });
            self.room -= 1;
        }
        true
    }

    pub(super) fn queue_small(
        &mut self,
        id: usize,
        payload: &[u8],
        immediate: Option<u32>,
        after: Mark,
    ) -> Position {
        let contents = Contents::Small(self.spare.copy_of(payload));
        self.queue(Entry { id: Some(id), contents, immediate, after })
    }

    /// With no `id`, it is a part of a stream.
    pub(super) fn queue_long(
        &mut self,
        id: Option<usize>,
        (source, len): (M::Source, usize),
        immediate: Option<u32>,
        after: Mark,
    ) -> Position {
        self.stream_len += if id.is_none() { len } else { 0 };
        self.queue(Entry { id, contents: Contents::Long((source, len)), immediate, after })
    }

    fn queue(&mut self, entry: Entry<(M::Source, usize)>) -> Position {
        self.seal();
        self.waiting.push_back(&mut self.line, entry)
    }

    /// Fails a message with `error` if it is still waiting.
    pub(super) fn withdraw(&mut self, host: &mut impl Host<M>, position: Position, error: &Error) {
        if let Some(entry) = self.waiting.remove(&mut self.line, position) {
            Self::refuse(host, entry, error);
        }
    }

    fn refuse(host: &mut impl Host<M>, entry: Entry<(M::Source, usize)>, error: &Error) {
        let memory = match entry.contents {
            Contents::Small(_) | Contents::Chunk(_) => Returned::Nothing,
            Contents::Long((source, _)) => Returned::Source(source),
        };
        host.finish(entry.id, Err(error.clone()), memory);
    }

    /// How many more bytes of a stream it takes now.
    #[inline]
    pub(super) fn stream_room(&self) -> usize {
        STREAM_BACKLOG.saturating_sub(self.stream_len + self.bodies.stream_len())
    }

    #[inline]
    pub(super) fn gather(&mut self, mut bytes: &[u8], after: Mark) {
        self.stream_len += bytes.len();
        while !bytes.is_empty() {
            let (head, rest) = bytes.split_at(bytes.len().min(self.chunk_len - self.gathered.0.len()));
            self.gathered.0.extend_from_slice(head);
            (self.gathered.1, bytes) = (after, rest);
            if self.gathered.0.len() == self.chunk_len {
                self.seal();
            }
        }
    }

    /// Stops gathering into the newest chunk, so that it goes in its turn.
    pub(super) fn seal(&mut self) {
        if !self.gathered.0.is_empty() {
            let contents = Contents::Chunk(mem::replace(&mut self.gathered.0, self.spare.take()));
            let entry = Entry { id: None, contents, immediate: None, after: self.gathered.1 };
            self.waiting.push_back(&mut self.line, entry);
        }
    }

    pub(super) fn on_short_chunk_sent(&mut self) {
        self.short_chunks -= 1;
    }

    /// Sends all that can go. `has_posted` tells whether the operations before a mark are on the wire.
    pub(super) fn flush(
        &mut self,
        host: &mut impl Host<M>,
        framer: &mut Framer,
        has_posted: impl Fn(Mark) -> bool,
    ) {
        loop {
            // Bodies come first. They are of earlier messages, and hold the peer's memory meanwhile.
            self.has_moved |= self.bodies.flush(host, framer);
            // Nagle's rule, with Minshall's change: one short chunk may be in flight, and full ones always go.
            if self.short_chunks == 0 && self.line.is_empty() && self.committed.is_empty() {
                self.seal();
            }
            self.commit(host, framer);
            if self.committed.front().is_none_or(|next| !has_posted(next.after))
                || !self.announce(host, framer)
            {
                return;
            }
            self.has_moved = true;
        }
    }

    /// Whether it needs a message credit. With the bulk extension, only bytes limit a stream.
    fn is_message<Long>(&self, contents: &Contents<Long>) -> bool {
        !(self.is_bulk && matches!(contents, Contents::Chunk(_)))
    }

    fn commit(&mut self, host: &mut impl Host<M>, framer: &mut Framer) {
        while let Some(next) = self.waiting.front(&self.line) {
            if self.is_message(&next.contents) {
                let fits =
                    self.room != 0 && (self.bodies.has_room() || !matches!(next.contents, Contents::Long(_)));
                if !fits || !framer.credits.spend(Class::Message) {
                    return;
                }
                self.room -= 1;
            }
            let Entry { id, contents, immediate, after } =
                self.waiting.pop_front(&mut self.line).expect("it was just seen");
            let contents = match contents {
                Contents::Small(bytes) => {
                    host.finish(id, Ok(()), Returned::Nothing);
                    Contents::Small(bytes)
                }
                Contents::Chunk(bytes) => Contents::Chunk(bytes),
                Contents::Long((source, len)) => {
                    self.stream_len -= if id.is_none() { len } else { 0 };
                    Contents::Long(self.bodies.insert(id, source, len))
                }
            };
            self.committed.push_back(Entry { id: None, contents, immediate, after });
        }
    }

    /// Sends a frame for the oldest committed entry, and tells whether it could.
    fn announce(&mut self, host: &mut impl Host<M>, framer: &mut Framer) -> bool {
        let entry = &mut self.committed[0];
        if let Some(frame) = entry.immediate.filter(|_| !self.carries_immediates).map(Frame::Immediate) {
            let can_send = framer.can_send(host, &frame, 0);
            if can_send {
                framer.send(host, (frame, &[]), None, None);
                entry.immediate = None;
            }
            return can_send;
        }
        let (frame, payload, receipt) = match &entry.contents {
            Contents::Small(bytes) => (Frame::Message, &bytes[..], None),
            Contents::Chunk(bytes) if self.is_bulk && !self.bodies.admits_bytes(bytes.len()) => return false,
            Contents::Chunk(bytes) => {
                let frame = if self.is_bulk { Frame::Bytes } else { Frame::Message };
                (frame, &bytes[..], (bytes.len() < self.chunk_len).then_some(Receipt::Gathering))
            }
            &Contents::Long(body) => match self.bodies.announcement(host, body) {
                Announcement::Ready(frame) => (frame, &[][..], None),
                Announcement::Pending => return false,
                Announcement::Failed => {
                    framer.credits.refund(Class::Message);
                    self.pop_committed(host);
                    return true;
                }
            },
        };
        if !framer.can_send(host, &frame, payload.len()) {
            return false;
        }
        framer.send(host, (frame, payload), entry.immediate, receipt);
        self.short_chunks += usize::from(receipt.is_some());
        match (frame, &entry.contents) {
            (Frame::Bytes, _) => self.bodies.charge(payload.len()),
            (Frame::Start(_), &Contents::Long(body)) => self.bodies.on_started(body),
            _ => {}
        }
        self.pop_committed(host);
        true
    }

    fn pop_committed(&mut self, host: &mut impl Host<M>) {
        let Some(Entry { contents, .. }) = self.committed.pop_front() else { return };
        self.room += usize::from(self.is_message(&contents));
        match contents {
            Contents::Small(bytes) => self.spare.put(bytes),
            Contents::Chunk(bytes) => {
                // A writer is woken for half the backlog, and not for each chunk.
                let was_tight = self.stream_room() < STREAM_BACKLOG / 2;
                self.stream_len -= bytes.len();
                self.spare.put(bytes);
                if was_tight && self.stream_room() >= STREAM_BACKLOG / 2 {
                    host.wake(Topic::Send);
                }
            }
            Contents::Long(body) => self.bodies.release(host, body),
        }
    }

    /// Frees the memory that was kept for reuse.
    pub(super) fn shrink(&mut self) {
        self.spare = Spare::default();
        self.committed.shrink_to_fit();
        self.gathered.0.shrink_to_fit();
        if self.line.is_empty() {
            self.waiting.shrink();
        }
    }

    pub(super) fn fail(&mut self, host: &mut impl Host<M>, error: &Error) {
        self.bodies.fail(host, error);
        self.seal();
        while !self.committed.is_empty() {
            self.pop_committed(host);
        }
        while let Some(entry) = self.waiting.pop_front(&mut self.line) {
            Self::refuse(host, entry, error);
        }
    }
}
