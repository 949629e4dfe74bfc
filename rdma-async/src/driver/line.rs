//! The line of requests that wait to be posted on a send queue.
//!
//! The driver posts those itself, so a future that is never polled again holds up nobody.

use std::sync::Arc;

use rdma_core_safe::internal::{QueuesExt, RequestExt};
use rdma_core_safe::transport::{Connected, Rc};
use rdma_core_safe::{Buffer, Error, Failed, Queues, RemoteRegion, Result};

use super::batch::Batch;
use super::order::verb_of_batch;
use super::scope::Scope;
use super::send_queue::{Flow, SendQueue};
use super::table::{Key, Request, Table, Work};
use super::tag::{Kind, Tag};

impl SendQueue {
    /// The last request of each chain from the line is signalled. But a transfer may yet be withdrawn, so only one that
    /// is sure to be posted can be counted on for that.
    pub(super) fn ends_unsignalled(&self, queues: &Queues) -> bool {
        self.sure_to_post == 0 && self.order.ends_unsignalled(self.outstanding(queues))
    }

    /// Puts checked work at the end of the line.
    #[inline]
    pub(super) fn enqueue(&mut self, scope: &mut Scope<'_>, key: Key, work: Work) {
        scope.common.duties += usize::from(self.line.is_empty());
        self.sure_to_post += usize::from(!scope.common.table[key].is_awaited());
        if matches!(work, Work::Request { unpinned: Some(_), .. }) {
            self.first_unpinned.get_or_insert(key);
        }
        scope.common.table.push_back(&mut self.line, key, work);
    }

    /// Puts a request of ours at the end of the line.
    pub(super) fn enqueue_own(&mut self, scope: &mut Scope<'_>, request: Request<'static>, kind: Kind) {
        let key = scope.common.table.insert_abandoned(self.index);
        self.enqueue(scope, key, Work::Request { request, kind, unpinned: None });
    }

    /// The same for an empty WRITE, as a marker.
    pub(super) fn enqueue_marker<T: Connected>(&mut self, scope: &mut Scope<'_>) {
        let marker = rdma_core_safe::Request::<T>::write(b"", RemoteRegion::default());
        self.enqueue_own(scope, marker.erase_transport(), Kind::Marker);
    }

    /// Puts a marker ahead of all that waits.
    pub(super) fn mark_first(&mut self, scope: &mut Scope<'_>) {
        self.enqueue_marker::<Rc>(scope);
        scope.common.table.move_last_to_front(&mut self.line);
    }

    /// Takes an entry out of the line. Follow this with its post, or `settle` it.
    #[inline]
    pub(super) fn dequeue(&mut self, table: &mut Table, duties: &mut usize, key: Key) -> Work {
        if self.first_unpinned == Some(key) {
            self.pass_unpinned(table);
        }
        self.sure_to_post -= usize::from(!table[key].is_awaited());
        let work = table.unlink(&mut self.line, key);
        *duties -= usize::from(self.line.is_empty());
        work
    }

    /// Moves on from the first unpinned entry to the next.
    #[cold]
    pub(super) fn pass_unpinned(&mut self, table: &Table) {
        let mut later = std::iter::successors(self.first_unpinned, |&key| table[key].next()).skip(1);
        self.first_unpinned = later.find(|&key| unpinned(table, key).is_some());
    }

    /// Posts what has been gathered, and then from the front of the line while there is room. An error is the device's refusal of a chain.
    pub(super) fn post_line(&mut self, scope: &mut Scope<'_>) -> Result<()> {
        self.post_gathered(scope)?;
        while let Some(key) = self.line.first()
            && self.flow == Flow::Open
            && scope.queues.send_room(self.key) != 0
        {
            let has_moved = match scope.common.table[key].work {
                Some(Work::Batch) => self.post_pieces(scope, key)?,
                Some(Work::Barrier) => {
                    let is_clear = self.outstanding(scope.queues) == 0;
                    if is_clear {
                        self.finish(scope, key);
                    }
                    is_clear
                }
                _ => self.post_requests(scope, key)?,
            };
            if !has_moved {
                break;
            }
        }
        Ok(())
    }

    /// Posts the single requests at the front as one chain.
    ///
    /// Each keeps its own completion. A later one may wait for the peer indefinitely, and must not hold back
    /// the news of an earlier one.
    fn post_requests(&mut self, scope: &mut Scope<'_>, first: Key) -> Result<bool> {
        let Scope { queues, common, wakeups } = scope;
        let before = self.outstanding(queues);
        let mut outstanding = before;
        let mut refusal = None;
        // The first can go inline from the heap, with no buffer.
        let first_bytes = unpinned(&common.table, first).cloned();
        let mut chain = queues.send_chain(self.key)?;
        while chain.has_room()
            && let Some(key) = self.line.first()
            && let Some(Work::Request { request, kind, unpinned }) = &mut common.table[key].work
            && self.order.admits(request, || outstanding)
        {
            let kind = *kind;
            let tag = Tag::new(kind, self.index, key.0).0;
            if kind == Kind::Detached {
                self.order.quieten(request);
            }
            self.order.fence(request);
            let pushed = match (unpinned, &first_bytes) {
                (None, _) => chain.push(request, tag),
                (_, Some(bytes)) if key == first && self.takes_inline(request, bytes.len()) => {
                    chain.push(&mut request.take_owned().with_bytes(bytes), tag)
                }
                _ => break,
            };
            match pushed {
                Ok(len) => self.note(request, len, kind, false, || outstanding),
                Err(refused) => {
                    refusal = Some((key, refused));
                    break;
                }
            }
            outstanding += 1;
            // The post has left nothing in it to drop, but for bytes that `first_bytes` still holds.
            drop(self.dequeue(&mut common.table, &mut common.duties, key));
            self.on_posted(&mut common.table, wakeups, kind, key);
        }
        let posted = chain.post();
        if let Some((key, refused)) = refusal {
            self.fail_alone(scope, key, refused)?;
            return posted.map(|()| true);
        }
        posted.map(|()| outstanding != before)
    }

