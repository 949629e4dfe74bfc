//! A work queue's hold on its ring.

use std::ffi::c_void;
use std::mem::ManuallyDrop;

use super::completion_queue::{CompletionQueue, drop_leftovers};
use super::item::Item;
use super::posting::{Refused, post_many, post_one};
use super::ring::Ring;
use super::table::new_identity;
use crate::error::Failed;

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
    /// Ties the ring to the device's queue, which was just created.
    pub(crate) fn start(&mut self, queue: *mut c_void) {
        (self.in_use, self.identity) = (true, new_identity(self.index));
        self.with_ring(|ring| (ring.queue, ring.identity) = (queue, self.identity));
    }

    /// Makes keys miss the ring. This must come before the device's queue is destroyed.
    pub(crate) fn withdraw_keys(&self) {
        self.with_ring(|ring| ring.identity = 0);
    }

    /// # Safety
    ///
    /// The ring takes this kind of item, and its queue is alive.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn post(&self, item: impl Item, tag: u64) -> Result<(), Refused> {
        if let Err(error) = self.queue.check_process() {
            return Err(Failed::new(error, Item::give_back(item)));
        }
        // It would otherwise be kept in memory, to be dropped if locking panics.
        let item = ManuallyDrop::new(item);
        let mut table = self.queue.lock();
        // SAFETY: the caller's promise, and the index and the queue belong together.
        unsafe { post_one(&mut table, self.index, ManuallyDrop::into_inner(item), tag) }
    }

    /// # Safety
    ///
    /// As for [`post`](Self::post).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn post_all<Q: Item>(
        &self,
        items: &mut impl Iterator<Item = (Q, u64)>,
    ) -> Result<usize, Refused> {
        self.queue.check_process().map_err(|error| Failed::new(error, None).with_posted(0))?;
        // SAFETY: the caller's promise, and the index and the queue belong together.
        unsafe { post_many(&mut self.queue.lock(), self.index, items) }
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
        let mut table = self.queue.lock();
        // SAFETY: the device's queue is not in use, so it is destroyed or was never created.
        let ring = unsafe { table.remove(self.index) };
        drop_leftovers(table);
        drop(ring);
    }
}
