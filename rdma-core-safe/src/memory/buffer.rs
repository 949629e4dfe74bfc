//! Local registered buffers.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, Range, RangeBounds};
use std::sync::Arc;
use std::{fmt, io, slice};

use super::Leftover;
use super::cache::{Cache, Cached};
use super::free_lists::Item;
use super::range::expect_within;
use super::registration::LocalKey;
use super::slab::{Chunk, Slab};
use crate::device::ProtectionDomain;
use crate::error::{Error, Failed, Result};
use crate::sys;

#[cfg(feature = "bytes")]
mod buf_mut;
#[cfg(feature = "bytes")]
mod into_bytes;
mod parts;
mod shared;
mod tether;

pub use shared::SharedBuffer;
pub use tether::{Tether, Watch};

/// Where a buffer's memory goes when it is dropped.
pub(super) enum Origin {
    Pool {
        cache: Arc<Cache<Header>>,
        class: usize,
    },
    Vector,
    /// It was cut from this buffer, whose bytes nobody reaches but through its parts.
    Part(Arc<Buffer>),
    /// It is a read-only view of this shared buffer, and only ever lives in a `SharedBuffer` itself.
    View(Arc<Buffer>),
}

/// The longest selection that is posted on a connection with no check of its length.
pub(crate) const READY_LEN: u32 = 1 << 16;

/// The domain of memory that is not registered. A real domain's id is an address, so no queue takes such a buffer.
const NO_DOMAIN: usize = usize::MAX;

/// What a [`Buffer`] points to. It is made once for each chunk, so a buffer moves as one word.
///
/// Invariant: `data..data + len` lies in `base..base + clean`, that in `base..base + capacity`, and that in `chunk`.
#[repr(C)]
pub(crate) struct Header {
    /// The selection, ready for the device.
    ready: sys::ibv_sge,
    /// `domain` if `ready` is the whole chain and has 1 to [`READY_LEN`] bytes, and otherwise 0.
    ready_for: usize,
    data: *mut u8,
    len: usize,
    key: LocalKey,
    domain: usize,
    next: Option<Buffer>,
    base: *mut u8,
    capacity: usize,
    chunk: Chunk,
    /// How many bytes from `base` are its present owner's. The rest may be an earlier owner's, and are zeroed when
    /// they are first selected.
    clean: usize,
    /// Whether the chunk still holds the zeros that it was mapped with.
    fresh: bool,
    origin: Origin,
}

// SAFETY: a header alone may write its bytes, as a `Box<[u8]>` may. A view shares them, but then nobody writes.
unsafe impl Send for Header {}
// SAFETY: as for `Send`.
unsafe impl Sync for Header {}

impl Header {
    /// # Safety
    ///
    /// `chunk` must lie in its slab, and no other header may reach its bytes, unless both only read them.
    pub(super) unsafe fn new(chunk: Chunk, origin: Origin) -> Box<Self> {
        let base = chunk.slab.start.as_ptr().wrapping_add(chunk.offset);
        let (key, domain) = match &chunk.slab.region {
            Some(region) => (region.local_key(), region.domain().id()),
            None => (LocalKey(0), NO_DOMAIN),
        };
        Box::new(Self {
            ready: sys::ibv_sge { addr: 0, length: 0, lkey: key.0 },
            ready_for: 0,
            data: base,
            len: 0,
            key,
            domain,
            next: None,
            base,
            capacity: chunk.len,
            clean: chunk.len,
            chunk,
            fresh: true,
            origin,
        })
    }

    /// Sends its memory, and that of its chain, back where it came from.
    #[inline]
    fn recycle(self: Box<Self>) -> Option<Leftover> {
        match (&self.origin, &self.next) {
            // SAFETY: the cache and the class are this header's own.
            (&Origin::Pool { ref cache, class }, None) => unsafe {
                Cache::put(Arc::as_ptr(cache), class, self)
            },
            _ => self.recycle_other(),
        }
    }

