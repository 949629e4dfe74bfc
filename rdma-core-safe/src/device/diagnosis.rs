//! Why a machine has no usable device.

use std::fmt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

use crate::error::{Error, ErrorKind, Result};
use crate::sys;

/// Makes sure that the functions of `library` can be called, on the way to `step`.
pub(crate) fn require(library: sys::Library, step: &str) -> Result<()> {
    match sys::load(library) {
        Ok(()) => Ok(()),
        Err(sys::Unavailable::Setting(cause)) => {
            Err(Error::new(ErrorKind::InvalidInput, format_args!("cannot {step}: {cause}")))
        }
        Err(sys::Unavailable::Missing(cause)) => {
            check_free_descriptor(step)?;
            let message = format_args!("cannot {step}: {cause}; {}", SetupProblem::NoLibrary.remedy());
            Err(Error::new(ErrorKind::NoLibrary, message))
        }
    }
}

/// The error for a list with no devices.
pub(super) fn no_devices() -> Error {
    if sys::is_simulated() {
        let message =
            "cannot open an RDMA device: this simulated host has no NIC; add one with `Host::add_nic`";
        return Error::from_static(ErrorKind::NoDevice, message);
    }
    let error = SetupProblem::behind_empty_list(Path::new("/")).to_error();
    if cfg!(feature = "sim") {
        return Error::new(error.kind(), format_args!("{error}; or simulate one with RDMA_SIM=1"));
    }
    error
}

/// Without a free descriptor, the library, the kernel's support and the devices all seem to be missing.
pub(super) fn check_free_descriptor(step: &str) -> Result<()> {
    match open("/", OFlag::O_CLOEXEC, Mode::empty()) {
        Err(errno @ (Errno::EMFILE | Errno::ENFILE)) => Err(Error::os(step, errno)),
        _ => Ok(()),
    }
}

/// What stands between a program and a usable device. See [`diagnose`](crate::diagnose).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SetupProblem {
    /// The kernel has no user-space RDMA interface loaded.
    NoKernelSupport,
    /// The kernel has no RDMA device.
    NoDevice,
    /// The kernel has a device, but `/dev/infiniband` has no node for it, as in a container.
    NoDeviceNodes,
    /// The kernel has a device, but libibverbs has no provider library for it.
    NoProvider,
    /// The device nodes may not be opened.
    NoPermission,
    /// No port is active.
    PortDown,
    /// libibverbs is missing or too old. A build with the `rdma-sys` feature does not start without it.
    NoLibrary,
    /// Every device is of a kind on which this library makes no queue pairs, as EFA and usNIC are.
    UnsupportedDevice,
}

impl SetupProblem {
    /// What to do about it, with the commands.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::NoKernelSupport => {
                "load it with `modprobe ib_uverbs`; without RDMA hardware, add Soft-RoCE with \
                 `modprobe rdma_rxe && rdma link add rxe0 type rxe netdev eth0` (cloud kernels may lack it)"
            }
            Self::NoDevice => {
                "load the adapter's driver, such as `modprobe mlx5_ib`, or add Soft-RoCE with \
                 `modprobe rdma_rxe && rdma link add rxe0 type rxe netdev eth0`"
            }
            Self::NoDeviceNodes => {
                "mount /dev/infiniband; in a container, pass `--device /dev/infiniband --ulimit memlock=-1`"
            }
            Self::NoProvider => "install it with `apt install ibverbs-providers` or `dnf install libibverbs`",
            Self::NoPermission => {
                "install rdma-core's udev rules, or run `chmod a+rw /dev/infiniband/uverbs*`"
            }
            Self::PortDown => {
                "see `rdma link`; bring the interface up with `ip link set eth0 up` and check the \
                 cable, or on InfiniBand start a subnet manager with `opensm`"
            }
            Self::UnsupportedDevice => "use an InfiniBand, RoCE or iWARP device; for EFA, use libfabric",
            Self::NoLibrary => {
                "install rdma-core 35 or newer with `apt install libibverbs1 librdmacm1 ibverbs-providers` \
                 or `dnf install libibverbs librdmacm`"
            }
        }
    }

    /// Why libibverbs lists no device, going by the kernel's files under `root`.
    pub(crate) fn behind_empty_list(root: &Path) -> Self {
        let holds = |folder: &str, prefix: &str| {
            let mut entries = root.join(folder).read_dir().into_iter().flatten().flatten();
            entries.any(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        };
        if !root.join("sys/class/infiniband_verbs").exists() {
            Self::NoKernelSupport
        } else if !holds("sys/class/infiniband", "") {
            Self::NoDevice
        } else if !holds("dev/infiniband", "uverbs") {
            Self::NoDeviceNodes
        } else {
            Self::NoProvider
        }
    }

    pub(crate) fn to_error(self) -> Error {
        let message = format_args!("cannot open an RDMA device: {self}; {}", self.remedy());
        Error::new(ErrorKind::NoDevice, message)
    }
}

impl fmt::Display for SetupProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoKernelSupport => "the kernel has no RDMA support loaded",
            Self::NoDevice => "the kernel has no RDMA device",
            Self::NoDeviceNodes => "the kernel has a device, but its device nodes are missing",
            Self::NoProvider => "the kernel has a device, but no provider library is installed for it",
            Self::NoPermission => "this user may not open the device nodes",
            Self::PortDown => "every port is down",
            Self::NoLibrary => "libibverbs is missing or too old",
            Self::UnsupportedDevice => "the only devices are EFA or usNIC, which this library cannot use",
        })
    }
}
