//! Requests that cannot simply be posted: copying their bytes, putting them in line, and withdrawing them.

use std::sync::Arc;

use rdma_core_safe::internal::{BufferExt, QueuesExt, RcRequestExt, RequestExt};
use rdma_core_safe::{Buffer, BufferPool, Failed, RemoteRegion, Result};

use super::batch::Batch;
use super::handle::Handle;
use super::order::{verb_of, verb_of_batch};
use super::pair::Pair;
use super::scope::{Job, Scope};
use super::send_queue::Flow;
use super::table::{Key, Line, Request, Topic, Work};
use super::tag::Kind;
use super::{Locked, State};

/// The most borrowed bytes that are copied under the lock. Releasing it would cost more.
const SHORT_COPY: usize = 256;

/// Copies bytes to an idle buffer of `pool`, or else to the heap. Growing the pool would be slow.
fn copy(bytes: &[u8], pool: Option<&BufferPool>) -> Result<Buffer, Arc<[u8]>> {
    let mut buffer =
        pool.and_then(|pool| pool.take_idle(bytes.len())).ok_or_else(|| Arc::<[u8]>::from(bytes))?;
    buffer.select_to_overwrite(bytes.len()).copy_from_slice(bytes);
    Ok(buffer)
}

impl Handle {
    #[cold]
    pub(super) fn refuse(
        &self,
        locked: &mut Locked<'_>,
        refused: Failed<Option<Buffer>>,
        kind: Kind,
        is_awaited: bool,
    ) -> Key {
        let (pair, mut scope) = locked.pair(self.index());
        let key = scope.common.table.insert_for(self.index(), is_awaited);
        pair.on_refused(&mut scope, kind, key, refused);
        key
    }

    /// Submits a request that could not be posted as it was, or not then. Returns its entry's key.
    #[inline(never)]
    pub(super) fn submit_slowly(
        &self,
        locked: &mut Locked<'_>,
        request: &mut Request<'_>,
        kind: Kind,
        is_awaited: bool,
    ) -> Key {
        let (pair, mut scope) = locked.pair(self.index());
        let bytes = request.borrowed();
        let mut unpinned = None;
        if pair.sends.takes_inline(request, bytes.len()) {
            // What was gathered may have been all that was in its way.
            pair.post_line(&mut scope);
            if kind == Kind::Detached && is_awaited && pair.sends.room(&scope) == 0 {
                // A task that only sends has no other occasion to poll.
                locked.poll_queue();
            }
            if let Some(key) = self.try_again(locked, request, kind, is_awaited) {
                return key;
            }
        }
        if !bytes.is_empty() {
            // A later request must not take the memory that an earlier one waits for.
            let pool =
                Some(self.pool()).filter(|_| locked.guard.pairs[self.index()].sends.first_unpinned.is_none());
            let copy = || copy(bytes, pool);
            match if bytes.len() <= SHORT_COPY { copy() } else { locked.unlocked(copy) } {
                Ok(buffer) => {
                    request.replace_buffer(buffer);
                    return self
                        .try_again(locked, request, kind, is_awaited)
                        .unwrap_or_else(|| self.submit_slowly(locked, request, kind, is_awaited));
                }
                Err(bytes) => unpinned = Some(bytes),
            }
        }
        let (pair, mut scope) = locked.pair(self.index());
        let key = scope.common.table.insert_for(self.index(), is_awaited);
        pair.enqueue(&mut scope, key, kind, request, unpinned, self.pool());
        pair.post_line(&mut scope);
        key
    }

    /// Returns the key of the request's entry, unless it must wait.
    fn try_again(
        &self,
        locked: &mut Locked<'_>,
        request: &mut Request<'_>,
        kind: Kind,
        is_awaited: bool,
    ) -> Option<Key> {
        let (queues, State { pairs, common, .. }) = locked.guard.split();
        let sends = &mut pairs[self.index()].sends;
        match sends.try_post(queues, &mut common.duties, request, kind, common.table.next_key()) {
            Ok(true) => {
                let key = common.table.insert_for(self.index(), is_awaited);
                sends.on_posted(&mut common.table, locked.wakeups, kind, key);
                Some(key)
            }
            Ok(false) => None,
            Err(refused) => Some(self.refuse(locked, refused, kind, is_awaited)),
        }
    }
}

impl Pair {
    /// Checks a request, and moves it to the end of the line. `unpinned` is a copy of any bytes that it borrows.
    fn enqueue(
        &mut self,
        scope: &mut Scope<'_>,
        key: Key,
        kind: Kind,
        request: &mut Request<'_>,
        unpinned: Option<Arc<[u8]>>,
        pool: &BufferPool,
    ) {
        if let Err(error) = self.check(scope, request) {
            return self.refuse(scope, key, Failed::new(error, request.take_buffer()));
        }
        debug_assert_eq!(unpinned.is_some(), !request.borrowed().is_empty());
        if self.sends.order.waits_for_all(|| verb_of(request)) {
            self.enqueue_marker_read(scope, request.remote().unwrap_or_default(), pool);
        }
        self.pin_later(scope, unpinned.as_ref(), pool);
        self.sends.enqueue(scope, key, Work::Request { request: request.take_owned(), kind, unpinned });
    }