    fn recycle_other(mut self: Box<Self>) -> Option<Leftover> {
        if self.next.is_some() {
            // The chain is undone in a loop, because recursion would overflow the stack on a long one.
            let mut rest = self.next.take();
            let mut leftovers = Vec::new();
            while let Some(mut segment) = rest {
                rest = segment.0.next.take();
                leftovers.extend(segment.recycle());
            }
            leftovers.extend(self.recycle());
            return (!leftovers.is_empty()).then(|| Leftover::new(leftovers));
        }
        match self.origin {
            Origin::Part(whole) | Origin::View(whole) => {
                // The chunk goes first, so that the whole buffer is the last to hold the slab. Otherwise this part
                // could deregister the slab here, under its caller's lock.
                drop(self.chunk);
                Arc::into_inner(whole)?.recycle()
            }
            _ => Some(Leftover::new(self)),
        }
    }

    /// Sets the selection. Every change of a live buffer's `data`, `len` or `next` must end with this call, which
    /// keeps `ready` and `ready_for` true.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn select(&mut self, data: *mut u8, len: usize) {
        self.data = data;
        self.len = len;
        self.ready.addr = data.expose_provenance() as u64;
        self.ready.length = len as u32;
        let is_plain = self.next.is_none() && (1..=READY_LEN as usize).contains(&len);
        self.ready_for = if is_plain { self.domain } else { 0 };
    }

    /// Zeroes whichever of the first `end` bytes of the capacity may still be an earlier owner's.
    #[inline]
    fn clean_to(&mut self, end: usize) {
        debug_assert!(end <= self.capacity);
        if end > self.clean {
            // SAFETY: the range is in the capacity, which no other header reaches: a view has no unclean bytes.
            unsafe { self.base.add(self.clean).write_bytes(0, end - self.clean) };
            self.clean = end;
        }
    }

    fn replace_next(&mut self, next: Option<Buffer>) -> Option<Buffer> {
        let old = std::mem::replace(&mut self.next, next);
        self.select(self.data, self.len);
        old
    }

    /// The selection, if it is of `domain`, is the whole chain, and has 1 to [`READY_LEN`] bytes.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn ready(&self, domain: usize) -> Option<&sys::ibv_sge> {
        (self.ready_for == domain).then_some(&self.ready)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn next(&self) -> Option<&Self> {
        self.next.as_ref().map(Buffer::header)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn domain_id(&self) -> usize {
        self.domain
    }

    /// The selection or the whole capacity as a segment, with its true length.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn segment(&self, whole: bool) -> (sys::ibv_sge, usize) {
        let (start, len) = if whole { (self.base, self.capacity) } else { (self.data, self.len) };
        (sys::ibv_sge { addr: start.expose_provenance() as u64, length: len as u32, lkey: self.key.0 }, len)
    }
}

impl Cached for Header {
    fn cache(&self) -> Option<&Arc<Cache<Self>>> {
        match &self.origin {
            Origin::Pool { cache, .. } => Some(cache),
            _ => None,
        }
    }
}

impl Item for Header {
    #[inline]
    fn size(&self) -> usize {
        self.chunk.len
    }

    fn slab(&self) -> (usize, usize, usize) {
        let slab = &self.chunk.slab;
        (Arc::as_ptr(slab).addr(), slab.len / self.chunk.len, slab.len)
    }
}

/// Registered memory that you alone own, and that no peer can reach.
///
/// Posting takes it by value, and the completion or the error gives it back. Dropping it returns it
/// to its [`BufferPool`](crate::BufferPool).
///
/// It has a fixed [`capacity`](Self::capacity), and derefs to the part of that which is selected.
/// A SEND or WRITE transmits the selected bytes, and a READ overwrites them. A receive may use the
/// whole capacity, and selects what arrived.
///
/// ```
/// # use rdma_core_safe::*;
/// use std::io::Write;
///
/// # let pool = BufferPool::new(&ProtectionDomain::new(&Context::open()?)?);
/// let mut buffer = pool.with_capacity(64)?;
/// write!(buffer, "hello, {}", "world")?;
/// buffer.select(7..12);
/// assert_eq!(&buffer[..], b"world");
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Buffer(ManuallyDrop<Box<Header>>);

