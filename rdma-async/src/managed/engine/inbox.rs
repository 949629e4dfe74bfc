//! What has arrived, and waits for the program.

use std::collections::VecDeque;
use std::io::Write;

use rdma_core_safe::{Buffer, BufferPool, Result};

use super::windows::Windows;
use crate::managed::wire::{Window, violation};

/// The least room that a stream's bytes get, so that later ones can join them.
const LEAST_CHUNK: usize = 4 << 10;

/// A whole message, or some bytes of a stream.
pub(crate) struct Unread {
    pub(crate) buffer: Buffer,
    pub(crate) immediate: Option<u32>,
    pub(crate) is_stream: bool,
    /// Whether the buffer is the receive that it came in, and so is locked memory.
    pub(crate) is_pinned: bool,
}

/// A message that has begun.
struct Partial {
    len: usize,
    /// What has arrived of it, once anything has.
    body: Option<Buffer>,
    /// How many of its next bytes come in SENDs with no records.
    direct: usize,
}

impl Partial {
    fn missing(&self) -> usize {
        self.len - self.body.as_ref().map_or(0, |body| body.len())
    }
}

pub(crate) struct Inbox {
    unread: VecDeque<Unread>,
    partial: Option<Partial>,
    /// The immediate of the message that is arriving, or of the next.
    immediate: Option<u32>,
    /// Each value, and whether it still counts against its window.
    notices: VecDeque<(u32, bool)>,
    /// How many of them do not.
    uncharged: usize,
    is_finished: bool,
    max_len: usize,
    heap: BufferPool,
}

/// Arrivals. An error ends the connection.
impl Inbox {
    pub(crate) fn new(max_len: usize, heap: BufferPool) -> Self {
        Self {
            unread: VecDeque::new(),
            partial: None,
            immediate: None,
            notices: VecDeque::new(),
            uncharged: 0,
            is_finished: false,
            max_len,
            heap,
        }
    }

    #[inline]
    fn check_between_messages(&self) -> Result<()> {
        if self.partial.is_some() { Err(violation("it sent a record inside a message")) } else { Ok(()) }
    }

