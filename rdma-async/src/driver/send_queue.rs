//! A send queue, and the line of requests that wait to be posted on it.
//!
//! The driver posts those itself, so a future that is never polled again holds up nobody.
//!
//! **Sharing doorbells.** When a poll gives several of its transfers their outcomes, their tasks run one after another, and
//! as a rule each starts the next. So while others have yet to collect theirs, a short request is *gathered*: all of its post is done
//! but for the doorbell. That is rung when a chain is full, or when the last of those tasks has come. Nothing is gathered unless
//! a signalled request is in flight, whose completion rings it in any case. So a lone request goes at once, and a task that
//! never comes costs the others one round trip.

use std::sync::Arc;

use rdma_core_safe::internal::{Erased, QueuePairKeyExt, QueuesExt, RequestExt};
use rdma_core_safe::transport::{Connected, Rc, Transport};
use rdma_core_safe::{
    Buffer, Error, Failed, Operation, QueuePair, QueuePairKey, Queues, RemoteRegion, Result,
};

use super::order::{Order, verb_of_batch};
use super::scope::{Common, Scope};
use super::table::{Key, Line, Request, Table, Work};
use super::tag::{Kind, Tag};
use crate::soft::Verb;
use crate::stats::Stats;
use crate::wake::Wakeups;

/// The most requests under one doorbell.
const CHAIN: usize = 32;

/// The longest request that is gathered. A longer one is on the wire for about as long as a doorbell takes.
const LONGEST_GATHERED: usize = 4 << 10;

/// Whether a queue's sends reach the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    /// They fail: the queue pair is not in RTS yet, or has failed.
    Stopped,
    /// They wait: the client has not confirmed that it can receive, or a failure's cause is in doubt.
    Held,
    Open,
}

pub(crate) struct SendQueue {
    index: usize,
    pub(super) key: QueuePairKey<Erased>,
    pub(super) flow: Flow,
    pub(super) order: Order,
    pub(super) line: Line,
    /// How many in the line will be posted whatever becomes of any future.
    sure_to_post: usize,
    /// The first in the line whose bytes are not in a buffer yet.
    pub(super) first_unpinned: Option<Key>,
    /// How many of its transfers have an outcome that has not been collected. It is a guess, which only decides on gathering.
    uncollected: usize,
    may_gather: bool,
    /// How many requests wait for their doorbell. They count as posted.
    gathered: usize,
    inline_len: usize,
    /// Half the depth at most, so that the device has one chain to work on while the next waits for its room.
    pub(super) chain_len: usize,
    /// Those who wait for the last send to finish.
    pub(super) closers: Line,
    /// Whether a request on the peer's memory has succeeded.
    pub(super) has_reached_memory: bool,
    /// How many markers that read the peer's memory may be under way.
    pub(super) marker_reads: usize,
    /// The whole pair's counts, most of which are of sends.
    pub(super) stats: Stats,
}

impl SendQueue {
    pub(super) fn new<T: Transport, S>(
        index: usize,
        queue_pair: &QueuePair<T, S>,
        waits_for_reads: bool,
        may_gather: bool,
    ) -> Self {
        Self {
            index,
            key: queue_pair.key().erase_transport(),
            flow: Flow::Stopped,
            order: Order::new(queue_pair.domain().context().quirks(), waits_for_reads),
            line: Line::default(),
            sure_to_post: 0,
            first_unpinned: None,
            uncollected: 0,
            may_gather,
            gathered: 0,
            inline_len: queue_pair.capacities().inline_len,
            chain_len: (queue_pair.capacities().send_depth / 2).clamp(1, CHAIN),
            closers: Line::default(),
            has_reached_memory: false,
            marker_reads: 0,
            stats: Stats::default(),
        }
    }

    #[inline]
    pub(crate) fn flow(&self) -> Flow {
        self.flow
    }

    #[inline]
    pub(super) fn outstanding(&self, queues: &Queues) -> usize {
        queues.outstanding_sends(self.key)
    }

    /// How many SENDs would go straight to the device.
    #[inline]
    pub(crate) fn room(&self, scope: &Scope<'_>) -> usize {
        if self.flow == Flow::Open && self.line.is_empty() { scope.queues.send_room(self.key) } else { 0 }
    }

    /// How many requests wait that no future can withdraw.
    pub(crate) fn sure_to_post(&self) -> usize {
        self.sure_to_post
    }

    /// Whether the device would copy so many borrowed bytes of this request during the post.
    #[inline]
    pub(super) fn takes_inline(&self, request: &Request<'_>, len: usize) -> bool {
        len == 0
            || len <= self.inline_len && matches!(request.operation(), Operation::Send | Operation::Write)
    }

