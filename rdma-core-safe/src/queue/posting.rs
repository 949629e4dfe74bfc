//! Handing requests to the device, singly and in chains.

use std::mem::MaybeUninit;
use std::ptr;

use nix::errno::Errno;

use super::ring::{Gate, Kept, Ring};
use super::table::Table;
use crate::address::header;
use crate::error::{Error, Failed, Result};
use crate::memory::Buffer;
use crate::status::Operation;
use crate::sys;
use crate::transport::Transport;
use crate::work::{Completion, Data, MAX_SEGMENTS, Notes, Request, Segments};

/// A refused post, with the buffer unless there was none or the queue has kept it.
pub(crate) type Refused = Failed<Option<Buffer>>;

pub(crate) const SIGNALLED: u32 = sys::ibv_send_flags::IBV_SEND_SIGNALED.0;

/// The most requests in one call to the device.
const CHAIN: usize = 32;

/// One of the device's queues, and the requests that it takes.
///
/// # Safety
///
/// `stage` must fill `raw` so that the device reaches only memory that the ring then owns, or that
/// it copies during the post and that `Item` borrows.
pub(crate) unsafe trait Queue<Item>: Copy {
    type Raw: Link;

    /// Checks `item`, describes it in the zeroed `raw`, and moves its memory into the ring, which
    /// has room. Returns the segments used.
    fn stage(
        ring: &mut Ring,
        item: Item,
        tag: u64,
        raw: &mut Self::Raw,
        segments: &mut Segments,
    ) -> Result<usize, Refused>;

    fn give_back(item: Item) -> Option<Buffer>;

    /// # Safety
    ///
    /// The queue is alive, and `first` heads a staged chain.
    unsafe fn post(self, first: *mut Self::Raw, bad: &mut *mut Self::Raw) -> i32;
}

/// A C work request.
pub(crate) trait Link: sys::Plain {
    const STEP: &'static &'static str;
    fn id(&self) -> u64;
    fn set_next(&mut self, next: *mut Self);
    /// Makes it the last of a chain.
    fn finish(&mut self);
}

impl Link for sys::ibv_send_wr {
    const STEP: &'static &'static str = &"post a send on QP";
    fn id(&self) -> u64 {
        self.wr_id
    }
    #[inline(always)]
    fn set_next(&mut self, next: *mut Self) {
        self.next = next;
    }
    #[inline(always)]
    fn finish(&mut self) {
        self.next = ptr::null_mut();
        self.send_flags |= SIGNALLED;
    }
}

impl Link for sys::ibv_recv_wr {
    const STEP: &'static &'static str = &"post a receive on queue";
    fn id(&self) -> u64 {
        self.wr_id
    }
    #[inline(always)]
    fn set_next(&mut self, next: *mut Self) {
        self.next = next;
    }
    #[inline(always)]
    fn finish(&mut self) {
        self.next = ptr::null_mut();
    }
}

// SAFETY: `describe` points only at the request's data, which is moved into the ring or is inline.
unsafe impl<T: Transport> Queue<Request<'_, T>> for *mut sys::ibv_qp {
    type Raw = sys::ibv_send_wr;

    #[inline(always)]
    fn stage(
        ring: &mut Ring,
        request: Request<'_, T>,
        tag: u64,
        raw: &mut Self::Raw,
        segments: &mut Segments,
    ) -> Result<usize, Refused> {
        let count = match request.describe(&ring.limits, raw, segments) {
            Ok(count) => count,
            Err(error) => return Err(Failed::new(error, request.into_buffer())),
        };
        if ring.signal(raw.send_flags & SIGNALLED != 0) {
            raw.send_flags |= SIGNALLED;
        }
        let (buffer, shared) = match request.data {
            Data::Owned(buffer) => (Some(buffer), None),
            Data::Shared(shared) => (None, Some(shared)),
            Data::Borrowed(_) => (None, None),
        };
        raw.wr_id = ring.push(false, tag, Notes::new(request.operation), buffer);
        if shared.is_some() || request.destination.is_some() {
            ring.keep(raw.wr_id, Kept { _shared: shared, _destination: request.destination, _window: None });
        }
        Ok(count)
    }

    #[inline(always)]
    fn give_back(request: Request<'_, T>) -> Option<Buffer> {
        request.into_buffer()
    }

    #[inline(always)]
    unsafe fn post(self, first: *mut Self::Raw, bad: &mut *mut Self::Raw) -> i32 {
        // SAFETY: the caller's promise.
        unsafe { sys::operation!(self, post_send(first, bad)) }
    }
}

