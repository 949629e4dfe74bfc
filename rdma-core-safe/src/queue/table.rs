//! The rings of one completion queue, and the routing of completions to them.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::ring::{Fault, INDEX_BITS, Kind, Ring};
use super::staging::Staging;
use crate::error::{Error, ErrorKind, Result};
use crate::raw;
use crate::sys;
use crate::work::Completion;

/// The most completions taken from the device at once.
pub(super) const BATCH: usize = 32;

pub(crate) struct Table {
    queue: *mut sys::ibv_cq,
    /// Where the device writes. Providers skip fields that do not apply, so it stays initialised.
    batch: [raw::Completion; BATCH],
    staging: Staging,
    #[expect(clippy::vec_box, reason = "finding a boxed one takes fewer instructions")]
    rings: Vec<Box<Ring>>,
    vacant: Vec<u32>,
    /// Completions that wait for the next poll: drained by a reset or a drop, or cancelled.
    pub(crate) backlog: Vec<Completion>,
    /// The backlog's raw completions again, as the device wrote them.
    raw_backlog: VecDeque<raw::Completion>,
    /// Set while there may be such, for a raw poll to read without the lock.
    pub(super) has_raw_backlog: Arc<AtomicBool>,
    /// The depths of all rings. Every request may complete, since unsignalled ones flush too.
    pub(super) reserved: usize,
    pub(super) capacity: usize,
}

// SAFETY: libibverbs calls are thread-safe, and the staging area is the table's alone.
unsafe impl Send for Table {}

impl Table {
    /// # Safety
    ///
    /// `queue` must be alive whenever the table is used.
    pub(super) unsafe fn new(queue: *mut sys::ibv_cq, capacity: usize) -> Self {
        Self {
            queue,
            batch: Default::default(),
            staging: Staging::new(),
            rings: Vec::new(),
            vacant: Vec::new(),
            backlog: Vec::new(),
            raw_backlog: VecDeque::new(),
            has_raw_backlog: Arc::default(),
            reserved: 0,
            capacity,
        }
    }

    #[inline(always)]
    pub(crate) fn ring(&mut self, index: u32) -> &mut Ring {
        &mut self.rings[index as usize]
    }

    /// A ring, with what posting on it needs.
    ///
    /// # Safety
    ///
    /// `index` came from this table's `insert`.
    #[inline(always)]
    pub(super) unsafe fn for_posting(
        &mut self,
        index: u32,
    ) -> (&mut Ring, &mut Staging, &mut Vec<Completion>) {
        // SAFETY: the caller's promise, and `rings` never shrinks.
        (unsafe { self.rings.get_unchecked_mut(index as usize) }, &mut self.staging, &mut self.backlog)
    }

    pub(super) fn insert(&mut self, mut ring: Ring) -> Result<u32> {
        let index = self.vacant.pop().unwrap_or(self.rings.len() as u32);
        if index >> INDEX_BITS != 0 {
            return Err(Error::limit(
                &"the number of queues on the completion queue",
                u64::from(index) + 1,
                index.into(),
            ));
        }
        ring.place(index, self.rings.get(index as usize).map(Box::as_ref));
        self.reserved += ring.depth();
        match self.rings.get_mut(index as usize) {
            Some(place) => **place = ring,
            None => self.rings.push(Box::new(ring)),
        }
        Ok(index)
    }

    /// Takes a ring out. Dropping it releases its memory.
    ///
    /// # Safety
    ///
    /// Its queue has been destroyed, or was never created.
    pub(crate) unsafe fn remove(&mut self, index: u32) -> Ring {
        // Its completions must be out before their room is given to another ring.
        self.drain();
        let mut placeholder = Ring::new(Kind::Receive, 0, false, Fault::default());
        placeholder.place(index, Some(self.ring(index)));
        let ring = mem::replace(self.ring(index), placeholder);
        self.reserved -= ring.depth();
        self.vacant.push(index);
        ring
    }

    /// Delivers what a ring completed before a reset, and cancels the rest.
    ///
    /// # Safety
    ///
    /// The ring is not shared, and its queue pair has been reset since the last post.
    pub(crate) unsafe fn reset(&mut self, index: u32) {
        self.drain();
        // SAFETY: the caller's promise.
        unsafe { self.rings[index as usize].cancel_all(&mut self.backlog) }
    }

