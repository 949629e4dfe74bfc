//! A device's name, which an administrator can change while libibverbs still has the old one.

use std::fs;

use crate::error::DeviceName;
use crate::sys;

/// The name that it has now.
pub(crate) fn current(device: &sys::ibv_device) -> String {
    // A device that was removed has no such file, and nor has a simulated one.
    fs::read_to_string(sys::text(&device.dev_path) + "/ibdev")
        .map_or_else(|_| sys::text(&device.name), |name| name.trim_end().into())
}

/// The name under which libibverbs first listed it, which all of its contexts and ids have in common.
pub(crate) fn listed(device: &sys::ibv_device) -> DeviceName {
    DeviceName::new(&sys::text(&device.name))
}