macro_rules! receive_queue {
    ($queue:ty, $shared:literal, $post:ident) => {
        // SAFETY: the segments are those of the buffer, which is moved into the ring.
        unsafe impl Queue<Buffer> for *mut $queue {
            type Raw = sys::ibv_recv_wr;

            #[inline(always)]
            fn stage(
                ring: &mut Ring,
                buffer: Buffer,
                tag: u64,
                raw: &mut Self::Raw,
                segments: &mut Segments,
            ) -> Result<usize, Refused> {
                let count = match describe_receive(ring, &buffer, segments) {
                    Ok(count) => count,
                    Err(error) => return Err(Failed::new(error, Some(buffer))),
                };
                (raw.sg_list, raw.num_sge) = (segments.as_mut_ptr().cast(), count as i32);
                let notes = Notes { datagram: ring.datagram, ..Notes::new(Operation::Receive) };
                raw.wr_id = ring.push($shared, tag, notes, Some(buffer));
                Ok(count)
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
receive_queue!(sys::ibv_qp, false, post_recv);
receive_queue!(sys::ibv_srq, true, post_srq_recv);

#[inline(always)]
fn describe_receive(ring: &Ring, buffer: &Buffer, segments: &mut Segments) -> Result<usize> {
    if ring.datagram && buffer.capacity() < header::LEN {
        return Err(Error::invalid(
            "a UD receive buffer needs 40 bytes for the header, on top of the payload",
        ));
    }
    let (count, len) = ring.limits.gather(buffer, true, ring.limits.segments, segments)?;
    ring.limits.check_len(len)?;
    Ok(count)
}

/// Posts one request.
///
/// # Safety
///
/// `queue` is alive, and `ring` mirrors it.
#[inline(always)]
pub(crate) unsafe fn post_one<Item, Q: Queue<Item>>(
    queue: Q,
    ring: &mut Ring,
    item: Item,
    tag: u64,
) -> Result<(), Refused> {
    if ring.room() == 0 {
        return Err(Failed::new(ring.refusal(), Q::give_back(item)));
    }
    let mut raw = sys::zeroed();
    let mut segments = [MaybeUninit::uninit(); MAX_SEGMENTS];
    Q::stage(ring, item, tag, &mut raw, &mut segments)?;
    let mut bad = ptr::null_mut();
    // SAFETY: the caller's promise, and `raw` was just staged.
    match unsafe { queue.post(&mut raw, &mut bad) } {
        0 => Ok(()),
        code => Err(refuse_one::<Q::Raw>(ring, raw.id(), !bad.is_null(), code)),
    }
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
/// `queue` is alive, and ring `index` of `table` mirrors it.
#[inline(always)]
pub(crate) unsafe fn post_many<Item, Q: Queue<Item>>(
    queue: Q,
    table: &mut Table,
    index: u32,
    mut items: impl Iterator<Item = (Item, u64)>,
) -> Result<usize, Refused> {
    let (ring, backlog) = table.ring_and_backlog(index);
    if ring.gate() != Gate::Open {
        return Err(Failed::new(ring.refusal(), None));
    }
    let mut links = [const { MaybeUninit::<Q::Raw>::uninit() }; CHAIN];
    let mut segments = [MaybeUninit::<sys::ibv_sge>::uninit(); CHAIN + MAX_SEGMENTS];
    let (first, segments) = (links.as_mut_ptr().cast::<Q::Raw>(), segments.as_mut_ptr());
    let mut posted = 0;
    loop {
        let most = CHAIN.min(ring.room() as usize);
        let mut chain = Chain { ring, backlog, first, len: 0 };
        let (mut used, mut end) = (0, (most == 0).then_some(Ok(())));
        while chain.len < most && used <= CHAIN {
            let Some((item, tag)) = items.next() else {
                end = Some(Ok(()));
                break;
            };
            // SAFETY: `chain.len < CHAIN`, and `used <= CHAIN` leaves `MAX_SEGMENTS` free segments.
            // Neither overlaps an earlier request's.
            let (raw, free) = unsafe {
                first.add(chain.len).write(sys::zeroed());
                (&mut *first.add(chain.len), &mut *segments.add(used).cast::<Segments>())
            };
            match Q::stage(chain.ring, item, tag, raw, free) {
                Ok(count) => used += count,
                Err(refused) => {
                    end = Some(Err(refused));
                    break;
                }
            }
            chain.len += 1;
            raw.set_next(first.wrapping_add(chain.len));
        }
        posted += chain.len;
        // SAFETY: the caller's promise, and the chain was just staged.
        let result = unsafe { chain.post(|bad| queue.post(first, bad)) };
        match (end, result) {
            (Some(Err(refused)), _) => return Err(refused),
            (_, Err(error)) => return Err(Failed::new(error, None)),
            (Some(Ok(())), Ok(())) => return Ok(posted),
            (None, Ok(())) => {}
        }
    }
}

/// Staged requests that the device has not taken. Dropping it cancels them, which also covers a
/// panic in the caller's iterator.
struct Chain<'a, Raw: Link> {
    ring: &'a mut Ring,
    backlog: &'a mut Vec<Completion>,
    /// The first of `len` initialised requests.
    first: *mut Raw,
    len: usize,
}

impl<Raw: Link> Chain<'_, Raw> {
    #[inline(always)]
    fn post(mut self, post: impl FnOnce(&mut *mut Raw) -> i32) -> Result<()> {
        let len = std::mem::take(&mut self.len);
        if len == 0 {
            return Ok(());
        }
        // SAFETY: there are `len` requests.
        unsafe { (*self.first.add(len - 1)).finish() };
        let mut bad = ptr::null_mut();
        let code = post(&mut bad);
        if code == 0 {
            self.ring.signal(true);
            return Ok(());
        }
        match (0..len).find(|&index| self.first.wrapping_add(index) == bad) {
            Some(queued) => (self.first, self.len) = (bad, len - queued),
            None => self.ring.set_gate(Gate::Broken),
        }
        Err(post_error::<Raw>(self.ring.number, code))
    }

    #[cold]
    fn cancel(&mut self) {
        let start = self.backlog.len();
        for index in (0..self.len).rev() {
            // SAFETY: there are `len` requests.
            self.backlog.push(self.ring.withdraw(unsafe { (*self.first.add(index)).id() }));
        }
        self.backlog[start..].reverse();
    }
}

impl<Raw: Link> Drop for Chain<'_, Raw> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.len != 0 {
            self.cancel();
        }
    }
}
