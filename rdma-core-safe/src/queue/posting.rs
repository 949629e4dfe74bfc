//! Handing requests to the device, singly and in chains.
//!
//! A request is held in `ManuallyDrop` until its memory is in the ring. Otherwise the code that
//! would drop it after a panic takes its address, which keeps it out of registers.

use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::ptr;

use nix::errno::Errno;

use super::completion_queue::Attached;
use super::ring::{Gate, Kept, Kind, Ring};
use super::staging::{CHAIN, Entry, Link, SIGNALLED, Staging};
use crate::address::{Destination, header};
use crate::error::{Error, Failed, Result};
use crate::memory::{Buffer, SharedBuffer};
use crate::status::Operation;
use crate::sys;
use crate::transport::Transport;
use crate::work::{Completion, Request, Segments};

/// A refused post, with the buffer unless there was none or the queue has kept it.
pub(crate) type Refused = Failed<Option<Buffer>>;

/// One of the device's queues, and the requests that it takes.
///
/// # Safety
///
/// `describe` must let the device reach only memory that `keep` then moves into the ring, or that
/// the device copies during the post and `Item` borrows.
pub(crate) unsafe trait Queue<Item>: Copy {
    type Raw: Link;

    /// Checks `item`, and describes it in `raw`.
    fn describe(ring: &Ring, item: &Item, raw: &mut Self::Raw, segments: &mut Segments) -> Result<()>;

    /// Moves its memory into the ring, which has room, and sets its id.
    fn keep(ring: &mut Ring, item: Item, tag: u64, raw: &mut Self::Raw);

    fn give_back(item: Item) -> Option<Buffer>;

    /// # Safety
    ///
    /// The queue is alive, and `first` heads a staged chain.
    unsafe fn post(self, first: *mut Self::Raw, bad: &mut *mut Self::Raw) -> i32;
}

// SAFETY: `describe` points only at the request's data, which is moved into the ring or is inline.
unsafe impl<T: Transport> Queue<Request<'_, T>> for *mut sys::ibv_qp {
    type Raw = sys::ibv_send_wr;

    #[inline(always)]
    fn describe(
        ring: &Ring,
        request: &Request<'_, T>,
        raw: &mut Self::Raw,
        segments: &mut Segments,
    ) -> Result<()> {
        request.describe(&ring.limits, raw, segments)
    }

    #[inline(always)]
    fn keep(ring: &mut Ring, request: Request<'_, T>, tag: u64, raw: &mut Self::Raw) {
        let (operation, signalled) = (request.operation, request.is_signalled());
        let (buffer, shared, destination) = request.into_parts();
        let kept = ManuallyDrop::new((shared, destination));
        if ring.signal(signalled) != signalled {
            raw.send_flags |= SIGNALLED;
        }
        raw.wr_id = ring.push(Kind::Send, tag, operation, buffer);
        if let (Operation::Read, Some(canary)) = (operation, ring.canary) {
            ring.plant(canary, raw.wr_id);
        }
        if kept.0.is_some() || kept.1.is_some() {
            let (shared, destination) = ManuallyDrop::into_inner(kept);
            keep_more(ring, raw.wr_id, shared, destination);
        }
    }

    #[inline(always)]
    fn give_back(request: Request<'_, T>) -> Option<Buffer> {
        let (buffer, shared, destination) = request.into_parts();
        drop_all_but(buffer, shared, destination)
    }

    #[inline(always)]
    unsafe fn post(self, first: *mut Self::Raw, bad: &mut *mut Self::Raw) -> i32 {
        // SAFETY: the caller's promise.
        unsafe { sys::operation!(self, post_send(first, bad)) }
    }
}

#[inline(never)]
fn keep_more(ring: &mut Ring, id: u64, _shared: Option<SharedBuffer>, _destination: Option<Destination>) {
    ring.keep(id, Kept { _shared, _destination, ..Kept::default() });
}

#[cold]
fn drop_all_but(buffer: Option<Buffer>, _: Option<SharedBuffer>, _: Option<Destination>) -> Option<Buffer> {
    buffer
}

