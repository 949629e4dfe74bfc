//! Completion queues.

use std::ffi::c_void;
use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::channel::CompletionChannel;
use super::ring::Ring;
use super::table::{BATCH, POLL_FAILED, Table};
use crate::device::{Context, QueueId};
use crate::error::{Error, ErrorKind, Result, destroyed};
use crate::work::Completion;
use crate::{raw, sys};

/// Where requests end, and the owner of their memory until they do. Clones share it.
///
/// It cannot overrun: each queue pair reserves room for its whole depth, and the queue grows to fit
/// or refuses the queue pair. One lock covers it and the posting on its queue pairs, so give each
/// busy thread a queue of its own.
///
/// ```
/// # use rdma_core_safe::{transport::Rc, *};
/// # let context = Context::open()?;
/// # let domain = ProtectionDomain::new(&context)?;
/// # let (completions, pool) = (CompletionQueue::new(&context)?, BufferPool::new(&domain));
/// # let queue_pair = QueuePair::<Rc>::builder(&domain, &completions).build()?;
/// # let queue_pair = queue_pair.modify(Transition::reset_to_init(&context.default_port()?, Access::REMOTE))?;
/// # let itself = queue_pair.endpoint()?;
/// # let queue_pair = queue_pair.modify(Transition::init_to_rtr(&itself))?.modify(Transition::rtr_to_rts())?;
/// # let remote = Exposed::new(&domain, pool.zeroed(4)?, Access::REMOTE)?;
/// queue_pair.post_send(Request::write(pool.copy_from(b"work")?, remote.remote()), 7)?;
/// let mut done = Vec::new();
/// while completions.poll(&mut done)? == 0 {}
/// for completion in done.drain(..) {
///     assert_eq!((completion.tag(), completion.operation()), (7, Operation::Write));
///     let buffer = completion.into_result()?.expect("the request took one");
///     assert_eq!(&buffer[..], b"work");
/// }
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "ibv_cq", alias = "CQ")]
pub struct CompletionQueue(Arc<Inner>);

struct Inner {
    table: Mutex<Table>,
    has_raw_backlog: Arc<AtomicBool>,
    raw: NonNull<sys::ibv_cq>,
    channel: Option<CompletionChannel>,
    context: Context,
}

// SAFETY: libibverbs calls are thread-safe.
unsafe impl Send for Inner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Inner {}

/// The settings of a [`CompletionQueue`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CompletionQueueBuilder {
    context: Context,
    capacity: usize,
    channel: Option<CompletionChannel>,
    vector: usize,
}

impl CompletionQueueBuilder {
    /// The entries to start with. The default is 256. Set it in full for a device that cannot resize.
    pub fn capacity(mut self, entries: usize) -> Self {
        self.capacity = entries;
        self
    }

    /// The channel for its events. Without one, it can only be polled.
    pub fn channel(mut self, channel: &CompletionChannel) -> Self {
        self.channel = Some(channel.clone());
        self
    }

    /// The interrupt vector for its events. The default is 0.
    #[doc(alias = "comp_vector")]
    pub fn vector(mut self, vector: usize) -> Self {
        self.vector = vector;
        self
    }

    /// Creates the queue.
    #[doc(alias = "ibv_create_cq")]
    pub fn build(self) -> Result<CompletionQueue> {
        let Self { context, capacity, channel, vector } = self;
        let device = context.attributes();
        context.check_limit("a completion-queue capacity", capacity, device.max_completions)?;
        context.check_limit("a completion vector", vector, device.completion_vectors.saturating_sub(1))?;
        if channel.as_ref().is_some_and(|channel| channel.context().raw() != context.raw()) {
            return Err(Error::invalid(
                "cannot create a completion queue: its channel is of another context",
            ));
        }
        let raw_channel = channel.as_ref().map_or(ptr::null_mut(), CompletionChannel::raw);
        // SAFETY: the context and the channel are alive, and belong together.
        let raw = sys::pointer(|| unsafe {
            sys::ibv_create_cq(
                context.raw(),
                capacity.max(1) as i32,
                ptr::null_mut(),
                raw_channel,
                vector as i32,
            )
        })
        .map_err(|errno| Error::os(format_args!("create a completion queue on {}", context.name()), errno))?;
        // SAFETY: the queue was just created, and the table does not outlive it.
        let table = unsafe { Table::new(raw.as_ptr(), raw.as_ref().cqe as usize) };
        let (has_raw_backlog, table) = (table.has_raw_backlog.clone(), Mutex::new(table));
        Ok(CompletionQueue(Arc::new(Inner { table, has_raw_backlog, raw, channel, context })))
    }
}

