//! Finding and opening devices.

use std::ffi::c_void;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, slice};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

use super::attributes::DeviceAttributes;
use super::diagnosis::SetupProblem;
use super::gid::GidEntry;
use super::port::{Port, PortState};
use crate::error::{Error, ErrorKind, Result, destroyed};
use crate::{sys, wait};

struct DeviceList {
    list: NonNull<*mut sys::ibv_device>,
    len: usize,
}

impl DeviceList {
    fn new() -> Result<Self> {
        // Without a free descriptor, libibverbs reports that the kernel has no RDMA, or no device.
        if let Err(errno @ (Errno::EMFILE | Errno::ENFILE)) = open("/", OFlag::O_CLOEXEC, Mode::empty()) {
            return Err(Error::os("list the RDMA devices", errno));
        }
        let mut len = 0;
        // SAFETY: `len` is valid for the call.
        match sys::pointer(|| unsafe { sys::ibv_get_device_list(&mut len) }) {
            Ok(list) => Ok(Self { list, len: len as usize }),
            Err(Errno::ENOSYS) => Err(SetupProblem::NoKernelSupport.to_error()),
            Err(errno) => Err(Error::os("list the RDMA devices", errno)),
        }
    }

    fn iter(&self) -> impl Iterator<Item = (String, *mut sys::ibv_device)> {
        // SAFETY: the list holds `len` devices until it is freed.
        let devices = unsafe { slice::from_raw_parts(self.list.as_ptr(), self.len) };
        // SAFETY: as above; a device's name never changes.
        devices.iter().map(|&device| (sys::text(unsafe { &(*device).name }), device))
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: we own the list, and an opened device outlives it.
        unsafe { sys::ibv_free_device_list(self.list.as_ptr()) }
    }
}

/// The names of this machine's RDMA devices.
#[doc(alias = "ibv_get_device_list")]
pub fn device_names() -> Result<Vec<String>> {
    Ok(DeviceList::new()?.iter().map(|(name, _)| name).collect())
}

/// Why this machine has no device with an active port; `None` if it has one, or for any other cause.
pub fn diagnose() -> Option<SetupProblem> {
    let names = device_names().unwrap_or_default();
    if names.is_empty() {
        return Some(SetupProblem::behind_empty_list(Path::new("/")));
    }
    let mut problem = None;
    for name in names {
        match Context::open_named(&name).map(|context| context.default_port()) {
            Ok(Ok(_)) => return None,
            Ok(Err(error)) if error.kind() == ErrorKind::NoDevice => problem = Some(SetupProblem::PortDown),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                problem = Some(SetupProblem::NoPermission)
            }
            _ => {}
        }
    }
    problem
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
    raw: NonNull<sys::ibv_context>,
    name: Arc<str>,
    attributes: DeviceAttributes,
}

// SAFETY: libibverbs calls are thread-safe.
unsafe impl Send for Inner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Inner {}