impl Buffer {
    /// Registers a caller's own allocation, without copying it. The capacity is its length.
    pub fn from_vec(domain: &ProtectionDomain, bytes: Vec<u8>) -> Result<Self, Failed<Vec<u8>>> {
        let slab = Slab::from_vec(domain, bytes)?;
        let len = slab.len;
        // SAFETY: this is the slab's only chunk, and is exactly as long.
        let mut header =
            unsafe { Header::new(Chunk { slab: Arc::new(slab), offset: 0, len }, Origin::Vector) };
        header.select(header.base, len);
        Ok(Self(ManuallyDrop::new(header)))
    }

    /// Deregisters a buffer made by [`from_vec`](Self::from_vec), and gives the whole vector back.
    pub fn into_vec(mut self) -> Result<Vec<u8>, Failed<Self>> {
        let is_chain = self.is_chain();
        let is_vector = matches!(self.0.origin, Origin::Vector);
        let taken = match Arc::get_mut(&mut self.0.chunk.slab) {
            _ if is_chain => {
                Err(Error::invalid("cannot turn a chain of buffers into a vector; unchain it first"))
            }
            Some(slab) if is_vector => slab.take_vec(),
            _ => Err(Error::invalid("the buffer is from a pool or is a part, not a whole vector")),
        };
        taken.map_err(|error| Failed::new(error, self))
    }

    /// Makes an empty buffer of `capacity` bytes, aligned to `align`, from a pool's chunk.
    #[inline]
    pub(super) fn from_header(mut header: Box<Header>, capacity: usize, align: usize) -> Self {
        let start = header.chunk.slab.start.as_ptr().wrapping_add(header.chunk.offset);
        let padding = start.addr().wrapping_neg() & (align - 1);
        assert!(padding + capacity <= header.chunk.len);
        header.base = start.wrapping_add(padding);
        header.capacity = capacity;
        header.select(header.base, 0);
        header.clean = if std::mem::take(&mut header.fresh) { capacity } else { 0 };
        Self(ManuallyDrop::new(header))
    }

    /// The size of the whole allocation.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// The selected part of the capacity.
    #[inline]
    pub fn selection(&self) -> Range<usize> {
        let start = self.0.data.addr() - self.0.base.addr();
        start..start + self.0.len
    }

    /// Selects any part of the capacity. The bytes that nothing has written since it left its pool are zeros.
    ///
    /// # Panics
    ///
    /// If the range is not within the capacity.
    #[inline]
    #[track_caller]
    pub fn select(&mut self, range: impl RangeBounds<usize>) {
        let range = expect_within(range, self.capacity());
        self.0.clean_to(range.end);
        let data = self.0.base.wrapping_add(range.start);
        self.0.select(data, range.end - range.start);
    }

    /// As `select(..len)`, but zeroes nothing. The caller must overwrite all of those bytes, or drop the buffer.
    #[inline]
    #[track_caller]
    pub(crate) fn select_to_overwrite(&mut self, len: usize) -> &mut [u8] {
        assert!(len <= self.capacity());
        self.0.clean = self.0.clean.max(len);
        let base = self.0.base;
        self.0.select(base, len);
        self
    }

    /// Adds `count` bytes to the end of the selection, which the caller has written or is about to.
    #[inline]
    fn extend(&mut self, count: usize) {
        let data = self.0.data;
        let len = self.0.len;
        let end = self.selection().end + count;
        assert!(end <= self.capacity());
        self.0.clean = self.0.clean.max(end);
        self.0.select(data, len + count);
    }

    /// Selects nothing, so that writing starts from the beginning again.
    #[inline]
    pub fn clear(&mut self) {
        self.select(0..0);
    }

    /// Appends `next` to this buffer's chain, for scatter/gather.
    ///
    /// A chain is posted, returned and dropped as one buffer. Deref, and the methods that select, see only its
    /// first segment.
    pub fn chain(mut self, next: Self) -> Self {
        self.last_segment().0.replace_next(Some(next));
        self
    }