impl CompletionQueue {
    /// [`poll`](Self::poll) returns fewer completions than this only if it emptied the queue.
    pub const BATCH: usize = BATCH;

    /// A queue with the default settings and a channel of its own.
    pub fn new(context: &Context) -> Result<Self> {
        Self::builder(context).channel(&CompletionChannel::new(context)?).build()
    }

    /// Starts from the default settings, with no channel.
    pub fn builder(context: &Context) -> CompletionQueueBuilder {
        CompletionQueueBuilder { context: context.clone(), capacity: 256, channel: None, vector: 0 }
    }

    /// Appends a batch of completions to `out` without waiting, and returns how many.
    ///
    /// It allocates only if `out` must grow, so keep one vector and drain it.
    #[inline(always)]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll(&self, out: &mut Vec<Completion>) -> Result<usize> {
        let mut table = self.lock();
        match table.poll_quickly(out) {
            Ok(true) => {
                drop(table);
                Ok(1)
            }
            Ok(false) => Ok(0),
            Err(polled) => table.poll_on(polled, out).ok_or(POLL_FAILED),
        }
    }

    /// As [`poll`](Self::poll), but sleeps until there is a completion or `timeout` has passed.
    ///
    /// The queue needs a channel, on which nothing else waits at the same time. Completions that
    /// another thread's RESET cancels raise no event, so they are found at the next wake-up.
    pub fn wait(&self, out: &mut Vec<Completion>, timeout: Option<Duration>) -> Result<usize> {
        let channel = self.channel().ok_or_else(no_channel)?;
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            if let count @ 1.. = self.poll(out)? {
                return Ok(count);
            }
            self.arm()?;
            if let count @ 1.. = self.poll(out)? {
                // The event of an earlier arming would otherwise stay queued, one for each such turn.
                channel.wait(Some(Duration::ZERO))?;
                return Ok(count);
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if channel.wait(left)?.is_none() {
                return self.poll(out);
            }
        }
    }

    /// Fills `out` as the device does, and returns how many entries it filled.
    ///
    /// Connecting, resetting or dropping a queue pair sets this queue's completions aside, and they come
    /// first at the next poll. If another thread does that during a call, later ones can pass them.
    ///
    /// # Safety
    ///
    /// No request of the safe path may be outstanding on this queue.
    #[inline]
    pub unsafe fn poll_raw(&self, out: &mut [raw::Completion]) -> Result<usize> {
        if self.0.has_raw_backlog.load(Relaxed)
            && let count @ 1.. = self.take_raw_backlog(out)
        {
            return Ok(count);
        }
        let most = out.len().min(i32::MAX as usize) as i32;
        // SAFETY: the queue is alive, and `out` has room for `most` completions.
        let count = unsafe { sys::operation!(self.raw(), poll_cq(most, out.as_mut_ptr().cast())) };
        usize::try_from(count).map_err(|_| POLL_FAILED)
    }

    #[cold]
    fn take_raw_backlog(&self, out: &mut [raw::Completion]) -> usize {
        self.lock().take_raw_backlog(out)
    }

    /// Asks for one event on the channel, at the next completion. Those already queued raise none.
    #[inline]
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&self) -> Result<()> {
        self.request_event(false)
    }

    /// As [`arm`](Self::arm), but only for a [solicited](crate::Request::solicited) message or a
    /// failure. Soft-RoCE raises no event for flushes then.
    pub fn arm_solicited(&self) -> Result<()> {
        self.request_event(true)
    }

    #[inline]
    fn request_event(&self, solicited_only: bool) -> Result<()> {
        self.channel().ok_or_else(no_channel)?;
        // SAFETY: the queue is alive.
        sys::returned(unsafe { sys::operation!(self.raw(), req_notify_cq(solicited_only.into())) })
            .map_err(|errno| Error::data_path(&"arm completion queue", self.id().0, errno))
    }

    /// The number of entries.
    pub fn capacity(&self) -> usize {
        self.lock().capacity
    }

    /// The entries that its queue pairs and shared receive queues have reserved.
    pub fn reserved(&self) -> usize {
        self.lock().reserved
    }

    /// Changes the capacity to at least `entries`, which may not be fewer than are reserved.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&self, entries: usize) -> Result<()> {
        self.resize_locked(&mut self.lock(), entries)
    }

    fn resize_locked(&self, table: &mut Table, entries: usize) -> Result<()> {
        let context = self.context();
        context.check_limit("a completion-queue capacity", entries, context.attributes().max_completions)?;
        let step = format_args!("resize a completion queue on {} to {entries}", context.name());
        if entries < table.reserved {
            let message = format!("cannot {step}: its queue pairs have reserved {}", table.reserved);
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        // SAFETY: the queue is alive, and the lock keeps other resizes from its `cqe` field.
        unsafe {
            sys::returned(sys::ibv_resize_cq(self.raw(), entries.max(1) as i32))
                .map_err(|errno| Error::os(step, errno))?;
            table.capacity = (*self.raw()).cqe as usize;
        }
        Ok(())
    }

    /// Its channel, if it has one.
    #[inline]
    pub fn channel(&self) -> Option<&CompletionChannel> {
        self.0.channel.as_ref()
    }

    /// The device.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The name by which channel and device events refer to it.
    pub fn id(&self) -> QueueId {
        // SAFETY: the queue is alive, and this field never changes.
        QueueId(unsafe { (*self.raw()).handle })
    }

    /// The `ibv_cq` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    #[inline(always)]
    pub(crate) fn raw(&self) -> *mut sys::ibv_cq {
        self.0.raw.as_ptr()
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.table.lock()
    }

    /// Adds a ring, growing the queue if its depth does not fit.
    pub(crate) fn attach(&self, ring: Ring) -> Result<Attached> {
        let mut table = self.lock();
        let needed = table.reserved + ring.depth();
        if needed > table.capacity {
            let entries = (2 * table.capacity).min(self.context().attributes().max_completions).max(needed);
            self.resize_locked(&mut table, entries).map_err(|error| {
                let kind = if error.kind() == ErrorKind::Unsupported {
                    ErrorKind::LimitExceeded
                } else {
                    error.kind()
                };
                Error::new(kind, format_args!("{error}; use another completion queue, or shallower queues"))
            })?;
        }
        Ok(Attached { index: table.insert(ring)?, queue: self.clone(), in_use: false })
    }
}

