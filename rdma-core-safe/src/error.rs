//! The error type, and the one convention for getting a value back from a failed call.

mod device_name;
mod facts;

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use nix::errno::Errno;

pub(crate) use self::device_name::DeviceName;
use crate::status::{Operation, Status};

/// A result whose error is this library's [`Error`] by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// libibverbs or librdmacm is missing or too old. A build with the `rdma-sys` feature does not start then.
    NoLibrary,
    /// There is no such device, or none with an active port.
    NoDevice,
    /// The device was removed, or failed for good.
    DeviceRemoved,
    /// The device, or this library, cannot do that.
    Unsupported,
    /// An argument is wrong.
    InvalidInput,
    /// The object is in the wrong state for that.
    InvalidState,
    /// A size or count is above a limit, which the message names.
    LimitExceeded,
    /// Memory, locked memory or file descriptors ran out.
    OutOfResources,
    /// The system or the peer denied access.
    PermissionDenied,
    /// The queue has no room until some requests complete.
    QueueFull,
    /// The peer had no receive posted, and the retries ran out.
    ReceiverNotReady,
    /// The address is already bound.
    AddressInUse,
    /// No RDMA device has that local address.
    AddressNotAvailable,
    /// The peer cannot be reached, or has stopped answering.
    Unreachable,
    /// Nobody listens at that address.
    Refused,
    /// The peer rejected the connection; see [`Error::rejection`].
    Rejected,
    /// A deadline passed.
    TimedOut,
    /// The peer has gone. A raw connection cannot tell whether it closed in good order or died.
    Disconnected,
    /// We closed the connection, or the peer of a managed one closed it in good order.
    Closed,
    /// The request was flushed or cancelled, because its queue pair went to ERR or RESET.
    Cancelled,
    /// The lease on remote memory has ended.
    Expired,
    /// The peer sent something that breaks the protocol.
    Protocol,
    /// Anything else. Later versions may give such an error a kind of its own.
    Other,
}

/// A failure, whose message names the step, the object, the cause and, where there is one, the remedy.
///
/// A program can also ask for its [`status`](Self::status), [`vendor_code`](Self::vendor_code),
/// [`raw_os_error`](Self::raw_os_error), [`device`](Self::device) and [`peer`](Self::peer).
/// Errors on the data path allocate nothing.
#[derive(Clone, thiserror::Error)]
pub struct Error {
    kind: ErrorKind,
    device: DeviceName,
    posted: u32,
    ended_connection: bool,
    detail: Detail,
}

// Every result on the data path has room for an error.
const _: () = assert!(size_of::<Error>() <= 40);

/// Stands for no count in `Error::posted`. No queue is that deep.
const NOT_A_BATCH: u32 = u32::MAX;

/// The peer's address. Each variant of `Detail` that has room holds one, since a field of `Error` would enlarge it.
type Peer = Option<Arc<SocketAddr>>;

#[derive(Clone, Debug, thiserror::Error)]
enum Detail {
    #[error("{message}")]
    Fixed { message: &'static str, peer: Peer },
    #[error("{message}")]
    Text { message: Arc<str>, errno: Errno, peer: Peer },
    #[error("{what} is {value}, but the limit is {limit}")]
    Limit { what: &'static &'static str, value: u64, limit: u64 },
    #[error("cannot {step} {number:#x}: {}", explain(*errno).1)]
    DataPath { step: &'static &'static str, number: u32, errno: Errno, peer: Peer },
    #[error("{operation} on QP {queue_pair:#x} failed: {status}{}", hint(*operation, *status))]
    Work { operation: Operation, status: Status, queue_pair: u32, vendor_code: u32, peer: Peer },
    #[error("{}", rejection.0)]
    Rejected { rejection: Arc<(String, Vec<u8>)>, peer: Peer },
}

impl Error {
    #[inline]
    const fn of(kind: ErrorKind, detail: Detail) -> Self {
        Self { kind, device: DeviceName::NONE, posted: NOT_A_BATCH, ended_connection: false, detail }
    }

