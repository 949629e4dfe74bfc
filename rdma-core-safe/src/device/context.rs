//! Finding and opening devices.

use std::collections::HashMap;
use std::ffi::c_void;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use std::{fmt, slice};

use nix::errno::Errno;
use parking_lot::{Mutex, MutexGuard};

use super::attributes::DeviceAttributes;
use super::diagnosis::{SetupProblem, check_free_descriptor, no_devices, require};
use super::event::DeviceEvent;
use super::event_queue::EventQueue;
use super::extended::ExtendedAttributes;
use super::filler::Filler;
use super::port::Port;
use super::quirks::Quirks;
use super::{memlock, names};
use crate::error::{DeviceName, Error, ErrorKind, Result};
use crate::process::Process;
use crate::values::ServiceLevel;
use crate::{sys, wait};

struct DeviceList {
    list: NonNull<*mut sys::ibv_device>,
    len: usize,
}

impl DeviceList {
    fn new() -> Result<Self> {
        let step = "list the RDMA devices";
        check_free_descriptor(step)?;
        require(sys::Library::Verbs, step)?;
        let mut len = 0;
        // SAFETY: `len` is valid for the call.
        match sys::pointer(|| unsafe { sys::ibv_get_device_list(&mut len) }) {
            Ok(list) => Ok(Self { list, len: len as usize }),
            Err(Errno::ENOSYS) => Err(SetupProblem::NoKernelSupport.to_error()),
            Err(errno) => Err(Error::os(step, errno)),
        }
    }

    /// The devices, oldest first. libibverbs lists those that it found last at the head, so in its own
    /// order a device that appears while the process runs would become the default.
    fn iter(&self) -> impl Iterator<Item = (String, *mut sys::ibv_device)> {
        // SAFETY: the list holds `len` devices until it is freed.
        let mut devices = unsafe { slice::from_raw_parts(self.list.as_ptr(), self.len) }.to_vec();
        // SAFETY: the list keeps each device alive.
        devices.sort_by_key(|&device| unsafe { sys::ibv_get_device_index(device) });
        // SAFETY: as above, and a listed device never changes.
        devices.into_iter().map(|device| (names::current(unsafe { &*device }), device))
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: we own the list, and an opened device outlives it.
        unsafe { sys::ibv_free_device_list(self.list.as_ptr()) }
    }
}

/// The names of this machine's RDMA devices, in the order in which the kernel added them.
#[doc(alias = "ibv_get_device_list")]
pub fn device_names() -> Result<Vec<String>> {
    Ok(DeviceList::new()?.iter().map(|(name, _)| name).collect())
}

/// Fails, with the cause, if this machine has no device.
pub(crate) fn check_any_device() -> Result<()> {
    if DeviceList::new()?.len == 0 { Err(no_devices()) } else { Ok(()) }
}

/// An open device. Clones share it.
///
/// Its [`AsFd`] descriptor is readable when [`wait_event`](Self::wait_event) has an event.
///
/// ```
/// let context = rdma_core_safe::Context::open()?;
/// let port = context.default_port()?;
/// println!("{port} has MTU {} and GID {:?}", port.mtu(), port.gid());
/// # Ok::<(), rdma_core_safe::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "ibv_context")]
pub struct Context(Arc<Inner>);

struct Inner {
    opened: Opened,
    name: Arc<str>,
    device: DeviceName,
    listed_name: DeviceName,
    attributes: DeviceAttributes,
    extended: ExtendedAttributes,
    quirks: Quirks,
    events: EventQueue,
    routes: Mutex<Routes>,
    has_sole_user: AtomicBool,
}

/// The provider's context. Dropping it closes that.
struct Opened {
    raw: NonNull<sys::ibv_context>,
    process: Process,
    filler: Option<Filler>,
}

/// The class and the level that the kernel gives traffic, by the source address and the class that was asked for.
type Routes = HashMap<(SocketAddr, Option<u8>), (u8, ServiceLevel)>;

// SAFETY: libibverbs calls are thread-safe.
unsafe impl Send for Inner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Inner {}

