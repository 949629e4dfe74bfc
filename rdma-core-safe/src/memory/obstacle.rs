//! What this process has mapped, to explain why the kernel would not pin it.

use super::access::Access;

/// What keeps `len` bytes at `start` from being registered with `access`, if a mapping does.
#[cold]
pub(super) fn find(start: usize, len: usize, access: Access) -> Option<String> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let mut next = start;
    let end = start.saturating_add(len);
    // Newer kernels can pin a shared read-only mapping, so one is blamed only if nothing else is wrong.
    let mut shared_read_only = None;
    for line in String::from_utf8_lossy(&maps).lines() {
        let (range, rest) = line.split_once(' ')?;
        let (low, high) = range.split_once('-')?;
        let low = usize::from_str_radix(low, 16).ok()?;
        let high = usize::from_str_radix(high, 16).ok()?;
        if next >= end || next < low {
            break;
        }
        if next >= high {
            continue;
        }
        if !rest.starts_with('r') {
            return Some(format!(
                "the mapping at {low:#x} is not readable, which any access needs; use PROT_READ"
            ));
        }
        if !rest.starts_with("rw") && access.contains(Access::LOCAL_WRITE) {
            return Some(format!(
                "the mapping at {low:#x} is read-only, but the access includes LOCAL_WRITE; \
                 map it with PROT_WRITE, or ask for no right to write"
            ));
        }
        if rest.starts_with("r--s") {
            shared_read_only.get_or_insert(low);
        }
        next = high;
    }
    if next < end {
        return Some(format!("nothing is mapped at {next:#x}"));
    }
    shared_read_only.map(|low| {
        format!(
            "the mapping at {low:#x} is shared and read-only, which Linux cannot pin before 6.2; \
             let the file be written, and ask for LOCAL_WRITE"
        )
    })
}
