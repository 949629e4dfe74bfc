//! A pool's cache of idle buffers: one spare of each small size, in front of the locked free lists.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::{Mutex, MutexGuard};

use super::Leftover;
use super::free_lists::{FreeLists, Item};
use super::locked_memory::{self, Reclaim};
use crate::process::Process;

/// The size classes that have a spare: those up to 64 KiB.
const SPARES: usize = 64;

/// An item that may belong to a cache.
pub(super) trait Cached: Item + Send + Sized + 'static {
    fn cache(&self) -> Option<&Arc<Cache<Self>>>;
}

/// Each item holds its cache, and the cache holds the idle items. [`close`](Self::close) breaks that cycle.
pub(super) struct Cache<T> {
    /// One idle item of each small class, as a leaked box, or null. A program that takes a buffer for each that it
    /// drops then pays one atomic operation for each call, where the lock would cost two.
    spares: [AtomicPtr<T>; SPARES],
    free_lists: Mutex<FreeLists<T>>,
}

impl<T: Cached> Cache<T> {
    /// What a spare holds once the pool has gone, so that nothing more is put there.
    const CLOSED: *mut T = ptr::dangling_mut();

    pub(super) fn new() -> Arc<Self> {
        // A box of nothing has a dangling pointer too, and would be taken for `CLOSED`.
        const { assert!(size_of::<T>() != 0) };
        let cache = Arc::new(Self {
            spares: [const { AtomicPtr::new(ptr::null_mut()) }; SPARES],
            free_lists: FreeLists::new().into(),
        });
        locked_memory::add_pool(Arc::<Self>::downgrade(&cache));
        cache
    }

    #[inline]
    pub(super) fn take(&self, class: usize) -> Option<Box<T>> {
        let spare = self.spares.get(class).filter(|spare| !spare.load(Relaxed).is_null());
        spare.and_then(|spare| Self::replace(spare, ptr::null_mut())).or_else(|| self.take_from_list(class))
    }

    fn take_from_list(&self, class: usize) -> Option<Box<T>> {
        self.free_lists.lock().take(class)
    }

    /// Takes an item back. It is left over if the pool has gone.
    ///
    /// # Safety
    ///
    /// `cache` and `class` are those that the item holds.
    #[inline]
    pub(super) unsafe fn put(cache: *const Self, class: usize, item: Box<T>) -> Option<Leftover> {
        let item = Box::into_raw(item);
        // SAFETY: the item keeps its cache alive until the exchange gives it away, which is the last use.
        let spare = unsafe { &(*cache).spares }.get(class).filter(|spare| spare.load(Relaxed).is_null());
        if spare.is_some_and(|spare| spare.compare_exchange(ptr::null_mut(), item, Release, Relaxed).is_ok())
        {
            return None;
        }
        // SAFETY: no spare has taken the box, so it is still ours.
        Self::put_on_list(unsafe { Box::from_raw(item) })
    }

    #[inline(never)]
    fn put_on_list(item: Box<T>) -> Option<Leftover> {
        let cache = item.cache().expect("it is from a pool").clone();
        let mut free_lists = cache.free_lists.lock();
        if cache.spares[0].load(Relaxed) == Self::CLOSED {
            return Some(Leftover::new(item));
        }
        free_lists.put(item).then(|| Leftover::new(free_lists.trim()))
    }

    /// Locks the free lists, with every idle item on them.
    pub(super) fn lock(&self) -> MutexGuard<'_, FreeLists<T>> {
        self.gather(ptr::null_mut())
    }

    /// Frees all that is idle, and all that comes back later. Nothing else may be called afterwards but `put`.
    pub(super) fn close(&self, maker: Process) {
        // In a forked child, the list of pools may be locked for ever, by a thread that held it at the fork.
        if maker.is_current() {
            locked_memory::remove_pool(self);
        }
        let idle = std::mem::replace(&mut *self.gather(Self::CLOSED), FreeLists::new());
        drop(idle);
    }

    /// Locks the free lists and moves the spares to them, leaving `replacement` in the place of each.
    fn gather(&self, replacement: *mut T) -> MutexGuard<'_, FreeLists<T>> {
        let mut free_lists = self.free_lists.lock();
        for item in self.spares.iter().filter_map(|spare| Self::replace(spare, replacement)) {
            free_lists.put(item);
        }
        free_lists
    }

    #[inline]
    fn replace(spare: &AtomicPtr<T>, new: *mut T) -> Option<Box<T>> {
        let old = spare.swap(new, Acquire);
        // SAFETY: anything else in a spare is a box that `put` leaked, and the swap has made it ours.
        (!old.is_null() && old != Self::CLOSED).then(|| unsafe { Box::from_raw(old) })
    }
}

impl<T: Cached> Reclaim for Cache<T> {
    fn reclaim(&self) -> Leftover {
        Leftover::new(self.lock().trim())
    }
}
