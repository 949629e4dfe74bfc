//! The one place that decides when to arm the completion queue, and when it is safe to sleep.
//!
//! A completion raises an event only if the queue was armed before it came, and each arming raises at most
//! one. An event wakes nobody unless something watches the channel.
//!
//! **The invariant.** Whenever the driver's lock is released while a task sleeps:
//!
//! 1. the queue has been armed since its last event was taken;
//! 2. the reactor or a blocked thread watches the channel;
//! 3. the queue has been polled until it was empty, after it was armed.
//!
//! By 3, every completion that is still in the queue came after the arming. By 1 it has raised an event, and by
//! 2 somebody will take that event and poll. `tests/host_sleep.rs` checks this file with loom, so it names
//! nothing else in the crate.

/// A completion queue with its channel, as its driver's lock holder sees it.
pub(crate) trait Queue {
    type Error;

    /// Whether anything depends on the next completion being noticed.
    fn has_sleepers(&self) -> bool;
    /// Asks for an event at the next completion.
    fn arm(&mut self) -> Result<(), Self::Error>;
    /// Makes the reactor report the next event, once. It returns `false` instead if one may be there already.
    fn watch(&mut self) -> Result<bool, Self::Error>;
    /// Takes the event from the channel, and tells whether there was one.
    fn take_event(&mut self) -> Result<bool, Self::Error>;
    /// Hands out every completion that is in the queue now.
    fn poll(&mut self);
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sleep {
    /// Whether the queue was armed, and that event has not been taken. It may have been raised.
    is_armed: bool,
    reactor_watches: bool,
    /// The threads that watch the channel themselves, in `Resources::block_on`.
    blocked_threads: u32,
}

impl Sleep {
    /// Whether the invariant's three conditions hold. `listen` never leaves the first two without the third.
    #[inline]
    pub(crate) fn is_listening(self) -> bool {
        self.is_armed && self.is_watched()
    }

    #[inline]
    fn is_watched(self) -> bool {
        self.reactor_watches || self.blocked_threads != 0
    }

    /// Restores the invariant. It must be the last thing done under the lock.
    ///
    /// With nobody asleep it does nothing, so a program that only spins never arms the queue.
    #[inline]
    pub(crate) fn before_unlock<Q: Queue>(&mut self, queue: &mut Q) -> Result<(), Q::Error> {
        if queue.has_sleepers() { self.listen(queue) } else { Ok(()) }
    }

    /// Makes the three conditions hold, for a task that is about to sleep.
    pub(crate) fn listen<Q: Queue>(&mut self, queue: &mut Q) -> Result<(), Q::Error> {
        while !self.is_listening() {
            if !self.is_armed {
                queue.arm()?;
                self.is_armed = true;
            }
            if !self.is_watched() {
                self.reactor_watches = queue.watch()?;
            }
            if !self.is_watched() {
                // The event of an arming that nobody slept on is in the way. Without it, the next round arms again.
                self.take_event(queue)?;
            }
            // This closes the race with a completion that came after the caller's last poll, and before the arming.
            queue.poll();
        }
        Ok(())
    }

    /// Deals with a channel that the reactor, or else a blocked thread, has found readable.
    ///
    /// It does not arm. If the poll wakes the last sleeper, the next task to sleep does that, or nobody need.
    pub(crate) fn on_readable<Q: Queue>(&mut self, queue: &mut Q, by_reactor: bool) -> Result<(), Q::Error> {
        self.reactor_watches &= !by_reactor;
        self.take_event(queue)?;
        queue.poll();
        Ok(())
    }

    /// Another watcher may have been first, and may have armed again since. So only taking an event disarms.
    fn take_event<Q: Queue>(&mut self, queue: &mut Q) -> Result<(), Q::Error> {
        self.is_armed &= !queue.take_event()?;
        Ok(())
    }

    /// Notes that a thread will watch the channel until it [leaves](Self::remove_blocked_thread).
    pub(crate) fn add_blocked_thread(&mut self) {
        self.blocked_threads += 1;
    }

    pub(crate) fn remove_blocked_thread(&mut self) {
        self.blocked_threads -= 1;
    }
}
