//! The rings of one completion queue, and the routing of completions to them.

use std::mem;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::backlog::Backlog;
use super::extended_polling::{BATCH, Poller};
use super::posting::{Post, Posting, SpareStagings};
use super::ring::{Fault, INDEX_BITS, Kind, Proof, Ring, Stop};
use super::staging::Staging;
use crate::device::Timestamp;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Leftover;
use crate::process::Process;
use crate::work::Completion;
use crate::{raw, soft, sys};

pub(crate) struct Table {
    queue: *mut sys::ibv_cq,
    /// Whether a poll is one call of `ibv_poll_cq`. Otherwise there is a poller, or the device is Soft-RoCE.
    is_plain: bool,
    poller: Option<Box<Poller>>,
    is_soft_roce: bool,
    /// Where the device writes. Providers skip fields that do not apply, so it stays initialised.
    batch: [raw::Completion; BATCH],
    /// Entries `routed..fetched` of the batch have yet to be handed out. A poll's closure may post, poll
    /// or panic between any two of them.
    routed: u32,
    fetched: u32,
    /// How often the batch has been filled.
    fetches: u64,
    staging: Staging,
    spare_stagings: SpareStagings,
    #[expect(clippy::vec_box, reason = "finding a boxed one takes fewer instructions")]
    rings: Vec<Box<Ring>>,
    vacant: Vec<u32>,
    pub(super) backlog: Backlog,
    /// That of the completion that last left the backlog. On a queue with timestamps, all go through there.
    pub(super) timestamp: Option<Timestamp>,
    /// What finished requests were the last to hold, to be dropped outside the lock.
    pub(super) leftovers: Vec<Leftover>,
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
    pub(super) unsafe fn new(queue: *mut sys::ibv_cq, capacity: usize, is_soft_roce: bool) -> Self {
        Self {
            queue,
            is_plain: !is_soft_roce,
            poller: None,
            is_soft_roce,
            batch: Default::default(),
            routed: 0,
            fetched: 0,
            fetches: 0,
            staging: Staging::new(),
            spare_stagings: Vec::new(),
            rings: Vec::new(),
            vacant: Vec::new(),
            backlog: Backlog::default(),
            timestamp: None,
            leftovers: Vec::new(),
            markers: Vec::new(),
            reserved: 0,
            capacity,
            process: Process::current(),
        }
    }

    /// Makes it poll with the extended calls.
    pub(super) fn extend(&mut self, poller: Poller) {
        self.poller = Some(poller.into());
        self.is_plain = false;
    }

    pub(super) fn has_timestamps(&self) -> bool {
        self.poller.as_ref().is_some_and(|poller| poller.has_timestamps())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn ring(&mut self, index: u32) -> &mut Ring {
        &mut self.rings[index as usize]
    }

    /// The ring that a key names, if it is here and its queue is alive.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn find(&self, identity: u64) -> Option<&Ring> {
        let ring = self.rings.get((identity as u32 & NO_RING) as usize)?;
        (ring.identity == identity).then_some(ring)
    }

