//! Shared receive queues.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use super::attached::Attached;
use super::completion_queue::CompletionQueue;
use super::queues::ReceiveKey;
use super::ring::{Fault, Gate, Kind, Ring};
use crate::device::{ProtectionDomain, QueueId};
use crate::error::{Error, Failed, Result};
use crate::memory::{Buffer, Span};
use crate::sys;
use crate::transport::{Rc, Transport};
use crate::work::{Limits, MAX_LEN, MAX_SEGMENTS};

/// Receives that many queue pairs of transport `T` draw on. Clones share it.
///
/// They all complete on one [`CompletionQueue`], in any order, and
/// [`Completion::queue_pair`](crate::Completion::queue_pair) tells for whom.
///
/// If a queue pair is reset or dropped in the middle of a message, that receive comes back as
/// [`Flushed`](crate::Status::Flushed).
///
/// ```
/// # use rdma_core_safe::{transport::Rc, *};
/// # let context = Context::open()?;
/// # let domain = ProtectionDomain::new(&context)?;
/// # let (completions, pool) = (CompletionQueue::new(&context)?, BufferPool::new(&domain));
/// let (depth, segments) = (128, 1);
/// let shared = SharedReceiveQueue::<Rc>::new(&domain, &completions, depth, segments)?;
/// while shared.receive_room() != 0 {
///     shared.post_receive(pool.with_capacity(4096)?, 0)?;
/// }
/// let queue_pair = QueuePair::builder(&domain, &completions).shared_receive_queue(&shared).build()?;
/// assert_eq!(queue_pair.capacities().receive_depth, 0);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "ibv_srq", alias = "SRQ")]
pub struct SharedReceiveQueue<T>(Arc<Inner>, PhantomData<T>);

struct Inner {
    raw: NonNull<sys::ibv_srq>,
    ring: Attached,
    domain: ProtectionDomain,
}

// SAFETY: a provider's calls are thread-safe, and where it lacks its locks, no queue that threads could share is made.
unsafe impl Send for Inner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Inner {}

impl<T: Transport> SharedReceiveQueue<T> {
    /// Creates a queue for `depth` receives of up to `segments` chained buffers each.
    #[doc(alias = "ibv_create_srq")]
    pub fn new(
        domain: &ProtectionDomain,
        completions: &CompletionQueue,
        depth: usize,
        segments: usize,
    ) -> Result<Self> {
        let context = domain.context();
        let segments = segments.max(1);
        let device = context.attributes();
        let step = "create a shared receive queue";
        if device.max_shared_receive_depth == 0 {
            return Err(context.lacks(step));
        }
        if depth == 0 || completions.context().raw() != context.raw() {
            return Err(Error::invalid(
                "a shared receive queue needs a depth, and a completion queue of its own context",
            ));
        }
        if domain.is_deferred() {
            return Err(Error::invalid(
                "cannot create a shared receive queue in a deferred domain, whose memory has no keys",
            ));
        }
        context.check_limit("a shared receive depth", depth, device.max_shared_receive_depth)?;
        context.check_limit(
            "a segment count",
            segments,
            device.max_shared_receive_segments.min(MAX_SEGMENTS),
        )?;

        let raw_domain = completions.domain_for(domain)?;
        let mut ring = Attached::new(completions, Ring::new(Kind::Shared, depth as u32, Fault::default()))?;
        let mut attributes: sys::ibv_srq_init_attr = sys::zeroed();
        attributes.attr.max_wr = depth as u32;
        attributes.attr.max_sge = segments as u32;
        // SAFETY: the domain is alive, and `attributes` is valid for the call.
        let create = || sys::pointer(|| unsafe { sys::ibv_create_srq(raw_domain, &mut attributes) });
        let raw =
            crate::memory::with_locked_memory(create).map_err(|errno| context.refused_to_pin(step, errno))?;
        ring.start(raw.as_ptr().cast());
        ring.fit(attributes.attr.max_wr);
        ring.with_ring(|ring| {
            let segments = segments.min(attributes.attr.max_sge as usize) as u8;
            ring.limits = Limits {
                domain: domain.id(),
                len: MAX_LEN,
                segments,
                transport: T::CODE as u8,
                receives_by_cpu: context.quirks().receives_by_cpu(),
                ..Limits::default()
            };
            ring.set_gate(Gate::Open);
        });
        Ok(Self(Arc::new(Inner { raw, ring, domain: domain.clone() }), PhantomData))
    }