impl Context {
    /// Opens the device with this name, such as `mlx5_0`. Letter case matters only to break a tie.
    pub fn open_named(name: &str) -> Result<Self> {
        // A simulated device opens by name from any host, because a listener opens the device of each request in
        // whatever task accepts that.
        #[cfg(feature = "sim")]
        if let Some(host) = sys::simulated_host_of(name) {
            return host.enter(|| Self::open_listed(name));
        }
        Self::open_listed(name)
    }

    fn open_listed(name: &str) -> Result<Self> {
        let list = DeviceList::new()?;
        let matches = list.iter().filter(|(candidate, _)| candidate.eq_ignore_ascii_case(name));
        if let Some((name, device)) = matches.min_by_key(|(candidate, _)| candidate != name) {
            // SAFETY: the list keeps the device alive.
            return unsafe { Self::open_device(name, device) };
        }
        let names: Vec<_> = list.iter().map(|(name, _)| name).collect();
        if names.is_empty() {
            return Err(no_devices());
        }
        let message = format!("cannot open {name:?}: no such RDMA device; there is: {}", names.join(", "));
        Err(Error::new(ErrorKind::NoDevice, message))
    }

    /// # Safety
    ///
    /// The device is alive.
    unsafe fn open_device(name: String, device: *mut sys::ibv_device) -> Result<Self> {
        let short_name = DeviceName::new(&name);
        let failed = |step, errno| Error::os(format_args!("{step} {name}"), errno).on(short_name);
        // SAFETY: the caller's promise.
        let raw = sys::pointer(|| unsafe { sys::ibv_open_device(device) })
            .map_err(|errno| failed("open", errno))?;
        let mut opened = Opened { raw, process: Process::current(), filler: None };
        // SAFETY: the context is open, and keeps its device alive.
        let attributes =
            unsafe { DeviceAttributes::query(raw.as_ptr()) }.map_err(|errno| failed("query", errno))?;
        let quirks = Quirks::of(&attributes).in_environment(&attributes);
        if quirks.refuses_one_mapping {
            // SAFETY: `opened` destroys it before it closes the context.
            opened.filler =
                Some(unsafe { Filler::new(raw.as_ptr()) }.map_err(|errno| failed("open", errno))?);
        }
        // SAFETY: it is used only through the `Inner` that keeps the context open.
        let events = unsafe { EventQueue::new(raw) }.map_err(|errno| failed("open", errno))?;
        wait::set_nonblocking(events.kernels())?;
        let context = Self(Arc::new(Inner {
            opened,
            name: name.into(),
            device: short_name,
            // SAFETY: the caller's promise, and a listed device never changes.
            listed_name: names::listed(unsafe { &*device }),
            attributes,
            // SAFETY: the context is open.
            extended: unsafe { ExtendedAttributes::query(raw.as_ptr()) },
            quirks,
            events,
            routes: Mutex::default(),
            has_sole_user: false.into(),
        }));
        tracing::debug!(device = context.name(), firmware = context.attributes().firmware, "opened a device");
        Ok(context)
    }

    /// The name that the device had when it was opened.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The name that it has now, by which the connection manager's ids know it.
    pub(crate) fn current_name(&self) -> String {
        // SAFETY: the context keeps its device alive, and that never changes.
        names::current(unsafe { &*(*self.raw()).device })
    }

    /// See [`names::listed`].
    pub(crate) fn listed_name(&self) -> DeviceName {
        self.0.listed_name
    }

    /// The device's identity and limits.
    pub fn attributes(&self) -> &DeviceAttributes {
        &self.0.attributes
    }

    /// The device's newer abilities, such as on-demand paging and its clock.
    pub fn extended_attributes(&self) -> &ExtendedAttributes {
        &self.0.extended
    }

    /// Where the device departs from the specification.
    #[inline]
    pub fn quirks(&self) -> &Quirks {
        &self.0.quirks
    }

    /// The most bytes that this process may lock, or `None` if no limit applies to it now. Registered memory counts
    /// against that, and on a NIC so do queues.
    #[doc(alias = "RLIMIT_MEMLOCK")]
    pub fn locked_memory_limit(&self) -> Option<usize> {
        #[cfg(feature = "sim")]
        if let Some(host) = sys::simulated_host_of(self.name()) {
            return host.locked_memory_limit();
        }
        memlock::limit()
    }

