//! A queue pair's place in a driver, through which it submits requests and awaits their outcomes.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use rdma_core_safe::internal::RequestExt;
use rdma_core_safe::{Buffer, BufferPool, Result};

use super::pair::Pair;
use super::scope::Scope;
use super::send_queue::Flow;
use super::table::{Key, Outcome, Request, Topic};
use super::tag::Kind;
use super::totals::Totals;
use super::transfers::copy;
use super::{Driver, Locked, Spin, State, Wait};
use crate::stats::Stats;

/// The most borrowed bytes that are copied under the lock. Releasing it would cost more.
const SHORT_COPY: usize = 256;

/// Dropping it removes the pair. Its queue pair must be dropped first, so that the driver sees the last completions.
pub(crate) struct Handle {
    driver: Arc<Driver>,
    index: usize,
    pool: BufferPool,
    /// With its key there.
    totals: (Arc<Totals>, usize),
}

impl Handle {
    /// Adds the pair that `make` returns for an index. Borrowed bytes are copied to `pool`.
    pub(crate) fn new(
        driver: Arc<Driver>,
        pool: BufferPool,
        totals: &Arc<Totals>,
        make: impl FnOnce(usize) -> Pair,
    ) -> Self {
        let index = driver.with(|locked| {
            // The queue must hold nothing of an earlier queue pair with the same number.
            locked.drain();
            let State { pairs, routes, common, .. } = &mut *locked.guard;
            let index = pairs.vacant_key();
            let pair = make(index);
            routes.insert(pair.number(), index);
            common.table.add_pair(index);
            pairs.insert(pair);
            let (pair, mut scope) = locked.pair(index);
            if pair.receives.is_datagram() {
                pair.receives.serve_itself(&mut scope);
            }
            index
        });
        Self { totals: (totals.clone(), totals.add(&driver, index)), driver, index, pool }
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Driver {
        &self.driver
    }

    /// Its pair's index in the driver.
    #[inline]
    pub(crate) fn index(&self) -> usize {
        self.index
    }

    #[inline]
    pub(crate) fn pool(&self) -> &BufferPool {
        &self.pool
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats { registered_bytes: self.pool.registered_bytes(), ..self.driver.stats(self.index) }
    }

    /// Runs `work` on its pair, under the lock.
    #[inline]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut Pair, &mut Scope<'_>) -> R) -> R {
        self.driver.with(|locked| {
            let (pair, mut scope) = locked.pair(self.index);
            work(pair, &mut scope)
        })
    }

