//! Why a registration was refused, and what to do about it. The kernel gives only an error number.

use std::ops::Range;

use nix::errno::Errno;

use super::access::Access;
use super::mappings;
use crate::device::Context;
use crate::error::{Error, ErrorKind, Size};

const FOR_A_GPU: &str = "if it is a GPU's memory, load the vendor's peer-memory module, such as nvidia-peermem, or register \
                         it with `Region::from_dma_buf`";

/// `start` is the memory's address, or `None` for a dma-buf.
#[cold]
pub(super) fn explain(
    context: &Context,
    start: Option<usize>,
    len: usize,
    access: Access,
    errno: Errno,
) -> Error {
    use ErrorKind::{InvalidInput, LimitExceeded, OutOfResources, Unsupported};
    let is_paged = access.contains(Access::ON_DEMAND);
    let manner = match start {
        None => " of a dma-buf",
        Some(_) if is_paged => " with on-demand paging",
        Some(_) => "",
    };
    let step = format!("register {}{manner} on {}", Size(len as u64), context.name());
    let range = start.map(|start| start..start.saturating_add(len));
    let largest = context.attributes().max_region_len;
    let lock_limit = context.locked_memory_limit();
    let is_absent =
        matches!(errno, Errno::EOPNOTSUPP | Errno::EPROTONOSUPPORT | Errno::ENOSYS | Errno::ENOTTY);
    let because = |kind, cause: &str| Error::new(kind, format_args!("cannot {step}: {cause}"));
    let error = match (errno, range) {
        (Errno::ENOMEM | Errno::EINVAL, _) if len as u64 > largest => because(
            LimitExceeded,
            &format!(
                "the device's largest registration is {}; register it in parts, as rails do",
                Size(largest)
            ),
        ),
        (Errno::ENOMEM | Errno::EPERM, Some(_)) if lock_limit.is_some() && !is_paged => {
            Error::pinning(&step, errno, lock_limit)
        }
        (Errno::ENOMEM | Errno::ENOSPC, _) => because(
            OutOfResources,
            "the kernel is out of memory, or the device of room to map it; deregister some, register it in parts, or use huge pages",
        ),
        (_, None) if is_absent => because(
            Unsupported,
            "unsupported by this device or kernel, which must be Linux 5.12 or later; load the GPU's peer-memory module, and \
             use `Region::from_raw`",
        ),
        (Errno::EINVAL | Errno::EBADF, None) => because(
            InvalidInput,
            "the descriptor is no dma-buf, the range is beyond its end, or its driver cannot share it with this device; check \
             how it was exported",
        ),
        // Older kernels say EINVAL when the device has no on-demand paging.
        (_, Some(_)) if is_paged && (is_absent || errno == Errno::EINVAL) => because(
            Unsupported,
            "unsupported by this device or kernel; leave out ON_DEMAND, which pins the memory instead",
        ),
        (Errno::EINVAL, _) if access.contains(Access::FLUSH_PERSISTENT) => because(
            InvalidInput,
            "only persistent memory can be flushed to persistence; leave out FLUSH_PERSISTENT",
        ),
        (Errno::EFAULT | Errno::EINVAL | Errno::EOPNOTSUPP, Some(range)) => {
            let kind = if is_absent { Unsupported } else { InvalidInput };
            let unknown =
                || format!("the driver says \"{}\"; check the rights, and see `dmesg`", errno.desc());
            because(kind, &obstacle(range, access, errno).unwrap_or_else(unknown))
        }
        (Errno::EPERM | Errno::EACCES, _) => because(
            ErrorKind::PermissionDenied,
            "permission denied; check `ulimit -l`, and the container's or security module's rules",
        ),
        _ => Error::os(&step, errno),
    };
    error.caused_by(errno).with_device(context)
}

/// What keeps `range` from being registered with `access`, if a mapping does.
fn obstacle(range: Range<usize>, access: Access, errno: Errno) -> Option<String> {
    let writes = access.contains(Access::LOCAL_WRITE);
    let mut next = range.start;
    // Whether the kernel can pin a file's pages depends on its version, so one is blamed only if nothing else is wrong.
    let mut file = None;
    for area in mappings::overlapping(&range)? {
        let low = area.range.start;
        let permissions = &area.permissions;
        if next < low {
            break;
        }
        if !permissions.starts_with('r') {
            // That is also how a CUDA pointer shows.
            return Some(format!(
                "the mapping at {low:#x} is not readable by the CPU; {FOR_A_GPU}, and otherwise map it with PROT_READ"
            ));
        }
        if area.is_of_device {
            return Some(format!(
                "the mapping at {low:#x} is a device's, and has no pages to pin; {FOR_A_GPU}"
            ));
        }
        if writes && !permissions.starts_with("rw") {
            return Some(format!(
                "the mapping at {low:#x} is read-only, but the access includes LOCAL_WRITE; \
                 map it with PROT_WRITE, or ask for no right to write"
            ));
        }
        if area.has_file && permissions.ends_with('s') {
            file.get_or_insert((low, permissions.starts_with("rw")));
        }
        next = area.range.end;
    }
    if next < range.end {
        return Some(format!(
            "nothing is mapped at {next:#x}; check the pointer and the length, and {FOR_A_GPU}"
        ));
    }
    match (errno, file) {
        (Errno::EINVAL, _) => mappings::in_whole_huge_pages(&range).map(|_| {
            "fork protection cannot cover a part of a huge page; set RDMAV_HUGEPAGES_SAFE=1, or register whole pages".into()
        }),
        (Errno::EFAULT, Some((low, false))) => Some(format!(
            "the mapping at {low:#x} is shared and read-only, which Linux cannot pin before 6.2; \
             let the file be written, and ask for LOCAL_WRITE"
        )),
        (_, Some((low, _))) => Some(format!(
            "Linux cannot pin the pages of the file at {low:#x}, because they are beyond its end or its file system writes \
             them back; use a memfd, tmpfs or hugetlbfs, ask for no right to write, or use ON_DEMAND"
        )),
        _ => None,
    }
}
