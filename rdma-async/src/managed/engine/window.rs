//! The receiver's side of the byte window: what counts against it, and when the peer must be told of room.

use super::host::Settings;
use crate::managed::protocol::{Frame, admits};

pub(super) struct ByteWindow {
    /// The bytes that count, including `with_reader`.
    held: usize,
    /// Those that a stream's reader has taken, and has not consumed.
    with_reader: usize,
    /// What the next `Progress` reports.
    consumed: usize,
    read: usize,
    is_report_asked: bool,
    /// The last body for which the peer has been told that it fits.
    invited: Option<u64>,
    len: usize,
    stream_len: usize,
    is_bulk: bool,
}

impl ByteWindow {
    pub(super) fn new(settings: &Settings) -> Self {
        let announced = settings.own.byte_window.filter(|_| settings.is_bulk());
        Self {
            held: 0,
            with_reader: 0,
            consumed: 0,
            read: 0,
            is_report_asked: false,
            invited: None,
            len: announced.map_or(settings.prefetch, |len| len as usize),
            stream_len: settings.own.stream_window(),
            is_bulk: settings.is_bulk(),
        }
    }

    /// Counts a whole body if it may start, and tells whether it may.
    pub(super) fn charge_body(&mut self, len: usize) -> bool {
        let fits = admits(self.held, len, self.len);
        self.held += if fits { len } else { 0 };
        fits
    }

    /// Counts a stream's bytes if they fit, and tells whether they do.
    pub(super) fn charge_bytes(&mut self, len: usize) -> bool {
        let fits = self.held + len <= self.stream_len;
        self.held += if fits { len } else { 0 };
        fits
    }

    /// Frees the charge of a message that the program has taken.
    #[inline]
    pub(super) fn free(&mut self, len: usize) {
        self.held -= len;
        self.consumed += if self.is_bulk { len } else { 0 };
    }

    /// Keeps the charge of what a stream's reader has taken, until it is consumed.
    #[inline]
    pub(super) fn pass_to_reader(&mut self, len: usize) {
        self.with_reader += len;
    }

    /// Notes that a stream's reader has consumed bytes, which need not all have been charged.
    #[inline]
    pub(super) fn consume(&mut self, len: usize) {
        let charged = len.min(self.with_reader);
        self.with_reader -= charged;
        self.free(charged);
    }

    /// Notes bytes of a piece that have been read.
    pub(super) fn on_read(&mut self, len: usize) {
        self.read += len;
    }

    /// Answers a ping with any progress, however little, since the peer may be deciding whether to give up.
    pub(super) fn on_ping(&mut self) {
        self.is_report_asked = self.is_bulk && (self.consumed != 0 || self.read != 0);
    }

    /// The number of a body that has not begun, if the peer may be waiting to hear that it fits.
    fn uninvited(&self, unbegun: Option<(u64, usize)>) -> Option<u64> {
        let (number, len) = unbegun?;
        (self.invited != Some(number) && admits(self.held, len, self.len)).then_some(number)
    }

    /// The `Progress` that is due, if one is. `unbegun` gives the next body's number and length, unless it has begun.
    #[inline]
    pub(super) fn report(&self, unbegun: impl FnOnce() -> Option<(u64, usize)>) -> Option<Frame> {
        let is_due = self.is_report_asked
            || self.consumed != 0
                && (self.consumed >= self.stream_len / 4 || self.uninvited(unbegun()).is_some());
        let clamp = |bytes: usize| bytes.min(u32::MAX as usize) as u32;
        is_due.then(|| Frame::Progress { consumed: clamp(self.consumed), read: clamp(self.read) })
    }

    pub(super) fn on_reported(&mut self, consumed: u32, read: u32, unbegun: Option<(u64, usize)>) {
        (self.consumed, self.read) = (self.consumed - consumed as usize, self.read - read as usize);
        (self.is_report_asked, self.invited) = (false, self.uninvited(unbegun).or(self.invited));
    }
}