    /// Fails if it has stopped, or the request is invalid.
    #[inline]
    fn check(&self, scope: &mut Scope<'_>, request: &Request<'_>) -> Result<()> {
        if self.sends.flow() == Flow::Stopped {
            return Err(self.health.refusal());
        }
        scope.queues.check_send(self.sends.key, request)
    }

    #[inline]
    fn pin_later(&mut self, scope: &mut Scope<'_>, unpinned: Option<&Arc<[u8]>>, pool: &BufferPool) {
        if let Some(bytes) = unpinned
            && !std::mem::replace(&mut self.is_pinning, true)
        {
            scope.start(Job::Pin(self.receives.id, pool.clone(), bytes.clone()));
        }
    }

    /// Makes sure that a READ of `remote`, which must wait for all before it, gets its turn.
    #[cold]
    fn enqueue_marker_read(&mut self, scope: &mut Scope<'_>, remote: RemoteRegion, pool: &BufferPool) {
        if remote.is_empty() || !self.sends.ends_unsignalled(scope.queues) {
            return;
        }
        let mut request = rdma_core_safe::Request::read_unpinned(remote).erase_transport();
        let unpinned =
            copy(request.borrowed(), Some(pool)).map(|buffer| request.replace_buffer(buffer)).err();
        self.pin_later(scope, unpinned.as_ref(), pool);
        self.sends.marker_reads += 1;
        let key = scope.common.table.insert_abandoned(self.index);
        self.sends.enqueue(
            scope,
            key,
            Work::Request { request: request.take_owned(), kind: Kind::Marker, unpinned },
        );
    }

    /// Checks a whole batch, and then starts it. Returns its entry's key.
    pub(crate) fn submit_batch(
        &mut self,
        scope: &mut Scope<'_>,
        mut batch: Box<Batch>,
        pool: &BufferPool,
    ) -> Key {
        let key = scope.common.table.insert(self.index);
        let has_protocol = self.protocol.is_some();
        // A protocol carries the immediate by its own means.
        let immediate = batch.immediate.filter(|_| !has_protocol);
        let mut checked = batch.samples(immediate).try_for_each(|sample| self.check(scope, &sample));
        if self.sends.flow() == Flow::Stopped {
            checked = Err(self.health.refusal());
        }
        batch.chain_len = self.sends.chain_len;
        batch.completes_on_delivery = self.sends.order.completes_on_delivery(batch.operation());
        if checked.is_err() {
            batch.release(scope.wakeups);
        } else if !has_protocol && self.sends.order.waits_for_all(|| verb_of_batch(batch.operation())) {
            self.enqueue_marker_read(scope, batch.first_remote(), pool);
        }
        scope.common.table[key].batch = Some(batch);
        match checked {
            Ok(()) if has_protocol => {
                scope.common.table[key].count_post();
                self.with_protocol(scope, |protocol, io| protocol.submit_batch(io, key));
            }
            Ok(()) => {
                self.sends.enqueue(scope, key, Work::Batch);
                self.post_line(scope);
            }
            Err(error) => self.refuse(scope, key, Failed::new(error, None)),
        }
        key
    }

    /// Returns the key of an entry that is answered at the next news on `topic`.
    pub(super) fn watch_topic(&mut self, scope: &mut Scope<'_>, topic: Topic) -> Key {
        let key = scope.common.table.insert(self.index);
        scope.common.table.push_back(self.watchers(topic), key, Work::News(topic));
        key
    }

    fn watchers(&mut self, topic: Topic) -> &mut Line {
        match topic {
            Topic::End => &mut self.end_watchers,
            Topic::Delivery => &mut self.sends.closers,
        }
    }

    /// Takes the outcome of an entry that has failed, after which its key is void.
    pub(super) fn take_failure(&mut self, scope: &mut Scope<'_>, key: Key) -> Failed<Option<Buffer>> {
        let failed = scope.common.table.take_failure(key, scope.wakeups);
        if self.sends.on_collected() {
            self.post_line(scope);
        }
        failed
    }

    /// Takes what waits of a transfer out of the line. It then ends with what was posted. If anything did wait, this returns
    /// that request's buffer. `is_dropped` says that nobody will wait for the rest.
    pub(super) fn withdraw(
        &mut self,
        scope: &mut Scope<'_>,
        key: Key,
        is_dropped: bool,
    ) -> Option<Option<Buffer>> {
        let buffer = match *scope.common.table[key].work.as_ref()? {
            Work::Protocol(work) => {
                return self.with_protocol(scope, |protocol, io| protocol.withdraw(io, work, is_dropped));
            }
            Work::News(topic) => {
                scope.common.table.unlink(self.watchers(topic), key);
                None
            }
            _ => self.sends.withdraw(scope, key),
        };
        scope.common.table.settle(key, None, scope.wakeups);
        // It may have been what held the others back.
        self.post_line(scope);
        Some(buffer)
    }

    /// Voids the key of an entry whose future has gone. What waits of it is never posted.
    pub(super) fn abandon(&mut self, scope: &mut Scope<'_>, key: Key) {
        scope.common.table.unwatch(key, scope.wakeups);
        let was_answered = scope.common.table[key].is_answered();
        let buffer = self.withdraw(scope, key, true).flatten();
        scope.wakeups.recycle(buffer);
        scope.common.table.abandon(key, scope.wakeups);
        if was_answered && self.sends.on_collected() {
            self.post_line(scope);
        }
    }
}
