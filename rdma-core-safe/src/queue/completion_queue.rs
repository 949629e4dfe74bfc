//! Completion queues.

use std::ffi::c_void;
use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use parking_lot::{Mutex, MutexGuard};

use super::channel::CompletionChannel;
use super::extended_polling::{BATCH, Extensions, Poller};
use super::queues::Queues;
use super::ring::Ring;
use super::table::{POLL_FAILED, Table};
use crate::device::{Context, ProtectionDomain, QueueId, ThreadDomain, Timestamp};
use crate::error::{Error, ErrorKind, Result};
use crate::process::Process;
use crate::work::Completion;
use crate::{raw, sys};

/// Where requests end, and the owner of their memory until they do. Clones share it.
///
/// It cannot overrun: each queue pair reserves room for its whole depth, and the queue grows to fit
/// or refuses the queue pair. One lock covers it and the posting on its queue pairs, so give each
/// busy thread a queue of its own. An [`OwnedCompletionQueue`](crate::OwnedCompletionQueue) needs no lock.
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
    /// The lock that makes the single owner's [`Queues`] shareable.
    table: Mutex<Table>,
    /// Held while the queue is resized or gains a ring. Resizing is slow, so it leaves the table's lock free.
    sizing: Mutex<()>,
    has_raw_backlog: Arc<AtomicBool>,
    raw: NonNull<sys::ibv_cq>,
    channel: Option<CompletionChannel>,
    threads: Option<ThreadDomain>,
    /// Set if it is the one queue of its context that uses the provider's common doorbells without locks.
    _sole_use: Option<SoleUse>,
    process: Process,
    context: Context,
}

// SAFETY: libibverbs calls are thread-safe, unless the queue was made otherwise. Then its owner takes it to one
// thread at a time; see `build_for_owner`.
unsafe impl Send for Inner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Inner {}

/// Without its locks, mlx5 lets two queues of one context ring the same doorbell at once, unless they have thread domains.
struct SoleUse(Context);

impl SoleUse {
    fn of(context: &Context) -> Result<Self> {
        if context.has_sole_user().swap(true, AcqRel) {
            let message = "cannot create a second completion queue on a context: MLX5_SINGLE_THREADED has taken the \
                           provider's locks away; unset it, give the queue a thread domain, or open the device again";
            return Err(context.error(ErrorKind::Unsupported, message));
        }
        Ok(Self(context.clone()))
    }
}

impl Drop for SoleUse {
    fn drop(&mut self) {
        self.0.has_sole_user().store(false, Release);
    }
}

/// The settings of a [`CompletionQueue`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CompletionQueueBuilder {
    context: Context,
    capacity: usize,
    channel: Option<CompletionChannel>,
    vector: Option<usize>,
    extensions: Extensions,
    thread_domain: Option<ProtectionDomain>,
}

/// Hands out the interrupt vectors in turn. It starts anywhere, so that processes spread out too.
fn next_vector(vectors: usize) -> usize {
    static NEXT: LazyLock<AtomicUsize> = LazyLock::new(|| fastrand::usize(..).into());
    NEXT.fetch_add(1, Relaxed) % vectors.max(1)
}

impl CompletionQueueBuilder {
    /// The entries to start with. The default is 256, or 4,096 on a device whose queues
    /// [cannot grow](crate::Quirks::resizes_completion_queues).
    pub fn capacity(mut self, entries: usize) -> Self {
        self.capacity = entries;
        self
    }

    /// The channel for its events. Without one, it can only be polled.
    pub fn channel(mut self, channel: &CompletionChannel) -> Self {
        self.channel = Some(channel.clone());
        self
    }

    /// The interrupt vector for its events. By default queues take the device's vectors in turn.
    #[doc(alias = "comp_vector")]
    pub fn vector(mut self, vector: usize) -> Self {
        self.vector = Some(vector);
        self
    }