    /// As [`QueuePair::post_receive`](crate::QueuePair::post_receive).
    #[inline]
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn post_receive(&self, buffer: Buffer, tag: u64) -> Result<(), Failed<Option<Buffer>>> {
        // SAFETY: this is a receive ring.
        unsafe { self.0.ring.post(buffer, tag) }
    }

    /// As [`QueuePair::post_receive_batch`](crate::QueuePair::post_receive_batch).
    #[inline]
    pub fn post_receive_batch(
        &self,
        buffers: &mut impl Iterator<Item = (Buffer, u64)>,
    ) -> Result<usize, Failed<Option<Buffer>>> {
        // SAFETY: this is a receive ring.
        unsafe { self.0.ring.post_all(buffers) }
    }

    /// As [`QueuePair::post_receive_into`](crate::QueuePair::post_receive_into).
    pub fn post_receive_into<'a>(&self, span: impl Into<Span<'a>>, tag: u64) -> Result<()> {
        // SAFETY: this is a receive ring.
        Ok(unsafe { self.0.ring.post(span.into(), tag) }?)
    }

    /// Asks for one [`SharedReceiveLimitReached`](crate::DeviceEventKind::SharedReceiveLimitReached)
    /// event, when fewer than `limit` receives are left.
    #[doc(alias = "ibv_modify_srq", alias = "srq_limit")]
    pub fn arm_limit(&self, limit: usize) -> Result<()> {
        let context = self.0.domain.context();
        context.process().check()?;
        context.check_limit("a shared receive limit", limit, self.0.ring.with_ring(|ring| ring.depth()))?;
        let mut attributes: sys::ibv_srq_attr = sys::zeroed();
        attributes.srq_limit = limit as u32;
        let mask = sys::ibv_srq_attr_mask::IBV_SRQ_LIMIT.0 as i32;
        // SAFETY: the queue is alive, and `attributes` is valid for the call.
        sys::returned(unsafe { sys::ibv_modify_srq(self.raw(), &mut attributes, mask) })
            .map_err(|errno| context.refused("arm a shared receive queue", errno))
    }
}

impl SharedReceiveQueue<Rc> {
    /// A clone, if `T` is its transport.
    pub(crate) fn of_transport<T: Transport>(&self) -> Option<SharedReceiveQueue<T>> {
        T::RELIABLE.then(|| SharedReceiveQueue(self.0.clone(), PhantomData))
    }
}

impl<T> SharedReceiveQueue<T> {
    /// How many more receives it takes now.
    pub fn receive_room(&self) -> usize {
        self.0.ring.with_ring(|ring| ring.room() as usize)
    }

    /// The name by which [`Queues`](crate::Queues) knows it.
    pub fn key(&self) -> ReceiveKey {
        ReceiveKey(self.0.ring.identity)
    }

    pub(crate) fn ring(&self) -> &Attached {
        &self.0.ring
    }

    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.0.domain
    }

    /// Where its receives complete.
    pub fn completions(&self) -> &CompletionQueue {
        &self.0.ring.queue
    }

    /// The name by which device events refer to it.
    pub fn id(&self) -> QueueId {
        // SAFETY: the queue is alive, and this field never changes.
        QueueId(unsafe { (*self.raw()).handle })
    }

    /// The `ibv_srq` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn raw(&self) -> *mut sys::ibv_srq {
        self.0.raw.as_ptr()
    }
}

impl<T> fmt::Debug for SharedReceiveQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedReceiveQueue").field(&self.id().0).finish()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.domain.context().process().is_current() {
            self.ring.withdraw_keys();
        }
        // SAFETY: every queue pair holds a handle, so none is left.
        let destroy = || sys::returned(unsafe { sys::ibv_destroy_srq(self.raw.as_ptr()) });
        self.ring.in_use = !self.domain.context().process().destroys("shared receive queue", destroy);
        if self.ring.in_use {
            std::mem::forget(self.domain.clone());
        }
    }
}
