//! The registered buffers that a connection sends from.

use rdma_core_safe::{Buffer, BufferPool};

use crate::managed::engine::{Claim, Growth, Settings};
use crate::wake::Wakeups;

/// Where it stands with getting a small frame, when it has none to speak of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Supply {
    Enough,
    Wanted,
    Coming,
    /// There was no memory for one, and the next try waits for a tick.
    Refused,
    /// The connection has ended, and keeps none.
    Ended,
}

pub(super) struct Frames {
    pool: BufferPool,
    small_len: usize,
    small: Vec<Buffer>,
    /// How many small ones it keeps. With shared receives that is none.
    keeps: usize,
    /// What it keeps instead, so that nothing ever depends on getting more.
    tiny: Option<Buffer>,
    long_len: usize,
    long: Vec<Buffer>,
    claim: Option<Claim>,
    /// How many are in use.
    lent: usize,
    pub(super) supply: Supply,
    pub(super) growth: Growth,
}

impl Frames {
    /// It keeps those that it has at `first`.
    pub(super) fn new(pool: BufferPool, small_len: usize, mut first: Vec<Buffer>, growth: Growth) -> Self {
        Self {
            pool,
            small_len,
            tiny: first.pop_if(|frame| frame.capacity() != small_len),
            keeps: first.len(),
            small: first,
            long_len: 0,
            long: Vec::new(),
            claim: None,
            lent: 0,
            supply: Supply::Enough,
            growth,
        }
    }

    /// A buffer that has `len` bytes if any has, and otherwise fewer. Long ones are made to suit payloads of `whole` bytes.
    #[inline]
    pub(super) fn take(&mut self, len: usize, whole: usize) -> Option<Buffer> {
        if len > self.small_len {
            self.growth.on_traffic(len, whole);
        }
        let buffer = if len > self.small_len && self.long_len != 0 {
            self.long.pop()
        } else {
            self.small.pop().or_else(|| self.long.pop()).or_else(|| self.take_from_pool())
        };
        let tiny_serves = len <= Settings::TINY_FRAME_LEN || self.supply == Supply::Refused;
        let buffer = buffer.or_else(|| self.tiny.take_if(|_| tiny_serves));
        match buffer {
            Some(_) => self.lent += 1,
            // One that is in use may be just the tiny one.
            None if self.lent <= 1 && self.supply == Supply::Enough => self.supply = Supply::Wanted,
            None => {}
        }
        buffer
    }

    fn take_from_pool(&mut self) -> Option<Buffer> {
        (self.lent < Settings::FRAMES).then(|| self.pool.take_idle(self.small_len)).flatten()
    }

    /// Whether the frame that has just taken `buffer` should be signalled, so that buffers come back in time.
    #[inline]
    pub(super) fn wants_back(&self, buffer: &Buffer) -> bool {
        buffer.capacity() != self.small_len || 2 * self.small.len() <= self.keeps
    }

    /// Takes back one that was in use, unless the device has kept it.
    #[inline]
    pub(super) fn give_back(&mut self, wakeups: &mut Wakeups, buffer: Option<Buffer>) {
        self.lent -= 1;
        match buffer {
            buffer if self.supply == Supply::Ended => wakeups.recycle(buffer),
            Some(buffer) if buffer.capacity() == self.long_len => self.long.push(buffer),
            Some(buffer) if buffer.capacity() == self.small_len && self.small.len() < self.keeps => {
                self.small.push(buffer)
            }
            Some(buffer) if buffer.capacity() == Settings::TINY_FRAME_LEN => self.tiny = Some(buffer),
            other => wakeups.recycle(other),
        }
    }

    pub(super) fn on_allocated(&mut self, small: Option<Buffer>) {
        self.supply = if small.is_some() { Supply::Enough } else { Supply::Refused };
        self.small.extend(small);
    }

    /// Uses these long buffers from now on, or with none, only small ones.
    pub(super) fn resize(&mut self, wakeups: &mut Wakeups, long: Option<(Vec<Buffer>, Claim)>) {
        self.long.drain(..).for_each(|buffer| wakeups.recycle(Some(buffer)));
        let (long, claim) = long.unzip();
        self.long = long.unwrap_or_default();
        self.long_len = self.long.first().map_or(0, Buffer::capacity);
        self.claim = claim;
    }

    /// Gives up the small buffers beyond those that it keeps.
    pub(super) fn on_tick(&mut self, wakeups: &mut Wakeups) {
        if self.supply == Supply::Refused {
            self.supply = Supply::Enough;
        }
        self.small.drain(self.keeps.min(self.small.len())..).for_each(|buffer| wakeups.recycle(Some(buffer)));
    }

    /// Gives up all that it holds, for a connection that has ended.
    pub(super) fn clear(&mut self, wakeups: &mut Wakeups) {
        self.supply = Supply::Ended;
        self.keeps = 0;
        wakeups.recycle(self.tiny.take());
        self.on_tick(wakeups);
        self.resize(wakeups, None);
        self.growth.on_end();
    }
}