    /// As [`find`](Self::find), to post on.
    ///
    /// # Safety
    ///
    /// A ring with this identity takes requests of type `Raw`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn posting<Raw: Post>(&mut self, identity: u64) -> Option<Posting<'_, Raw>> {
        let ring = self.rings.get_mut((identity as u32 & NO_RING) as usize)?;
        // SAFETY: the caller's promise. A ring that has its identity has a live queue, and losing it takes the table.
        (ring.identity == identity).then(|| unsafe {
            Posting::new(ring, &mut self.staging, &mut self.backlog, &mut self.spare_stagings)
        })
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
        let mut placeholder = Ring::new(Kind::Receive, 0, Fault::default());
        placeholder.place(index, Some(self.ring(index)));
        let ring = mem::replace(self.ring(index), placeholder);
        self.reserved -= ring.completions();
        self.vacant.push(index);
        ring
    }

    /// Delivers what a ring completed before its queue pair stopped, and ends the rest in the device's stead.
    ///
    /// # Safety
    ///
    /// As for [`Ring::release_all`].
    pub(crate) unsafe fn release_all(&mut self, index: u32, stop: Stop) {
        self.drain();
        let ring = &mut self.rings[index as usize];
        // SAFETY: the caller's promise.
        unsafe { ring.release_all(stop, |completion| self.backlog.push(completion)) };
        self.leftovers.append(&mut ring.leftovers);
    }

    /// Moves all that the device has completed to the backlog.
    pub(crate) fn drain(&mut self) {
        // This finishes the batch of a poll that was interrupted.
        self.set_batch_aside();
        // Raw posts can refill the queue meanwhile, hence the bound. The next poll reports an error.
        for _ in 0..=self.capacity / BATCH {
            let fetched = self.fetch();
            self.set_batch_aside();
            if fetched != Some(BATCH) {
                break;
            }
        }
    }

    fn set_batch_aside(&mut self) {
        while let Some((completion, index)) = self.route_next() {
            let timestamp = self.poller.as_ref().and_then(|poller| poller.timestamp(index));
            self.backlog.push_proven(completion, &self.batch[index as usize], timestamp);
        }
    }

    /// Hands `each` the backlog and then a batch of the device's completions, and returns how many. That is
    /// fewer than [`BATCH`] only if it emptied the queue.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn poll(&mut self, mut each: impl FnMut(&mut Self, Completion)) -> Result<usize> {
        let mut may_have_more = true;
        if self.is_used_up() {
            match self.fetch() {
                Some(0) => return Ok(0),
                Some(fetched) => may_have_more = fetched == BATCH,
                None => return Err(POLL_FAILED),
            }
        }
        let mut count = 0;
        loop {
            let plain = self.hand_out_plain_sends(&mut each);
            if plain != 0 {
                count += plain;
            } else if let Some(completion) = self.next() {
                each(self, completion);
                count += 1;
            }
            if self.is_used_up() {
                if !may_have_more || count >= BATCH {
                    return Ok(count);
                }
                // Stale completions are dropped, so a full batch may have yielded fewer.
                match self.fetch_otherwise() {
                    None if count == 0 => return Err(POLL_FAILED),
                    fetched => may_have_more = fetched == Some(BATCH),
                }
            }
        }
    }

    #[inline]
    fn is_used_up(&self) -> bool {
        self.routed == self.fetched && self.backlog.is_empty()
    }

    /// Fills the batch, which must be used up, and returns how far. `None` if the device failed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn fetch(&mut self) -> Option<usize> {
        if !self.is_plain {
            return self.fetch_otherwise();
        }
        let count = self.poll_device();
        self.start_batch(count)
    }

    #[inline(never)]
    fn fetch_otherwise(&mut self) -> Option<usize> {
        let count = match &mut self.poller {
            Some(poller) => poller.poll(&mut self.batch),
            None => self.poll_device(),
        };
        let count = self.start_batch(count)?;
        if self.is_soft_roce {
            soft::mend_invalidations(&mut self.batch[..count]);
        }
        // A completion has no room for a timestamp, which would cost every queue a store. The backlog has.
        if self.has_timestamps() {
            self.set_batch_aside();
        }
        Some(count)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll_device(&mut self) -> i32 {
        // SAFETY: the queue is alive, and `batch` has room for `BATCH` completions.
        unsafe { sys::operation!(self.queue, poll_cq(BATCH as i32, self.batch.as_mut_ptr().cast())) }
    }

    #[inline]
    fn start_batch(&mut self, count: i32) -> Option<usize> {
        if !(1..=BATCH as i32).contains(&count) {
            return (count == 0).then_some(0);
        }
        self.fetches += 1;
        self.routed = 0;
        self.fetched = count as u32;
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
        let index = ring_index(raw);
        let last = raw.tag() as u32;
        let Some(ring) = self.rings.get_mut(index).filter(|_| self.routed != self.fetched) else { return 0 };
        let Some(mut position) = ring.oldest_proven_by(raw) else { return 0 };
        // SAFETY: the completion has proved all up to `last`.
        let Some(mut completion) = (unsafe { ring.release_plain_send(position) }) else { return 0 };
        let fetches = self.fetches;
        let mut count = 1;
        while position != last {
            each(self, completion);
            position = position.wrapping_add(1);
            // If `each` has polled, it has taken the rest of these, and the ring refuses the position. That could come
            // round again only after further fetches.
            if self.fetches != fetches {
                return count;
            }
            // SAFETY: as above, and `rings` never shrinks.
            match unsafe { self.rings.get_unchecked_mut(index).release_plain_send(position) } {
                Some(next) => completion = next,
                None => return count,
            }
            count += 1;
        }
        self.routed += 1;
        each(self, completion);
        count
    }

    #[inline(never)]
    fn next(&mut self) -> Option<Completion> {
        let raw = &self.batch[self.routed as usize % BATCH];
        // As with the plain sends, nothing in the backlog is older.
        if self.routed != self.fetched
            && let Some(ring) = self.rings.get_mut(ring_index(raw))
            && let Some(completion) = ring.release_plain_receive(raw)
        {
            self.routed += 1;
            return Some(completion);
        }
        self.next_of_any_kind()
    }

    #[inline(never)]
    fn next_of_any_kind(&mut self) -> Option<Completion> {
        match self.backlog.pop() {
            Some((completion, timestamp)) => {
                self.timestamp = timestamp;
                Some(completion)
            }
            None => self.route_next().map(|(completion, _)| completion),
        }
    }

    /// The next request that the batch proves finished, with the index of the entry that does.
    #[inline]
    fn route_next(&mut self) -> Option<(Completion, u32)> {
        while let [raw, ..] = &self.batch[self.routed as usize..self.fetched as usize] {
            let index = self.routed;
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
                Proof::Earlier(completion) => return Some((completion, index)),
                Proof::Own(completion) => {
                    self.routed += 1;
                    return Some((completion, index));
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
