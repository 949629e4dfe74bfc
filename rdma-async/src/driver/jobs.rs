//! The driver's slow work, which is growing pools. It runs in the background, and holds no lock while it registers.
//!
//! Borrowed bytes for which the pool had no idle buffer keep their place in line in ordinary memory, until a job has pinned
//! them. If memory is short, that takes earlier requests or other connections giving some back. No event tells of the
//! latter, so the job tries at intervals.

use std::iter;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_io::Timer;
use rdma_core_safe::internal::RequestExt;
use rdma_core_safe::{Buffer, BufferPool, Error, ErrorKind, Queues, Result};

use super::line::unpinned;
use super::pair::Pair;
use super::receive_queue::Receives;
use super::refill::Refill;
use super::scope::{Job, PairId, Scope, Worker};
use super::send_queue::Flow;
use super::table::{Key, Work};
use super::tag::Tag;
use super::{Driver, Locked, State};
use crate::wake::{Wakeups, detach, in_background};

/// The first and the longest pause between tries.
const PAUSES: (Duration, Duration) = (Duration::from_micros(100), Duration::from_millis(50));
/// How long it tries with nothing of its own queue's left to wait for.
const PATIENCE: Duration = Duration::from_secs(1);

impl Worker for Driver {
    fn start(self: Arc<Self>, job: Job) {
        let driver = Arc::downgrade(&self);
        match job {
            Job::Grow(pair) => in_background(move || {
                if let Some(driver) = driver.upgrade() {
                    driver.grow(pair);
                }
            }),
            Job::Pin(pair, pool, bytes) => detach(pin(driver, pair, pool, bytes)),
        }
    }
}

impl Locked<'_> {
    fn find(&mut self, id: PairId) -> Option<(&mut Pair, Scope<'_>)> {
        self.guard.pairs.get(id.index).is_some_and(|pair| pair.receives.id == id).then(|| self.pair(id.index))
    }

    /// Runs `work` on what keeps a pair's receives posted, or with no pair, the shared ones.
    fn with_refill<R>(
        &mut self,
        pair: Option<PairId>,
        work: impl FnOnce(&mut Refill, Tag, &mut Queues, &mut Wakeups) -> R,
    ) -> Option<R> {
        let (queues, State { pairs, common, .. }) = self.guard.split();
        let (refill, tag) = match pair {
            Some(id) => pairs
                .get_mut(id.index)
                .filter(|pair| pair.receives.id == id)?
                .receives
                .refill(&mut common.refill)?,
            None => (common.refill.as_mut()?, Tag::SHARED_RECEIVE),
        };
        Some(work(refill, tag, queues, self.wakeups))
    }
}

/// What a queue still lacks.
struct Shortfall {
    pool: BufferPool,
    len: usize,
    count: usize,
    extra: usize,
}

impl Driver {
    /// Posts what a queue lacks, from `fresh` and from idle buffers. With `ignores_unread`, no message holds the sender back.
    fn post_missing(
        &self,
        pair: Option<PairId>,
        fresh: Option<Buffer>,
        ignores_unread: bool,
    ) -> Result<Option<Shortfall>> {
        let mut fresh = fresh.into_iter();
        self.with(|locked| {
            locked.with_refill(pair, |refill, tag, queues, wakeups| {
                let withheld = refill.withheld;
                refill.withheld = if ignores_unread { 0 } else { withheld };
                let posted = refill.post(queues, &mut fresh, tag, wakeups);
                let shortfall = Shortfall {
                    pool: refill.pool.clone(),
                    len: refill.len,
                    count: refill.missing(queues),
                    extra: refill.extra,
                };
                refill.withheld = withheld;
                posted.map(|_| shortfall)
            })
        })
        .transpose()
    }

    /// Fills a receive queue that is new or was reset.
    pub(super) fn fill(&self, pair: Option<PairId>, ignores_unread: bool) -> Result<()> {
        if let Some(Shortfall { pool, len, count: count @ 1.., extra }) =
            self.post_missing(pair, None, ignores_unread)?
        {
            // One registration fills it. If that is refused, smaller ones may still do.
            let _ = pool.reserve(len, count + extra);
        }
        self.fill_singly(pair, ignores_unread).map(drop)
    }

    /// Returns the queue's shortfall, which is then 0.
    fn fill_singly(&self, pair: Option<PairId>, ignores_unread: bool) -> Result<Option<Shortfall>> {
        let mut fresh = None;
        loop {
            match self.post_missing(pair, fresh, ignores_unread)? {
                // The new buffer is kept in hand, so each round posts at least one.
                Some(Shortfall { pool, len, count: 1.., .. }) => fresh = Some(pool.with_capacity(len)?),
                full => return Ok(full),
            }
        }
    }

    /// Fills a receive queue, leaves a buffer for the reader that may wait for one, and wakes those who have news.
    fn grow(&self, pair: Option<PairId>) {
        while let Some(full) = self.fill_singly(pair, false).transpose() {
            let spare = full.and_then(|Shortfall { pool, len, .. }| pool.with_capacity(len));
            if self.with(|locked| locked.finish_growing(pair, spare)) {
                return;
            }
        }
    }
}