#[cold]
fn no_channel() -> Error {
    Error::from_static(
        ErrorKind::InvalidState,
        "cannot wait on a completion queue that was built without a channel",
    )
}

/// A ring's place in a completion queue. Dropping it removes the ring.
pub(crate) struct Attached {
    pub(crate) queue: CompletionQueue,
    pub(crate) index: u32,
    /// Set from the creation of the device's queue until its successful destruction. A ring that is
    /// dropped in between is leaked with its completion queue, since the device may still use both.
    pub(crate) in_use: bool,
}

impl Attached {
    pub(crate) fn with_ring<R>(&self, use_ring: impl FnOnce(&mut Ring) -> R) -> R {
        use_ring(self.queue.lock().ring(self.index))
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        if self.in_use {
            return std::mem::forget(self.queue.clone());
        }
        // SAFETY: the device's queue is not in use, so it is destroyed or was never created.
        let ring = unsafe { self.queue.lock().remove(self.index) };
        drop(ring);
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionQueue").field(&self.id().0).finish()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: every ring holds a handle, so none is left, and we acknowledge each event at once.
        if !destroyed("completion queue", sys::returned(unsafe { sys::ibv_destroy_cq(self.raw.as_ptr()) })) {
            std::mem::forget((self.channel.take(), self.context.clone()));
        }
    }
}
