//! When a connection gets long receives or long frames, how long they are, and when it gives them back.

use std::mem;

use super::budget::{Budget, Claim, Ticket, pooled};
use crate::managed::wire::SLACK;

/// The longest message that is copied by choice. A longer one takes so long on the wire that its sender can wait for it.
pub(crate) const LONGEST_COPIED: usize = 256 << 10;

/// The size for short messages and streams, which are packed.
pub(crate) const PACKED: usize = 64 << 10;

/// How many receives stand by to replace those that the program is handed.
pub(crate) const SPARE_RECEIVES: usize = 4;

const SHORTEST: usize = 16 << 10;
const LONGEST: usize = 4 << 20;

/// The bytes in one tick that make a connection busy. A quarter of that keeps it so.
const BUSY: usize = 128 << 10;

/// For how many ticks memory is kept unused, or while others wait for it.
const TURN: u32 = 4;

/// Buffers to allocate, which the budget has granted.
pub(crate) struct Plan {
    pub(crate) len: usize,
    pub(crate) count: usize,
    pub(crate) claim: Claim,
}

/// The state of one direction. Sizes are powers of two, and leave out the [`SLACK`].
pub(crate) struct Growth {
    /// The present size, or 0.
    size: usize,
    /// Sizes up to this gain nothing.
    small: usize,
    longest: usize,
    /// The fewest buffers, and how many come on top of those in use.
    fewest: usize,
    spares: usize,
    /// The traffic of this tick, and the longest size that it would have suited.
    demand: usize,
    wanted: usize,
    /// Set while a plan is carried out, and from a disappointment until the next tick.
    is_working: bool,
    is_paused: bool,
    /// A size whose memory could not be had, although the budget had room.
    refused: usize,
    ticket: Option<Ticket>,
    age: u32,
    quiet: u32,
}

impl Growth {
    /// A sender must always find six credits, of which two are in reserve and two carry a span.
    pub(crate) fn of_receives(small: usize, longest: usize) -> Self {
        Self { fewest: 6, spares: SPARE_RECEIVES, ..Self::of_frames(small, longest) }
    }

    pub(crate) fn of_frames(small: usize, longest: usize) -> Self {
        Self {
            size: 0,
            small,
            longest: longest.min(LONGEST),
            fewest: 3,
            spares: 0,
            demand: 0,
            wanted: 0,
            is_working: false,
            is_paused: false,
            refused: usize::MAX,
            ticket: None,
            age: 0,
            quiet: 0,
        }
    }

    /// Notes `bytes` that are part of something of length `whole`.
    #[inline]
    pub(crate) fn on_traffic(&mut self, bytes: usize, whole: usize) {
        // What fits no receive is copied in any case, and shorter pieces do that better.
        let suited =
            if whole > self.longest { LONGEST_COPIED } else { whole.next_power_of_two().max(PACKED) };
        self.demand += bytes;
        self.wanted = self.wanted.max(suited);
    }

