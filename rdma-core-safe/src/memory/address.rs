//! The addresses by which peers know registrations.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::access::Access;
use crate::device::ProtectionDomain;

/// The address to register `len` bytes at. If peers can reach them, no earlier registration has had it.
///
/// A device may hand out a revoked key again at once, and an allocator the memory that was freed last. At its real
/// address, the next registration would then answer to the revoked descriptor.
pub(super) fn choose(domain: &ProtectionDomain, real: u64, len: usize, access: Access) -> u64 {
    /// The address keeps the low 31 bits of the real one, since mlx4 takes those for an offset in its largest pages.
    const UNIT: u64 = 1 << 31;
    /// The ranges go round a space of 2⁶³ bytes, so one comes up again after two billion registrations.
    static NEXT: LazyLock<AtomicU64> = LazyLock::new(|| fastrand::u64(..).into());

    let quirks = domain.context().quirks();
    let translates = match access.contains(Access::ON_DEMAND) {
        true => quirks.translates_paged_addresses,
        false => !quirks.needs_real_addresses,
    };
    if !translates || !access.intersects(Access::OF_PEERS | Access::BIND_WINDOW) {
        return real;
    }
    let slot = NEXT.fetch_add(len as u64 / UNIT + 2, Relaxed) % (1 << 32);
    slot * UNIT + real % UNIT
}
