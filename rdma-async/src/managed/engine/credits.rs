//! Credits, each of which stands for one posted receive of a known length.

use std::collections::VecDeque;

use rdma_core_safe::Result;

use crate::managed::wire::{FIRST_CREDITS, Record, violation};

/// Receives in the order in which they are used, as runs of one length.
#[derive(Default)]
struct Runs {
    /// Each has a length and a count, which is not 0.
    runs: VecDeque<(usize, usize)>,
    count: usize,
}

impl Runs {
    #[inline]
    fn push(&mut self, len: usize, count: usize) {
        self.count += count;
        match self.runs.back_mut() {
            Some(last) if last.0 == len => last.1 += count,
            _ => self.runs.push_back((len, count)),
        }
    }
}

/// The peer's receives that we may use.
pub(crate) struct Credits {
    held: Runs,
    first_len: usize,
    /// How many have been used, which is the number of the newest SEND.
    spent: u64,
    /// The number of the SEND that uses up the last receive which the peer wants back.
    last_unwanted: u64,
}

impl Credits {
    /// The credits that data leaves alone: one for any control record, and the last for a frame that gives credit.
    pub(crate) const RESERVE: usize = 2;

    pub(super) fn new(first_len: usize) -> Self {
        let mut held = Runs::default();
        held.push(first_len, FIRST_CREDITS);
        Self { held, first_len, spent: 0, last_unwanted: 0 }
    }

    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.held.count
    }

    /// How many of them data may use.
    #[inline]
    pub(crate) fn for_data(&self) -> usize {
        self.held.count.saturating_sub(Self::RESERVE)
    }

    #[inline]
    pub(crate) fn spent(&self) -> u64 {
        self.spent
    }

    /// The length of the next receive, which there must be.
    #[inline]
    pub(crate) fn next_len(&self) -> usize {
        self.held.runs[0].0
    }

    pub(crate) fn lens(&self) -> impl Iterator<Item = usize> {
        self.held.runs.iter().flat_map(|&(len, count)| std::iter::repeat_n(len, count))
    }

    #[inline]
    pub(crate) fn spend(&mut self) {
        self.spent += 1;
        self.held.count -= 1;
        let (_, count) = &mut self.held.runs[0];
        *count -= 1;
        if *count == 0 {
            self.held.runs.pop_front();
        }
    }

    pub(crate) fn on_credit(&mut self, count: u16, len: u32) -> Result<()> {
        if count == 0 || self.held.count + usize::from(count) > 4096 || !(128..=1 << 23).contains(&len) {
            return Err(violation("it gave a credit out of range"));
        }
        self.held.push(len as usize, count.into());
        Ok(())
    }

    /// Only the long receives that are known by now are meant. Later ones belong to a new ring.
    pub(crate) fn on_shrink(&mut self) {
        let behind = self.held.runs.iter().rev().take_while(|run| run.0 <= self.first_len);
        self.last_unwanted = self.spent + (self.held.count - behind.map(|run| run.1).sum::<usize>()) as u64;
    }

    /// Whether the peer waits for us to use up the next receive.
    #[inline]
    pub(crate) fn is_next_unwanted(&self) -> bool {
        self.spent < self.last_unwanted
    }

    /// The number of the newest of our SENDs that the peer has, given that modulo 2^32.
    pub(crate) fn arrived(&self, sends: u32) -> Result<u64> {
        let missing = (self.spent as u32).wrapping_sub(sends);
        let arrived = self.spent.checked_sub(missing.into()).filter(|_| missing < 1 << 31);
        arrived.ok_or_else(|| violation("it counts more SENDs than we had posted"))
    }
}

/// Our own posted receives.
pub(crate) struct Grants {
    unannounced: Runs,
    announced: usize,
    /// How many SENDs have arrived, modulo 2^32.
    arrived: u32,
}

impl Grants {
    pub(super) fn new() -> Self {
        Self { unannounced: Runs::default(), announced: FIRST_CREDITS, arrived: 0 }
    }

    pub(crate) fn arrived(&self) -> u32 {
        self.arrived
    }

    #[inline]
    pub(crate) fn on_arrival(&mut self) -> Result<()> {
        self.announced = self.announced.checked_sub(1).ok_or_else(|| violation("a SEND without a credit"))?;
        self.arrived = self.arrived.wrapping_add(1);
        Ok(())
    }

    #[inline]
    pub(crate) fn on_posted(&mut self, len: usize) {
        self.unannounced.push(len, 1);
    }

    /// Whether they are worth a frame of their own. With at least 6 posted, such a frame never calls for another by itself.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.unannounced.count >= self.announced.max(1)
    }

    /// Whether they are worth a place in a frame that goes anyway.
    #[inline]
    pub(super) fn is_worthwhile(&self) -> bool {
        3 * self.unannounced.count >= self.announced.max(1)
    }

    pub(super) fn announce(&mut self) -> Option<Record<'static>> {
        let (len, count) = self.unannounced.runs.pop_front()?;
        self.unannounced.count -= count;
        self.announced += count;
        Some(Record::Credit { count: count as u16, len: len as u32 })
    }
}
