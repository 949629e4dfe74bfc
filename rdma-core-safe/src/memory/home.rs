//! Where a pool's idle buffers wait, and how they get back there.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};

use nix::errno::Errno;
use parking_lot::{Mutex, MutexGuard};

use super::Leftover;
use super::buffer::Header;
use super::shelves::Shelves;
use crate::process::Process;

/// Every pool's home, with the process that made it.
static HOMES: Mutex<Vec<(Process, Weak<Home>)>> = Mutex::new(Vec::new());

/// The size classes that have a spare: those up to 64 KiB.
const SPARES: usize = 64;

/// What a spare holds once the pool has gone, so that nothing more is put there.
const CLOSED: *mut Header = ptr::dangling_mut();

/// Each header holds its home, and the home holds the idle ones. [`close`](Self::close) breaks that cycle.
pub(super) struct Home {
    /// One idle buffer of each small class, as a leaked box, or null. A program that takes one for each that
    /// it drops then pays one atomic operation for each, where the lock costs two.
    spares: [AtomicPtr<Header>; SPARES],
    shelves: Mutex<Shelves<Box<Header>>>,
}

impl Home {
    pub(super) fn new() -> Arc<Self> {
        let home = Arc::new(Self {
            spares: [const { AtomicPtr::new(ptr::null_mut()) }; SPARES],
            shelves: Shelves::new().into(),
        });
        HOMES.lock().push((Process::current(), Arc::downgrade(&home)));
        home
    }

    #[inline]
    pub(super) fn take(&self, class: usize) -> Option<Box<Header>> {
        let spare = self.spares.get(class).filter(|spare| !spare.load(Relaxed).is_null());
        spare.and_then(|spare| replace(spare, ptr::null_mut())).or_else(|| self.take_from_shelf(class))
    }

    fn take_from_shelf(&self, class: usize) -> Option<Box<Header>> {
        self.shelves.lock().take(class)
    }

    /// Takes a header back. It is left over if the pool has gone.
    ///
    /// # Safety
    ///
    /// `home` and `class` are those that the header holds.
    #[inline]
    pub(super) unsafe fn put(home: *const Self, class: usize, header: Box<Header>) -> Option<Leftover> {
        let header = Box::into_raw(header);
        // SAFETY: the header keeps its home alive until the exchange gives it away, which is the last use.
        let spare = unsafe { &(*home).spares }.get(class).filter(|spare| spare.load(Relaxed).is_null());
        if spare
            .is_some_and(|spare| spare.compare_exchange(ptr::null_mut(), header, Release, Relaxed).is_ok())
        {
            return None;
        }
        // SAFETY: it is still ours.
        Self::put_on_shelf(unsafe { Box::from_raw(header) })
    }

    fn put_on_shelf(header: Box<Header>) -> Option<Leftover> {
        let home = header.home().expect("it is from a pool").clone();
        let mut shelves = home.shelves.lock();
        if home.spares[0].load(Relaxed) == CLOSED {
            return Some(Leftover::new(header));
        }
        shelves.put(header).then(|| Leftover::new(shelves.trim()))
    }

    /// Locks the shelves, with every idle buffer on them.
    pub(super) fn lock(&self) -> MutexGuard<'_, Shelves<Box<Header>>> {
        self.gather(ptr::null_mut())
    }

    /// Frees all that is idle, and all that comes back later. Nothing else may be called afterwards but `put`.
    pub(super) fn close(&self, maker: Process) {
        // In a forked child, another thread may have held the list's lock at the fork.
        if maker.is_current() {
            HOMES.lock().retain(|(_, home)| !ptr::eq(home.as_ptr(), self));
        }
        let idle = std::mem::replace(&mut *self.gather(CLOSED), Shelves::new());
        drop(idle);
    }

    fn gather(&self, replacement: *mut Header) -> MutexGuard<'_, Shelves<Box<Header>>> {
        let mut shelves = self.shelves.lock();
        for header in self.spares.iter().filter_map(|spare| replace(spare, replacement)) {
            shelves.put(header);
        }
        shelves
    }
}

/// Runs a call that pins memory. If the process's limit refuses it, this gives back what every pool holds idle,
/// and tries again. The caller must hold no pool's lock.
pub(crate) fn with_locked_memory<T>(mut pin: impl FnMut() -> Result<T, Errno>) -> Result<T, Errno> {
    /// Keeps a second caller from finding nothing idle while the first is still unpinning it.
    static RECLAIMING: Mutex<()> = Mutex::new(());
    match pin() {
        Err(Errno::ENOMEM) => {
            let _alone = RECLAIMING.lock();
            // A home that is in the list has not been closed, and cannot be while this holds the list.
            let homes = HOMES.lock();
            let ours = homes.iter().filter(|(maker, _)| maker.is_current());
            let idle = Vec::from_iter(ours.filter_map(|(_, home)| Some(home.upgrade()?.lock().trim())));
            drop(homes);
            drop(idle);
            pin()
        }
        pinned => pinned,
    }
}

#[inline]
fn replace(spare: &AtomicPtr<Header>, new: *mut Header) -> Option<Box<Header>> {
    let old = spare.swap(new, Acquire);
    // SAFETY: anything else in a spare is a box that `put` leaked, and the swap has made it ours.
    (!old.is_null() && old != CLOSED).then(|| unsafe { Box::from_raw(old) })
}
