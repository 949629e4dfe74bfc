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

/// librdmacm lets a second thread past its one-time set-up while the first is still in it.
static FIRST_USE: Mutex<()> = Mutex::new(());

/// Where the events of some [`Id`](super::Id)s arrive. Clones share it.
///
/// Its [`AsFd`] descriptor is non-blocking, and readable while an event is pending.
#[derive(Clone, Debug)]
#[doc(alias = "rdma_event_channel")]
pub struct EventChannel(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    raw: NonNull<sys::rdma_event_channel>,
    /// Held for every use of the channel's ids, because reading an event writes to its id.
    state: Mutex<State>,
    /// Held to read an event and to destroy an id, so that no event outlives its id. Destroying can take long, so it
    /// runs without `state`, and calls on the other ids go on meanwhile. Take this lock first.
    events: Mutex<()>,
    process: Process,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub(super) last_key: usize,
    pub(super) device_removed: bool,
    /// The ids, by key, whose peer waits for an answer.
    pub(super) unanswered: HashMap<usize, Message>,
    /// The iWARP clients, by key, that wait for their server's answer.
    pub(super) connecting: HashMap<usize, Parameters<'static>>,
    /// The initiator and responder depths in the latest offer to each id. On iWARP the kernel keeps none.
    pub(super) offered_depths: HashMap<usize, (u8, u8)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Message {
    Request,
    Response,
}

// SAFETY: the two locks keep every librdmacm call on an id apart from the reading of the channel's events.
unsafe impl Send for Inner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Inner {}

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
    let node = std::fs::File::options().read(true).write(true).open("/dev/infiniband/rdma_cm");
    match node.err().and_then(|error| error.raw_os_error()).map(Errno::from_raw) {
        Some(errno) if errno != Errno::ENOENT => Error::os("open the connection manager", errno),
        _ => crate::device::Context::open().err().unwrap_or(Error::from_static(
            ErrorKind::NoDevice,
            "cannot open the connection manager: /dev/infiniband/rdma_cm is missing; load it with `modprobe rdma_ucm`",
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