    /// Makes an error, for layers built on this library.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self::of(
            kind,
            Detail::Text { message: message.to_string().into(), errno: Errno::UnknownErrno, peer: None },
        )
    }

    /// Makes an error without allocating.
    #[inline]
    pub const fn from_static(kind: ErrorKind, message: &'static str) -> Self {
        Self::of(kind, Detail::Fixed { message, peer: None })
    }

    /// The category, to match on.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The device's status, if a work request failed.
    ///
    /// For a flushed request this is the status of the failure that caused the flush, if one was seen.
    pub fn status(&self) -> Option<Status> {
        match self.detail {
            Detail::Work { status, .. } => Some(status),
            _ => None,
        }
    }

    /// The private data with which the peer rejected a connection, padded with zeros.
    pub fn rejection(&self) -> Option<&[u8]> {
        match &self.detail {
            Detail::Rejected { rejection, .. } => Some(&rejection.1),
            _ => None,
        }
    }

    /// A control-path call failed: "cannot `step`: cause".
    #[cold]
    pub(crate) fn os(step: impl fmt::Display, errno: Errno) -> Self {
        let (kind, cause) = explain(errno);
        Self::new(kind, format_args!("cannot {step}: {cause}")).caused_by(errno)
    }

    /// As [`os`](Self::os), for a call that pins memory: a registration, or the creation of a queue.
    #[cold]
    pub(crate) fn pinning(step: impl fmt::Display, errno: Errno, limit: Option<usize>) -> Self {
        match (errno, limit) {
            // The kernel says EPERM when the limit is 0.
            (Errno::ENOMEM | Errno::EPERM, Some(limit)) => Self::new(
                ErrorKind::OutOfResources,
                format_args!(
                    "cannot {step}: the locked-memory limit is {}; raise it with `ulimit -l` or LimitMEMLOCK={}",
                    Size(limit as u64),
                    pinned().map(|size| format!(" (this process has {size} pinned already)")).unwrap_or_default()
                ),
            ).caused_by(errno),
            _ => Self::os(step, errno),
        }
    }

    /// A data-path call failed on the object with this number.
    #[cold]
    pub(crate) fn data_path(step: &'static &'static str, number: u32, errno: Errno) -> Self {
        Self::of(explain(errno).0, Detail::DataPath { step, number, errno, peer: None })
    }

    #[cold]
    pub(crate) fn limit(what: &'static &'static str, value: u64, limit: u64) -> Self {
        Self::of(ErrorKind::LimitExceeded, Detail::Limit { what, value, limit })
    }

    #[cold]
    pub(crate) fn invalid(message: &'static str) -> Self {
        Self::from_static(ErrorKind::InvalidInput, message)
    }

    #[cold]
    pub(crate) fn work(operation: Operation, status: Status, vendor_code: u32, queue_pair: u32) -> Self {
        let kind = match status {
            Status::Flushed | Status::Cancelled => ErrorKind::Cancelled,
            Status::RetriesExceeded | Status::ResponseTimeout => ErrorKind::Unreachable,
            Status::ReceiverNotReady => ErrorKind::ReceiverNotReady,
            Status::RemoteAccess | Status::RemoteInvalidRequest | Status::LocalAccess => {
                ErrorKind::PermissionDenied
            }
            _ if is_too_long(operation, status) => ErrorKind::LimitExceeded,
            Status::BadResponse => ErrorKind::Protocol,
            Status::Fatal => ErrorKind::DeviceRemoved,
            _ => ErrorKind::Other,
        };
        Self::of(kind, Detail::Work { operation, status, queue_pair, vendor_code, peer: None })
    }

    pub(crate) fn rejected(message: String, data: Vec<u8>) -> Self {
        Self::of(ErrorKind::Rejected, Detail::Rejected { rejection: Arc::new((message, data)), peer: None })
    }
}

/// Soft-RoCE reports a message that overflows its receive as an invalid request.
fn is_too_long(operation: Operation, status: Status) -> bool {
    status == Status::LocalLength || (operation, status) == (Operation::Receive, Status::LocalOperation)
}

fn hint(operation: Operation, status: Status) -> &'static str {
    match is_too_long(operation, status) && status != Status::LocalLength {
        true => "; the message may be longer than the receive buffer, so post larger receives",
        false => "",
    }
}

