//! The kernel's limit on locked memory.

use nix::libc;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// The capability that lifts the limit.
const CAP_IPC_LOCK: u32 = 14;

/// The most bytes that the process may lock, or `None` if no limit applies to the calling thread.
pub(super) fn limit() -> Option<usize> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    if limit == RLIM_INFINITY || effective_capabilities() & (1 << CAP_IPC_LOCK) != 0 {
        return None;
    }
    limit.try_into().ok()
}

/// The first 32 of the calling thread's effective capabilities, or none if the kernel will not tell.
///
/// Neither `nix` nor `libc` wraps `capget`, and a container may have no `/proc` to read them from.
fn effective_capabilities() -> u32 {
    const VERSION_3: u32 = 0x2008_0522;
    const THIS_THREAD: u32 = 0;
    let mut header = [VERSION_3, THIS_THREAD];
    // Each row has 32 capabilities of the effective, permitted and inheritable sets.
    let mut sets = [[0u32; 3]; 2];
    // SAFETY: the arrays have the layouts of the kernel's header and of the two rows that version 3 writes.
    let result = unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) };
    if result == 0 { sets[0][0] } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_capabilities_are_those_that_proc_shows() {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let shown = status.lines().find_map(|line| line.strip_prefix("CapEff:")).unwrap();
        assert_eq!(effective_capabilities(), u64::from_str_radix(shown.trim(), 16).unwrap() as u32);
    }
}
