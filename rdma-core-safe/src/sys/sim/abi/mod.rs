//! The simulated device's C functions, which stand in the library's table and in each context's.
//!
//! Each has the contract of the function of rdma-core whose name it bears, and reports failure in the same way. The
//! `SAFETY` notes here call that **C's contract**: every handle is live and came from these functions, and every
//! other pointer is valid for what the function does with it.

mod devices;
mod manager;
mod memory;
mod object;
mod posting;
mod queues;

use std::ffi::c_int;
use std::ptr;

use nix::errno::Errno;

pub(crate) use self::{devices::*, manager::*, memory::*, queues::*};
use super::devices::{MAX_MESSAGE_LEN, MAX_READS};

const MAX_DEPTH: u32 = 1 << 15;
const MAX_COMPLETIONS: c_int = (1 << 16) - 1;
const MAX_SEGMENTS: u32 = 32;
const MAX_INLINE_LEN: u32 = 512;
const VECTORS: c_int = 4;

/// Fails with null and `errno`.
fn or_null<T>(result: Result<*mut T, Errno>) -> *mut T {
    result.inspect_err(|errno| errno.set()).unwrap_or(ptr::null_mut())
}

/// Fails with -1 and `errno`.
fn or_minus_one(result: Result<(), Errno>) -> c_int {
    result.inspect_err(|errno| errno.set()).map_or(-1, |()| 0)
}

/// Fails with the error number.
fn or_number(result: Result<(), Errno>) -> c_int {
    result.err().map_or(0, |errno| errno as c_int)
}

/// Refuses a call unless its arguments are valid.
fn require(is_valid: bool) -> Result<(), Errno> {
    if is_valid { Ok(()) } else { Err(Errno::EINVAL) }
}
