//! A work queue's hold on its ring.

use std::ffi::c_void;
use std::mem::ManuallyDrop;

use super::completion_queue::CompletionQueue;
use super::item::Item;
use super::posting::{Post, Refused};
use super::queues::Queues;
use super::ring::Ring;
use super::table::new_identity;
use crate::error::{Failed, Result};

/// A ring's place in a completion queue. Dropping it removes the ring.
pub(crate) struct Attached {
    pub(crate) queue: CompletionQueue,
    pub(crate) index: u32,
    /// What keys name the ring by.
    pub(crate) identity: u64,
    /// Set from the creation of the device's queue until its successful destruction. A ring that is
    /// dropped in between is leaked with its completion queue, since the device may still use both.
    pub(crate) in_use: bool,
}

impl Attached {
    /// Adds a ring to `queue`, which grows if the ring's depth does not fit.
    pub(crate) fn new(queue: &CompletionQueue, ring: Ring) -> Result<Self> {
        Ok(Self { index: queue.insert(ring)?, queue: queue.clone(), identity: 0, in_use: false })
    }

    /// Ties the ring to the device's queue, which was just created.
    pub(crate) fn start(&mut self, queue: *mut c_void) {
        self.in_use = true;
        self.identity = new_identity(self.index);
        self.with_ring(|ring| {
            ring.queue = queue;
            ring.identity = self.identity;
        });
    }

    /// Makes keys miss the ring. This must come before the device's queue is destroyed.
    pub(crate) fn withdraw_keys(&self) {
        self.with_ring(|ring| ring.identity = 0);
    }

    /// Posts as the single owner does, under the lock.
    ///
    /// # Safety
    ///
    /// The ring takes this kind of item.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn post(&self, item: impl Item<Raw: Post>, tag: u64) -> Result<(), Refused> {
        if let Err(error) = self.queue.check_process() {
            return Err(Failed::new(error, Item::give_back(item)));
        }
        // It would otherwise be kept in memory, to be dropped if locking panics.
        let item = ManuallyDrop::new(item);
        let mut table = self.queue.lock();
        // SAFETY: the caller's promise.
        unsafe { Queues::new(&mut table).post(self.identity, ManuallyDrop::into_inner(item), tag) }.map(drop)
    }

    /// # Safety
    ///
    /// As for [`post`](Self::post).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn post_all<Q: Item<Raw: Post>>(
        &self,
        items: &mut impl Iterator<Item = (Q, u64)>,
    ) -> Result<usize, Refused> {
        self.queue.check_process().map_err(|error| Failed::new(error, None).with_posted(0))?;
        // SAFETY: the caller's promise.
        unsafe { Queues::new(&mut self.queue.lock()).post_all(self.identity, items) }
    }

    /// Cuts the ring down to the depth that the device granted, and returns the depth that it has.
    pub(crate) fn fit(&self, granted: u32) -> usize {
        let mut table = self.queue.lock();
        table.reserved -= table.ring(self.index).completions();
        table.ring(self.index).shrink(granted);
        table.reserved += table.ring(self.index).completions();
        table.ring(self.index).depth()
    }

    pub(crate) fn with_ring<R>(&self, use_ring: impl FnOnce(&mut Ring) -> R) -> R {
        use_ring(self.queue.lock().ring(self.index))
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        if self.in_use {
            return std::mem::forget(self.queue.clone());
        }
        // SAFETY: the device's queue is not in use, so it is destroyed or was never created.
        drop(self.queue.with_queues(|queues| unsafe { queues.table.remove(self.index) }));
    }
}