    /// Moves all that the device has completed to the backlog.
    pub(crate) fn drain(&mut self) {
        let mut backlog = mem::take(&mut self.backlog);
        // Raw posts can refill the queue meanwhile, hence the bound. The next poll reports an error.
        for _ in 0..=self.capacity / BATCH {
            let count = self.take_batch(&mut backlog).unwrap_or(0);
            self.raw_backlog
                .extend(self.batch[..count].iter().filter(|raw| raw.tag() <= raw::MAX_TAG).cloned());
            if count != BATCH {
                break;
            }
        }
        self.backlog = backlog;
        self.has_raw_backlog.store(!self.raw_backlog.is_empty(), Relaxed);
    }

    /// Moves raw completions from the backlog to `out`, and returns how many.
    pub(super) fn take_raw_backlog(&mut self, out: &mut [raw::Completion]) -> usize {
        let count = out.len().min(self.raw_backlog.len());
        out.iter_mut().zip(self.raw_backlog.drain(..count)).for_each(|(place, raw)| *place = raw);
        let mut taken = out[..count].iter().peekable();
        self.backlog.retain(|done| {
            taken.next_if(|raw| (raw.tag(), raw.queue_pair()) == (done.tag(), done.queue_pair())).is_none()
        });
        self.has_raw_backlog.store(!self.raw_backlog.is_empty(), Relaxed);
        count
    }

    /// Polls the device, and tells whether it appended a single send to `out`, or found nothing. For
    /// anything else it returns the size of the batch, which must be passed to `poll_on`.
    #[inline(always)]
    pub(super) fn poll_quickly(&mut self, out: &mut Vec<Completion>) -> Result<bool, usize> {
        let count = self.poll_device();
        if count == 0 && self.backlog.is_empty() {
            return Ok(false);
        }
        if count == 1 && self.backlog.is_empty() {
            let (len, [raw, ..]) = (out.len(), &self.batch);
            if let [place, ..] = out.spare_capacity_mut()
                && let Some(ring) = self.rings.get_mut(ring_index(raw))
                && let Some(completion) = ring.complete_send(raw)
            {
                place.write(completion);
                // SAFETY: one was just written after its end.
                unsafe { out.set_len(len + 1) };
                return Ok(true);
            }
        }
        Err(count)
    }

    /// Appends the backlog and a batch of `count` to `out`, and returns how many. `None` if the
    /// device failed.
    #[inline(never)]
    pub(super) fn poll_on(&mut self, count: usize, out: &mut Vec<Completion>) -> Option<usize> {
        let before = out.len();
        if !self.backlog.is_empty() {
            out.extend(mem::take(&mut self.backlog));
            self.raw_backlog.clear();
        }
        let mut last = self.route(count, out);
        // Completions of an earlier epoch are dropped, so a full batch may yield fewer.
        while last == Some(BATCH) && out.len() - before < BATCH {
            last = self.take_batch(out);
        }
        Some(out.len() - before).filter(|&count| count != 0 || last.is_some())
    }

    /// Takes one batch from the device, and returns how many of its completions that was.
    #[inline(never)]
    fn take_batch(&mut self, out: &mut Vec<Completion>) -> Option<usize> {
        let count = self.poll_device();
        self.route(count, out)
    }

    /// Fills `batch`, and returns how far. A failure gives more than its length.
    #[inline(always)]
    fn poll_device(&mut self) -> usize {
        // SAFETY: the queue is alive, and `batch` has room for `BATCH` completions.
        unsafe { sys::operation!(self.queue, poll_cq(BATCH as i32, self.batch.as_mut_ptr().cast())) as usize }
    }

    /// Hands a batch of `count` to the rings, and returns that unless it stands for a failure.
    #[inline(always)]
    fn route(&mut self, count: usize, out: &mut Vec<Completion>) -> Option<usize> {
        let mut batch = self.batch.get(..count)?;
        while let [raw, ..] = batch {
            let mut taken = 0;
            if raw.tag() <= raw::MAX_TAG {
                out.push(Completion::of_raw(raw));
            } else if let Some(ring) = self.rings.get_mut(ring_index(raw)) {
                if ring.kind() == Kind::Send {
                    taken = ring.complete_sends(batch, out.spare_capacity_mut());
                    // SAFETY: that many were just written after its end.
                    unsafe { out.set_len(out.len() + taken) };
                }
                if taken == 0 {
                    ring.complete(raw, out);
                }
            }
            batch = &batch[taken.max(1)..];
        }
        Some(count)
    }
}

#[inline(always)]
fn ring_index(raw: &raw::Completion) -> usize {
    (raw.tag() >> 32) as usize % (1 << INDEX_BITS)
}

pub(super) const POLL_FAILED: Error = Error::from_static(
    ErrorKind::DeviceRemoved,
    "cannot poll the completion queue: it or its device has failed",
);
