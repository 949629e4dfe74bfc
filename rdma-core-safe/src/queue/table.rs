//! The rings of one completion queue, and the routing of completions to them.

use std::mem;

use super::ring::{Fault, INDEX_BITS, Kind, Ring};
use crate::error::{Error, ErrorKind, Result};
use crate::raw;
use crate::sys;
use crate::work::{Completion, Notes};

/// The most completions taken from the device at once.
pub(super) const BATCH: usize = 32;

pub(crate) struct Table {
    queue: *mut sys::ibv_cq,
    /// Where the device writes. Providers skip fields that do not apply, so it stays initialised.
    batch: [raw::Completion; BATCH],
    rings: Vec<Ring>,
    vacant: Vec<u32>,
    /// Completions that wait for the next poll: drained by a reset or a drop, or cancelled.
    pub(crate) backlog: Vec<Completion>,
    /// The depths of all rings. Every request may complete, since unsignalled ones flush too.
    pub(super) reserved: usize,
    pub(super) capacity: usize,
}

// SAFETY: libibverbs calls are thread-safe.
unsafe impl Send for Table {}

impl Table {
    /// # Safety
    ///
    /// `queue` must be alive whenever the table is used.
    pub(super) unsafe fn new(queue: *mut sys::ibv_cq, capacity: usize) -> Self {
        Self {
            queue,
            batch: Default::default(),
            rings: Vec::new(),
            vacant: Vec::new(),
            backlog: Vec::new(),
            reserved: 0,
            capacity,
        }
    }

    #[inline(always)]
    pub(crate) fn ring(&mut self, index: u32) -> &mut Ring {
        &mut self.rings[index as usize]
    }

    #[inline(always)]
    pub(crate) fn ring_and_backlog(&mut self, index: u32) -> (&mut Ring, &mut Vec<Completion>) {
        (&mut self.rings[index as usize], &mut self.backlog)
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
        ring.place(index, self.rings.get(index as usize));
        self.reserved += ring.depth();
        match self.rings.get_mut(index as usize) {
            Some(place) => *place = ring,
            None => self.rings.push(ring),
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
        let (ring, backlog) = self.ring_and_backlog(index);
        // SAFETY: the caller's promise.
        unsafe { ring.cancel_all(backlog) }
    }

    /// Moves all that the device has completed to the backlog.
    pub(crate) fn drain(&mut self) {
        let mut backlog = mem::take(&mut self.backlog);
        // Raw posts can refill the queue meanwhile, hence the bound. The next poll reports an error.
        for _ in 0..=self.capacity / BATCH {
            if !matches!(self.take_batch(&mut backlog), Ok(BATCH)) {
                break;
            }
        }
        self.backlog = backlog;
    }

    /// Takes one batch from the device, and returns how many of its completions that was.
    #[inline(always)]
    pub(super) fn take_batch(&mut self, out: &mut Vec<Completion>) -> Result<usize> {
        // SAFETY: the queue is alive, and `batch` has room for `BATCH` completions.
        let count =
            unsafe { sys::operation!(self.queue, poll_cq(BATCH as i32, self.batch.as_mut_ptr().cast())) };
        let Some(filled) = self.batch.get(..count as usize) else { return Err(poll_error()) };
        for raw in filled {
            if raw.id() <= raw::MAX_ID {
                push_raw(raw, out);
            } else if let Some(ring) = self.rings.get_mut((raw.id() >> 32) as usize % (1 << INDEX_BITS)) {
                ring.complete(raw, out);
            }
        }
        Ok(count as usize)
    }
}

#[inline(never)]
fn push_raw(raw: &raw::Completion, out: &mut Vec<Completion>) {
    out.push(Completion { notes: Notes::new(raw.operation()), raw: raw.clone(), buffer: None });
}

#[cold]
pub(super) fn poll_error() -> Error {
    Error::from_static(
        ErrorKind::DeviceRemoved,
        "cannot poll the completion queue: it or its device has failed",
    )
}
