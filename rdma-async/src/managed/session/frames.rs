//! The registered buffers that a connection sends from.

use rdma_core_safe::{Buffer, BufferPool, Error, ErrorKind, Result};

use crate::managed::engine::{Claim, Growth, LONGEST_COPIED, Settings};
use crate::managed::wire::SLACK;
use crate::wake::Wakeups;

/// Gets buffers with few registrations. One that the program may be handed gets a slab of its own, so that keeping it
/// keeps no others pinned.
pub(super) fn allocate(pool: &BufferPool, len: usize, count: usize) -> Result<Vec<Buffer>> {
    let mut buffers = Vec::with_capacity(count);
    loop {
        buffers.extend(std::iter::from_fn(|| pool.take_idle(len)).take(count - buffers.len()));
        match count - buffers.len() {
            0 => return Ok(buffers),
            missing => pool.reserve(len, if len > LONGEST_COPIED + SLACK { 1 } else { missing })?,
        }
    }
}

/// Where it stands with getting a small frame, when it has none at all.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Supply {
    Enough,
    Wanted,
    Coming,
    /// There was no memory for one, and the next try waits for a tick.
    Refused,
}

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
    pub(super) supply: Supply,
    /// How often it has been refused since it last had one.
    refusals: u32,
    pub(super) growth: Growth,
}

impl Frames {
    /// This may register memory.
    pub(super) fn new(pool: BufferPool, small_len: usize, keeps: usize, growth: Growth) -> Self {
        let small = allocate(&pool, small_len, keeps).unwrap_or_default();
        Self {
            pool,
            small_len,
            small,
            keeps,
            long_len: 0,
            long: Vec::new(),
            claim: None,
            lent: 0,
            supply: Supply::Enough,
            refusals: 0,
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
            Some(_) => {
                self.lent += 1;
                self.refusals = 0;
            }
            None if self.lent == 0 && self.supply == Supply::Enough => self.supply = Supply::Wanted,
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
            Some(buffer) if buffer.capacity() == self.long_len => self.long.push(buffer),
            Some(buffer) if buffer.capacity() == self.small_len && self.small.len() < self.keeps => {
                self.small.push(buffer)
            }
            other => wakeups.recycle(other),
        }
    }

    pub(super) fn on_allocated(&mut self, small: Option<Buffer>) {
        self.supply = if small.is_some() { Supply::Enough } else { Supply::Refused };
        self.refusals = if small.is_some() { 0 } else { self.refusals + 1 };
        self.small.extend(small);
    }

    /// Fails if it has had none for a second. Whatever holds the memory may be waiting behind the caller.
    pub(super) fn check_supply(&self) -> Result<()> {
        const NONE: Error = Error::from_static(
            ErrorKind::OutOfResources,
            "cannot lock a buffer for an atomic or for a READ into ordinary memory; free some, or raise `ulimit -l`",
        );
        if self.supply == Supply::Refused && self.refusals > 4 { Err(NONE) } else { Ok(()) }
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
        self.keeps = 0;
        self.on_tick(wakeups);
        self.resize(wakeups, None);
        self.growth.on_end();
    }
}
