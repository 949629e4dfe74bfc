//! A device's name, which an administrator can change while libibverbs still has the old one.

use std::fs;

use crate::error::DeviceName;
use crate::sys;

/// The name that it has now.
///
/// # Safety
///
/// The device is alive.
pub(crate) unsafe fn current(device: *const sys::ibv_device) -> String {
    // SAFETY: the caller's promise, and these fields never change.
    let (listed, directory) = unsafe { (&(*device).name, sys::text(&(*device).dev_path)) };
    // A device that was removed has no such file, and nor has a simulated one.
    fs::read_to_string(directory + "/ibdev").map_or_else(|_| sys::text(listed), |name| name.trim_end().into())
}

/// The name under which libibverbs first listed it, which all of its contexts and ids have in common.
///
/// # Safety
///
/// The device is alive.
pub(crate) unsafe fn listed(device: *const sys::ibv_device) -> DeviceName {
    // SAFETY: the caller's promise, and this field never changes.
    DeviceName::new(&sys::text(unsafe { &(*device).name }))
}