    /// Makes the device stamp completions with its [`Clock`](crate::Clock), for
    /// [`poll_timed`](CompletionQueue::poll_timed). Where it cannot, building is
    /// [`Unsupported`](ErrorKind::Unsupported).
    #[doc(alias = "IBV_WC_EX_WITH_COMPLETION_TIMESTAMP")]
    pub fn timestamps(mut self, wanted: bool) -> Self {
        self.extensions.timestamps = wanted;
        self
    }

    /// Lets the provider poll without its own lock, which some keep all the same. Only
    /// [`build_owned`](Self::build_owned) accepts this, and is [`Unsupported`](ErrorKind::Unsupported) if the
    /// provider has no such option.
    #[doc(alias = "IBV_CREATE_CQ_ATTR_SINGLE_THREADED")]
    pub fn single_threaded(mut self, wanted: bool) -> Self {
        self.extensions.single_threaded = wanted;
        self
    }

    /// As [`single_threaded`](Self::single_threaded), and lets the provider post without its locks too. All the
    /// queue pairs and shared receive queues that are made on it must then be of `domain`.
    #[doc(alias = "ibv_alloc_td", alias = "ibv_alloc_parent_domain")]
    pub fn thread_domain(mut self, domain: &ProtectionDomain) -> Self {
        self.thread_domain = Some(domain.clone());
        self
    }

    /// Creates the queue.
    #[doc(alias = "ibv_create_cq", alias = "ibv_create_cq_ex")]
    pub fn build(self) -> Result<CompletionQueue> {
        if self.extensions.single_threaded || self.thread_domain.is_some() {
            return Err(Error::invalid(
                "cannot share a completion queue that is for one thread; use `build_owned`",
            ));
        }
        if self.context.quirks().lacks_locks {
            let message = "cannot share a completion queue: MLX5_SINGLE_THREADED has taken the provider's locks away; \
                           unset it, or use `build_owned`";
            return Err(self.context.error(ErrorKind::Unsupported, message));
        }
        // SAFETY: the provider keeps its locks, so any thread may use it.
        unsafe { self.build_for_owner() }
    }

    /// # Safety
    ///
    /// If it is single-threaded or has a thread domain, only one thread at a time may use it and its work queues.
    pub(crate) unsafe fn build_for_owner(self) -> Result<CompletionQueue> {
        let Self { context, capacity, channel, vector, mut extensions, thread_domain } = self;
        let process = context.process();
        process.check()?;
        let needs_sole_use = context.quirks().lacks_locks && thread_domain.is_none();
        let _sole_use = needs_sole_use.then(|| SoleUse::of(&context)).transpose()?;
        let device = context.attributes();
        let vector = vector.or(channel.as_ref().map(|_| next_vector(device.completion_vectors))).unwrap_or(0);
        context.check_limit("a completion-queue capacity", capacity, device.max_completions)?;
        context.check_limit("a completion vector", vector, device.completion_vectors.saturating_sub(1))?;
        if channel.as_ref().is_some_and(|channel| channel.context().raw() != context.raw()) {
            return Err(Error::invalid(
                "cannot create a completion queue: its channel is of another context",
            ));
        }
        let raw_channel = channel.as_ref().map_or(ptr::null_mut(), CompletionChannel::raw);
        let overstates = context.quirks().overstates_completion_queues;
        let asked = if overstates { device.max_completions.min(2 * capacity) } else { capacity };
        if thread_domain.as_ref().is_some_and(|domain| domain.context().raw() != context.raw()) {
            return Err(Error::invalid("cannot create a completion queue: its domain is of another context"));
        }
        let threads = thread_domain.as_ref().map(ThreadDomain::new).transpose()?;
        extensions.single_threaded |= threads.is_some();
        let is_extended = extensions != Extensions::default();
        // SAFETY: the context, the channel and the thread domain are alive, and belong together. The caller
        // answers for the threads.
        let raw = unsafe {
            if is_extended {
                extensions.create(&context, asked.max(1), raw_channel, vector, threads.as_ref())?
            } else {
                let entries = asked.max(1) as i32;
                let create = || {
                    sys::ibv_create_cq(context.raw(), entries, ptr::null_mut(), raw_channel, vector as i32)
                };
                crate::memory::with_locked_memory(|| sys::pointer(create))
                    .map_err(|errno| context.refused_to_pin("create a completion queue", errno))?
            }
        };
        // SAFETY: the queue was just created. Some providers leave this field at 0.
        let stated = unsafe { raw.as_ref() }.cqe as usize;
        let capacity = if overstates { capacity } else { stated.max(capacity) };
        let is_soft_roce = device.is_soft_roce();
        // SAFETY: the table does not outlive the queue.
        let table = unsafe { Table::new(raw.as_ptr(), capacity, is_soft_roce) };
        let queue = CompletionQueue(Arc::new(Inner {
            has_raw_backlog: table.backlog.has_raw.clone(),
            table: table.into(),
            sizing: Mutex::new(()),
            raw,
            channel,
            threads,
            _sole_use,
            process,
            context,
        }));
        if is_extended {
            // SAFETY: it was just made so, and the table does not outlive it.
            let poller = unsafe { Poller::new(queue.raw(), extensions, is_soft_roce) };
            queue.lock().extend(poller.ok_or_else(|| queue.context().lacks(extensions.step()))?);
        }
        Ok(queue)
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
        let capacity = if context.quirks().resizes_completion_queues() { 256 } else { 4096 };
        let capacity = capacity.min(context.attributes().max_completions);
        CompletionQueueBuilder {
            context: context.clone(),
            capacity,
            channel: None,
            vector: None,
            extensions: Extensions::default(),
            thread_domain: None,
        }
    }