/// The kind of an error number, and its cause and remedy in words.
fn explain(errno: Errno) -> (ErrorKind, &'static str) {
    use ErrorKind::*;
    match errno {
        Errno::EMFILE | Errno::ENFILE => {
            (OutOfResources, "too many open files; raise the limit with `ulimit -n` or LimitNOFILE=")
        }
        Errno::ENOMEM | Errno::ENOSPC => (OutOfResources, "the device or the kernel is out of memory"),
        Errno::EAGAIN => (OutOfResources, "a limit on RDMA objects was reached; see the cgroup's `rdma.max`"),
        Errno::EOPNOTSUPP | Errno::ENOSYS | Errno::EPROTONOSUPPORT | Errno::EAFNOSUPPORT => {
            (Unsupported, "unsupported by this device or kernel")
        }
        Errno::EPERM | Errno::EACCES => (PermissionDenied, errno.desc()),
        Errno::EINVAL | Errno::EFAULT => (InvalidInput, errno.desc()),
        Errno::EBUSY => (InvalidState, "it is still in use"),
        Errno::ENODEV | Errno::ENXIO => (NoDevice, "no such device; run rdma-doctor"),
        Errno::EIO | Errno::ENETRESET => (DeviceRemoved, "the device failed or was removed"),
        Errno::EADDRINUSE => (AddressInUse, "the address is in use"),
        Errno::EADDRNOTAVAIL => (AddressNotAvailable, errno.desc()),
        Errno::ENETUNREACH | Errno::EHOSTUNREACH | Errno::ENETDOWN | Errno::ETIMEDOUT => {
            (Unreachable, "the address is unreachable; check the route, the link and the choice of GID")
        }
        Errno::UnknownErrno => (Other, "the provider gave no cause"),
        _ => (Other, errno.desc()),
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.detail, f)?;
        match (self.device(), &self.detail) {
            (Some(device), Detail::Text { message, .. }) if message.contains(device) => Ok(()),
            (Some(device), _) => write!(f, " (on {device})"),
            (None, _) => Ok(()),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind {
            ErrorKind::NoDevice | ErrorKind::NoLibrary => Io::NotFound,
            ErrorKind::DeviceRemoved => Io::NetworkDown,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::InvalidInput | ErrorKind::LimitExceeded => Io::InvalidInput,
            ErrorKind::OutOfResources => Io::OutOfMemory,
            ErrorKind::PermissionDenied | ErrorKind::Expired => Io::PermissionDenied,
            ErrorKind::QueueFull => Io::WouldBlock,
            ErrorKind::AddressInUse => Io::AddrInUse,
            ErrorKind::AddressNotAvailable => Io::AddrNotAvailable,
            ErrorKind::Unreachable => Io::HostUnreachable,
            ErrorKind::Refused | ErrorKind::Rejected => Io::ConnectionRefused,
            ErrorKind::TimedOut | ErrorKind::ReceiverNotReady => Io::TimedOut,
            ErrorKind::Disconnected => Io::ConnectionReset,
            ErrorKind::Closed => Io::BrokenPipe,
            ErrorKind::Cancelled => Io::ConnectionAborted,
            ErrorKind::Protocol => Io::InvalidData,
            ErrorKind::InvalidState | ErrorKind::Other => Io::Other,
        };
        Self::new(kind, error)
    }
}

/// The error of a call that took something by value, with that value.
///
/// `?` turns it into an [`Error`] or an [`io::Error`], and drops the value.
///
/// ```
/// # use rdma_core_safe::*;
/// # let domain = ProtectionDomain::new(&Context::open()?)?;
/// let shared = BufferPool::new(&domain).copy_from(b"kept")?.freeze();
/// let other = shared.clone();
/// let (error, shared) = shared.thaw().unwrap_err().into_parts();
/// assert_eq!(error.kind(), ErrorKind::InvalidState);
///
/// drop(other);
/// assert_eq!(&shared.thaw()?[..], b"kept");
/// # Ok::<(), Error>(())
/// ```
pub struct Failed<T> {
    error: Error,
    value: T,
}

impl<T> Failed<T> {
    /// Pairs an error with the value to give back.
    pub fn new(error: Error, value: T) -> Self {
        Self { error, value }
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The error's category.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind
    }

    /// The error, and the value that the call took.
    pub fn into_parts(self) -> (Error, T) {
        (self.error, self.value)
    }

    #[cold]
    pub(crate) fn with_posted(self, count: usize) -> Self {
        Self { error: self.error.with_posted(count), ..self }
    }
}

impl<T> fmt::Debug for Failed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> fmt::Display for Failed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Failed<T> {}

impl<T> From<Failed<T>> for Error {
    fn from(failed: Failed<T>) -> Self {
        failed.error
    }
}

impl<T> From<Failed<T>> for io::Error {
    fn from(failed: Failed<T>) -> Self {
        failed.error.into()
    }
}

/// Logs a failed destroy call, and tells whether the object is gone.
pub(crate) fn destroyed(object: &str, result: Result<(), Errno>) -> bool {
    if let Err(errno) = result {
        log_leak(format_args!("cannot destroy a {object}: {errno}"));
    }
    result.is_ok()
}

/// Never unwinds: a subscriber's panic would drop the very memory that the caller is about to leak.
#[cold]
pub(crate) fn log_leak(cause: fmt::Arguments<'_>) {
    let log = std::panic::AssertUnwindSafe(|| tracing::error!("{cause}; it is leaked"));
    std::mem::forget(std::panic::catch_unwind(log));
}

/// What counts against the process's locked-memory limit now, if that is known and is not zero.
fn pinned() -> Option<Size> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?;
    let kib: u64 = line.split_whitespace().next()?.parse().ok()?;
    (kib > 0).then_some(Size(kib << 10))
}

/// A byte count as people write it, when it is a whole number of units.
pub(crate) struct Size(pub(crate) u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.iter().find(|(shift, _)| self.0 != 0 && self.0.trailing_zeros() >= *shift) {
            Some((shift, unit)) => write!(f, "{} {unit}", self.0 >> shift),
            None => write!(f, "{} bytes", self.0),
        }
    }
}
