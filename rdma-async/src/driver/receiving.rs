//! Taking received messages, and replacing their buffers.

use std::task::Waker;
use std::time::Instant;
use std::{iter, mem};

use rdma_core_safe::{Buffer, Completion, Error, ErrorKind, Queues, Result, Span};

use super::locked::Locked;
use super::readers::PATIENCE;
use super::receive_queue::{Refill, Source};
use super::state::{Scope, State};
use super::tag::Tag;
use crate::lists::Ticket;

/// A queue that the driver keeps full.
#[derive(Clone, Copy)]
enum Target {
    /// That of the pair at this index. With `ignores_unread`, messages from before a RESET hold nobody back.
    Own {
        index: usize,
        ignores_unread: bool,
    },
    Shared,
}

impl Locked<'_> {
    /// Takes the next message and replaces its receive, or once none is left, gives the pair's failure.
    ///
    /// It may release the lock meanwhile, to grow the pool.
    #[inline]
    pub(crate) fn receive(&mut self, index: usize) -> Option<Result<Completion>> {
        // Receives are missing if memory was short before. A message may arrive while this has the lock released.
        let is_empty = self.guard.pairs[index].receives.unread() == 0;
        let shortage = if is_empty { self.refill(index, false).err() } else { None };
        if self.guard.pairs[index].receives.is_next_bare() {
            return self.receive_bare(index);
        }
        if let Some(message) = self.take_message(index) {
            // A shortage matters only once no receive is left, and the next call reports that.
            let _ = self.refill(index, false);
            return Some(Ok(message));
        }
        let health = &self.guard.pairs[index].health;
        if health.has_ended() {
            return Some(Err(health.refusal()));
        }
        let error = shortage.map(|error| health.cause().cloned().unwrap_or(error))?;
        self.target(index, false).is_some_and(|target| self.is_starved(target)).then_some(Err(error))
    }

    /// As `receive`, for an immediate that has given its buffer back. A message needs one, however small.
    #[cold]
    fn receive_bare(&mut self, index: usize) -> Option<Result<Completion>> {
        let pool = self.refill_of(index)?.pool.clone();
        let buffer = match self.unlocked(move || pool.with_capacity(0)) {
            Ok(buffer) => Some(buffer),
            Err(error) => return Some(Err(error)),
        };
        // Another task may have taken it meanwhile.
        if !self.guard.pairs[index].receives.is_next_bare() {
            self.wakeups.recycle(buffer);
            return self.receive(index);
        }
        let mut message = self.take_message(index)?;
        *message.buffer_mut() = buffer;
        Some(Ok(message))
    }

    fn refill_of(&self, index: usize) -> Option<&Refill> {
        match self.guard.pairs[index].receives.source() {
            Source::Own(refill) => Some(refill),
            _ => self.guard.tables.shared.as_ref().map(|shared| &shared.refill),
        }
    }

    /// Takes the next message, and leaves its receive for the next `receive` or `repost` to replace.
    #[inline]
    pub(crate) fn take_message(&mut self, index: usize) -> Option<Completion> {
        let (pair, mut scope) = self.pair(index);
        pair.receives.take(&mut scope)
    }

    /// Posts the buffers of messages that were taken and have been dealt with, under one doorbell.
    #[inline]
    pub(crate) fn repost(&mut self, index: usize, buffers: &mut Vec<Buffer>) -> Result<()> {
        let Some(target) = self.target(index, false).filter(|_| !buffers.is_empty()) else { return Ok(()) };
        self.post_missing(target, buffers.drain(..)).map(drop)
    }

    /// Leaves one of the library's own wakers for the next message, or gives the failure of a pair that has ended.
    #[inline]
    pub(crate) fn watch_or_end(&mut self, index: usize, ticket: &mut Ticket, waker: &Waker) -> Option<Error> {
        // Even then it watches on a shared queue, whose receives may go on completing until the pair is in ERR.
        let ended = self.ending(index);
        if !self.will_wake(ticket, waker)
            && (ended.is_none() || matches!(self.target(index, false), Some(Target::Shared)))
        {
            self.watch_messages(index, ticket, waker.clone());
        }
        ended
    }

    #[inline]
    fn target(&self, index: usize, ignores_unread: bool) -> Option<Target> {
        match self.guard.pairs[index].receives.source() {
            Source::Own(_) => Some(Target::Own { index, ignores_unread }),
            Source::Shared { .. } => Some(Target::Shared),
            Source::Program => None,
        }
    }

    #[inline]
    fn refill(&mut self, index: usize, ignores_unread: bool) -> Result<()> {
        self.target(index, ignores_unread).map_or(Ok(()), |target| self.fill(target))
    }

    pub(super) fn refill_shared(&mut self) -> Result<()> {
        self.fill(Target::Shared)
    }

    #[inline]
    fn fill(&mut self, target: Target) -> Result<()> {
        match self.post_missing(target, iter::empty()) {
            Ok(None) => Ok(()),
            posted => self.grow_and_fill(target, posted),
        }
    }

    #[cold]
    fn grow_and_fill(&mut self, target: Target, mut posted: Result<Option<Refill>>) -> Result<()> {
        if let (Ok(Some(refill)), true) = (&posted, self.is_starved(target)) {
            // One registration fills an empty queue. If that is refused, smaller ones may still do.
            let Refill { pool, len, depth, .. } = refill.clone();
            let _ = self.unlocked(move || pool.reserve(len, depth));
            posted = self.post_missing(target, iter::empty());
        }
        while let Ok(Some(Refill { pool, len, .. })) = posted {
            // The new buffer is kept in hand, so each round posts at least one.
            posted = self
                .unlocked(move || pool.with_capacity(len))
                .and_then(|new| self.post_missing(target, iter::once(new)));
        }
        if matches!(target, Target::Shared) && posted.is_err() && self.is_starved(target) {
            self.wake_sharers();
        }
        posted.map(drop)
    }

    /// Posts what is missing, from `first` and idle buffers. If the pool must grow, it returns the refill.
    #[inline]
    fn post_missing(
        &mut self,
        target: Target,
        mut first: impl Iterator<Item = Buffer>,
    ) -> Result<Option<Refill>> {
        let Some((refill, missing, tag, queues)) =
            self.shortfall(target).filter(|shortfall| shortfall.1 != 0)
        else {
            first.for_each(|buffer| self.wakeups.recycle(Some(buffer)));
            return Ok(None);
        };
        let posted = refill.post(queues, &mut first, missing, tag)?;
        let short = (posted != missing).then(|| refill.clone());
        first.for_each(|buffer| self.wakeups.recycle(Some(buffer)));
        if let (Target::Shared, Some(shared)) = (target, &mut self.guard.tables.shared) {
            shared.has_told_readers &= posted == 0;
        }
        Ok(short)
    }

    /// What fills a queue, how many receives it lacks, and their tag.
    #[inline]
    fn shortfall(&mut self, target: Target) -> Option<(&Refill, usize, Tag, &mut Queues)> {
        let (queues, State { pairs, tables, .. }) = self.guard.split();
        let Target::Own { index, ignores_unread } = target else {
            let shared = tables.shared.as_ref()?;
            return Some((&shared.refill, shared.missing(queues), Tag::SHARED_RECEIVE, queues));
        };
        let receives = &pairs.get(index).filter(|pair| !pair.health.has_ended())?.receives;
        let Source::Own(refill) = receives.source() else { return None };
        let unread = if ignores_unread { 0 } else { receives.held() };
        // After a RESET there can be more unread messages than room.
        Some((refill, queues.receive_room(refill.key).saturating_sub(unread), receives.tag(0), queues))
    }

    /// Whether no receive is posted or will be, so that waiting would never end.
    fn is_starved(&mut self, target: Target) -> bool {
        self.shortfall(target).is_some_and(|(refill, missing, ..)| missing >= refill.depth)
    }

    /// Wakes the shared queue's readers. Each tries to refill it, or is told why that fails.
    #[cold]
    fn wake_sharers(&mut self) {
        let (queues, State { pairs, tables, .. }) = self.guard.split();
        if tables.shared.as_mut().is_some_and(|shared| !mem::replace(&mut shared.has_told_readers, true)) {
            let scope = &mut Scope { queues, tables, wakeups: self.wakeups };
            let sharers =
                pairs.iter_mut().filter(|(_, pair)| matches!(pair.receives.source(), Source::Shared { .. }));
            sharers.for_each(|(_, pair)| pair.receives.readers.wake_all(scope));
        }
    }

    /// Refills the shared queue on behalf of nobody, perhaps on a reactor's thread. So the pool grows elsewhere.
    pub(super) fn refill_shared_from_idle(&mut self) {
        let is_full = matches!(self.post_missing(Target::Shared, iter::empty()), Ok(None));
        let Some(shared) = self.guard.tables.shared.as_mut().filter(|shared| !is_full && !shared.is_growing)
        else {
            return;
        };
        shared.is_growing = true;
        let driver = self.driver.this.clone();
        self.wakeups.run_slow(move || {
            let Some(driver) = driver.upgrade() else { return };
            driver.with(|locked| {
                // Readers hear of a shortage if it leaves them no receive.
                let _ = locked.refill_shared();
                locked.guard.tables.shared.iter_mut().for_each(|shared| shared.is_growing = false);
            });
        });
    }

    /// Posts a receive into the program's memory.
    pub(crate) fn post_receive(&mut self, index: usize, span: Span<'_>, tag: u32) -> Result<()> {
        let (pair, scope) = self.pair(index);
        match pair.health.cause() {
            Some(cause) => Err(cause.clone()),
            None => scope.queues.post_receive_into(pair.receives.key, span, pair.receives.tag(tag).0),
        }
    }

    /// Forgets a pair's failure, and fills its receive queue.
    pub(crate) fn renew(&mut self, index: usize, was_reset: bool) -> Result<()> {
        self.guard.failure.clone().map_or(Ok(()), Err)?;
        let pair = &mut self.guard.pairs[index];
        pair.health.renew();
        pair.sends.renew();
        self.refill(index, was_reset)
    }

    /// Counts the pair's reuses after a failure.
    #[inline]
    pub(crate) fn epoch(&self, index: usize) -> u32 {
        self.guard.pairs[index].health.epoch()
    }

    #[inline]
    pub(crate) fn will_wake(&self, ticket: &Ticket, waker: &Waker) -> bool {
        ticket
            .0
            .and_then(|position| self.guard.tables.waiters.get(position))
            .is_some_and(|kept| kept.will_wake(waker))
    }

    /// Wakes `waker` for a message, or for the pair's end.
    pub(crate) fn watch_messages(&mut self, index: usize, ticket: &mut Ticket, waker: Waker) {
        let (pair, mut scope) = self.pair(index);
        pair.receives.readers.watch(&mut scope, ticket, Some(waker));
        self.check_for_silent_failure(index);
    }

    fn check_for_silent_failure(&mut self, index: usize) {
        let is_current = self.guard.is_emptied;
        let (pair, scope) = self.pair(index);
        if pair.receives.may_have_failed_silently(scope.queues, is_current) {
            pair.flush_if_failed(scope.wakeups);
        }
    }

    /// Gives up a reader's place. With `passes_on`, a message that it was woken for wakes another.
    #[inline]
    pub(crate) fn unwatch_messages(&mut self, index: usize, ticket: &mut Ticket, passes_on: bool) {
        let (pair, mut scope) = self.pair(index);
        if pair.receives.readers.watch(&mut scope, ticket, None) && passes_on && pair.receives.unread() != 0 {
            pair.receives.wake_a_reader(&mut scope);
            self.set_alarm();
        }
    }

    /// See `readers.rs`.
    pub(super) fn set_alarm(&mut self) {
        if !self.guard.tables.unclaimed.is_empty() && self.guard.alarm.is_none() {
            self.guard.alarm =
                Some(self.driver.clock.alarm(Instant::now() + PATIENCE, &self.driver.on_alarm));
        }
    }

    pub(super) fn wake_more_readers(&mut self) {
        self.guard.alarm = None;
        let mut unclaimed = mem::take(&mut self.guard.tables.unclaimed);
        unclaimed.retain(|&index| {
            let (pair, mut scope) = self.pair(index);
            let has_unread = pair.receives.unread() != 0;
            pair.receives.readers.look_again(&mut scope, has_unread)
        });
        self.guard.tables.unclaimed = unclaimed;
        self.set_alarm();
    }

    /// The cause, once a pair has ended.
    pub(crate) fn ending(&self, index: usize) -> Option<Error> {
        let health = &self.guard.pairs[index].health;
        health.has_ended().then(|| health.refusal())
    }

    /// Replaces the waker that is woken when a pair ends.
    pub(crate) fn watch_end(&mut self, index: usize, ticket: &mut Ticket, waker: Option<Waker>) {
        let (pair, scope) = self.pair(index);
        scope.wakeups.discard(scope.tables.waiters.replace(&mut pair.end_watchers, ticket, waker));
    }

    /// Starts to count the WRITEs with this immediate, beginning with those that are unread.
    pub(crate) fn add_counter(&mut self, index: usize, immediate: u32) -> Result<()> {
        let (pair, mut scope) = self.pair(index);
        if !scope.tables.counters.add(index, immediate) {
            let message = format_args!("cannot count the immediate {immediate}: it has a counter already");
            return Err(Error::new(ErrorKind::InvalidState, message));
        }
        pair.receives.on_counter_added(&mut scope, immediate);
        Ok(())
    }

    pub(crate) fn remove_counter(&mut self, index: usize, immediate: u32) {
        let (pair, mut scope) = self.pair(index);
        scope.tables.counters.remove(index, immediate, scope.wakeups);
        pair.receives.on_counter_dropped(&mut scope, immediate);
    }

    /// A counter's count, with all that the device has completed by now.
    pub(crate) fn count(&mut self, index: usize, immediate: u32) -> u64 {
        self.drain();
        self.guard.tables.counters.get(index, immediate).expect("its handle is alive").count()
    }

    /// Subtracts `wanted` from a count that has reached it, or gives the pair's failure.
    pub(crate) fn take_count(&mut self, index: usize, immediate: u32, wanted: u64) -> Option<Result<()>> {
        let (pair, scope) = self.pair(index);
        let is_reached = scope.tables.counters.get(index, immediate)?.take(wanted);
        is_reached.then_some(Ok(())).or_else(|| pair.health.has_ended().then(|| Err(pair.health.refusal())))
    }

    /// Replaces the waker that a counter wakes at the given count.
    pub(crate) fn watch_count(&mut self, index: usize, immediate: u32, wanted: u64, waker: Waker) {
        let counter = self.guard.tables.counters.get(index, immediate).expect("its handle is alive");
        counter.watch(Some((wanted, waker)), self.wakeups);
        self.check_for_silent_failure(index);
    }
}
