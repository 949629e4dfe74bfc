//! Memory windows.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use super::Leftover;
use super::access::Access;
use super::region::Region;
use crate::error::{Error, Result};
use crate::sys;

/// The two kinds of [`MemoryWindow`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_mw_type")]
#[non_exhaustive]
pub enum WindowKind {
    /// Usable through any queue pair of the domain. Binding it again, or to an empty range, ends
    /// the earlier key.
    Type1,
    /// Belongs to the queue pair that first binds it, is usable only through that, and ends with it.
    /// Either end must invalidate its key before it is bound again.
    Type2,
}

/// A second key to a part of a [`Region`] or of [`Exposed`](crate::Exposed) memory, which is bound and invalidated without a system call.
///
/// Bind it with [`QueuePair::bind_window`](crate::QueuePair::bind_window). Clones share it, and its
/// key ends with the last of them.
///
/// No two binds give the same descriptor. A key comes round again after 256 binds, or sooner with a new window, and
/// that bind first registers the memory at a fresh address. The memory then counts against the limit on locked memory
/// up to three times.
///
/// After a bind that fails or is cancelled, its key is unknown, and it cannot be bound again.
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
/// let memory = Exposed::new(&domain, pool.zeroed(4096)?, Access::BIND_WINDOW)?;
/// let window = MemoryWindow::new(&memory, WindowKind::Type2)?;
/// let for_the_peer = queue_pair.bind_window(&window, .., Access::REMOTE_READ, 1)?;
/// assert_eq!(for_the_peer.len(), 4096);
/// queue_pair.post_send(Request::invalidate(for_the_peer.key()), 2)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "ibv_mw")]
pub struct MemoryWindow(Arc<Inner>);

struct Inner {
    kind: WindowKind,
    binding: Mutex<Binding>,
    /// Whether a bind has failed or was cancelled, which leaves the key unknown. It is outside `binding`, since it is
    /// set under a completion queue's lock, which comes after that one in the order of locks.
    spoilt: AtomicBool,
    /// How many of its binds have succeeded. It is outside `binding` for the same reason.
    finished: AtomicU64,
    memory: Region,
}

/// The part of a window that each bind changes.
pub(crate) struct Binding {
    /// Its `rkey` field is the latest key. `None` once the window has ended.
    pub(crate) raw: Option<NonNull<sys::ibv_mw>>,
    /// The queue pair that a type 2 window belongs to.
    pub(crate) owner: Option<NonNull<sys::ibv_qp>>,
    /// How many binds have been posted.
    pub(crate) posted: u64,
    /// The key that its latest registration was chosen for.
    key: Option<u32>,
    /// The registrations that it may be bound to, oldest first, each with the number of binds before its first.
    registrations: VecDeque<(Region, u64)>,
}

/// The window of an outstanding bind, if any. It stays alive, and is spoilt unless the bind succeeds.
#[derive(Default)]
pub(crate) struct PendingBind(Option<MemoryWindow>);

impl PendingBind {
    pub(crate) fn new(window: &MemoryWindow) -> Self {
        Self(Some(window.clone()))
    }

    /// Ends the bind. Its window is left over if nobody else has it.
    pub(crate) fn finish(mut self, succeeded: bool) -> Option<Leftover> {
        let window = self.0.take()?;
        window.0.spoilt.fetch_or(!succeeded, Relaxed);
        window.0.finished.fetch_add(succeeded.into(), Relaxed);
        // It stays in its `Arc`, where its queue pair must still find it in order to be destroyed.
        (Arc::strong_count(&window.0) == 1).then(|| Leftover::new(window))
    }
}

impl Drop for PendingBind {
    fn drop(&mut self) {
        if let Some(window) = &self.0 {
            window.0.spoilt.store(true, Relaxed);
        }
    }
}

/// A queue pair's hold on one of its type 2 windows.
pub(crate) struct OwnedWindow(Weak<Inner>);

impl OwnedWindow {
    pub(crate) fn is_alive(&self) -> bool {
        self.0.strong_count() != 0
    }

