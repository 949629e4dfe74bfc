//! The data path for whoever has a completion queue to itself.

use std::marker::PhantomData;
use std::{fmt, mem, ptr};

use super::item::Item;
use super::posting::{Chain, Post, Posting, Refused};
use super::staging::Link;
use super::table::Table;
use crate::device::Timestamp;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::memory::{Buffer, Leftover, RemoteRegion, Span};
use crate::status::Operation;
use crate::sys::ibv_send_wr;
use crate::values::QueuePairNumber;
use crate::work::{Completion, Erased, Request};

/// Names a queue pair with transport `T` to [`Queues`]. It owns nothing, and never comes to name another.
pub struct QueuePairKey<T> {
    pub(crate) sends: u64,
    pub(crate) receives: ReceiveKey,
    pub(crate) number: QueuePairNumber,
    pub(crate) transport: PhantomData<fn() -> T>,
}

/// Names a shared receive queue, or the queue that a queue pair receives from, to [`Queues`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReceiveKey(pub(crate) u64);

impl<T> QueuePairKey<T> {
    /// The queue pair's number, by which completions and device events refer to it.
    pub fn number(self) -> QueuePairNumber {
        self.number
    }

    /// The key for posting [erased](Request::erase_transport) requests.
    #[inline]
    pub(crate) fn erase_transport(self) -> QueuePairKey<Erased> {
        QueuePairKey {
            sends: self.sends,
            receives: self.receives,
            number: self.number,
            transport: PhantomData,
        }
    }
}

impl<T> From<QueuePairKey<T>> for ReceiveKey {
    #[inline]
    fn from(key: QueuePairKey<T>) -> Self {
        key.receives
    }
}

impl<T> Clone for QueuePairKey<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for QueuePairKey<T> {}

impl<T> PartialEq for QueuePairKey<T> {
    fn eq(&self, other: &Self) -> bool {
        self.sends == other.sends
    }
}

impl<T> Eq for QueuePairKey<T> {}

impl<T> fmt::Debug for QueuePairKey<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueuePairKey").field(&self.number).finish()
    }
}

/// A completion queue and the work queues that complete on it, in one owner's hands.
///
/// Posting and polling here take no lock and make no atomic operation, beyond the provider's own. Only a
/// request that shares something, such as a [`SharedBuffer`](crate::SharedBuffer), counts a reference.
/// The calls behave as those of [`QueuePair`](crate::QueuePair) do. A key whose queue is gone, or completes
/// elsewhere, gets [`InvalidInput`](ErrorKind::InvalidInput).
///
/// An [`OwnedCompletionQueue`](crate::OwnedCompletionQueue) derefs to this, and has an example.
#[repr(C)]
pub struct Queues {
    pub(super) table: Table,
    /// Keeps safe code from swapping two, which would part a table from the queue that it points to.
    _unsized: [()],
}

const UNKNOWN: Error =
    Error::from_static(ErrorKind::InvalidInput, "the key's queue is gone, or is of another completion queue");

impl Queues {
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn cast(table: *mut Table) -> *mut Self {
        ptr::slice_from_raw_parts_mut(table.cast::<()>(), 0) as *mut Self
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn new(table: &mut Table) -> &mut Self {
        // SAFETY: the table is the first field, and the other takes no room.
        unsafe { &mut *Self::cast(table) }
    }

    /// Hands a batch of completions to `each` without waiting, and returns how many. That is fewer than
    /// [`BATCH`](crate::CompletionQueue::BATCH) only if it emptied the queue.
    ///
    /// `each` may post, and may panic: the completions that it has not seen wait for the next poll.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll(&mut self, mut each: impl FnMut(&mut Self, Completion)) -> Result<usize> {
        self.table.process.check()?;
        self.table.poll(
            #[cfg_attr(not(debug_assertions), inline(always))]
            |table, completion| each(Self::new(table), completion),
        )
    }

    /// As [`poll`](Self::poll), with the timestamps of [`CompletionQueue::poll_timed`](crate::CompletionQueue::poll_timed).
    pub fn poll_timed(
        &mut self,
        mut each: impl FnMut(&mut Self, Completion, Option<Timestamp>),
    ) -> Result<usize> {
        if !self.table.has_timestamps() {
            let message = "cannot poll for timestamps: the completion queue was built without `timestamps`";
            return Err(Error::from_static(ErrorKind::InvalidState, message));
        }
        self.poll(|queues, completion| {
            let timestamp = queues.table.timestamp;
            each(queues, completion, timestamp);
        })
    }