    /// Appends a batch of completions to `out` without waiting, and returns how many.
    ///
    /// It allocates only if `out` must grow, so keep one vector and drain it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll(&self, out: &mut Vec<Completion>) -> Result<usize> {
        self.check_process()?;
        let mut table = self.lock();
        let count = table.poll(|_, completion| out.push(completion))?;
        if !table.leftovers.is_empty() {
            drop_leftovers(table);
        }
        Ok(count)
    }

    /// As [`poll`](Self::poll), on a queue that was built with [`timestamps`](CompletionQueueBuilder::timestamps).
    ///
    /// A failure has no timestamp. An unsignalled send has that of the next signalled one, if that succeeded.
    #[doc(alias = "ibv_wc_read_completion_ts")]
    pub fn poll_timed(&self, out: &mut Vec<(Completion, Option<Timestamp>)>) -> Result<usize> {
        self.check_process()?;
        self.with_queues(|queues| {
            queues.poll_timed(|_, completion, timestamp| out.push((completion, timestamp)))
        })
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
        self.check_process()?;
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
        self.lock().backlog.take_raw(out)
    }

    /// Asks for one event on the channel, at the next completion. Those already queued raise none.
    #[inline]
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&self) -> Result<()> {
        self.request_event(false)
    }

    /// As [`arm`](Self::arm), but only for a [solicited](crate::Request::solicited) message or a
    /// failure. Soft-RoCE raises no event for flushes then, and Soft-iWARP raises one for any completion.
    pub fn arm_solicited(&self) -> Result<()> {
        self.request_event(!self.context().quirks().misses_solicited_events)
    }

    #[inline]
    fn request_event(&self, solicited_only: bool) -> Result<()> {
        self.check_process()?;
        self.channel().ok_or_else(no_channel)?;
        // SAFETY: the queue is alive.
        sys::returned(unsafe { sys::operation!(self.raw(), req_notify_cq(solicited_only.into())) }).map_err(
            |errno| Error::data_path(&"arm completion queue", self.id().0, errno).with_device(self.context()),
        )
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
    ///
    /// On [many devices](crate::Quirks::resizes_completion_queues) this is
    /// [`Unsupported`](ErrorKind::Unsupported).
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&self, entries: usize) -> Result<()> {
        self.check_process()?;
        self.resize_alone(&self.0.sizing.lock(), entries)
    }

    fn resize_alone(&self, _sizing: &MutexGuard<'_, ()>, entries: usize) -> Result<()> {
        let context = self.context();
        context.check_limit("a completion-queue capacity", entries, context.attributes().max_completions)?;
        let step = format_args!("resize a completion queue to {entries}");
        let reserved = self.reserved();
        if entries < reserved {
            let message = format!("cannot {step}: its queue pairs have reserved {reserved}");
            return Err(context.error(ErrorKind::InvalidInput, message));
        }
        if !context.quirks().resizes_completion_queues() {
            return Err(context.lacks(step));
        }
        // SAFETY: the queue is alive, and `sizing` keeps other resizes from its `cqe` field.
        unsafe {
            sys::returned(sys::ibv_resize_cq(self.raw(), entries.max(1) as i32))
                .map_err(|errno| context.refused_to_pin(step, errno))?;
            self.lock().capacity = (*self.raw()).cqe as usize;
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

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn raw(&self) -> *mut sys::ibv_cq {
        self.0.raw.as_ptr()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.table.lock()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn check_process(&self) -> Result<()> {
        self.0.process.check()
    }

    /// The table, for a caller that knows that nobody else can lock it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn table(&self) -> *mut Table {
        self.0.table.data_ptr()
    }

    /// What to create a work queue of `domain` in, if it completes here.
    pub(crate) fn domain_for(&self, domain: &ProtectionDomain) -> Result<*mut sys::ibv_pd> {
        self.0.threads.as_ref().map_or(Ok(domain.raw()), |threads| threads.standing_for(domain))
    }

    /// Runs `work` under the lock. It then drops what finished requests were the last to hold, which may be slow.
    pub(super) fn with_queues<R>(&self, work: impl FnOnce(&mut Queues) -> R) -> R {
        let mut table = self.lock();
        let result = work(Queues::new(&mut table));
        drop_leftovers(table);
        result
    }

    /// Adds a ring and returns its index. The queue grows if the ring's depth does not fit.
    pub(super) fn insert(&self, mut ring: Ring) -> Result<u32> {
        self.check_process()?;
        ring.device = self.context().device();
        let sizing = self.0.sizing.lock();
        let needed = self.reserved() + ring.completions();
        let capacity = self.capacity();
        if needed > capacity {
            let entries = (2 * capacity).min(self.context().attributes().max_completions).max(needed);
            self.resize_alone(&sizing, entries).map_err(|error| {
                let kind = match error.kind() {
                    ErrorKind::Unsupported => ErrorKind::LimitExceeded,
                    kind => kind,
                };
                let message = format_args!("{error}; use another completion queue, or shallower queues");
                self.context()
                    .error(kind, message)
                    .caused_by(Errno::from_raw(error.raw_os_error().unwrap_or(0)))
            })?;
        }
        self.lock().insert(ring)
    }
}

#[cold]
fn drop_leftovers(mut table: MutexGuard<'_, Table>) {
    let leftovers = std::mem::take(&mut table.leftovers);
    drop(table);
    drop(leftovers);
}

#[cold]
fn no_channel() -> Error {
    Error::from_static(
        ErrorKind::InvalidState,
        "cannot wait on a completion queue that was built without a channel",
    )
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CompletionQueue").field(&self.id().0).finish()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: every ring holds a handle, so none is left, and we acknowledge each event at once.
        let destroy = || sys::returned(unsafe { sys::ibv_destroy_cq(self.raw.as_ptr()) });
        if !self.context.process().destroys("completion queue", destroy) {
            std::mem::forget((self.channel.take(), self.threads.take(), self.context.clone()));
        }
    }
}