impl Locked<'_> {
    /// Returns false if more receives have been used meanwhile. Nobody else would start a job for those.
    fn finish_growing(&mut self, pair: Option<PairId>, spare: Result<Buffer>) -> bool {
        let (mut spare, mut grown) = match spare {
            Ok(spare) => (Some(spare), Ok(())),
            Err(error) => (None, Err(error)),
        };
        let is_starved = self.with_refill(pair, |refill, tag, queues, wakeups| {
            refill.keep_spare(spare.take_if(|_| !refill.has_ended), wakeups);
            match refill.post(queues, iter::empty(), tag, wakeups) {
                Ok(false) if grown.is_ok() => return None,
                Ok(_) => {}
                Err(error) => grown = Err(error),
            }
            Some(refill.stop_growing(queues, grown))
        });
        self.wakeups.recycle(spare);
        let Some(Some(is_starved)) = is_starved else { return is_starved.is_none() };
        let (queues, State { pairs, common, .. }) = self.guard.split();
        let scope = &mut Scope { queues, common, wakeups: self.wakeups };
        let mut tell = |pair: &mut Pair| {
            if is_starved || pair.receives.unread() != 0 {
                pair.receives.readers.wake_all(scope);
            }
        };
        match pair {
            Some(id) => tell(&mut pairs[id.index]),
            None => pairs
                .iter_mut()
                .filter(|(_, pair)| matches!(pair.receives.receives, Receives::Shared { .. }))
                .for_each(|(_, pair)| tell(pair)),
        }
        true
    }
}

/// What is to follow a try at pinning.
enum Next {
    Pin(Arc<[u8]>),
    /// Another, when earlier requests may have finished.
    AwaitOwn,
    AwaitOthers,
}

/// Pins the bytes in a pair's line in their order, beginning with these, until none is left.
async fn pin(driver: Weak<Driver>, pair: PairId, pool: BufferPool, mut bytes: Arc<[u8]>) {
    let mut pause = PAUSES.0;
    let mut idle = Duration::ZERO;
    loop {
        let copy = pool.copy_from(&bytes);
        let next = driver.upgrade().and_then(|driver| {
            driver.with(|locked| {
                let (pair, mut scope) = locked.find(pair)?;
                pair.on_pinned(&mut scope, &bytes, copy, idle >= PATIENCE)
            })
        });
        idle = match next {
            None => return,
            Some(Next::Pin(next)) => {
                bytes = next;
                pause = PAUSES.0;
                idle = Duration::ZERO;
                continue;
            }
            Some(Next::AwaitOwn) => Duration::ZERO,
            Some(Next::AwaitOthers) => idle + pause,
        };
        Timer::after(pause).await;
        pause = PAUSES.1.min(2 * pause);
    }
}

impl Pair {
    fn on_pinned(
        &mut self,
        scope: &mut Scope<'_>,
        bytes: &Arc<[u8]>,
        copy: Result<Buffer>,
        is_late: bool,
    ) -> Option<Next> {
        let is_theirs =
            |&key: &_| unpinned(&scope.common.table, key).is_some_and(|first| Arc::ptr_eq(first, bytes));
        match (self.sends.first_unpinned.filter(is_theirs), copy) {
            // They were withdrawn, or have gone inline.
            (None, copy) => scope.wakeups.recycle(copy.ok()),
            (Some(key), Ok(buffer)) => {
                self.sends.pass_unpinned(&scope.common.table);
                if let Some(Work::Request { request, unpinned, .. }) = &mut scope.common.table[key].work {
                    request.replace_buffer(buffer);
                    *unpinned = None;
                }
                self.post_line(scope);
            }
            (Some(key), Err(error)) => {
                let outstanding = self.sends.outstanding(scope.queues);
                let is_next = self.sends.line.first() == Some(key) && self.sends.flow() == Flow::Open;
                if !is_next
                    || self.sends.order.awaits_completion(outstanding)
                    || scope.queues.send_room(self.sends.key) == 0
                {
                    return Some(Next::AwaitOwn);
                }
                if self.is_reliable && self.sends.order.ends_unsignalled(outstanding) {
                    // Unsignalled requests keep their memory until a later one completes.
                    self.sends.mark_first(scope);
                    self.post_line(scope);
                    return Some(Next::AwaitOwn);
                }
                if error.kind() == ErrorKind::OutOfResources && !is_late {
                    return Some(Next::AwaitOthers);
                }
                self.give_up_pinning(scope, key, error);
            }
        }
        let next = self.sends.first_unpinned.and_then(|key| unpinned(&scope.common.table, key).cloned());
        self.is_pinning = next.is_some();
        next.map(Next::Pin)
    }

    /// Fails the first in line and all behind it. A message behind a WRITE would otherwise pass for the proof that it has landed.
    fn give_up_pinning(&mut self, scope: &mut Scope<'_>, key: Key, error: Error) {
        let message = format_args!("it was not posted, because an earlier request was not: {error}");
        let later = Error::new(error.kind(), message);
        scope.common.table[key].record_failure(error.clone());
        // Each future is told, so the pair lives on unless one of them has none.
        if self.sends.has_detached(&scope.common.table) {
            self.stop(error);
            self.end(scope);
        } else {
            self.sends.fail_line(scope, &later);
        }
    }
}
