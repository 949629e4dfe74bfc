//! Keeping wakers, and waking them outside locks.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use slab::Slab;
use smallvec::SmallVec;

/// Wakers that are woken when this is dropped. Declare it before a lock guard, so that it outlives
/// the guard: some of our wakers run at once, and take locks.
#[derive(Default)]
pub(crate) struct Wakeups(ManuallyDrop<SmallVec<[Waker; 64]>>);

impl Wakeups {
    #[inline]
    pub(crate) fn push(&mut self, waker: Waker) {
        self.0.push(waker);
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(never)]
    pub(crate) fn flush(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
        // So an empty one owns nothing, and dropping it is one comparison.
        self.0.shrink_to_fit();
    }
}

impl Drop for Wakeups {
    #[inline]
    fn drop(&mut self) {
        if !self.is_empty() {
            self.flush();
        }
    }
}

/// The tasks that wait for one condition.
///
/// All of them are woken. Waking one would stall the rest if that one were never polled again.
#[derive(Default)]
pub(crate) struct Waiters {
    wakers: Slab<Waker>,
    round: u64,
}

/// A future's place among [`Waiters`], which lapses when they are woken.
#[derive(Debug, Default)]
pub(crate) struct Ticket(Option<(u64, usize)>);

impl Ticket {
    pub(crate) fn is_used(&self) -> bool {
        self.0.is_some()
    }

    /// Marks a ticket as having lapsed.
    pub(crate) fn clear(&mut self) {
        self.0 = None;
    }
}

impl Waiters {
    /// Returns whether this added a waiter.
    pub(crate) fn register(&mut self, ticket: &mut Ticket, waker: &Waker) -> bool {
        if let Some(key) = self.key(ticket) {
            self.wakers[key].clone_from(waker);
            return false;
        }
        ticket.0 = Some((self.round, self.wakers.insert(waker.clone())));
        true
    }

    pub(crate) fn remove(&mut self, ticket: &mut Ticket) -> Option<Waker> {
        let key = self.key(ticket);
        ticket.clear();
        key.map(|key| self.wakers.remove(key))
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.wakers.is_empty()
    }

    /// Returns how many there were.
    #[inline]
    pub(crate) fn wake(&mut self, wakeups: &mut Wakeups) -> usize {
        let count = self.wakers.len();
        if count != 0 {
            self.round += 1;
            self.wakers.drain().for_each(|waker| wakeups.push(waker));
        }
        count
    }

    fn key(&self, ticket: &Ticket) -> Option<usize> {
        ticket.0.filter(|&(round, _)| round == self.round).map(|(_, key)| key)
    }
}

/// A waker that calls `run` on the waking thread, while `owner` lives.
///
/// This is how the library works with no task or thread of its own.
pub(crate) fn callback<T: Send + Sync + 'static>(owner: Weak<T>, run: fn(&Arc<T>)) -> Waker {
    struct Callback<T>(Weak<T>, fn(&Arc<T>));

    impl<T: Send + Sync + 'static> Wake for Callback<T> {
        fn wake(self: Arc<Self>) {
            self.wake_by_ref();
        }

        fn wake_by_ref(self: &Arc<Self>) {
            if let Some(owner) = self.0.upgrade() {
                self.1(&owner);
            }
        }
    }

    Arc::new(Callback(owner, run)).into()
}
