//! A queue pair's place in a driver, through which it submits requests and awaits their outcomes.

use std::mem;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use rdma_core_safe::{Buffer, BufferPool, Failed, Result};

use super::batch::Batch;
use super::pair::Pair;
use super::readers::Reader;
use super::scope::Scope;
use super::table::{Key, Outcome, Request, Topic};
use super::tag::Kind;
use super::totals::Totals;
use super::{Driver, Locked, Spin, State, Wait};
use crate::stats::Stats;

/// Dropping it removes the pair. Its queue pair must be dropped first, so that the driver sees the last completions.
pub(crate) struct Handle {
    driver: Arc<Driver>,
    index: usize,
    pool: BufferPool,
    /// Ordinary memory for borrowed bytes. It is set exactly if the pair has a protocol.
    pub(super) staging: OnceLock<BufferPool>,
    /// With its key there.
    totals: (Arc<Totals>, usize),
}

/// The entry that gets the outcome of what was submitted.
pub(crate) struct Submitted {
    pub(crate) key: Key,
    /// Set only if that has just been given to the device, so that it has no outcome yet.
    is_posted: bool,
}

impl From<Key> for Submitted {
    #[inline]
    fn from(key: Key) -> Self {
        Self { key, is_posted: false }
    }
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
        Self {
            totals: (totals.clone(), totals.add(&driver, index)),
            driver,
            index,
            pool,
            staging: OnceLock::new(),
        }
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

    /// Gives up the place of a reader that is dropped, if it has one.
    #[inline]
    pub(crate) fn drop_reader(&self, reader: &mut Reader) {
        if reader.key().is_some() && self.driver.is_ours() {
            self.driver.with(|locked| locked.leave_readers(self.index, reader, true));
        }
    }

    /// Forgets its pair's failure, and fills its receive queue. This is slow.
    pub(crate) fn renew(&self, was_reset: bool) -> Result<()> {
        let id = self.driver.with(|locked| {
            locked.drain();
            locked.guard.failure.clone().map_or(Ok(()), Err)?;
            let pair = &mut locked.guard.pairs[self.index];
            pair.renew();
            Ok::<_, rdma_core_safe::Error>(pair.receives.id)
        })?;
        self.driver.fill(Some(id), was_reset)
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

    /// Posts a request, or puts it in line.
    ///
    /// The request is taken from where it stands, since moving it would cost as much as describing it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn submit(&self, locked: &mut Locked<'_>, place: &mut Option<Request<'_>>) -> Submitted {
        let request = place.as_mut().expect("it is submitted once");
        let (queues, State { pairs, common, .. }) = locked.guard.split();
        let key = common.table.next_key();
        match pairs[self.index].sends.try_post(queues, &mut common.duties, request, Kind::Transfer, key) {
            Ok(true) => {
                // The post has left nothing in it to drop.
                mem::forget(place.take());
                Submitted { key: common.table.insert_posted(self.index), is_posted: true }
            }
            Ok(false) => self.submit_slowly(locked, request, Kind::Transfer, true).into(),
            Err(refused) => self.refuse(locked, refused, Kind::Transfer, true).into(),
        }
    }

    /// The same for a request whose completion nobody awaits, and whose failure shows only as the pair's.
    ///
    /// If `is_awaited`, a call will say Ok for it once it is posted. Unless that has happened, this returns the key of an
    /// entry that tells when.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn submit_detached(
        &self,
        locked: &mut Locked<'_>,
        place: &mut Option<Request<'_>>,
        is_awaited: bool,
    ) -> Option<Key> {
        let request = place.as_mut().expect("it is submitted once");
        let (queues, State { pairs, common, .. }) = locked.guard.split();
        let sends = &mut pairs[self.index].sends;
        let key = match sends.try_post(queues, &mut common.duties, request, Kind::Detached, Key(0)) {
            Ok(true) => {
                mem::forget(place.take());
                if is_awaited {
                    sends.order.promise();
                }
                return None;
            }
            Ok(false) => self.submit_slowly(locked, request, Kind::Detached, is_awaited),
            Err(refused) => self.refuse(locked, refused, Kind::Detached, is_awaited),
        };
        is_awaited.then_some(key)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.driver.is_ours() {
            return mem::forget(self.driver.clone());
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

/// A [`Pending`] between two polls, for what cannot keep the borrow of its handle. Resume it to drop it.
pub(crate) struct Parked(Progress, Spin);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    New,
    Submitted(Key),
    Finished,
}

/// One poll of a [`Pending`].
struct Step<'a, S> {
    index: usize,
    progress: &'a mut Progress,
    submit: S,
    /// Where the entry's batch goes, if it has one.
    batch: Option<&'a mut Option<Box<Batch>>>,
}

impl<'a> Pending<'a> {
    #[inline]
    pub(crate) fn new(handle: &'a Handle) -> Self {
        Self { handle, progress: Progress::New, spin: Spin::default() }
    }

