//! The windows that bound what waits for each end's program.

use rdma_core_safe::Result;

use super::settings::Settings;
use crate::managed::wire::{Record, Window, violation};

/// Each array has a place for each [`Window`].
pub(crate) struct Windows {
    sizes: [usize; 4],
    /// What we have sent, and the peer has not reported as freed.
    sent: [usize; 4],
    /// What has arrived, and we have not reported.
    arrived: [usize; 4],
    /// The part of that which the program has taken.
    freed: [usize; 4],
    /// A bit for each window of which half has been freed, and one for each of which an eighth has.
    due: u8,
    worthwhile: u8,
    small_len: usize,
}

impl Windows {
    pub(super) fn new(settings: &Settings) -> Self {
        let messages = settings.own.message_window.min(settings.peer.message_window).into();
        let bytes = settings.byte_window();
        Self {
            sizes: [messages, messages.max(8), bytes.max(1), bytes.max(64 << 10)],
            sent: [0; 4],
            arrived: [0; 4],
            freed: [0; 4],
            due: 0,
            worthwhile: 0,
            small_len: settings.small_len(),
        }
    }

    /// How much more we may send.
    #[inline]
    pub(crate) fn room(&self, window: Window) -> usize {
        self.sizes[window as usize].saturating_sub(self.sent[window as usize])
    }

    #[inline]
    pub(crate) fn admits_message(&self, len: usize) -> bool {
        self.room(Window::Messages) != 0 && (len <= self.small_len || self.room(Window::LongBytes) != 0)
    }

    #[inline]
    pub(crate) fn on_sent(&mut self, window: Window, amount: usize) {
        self.sent[window as usize] += amount;
    }

    #[inline]
    pub(crate) fn on_message_sent(&mut self, len: usize) {
        self.on_sent(Window::Messages, 1);
        if len > self.small_len {
            self.on_sent(Window::LongBytes, len);
        }
    }

    pub(crate) fn on_freed(&mut self, window: Window, amount: u32) -> Result<()> {
        let sent = &mut self.sent[window as usize];
        *sent =
            sent.checked_sub(amount as usize).ok_or_else(|| violation("it freed more than we had sent"))?;
        Ok(())
    }

    /// Counts what has arrived. The peer needed room for `needed` of it.
    #[inline]
    pub(super) fn on_arrival(&mut self, window: Window, amount: usize, needed: usize) -> Result<()> {
        let arrived = &mut self.arrived[window as usize];
        if needed == 0 || *arrived + needed > self.sizes[window as usize] {
            let what = ["a message", "a notice", "a message", "bytes"][window as usize];
            return Err(violation(format_args!("{what} without room in the window")));
        }
        *arrived += amount;
        Ok(())
    }

    #[inline]
    pub(super) fn on_message_arrived(&mut self, len: usize) -> Result<()> {
        self.on_arrival(Window::Messages, 1, 1)?;
        if len > self.small_len { self.on_arrival(Window::LongBytes, len, 1) } else { Ok(()) }
    }

    /// Notes what the program has taken.
    #[inline]
    pub(crate) fn free(&mut self, window: Window, amount: usize) {
        let index = window as usize;
        self.freed[index] += amount;
        if 8 * self.freed[index] >= self.sizes[index] {
            self.worthwhile |= 1 << index;
            self.due |= u8::from(2 * self.freed[index] >= self.sizes[index]) << index;
        }
    }

    #[inline]
    pub(super) fn free_message(&mut self, len: usize) {
        self.free(Window::Messages, 1);
        if len > self.small_len {
            self.free(Window::LongBytes, len);
        }
    }

    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.due != 0
    }

    #[inline]
    pub(super) fn is_worthwhile(&self) -> bool {
        self.worthwhile != 0
    }

    /// Reports one window of which enough has been freed, or with `all`, anything.
    pub(super) fn report(&mut self, all: bool) -> Option<Record<'static>> {
        let index =
            (0..4).find(|&index| self.worthwhile & 1 << index != 0 || all && self.freed[index] != 0)?;
        let amount = std::mem::take(&mut self.freed[index]);
        self.arrived[index] -= amount;
        self.worthwhile &= !(1 << index);
        self.due &= !(1 << index);
        Some(Record::Freed(Window::ALL[index], amount as u32))
    }
}
