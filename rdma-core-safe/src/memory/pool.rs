//! The allocator of registered buffers.

use std::alloc::Layout;
use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;

use super::access::Access;
use super::buffer::{Buffer, Header, Origin};
use super::cache::Cache;
use super::free_lists::{ALIGNMENT, Growth, PoolStats, class};
use super::mapping::HUGE_PAGE;
use super::slab::{Chunk, Slab};
use crate::device::ProtectionDomain;
use crate::error::{Error, ErrorKind, Result, Size};
use crate::process::Process;

const PAGE: usize = 4096;
const SMALLEST_SLAB: usize = 16 << 10;
const LARGEST_SHARED_SLAB: usize = 2 << 20;
const LARGEST_BUFFER: usize = isize::MAX as usize / 4;

/// Cuts [`Buffer`]s from large registered slabs. Clones share it.
///
/// It starts empty and grows on demand. Once it has grown, taking and dropping a buffer neither
/// allocates nor calls the kernel. Buffers are aligned to 64 bytes, and may outlive their pool.
///
/// ```
/// # use rdma_core_safe::*;
/// let domain = ProtectionDomain::new(&Context::open()?)?;
/// let pool = BufferPool::builder(&domain).limit(1 << 20).build();
/// assert_eq!(pool.zeroed(100)?[..], [0; 100]);
/// assert!(pool.zeroed(2 << 20).is_err());
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct BufferPool(Arc<Inner>);

struct Inner {
    cache: Arc<Cache<Header>>,
    process: Process,
    settings: BufferPoolBuilder,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.cache.close(self.process);
    }
}

/// The settings of a [`BufferPool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct BufferPoolBuilder {
    domain: ProtectionDomain,
    limit: usize,
    huge_pages: bool,
    access: Access,
    relaxed_ordering: Option<bool>,
    registers: bool,
}

impl BufferPoolBuilder {
    /// The most bytes to keep registered. By default only the system's limits apply.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = bytes;
        self
    }

    /// Uses 2 MiB pages, which must be reserved in `/sys/kernel/mm/hugepages/hugepages-2048kB`.
    pub fn huge_pages(mut self, enabled: bool) -> Self {
        self.huge_pages = enabled;
        self
    }

    /// Registers with on-demand paging instead of pinning. Not every device can.
    pub fn on_demand(mut self, enabled: bool) -> Self {
        self.access.set(Access::ON_DEMAND, enabled);
        self
    }

    /// Whether the device may reorder its writes to the pool's memory, which some machines need for their full bandwidth.
    ///
    /// By default it may for receives and READs, of which only a completion tells. `true` also lets it for the buffers that are
    /// [`Exposed`](crate::Exposed), where seeing a later byte then no longer proves that an earlier one has come.
    #[doc(alias = "IBV_ACCESS_RELAXED_ORDERING")]
    pub fn relaxed_ordering(mut self, enabled: bool) -> Self {
        self.relaxed_ordering = Some(enabled);
        self
    }

    /// Makes the pool.
    pub fn build(self) -> BufferPool {
        BufferPool(Arc::new(Inner {
            cache: Cache::new(),
            process: self.domain.context().process(),
            settings: self,
        }))
    }
}

impl BufferPool {
    /// A pool with the default settings.
    pub fn new(domain: &ProtectionDomain) -> Self {
        Self::builder(domain).build()
    }

    /// Starts from the default settings.
    pub fn builder(domain: &ProtectionDomain) -> BufferPoolBuilder {
        BufferPoolBuilder {
            domain: domain.clone(),
            limit: usize::MAX,
            huge_pages: false,
            access: Access::empty(),
            relaxed_ordering: None,
            registers: true,
        }
    }

    /// A pool of ordinary memory, which locks none. Its buffers are in no domain, not even this one.
    pub(crate) fn unregistered(domain: &ProtectionDomain) -> Self {
        BufferPoolBuilder { registers: false, ..Self::builder(domain) }.build()
    }