    /// The same, once all that the device has completed by now has been taken in.
    pub(crate) fn with_current<R>(&self, work: impl FnOnce(&mut Pair, &mut Scope<'_>) -> R) -> R {
        self.driver.with(|locked| {
            locked.drain();
            let (pair, mut scope) = locked.pair(self.index);
            work(pair, &mut scope)
        })
    }

    /// Forgets its pair's failure, and fills its receive queue. This is slow.
    pub(crate) fn renew(&self, was_reset: bool) -> Result<()> {
        let key = self.driver.with(|locked| {
            locked.drain();
            locked.guard.failure.clone().map_or(Ok(()), Err)?;
            Ok::<_, rdma_core_safe::Error>(locked.guard.pairs[self.index].renew())
        })?;
        self.driver.fill(Some((self.index, key)), was_reset)
    }

    /// Waits until `check` finds something, which it tries whenever there is news on `topic`.
    pub(crate) async fn until<R>(
        &self,
        topic: Topic,
        check: impl Fn(&mut Pair, &mut Scope<'_>) -> Option<R>,
    ) -> R {
        loop {
            match self
                .with_current(|pair, scope| check(pair, scope).ok_or_else(|| pair.watch_topic(scope, topic)))
            {
                Ok(found) => return found,
                // News has no outcome.
                Err(key) => drop(Pending::of(self, key).await),
            }
        }
    }

    /// Posts a request, or puts it in line. Returns the key of the entry that gets its outcome.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn submit(&self, locked: &mut Locked<'_>, request: &mut Request<'_>) -> Key {
        let (pair, mut scope) = locked.pair(self.index);
        if !pair.sends.can_post(&scope, request) || pair.sends.gathers(scope.queues, request) {
            let key = scope.common.table.insert(self.index, 0);
            self.submit_slowly(locked, request, Kind::Transfer, key);
            return key;
        }
        match pair.sends.post(scope.queues, request, Kind::Transfer, scope.common.table.next_key()) {
            Ok(()) => scope.common.table.insert(self.index, 1),
            Err(refused) => {
                let key = scope.common.table.insert(self.index, 0);
                pair.on_refused(&mut scope, Kind::Transfer, key, refused);
                key
            }
        }
    }

    /// The same for a request whose completion nobody awaits, and whose failure shows only as the pair's.
    ///
    /// If `is_awaited`, a call will say Ok for it once it is posted. Unless that has happened, this returns the key of an
    /// entry that tells when.
    #[inline]
    pub(crate) fn submit_detached(
        &self,
        locked: &mut Locked<'_>,
        request: &mut Request<'_>,
        is_awaited: bool,
    ) -> Option<Key> {
        let (pair, scope) = locked.pair(self.index);
        let posted = pair
            .sends
            .can_post(&scope, request)
            .then(|| pair.sends.post(scope.queues, request, Kind::Detached, Key(0)));
        if let Some(Ok(())) = posted {
            if is_awaited {
                pair.sends.order.promise();
            }
            return None;
        }
        let table = &mut scope.common.table;
        let key = if is_awaited { table.insert(self.index, 0) } else { table.insert_abandoned(self.index) };
        if let Some(Err(refused)) = posted {
            let (pair, mut scope) = locked.pair(self.index);
            pair.on_refused(&mut scope, Kind::Detached, key, refused);
        } else {
            if is_awaited && pair.sends.room(&scope) == 0 {
                // A task that only sends has no other occasion to poll.
                locked.poll_queue();
            }
            self.submit_slowly(locked, request, Kind::Detached, key);
        }
        is_awaited.then_some(key)
    }

    /// Submits a request that cannot be posted as it is, or not now.
    #[inline(never)]
    fn submit_slowly(&self, locked: &mut Locked<'_>, request: &mut Request<'_>, kind: Kind, key: Key) {
        let (pair, mut scope) = locked.pair(self.index);
        let gathers = kind == Kind::Transfer && pair.sends.gathers(scope.queues, request);
        let bytes = request.borrowed();
        let mut unpinned = None;
        if !bytes.is_empty() && pair.sends.flow() != Flow::Stopped {
            if !gathers {
                // With what was gathered out of the way, it may go inline after all.
                pair.post_line(&mut scope);
            }
            if gathers || !pair.sends.can_post(&scope, request) {
                // A later request must not take the memory that an earlier one waits for.
                let pool = Some(&self.pool).filter(|_| pair.sends.first_unpinned.is_none());
                let copy = || copy(bytes, pool);
                match if bytes.len() <= SHORT_COPY { copy() } else { locked.unlocked(copy) } {
                    Ok(buffer) => drop(request.replace_buffer(buffer)),
                    Err(bytes) => unpinned = Some(bytes),
                }
            }
        }
        let (pair, mut scope) = locked.pair(self.index);
        if gathers || !pair.sends.can_post(&scope, request) {
            pair.enqueue(&mut scope, key, kind, request, unpinned, &self.pool);
            // While the lock was released, what it counted on may have completed.
            if !gathers || bytes.len() > SHORT_COPY && !pair.sends.gathers(scope.queues, request) {
                pair.post_line(&mut scope);
            }
            return;
        }
        match pair.sends.post(scope.queues, request, kind, key) {
            Ok(()) => pair.sends.on_posted(&mut scope.common.table, scope.wakeups, kind, key),
            Err(refused) => pair.on_refused(&mut scope, kind, key, refused),
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.driver.is_ours() {
            return std::mem::forget(self.driver.clone());
        }
        self.totals.0.remove(self.totals.1);
        let pair = self.driver.with(|locked| {
            let (pair, mut scope) = locked.pair(self.index);
            pair.end(&mut scope);
            locked.drain();
            let (pair, mut scope) = locked.pair(self.index);
            pair.clear(&mut scope);
            let pair = locked.guard.pairs.remove(self.index);
            locked.guard.routes.remove(pair.number(), self.index);
            // Its unread messages no longer hold shared receives back.
            locked.follow_up();
            pair
        });
        drop(pair);
    }
}

/// The part of a future that awaits an entry's outcome. Dropping it withdraws what has not been posted.
pub(crate) struct Pending<'a> {
    pub(crate) handle: &'a Handle,
    progress: Progress,
    spin: Spin,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    New,
    Submitted(Key),
    Finished,
}

/// One poll of a [`Pending`].
struct Step<'a, S, C> {
    index: usize,
    progress: &'a mut Progress,
    submit: S,
    collect: C,
}

