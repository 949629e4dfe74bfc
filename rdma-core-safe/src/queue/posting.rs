//! Handing requests to the device, singly and in chains.
//!
//! A request is held in `ManuallyDrop` until its memory is in the ring. Otherwise the code that
//! would drop it after a panic takes its address, which keeps it out of registers.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::ptr;

use nix::errno::Errno;

use super::item::Item;
use super::ring::{Gate, Ring};
use super::staging::{CHAIN, Entry, Link, Staging};
use super::table::Table;
use crate::error::{Error, Failed, Result};
use crate::memory::Buffer;
use crate::sys;
use crate::work::Completion;

/// A refused post, with the buffer unless there was none or the queue has kept it.
pub(crate) type Refused = Failed<Option<Buffer>>;

/// Describes `item` in `entry`, and moves its memory into the ring, which has room.
///
/// # Safety
///
/// `entry` must be one of a staging area, and not in use.
#[cfg_attr(not(debug_assertions), inline(always))]
unsafe fn stage<Q: Item>(
    ring: &mut Ring,
    item: ManuallyDrop<Q>,
    tag: u64,
    entry: *mut Entry,
) -> Result<(), Refused> {
    // SAFETY: the caller's promise.
    let (raw, segments) = unsafe { Q::Raw::in_entry(entry) };
    if let Err(error) = Q::describe(ring, &item, raw, segments) {
        return Err(Failed::new(error, Q::give_back(ManuallyDrop::into_inner(item))));
    }
    if Q::keep(ring, ManuallyDrop::into_inner(item), tag, raw) {
        let id = raw.id();
        // SAFETY: the entry describes the ring's newest request, which is a READ and is not posted yet.
        unsafe { ring.prepare_read(entry, id) }
            .map_err(|error| Failed::new(error, ring.withdraw(id).into_buffer()))?;
    }
    Ok(())
}

/// Posts one request.
///
/// # Safety
///
/// The table has a ring at `index`, which takes this kind of item and whose queue is alive.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) unsafe fn post_one<Q: Item>(
    table: &mut Table,
    index: u32,
    item: Q,
    tag: u64,
) -> Result<(), Refused> {
    let item = ManuallyDrop::new(item);
    // SAFETY: the caller's promise.
    let (ring, staging, _) = unsafe { table.for_posting(index) };
    if ring.room() == 0 {
        return Err(Failed::new(ring.refusal(), Q::give_back(ManuallyDrop::into_inner(item))));
    }
    let entry = staging.single();
    let (raw, mut bad) = (Q::Raw::of(entry), ptr::null_mut());
    // SAFETY: the caller's promise. The borrow keeps the entry ours, and it links to nothing.
    unsafe {
        stage(ring, item, tag, entry)?;
        match Q::post(ring, raw, &mut bad) {
            0 => {}
            code => return Err(refuse_single::<Q::Raw>(ring, staging, !bad.is_null(), code)),
        }
    }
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
    let error = post_error::<Raw>(ring.number, code).on(ring.device);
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
/// The table has a ring at `index`, which takes this kind of item and whose queue is alive.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) unsafe fn post_many<Q: Item>(
    table: &mut Table,
    index: u32,
    items: &mut impl Iterator<Item = (Q, u64)>,
) -> Result<usize, Refused> {
    // SAFETY: the caller's promise.
    let (ring, staging, backlog) = unsafe { table.for_posting(index) };
    if ring.gate() != Gate::Open {
        return Err(Failed::new(ring.refusal(), None).with_posted(0));
    }
    let (first, mut posted) = (staging.chain(), 0);
    // SAFETY: the caller's promise, and it is only given chains that were just staged.
    let post = |ring: &Ring, first, bad: &mut _| unsafe { Q::post(ring, first, bad) };
    loop {
        let (most, before) = (CHAIN.min(ring.room() as usize), ring.outstanding() as usize);
        let mut chain = Chain::<Q::Raw> { ring, backlog, first, end: first, raw: PhantomData };
        let limit = first.wrapping_add(most);
        while chain.end != limit {
            let entry = chain.end;
            let Some((item, tag)) = items.next() else { break };
            // SAFETY: it is one of the first `most` entries, and nothing else refers to it.
            if let Err(refused) = unsafe { stage(chain.ring, ManuallyDrop::new(item), tag, entry) } {
                // If this fails too, those requests come back as completions.
                let _ = chain.post(post);
                return Err(refused.with_posted(posted + ring.outstanding() as usize - before));
            }
            chain.end = entry.wrapping_add(1);
        }
        let len = chain.ring.outstanding() as usize - before;
        if let Err(code) = chain.post(post) {
            let refused = Failed::new(post_error::<Q::Raw>(ring.number, code).on(ring.device), None);
            return Err(refused.with_posted(posted + ring.outstanding() as usize - before));
        }
        posted += len;
        if len < CHAIN {
            return Ok(posted);
        }
    }
}

/// Staged requests that the device has not taken. Dropping it cancels them, which also covers a
/// panic in the caller's iterator.
struct Chain<'a, Raw: Link> {
    ring: &'a mut Ring,
    backlog: &'a mut VecDeque<Completion>,
    /// Entries `first..end` of the staging area.
    first: *mut Entry,
    end: *mut Entry,
    raw: PhantomData<Raw>,
}

impl<Raw: Link> Chain<'_, Raw> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn len(&self) -> usize {
        (self.end.addr() - self.first.addr()) / size_of::<Entry>()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn post(mut self, post: impl FnOnce(&Ring, *mut Raw, &mut *mut Raw) -> i32) -> Result<(), i32> {
        if self.first == self.end {
            return Ok(());
        }
        let (last, mut bad) = (self.end.wrapping_sub(1), ptr::null_mut());
        // SAFETY: the chain is not empty.
        unsafe { (*Raw::of(last)).finish() };
        let code = post(self.ring, Raw::of(self.first), &mut bad);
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
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn drop(&mut self) {
        // SAFETY: those entries are staged.
        unsafe { cancel::<Raw>(self.ring, self.backlog, self.first, self.len()) }
    }
}

/// # Safety
///
/// The `len` entries at `first` must be the ring's newest requests.
#[cold]
unsafe fn cancel<Raw: Link>(
    ring: &mut Ring,
    backlog: &mut VecDeque<Completion>,
    first: *mut Entry,
    len: usize,
) {
    let start = backlog.len();
    for index in (0..len).rev() {
        // SAFETY: the caller's promise.
        backlog.push_back(ring.withdraw(unsafe { (*Raw::of(first.add(index))).id() }));
    }
    backlog.make_contiguous()[start..].reverse();
}