macro_rules! receive_queue {
    ($queue:ty, $kind:ident, $post:ident) => {
        // SAFETY: the segments are those of the buffer, which is moved into the ring.
        unsafe impl Queue<Buffer> for *mut $queue {
            type Raw = sys::ibv_recv_wr;

            #[inline(always)]
            fn describe(
                ring: &Ring,
                buffer: &Buffer,
                raw: &mut Self::Raw,
                segments: &mut Segments,
            ) -> Result<()> {
                describe_receive(ring, buffer, raw, segments)
            }

            #[inline(always)]
            fn keep(ring: &mut Ring, buffer: Buffer, tag: u64, raw: &mut Self::Raw) {
                raw.wr_id = ring.push(Kind::$kind, tag, Operation::Receive, Some(buffer));
            }

            #[inline(always)]
            fn give_back(buffer: Buffer) -> Option<Buffer> {
                Some(buffer)
            }

            #[inline(always)]
            unsafe fn post(self, first: *mut Self::Raw, bad: &mut *mut Self::Raw) -> i32 {
                // SAFETY: the caller's promise.
                unsafe { sys::operation!(self, $post(first, bad)) }
            }
        }
    };
}
receive_queue!(sys::ibv_qp, Receive, post_recv);
receive_queue!(sys::ibv_srq, Shared, post_srq_recv);

#[inline(always)]
fn describe_receive(
    ring: &Ring,
    buffer: &Buffer,
    raw: &mut sys::ibv_recv_wr,
    segments: &mut Segments,
) -> Result<()> {
    if ring.datagram && buffer.capacity() < header::LEN {
        return Err(Error::invalid(
            "a UD receive buffer needs 40 bytes for the header, on top of the payload",
        ));
    }
    let (count, _) = ring.limits.gather(buffer.header(), true, ring.limits.segments, segments)?;
    (raw.sg_list, raw.num_sge) = (segments.as_mut_ptr(), count as i32);
    Ok(())
}

/// Describes `item` in `entry`, and moves its memory into the ring, which has room.
///
/// # Safety
///
/// `entry` must be one of a staging area, and not in use.
#[inline(always)]
unsafe fn stage<Item, Q: Queue<Item>>(
    ring: &mut Ring,
    item: ManuallyDrop<Item>,
    tag: u64,
    entry: *mut Entry,
) -> Result<(), Refused> {
    // SAFETY: the caller's promise.
    let (raw, segments) = unsafe { Q::Raw::in_entry(entry) };
    match Q::describe(ring, &item, raw, segments) {
        Ok(()) => Q::keep(ring, ManuallyDrop::into_inner(item), tag, raw),
        Err(error) => return Err(Failed::new(error, Q::give_back(ManuallyDrop::into_inner(item)))),
    }
    Ok(())
}

/// Posts one request.
///
/// # Safety
///
/// `queue` is alive, and the ring at `place` mirrors it.
#[inline(always)]
pub(crate) unsafe fn post_one<Item, Q: Queue<Item>>(
    queue: Q,
    place: &Attached,
    item: Item,
    tag: u64,
) -> Result<(), Refused> {
    let item = ManuallyDrop::new(item);
    let mut table = place.queue.lock();
    // SAFETY: the index and the queue of an `Attached` belong together.
    let (ring, staging, _) = unsafe { table.for_posting(place.index) };
    if ring.room() == 0 {
        return Err(Failed::new(ring.refusal(), Q::give_back(ManuallyDrop::into_inner(item))));
    }
    let entry = staging.single();
    let (raw, mut bad) = (Q::Raw::of(entry), ptr::null_mut());
    // SAFETY: the caller's promise. The lock keeps the entry ours, and it links to nothing.
    unsafe {
        stage::<Item, Q>(ring, item, tag, entry)?;
        match queue.post(raw, &mut bad) {
            0 => {}
            code => return Err(refuse_single::<Q::Raw>(ring, staging, !bad.is_null(), code)),
        }
    }
    drop(table);
    Ok(())
}

/// Apart, so that the caller need not keep its entry's address across the post.
#[cold]
#[inline(never)]
fn refuse_single<Raw: Link>(ring: &mut Ring, staging: &mut Staging, named: bool, code: i32) -> Refused {
    // SAFETY: entries are always initialised, and the post has returned.
    refuse_one::<Raw>(ring, unsafe { (*Raw::of(staging.single())).id() }, named, code)
}

/// Deals with a failed post of the newest request, which the device `named` as refused or not.
#[cold]
pub(crate) fn refuse_one<Raw: Link>(ring: &mut Ring, id: u64, named: bool, code: i32) -> Refused {
    let error = post_error::<Raw>(ring.number, code);
    if named {
        return Failed::new(error, ring.withdraw(id).into_buffer());
    }
    // Soft-RoCE can fail a post and run the request all the same.
    ring.set_gate(Gate::Broken);
    Failed::new(error, None)
}

