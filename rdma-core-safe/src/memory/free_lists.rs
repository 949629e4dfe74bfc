//! A pool's free lists, one for each size class.

use std::collections::HashMap;

/// Every chunk is aligned to this, and is a multiple of it long.
pub(super) const ALIGNMENT: usize = 64;

/// Idle memory is given back to the system each time it has grown by this much.
const TRIM_STEP: usize = 256 << 20;

/// The index and size of the smallest class that holds `len` bytes, which must be below 2^62.
///
/// There are eight classes to each doubling, so at most a ninth of a large chunk is wasted.
#[inline]
pub(super) fn class(len: usize) -> (usize, usize) {
    let last = len.saturating_sub(1);
    let shift = (last | 512).ilog2() as usize - 3;
    let steps = last >> shift;
    ((shift - 6) * 8 + steps, (steps + 1) << shift)
}

/// A chunk of a slab, as a free list knows it.
pub(super) trait Item {
    /// Its class's size.
    fn size(&self) -> usize;
    /// The identity of its slab, how many items that has, and its length.
    fn slab(&self) -> (usize, usize, usize);
}

/// The state of a [`BufferPool`](crate::BufferPool), from its [`stats`](crate::BufferPool::stats).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct PoolStats {
    /// The bytes that it holds registered.
    pub registered_bytes: usize,
    /// Those of them that are ready to be handed out.
    pub idle_bytes: usize,
    /// How often it has registered more memory. In a warm pool this stands still.
    pub registrations: u64,
    /// How often it could not give a buffer.
    pub errors: u64,
}

/// Why a slab is added.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Growth {
    /// The program asked for so many buffers.
    Reservation,
    /// A class ran out.
    Demand,
}

struct FreeList<T> {
    free: Vec<Box<T>>,
    /// How many items of this class exist, free or not.
    total: usize,
    /// How many of those were added because the class had run out, and not reserved.
    grown: usize,
    /// How many at the bottom of `free` have stayed there since the last `trim_unused`.
    unused: usize,
}

pub(super) struct FreeLists<T> {
    lists: Vec<FreeList<T>>,
    /// Its registered bytes include those of the slabs that are being made.
    pub(super) stats: PoolStats,
    /// The least that has been idle since the last trim.
    low_water: usize,
}

impl<T: Item> FreeLists<T> {
    pub(super) fn new() -> Self {
        Self { lists: Vec::new(), stats: PoolStats::default(), low_water: 0 }
    }

    pub(super) fn grown(&self, class: usize) -> usize {
        self.lists.get(class).map_or(0, |list| list.grown)
    }

    #[inline]
    pub(super) fn take(&mut self, class: usize) -> Option<Box<T>> {
        let list = self.lists.get_mut(class)?;
        let item = list.free.pop()?;
        list.unused = list.unused.min(list.free.len());
        self.stats.idle_bytes -= item.size();
        self.low_water = self.low_water.min(self.stats.idle_bytes);
        Some(item)
    }

    /// Puts an item back without allocating, and tells whether it is time to [`trim`](Self::trim).
    #[inline]
    pub(super) fn put(&mut self, item: Box<T>) -> bool {
        self.stats.idle_bytes += item.size();
        self.lists[class(item.size()).0].free.push(item);
        self.stats.idle_bytes - self.low_water > TRIM_STEP
    }

    /// Counts `count` new items of a class, and makes room for all of them to be put.
    pub(super) fn expect(&mut self, class: usize, count: usize, growth: Growth) {
        if self.lists.len() <= class {
            self.lists.resize_with(class + 1, || FreeList {
                free: Vec::new(),
                total: 0,
                grown: 0,
                unused: 0,
            });
        }
        let list = &mut self.lists[class];
        list.total += count;
        if growth == Growth::Demand {
            list.grown += count;
        }
        list.free.reserve(list.total - list.free.len());
    }

    /// Removes the items of every wholly idle slab, for the caller to drop outside its lock.
    #[cold]
    pub(super) fn trim(&mut self) -> Vec<Box<T>> {
        for list in &mut self.lists {
            list.unused = list.free.len();
        }
        self.trim_unused()
    }

    /// As [`trim`](Self::trim), for the slabs that have been wholly idle since the last call of either.
    pub(super) fn trim_unused(&mut self) -> Vec<Box<T>> {
        let mut removed = Vec::new();
        for list in &mut self.lists {
            let mut idle_items = HashMap::new();
            for item in &list.free[..list.unused] {
                let (slab, items, len) = item.slab();
                let idle = idle_items.entry(slab).or_insert(0);
                *idle += 1;
                if *idle == items {
                    self.stats.registered_bytes -= len;
                }
            }
            for item in
                list.free.extract_if(.., |item| idle_items.get(&item.slab().0) == Some(&item.slab().1))
            {
                self.stats.idle_bytes -= item.size();
                list.total -= 1;
                removed.push(item);
            }
            list.unused = list.free.len();
            list.grown = list.grown.min(list.total);
        }
        self.low_water = self.stats.idle_bytes;
        removed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_dense_aligned_and_tight() {
        let mut previous = (0, 64);
        for len in 0..100_000 {
            let (index, size) = class(len);
            assert!(size >= len && size % ALIGNMENT == 0 && size <= (len + 64).max(len * 9 / 8));
            assert!((index, size) == previous || (index == previous.0 + 1 && len == previous.1 + 1));
            assert_eq!(class(size), (index, size));
            previous = (index, size);
        }
    }
}