    /// Ends the window. Devices refuse to destroy a queue pair that has one bound, or block on it.
    pub(crate) fn end(self) {
        if let Some(window) = self.0.upgrade() {
            window.end();
        }
    }
}

// SAFETY: libibverbs calls are thread-safe, and `binding` guards the one field that changes.
unsafe impl Send for Inner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Inner {}

impl MemoryWindow {
    /// Allocates an unbound window on `memory`, which needs [`Access::BIND_WINDOW`].
    #[doc(alias = "ibv_alloc_mw")]
    pub fn new(memory: &Region, kind: WindowKind) -> Result<Self> {
        if !memory.access().contains(Access::BIND_WINDOW) {
            return Err(Error::invalid("cannot make a window: register the memory with Access::BIND_WINDOW"));
        }
        let domain = memory.domain();
        let context = domain.context();
        context.process().check()?;
        let device = context.attributes();
        let (code, supported) = match kind {
            WindowKind::Type1 => (sys::ibv_mw_type::IBV_MW_TYPE_1, device.type_1_windows),
            WindowKind::Type2 => (sys::ibv_mw_type::IBV_MW_TYPE_2, device.type_2_windows),
        };
        let step = format_args!("allocate a type {code} window");
        if !supported {
            return Err(context.lacks(step));
        }
        // SAFETY: the domain is alive.
        let raw = sys::pointer(|| unsafe { sys::operation!(domain.raw(), alloc_mw(code)) })
            .map_err(|errno| context.refused(step, errno))?;
        let binding =
            Binding { raw: Some(raw), owner: None, posted: 0, key: None, registrations: VecDeque::new() }
                .into();
        Ok(Self(Arc::new(Inner {
            kind,
            binding,
            spoilt: false.into(),
            finished: 0.into(),
            memory: memory.clone(),
        })))
    }

    /// The window's kind.
    pub fn kind(&self) -> WindowKind {
        self.0.kind
    }

    /// The `ibv_mw` pointer, valid while this handle lives. A type 2 window's ends with its queue
    /// pair, and is null from then on.
    pub fn as_raw(&self) -> *mut c_void {
        self.lock().raw.map_or(ptr::null_mut(), |raw| raw.as_ptr().cast())
    }

    pub(crate) fn memory(&self) -> &Region {
        &self.0.memory
    }

    /// The registration for a bind that gives it `key`. The window keeps that for as long as it may be bound to it.
    pub(crate) fn registration_for(&self, binding: &mut Binding, key: u32) -> Result<Region> {
        let Binding { registrations, posted, .. } = binding;
        while registrations.get(1).is_some_and(|&(_, earlier)| self.0.finished.load(Relaxed) > earlier) {
            registrations.pop_front();
        }
        // The key is the same as last time only if that bind was refused, and then its registration still serves.
        if binding.key != Some(key) {
            let registration = self.0.memory.for_window_key(key)?;
            if registrations.back().is_none_or(|(latest, _)| *latest != registration) {
                registrations.push_back((registration, *posted));
            }
            binding.key = Some(key);
        }
        Ok(registrations.back().expect("a key has its registration").0.clone())
    }

    pub(crate) fn is_spoilt(&self) -> bool {
        self.0.spoilt.load(Relaxed)
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Binding> {
        self.0.binding.lock()
    }

    pub(crate) fn owned(&self) -> OwnedWindow {
        OwnedWindow(Arc::downgrade(&self.0))
    }
}

impl fmt::Debug for MemoryWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryWindow").field(&self.kind()).finish()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.end();
    }
}

impl Inner {
    fn end(&self) {
        let mut binding = self.binding.lock();
        let Some(raw) = binding.raw.take() else { return };
        let registrations = std::mem::take(&mut binding.registrations);
        drop(binding);
        // SAFETY: no bind is outstanding. Each holds a handle, and the only queue pair that can
        // have posted one for a type 2 window is reset before it ends that.
        let destroy = || sys::returned(unsafe { sys::operation!(raw.as_ptr(), dealloc_mw()) });
        if !self.memory.domain().context().process().destroys("memory window", destroy) {
            std::mem::forget((self.memory.clone(), registrations));
        }
    }
}
