//! The C interface: its declarations, the table of functions behind them, and C's error conventions.
//!
//! The declarations go by the names that `rdma-sys` uses. `tests/host_layout.rs` checks them against that crate and
//! against the installed headers.

mod backend;
mod constants;
mod declare;
pub(crate) mod extended;
mod functions;
#[cfg(feature = "rdma-sys")]
mod linked;
#[cfg(not(feature = "rdma-sys"))]
mod loader;
#[cfg(feature = "sim")]
pub(crate) mod sim;
mod types;

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;

pub(crate) use self::backend::*;
pub(crate) use self::constants::*;
pub(crate) use self::functions::{cm::*, verbs::*};
pub(crate) use self::types::*;

/// The vendor that the simulated device reports: "sim" in ASCII.
pub(crate) const SIMULATED_VENDOR: u32 = 0x73_696d;

pub(crate) const LINK_LAYER_ETHERNET: u8 = 2;
pub(crate) const PORT_GRH_REQUIRED: u8 = 1;

pub(crate) const OPTION_LEVEL_ID: c_int = 0;
pub(crate) const OPTION_TYPE_OF_SERVICE: c_int = 0;
pub(crate) const OPTION_REUSE_ADDRESS: c_int = 1;
pub(crate) const OPTION_ONE_FAMILY: c_int = 2;
pub(crate) const OPTION_ACK_TIMEOUT: c_int = 3;

/// Opens the connection manager's device node, whose errors librdmacm does not tell apart.
pub(crate) fn open_manager_node() -> Result<OwnedFd, Errno> {
    nix::fcntl::open("/dev/infiniband/rdma_cm", OFlag::O_RDWR | OFlag::O_CLOEXEC, Mode::empty())
}

/// A C struct for which all zeros is a valid value.
///
/// # Safety
///
/// Every field must accept zero.
pub(crate) unsafe trait Plain: Sized {}

macro_rules! plain {
    ($($name:ty),*) => {
        // SAFETY: these hold only integers, raw pointers, optional function pointers and unions of them.
        $(unsafe impl Plain for $name {})*
    };
}
plain!(ibv_ah_attr, ibv_device_attr, ibv_gid_entry, ibv_port_attr, ibv_qp_attr);
plain!(ibv_qp_init_attr, ibv_recv_wr, ibv_send_wr, ibv_srq_attr, ibv_srq_init_attr, ibv_wc);
plain!(ibv_ece, ibv_sge, rdma_conn_param, ibv_context, extended::verbs_context, extended::ibv_device_attr_ex);
plain!(extended::ibv_cq_init_attr_ex, extended::ibv_qp_init_attr_ex, extended::ibv_values_ex);
plain!(extended::ibv_parent_domain_init_attr, ibv_device, ibv_async_event, rdma_cm_id, rdma_cm_event);

/// Structs grow between rdma-core versions, so each starts from zeros and never from a literal.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn zeroed<T: Plain>() -> T {
    // SAFETY: `Plain` promises that zeros are valid.
    unsafe { MaybeUninit::zeroed().assume_init() }
}

/// A context's extended verbs, which are all `None` if it has no such table.
///
/// # Safety
///
/// The context must be open.
pub(crate) unsafe fn extended_verbs(context: *mut ibv_context) -> extended::verbs_context {
    const LEN: usize = size_of::<extended::verbs_context>();
    // SAFETY: the caller's promise. That mark says that the table's size comes just before the context, and the
    // size, which counts the context too, says how much of a table comes before that.
    unsafe {
        // With shorter pointers, the table's padding depends on its whole length.
        let is_extended = cfg!(target_pointer_width = "64") && (*context).abi_compat.addr() == usize::MAX;
        if is_extended && context.cast::<usize>().sub(1).read() >= LEN + size_of::<ibv_context>() {
            context.byte_sub(LEN).cast::<extended::verbs_context>().read()
        } else {
            zeroed()
        }
    }
}

/// Runs a call that fails with null and `errno`.
pub(crate) fn pointer<T>(call: impl FnOnce() -> *mut T) -> Result<NonNull<T>, Errno> {
    Errno::clear();
    NonNull::new(call()).ok_or_else(Errno::last)
}

/// Runs a call that fails with -1 and `errno`.
pub(crate) fn minus_one(call: impl FnOnce() -> c_int) -> Result<(), Errno> {
    Errno::clear();
    if call() == 0 { Ok(()) } else { Err(Errno::last()) }
}

/// Decodes the result of a call that returns its error number and leaves `errno` stale.
///
/// Some providers negate the number, and some return a bare -1, which names no cause.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn returned(code: c_int) -> Result<(), Errno> {
    match code {
        0 => Ok(()),
        -1 => Err(Errno::UnknownErrno),
        _ => Err(Errno::from_raw(code.wrapping_abs())),
    }
}

/// Reads a NUL-terminated text field.
pub(crate) fn text(field: &[c_char]) -> String {
    // `c_char` is signed on x86-64, and unsigned on aarch64.
    let bytes = field.iter().flat_map(|byte| byte.to_ne_bytes()).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&Vec::from_iter(bytes)).into_owned()
}

/// Calls one of the data-path operations in a context's table, as libibverbs' inline functions do.
macro_rules! operation {
    ($object:expr, $name:ident($($argument:expr),*)) => {
        // libibverbs fills every entry, with a stub if the provider has none.
        ((*(*$object).context).ops.$name.unwrap_unchecked())($object, $($argument),*)
    };
}
pub(crate) use operation;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn returned_codes_ignore_sign_and_stale_errno() {
        Errno::EAGAIN.set();
        assert_eq!(returned(0), Ok(()));
        assert_eq!(returned(12), Err(Errno::ENOMEM));
        assert_eq!(returned(-12), Err(Errno::ENOMEM));
        assert_eq!(returned(-1), Err(Errno::UnknownErrno));
    }

    #[test]
    fn a_null_result_never_reports_a_stale_errno() {
        Errno::EAGAIN.set();
        assert_eq!(pointer(std::ptr::null_mut::<u8>), Err(Errno::UnknownErrno));
    }
}
