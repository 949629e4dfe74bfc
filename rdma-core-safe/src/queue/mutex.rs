//! A program's own state, under a completion queue's lock.

use std::cell::UnsafeCell;
use std::fmt;
use std::ops::{Deref, DerefMut};

use parking_lot::MutexGuard;

use super::completion_queue::CompletionQueue;
use super::queues::Queues;
use super::table::Table;

/// A mutex for `S` that is also a shared [`CompletionQueue`]'s own lock.
///
/// A layer that keeps tables beside the queues, as `rdma-async` does, thus takes one lock instead of two.
/// Its queue pairs stay ordinary handles, and slow calls on them hold no lock. While a thread holds the
/// guard, it must not use or drop a handle of that queue or of its queue pairs: that would deadlock.
///
/// ```
/// # use rdma_core_safe::{internal::QueueMutex, *};
/// # let completions = CompletionQueue::new(&Context::open()?)?;
/// let failures = QueueMutex::new(&completions, 0);
/// let mut guard = failures.lock();
/// let (queues, count) = guard.split();
/// queues.poll(|_, completion| *count += usize::from(!completion.is_success()))?;
/// # Ok::<(), Error>(())
/// ```
pub struct QueueMutex<S> {
    queue: CompletionQueue,
    state: UnsafeCell<S>,
}

// SAFETY: the state is reached only under the queue's lock, as in any mutex.
unsafe impl<S: Send> Sync for QueueMutex<S> {}

/// The hold on a [`QueueMutex`]. It derefs to the state.
#[must_use = "dropping it unlocks at once"]
pub struct QueueGuard<'a, S> {
    table: MutexGuard<'a, Table>,
    state: &'a UnsafeCell<S>,
}

impl<S> QueueMutex<S> {
    /// Puts `state` under the lock of `queue`.
    pub fn new(queue: &CompletionQueue, state: S) -> Self {
        Self { queue: queue.clone(), state: state.into() }
    }

    /// Waits for the lock.
    #[inline]
    pub fn lock(&self) -> QueueGuard<'_, S> {
        QueueGuard { table: self.queue.lock(), state: &self.state }
    }

    /// The completion queue.
    #[inline]
    pub fn completions(&self) -> &CompletionQueue {
        &self.queue
    }
}

impl<S> QueueGuard<'_, S> {
    /// The queues and the state, at once.
    #[inline]
    pub fn split(&mut self) -> (&mut Queues, &mut S) {
        // SAFETY: we hold the lock, and the guard is borrowed mutably.
        (Queues::new(&mut self.table), unsafe { &mut *self.state.get() })
    }

    /// Runs `work` with the lock released.
    pub fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        MutexGuard::unlocked(&mut self.table, work)
    }
}

impl<S> Deref for QueueGuard<'_, S> {
    type Target = S;

    #[inline]
    fn deref(&self) -> &S {
        // SAFETY: we hold the lock.
        unsafe { &*self.state.get() }
    }
}

impl<S> DerefMut for QueueGuard<'_, S> {
    #[inline]
    fn deref_mut(&mut self) -> &mut S {
        self.split().1
    }
}

impl<S> fmt::Debug for QueueMutex<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueueMutex").field(&self.queue).finish()
    }
}

impl<S: fmt::Debug> fmt::Debug for QueueGuard<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
