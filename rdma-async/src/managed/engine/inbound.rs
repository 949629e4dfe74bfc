//! Messages and a stream's bytes, from their announcement until the program takes them.
//!
//! Every payload is copied out of its receive at once, so no receive ever waits for the program. It goes to an
//! idle registered buffer if there is one, and otherwise to the heap, from where a reader has it moved later.

use std::collections::VecDeque;
use std::mem;
use std::time::Instant;

use rdma_core_safe::{Error, ErrorKind, RemoteRegion, Result};

use super::host::{Host, Job, Memory, Outlook, Returned, Settings, Shortage, Topic};
use super::item::{Contents, Item, Kind, Storage};
use super::pieces::{Piece, Pieces};
use super::retry::{GRACE, Retry};
use super::spare::Spare;
use super::window::ByteWindow;
use crate::managed::protocol::{Frame, MAX_UNFETCHED, violation};

/// The most bytes of a stream that are joined into one item.
const JOINED: usize = 64 << 10;

/// Items are known by their numbers, which count up from the first of the connection.
pub(super) struct Inbound<M: Memory> {
    items: VecDeque<Item<M::Buffer>>,
    first: u64,
    /// Those whose bodies are not wholly offered, oldest first.
    started: VecDeque<u64>,
    pieces: Pieces,
    pub(super) window: ByteWindow,
    /// The message credits that have come free.
    pub(super) freed_credits: u16,
    /// Getting a buffer for the next piece, and for the message that a reader wants.
    destination: Retry,
    conversion: Retry,
    /// Posting a READ again. On some devices that takes locked memory too.
    reposting: Retry,
    /// The long body that holds a buffer and waits for the peer: its number, how far it had got, and since when.
    stall: Option<(u64, usize, Instant)>,
    /// Whether a reader has found nothing since the last message or error was taken.
    is_wanted: bool,
    shortage: Option<Error>,
    spare: Spare,
    settings: Settings,
}

