//! Handing requests to the device, singly and in chains.
//!
//! A request is held in `ManuallyDrop` until its memory is in the ring. Otherwise the code that
//! would drop it after a panic takes its address, which keeps it out of registers.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr;

use nix::errno::Errno;

use super::backlog::Backlog;
use super::item::Item;
use super::ring::{Gate, Ring};
use super::staging::{CHAIN, Entry, Link, Staging};
use crate::error::{Error, Failed, Result};
use crate::memory::Buffer;
use crate::sys;

/// A refused post, with the buffer unless there was none or the queue has kept it.
pub(crate) type Refused = Failed<Option<Buffer>>;

/// A ring whose queue is alive and takes requests of type `Raw`, with what posting on it needs.
pub(super) struct Posting<'a, Raw> {
    pub(super) ring: &'a mut Ring,
    pub(super) staging: &'a mut Staging,
    pub(super) backlog: &'a mut Backlog,
    pub(super) spare_stagings: &'a mut SpareStagings,
    raw: PhantomData<Raw>,
}

/// The staging areas in which no ring gathers now.
pub(super) type SpareStagings = Vec<Box<Staging>>;

impl<'a, Raw: Post> Posting<'a, Raw> {
    /// # Safety
    ///
    /// The ring's queue is alive for `'a`, and takes requests of type `Raw`.
    #[inline]
    pub(super) unsafe fn new(
        ring: &'a mut Ring,
        staging: &'a mut Staging,
        backlog: &'a mut Backlog,
        spare_stagings: &'a mut SpareStagings,
    ) -> Self {
        Self { ring, staging, backlog, spare_stagings, raw: PhantomData }
    }

    /// Posts one request, and returns its length.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn post<Q: Item<Raw = Raw>>(self, item: Q, tag: u64) -> Result<usize, Refused> {
        let item = ManuallyDrop::new(item);
        if self.ring.room() == 0 {
            return Err(Failed::new(self.ring.refusal(), Q::give_back(ManuallyDrop::into_inner(item))));
        }
        let entry = self.staging.single();
        let mut bad = ptr::null_mut();
        // SAFETY: the type's invariant. The borrow keeps the entry ours, and it links to nothing.
        unsafe {
            let len = stage(self.ring, item, tag, entry)?;
            match Raw::post(self.ring, Raw::of(entry), &mut bad) {
                0 => Ok(len),
                code => Err(refuse_one::<Raw>(self.ring, (*Raw::of(entry)).id(), !bad.is_null(), code)),
            }
        }
    }

    /// Posts items until they run out or the ring is full, and returns how many.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn post_all<Q: Item<Raw = Raw>>(
        self,
        items: &mut impl Iterator<Item = (Q, u64)>,
    ) -> Result<usize, Refused> {
        if self.ring.gate() != Gate::Open {
            return Err(Failed::new(self.ring.refusal(), None).with_posted(0));
        }
        let before = self.ring.outstanding();
        let posted = |chain: &Chain<'_, Raw>| (chain.ring.outstanding() - before) as usize;
        let mut chain = self.chain();
        loop {
            while chain.has_room() {
                let Some((item, tag)) = items.next() else { break };
                // SAFETY: it has room, and what the item borrows outlives this call, in which the chain ends.
                if let Err(refused) = unsafe { chain.push(item, tag) } {
                    // If this fails too, those requests come back as completions.
                    let _ = chain.post();
                    return Err(refused.with_posted(posted(&chain)));
                }
            }
            let is_last = chain.len() < CHAIN;
            if let Err(error) = chain.post() {
                return Err(Failed::new(error, None).with_posted(posted(&chain)));
            }
            if is_last {
                return Ok(posted(&chain));
            }
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn chain(self) -> Chain<'a, Raw> {
        let first = self.staging.chain();
        let limit = first.wrapping_add(CHAIN.min(self.ring.room() as usize));
        Chain { ring: self.ring, backlog: self.backlog, first, end: first, limit, raw: PhantomData }
    }
}