    /// Gives a request to the device, unless it must wait, or be copied first. Tells whether it has.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn try_post(
        &mut self,
        queues: &mut Queues,
        duties: &mut usize,
        request: &mut Request<'_>,
        kind: Kind,
        key: Key,
    ) -> Result<bool, Failed<Option<Buffer>>> {
        let is_clear = self.flow == Flow::Open
            && self.line.is_empty()
            && self.takes_inline(request, request.borrowed().len())
            && self.order.admits(request, || self.outstanding(queues));
        if !is_clear {
            return Ok(false);
        }
        let tag = Tag::new(kind, self.index, key.0);
        if kind == Kind::Detached {
            self.order.quieten(request);
        }
        self.order.fence(request);
        let posted = if kind == Kind::Transfer && self.uncollected != 0 && self.gathers(queues, request) {
            let posted = queues.gather(self.key, request, tag.0)?;
            if posted.is_some() {
                *duties += usize::from(self.gathered == 0);
                self.gathered += 1;
            }
            posted
        } else {
            queues.post_send_in_place(self.key, request, tag.0)?
        };
        let Some(len) = posted else { return Ok(false) };
        let is_unsignalled = kind == Kind::Detached && !request.is_signalled();
        let queue_pair = self.key;
        self.note(request, len, kind, is_unsignalled, || queues.outstanding_sends(queue_pair) - 1);
        Ok(true)
    }

    /// Whether a transfer should leave its doorbell to those that other tasks are about to start.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn gathers(&self, queues: &Queues, request: &Request<'_>) -> bool {
        let has_company = match self.gathered {
            0 => self.may_gather && self.order.awaits_completion(self.outstanding(queues)),
            gathered => gathered < self.chain_len,
        };
        has_company && request.payload_len() <= LONGEST_GATHERED
    }

    /// Rings the doorbell for what has been gathered. An error is the device's refusal.
    pub(super) fn post_gathered(&mut self, scope: &mut Scope<'_>) -> Result<()> {
        if std::mem::take(&mut self.gathered) == 0 {
            return Ok(());
        }
        scope.common.duties -= 1;
        scope.queues.post_gathered(self.key)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn note(
        &mut self,
        posted: &Request<'_>,
        len: usize,
        kind: Kind,
        is_unsignalled: bool,
        before: impl FnOnce() -> usize,
    ) {
        let verb = Verb { operation: posted.operation(), len, is_fenced: posted.is_fenced() };
        self.order.note(verb, 1, is_unsignalled, before);
        if kind != Kind::Marker {
            self.stats.count(verb.operation, 1, len);
        }
    }

    /// Tells an entry that its request has been posted. That is all that the future of a detached one waits for.
    #[inline]
    pub(super) fn on_posted(&mut self, table: &mut Table, wakeups: &mut Wakeups, kind: Kind, key: Key) {
        if kind == Kind::Transfer {
            table[key].count_post();
        } else if table.settle(key, None, wakeups) {
            self.order.promise();
        }
    }

    /// Takes in a send that has succeeded.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn on_sent(
        &mut self,
        common: &mut Common,
        wakeups: &mut Wakeups,
        tag: Tag,
        operation: Operation,
        buffer: Option<Buffer>,
    ) {
        self.unblock(common);
        if tag.is_transfer() {
            self.has_reached_memory |= operation != Operation::Send;
            self.uncollected += usize::from(common.table.succeed(Key(tag.number()), buffer, wakeups));
            return;
        }
        if tag.kind() == Kind::Detached {
            self.has_reached_memory |= operation != Operation::Send;
        } else if operation == Operation::Read {
            self.marker_reads = self.marker_reads.saturating_sub(1);
        }
        wakeups.recycle(buffer);
    }

    /// Has what waits posted after the current poll, so that all for which that makes room share a doorbell.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn unblock(&mut self, common: &mut Common) {
        if self.line.len() | self.closers.len() | self.gathered != 0
            && common.unblocked.last() != Some(&self.index)
        {
            common.unblocked.push(self.index);
            // The tasks that have not come by now are counted on no longer.
            self.uncollected = 0;
        }
    }

    /// Notes that a future has taken or given up its outcome. Tells whether what was gathered should go now.
    #[inline]
    pub(super) fn on_collected(&mut self) -> bool {
        let is_due = self.is_due_at_collection();
        self.uncollected = self.uncollected.saturating_sub(1);
        is_due
    }

    #[inline]
    pub(super) fn is_due_at_collection(&self) -> bool {
        self.uncollected <= 1 && self.gathered != 0
    }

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
            // The post has left nothing in it to drop, but for bytes that `first_bytes` holds too.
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
        let verb = verb_of_batch(batch.operation());
        let count = batch.remaining().min(batch.chain_len);
        if count != 0 {
            let outstanding = self.outstanding(queues);
            // Waiting for a whole chain's room is what keeps doorbells and completions few.
            if queues.send_room(self.key) < count || !self.order.admits_unfenced(verb, outstanding) {
                return Ok(false);
            }
            let bytes = batch.bytes_of_next(count);
            let tag = Tag::new(Kind::Transfer, self.index, key.0);
            if let Err(error) = queues.post_chain(self.key, verb.operation, batch.take(count), tag.0) {
                if queues.send_room(self.key) == 0 {
                    // The ring has kept the chain, so it comes back in a completion.
                    entry.count_post();
                    return Err(error);
                }
                return self.fail_alone(scope, key, Failed::new(error, None)).map(|()| true);
            }
            self.order.note(verb, count, false, || outstanding);
            self.stats.count(verb.operation, count, bytes);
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