    #[inline]
    fn check_open(&self) -> Result<()> {
        self.check_between_messages()?;
        if self.is_finished { Err(violation("it sent a message after its last one")) } else { Ok(()) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn admit(&mut self, windows: &mut Windows, len: usize) -> Result<()> {
        self.check_open()?;
        if len > self.max_len {
            let limit = self.max_len;
            return Err(violation(format_args!(
                "it sent a message of {len} bytes, but the limit is {limit}"
            )));
        }
        windows.on_message_arrived(len)
    }

    #[inline]
    fn push_message(&mut self, buffer: Buffer, is_pinned: bool) {
        self.unread.push_back(Unread {
            buffer,
            immediate: self.immediate.take(),
            is_stream: false,
            is_pinned,
        });
    }

    pub(crate) fn on_immediate(&mut self, value: u32) -> Result<()> {
        self.check_between_messages()?;
        self.immediate = Some(value);
        Ok(())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn on_message(&mut self, windows: &mut Windows, payload: &[u8]) -> Result<()> {
        self.admit(windows, payload.len())?;
        self.push_message(self.heap.copy_from(payload)?, false);
        Ok(())
    }

    pub(crate) fn on_start(&mut self, windows: &mut Windows, len: usize) -> Result<()> {
        if len == 0 {
            return Err(violation("it sent an empty message in parts"));
        }
        self.admit(windows, len)?;
        self.partial = Some(Partial { len, body: None, direct: 0 });
        Ok(())
    }

    fn partial(partial: &mut Option<Partial>) -> Result<&mut Partial> {
        partial.as_mut().ok_or_else(|| violation("it sent a part of no message"))
    }

    fn check_part(len: usize, most: usize) -> Result<()> {
        if (1..=most).contains(&len) {
            Ok(())
        } else {
            Err(violation("a part does not fit its message's length"))
        }
    }

    pub(crate) fn on_direct(&mut self, len: usize) -> Result<()> {
        let partial = Self::partial(&mut self.partial)?;
        Self::check_part(len, partial.missing())?;
        partial.direct = len;
        Ok(())
    }

    /// Takes in a Part, or a SEND that a Direct has announced.
    pub(crate) fn on_part(&mut self, payload: &[u8]) -> Result<()> {
        let partial = Self::partial(&mut self.partial)?;
        Self::check_part(
            payload.len(),
            if partial.direct != 0 { partial.direct } else { partial.missing() },
        )?;
        partial.direct = partial.direct.saturating_sub(payload.len());
        // The system gives new memory its pages only as they are written, so a length that is only announced costs nothing.
        let mut body = partial.body.take().map_or_else(|| self.heap.with_capacity(partial.len), Ok)?;
        body.write_all(payload).expect("it has room for the whole message");
        if body.len() == partial.len {
            self.partial = None;
            self.push_message(body, false);
        } else {
            partial.body = Some(body);
        }
        Ok(())
    }

    pub(crate) fn on_abort(&mut self, windows: &mut Windows) -> Result<()> {
        windows.free_message(Self::partial(&mut self.partial)?.len);
        self.partial = None;
        self.immediate = None;
        Ok(())
    }

    pub(crate) fn on_bytes(&mut self, windows: &mut Windows, payload: &[u8]) -> Result<()> {
        self.check_open()?;
        windows.on_arrival(Window::StreamBytes, payload.len(), payload.len())?;
        let has_room = |last: &Unread| last.buffer.capacity() - last.buffer.selection().end >= payload.len();
        let last = match self.unread.back_mut().filter(|last| last.is_stream && has_room(last)) {
            Some(last) => last,
            None => {
                let buffer = self.heap.with_capacity(payload.len().max(LEAST_CHUNK))?;
                self.unread.push_back_mut(Unread {
                    buffer,
                    immediate: None,
                    is_stream: true,
                    is_pinned: false,
                })
            }
        };
        last.buffer.write_all(payload).expect("it has room");
        Ok(())
    }

    /// Takes in a receive whose selection is the payload of Bytes, or else a whole message.
    pub(crate) fn keep(&mut self, windows: &mut Windows, buffer: Buffer, is_stream: bool) -> Result<()> {
        if is_stream {
            self.check_open()?;
            windows.on_arrival(Window::StreamBytes, buffer.len(), buffer.len())?;
            self.unread.push_back(Unread { buffer, immediate: None, is_stream, is_pinned: true });
            return Ok(());
        }
        if self.partial.take_if(|partial| partial.direct != 0).is_none() {
            self.admit(windows, buffer.len())?;
        }
        self.push_message(buffer, true);
        Ok(())
    }

    /// Counts a notice against its window. Follow this with `keep_notice`, or free it.
    pub(crate) fn admit_notice(&mut self, windows: &mut Windows) -> Result<()> {
        windows.on_arrival(Window::Notices, 1, 1)
    }

    pub(crate) fn keep_notice(&mut self, value: u32) {
        self.notices.push_back((value, true));
    }

    /// Keeps a notice that has been freed already. Of those it keeps the `most` newest, and tells whether it has dropped one.
    pub(crate) fn keep_uncharged_notice(&mut self, value: u32, most: usize) -> bool {
        self.notices.push_back((value, false));
        if self.uncharged < most {
            self.uncharged += 1;
            return false;
        }
        let oldest = self.notices.iter().position(|&(_, is_charged)| !is_charged);
        self.notices.remove(oldest.expect("they are counted")).is_some()
    }

    pub(crate) fn on_finish(&mut self) -> Result<()> {
        self.check_between_messages()?;
        self.is_finished = true;
        Ok(())
    }
}

/// Questions, and taking.
impl Inbox {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.unread.len()
    }

    /// Whether the peer has said that no more messages follow.
    #[inline]
    pub(crate) fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// If the next SEND has no records, the length of the message that it is part of.
    #[inline]
    pub(crate) fn direct_message_len(&self) -> Option<usize> {
        self.partial.as_ref().filter(|partial| partial.direct != 0).map(|partial| partial.len)
    }

    /// Whether a SEND with no records and so many bytes is the whole of its message.
    pub(crate) fn is_whole(&self, len: usize) -> bool {
        self.partial.as_ref().is_some_and(|partial| partial.len == len && partial.direct == len)
    }

    /// The length of the message that has begun, and how much of it is missing.
    pub(crate) fn unfinished(&self) -> Option<(usize, usize)> {
        self.partial.as_ref().map(|partial| (partial.len, partial.missing()))
    }

    /// A message is freed as it is taken, but a stream's bytes only as the caller frees them.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn take(&mut self, windows: &mut Windows) -> Option<Unread> {
        let unread = self.unread.pop_front()?;
        if !unread.is_stream {
            windows.free_message(unread.buffer.len());
        }
        Some(unread)
    }

    pub(crate) fn take_notice(&mut self, windows: &mut Windows) -> Option<u32> {
        let (value, is_charged) = self.notices.pop_front()?;
        windows.free(Window::Notices, is_charged.into());
        self.uncharged -= usize::from(!is_charged);
        Some(value)
    }

    /// Takes all the notices with one value, and returns how many there were.
    pub(crate) fn take_notices_of(&mut self, windows: &mut Windows, value: u32) -> usize {
        let before = self.notices.len();
        self.notices.retain(|&(its, is_charged)| {
            if its == value {
                windows.free(Window::Notices, is_charged.into());
                self.uncharged -= usize::from(!is_charged);
            }
            its != value
        });
        before - self.notices.len()
    }

    /// Moves what is in a receive to ordinary memory if there is any, and returns the receive.
    pub(crate) fn unpin(heap: &BufferPool, unread: &mut Unread) -> Option<Buffer> {
        let copy = unread.is_pinned.then(|| heap.copy_from(&unread.buffer).ok()).flatten()?;
        unread.is_pinned = false;
        Some(std::mem::replace(&mut unread.buffer, copy))
    }

    pub(crate) fn unpin_all(&mut self) -> impl Iterator<Item = Buffer> {
        self.unread.iter_mut().filter_map(|unread| Self::unpin(&self.heap, unread))
    }

    /// Drops a message that will never be whole.
    pub(crate) fn on_end(&mut self) {
        self.partial = None;
    }
}
