//! The body of every future's `poll`: look, poll the queue, spin, and at last sleep.

use std::task::{Poll, Waker};
use std::time::Instant;

use super::Driver;
use super::locked::Locked;
use crate::wake::Wakeups;

/// How often a spinning future polls the queue before it yields to its executor.
const BURST: usize = 64;

/// What a future waits for.
pub(crate) trait Wait {
    type Output;

    /// Whether it is about to start something that takes a round trip.
    #[inline]
    fn is_new(&self) -> bool {
        false
    }

    /// Starts it, at the first poll.
    #[inline]
    fn start(&mut self, _: &mut Locked<'_>) {}

    /// Takes the result, if there is one.
    fn check(&mut self, locked: &mut Locked<'_>) -> Option<Self::Output>;

    /// Whether an earlier poll has left a waker that does what this one would.
    #[inline]
    fn will_wake(&self, _: &Locked<'_>, _: &Waker) -> bool {
        false
    }

    /// Keeps `waker` until `check` may find something.
    fn watch(&mut self, locked: &mut Locked<'_>, waker: Waker);
}

/// When one future ended its first burst of spinning. Most need no second, and so never read the clock.
#[derive(Debug, Default)]
pub(crate) struct Spin(Option<Instant>);

impl Driver {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn poll<W: Wait>(&self, wait: &mut W, spin: &mut Spin, waker: &Waker) -> Poll<W::Output> {
        let (is_new, spins) = (wait.is_new(), self.is_spinning(spin));
        // Cloning a waker runs the program's code, so it never happens under the lock. A new request will
        // nearly always need the clone, and making it now saves releasing the lock for it.
        let mut clone = (is_new && !spins).then(|| waker.clone());
        let mut wakeups = Wakeups::default();
        let mut locked = self.lock(&mut wakeups);
        if spins {
            locked.note_spinning();
        }
        if is_new {
            wait.start(&mut locked);
        } else if let Some(output) = wait.check(&mut locked) {
            return Poll::Ready(output);
        }
        if !spins {
            // A request that was just posted is not done yet, and if the driver is listening, the completions of
            // others will be noticed without this poll.
            if !is_new || !locked.guard.sleep.is_listening() {
                locked.poll_queue();
            }
            return locked.sleep(wait, waker, &mut clone);
        }
        for _ in 0..BURST {
            if locked.poll_queue() != 0 {
                if let Some(output) = wait.check(&mut locked) {
                    return Poll::Ready(output);
                }
                // Tasks that it has woken should not wait for the rest of the burst.
                if !locked.wakeups.is_empty() {
                    break;
                }
            }
        }
        // A request can be refused with no completion.
        if let Some(output) = wait.check(&mut locked) {
            return Poll::Ready(output);
        }
        drop(locked);
        drop(wakeups);
        spin.0.get_or_insert_with(Instant::now);
        waker.wake_by_ref();
        Poll::Pending
    }

    /// Whether a future should still spin.
    #[inline]
    pub(crate) fn is_spinning(&self, spin: &Spin) -> bool {
        !self.spin.is_zero() && spin.0.is_none_or(|start| start.elapsed() < self.spin)
    }

    /// Spins for a short while, for a future that something else wakes.
    pub(crate) fn spin(&self, spin: &mut Spin, waker: &Waker) {
        self.with(|locked| (0..BURST).find(|_| locked.poll_queue() != 0));
        spin.0.get_or_insert_with(Instant::now);
        waker.wake_by_ref();
    }
}

impl Locked<'_> {
    /// Leaves the waker, unless the result has come.
    #[inline]
    fn sleep<W: Wait>(&mut self, wait: &mut W, waker: &Waker, clone: &mut Option<Waker>) -> Poll<W::Output> {
        // Unlocking would listen by itself. But the poll that follows the arming might then wake this very
        // task, and finding the result here is cheaper.
        let mut has_listened = self.guard.sleep.is_listening();
        loop {
            if let Some(output) = wait.check(self) {
                return Poll::Ready(output);
            }
            if !std::mem::replace(&mut has_listened, true) {
                self.listen();
            } else if wait.will_wake(self, waker) {
                return Poll::Pending;
            } else if let Some(waker) = clone.take() {
                wait.watch(self, waker);
                return Poll::Pending;
            } else {
                *clone = Some(self.unlocked(|| waker.clone()));
            }
        }
    }
}