    /// Posts one chain of the batch at the front.
    fn post_pieces(&mut self, scope: &mut Scope<'_>, key: Key) -> Result<bool> {
        let Scope { queues, common, wakeups } = scope;
        let entry = &mut common.table[key];
        let batch = entry.batch.as_mut().expect("its entry keeps it while it waits");
        let count = batch.remaining().min(batch.chain_len);
        if count != 0 {
            match self.post_chain(queues, batch, count, Tag::new(Kind::Transfer, self.index, key.0)) {
                Ok(Some(_)) => {}
                Ok(None) => return Ok(false),
                Err(error) if queues.send_room(self.key) == 0 => {
                    // The ring has kept the chain, so it comes back in a completion.
                    entry.count_post();
                    return Err(error);
                }
                Err(error) => return self.fail_alone(scope, key, Failed::new(error, None)).map(|()| true),
            }
        }
        let end = (batch.remaining() == 0).then(|| batch.finish(wakeups));
        if count != 0 {
            entry.count_post();
        }
        match end {
            Some(Some(request)) => {
                entry.work = Some(Work::Request { request, kind: Kind::Transfer, unpinned: None })
            }
            Some(None) => self.finish(scope, key),
            None => {}
        }
        Ok(true)
    }

    /// Posts the next `count` pieces of a batch under one doorbell. Returns their length, unless they must wait.
    #[inline]
    pub(super) fn post_chain(
        &mut self,
        queues: &mut Queues,
        batch: &mut Batch,
        count: usize,
        tag: Tag,
    ) -> Result<Option<usize>> {
        let verb = verb_of_batch(batch.operation());
        let outstanding = self.outstanding(queues);
        // Waiting for a whole chain's room is what keeps doorbells and completions few.
        if queues.send_room(self.key) < count || !self.order.admits_unfenced(verb, outstanding) {
            return Ok(None);
        }
        let len = batch.bytes_of_next(count);
        batch.post(queues, self.key, count, tag)?;
        self.order.note(verb, count, false, || outstanding);
        self.stats.count(verb.operation, count, len);
        Ok(Some(len))
    }

    /// Fails just the entry that the ring would not take. It has been checked, so this is a READ on iWARP whose
    /// destination could not be registered. If nobody would hear of that, the error is passed on.
    #[cold]
    fn fail_alone(&mut self, scope: &mut Scope<'_>, key: Key, refused: Failed<Option<Buffer>>) -> Result<()> {
        let (error, buffer) = refused.into_parts();
        let is_heard = scope.common.table[key].is_awaited();
        let buffer = self.withdraw(scope, key).or(buffer);
        scope.common.table[key].record_failure(error.clone());
        scope.common.table.settle(key, buffer, scope.wakeups);
        if is_heard { Ok(()) } else { Err(error) }
    }

    /// Takes a transfer that has nothing more to post out of the line.
    fn finish(&mut self, scope: &mut Scope<'_>, key: Key) {
        self.withdraw(scope, key);
        scope.common.table.settle(key, None, scope.wakeups);
    }

    /// Takes an entry out of the line, lets go of what it had yet to post, and returns its buffer.
    pub(super) fn withdraw(&mut self, scope: &mut Scope<'_>, key: Key) -> Option<Buffer> {
        match self.dequeue(&mut scope.common.table, &mut scope.common.duties, key) {
            Work::Request { request, unpinned, .. } => {
                if unpinned.is_some() {
                    scope.wakeups.run(|| drop(unpinned));
                }
                let (buffer, leftover) = request.recycle();
                scope.wakeups.drop_slowly(leftover);
                buffer
            }
            _ => {
                scope.common.table[key].batch.as_mut()?.release(scope.wakeups);
                None
            }
        }
    }

    /// Whether the line has a request of the program's whose failure no future would hear of.
    pub(super) fn has_detached(&self, table: &Table) -> bool {
        std::iter::successors(self.line.first(), |&key| table[key].next()).any(|key| {
            !table[key].is_awaited()
                && matches!(table[key].work, Some(Work::Request { kind: Kind::Detached, .. }))
        })
    }

    /// Fails all that is in the line. Tells whether any of it was the program's.
    #[cold]
    pub(super) fn fail_line(&mut self, scope: &mut Scope<'_>, error: &Error) -> bool {
        let errors = self.stats.errors;
        while let Some(key) = self.line.first() {
            let is_ours = matches!(
                scope.common.table[key].work,
                Some(Work::Barrier | Work::Request { kind: Kind::Marker, .. })
            );
            self.stats.errors += u64::from(!is_ours);
            let buffer = self.withdraw(scope, key);
            scope.common.table[key].record_failure(error.clone());
            scope.common.table.settle(key, buffer, scope.wakeups);
        }
        self.stats.errors != errors
    }
}

/// The bytes of an entry that wait for a buffer.
pub(super) fn unpinned(table: &Table, key: Key) -> Option<&Arc<[u8]>> {
    match &table[key].work {
        Some(Work::Request { unpinned, .. }) => unpinned.as_ref(),
        _ => None,
    }
}
