//! Putting frames on the wire as credit allows, and learning when they have arrived.

use std::collections::VecDeque;
use std::mem;

use super::ending::End;
use super::host::{Host, Job, Memory, Settings};
use super::retry::Retry;
use crate::managed::protocol::{Class, Credits, Frame, HEADER_LEN, LONGEST_FIXED};

/// What depends on hearing of a frame again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Receipt {
    Nothing,
    /// A short frame of a stream has left, so the next may follow.
    Gathering,
    /// The last part of the body with this key has arrived.
    Body(usize),
    /// The WRITEs that had completed before it have landed.
    Landing,
    /// This end's `Finish` or `Close` has arrived, and so has all before it.
    End(End),
}

pub(super) struct Framer {
    pub(super) credits: Credits,
    /// Control frames that wait for credit. They pass all data that is not on the wire yet.
    pub(super) outbox: VecDeque<Frame>,
    pub(super) growth: Retry,
    /// Whether it waits for the peer's first frame.
    pub(super) is_mute: bool,
    /// One for each signalled frame that has not completed.
    signalled: VecDeque<Receipt>,
    /// One for each unanswered ping, where a completion does not prove arrival.
    pings: VecDeque<Receipt>,
    /// Whether a payload has been sent since the last signalled frame. Its buffer stays posted until the next.
    holds_buffers: bool,
    signals_next: bool,
    is_bulk: bool,
    completes_on_delivery: bool,
}

impl Framer {
    pub(super) fn new(settings: &Settings) -> Self {
        let mut windows = settings.own.windows_with(&settings.peer);
        if settings.is_bulk() {
            // Every frame is copied out of its receive at once, so the receives for messages can serve any frame.
            windows[Class::Control as usize] += windows[Class::Message as usize];
        }
        Self {
            credits: Credits::new(windows),
            outbox: VecDeque::new(),
            growth: Retry::default(),
            is_mute: false,
            signalled: VecDeque::new(),
            pings: VecDeque::new(),
            holds_buffers: false,
            signals_next: false,
            is_bulk: settings.is_bulk(),
            completes_on_delivery: settings.completes_on_delivery,
        }
    }

    /// Whether `frame` costs a control credit. A message's own credit is spent earlier, when it is committed.
    #[inline]
    fn costs_control(&self, frame: &Frame) -> bool {
        frame.class().is_some_and(|class| class == Class::Control || self.is_bulk)
    }

    /// Whether `frame` can go now, with a payload of `len` bytes. It never passes the outbox, where a `Piece` or
    /// an `Abort` may be waiting for its place among the bodies.
    #[inline]
    pub(super) fn can_send<M: Memory>(&mut self, host: &mut impl Host<M>, frame: &Frame, len: usize) -> bool {
        (self.outbox.is_empty() || !self.is_bulk) && self.has_room(host, frame, len)
    }

    #[inline]
    fn has_room<M: Memory>(&mut self, host: &mut impl Host<M>, frame: &Frame, len: usize) -> bool {
        if self.is_mute || self.costs_control(frame) && !self.credits.can_spend(Class::Control) {
            return false;
        }
        let len = if len == 0 { LONGEST_FIXED } else { HEADER_LEN + len };
        let is_reserved = host.reserve_frame(len);
        if !is_reserved && self.growth.start() {
            host.start(Job::Grow(len));
        }
        is_reserved
    }

    /// Sends a frame after [`can_send`](Self::can_send).
    #[inline]
    pub(super) fn send<M: Memory>(
        &mut self,
        host: &mut impl Host<M>,
        (frame, payload): (Frame, &[u8]),
        immediate: Option<u32>,
        mut receipt: Option<Receipt>,
    ) {
        if self.costs_control(&frame) {
            let is_spent = self.credits.spend(Class::Control);
            debug_assert!(is_spent);
        }
        if let Some(arrival) =
            receipt.take_if(|receipt| !self.completes_on_delivery && *receipt != Receipt::Gathering)
        {
            self.ping(arrival);
        }
        let receipt = receipt.or(mem::take(&mut self.signals_next).then_some(Receipt::Nothing));
        self.holds_buffers = receipt.is_none() && (self.holds_buffers || !payload.is_empty());
        if !payload.is_empty() {
            self.growth.note_progress();
        }
        self.signalled.extend(receipt);
        let mut head = [0; LONGEST_FIXED];
        let len = frame.encode(self.credits.take_freed(), &mut head);
        host.transmit(&head[..len], payload, immediate, receipt.is_some());
    }

    pub(super) fn flush_outbox<M: Memory>(&mut self, host: &mut impl Host<M>) {
        while let Some(frame) = self.outbox.front().copied().filter(|frame| self.has_room(host, frame, 0)) {
            self.outbox.pop_front();
            self.send(host, (frame, &[]), None, None);
        }
    }

    /// Returns credits that have had no other frame to ride on.
    pub(super) fn flush_credits<M: Memory>(&mut self, host: &mut impl Host<M>) {
        if self.credits.is_due() && self.has_room(host, &Frame::Credits, 0) {
            self.send(host, (Frame::Credits, &[]), None, None);
        }
    }

    /// Every ping is queued here, so that pongs and receipts pair up.
    pub(super) fn ping(&mut self, receipt: Receipt) {
        self.outbox.push_back(Frame::Ping);
        self.pings.extend((!self.completes_on_delivery).then_some(receipt));
    }

    /// Whether the newest ping has this receipt, and is the last frame in the outbox.
    pub(super) fn has_unsent_ping(&self, receipt: Receipt) -> bool {
        self.outbox.back() == Some(&Frame::Ping) && self.pings.back() == Some(&receipt)
    }

    /// Gets the buffers of unsignalled frames back, by following them with a signalled one.
    pub(super) fn recall_buffers(&mut self) {
        if mem::take(&mut self.holds_buffers) {
            self.signals_next = true;
            self.ping(Receipt::Nothing);
        }
    }

    pub(super) fn on_sent(&mut self) -> Option<Receipt> {
        self.signalled.pop_front()
    }

    pub(super) fn on_pong(&mut self) -> Option<Receipt> {
        self.pings.pop_front()
    }

    /// Sends nothing more, and gives the receipts that will now never come.
    pub(super) fn stop(&mut self) -> impl Iterator<Item = Receipt> + use<> {
        self.outbox.clear();
        mem::take(&mut self.signalled).into_iter().chain(mem::take(&mut self.pings))
    }
}
