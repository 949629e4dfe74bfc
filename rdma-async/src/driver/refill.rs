//! Keeping a queue full of receives of one size.
//!
//! Only idle buffers are posted under the lock. Growing the pool registers memory, so a job does that in the background.

use std::{iter, mem};

use rdma_core_safe::{Buffer, BufferPool, Error, Queues, ReceiveKey, Result};

use super::tag::Tag;
use crate::wake::Wakeups;

pub(crate) struct Refill {
    pub(super) key: ReceiveKey,
    pub(super) pool: BufferPool,
    pub(super) len: usize,
    pub(super) depth: usize,
    /// The unread messages that must hold the sender back. Their receives are replaced only as they are read.
    pub(super) withheld: usize,
    /// The room that it leaves empty, for a protocol to post longer receives in.
    pub(crate) reserved: usize,
    /// How many buffers of its length the pool starts with, beyond its receives.
    pub(crate) extra: usize,
    /// Set once its pair has ended, after which nothing is missing.
    pub(super) has_ended: bool,
    is_growing: bool,
    /// What the last job has grown for a waiting reader. In the pool it might be freed before that comes.
    spare: Option<Buffer>,
    /// How often the pool has failed to grow, and why it last has.
    failures: u32,
    shortage: Option<Error>,
    /// Whether the readers have yet to hear that no receive could be posted. Telling them once keeps that linear.
    has_news: bool,
}

impl Refill {
    pub(crate) fn new(key: ReceiveKey, pool: BufferPool, len: usize, depth: usize) -> Self {
        Self {
            key,
            pool,
            len,
            depth,
            withheld: 0,
            reserved: 0,
            extra: 0,
            has_ended: false,
            is_growing: false,
            spare: None,
            failures: 0,
            shortage: None,
            has_news: true,
        }
    }

    /// How many receives it lacks. A queue that has failed has no room, and after a RESET more can be unread than fit.
    #[inline]
    pub(super) fn missing(&self, queues: &Queues) -> usize {
        if self.has_ended {
            0
        } else {
            queues.receive_room(self.key).saturating_sub(self.withheld + self.reserved)
        }
    }

    /// Whether no receive is posted or will be, so that waiting would never end.
    pub(super) fn is_starved(&self, queues: &Queues) -> bool {
        self.missing(queues) >= self.depth
    }

    /// A buffer for a receive, if one can be had without registering memory.
    #[inline]
    pub(super) fn take_idle(&mut self) -> Option<Buffer> {
        self.spare.take().or_else(|| self.pool.take_idle(self.len))
    }

    pub(super) fn keep_spare(&mut self, spare: Option<Buffer>, wakeups: &mut Wakeups) {
        wakeups.recycle(mem::replace(&mut self.spare, spare));
    }

    /// Posts what is missing under one doorbell, from `first` and then from idle buffers. Tells whether that has filled it.
    #[inline]
    pub(super) fn post(
        &mut self,
        queues: &mut Queues,
        mut first: impl Iterator<Item = Buffer>,
        tag: Tag,
        wakeups: &mut Wakeups,
    ) -> Result<bool> {
        let missing = self.missing(queues);
        let key = self.key;
        let mut buffers = first.by_ref().chain(iter::from_fn(|| self.take_idle()));
        let posted = match missing {
            0 => Ok(0),
            1 => buffers.next().map_or(Ok(0), |buffer| queues.post_receive(key, buffer, tag.0).map(|()| 1)),
            _ => queues.post_receive_batch(key, &mut buffers.take(missing).map(|buffer| (buffer, tag.0))),
        };
        first.for_each(|buffer| wakeups.recycle(Some(buffer)));
        let posted = posted.map_err(|refused| wakeups.recycle_from(refused))?;
        self.has_news |= posted != 0;
        Ok(posted == missing)
    }

    /// Notes that the pool must grow. Tells whether a job must be started for that.
    pub(super) fn start_growing(&mut self, for_reader: bool) -> bool {
        self.has_news |= for_reader;
        !mem::replace(&mut self.is_growing, true)
    }

    /// Notes the end of that job. Tells whether its readers must be woken, to hear that they wait in vain.
    pub(super) fn stop_growing(&mut self, queues: &Queues, result: Result<()>) -> bool {
        self.is_growing = false;
        let Err(error) = result else { return false };
        self.failures = self.failures.wrapping_add(1);
        self.shortage = Some(error);
        self.is_starved(queues) && mem::take(&mut self.has_news)
    }

    /// A number that changes whenever the pool fails to grow.
    #[inline]
    pub(super) fn failures(&self) -> u32 {
        self.failures
    }

    /// Why the pool has failed to grow, if it has since it had so many `failures`.
    pub(super) fn shortage_since(&self, failures: u32) -> Option<&Error> {
        self.shortage.as_ref().filter(|_| failures != self.failures)
    }
}