    /// Whether it needs its ticks.
    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        self.demand != 0 || self.size != 0 || self.is_working || self.ticket.is_some()
    }

    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.wanted > self.size && self.demand >= BUSY && !self.is_working && !self.is_paused
    }

    /// Enough for a mebibyte in flight, which is four round trips at 400 Gb/s.
    fn count(&self, size: usize) -> usize {
        ((1 << 20) / size).clamp(self.fewest, 16)
    }

    /// The pool's rounding covers each buffer's slack.
    fn cost(&self, size: usize) -> usize {
        (self.count(size) + self.spares) * pooled(size)
    }

    /// What to allocate now that it [is due](Self::is_due), if anything.
    pub(crate) fn poll(&mut self, budget: &Budget) -> Option<Plan> {
        let sizes = std::iter::successors(Some(self.wanted), |size| Some(size / 2));
        let mut sizes = sizes
            .take_while(|&size| size >= SHORTEST && size > self.size.max(self.small))
            .filter(|&size| size <= self.longest && size < self.refused)
            .peekable();
        let has_choice = sizes.peek().is_some();
        let granted = budget.claim_for_growth(self.ticket.as_ref(), |available| {
            // Half is left for the next to ask.
            let fits = |&(size, cost): &(usize, usize)| {
                cost <= if size == SHORTEST { available } else { available / 2 }
            };
            sizes.map(|size| (size, self.cost(size))).find(fits)
        });
        self.is_paused = granted.as_ref().is_none_or(|&(size, _)| size != self.wanted);
        let Some((size, claim)) = granted else {
            let waits = has_choice && self.size == 0;
            self.ticket = waits.then(|| self.ticket.take().unwrap_or_else(|| budget.wait()));
            return None;
        };
        self.ticket = None;
        self.is_working = true;
        Some(Plan { len: size + SLACK, count: self.count(size) + self.spares, claim })
    }

    /// Notes how a plan for buffers of `len` bytes has ended.
    pub(crate) fn on_allocated(&mut self, len: usize, has_succeeded: bool) {
        self.is_working = false;
        if has_succeeded {
            self.size = len - SLACK;
            self.age = 0;
            self.quiet = 0;
        } else {
            self.refused = len - SLACK;
        }
    }

    /// Tells whether to give the memory back.
    pub(crate) fn on_tick(&mut self, budget: &Budget) -> bool {
        let demand = mem::take(&mut self.demand);
        let is_used = demand >= BUSY / 4 && 4 * mem::take(&mut self.wanted) > self.size;
        self.is_paused = false;
        self.age += 1;
        self.quiet = if is_used { 0 } else { self.quiet + 1 };
        if demand < BUSY {
            self.wanted = 0;
            self.ticket = None;
        }
        if demand == 0 || self.age.is_multiple_of(TURN * TURN) {
            self.refused = usize::MAX;
        }
        let shrinks = self.size != 0 && (self.quiet >= TURN || self.age >= TURN && budget.has_waiters());
        if shrinks {
            self.size = 0;
        }
        shrinks
    }

    /// Leaves the queue for memory, for a connection that has ended.
    pub(crate) fn on_end(&mut self) {
        *self = Self::of_frames(0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy(growth: &mut Growth, budget: &Budget, whole: usize) -> Option<Plan> {
        growth.on_traffic(BUSY, whole);
        let plan = growth.is_due().then(|| growth.poll(budget)).flatten()?;
        growth.on_allocated(plan.len, true);
        Some(plan)
    }

    #[test]
    fn receives_suit_the_messages_and_go_back_when_quiet() {
        let budget = Budget::new(usize::MAX, None);
        let mut growth = Growth::of_receives(4096, LONGEST);
        for (whole, size) in [(5000, PACKED), (9 << 20, LONGEST_COPIED), (1_000_000, 1 << 20)] {
            assert_eq!(busy(&mut growth, &budget, whole).unwrap().len, size + SLACK);
        }
        assert_eq!([(); 5].map(|()| growth.on_tick(&budget)), [false, false, false, false, true]);
    }

    #[test]
    fn one_that_falls_idle_while_it_waits_leaves_the_queue() {
        let budget = Budget::new(usize::MAX - 2, Some(0));
        let mut growth = Growth::of_receives(4096, LONGEST);
        assert!(busy(&mut growth, &budget, PACKED).is_none() && budget.has_waiters());
        while growth.is_active() {
            growth.on_tick(&budget);
        }
        assert!(!budget.has_waiters());
    }

    #[test]
    fn those_who_wait_are_served_in_turn() {
        let mut all = [(); 3].map(|()| (Growth::of_receives(4096, LONGEST), None));
        // There is room for one.
        let budget = Budget::new(usize::MAX - 1, Some(6 * all[0].0.cost(SHORTEST)));
        let mut served = Vec::new();
        while served.len() < 6 {
            for (index, (growth, held)) in all.iter_mut().enumerate() {
                if let Some(plan) = busy(growth, &budget, PACKED) {
                    *held = Some(plan);
                    served.push(index);
                }
                if growth.on_tick(&budget) {
                    *held = None;
                }
            }
        }
        assert_eq!(served[..6], [0, 1, 2, 0, 1, 2]);
    }
}