#[cold]
pub(crate) fn post_error<Raw: Link>(number: u32, code: i32) -> Error {
    Error::data_path(Raw::STEP, number, sys::returned(code).err().unwrap_or(Errno::UnknownErrno))
}

/// Posts items until they run out or the ring is full, and returns how many.
///
/// # Safety
///
/// `queue` is alive, and the ring at `place` mirrors it.
#[inline(always)]
pub(crate) unsafe fn post_many<Item, Q: Queue<Item>>(
    queue: Q,
    place: &Attached,
    mut items: impl Iterator<Item = (Item, u64)>,
) -> Result<usize, Refused> {
    let mut table = place.queue.lock();
    // SAFETY: the index and the queue of an `Attached` belong together.
    let (ring, staging, backlog) = unsafe { table.for_posting(place.index) };
    if ring.gate() != Gate::Open {
        return Err(Failed::new(ring.refusal(), None));
    }
    let (first, mut posted) = (staging.chain(), 0);
    // SAFETY: the caller's promise, and it is only given chains that were just staged.
    let post = |first, bad: &mut _| unsafe { queue.post(first, bad) };
    loop {
        let (most, before) = (CHAIN.min(ring.room() as usize), ring.outstanding() as usize);
        let mut chain = Chain::<Q::Raw> { ring, backlog, first, end: first, raw: PhantomData };
        let limit = first.wrapping_add(most);
        while chain.end != limit {
            let entry = chain.end;
            let Some((item, tag)) = items.next() else { break };
            // SAFETY: it is one of the first `most` entries, and nothing else refers to it.
            if let Err(refused) = unsafe { stage::<Item, Q>(chain.ring, ManuallyDrop::new(item), tag, entry) }
            {
                // If this fails too, those requests come back as completions.
                let _ = chain.post(post);
                return Err(refused);
            }
            chain.end = entry.wrapping_add(1);
        }
        let len = chain.ring.outstanding() as usize - before;
        if let Err(code) = chain.post(post) {
            return Err(Failed::new(post_error::<Q::Raw>(ring.number, code), None));
        }
        posted += len;
        if len < CHAIN {
            drop(table);
            return Ok(posted);
        }
    }
}

/// Staged requests that the device has not taken. Dropping it cancels them, which also covers a
/// panic in the caller's iterator.
struct Chain<'a, Raw: Link> {
    ring: &'a mut Ring,
    backlog: &'a mut Vec<Completion>,
    /// Entries `first..end` of the staging area.
    first: *mut Entry,
    end: *mut Entry,
    raw: PhantomData<Raw>,
}

impl<Raw: Link> Chain<'_, Raw> {
    #[inline(always)]
    fn len(&self) -> usize {
        (self.end.addr() - self.first.addr()) / size_of::<Entry>()
    }

    #[inline(always)]
    fn post(mut self, post: impl FnOnce(*mut Raw, &mut *mut Raw) -> i32) -> Result<(), i32> {
        if self.first == self.end {
            return Ok(());
        }
        let (last, mut bad) = (self.end.wrapping_sub(1), ptr::null_mut());
        // SAFETY: the chain is not empty.
        unsafe { (*Raw::of(last)).finish() };
        let code = post(Raw::of(self.first), &mut bad);
        // SAFETY: as above, and the device has finished with it.
        unsafe { Raw::link(last) };
        if code == 0 {
            self.ring.signalled_newest();
            mem::forget(self);
            return Ok(());
        }
        let (first, len) = (self.first, self.len());
        match (0..len).map(|index| first.wrapping_add(index)).find(|&entry| Raw::of(entry) == bad) {
            Some(refused) => self.first = refused,
            None => {
                self.ring.set_gate(Gate::Broken);
                mem::forget(self);
            }
        }
        Err(code)
    }
}

impl<Raw: Link> Drop for Chain<'_, Raw> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: those entries are staged.
        unsafe { cancel::<Raw>(self.ring, self.backlog, self.first, self.len()) }
    }
}

/// # Safety
///
/// The `len` entries at `first` must be the ring's newest requests.
#[cold]
unsafe fn cancel<Raw: Link>(ring: &mut Ring, backlog: &mut Vec<Completion>, first: *mut Entry, len: usize) {
    let start = backlog.len();
    for index in (0..len).rev() {
        // SAFETY: the caller's promise.
        backlog.push(ring.withdraw(unsafe { (*Raw::of(first.add(index))).id() }));
    }
    backlog[start..].reverse();
}
