//! The table of send-queue requests that somebody awaits, or did.
//!
//! Its entries stay initialised and are changed in place, which costs a fraction of moving them in and
//! out of a slab.

use std::ops::{Index, IndexMut};
use std::task::Waker;

use rdma_core_safe::{Buffer, Error, Failed};

/// How a request ended, with its buffer.
pub(crate) type Outcome = Result<Option<Buffer>, Failed<Option<Buffer>>>;

/// Where a transfer's request is.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Place {
    /// A completion may still come with its key, which must not be reused until then.
    Posted,
    /// It waits for room.
    Parked,
    Back,
    /// The entry is free.
    #[default]
    Nowhere,
}

/// What a transfer's future does.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Owner {
    #[default]
    Waiting,
    /// It has an outcome to collect.
    Answered,
    Gone,
}

/// It owns nothing that the device touches. A free one holds no waker, buffer or error.
#[derive(Default)]
pub(super) struct Transfer {
    /// In a free one, the next free key.
    pub(super) lane: usize,
    pub(super) place: Place,
    pub(super) owner: Owner,
    /// Its place in line, while it is parked.
    pub(super) serial: u64,
    pub(super) waker: Option<Waker>,
    pub(super) buffer: Option<Buffer>,
    pub(super) error: Option<Error>,
}

#[derive(Default)]
pub(super) struct Transfers {
    entries: Vec<Transfer>,
    /// The first free key, which may be one past the end.
    free: usize,
}

impl Transfers {
    #[inline(always)]
    pub(super) fn next_key(&self) -> usize {
        self.free
    }

    /// Adds one that is posted and awaited, and returns its key.
    #[inline(always)]
    pub(super) fn insert(&mut self, lane: usize) -> usize {
        let key = self.free;
        let entry = match self.entries.get_mut(key) {
            Some(entry) => entry,
            None => self.grow(),
        };
        let next = std::mem::replace(&mut entry.lane, lane);
        (entry.place, entry.owner) = (Place::Posted, Owner::Waiting);
        self.free = next;
        key
    }

    #[cold]
    fn grow(&mut self) -> &mut Transfer {
        let lane = self.entries.len() + 1;
        self.entries.push_mut(Transfer { lane, ..Transfer::default() })
    }

    /// Frees an entry that holds nothing, and returns its lane.
    #[inline(always)]
    pub(super) fn remove(&mut self, key: usize) -> usize {
        let entry = &mut self.entries[key];
        debug_assert!(entry.waker.is_none() && entry.buffer.is_none() && entry.error.is_none());
        entry.place = Place::Nowhere;
        std::mem::replace(&mut entry.lane, std::mem::replace(&mut self.free, key))
    }

    /// The keys of one lane, by a search of the whole table.
    pub(super) fn of_lane(&self, lane: usize) -> Vec<usize> {
        let is_its = |entry: &Transfer| entry.place != Place::Nowhere && entry.lane == lane;
        (0..self.entries.len()).filter(|&key| is_its(&self[key])).collect()
    }
}

impl Index<usize> for Transfers {
    type Output = Transfer;

    #[inline(always)]
    fn index(&self, key: usize) -> &Transfer {
        &self.entries[key]
    }
}

impl IndexMut<usize> for Transfers {
    #[inline(always)]
    fn index_mut(&mut self, key: usize) -> &mut Transfer {
        &mut self.entries[key]
    }
}
