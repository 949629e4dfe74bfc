//! The rings of one completion queue, and the routing of completions to them.

mod timestamps;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::adapter::Adapter;
use super::extended_polling::Poller;
use super::ring::{Fault, INDEX_BITS, Kind, Proof, Ring};
use super::staging::Staging;
use crate::device::Timestamp;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Leftover;
use crate::process::Process;
use crate::raw;
use crate::sys;
use crate::work::Completion;

/// The most completions taken from the device at once.
pub(super) const BATCH: usize = 32;

pub(crate) struct Table {
    /// What to poll: the device's queue, or `poller`.
    queue: *mut sys::ibv_cq,
    poller: Option<Adapter<Poller>>,
    /// Where the device writes. Providers skip fields that do not apply, so it stays initialised.
    batch: [raw::Completion; BATCH],
    /// Entries `routed..fetched` of the batch have yet to be handed out. A poll's closure may post, poll
    /// or panic between any two of them.
    routed: u32,
    fetched: u32,
    /// How often the batch has been filled.
    fetches: u64,
    staging: Staging,
    #[expect(clippy::vec_box, reason = "finding a boxed one takes fewer instructions")]
    rings: Vec<Box<Ring>>,
    vacant: Vec<u32>,
    /// Completions that wait for the next poll: drained by a reset or a drop, or cancelled.
    backlog: VecDeque<Completion>,
    /// With a poller, one for each of the backlog's successful completions.
    backlog_timestamps: VecDeque<Option<Timestamp>>,
    /// What finished requests were the last to hold, to be dropped outside the lock.
    pub(super) leftovers: Vec<Leftover>,
    /// The backlog's raw completions again, as the device wrote them.
    raw_backlog: VecDeque<raw::Completion>,
    /// Set while there may be such, for a raw poll to read without the lock.
    pub(super) has_raw_backlog: Arc<AtomicBool>,
    /// The queue pairs whose [marker](marker_id) has completed.
    pub(crate) markers: Vec<u32>,
    /// The depths of all rings. Every request may complete, since unsignalled ones flush too.
    pub(super) reserved: usize,
    pub(super) capacity: usize,
    pub(super) process: Process,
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
            poller: None,
            batch: Default::default(),
            routed: 0,
            fetched: 0,
            fetches: 0,
            staging: Staging::new(),
            rings: Vec::new(),
            vacant: Vec::new(),
            backlog: VecDeque::new(),
            backlog_timestamps: VecDeque::new(),
            leftovers: Vec::new(),
            raw_backlog: VecDeque::new(),
            has_raw_backlog: Arc::default(),
            markers: Vec::new(),
            reserved: 0,
            capacity,
            process: Process::current(),
        }
    }

    /// Sends its polls through an adapter, which lives as long as the table.
    pub(super) fn adapt(&mut self, poller: Adapter<Poller>) {
        (self.queue, self.poller) = (poller.as_queue().cast(), Some(poller));
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn ring(&mut self, index: u32) -> &mut Ring {
        &mut self.rings[index as usize]
    }

    /// The ring that a key names, if it is here and its queue is alive.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn find(&self, identity: u64) -> Option<(u32, &Ring)> {
        let index = identity as u32 & NO_RING;
        self.rings.get(index as usize).filter(|ring| ring.identity == identity).map(|ring| (index, &**ring))
    }

    /// A ring, with what posting on it needs.
    ///
    /// # Safety
    ///
    /// `index` came from this table's `insert`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn for_posting(
        &mut self,
        index: u32,
    ) -> (&mut Ring, &mut Staging, &mut VecDeque<Completion>) {
        // SAFETY: the caller's promise, and `rings` never shrinks.
        (unsafe { self.rings.get_unchecked_mut(index as usize) }, &mut self.staging, &mut self.backlog)
    }

    pub(super) fn insert(&mut self, mut ring: Ring) -> Result<u32> {
        let index = self.vacant.pop().unwrap_or(self.rings.len() as u32);
        if index >= NO_RING {
            return Err(Error::limit(
                &"the number of queues on the completion queue",
                u64::from(index) + 1,
                index.into(),
            ));
        }
        ring.place(index, self.rings.get(index as usize).map(Box::as_ref));
        self.reserved += ring.completions();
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
        self.reserved -= ring.completions();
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
        unsafe { self.rings[index as usize].cancel_all(&mut self.backlog) };
        self.leftovers.append(&mut self.rings[index as usize].leftovers);
    }

    /// Delivers what a ring's device has completed, and flushes the rest in its stead.
    ///
    /// # Safety
    ///
    /// The ring is not shared, and its queue pair has stopped for good since the last post.
    pub(crate) unsafe fn flush(&mut self, index: u32) {
        self.drain();
        // SAFETY: the caller's promise.
        unsafe { self.rings[index as usize].flush_all(&mut self.backlog) };
        self.leftovers.append(&mut self.rings[index as usize].leftovers);
    }

    /// Moves all that the device has completed to the backlog.
    pub(crate) fn drain(&mut self) {
        // Raw posts can refill the queue meanwhile, hence the bound. The next poll reports an error.
        for round in 0..self.capacity / BATCH + 2 {
            // The first round finishes the batch of a poll that was interrupted.
            let is_last = round != 0 && self.fetch() != Some(BATCH);
            let rest = &self.batch[self.routed as usize..self.fetched as usize];
            self.raw_backlog.extend(rest.iter().filter(|raw| raw.tag() <= raw::MAX_TAG).cloned());
            while let Some((completion, timestamp)) = self.route_next_timed() {
                if self.poller.is_some() && completion.is_success() {
                    self.backlog_timestamps.push_back(timestamp);
                }
                self.backlog.push_back(completion);
            }
            if is_last {
                break;
            }
        }
        self.has_raw_backlog.store(!self.raw_backlog.is_empty(), Relaxed);
    }

    /// Moves raw completions from the backlog to `out`, and returns how many.
    pub(super) fn take_raw_backlog(&mut self, out: &mut [raw::Completion]) -> usize {
        let count = out.len().min(self.raw_backlog.len());
        out.iter_mut().zip(self.raw_backlog.drain(..count)).for_each(|(place, raw)| *place = raw);
        let mut taken = out[..count].iter().peekable();
        let mut timestamps = mem::take(&mut self.backlog_timestamps).into_iter();
        self.backlog.retain(|done| {
            let stays = taken
                .next_if(|raw| (raw.tag(), raw.queue_pair()) == (done.tag(), done.queue_pair()))
                .is_none();
            let timestamp = if done.is_success() { timestamps.next() } else { None };
            self.backlog_timestamps.extend(timestamp.filter(|_| stays));
            stays
        });
        self.has_raw_backlog.store(!self.raw_backlog.is_empty(), Relaxed);
        count
    }

    /// Hands `each` the backlog and then a batch of the device's completions, and returns how many. That is
    /// fewer than [`BATCH`] only if it emptied the queue.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn poll(&mut self, mut each: impl FnMut(&mut Self, Completion)) -> Result<usize> {
        let (mut count, mut may_have_more) = (0, true);
        loop {
            if self.routed != self.fetched || !self.backlog.is_empty() {
                let plain = self.hand_out_plain_sends(&mut each);
                if plain != 0 {
                    count += plain;
                } else if let Some(completion) = self.next() {
                    each(self, completion);
                    count += 1;
                }
            } else if may_have_more && count < BATCH {
                // Stale completions are dropped, so a full batch may have yielded fewer.
                match self.fetch() {
                    Some(0) => return Ok(count),
                    Some(fetched) => may_have_more = fetched == BATCH,
                    None if count == 0 => return Err(POLL_FAILED),
                    None => return Ok(count),
                }
            } else {
                return Ok(count);
            }
        }
    }

    /// Fills the batch, which must be used up, and returns how far. `None` if the device failed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn fetch(&mut self) -> Option<usize> {
        // SAFETY: the queue is alive, and `batch` has room for `BATCH` completions.
        let count =
            unsafe { sys::operation!(self.queue, poll_cq(BATCH as i32, self.batch.as_mut_ptr().cast())) };
        self.fetches += 1;
        (self.routed, self.fetched) = (0, Some(count as u32).filter(|&count| count <= BATCH as u32)?);
        Some(count as usize)
    }

    /// The common case of `next`, for speed: the sends that the batch's next completion proves to have
    /// succeeded. With a call of `each` of its own, the compiler keeps those completions in registers.
    ///
    /// It passes nothing in the backlog that is older: a poll empties that before it fetches, and `drain` uses
    /// the batch up.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn hand_out_plain_sends(&mut self, each: &mut impl FnMut(&mut Self, Completion)) -> usize {
        let raw = &self.batch[self.routed as usize % BATCH];
        let (index, last) = (ring_index(raw), raw.tag() as u32);
        let ring = self.rings.get(index).filter(|_| self.routed != self.fetched);
        let Some(first) = ring.and_then(|ring| ring.oldest_proven_by(raw)) else { return 0 };
        let (mut position, fetches) = (first, self.fetches);
        // If `each` polls, it takes the rest of these, and the ring then refuses the position. That could come round
        // again only after further fetches.
        while let Some(completion) =
            // SAFETY: `rings` never shrinks, and the completion has proved all up to `last`.
            unsafe { self.rings.get_unchecked_mut(index).release_plain_send(position) }
        {
            let is_last = position == last;
            position = position.wrapping_add(1);
            if is_last {
                self.routed += 1;
                each(self, completion);
                break;
            }
            each(self, completion);
            if self.fetches != fetches {
                break;
            }
        }
        position.wrapping_sub(first) as usize
    }

    #[inline(never)]
    fn next(&mut self) -> Option<Completion> {
        if self.backlog.is_empty() {
            return self.route_next(|_| ());
        }
        self.next_of_backlog().map(|(completion, _)| completion)
    }

    #[cold]
    fn next_of_backlog(&mut self) -> Option<(Completion, Option<Timestamp>)> {
        let completion = self.backlog.pop_front()?;
        self.raw_backlog
            .pop_front_if(|raw| (raw.tag(), raw.queue_pair()) == (completion.tag(), completion.queue_pair()));
        let timestamp = if completion.is_success() { self.backlog_timestamps.pop_front() } else { None };
        Some((completion, timestamp.flatten()))
    }

    /// The next request that the batch proves finished. `consulted` last hears the index of the entry that does.
    #[inline]
    fn route_next(&mut self, mut consulted: impl FnMut(u32)) -> Option<Completion> {
        while let [raw, ..] = &self.batch[self.routed as usize..self.fetched as usize] {
            consulted(self.routed);
            let proof = if raw.tag() <= raw::MAX_TAG {
                Proof::Own(Completion::of_raw(raw))
            } else if let Some(ring) = self.rings.get_mut(ring_index(raw)) {
                let proof = ring.complete(raw);
                if !ring.leftovers.is_empty() {
                    self.leftovers.append(&mut ring.leftovers);
                }
                proof
            } else {
                self.markers.extend(Some(raw.tag() as u32).filter(|&number| raw.tag() == marker_id(number)));
                Proof::Nothing
            };
            match proof {
                Proof::Earlier(completion) => return Some(completion),
                Proof::Own(completion) => {
                    self.routed += 1;
                    return Some(completion);
                }
                Proof::Nothing => self.routed += 1,
            }
        }
        None
    }
}

/// The one index that no ring gets.
const NO_RING: u32 = (1 << INDEX_BITS) - 1;

/// A number that no ring of any table has had, from which [`Table::find`] gets this index.
pub(super) fn new_identity(index: u32) -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    (LAST.fetch_add(1, Relaxed) + 1) << INDEX_BITS | u64::from(index)
}

/// The id of a request of our own, which only shows that the device has got that far on this queue pair.
pub(crate) fn marker_id(queue_pair: u32) -> u64 {
    u64::MAX << 32 | u64::from(queue_pair)
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn ring_index(raw: &raw::Completion) -> usize {
    (raw.tag() >> 32) as usize % (1 << INDEX_BITS)
}

pub(super) const POLL_FAILED: Error = Error::from_static(
    ErrorKind::DeviceRemoved,
    "cannot poll the completion queue: it or its device has failed",
);
