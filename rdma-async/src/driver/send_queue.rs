//! A send queue: giving a request to the device, and taking in its completion. Those that must wait are in `line.rs`.
//!
//! **Sharing doorbells.** When a poll gives several of its transfers their outcomes, their tasks run one after another, and
//! as a rule each starts the next. So while others have yet to collect theirs, a short request is *gathered*: all of its post is done
//! but for the doorbell. That is rung when a chain is full, or when the last of those tasks has come. Nothing is gathered unless
//! a signalled request is in flight, whose completion rings it in any case. So a lone request goes at once, and a task that
//! never comes costs the others one round trip.

use rdma_core_safe::internal::{Erased, QueuePairKeyExt, QueuesExt, RequestExt};
use rdma_core_safe::transport::Transport;
use rdma_core_safe::{Buffer, Failed, Operation, QueuePair, QueuePairKey, Queues, Result};

use super::order::Order;
use super::scope::{Common, Scope};
use super::table::{Key, Line, Request, Table};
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
    pub(super) index: usize,
    pub(super) key: QueuePairKey<Erased>,
    pub(super) flow: Flow,
    pub(super) order: Order,
    pub(super) line: Line,
    /// How many in the line will be posted whatever becomes of any future.
    pub(super) sure_to_post: usize,
    /// The first in the line whose bytes are not in a buffer yet.
    pub(super) first_unpinned: Option<Key>,
    /// How many of its transfers have an outcome that has not been collected. It is a guess, which only decides on gathering.
    uncollected: usize,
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
    pub(super) fn room(&self, scope: &Scope<'_>) -> usize {
        if self.flow == Flow::Open && self.line.is_empty() { scope.queues.send_room(self.key) } else { 0 }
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
            0 => self.order.awaits_completion(self.outstanding(queues)),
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
    pub(super) fn note(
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
}