impl<M: Memory> Inbound<M> {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            items: VecDeque::new(),
            first: 0,
            started: VecDeque::new(),
            pieces: Pieces::default(),
            window: ByteWindow::new(settings),
            freed_credits: 0,
            destination: Retry::default(),
            conversion: Retry::default(),
            reposting: Retry::default(),
            stall: None,
            is_wanted: false,
            shortage: None,
            spare: Spare::default(),
            settings: *settings,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.items.len()
    }

    /// Whether the oldest item has arrived, though a job may have it just now.
    #[inline]
    pub(super) fn is_next_whole(&self) -> bool {
        self.items.front().is_some_and(Item::is_whole)
    }

    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.pieces.has_waiting() || self.report().is_some()
    }

    fn item(&mut self, number: u64) -> &mut Item<M::Buffer> {
        &mut self.items[(number - self.first) as usize]
    }

    fn push(&mut self, item: Item<M::Buffer>) -> u64 {
        self.items.push_back(item);
        self.first + self.items.len() as u64 - 1
    }

    #[inline]
    pub(super) fn on_message(&mut self, host: &mut impl Host<M>, payload: &[u8], immediate: Option<u32>) {
        let contents = match host.idle_buffer(payload.len()) {
            Some(mut buffer) => {
                buffer.copy_from_slice(payload);
                Contents::Pinned(buffer)
            }
            None => Contents::Heap(self.spare.copy_of(payload)),
        };
        self.push(Item::new(Kind::Message, Storage::Here(contents), payload.len(), immediate));
        host.wake(Topic::Receive);
    }

    pub(super) fn on_bytes(&mut self, host: &mut impl Host<M>, payload: &[u8]) -> Result<()> {
        if payload.is_empty() || !self.window.charge_bytes(payload.len()) {
            return Err(violation("its stream does not keep to the byte window"));
        }
        let most = JOINED.min(self.settings.own.max_message_len as usize);
        match self.items.back_mut() {
            Some(Item {
                kind: Kind::Stream,
                storage: Storage::Here(Contents::Heap(bytes)),
                len,
                charge,
                offered,
                ..
            }) if *len + payload.len() <= most => {
                bytes.extend_from_slice(payload);
                (*len, *charge, *offered) = (bytes.len(), bytes.len(), bytes.len());
            }
            _ => {
                let storage = Storage::Here(Contents::Heap(self.spare.copy_of(payload)));
                self.push(Item {
                    charge: payload.len(),
                    ..Item::new(Kind::Stream, storage, payload.len(), None)
                });
            }
        }
        host.wake(Topic::Receive);
        Ok(())
    }

    /// Takes a first-release peer's announcement, which is of a message in one piece.
    pub(super) fn on_large(&mut self, region: RemoteRegion, immediate: Option<u32>) {
        let len = region.len() as usize;
        let item = Item::new(Kind::Message, Storage::Missing, len, immediate);
        let number = self.push(Item { offered: len, unfetched_pieces: 1, ..item });
        self.pieces.push(Piece { number, offset: 0, region });
    }

    pub(super) fn on_start(&mut self, len: usize, immediate: Option<u32>) -> Result<()> {
        if len == 0 {
            return Err(violation("it started an empty body"));
        }
        let number = self.push(Item::new(Kind::Message, Storage::Missing, len, immediate));
        self.started.push_back(number);
        Ok(())
    }

    /// Accounts for the next `len` bytes of the oldest body, and returns its number and their offset.
    fn offer(&mut self, len: u64) -> Result<(u64, usize)> {
        let number = *self.started.front().ok_or_else(|| violation("it sent a body of no message"))?;
        let item = &mut self.items[(number - self.first) as usize];
        let (offset, whole) = (item.offered, item.len);
        if len == 0 || len > (whole - offset) as u64 {
            return Err(violation("a body does not have its message's length"));
        }
        if offset == 0 && !self.window.charge_body(whole) {
            return Err(violation("its message does not keep to the byte window"));
        }
        (item.offered, item.charge) = (offset + len as usize, whole);
        self.started.pop_front_if(|_| offset + len as usize == whole);
        Ok((number, offset))
    }

    pub(super) fn on_part(&mut self, host: &mut impl Host<M>, payload: &[u8]) -> Result<()> {
        // This is checked first, so that a refused part cannot leave its message looking whole.
        if self.started.front().copied().is_some_and(|number| self.item(number).unfetched_pieces != 0) {
            return Err(violation("it sent a part before its pieces were fetched"));
        }
        let (number, offset) = self.offer(payload.len() as u64)?;
        if offset == 0 {
            let len = self.item(number).len;
            let contents =
                host.idle_buffer(len).map_or_else(|| Contents::Heap(self.spare.take()), Contents::Pinned);
            self.item(number).storage = Storage::Here(contents);
        }
        let item = self.item(number);
        match &mut item.storage {
            Storage::Here(Contents::Pinned(buffer)) => {
                buffer[offset..][..payload.len()].copy_from_slice(payload)
            }
            Storage::Here(Contents::Heap(bytes)) => {
                bytes.reserve_exact(item.len - offset);
                bytes.extend_from_slice(payload);
            }
            _ => unreachable!("an unfinished body is away only while it has unfetched pieces"),
        }
        if item.is_whole() {
            host.wake(Topic::Receive);
        }
        Ok(())
    }

    pub(super) fn on_piece(&mut self, region: RemoteRegion) -> Result<()> {
        let next = self.started.front().copied().map(|number| &self.item(number).storage);
        let has_heap = matches!(next, Some(Storage::Here(Contents::Heap(_))));
        if has_heap || self.pieces.len() == MAX_UNFETCHED {
            return Err(violation("it offered a piece after a part, or too many pieces"));
        }
        let (number, offset) = self.offer(region.len())?;
        self.item(number).unfetched_pieces += 1;
        self.pieces.push(Piece { number, offset, region });
        Ok(())
    }

    pub(super) fn on_abort(&mut self, host: &mut impl Host<M>) -> Result<()> {
        let number = self.started.pop_front().filter(|&number| self.item(number).offered == 0);
        self.item(number.ok_or_else(|| violation("it withdrew a message that it cannot withdraw"))?).kind =
            Kind::Aborted;
        self.skip_aborted();
        host.wake(Topic::Receive);
        Ok(())
    }

    #[inline]
    fn skip_aborted(&mut self) {
        while self.items.pop_front_if(|item| item.kind == Kind::Aborted).is_some() {
            (self.first, self.freed_credits) = (self.first + 1, self.freed_credits + 1);
        }
    }

    /// The READ of the next piece, with its length, if that can start now.
    pub(super) fn next_fetch(&mut self, host: &mut impl Host<M>) -> Option<(M::Work, usize)> {
        let (place, Piece { number, offset, region }) =
            self.pieces.next().filter(|_| !self.reposting.is_paused())?;
        let item = &mut self.items[(number - self.first) as usize];
        let len = item.len;
        // A first-release peer announces whatever it likes, so here it is the receiver that keeps to the window.
        if item.charge != len {
            item.charge = Some(len).filter(|&len| self.window.charge_body(len))?;
        }
        let buffer = match self.item(number).take_contents() {
            Some(Contents::Pinned(buffer)) => buffer,
            _ if matches!(self.item(number).storage, Storage::Away) => return None,
            _ => {
                let buffer = host.idle_buffer(len);
                if buffer.is_none() && self.destination.start() {
                    self.item(number).storage = Storage::Away;
                    host.start(Job::Allocate { number, len, contents: None });
                }
                let buffer = buffer?;
                self.item(number).storage = Storage::Away;
                self.destination.reset();
                self.shortage.take_if(|_| number == self.first);
                buffer
            }
        };
        self.pieces.start(place);
        Some((M::fetch(buffer, offset, region), region.len() as usize))
    }

    pub(super) fn on_read(&mut self, len: usize) {
        self.window.on_read(len);
        self.pieces.advance(len);
        self.reposting.reset();
    }

    /// Takes back the buffer of the oldest READ, which has filled its piece. Returns the count for a `Fetched`.
    pub(super) fn on_fetched(&mut self, host: &mut impl Host<M>, buffer: M::Buffer) -> u32 {
        let (number, count) = self.pieces.end(true);
        let item = self.item(number);
        (item.storage, item.unfetched_pieces) =
            (Storage::Here(Contents::Pinned(buffer)), item.unfetched_pieces - 1);
        if item.is_whole() {
            self.shortage.take_if(|_| number == self.first);
            host.wake(Topic::Receive);
        }
        count
    }

    /// Takes back the buffer of the oldest READ, which could not be posted for lack of memory.
    pub(super) fn on_fetch_refused(&mut self, host: &mut impl Host<M>, buffer: M::Buffer, error: Error) {
        let (number, _) = self.pieces.end(false);
        self.item(number).storage = Storage::Here(Contents::Pinned(buffer));
        if self.reposting.fail(host, Outlook::Stalled, GRACE) && number == self.first && self.is_wanted {
            self.shortage = Some(error);
            host.wake(Topic::Receive);
        }
    }

    pub(super) fn on_allocated(
        &mut self,
        host: &mut impl Host<M>,
        number: u64,
        buffer: Result<M::Buffer, Shortage>,
        contents: Option<Vec<u8>>,
    ) {
        let (is_first, is_conversion) = (number == self.first, contents.is_some());
        let retry = if is_conversion { &mut self.conversion } else { &mut self.destination };
        let storage = match buffer {
            Ok(buffer) => {
                retry.reset();
                self.shortage.take_if(|_| is_first);
                contents.into_iter().for_each(|bytes| self.spare.put(bytes));
                Storage::Here(Contents::Pinned(buffer))
            }
            Err(Shortage { error, outlook }) => {
                if retry.fail(host, outlook, GRACE) && is_first && self.is_wanted {
                    self.shortage = Some(error);
                }
                contents.map_or(Storage::Missing, |bytes| Storage::Here(Contents::Heap(bytes)))
            }
        };
        self.item(number).storage = storage;
        if is_conversion || self.shortage.is_some() {
            host.wake(Topic::Receive);
        }
    }

    /// Takes the next message, which is always in registered memory. An error leaves it for the next call.
    #[inline]
    pub(super) fn take_message(
        &mut self,
        host: &mut impl Host<M>,
    ) -> Option<Result<(M::Buffer, Option<u32>)>> {
        let contents = self.items.front_mut().filter(|item| item.is_whole()).and_then(Item::take_contents);
        let buffer = match contents {
            Some(Contents::Pinned(buffer)) => Some(buffer),
            Some(Contents::Heap(bytes)) => self.convert(host, bytes),
            None => None,
        };
        let Some(buffer) = buffer else { return self.find_nothing() };
        let (charge, immediate) = self.pop(host);
        self.window.free(charge);
        Some(Ok((buffer, immediate)))
    }

    /// Moves the oldest item's bytes to a buffer, or starts to.
    fn convert(&mut self, host: &mut impl Host<M>, bytes: Vec<u8>) -> Option<M::Buffer> {
        // A long copy would hold the lock for too long.
        if let Some(mut buffer) =
            (bytes.len() <= self.settings.eager_len).then(|| host.idle_buffer(bytes.len())).flatten()
        {
            buffer.copy_from_slice(&bytes);
            self.spare.put(bytes);
            return Some(buffer);
        }
        if !self.is_wanted {
            self.conversion.hurry();
        }
        match self.shortage.is_none() && self.conversion.start() {
            true => host.start(Job::Allocate { number: self.first, len: bytes.len(), contents: Some(bytes) }),
            false => self.items[0].storage = Storage::Here(Contents::Heap(bytes)),
        }
        None
    }

    /// Takes the next item as it is, for a stream. Its bytes count as unread until they are consumed.
    #[inline]
    pub(super) fn take_bytes(&mut self, host: &mut impl Host<M>) -> Option<Result<Contents<M::Buffer>>> {
        let contents = self.items.front_mut().filter(|item| item.is_whole()).and_then(Item::take_contents);
        let Some(contents) = contents else { return self.find_nothing() };
        let (charge, _) = self.pop(host);
        self.window.pass_to_reader(charge);
        Some(Ok(contents))
    }

    #[inline]
    fn find_nothing<T>(&mut self) -> Option<Result<T>> {
        // A new reader gets a new attempt, and the whole grace.
        if !mem::replace(&mut self.is_wanted, self.shortage.is_none()) && self.pieces.has_waiting() {
            self.destination.hurry();
            self.reposting.hurry();
        }
        self.shortage.take().map(Err)
    }

    /// Removes the oldest item, and returns its charge and immediate.
    #[inline]
    fn pop(&mut self, host: &mut impl Host<M>) -> (usize, Option<u32>) {
        let Item { kind, charge, immediate, .. } = self.items.pop_front().expect("it was just taken from");
        self.freed_credits += u16::from(kind == Kind::Message);
        (self.first, self.is_wanted, self.shortage) = (self.first + 1, false, None);
        self.skip_aborted();
        if self.is_next_whole() {
            host.wake(Topic::Receive);
        }
        (charge, immediate)
    }

    pub(super) fn recycle(&mut self, bytes: Vec<u8>) {
        self.spare.put(bytes);
    }

    /// The number and length of the next body, unless it has begun.
    fn unbegun(&self) -> Option<(u64, usize)> {
        let number = *self.started.front()?;
        let item = &self.items[(number - self.first) as usize];
        (item.offered == 0).then_some((number, item.len))
    }

    /// The `Progress` that is due, if one is.
    #[inline]
    pub(super) fn report(&self) -> Option<Frame> {
        self.window.report(|| self.unbegun())
    }

    pub(super) fn on_reported(&mut self, consumed: u32, read: u32) {
        self.window.on_reported(consumed, read, self.unbegun());
    }

    pub(super) fn tick(&mut self, host: &mut impl Host<M>, now: Instant) {
        self.destination.tick(host, now);
        self.reposting.tick(host, now);
        if self.conversion.tick(host, now) {
            host.wake(Topic::Receive);
        }
    }

    /// Whether a long body holds a buffer and waits for the peer. It fails once that has lasted the whole timeout,
    /// since the buffer is memory that other connections may be waiting for.
    pub(super) fn check_stall(&mut self, now: Instant) -> Result<bool> {
        let waiting =
            self.started.front().map(|&number| (number, &self.items[(number - self.first) as usize])).filter(
                |(_, item)| {
                    let is_pinned = matches!(item.storage, Storage::Here(Contents::Pinned(_)));
                    is_pinned && item.unfetched_pieces == 0 && item.len > self.settings.eager_len
                },
            );
        self.stall = waiting.map(|(number, item)| {
            self.stall.filter(|old| (old.0, old.1) == (number, item.offered)).unwrap_or((
                number,
                item.offered,
                now,
            ))
        });
        if self.stall.is_some_and(|(.., since)| now - since >= self.settings.timeout) {
            let message =
                format_args!("the peer has sent no more of its message for {:?}", self.settings.timeout);
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        Ok(self.stall.is_some())
    }

    /// Moves the messages that were already unread at the last call out of locked memory. Returns whether any
    /// are left there.
    pub(super) fn unpin_stale(&mut self, host: &mut impl Host<M>) -> bool {
        let (mut stale, mut has_fresh) = (Vec::new(), false);
        for (number, item) in (self.first..).zip(&mut self.items) {
            if item.is_whole() && matches!(item.storage, Storage::Here(Contents::Pinned(_))) {
                // The mark is cleared, so that a reader who has it moved back gets a whole period to take it.
                item.is_stale = !item.is_stale;
                has_fresh |= item.is_stale;
                if let Some(Contents::Pinned(buffer)) =
                    (!item.is_stale).then(|| item.take_contents()).flatten()
                {
                    stale.push((number, buffer));
                }
            }
        }
        if !stale.is_empty() {
            host.start(Job::Unpin(stale));
        }
        has_fresh
    }

    pub(super) fn on_unpinned(&mut self, host: &mut impl Host<M>, items: Vec<(u64, Vec<u8>)>) {
        for (number, bytes) in items {
            self.item(number).storage = Storage::Here(Contents::Heap(bytes));
        }
        host.wake(Topic::Receive);
    }

    /// Frees the memory that was kept for reuse.
    pub(super) fn shrink(&mut self) {
        self.spare = Spare::default();
        self.items.shrink_to_fit();
    }

    /// Gives up the buffers of messages that will now never be whole.
    pub(super) fn fail(&mut self, host: &mut impl Host<M>) {
        self.pieces = Pieces::default();
        for item in self.items.iter_mut().filter(|item| !item.is_whole()) {
            if let Some(Contents::Pinned(buffer)) = item.take_contents() {
                host.finish(None, Ok(()), Returned::Buffer(buffer));
            }
        }
    }
}