/// Requests that are in the ring and staged, and that the device has not taken. Dropping it cancels them, which also
/// covers a panic in the caller's iterator.
pub(super) struct Chain<'a, Raw: Post> {
    ring: &'a mut Ring,
    backlog: &'a mut Backlog,
    /// It has entries `first..end` of the staging area, and room for those up to `limit`.
    first: *mut Entry,
    end: *mut Entry,
    limit: *mut Entry,
    raw: PhantomData<Raw>,
}

impl<Raw: Post> Chain<'_, Raw> {
    #[inline]
    fn len(&self) -> usize {
        (self.end.addr() - self.first.addr()) / size_of::<Entry>()
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.end != self.limit
    }

    /// Adds a request, and returns its length.
    ///
    /// # Safety
    ///
    /// It [has room](Self::has_room), and what the item borrows lives until the chain is posted.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn push<Q: Item<Raw = Raw>>(&mut self, item: Q, tag: u64) -> Result<usize, Refused> {
        // SAFETY: with room, that is one of the staging area's entries, and nothing else refers to it.
        let len = unsafe { stage(self.ring, ManuallyDrop::new(item), tag, self.end) }?;
        self.end = self.end.wrapping_add(1);
        Ok(len)
    }

    /// Posts its requests with one doorbell, and signals the last. It is then empty.
    ///
    /// Those that the device refuses come back as cancelled completions.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn post(&mut self) -> Result<()> {
        let first = self.first;
        let end = std::mem::replace(&mut self.end, first);
        if first == end {
            return Ok(());
        }
        // SAFETY: the invariant of the `Posting` that it came from, and those entries are staged.
        let posted = match unsafe { ring_doorbell::<Raw>(self.ring, first, end) } {
            Ok(()) => Ok(()),
            // SAFETY: they are the ring's newest requests.
            Err((code, bad)) => Err(unsafe { refuse_chain(self.ring, self.backlog, first..end, bad, code) }),
        };
        self.limit = first.wrapping_add(CHAIN.min(self.ring.room() as usize));
        posted
    }
}

impl<Raw: Post> Drop for Chain<'_, Raw> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        if self.first != self.end {
            // SAFETY: those entries are the ring's newest requests, and the device has not been given them.
            unsafe { cancel::<Raw>(self.ring, self.backlog, self.first, self.end) }
        }
    }
}

/// A C work request, and the call that posts it.
pub(crate) trait Post: Link {
    /// # Safety
    ///
    /// The ring takes this kind of request, its queue is alive, and `first` heads a staged chain.
    unsafe fn post(ring: &Ring, first: *mut Self, bad: &mut *mut Self) -> i32;
}

impl Post for sys::ibv_send_wr {
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn post(ring: &Ring, first: *mut Self, bad: &mut *mut Self) -> i32 {
        // SAFETY: the caller's promise, and a send ring's queue is a queue pair.
        unsafe {
            match ring.has_detour() {
                false => sys::operation!(ring.queue.cast::<sys::ibv_qp>(), post_send(first, bad)),
                true => ring.post_by_detour(first, bad),
            }
        }
    }
}

impl Post for sys::ibv_recv_wr {
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn post(ring: &Ring, first: *mut Self, bad: &mut *mut Self) -> i32 {
        // SAFETY: the caller's promise, and the ring's kind tells its queue's type.
        unsafe {
            match ring.is_shared() {
                false => sys::operation!(ring.queue.cast::<sys::ibv_qp>(), post_recv(first, bad)),
                true => sys::operation!(ring.queue.cast::<sys::ibv_srq>(), post_srq_recv(first, bad)),
            }
        }
    }
}

