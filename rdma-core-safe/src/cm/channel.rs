//! Event channels.

use std::collections::HashMap;
use std::ffi::c_void;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use nix::errno::Errno;
use parking_lot::{Mutex, MutexGuard};

use super::parameters::Parameters;
use crate::error::{Error, ErrorKind, Result};
use crate::process::Process;
use crate::{sys, wait};

/// Where the events of some [`Id`](super::Id)s arrive. Clones share it.
///
/// Its [`AsFd`] descriptor is non-blocking, and readable while an event is pending.
#[derive(Clone, Debug)]
#[doc(alias = "rdma_event_channel")]
pub struct EventChannel(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    raw: NonNull<sys::rdma_event_channel>,
    /// No call of librdmacm runs under this lock.
    state: Mutex<State>,
    /// Held to read an event, which writes to an id that is resolving. It comes after an id's own lock, and before `state`.
    events: Mutex<()>,
    process: Process,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub(super) last_key: usize,
    pub(super) device_removed: bool,
    /// How far each live id has got, by its key.
    pub(super) ids: HashMap<usize, Handshake>,
}

/// What an id's events and calls must know of each other.
#[derive(Debug, Default)]
pub(super) struct Handshake {
    /// Whether the outcome of resolving its address or its route has yet to be read.
    pub(super) is_resolving: bool,
    /// The peer's message that waits for an answer.
    pub(super) unanswered: Option<Message>,
    /// What an iWARP client has asked, while it waits for its server's answer.
    pub(super) asked: Option<Parameters<'static>>,
    /// The initiator and responder depths in the latest offer to it. On iWARP the kernel keeps none.
    pub(super) offered_depths: Option<(u8, u8)>,
}

impl State {
    pub(super) fn id(&mut self, key: usize) -> &mut Handshake {
        self.ids.entry(key).or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Message {
    Request,
    Response,
}

// SAFETY: librdmacm lets threads share a channel, and `events` keeps its one reader apart from the ids that it writes to.
unsafe impl Send for Inner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Inner {}

/// Held to open a channel, since librdmacm lets a second thread past its one-time set-up while the first is still in it.
static FIRST_USE: Mutex<()> = Mutex::new(());

impl EventChannel {
    /// Creates a channel, which takes one file descriptor.
    #[doc(alias = "rdma_create_event_channel")]
    pub fn new() -> Result<Self> {
        crate::device::require(sys::Library::ConnectionManager, "open the connection manager")?;
        let created = {
            let _alone = FIRST_USE.lock();
            // SAFETY: the call has no preconditions.
            sys::pointer(|| unsafe { sys::rdma_create_event_channel() })
        };
        let raw = created.map_err(|errno| match errno {
            Errno::ENODEV | Errno::ENOENT | Errno::EPERM => explain_absence(),
            errno => Error::os("open the connection manager", errno),
        })?;
        let inner =
            Inner { raw, state: Mutex::default(), events: Mutex::new(()), process: Process::current() };
        let channel = Self(Arc::new(inner));
        wait::set_nonblocking(channel.as_fd())?;
        Ok(channel)
    }

    /// The `rdma_event_channel` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    pub(super) fn raw(&self) -> *mut sys::rdma_event_channel {
        self.0.raw.as_ptr()
    }

    pub(super) fn process(&self) -> Process {
        self.0.process
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    pub(super) fn lock_events(&self) -> MutexGuard<'_, ()> {
        self.0.events.lock()
    }
}

/// librdmacm reports every failure to find or open its device node alike, so look for the cause.
fn explain_absence() -> Error {
    match sys::open_manager_node().err() {
        Some(errno) if errno != Errno::ENOENT => Error::os("open the connection manager", errno),
        _ => crate::device::check_any_device().err().unwrap_or(Error::from_static(
            ErrorKind::NoDevice,
            "cannot open the connection manager: /dev/infiniband/rdma_cm is missing; load it with `modprobe rdma_ucm`, \
             and in a container pass it with `--device /dev/infiniband`",
        )),
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).fd) }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: every id holds a handle, so none is left.
        unsafe { sys::rdma_destroy_event_channel(self.raw.as_ptr()) }
    }
}
