//! The registered buffers that a connection sends from.

use rdma_core_safe::{Buffer, BufferPool};

use crate::managed::engine::{Claim, Growth, Settings};
use crate::wake::Wakeups;

pub(super) struct Frames {
    pool: BufferPool,
    small_len: usize,
    small: Vec<Buffer>,
    /// How many small ones it keeps. With shared receives that is none, so that an idle connection pins nothing.
    keeps: usize,
    long_len: usize,
    long: Vec<Buffer>,
    claim: Option<Claim>,
    /// How many are in use.
    lent: usize,
    /// Whether it has had none to give, though none was in use.
    pub(super) is_starved: bool,
    pub(super) growth: Growth,
}

impl Frames {
    /// It starts with those of the small ones that `pool` has idle.
    pub(super) fn new(pool: BufferPool, small_len: usize, keeps: usize, growth: Growth) -> Self {
        let small = Vec::from_iter(std::iter::from_fn(|| pool.take_idle(small_len)).take(keeps));
        Self {
            pool,
            small_len,
            small,
            keeps,
            long_len: 0,
            long: Vec::new(),
            claim: None,
            lent: 0,
            is_starved: false,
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
        match buffer {
            Some(_) => self.lent += 1,
            None => self.is_starved |= self.lent == 0,
        }
        buffer
    }

    fn take_from_pool(&mut self) -> Option<Buffer> {
        (self.lent < Settings::FRAMES).then(|| self.pool.take_idle(self.small_len)).flatten()
    }

    /// Whether a completion will bring one back.
    #[inline]
    pub(super) fn has_lent(&self) -> bool {
        self.lent != 0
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
            Some(buffer) if buffer.capacity() == self.long_len => self.long.push(buffer),
            Some(buffer) if buffer.capacity() == self.small_len && self.small.len() < self.keeps => {
                self.small.push(buffer)
            }
            other => wakeups.recycle(other),
        }
    }

    pub(super) fn add_small(&mut self, buffer: Buffer) {
        self.small.push(buffer);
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
    pub(super) fn trim(&mut self, wakeups: &mut Wakeups) {
        self.small.drain(self.keeps.min(self.small.len())..).for_each(|buffer| wakeups.recycle(Some(buffer)));
    }

    /// Gives up all that it holds, for a connection that has ended.
    pub(super) fn clear(&mut self, wakeups: &mut Wakeups) {
        self.keeps = 0;
        self.trim(wakeups);
        self.resize(wakeups, None);
        self.growth.on_end();
    }
}