    /// A number that is the same for all contexts that share that limit. Each simulated host has its own.
    pub(crate) fn lock_account(&self) -> usize {
        #[cfg(feature = "sim")]
        if let Some(host) = sys::simulated_host_of(self.name()) {
            // The top bits of an address are unused.
            return Arc::as_ptr(&host.fabric).addr() ^ host.index.rotate_right(16);
        }
        0
    }

    /// The process that opened it, which alone may destroy what was made on it.
    pub(crate) fn process(&self) -> Process {
        self.0.opened.process
    }

    /// Whether a completion queue uses the provider's common doorbells, where those have no locks.
    pub(crate) fn has_sole_user(&self) -> &AtomicBool {
        &self.0.has_sole_user
    }

    /// The name, in the form that errors carry.
    pub(crate) fn device(&self) -> DeviceName {
        self.0.device
    }

    pub(super) fn shared_name(&self) -> Arc<str> {
        self.0.name.clone()
    }

    pub(super) fn routes(&self) -> MutexGuard<'_, Routes> {
        self.0.routes.lock()
    }

    /// Takes the next device event, waiting up to `timeout`, or for ever if that is `None`.
    ///
    /// Each event goes to one caller.
    #[doc(alias = "ibv_get_async_event", alias = "ibv_ack_async_event")]
    pub fn wait_event(&self, timeout: Option<Duration>) -> Result<Option<DeviceEvent>> {
        self.process().check()?;
        wait::until_taken(self.as_fd(), timeout, || {
            self.0.events.take().map_err(|errno| self.refused("read an event", errno))
        })
    }

    #[inline]
    pub(crate) fn events(&self) -> &EventQueue {
        &self.0.events
    }

    /// The `ibv_context` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_context {
        self.0.opened.raw.as_ptr()
    }

    pub(crate) fn extended_verbs(&self) -> sys::extended::verbs_context {
        // SAFETY: the context is open.
        unsafe { sys::extended_verbs(self.raw()) }
    }

    /// An error that concerns this device.
    pub(crate) fn error(&self, kind: ErrorKind, message: impl fmt::Display) -> Error {
        Error::new(kind, message).with_device(self)
    }

    /// The error for a step that this device is known not to do. No call was made, so it has no error number.
    pub(crate) fn lacks(&self, step: impl fmt::Display) -> Error {
        self.refused(step, Errno::EOPNOTSUPP).caused_by(Errno::UnknownErrno)
    }

    /// The error for a step that failed on this device.
    pub(crate) fn refused(&self, step: impl fmt::Display, errno: Errno) -> Error {
        Error::os(format_args!("{step} on {}", self.name()), errno).with_device(self)
    }

    /// As [`refused`](Self::refused), for a step that pins memory, as the creation of a queue does.
    pub(crate) fn refused_to_pin(&self, step: impl fmt::Display, errno: Errno) -> Error {
        Error::pinning(format_args!("{step} on {}", self.name()), errno, self.locked_memory_limit())
            .with_device(self)
    }

    /// Checks that `port` describes this device.
    pub(crate) fn check_port(&self, port: &Port) -> Result<()> {
        if port.listed_name == self.listed_name() {
            return Ok(());
        }
        let message = format!("cannot use {port} on {}: it is a port of another device", self.name());
        Err(self.error(ErrorKind::InvalidInput, message))
    }

    /// Checks a count against one of this device's limits.
    pub(crate) fn check_limit(&self, what: &str, value: usize, limit: usize) -> Result<()> {
        if value <= limit {
            return Ok(());
        }
        let message = format!("cannot have {what} of {value} on {}: the limit is {limit}", self.name());
        Err(self.error(ErrorKind::LimitExceeded, message))
    }
}

impl Error {
    /// Names the device, for layers built on this library. It allocates nothing.
    pub(crate) fn with_device(self, context: &Context) -> Self {
        self.on(context.device())
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.events.as_fd()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.name()).finish()
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        if let Some(filler) = self.filler.take() {
            self.process.destroys("completion queue", || filler.destroy());
        }
        // SAFETY: every child holds a handle, so none is left.
        let close = || sys::minus_one(|| unsafe { sys::ibv_close_device(self.raw.as_ptr()) });
        self.process.destroys("device context", close);
    }
}