impl<'a> Pending<'a> {
    #[inline]
    pub(crate) fn new(handle: &'a Handle) -> Self {
        Self { handle, progress: Progress::New, spin: Spin::default() }
    }

    pub(crate) fn of(handle: &'a Handle, key: Key) -> Self {
        Self { handle, progress: Progress::Submitted(key), spin: Spin::default() }
    }

    #[inline]
    pub(crate) fn is_new(&self) -> bool {
        self.progress == Progress::New
    }

    /// At the first poll it calls `submit`. It ends when `collect` has taken the entry's outcome.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn poll_with<R>(
        &mut self,
        waker: &Waker,
        submit: impl FnMut(&mut Locked<'_>) -> Key,
        collect: impl FnMut(&mut Pair, &mut Scope<'_>, Key) -> Option<R>,
    ) -> Poll<R> {
        let mut step = Step { index: self.handle.index, progress: &mut self.progress, submit, collect };
        self.handle.driver.poll(&mut step, &mut self.spin, waker)
    }

    /// Makes sure that no more of it is posted. It then ends with what was. If anything had not been posted, this returns
    /// that request's buffer.
    pub(crate) fn withdraw(&self) -> Option<Option<Buffer>> {
        let Progress::Submitted(key) = self.progress else { return None };
        self.handle.driver.check_process().ok()?;
        self.handle.with(|pair, scope| pair.withdraw(scope, key))
    }

    #[inline(never)]
    fn abandon(handle: &Handle, key: Key) {
        if handle.driver.is_ours() {
            handle.with(|pair, scope| pair.abandon(scope, key));
        }
    }
}

impl<R, S, C> Wait for Step<'_, S, C>
where
    S: FnMut(&mut Locked<'_>) -> Key,
    C: FnMut(&mut Pair, &mut Scope<'_>, Key) -> Option<R>,
{
    type Output = R;

    #[inline]
    fn is_new(&self) -> bool {
        *self.progress == Progress::New
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn start(&mut self, locked: &mut Locked<'_>) {
        *self.progress = Progress::Submitted((self.submit)(locked));
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn check(&mut self, locked: &mut Locked<'_>) -> Option<R> {
        let key = self.key().expect("a future was polled after it had finished");
        if !locked.guard.common.table[key].is_answered() {
            return None;
        }
        let (pair, mut scope) = locked.pair(self.index);
        let output = (self.collect)(pair, &mut scope, key)?;
        *self.progress = Progress::Finished;
        Some(output)
    }

    #[inline]
    fn key(&self) -> Option<Key> {
        if let Progress::Submitted(key) = *self.progress { Some(key) } else { None }
    }

    #[inline]
    fn watch(&mut self, locked: &mut Locked<'_>, waker: Waker) {
        let key = self.key().expect("it has been checked");
        locked.guard.common.table.watch(key, waker, locked.wakeups);
    }
}

/// For one that was made [`of`](Pending::of) a key.
impl Future for Pending<'_> {
    type Output = Outcome;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome> {
        self.handle.driver.check_process().map_err(|error| rdma_core_safe::Failed::new(error, None))?;
        self.get_mut().poll_with(context.waker(), |_| unreachable!("it has a key"), Pair::collect)
    }
}

impl Drop for Pending<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Progress::Submitted(key) = self.progress {
            Self::abandon(self.handle, key);
        }
    }
}