    /// A buffer with nothing selected, to write or receive into.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn with_capacity(&self, capacity: usize) -> Result<Buffer> {
        Ok(Buffer::from_header(self.take(capacity)?, capacity, 1))
    }

    /// As [`with_capacity`](Self::with_capacity), if one is idle. It never registers memory.
    #[inline]
    pub fn take_idle(&self, capacity: usize) -> Option<Buffer> {
        self.0.process.check().ok()?;
        let header = self.0.cache.take(class(capacity.min(LARGEST_BUFFER)).0)?;
        Some(Buffer::from_header(header, capacity, 1))
    }

    /// A buffer of `len` zeros, all selected.
    pub fn zeroed(&self, len: usize) -> Result<Buffer> {
        self.zeroed_with(len, 1)
    }

    /// A buffer of zeros with this size and alignment, all selected.
    pub fn zeroed_layout(&self, layout: Layout) -> Result<Buffer> {
        self.zeroed_with(layout.size(), layout.align())
    }

    fn zeroed_with(&self, len: usize, align: usize) -> Result<Buffer> {
        let header = self.take(len.saturating_add(align.saturating_sub(ALIGNMENT)))?;
        let mut buffer = Buffer::from_header(header, len, align);
        buffer.select(0..len);
        Ok(buffer)
    }

    /// A buffer that holds a copy of `bytes`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn copy_from(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.with_capacity(bytes.len())?;
        buffer.select_to_overwrite(bytes.len()).copy_from_slice(bytes);
        Ok(buffer)
    }

    /// A buffer that holds a copy of all that remains of `source`, which is how to send any `Buf`.
    #[cfg(feature = "bytes")]
    pub fn copy_from_buf(&self, source: impl bytes::Buf) -> Result<Buffer> {
        let len = source.remaining();
        let mut buffer = self.with_capacity(len)?;
        bytes::BufMut::put(&mut buffer, source.take(len));
        Ok(buffer)
    }

    /// Gives slabs with no buffer in use back to the system.
    ///
    /// The pool does this by itself when it cannot grow, whenever 256 MiB more have become idle, and when
    /// anything else in the process runs into the locked-memory limit.
    pub fn trim(&self) {
        let idle = self.0.cache.lock().trim();
        drop(idle);
    }

    /// As [`trim`](Self::trim), but only for the slabs that have not been used since the last call of either.
    /// Call it now and then to let a pool shrink to what its program needs.
    pub fn trim_unused(&self) {
        let unused = self.0.cache.lock().trim_unused();
        drop(unused);
    }

    /// Adds `count` idle buffers of `capacity` bytes with one registration, and no memory beyond that.
    pub fn reserve(&self, capacity: usize, count: usize) -> Result<()> {
        let len = capacity.max(ALIGNMENT).saturating_mul(count);
        if len > LARGEST_BUFFER {
            return Err(Error::limit(&"the size of the buffers", len as u64, LARGEST_BUFFER as u64));
        }
        self.0.process.check()?;
        if count != 0 {
            let (class, size) = class(capacity);
            drop(Buffer::from_header(self.add_slab(class, size, size * count, Growth::Reservation)?, 0, 1));
        }
        Ok(())
    }

    /// The bytes that the pool holds registered.
    pub fn registered_bytes(&self) -> usize {
        self.stats().registered_bytes
    }

    /// The bytes that are ready to be handed out.
    pub fn idle_bytes(&self) -> usize {
        self.stats().idle_bytes
    }

    /// Its sizes, and how often it has had to grow.
    pub fn stats(&self) -> PoolStats {
        self.0.cache.lock().stats
    }

    /// The domain that the buffers belong to.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.0.settings.domain
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn take(&self, len: usize) -> Result<Box<Header>> {
        if len > LARGEST_BUFFER {
            return Err(Error::limit(&"the buffer's size", len as u64, LARGEST_BUFFER as u64));
        }
        self.0.process.check()?;
        let (class, size) = class(len);
        let header = self.0.cache.take(class);
        header.map_or_else(|| self.grow(class, size), Ok)
    }

    /// Doubles what a class has grown by, or failing that, makes room and adds the least that serves.
    ///
    /// Reserved buffers do not count, or the first one beyond a full receive queue would pin as much again.
    #[cold]
    fn grow(&self, class: usize, size: usize) -> Result<Box<Header>> {
        let doubled = (self.0.cache.lock().grown(class) * size)
            .clamp(SMALLEST_SLAB.min(64 * size.min(PAGE)), LARGEST_SHARED_SLAB);
        self.add_slab(class, size, doubled.max(size), Growth::Demand).or_else(|_| {
            self.trim();
            self.add_slab(class, size, size, Growth::Demand)
                .inspect_err(|_| self.0.cache.lock().stats.errors += 1)
        })
    }

    fn add_slab(&self, class: usize, size: usize, len: usize, growth: Growth) -> Result<Box<Header>> {
        let BufferPoolBuilder { domain, limit, huge_pages, access, relaxed_ordering, registers } =
            &self.0.settings;
        let len = (len / size * size).next_multiple_of(if *huge_pages { HUGE_PAGE } else { PAGE });
        {
            let mut free_lists = self.0.cache.lock();
            if len > limit.saturating_sub(free_lists.stats.registered_bytes) {
                let len = Size(len as u64);
                let limit = Size(*limit as u64);
                let message = format_args!(
                    "cannot grow a buffer pool by {len}: its limit is {limit}; drop some buffers or raise it"
                );
                return Err(Error::new(ErrorKind::OutOfResources, message));
            }
            free_lists.stats.registered_bytes += len;
        }
        // Registering is slow, so the lock is not held.
        let slab_len = NonZeroUsize::new(len).unwrap_or(NonZeroUsize::MIN);
        let slab = if *registers {
            Slab::map(domain, slab_len, *huge_pages, *access, *relaxed_ordering)
        } else {
            Slab::unregistered(slab_len)
        };
        let mut free_lists = self.0.cache.lock();
        let slab = Arc::new(slab.inspect_err(|_| free_lists.stats.registered_bytes -= len)?);
        let header = |index: usize| {
            let chunk = Chunk { slab: slab.clone(), offset: index * size, len: size };
            // SAFETY: each index below `len / size` is used once.
            unsafe { Header::new(chunk, Origin::Pool { cache: self.0.cache.clone(), class }) }
        };
        free_lists.stats.registrations += 1;
        free_lists.expect(class, len / size, growth);
        for index in (1..len / size).rev() {
            free_lists.put(header(index));
        }
        Ok(header(0))
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferPool")
            .field("registered_bytes", &self.registered_bytes())
            .finish_non_exhaustive()
    }
}