/// Describes `item` in `entry`, moves its memory into the ring, which has room, and returns its length.
///
/// # Safety
///
/// `entry` must be one of a staging area, and not in use.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) unsafe fn stage<Q: Item>(
    ring: &mut Ring,
    item: ManuallyDrop<Q>,
    tag: u64,
    entry: *mut Entry,
) -> Result<usize, Refused> {
    // SAFETY: the caller's promise.
    let (raw, segments) = unsafe { Q::Raw::in_entry(entry) };
    let len = match Q::describe(&ring.limits, &item, raw, segments) {
        Ok(len) => len,
        Err(error) => {
            return Err(Failed::new(error.on(ring.device), Q::give_back(ManuallyDrop::into_inner(item))));
        }
    };
    let is_read = Q::is_read(&item);
    Q::keep(ring, ManuallyDrop::into_inner(item), tag, raw);
    if ring.has_detour() && is_read {
        let id = raw.id();
        // SAFETY: the entry describes the ring's newest request, which is a READ and is not posted yet.
        unsafe { ring.prepare_read(entry, id) }
            .map_err(|error| Failed::new(error, ring.withdraw(id).into_buffer()))?;
    }
    Ok(len)
}

/// Posts entries `first..end` as one chain, whose last is signalled. An error has the code, and the request that the
/// device has named as the first that it refused.
///
/// # Safety
///
/// As for [`Post::post`]. The range is of a staging area's chain, is not empty, and holds the ring's newest requests.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) unsafe fn ring_doorbell<Raw: Post>(
    ring: &mut Ring,
    first: *mut Entry,
    end: *mut Entry,
) -> Result<(), (i32, *mut Raw)> {
    let last = end.wrapping_sub(1);
    let mut bad = ptr::null_mut();
    // SAFETY: the caller's promise. The last entry is cut off from the rest only during the post.
    let code = unsafe {
        (*Raw::of(last)).finish();
        let code = Raw::post(ring, Raw::of(first), &mut bad);
        Raw::link(last);
        code
    };
    if code != 0 {
        return Err((code, bad));
    }
    ring.signalled_newest();
    Ok(())
}

/// Deals with a failed post of the newest request, which the device `named` as refused or not.
#[cold]
#[inline(never)]
pub(crate) fn refuse_one<Raw: Link>(ring: &mut Ring, id: u64, named: bool, code: i32) -> Refused {
    let error = post_error::<Raw>(ring.number, code).on(ring.device);
    if named {
        return Failed::new(error, ring.withdraw(id).into_buffer());
    }
    // The device may run the request all the same.
    ring.set_gate(Gate::Broken);
    Failed::new(error, None)
}

/// As `refuse_one`, for a chain, of which the device has refused `bad` and all after it.
///
/// # Safety
///
/// The `entries` are the ring's newest requests.
#[cold]
pub(super) unsafe fn refuse_chain<Raw: Link>(
    ring: &mut Ring,
    backlog: &mut Backlog,
    entries: std::ops::Range<*mut Entry>,
    bad: *mut Raw,
    code: i32,
) -> Error {
    let refused = bad.wrapping_byte_sub(Raw::OFFSET).cast();
    if entries.contains(&refused) {
        // SAFETY: the caller's promise, and the device has queued none of those.
        unsafe { cancel::<Raw>(ring, backlog, refused, entries.end) };
    } else {
        ring.set_gate(Gate::Broken);
    }
    post_error::<Raw>(ring.number, code).on(ring.device)
}

#[cold]
pub(crate) fn post_error<Raw: Link>(number: u32, code: i32) -> Error {
    Error::data_path(Raw::STEP, number, sys::returned(code).err().unwrap_or(Errno::UnknownErrno))
}

/// # Safety
///
/// Entries `first..end` are the ring's newest requests, and the device has queued none of them.
#[cold]
pub(super) unsafe fn cancel<Raw: Link>(
    ring: &mut Ring,
    backlog: &mut Backlog,
    first: *mut Entry,
    mut end: *mut Entry,
) {
    let mut newest_first = Vec::new();
    while end > first {
        end = end.wrapping_sub(1);
        // SAFETY: the caller's promise.
        newest_first.push(ring.withdraw(unsafe { (*Raw::of(end)).id() }));
    }
    for completion in newest_first.into_iter().rev() {
        backlog.push(completion);
    }
}