    /// What finished requests were the last to hold, such as a [`Region`](crate::Region) that the program
    /// has dropped. Take it after polling.
    #[inline]
    pub(crate) fn take_leftover(&mut self) -> Option<Leftover> {
        (!self.table.leftovers.is_empty()).then(|| Leftover::new(mem::take(&mut self.table.leftovers)))
    }

    /// As [`QueuePair::post_send`](crate::QueuePair::post_send).
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[doc(alias = "ibv_post_send")]
    pub fn post_send<T>(
        &mut self,
        key: QueuePairKey<T>,
        request: Request<'_, T>,
        tag: u64,
    ) -> Result<(), Failed<Option<Buffer>>> {
        // SAFETY: that is a send ring's identity.
        unsafe { self.post(key.sends, request, tag) }.map(drop)
    }

    /// As [`post_send`](Self::post_send), from where the request stands, which is left empty. Returns its length, or
    /// `None` if the queue has no room.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn post_send_in_place<T>(
        &mut self,
        key: QueuePairKey<T>,
        request: &mut Request<'_, T>,
        tag: u64,
    ) -> Result<Option<usize>, Refused> {
        match self.sends(key) {
            Ok(posting) if posting.ring.room() != 0 => posting.post(request, tag).map(Some),
            _ => Ok(None),
        }
    }

    /// The same, but for the doorbell. Until [`post_gathered`](Self::post_gathered), the queue has no room for other posts.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn gather<T>(
        &mut self,
        key: QueuePairKey<T>,
        request: &mut Request<'_, T>,
        tag: u64,
    ) -> Result<Option<usize>, Refused> {
        match self.sends(key) {
            Ok(posting) => posting.gather(request, tag),
            Err(_) => Ok(None),
        }
    }

    /// Rings the doorbell for all that has been gathered.
    pub(crate) fn post_gathered<T>(&mut self, key: QueuePairKey<T>) -> Result<()> {
        self.sends(key).map_or(Ok(()), Posting::post_gathered)
    }

    /// Whether the next poll has completions to give that raise no event, such as those of cancelled requests.
    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        !self.table.backlog.is_empty()
    }

    /// Starts a chain of requests that each keep their own completion.
    #[inline]
    pub(crate) fn send_chain<T>(&mut self, key: QueuePairKey<T>) -> Result<SendChain<'_, T>> {
        Ok(SendChain(self.sends(key)?.chain(), PhantomData))
    }

    /// As [`QueuePair::post_send_batch`](crate::QueuePair::post_send_batch).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post_send_batch<'a, T>(
        &mut self,
        key: QueuePairKey<T>,
        requests: &mut impl Iterator<Item = (Request<'a, T>, u64)>,
    ) -> Result<usize, Failed<Option<Buffer>>> {
        self.sends(key).map_err(none_posted)?.post_all(requests)
    }

    /// Posts 1 to 32 WRITEs or READs, each between a span and the start of its remote region, with one doorbell.
    /// They take a place each in the send queue, but end in one completion together. This is the cheapest way to
    /// move scattered pages. After a failure, [`Completion::pieces_moved`] tells how far it got.
    ///
    /// # Errors
    ///
    /// [`QueueFull`](ErrorKind::QueueFull) unless all fit, or an invalid piece; nothing is posted then. If the
    /// device refuses the chain, its regions stay held until a RESET.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post_chain<'a, T>(
        &mut self,
        key: QueuePairKey<T>,
        operation: Operation,
        pieces: impl IntoIterator<Item = (Span<'a>, RemoteRegion), IntoIter: ExactSizeIterator>,
        tag: u64,
    ) -> Result<()> {
        let posting = self.sends(key)?;
        let device = posting.ring.device;
        posting.post_pieces(operation, pieces.into_iter(), tag).map_err(|error| error.on(device))
    }

    /// The error that posting `request` would give, whatever the queue's state and room, once any bytes that it borrows
    /// are in a buffer.
    #[inline]
    pub(crate) fn check_send<T>(&mut self, key: QueuePairKey<T>, request: &Request<'_, T>) -> Result<()> {
        let Posting { ring, staging, .. } = self.sends(key)?;
        // SAFETY: the borrow keeps the single entry ours.
        let (raw, segments) = unsafe { ibv_send_wr::in_entry(staging.single()) };
        request.check(&ring.limits, raw, segments).map(drop).map_err(|error| error.on(ring.device))
    }

    /// As [`QueuePair::post_receive`](crate::QueuePair::post_receive).
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[doc(alias = "ibv_post_recv")]
    pub fn post_receive(
        &mut self,
        key: impl Into<ReceiveKey>,
        buffer: Buffer,
        tag: u64,
    ) -> Result<(), Failed<Option<Buffer>>> {
        // SAFETY: that is a receive ring's identity.
        unsafe { self.post(key.into().0, buffer, tag) }.map(drop)
    }

    /// As [`QueuePair::post_receive_batch`](crate::QueuePair::post_receive_batch).
    #[inline]
    pub fn post_receive_batch(
        &mut self,
        key: impl Into<ReceiveKey>,
        buffers: &mut impl Iterator<Item = (Buffer, u64)>,
    ) -> Result<usize, Failed<Option<Buffer>>> {
        // SAFETY: that is a receive ring's identity.
        unsafe { self.post_all(key.into().0, buffers) }
    }

    /// As [`QueuePair::post_receive_into`](crate::QueuePair::post_receive_into).
    pub fn post_receive_into<'a>(
        &mut self,
        key: impl Into<ReceiveKey>,
        span: impl Into<Span<'a>>,
        tag: u64,
    ) -> Result<()> {
        // SAFETY: that is a receive ring's identity.
        unsafe { self.post(key.into().0, span.into(), tag) }?;
        Ok(())
    }

    /// The completion queue's number of entries.
    pub fn capacity(&self) -> usize {
        self.table.capacity
    }

    /// How many more sends the queue pair takes now.
    #[inline]
    pub fn send_room<T>(&self, key: QueuePairKey<T>) -> usize {
        self.table.find(key.sends).map_or(0, |ring| ring.room() as usize)
    }

    /// How many places its sends take now. A RESET or a drop on the same completion queue can free some
    /// before a poll hands their completions out.
    #[inline]
    pub fn outstanding_sends<T>(&self, key: QueuePairKey<T>) -> usize {
        self.table.find(key.sends).map_or(0, |ring| ring.outstanding() as usize)
    }

    /// How many more receives the queue takes now.
    #[inline]
    pub fn receive_room(&self, key: impl Into<ReceiveKey>) -> usize {
        self.table.find(key.into().0).map_or(0, |ring| ring.room() as usize)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn sends<T>(&mut self, key: QueuePairKey<T>) -> Result<Posting<'_, ibv_send_wr>> {
        // SAFETY: that is a send ring's identity.
        unsafe { self.posting(key.sends) }
    }

    /// # Safety
    ///
    /// A ring with this identity takes requests of type `Raw`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn posting<Raw: Post>(&mut self, identity: u64) -> Result<Posting<'_, Raw>> {
        self.table.process.check()?;
        // SAFETY: the caller's promise.
        match unsafe { self.table.posting(identity) } {
            Some(posting) => Ok(posting),
            None => Err(UNKNOWN),
        }
    }

    /// # Safety
    ///
    /// A ring with this identity takes this kind of item.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn post<Q: Item<Raw: Post>>(
        &mut self,
        identity: u64,
        item: Q,
        tag: u64,
    ) -> Result<usize, Refused> {
        // SAFETY: the caller's promise.
        match unsafe { self.posting(identity) } {
            Ok(posting) => posting.post(item, tag),
            Err(error) => Err(Failed::new(error, Q::give_back(item))),
        }
    }

    /// # Safety
    ///
    /// As for [`post`](Self::post).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) unsafe fn post_all<Q: Item<Raw: Post>>(
        &mut self,
        identity: u64,
        items: &mut impl Iterator<Item = (Q, u64)>,
    ) -> Result<usize, Refused> {
        // SAFETY: the caller's promise.
        unsafe { self.posting(identity) }.map_err(none_posted)?.post_all(items)
    }
}

fn none_posted(error: Error) -> Refused {
    Failed::new(error, None).with_posted(0)
}

/// Up to 32 requests that share a doorbell. Dropping it cancels those that it has not posted.
pub struct SendChain<'a, T>(Chain<'a, ibv_send_wr>, PhantomData<T>);

impl<'a, T> SendChain<'a, T> {
    /// Whether both it and the send queue can take another.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.0.has_room()
    }

    /// Adds a request from where that stands. Returns its length, and leaves it empty.
    ///
    /// # Panics
    ///
    /// If it has no room.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn push<'b: 'a>(
        &mut self,
        request: &mut Request<'b, T>,
        tag: u64,
    ) -> Result<usize, Failed<Option<Buffer>>> {
        assert!(self.has_room());
        // SAFETY: it has room, and what the request borrows outlives the chain.
        unsafe { self.0.push(request, tag) }
    }

    /// Posts them, and signals the last. Those that the device refuses come back as cancelled completions.
    #[inline]
    pub fn post(mut self) -> Result<()> {
        self.0.post()
    }
}

impl<T> fmt::Debug for SendChain<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendChain").finish_non_exhaustive()
    }
}

impl fmt::Debug for Queues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queues").finish_non_exhaustive()
    }
}
