//! The counts of all the queue pairs of one set of resources.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use slab::Slab;

use super::{Driver, State};
use crate::stats::Stats;

#[derive(Default)]
pub(crate) struct Totals(Mutex<Members>);

#[derive(Default)]
struct Members {
    /// Each pair, by its driver and its index there.
    live: Slab<(Weak<Driver>, usize)>,
    /// The sum of those that have gone.
    gone: Stats,
}

impl Driver {
    /// A pair's counts. It leaves the queue alone, so that no waker runs, whatever locks the caller holds.
    pub(super) fn stats(&self, pair: usize) -> Stats {
        let mut guard = self.state.lock();
        let (queues, State { pairs, .. }) = guard.split();
        pairs[pair].stats(queues)
    }
}

impl Totals {
    /// Returns the key for `remove`.
    pub(super) fn add(&self, driver: &Arc<Driver>, pair: usize) -> usize {
        self.0.lock().live.insert((Arc::downgrade(driver), pair))
    }

    /// Call this while the pair is still in its driver.
    pub(super) fn remove(&self, key: usize) {
        let members = &mut *self.0.lock();
        let (driver, pair) = members.live.remove(key);
        if let Some(driver) = driver.upgrade() {
            members.gone.add_history(&driver.stats(pair));
        }
    }

    pub(crate) fn total(&self) -> Stats {
        let members = self.0.lock();
        let mut total = members.gone;
        for stats in
            members.live.iter().filter_map(|(_, (driver, pair))| Some(driver.upgrade()?.stats(*pair)))
        {
            total.add_history(&stats);
            total.in_flight += stats.in_flight;
            total.waiting += stats.waiting;
            total.unread += stats.unread;
        }
        total
    }
}