    /// Splits off the rest of the chain.
    pub fn unchain(&mut self) -> Option<Self> {
        self.0.replace_next(None)
    }

    /// The buffers of the chain, starting with this one.
    #[inline]
    pub fn segments(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |segment| segment.0.next.as_ref())
    }

    pub(crate) fn is_chain(&self) -> bool {
        self.0.next.is_some()
    }

    pub(super) fn is_relaxed_for_peers(&self) -> bool {
        self.0.chunk.slab.is_relaxed_for_peers
    }

    pub(crate) fn last_segment(&mut self) -> &mut Self {
        let mut last = self;
        while last.0.next.is_some() {
            last = last.0.next.as_mut().expect("it was just seen");
        }
        last
    }

    /// Whether it and the rest of its chain can be posted on the queues of `domain`.
    #[inline]
    pub fn is_in(&self, domain: &ProtectionDomain) -> bool {
        #[inline(never)]
        fn are_all_in(chain: &Buffer, domain: &ProtectionDomain) -> bool {
            chain.segments().all(|segment| segment.0.domain == domain.id())
        }
        self.0.ready_for == domain.id() || are_all_in(self, domain)
    }

    /// Drops it, but returns whatever of that would be slow: the deregistration of a vector, or of memory
    /// that its pool no longer wants. Use it under a lock, or on a thread that must not block.
    #[inline]
    pub(crate) fn recycle(self) -> Option<Leftover> {
        // SAFETY: its destructor does not run, so the header is taken once.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }.recycle()
    }

    /// The key, for the [`raw`](crate::raw) path.
    #[inline]
    pub fn local_key(&self) -> LocalKey {
        self.0.key
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn header(&self) -> &Header {
        &self.0
    }

    /// The start of the selection. Unlike a pointer from deref, it may be written through.
    #[inline]
    pub(super) fn data(&self) -> *mut u8 {
        self.0.data
    }

    /// The selected length, without making a reference to the bytes.
    #[inline]
    pub(crate) fn selected_len(&self) -> usize {
        self.0.len
    }

    /// The selected length of the whole chain, without making a reference to the bytes.
    #[inline]
    pub(crate) fn chain_len(&self) -> usize {
        self.segments().map(Self::selected_len).sum()
    }

    /// Selects the `len` bytes that a receive scattered over the chain, less the first `skip`.
    #[inline]
    pub(crate) fn received(&mut self, mut skip: usize, mut len: usize) {
        let mut segment = Some(self);
        while let Some(Self(header)) = segment {
            let end = len.min(header.capacity);
            let start = skip.min(end);
            let data = header.base.wrapping_add(start);
            header.clean = header.clean.max(end);
            header.select(data, end - start);
            skip = 0;
            len -= end;
            segment = header.next.as_mut();
        }
    }

    /// The first bytes of the capacity, whatever is selected.
    pub(crate) fn prefix<const N: usize>(&self) -> Option<&[u8; N]> {
        // SAFETY: the capacity is initialised, and the device has no claim on a buffer that we hold.
        unsafe { slice::from_raw_parts(self.0.base, self.0.capacity) }.first_chunk()
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the selection is initialised, and only we could write to it. While the device may write to it,
        // the buffer is owned by a queue or an `Exposed`, neither of which derefs it.
        unsafe { slice::from_raw_parts(self.0.data, self.0.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`. A view is never lent mutably, so no other buffer has these bytes.
        unsafe { slice::from_raw_parts_mut(self.0.data, self.0.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Appends to the selection, up to the capacity.
impl io::Write for Buffer {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let old = self.len();
        let count = bytes.len().min(self.capacity() - self.selection().end);
        self.extend(count);
        self[old..].copy_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("selection", &self.selection())
            .field("capacity", &self.capacity())
            .finish()
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the buffer is never used again.
        drop(unsafe { ManuallyDrop::take(&mut self.0) }.recycle());
    }
}