impl Context {
    /// Opens the first device that has an active port.
    #[doc(alias = "ibv_open_device")]
    pub fn open() -> Result<Self> {
        let mut failure = None;
        for (name, device) in DeviceList::new()?.iter() {
            match Self::open_device(name, device).and_then(|context| context.default_port().map(|_| context))
            {
                Ok(context) => return Ok(context),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        Err(failure.unwrap_or_else(|| SetupProblem::behind_empty_list(Path::new("/")).to_error()))
    }

    /// Opens the device with this name, such as `mlx5_0`. Letter case matters only to break a tie.
    pub fn open_named(name: &str) -> Result<Self> {
        let list = DeviceList::new()?;
        let matches = list.iter().filter(|(candidate, _)| candidate.eq_ignore_ascii_case(name));
        if let Some((name, device)) = matches.min_by_key(|(candidate, _)| candidate != name) {
            return Self::open_device(name, device);
        }
        let names: Vec<_> = list.iter().map(|(name, _)| name).collect();
        if names.is_empty() {
            return Err(SetupProblem::behind_empty_list(Path::new("/")).to_error());
        }
        let message = format!("cannot open {name:?}: no such RDMA device; there is: {}", names.join(", "));
        Err(Error::new(ErrorKind::NoDevice, message))
    }

    fn open_device(name: String, device: *mut sys::ibv_device) -> Result<Self> {
        // SAFETY: the caller's list keeps the device alive.
        let raw = sys::pointer(|| unsafe { sys::ibv_open_device(device) })
            .map_err(|errno| Error::os(format_args!("open {name}"), errno))?;
        let mut inner = Inner { raw, name: name.into(), attributes: DeviceAttributes::default() };
        let mut attributes = sys::zeroed();
        // SAFETY: the context is open, and `attributes` is valid for the call.
        sys::returned(unsafe { sys::ibv_query_device(raw.as_ptr(), &mut attributes) })
            .map_err(|errno| Error::os(format_args!("query {}", inner.name), errno))?;
        // SAFETY: both objects are alive, and these fields never change.
        let (vectors, transport) = unsafe { ((*raw.as_ptr()).num_comp_vectors, (*device).transport_type) };
        let infiniband = transport == sys::ibv_transport_type::IBV_TRANSPORT_IB;
        inner.attributes = DeviceAttributes::from_raw(&attributes, vectors, infiniband);
        let context = Self(Arc::new(inner));
        wait::set_nonblocking(context.as_fd())?;
        Ok(context)
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The device's identity and limits.
    pub fn attributes(&self) -> &DeviceAttributes {
        &self.0.attributes
    }

    /// The first active port, with its best GID selected.
    pub fn default_port(&self) -> Result<Port> {
        for number in 1..=self.attributes().ports {
            let port = self.port(number)?;
            if port.state() == PortState::Active {
                return Ok(port);
            }
        }
        let problem = SetupProblem::PortDown;
        let message = format!("cannot use {}: {problem}; {}", self.name(), problem.remedy());
        Err(Error::new(ErrorKind::NoDevice, message))
    }

    /// The port with this number, in whatever state, with its best GID selected.
    pub fn port(&self, number: u8) -> Result<Port> {
        let (name, ports) = (self.name(), self.attributes().ports);
        if !(1..=ports).contains(&number) {
            let message = format_args!("cannot use {name} port {number}: its ports are 1 to {ports}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Port::from_raw(self.0.name.clone(), number, &self.query_port(number)?, self.query_gids(number)?))
    }

    fn query_port(&self, number: u8) -> Result<sys::ibv_port_attr> {
        let mut raw: sys::ibv_port_attr = sys::zeroed();
        // SAFETY: the call fills a prefix of `raw`, which reaches past the link layer and flags.
        sys::returned(unsafe { sys::ibv_query_port(self.raw(), number, (&raw mut raw).cast()) })
            .map_err(|errno| Error::os(format_args!("query {} port {number}", self.name()), errno))?;
        Ok(raw)
    }

    fn query_gids(&self, number: u8) -> Result<Vec<GidEntry>> {
        // The call reads the tables of all ports at once, and fails unless they all fit.
        let mut slots = 0;
        for port in 1..=self.attributes().ports {
            slots += usize::try_from(self.query_port(port)?.gid_tbl_len).unwrap_or(0);
        }
        let mut table: Vec<sys::ibv_gid_entry> = (0..slots.max(1)).map(|_| sys::zeroed()).collect();
        let size = size_of::<sys::ibv_gid_entry>();
        // SAFETY: `table` has room for the number and size of entries that we state.
        let filled =
            unsafe { sys::_ibv_query_gid_table(self.raw(), table.as_mut_ptr(), table.len(), 0, size) };
        sys::returned(filled.min(0) as i32)
            .map_err(|errno| Error::os(format_args!("read the GID table of {}", self.name()), errno))?;
        let ours = table.iter().take(filled as usize).filter(|entry| entry.port_num == u32::from(number));
        Ok(ours.filter_map(GidEntry::from_raw).collect())
    }

    /// The `ibv_context` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_context {
        self.0.raw.as_ptr()
    }

    /// Checks that `port` describes this device.
    pub(crate) fn check_port(&self, port: &Port) -> Result<()> {
        if port.device() == self.name() {
            return Ok(());
        }
        let message = format!("cannot use {port} on {}: it is a port of another device", self.name());
        Err(Error::new(ErrorKind::InvalidInput, message))
    }

    /// Checks a count against one of this device's limits.
    pub(crate) fn check_limit(&self, what: &str, value: usize, limit: usize) -> Result<()> {
        if value <= limit {
            return Ok(());
        }
        let message = format!("cannot have {what} of {value} on {}: the limit is {limit}", self.name());
        Err(Error::new(ErrorKind::LimitExceeded, message))
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).async_fd) }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.name()).finish()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: every child holds a handle, so none is left.
        destroyed("device context", sys::minus_one(|| unsafe { sys::ibv_close_device(self.raw.as_ptr()) }));
    }
}