    pub(crate) fn of(handle: &'a Handle, key: Key) -> Self {
        Self { handle, progress: Progress::Submitted(key), spin: Spin::default() }
    }

    pub(crate) fn park(mut self) -> Parked {
        Parked(mem::replace(&mut self.progress, Progress::Finished), mem::take(&mut self.spin))
    }

    /// Makes it spin only for what is left of the time of an earlier wait.
    pub(crate) fn continue_spin(&mut self, mut earlier: Self) {
        self.spin = mem::take(&mut earlier.spin);
    }

    pub(crate) fn resume(handle: &'a Handle, Parked(progress, spin): Parked) -> Self {
        Self { handle, progress, spin }
    }

    #[inline]
    pub(crate) fn is_new(&self) -> bool {
        self.progress == Progress::New
    }

    #[inline]
    pub(crate) fn is_finished(&self) -> bool {
        self.progress == Progress::Finished
    }

    /// Goes on from a request that was submitted elsewhere. With no key, there is nothing to wait for.
    #[inline]
    pub(crate) fn follow(&mut self, key: Option<Key>) {
        debug_assert!(self.is_new());
        self.progress = key.map_or(Progress::Finished, Progress::Submitted);
    }

    /// The common case of a poll that follows a wake-up, for speed: it takes the buffer of an entry that has succeeded.
    #[inline]
    pub(crate) fn collect_at_once(&mut self) -> Option<Option<Buffer>> {
        let Progress::Submitted(key) = self.progress else { return None };
        // This wakes nobody and puts nobody to sleep, so the bare lock will do.
        let State { pairs, common, .. } = &mut *self.handle.driver.state.lock();
        let sends = &mut pairs[self.handle.index].sends;
        if sends.is_due_at_collection() {
            return None;
        }
        let buffer = common.table.collect(key)?.ok()?;
        sends.on_collected();
        self.progress = Progress::Finished;
        Some(buffer)
    }

    /// Waits for the outcome, and at the first poll calls `submit`. A failure is left for [`take_failure`](Self::take_failure),
    /// so that a success fits in registers. `batch` gets the entry's batch either way.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn poll_with(
        &mut self,
        waker: &Waker,
        submit: impl FnMut(&mut Locked<'_>) -> Submitted,
        batch: Option<&mut Option<Box<Batch>>>,
    ) -> Poll<Result<Option<Buffer>, ()>> {
        let mut step = Step { index: self.handle.index, progress: &mut self.progress, submit, batch };
        self.handle.driver.poll(&mut step, &mut self.spin, waker)
    }

    #[cold]
    pub(crate) fn take_failure(&mut self) -> Failed<Option<Buffer>> {
        let Progress::Submitted(key) = mem::replace(&mut self.progress, Progress::Finished) else {
            unreachable!("it has failed")
        };
        self.handle.with(|pair, scope| pair.take_failure(scope, key))
    }

    /// Makes sure that no more of it is posted. It then ends with what was. If anything had not been posted, this returns
    /// that request's buffer.
    pub(crate) fn withdraw(&self) -> Option<Option<Buffer>> {
        let Progress::Submitted(key) = self.progress else { return None };
        self.handle.driver.check_process().ok()?;
        self.handle.with(|pair, scope| pair.withdraw(scope, key, false))
    }

    #[inline(never)]
    fn abandon(handle: &Handle, key: Key) {
        if handle.driver.is_ours() {
            handle.with(|pair, scope| pair.abandon(scope, key));
        }
    }
}

impl<S: FnMut(&mut Locked<'_>) -> Submitted> Wait for Step<'_, S> {
    type Output = Result<Option<Buffer>, ()>;

    #[inline]
    fn is_new(&self) -> bool {
        *self.progress == Progress::New
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn start(&mut self, locked: &mut Locked<'_>) -> bool {
        let Submitted { key, is_posted } = (self.submit)(locked);
        *self.progress = Progress::Submitted(key);
        is_posted
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn check(&mut self, locked: &mut Locked<'_>) -> Option<Self::Output> {
        let key = self.key().expect("a future was polled after it had finished");
        let State { pairs, common, .. } = &mut *locked.guard;
        if let Some(batch) = &mut self.batch
            && common.table[key].is_answered()
        {
            **batch = common.table[key].batch.take();
        }
        let outcome = common.table.collect(key)?;
        if outcome.is_ok() {
            *self.progress = Progress::Finished;
            if pairs[self.index].sends.on_collected() {
                locked.post_line(self.index);
            }
        }
        Some(outcome)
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
        self.handle.driver.check_process().map_err(|error| Failed::new(error, None))?;
        let this = self.get_mut();
        this.poll_with(context.waker(), |_| unreachable!("it has a key"), None)
            .map_err(|()| this.take_failure())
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
