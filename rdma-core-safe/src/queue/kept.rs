//! What a posted request keeps alive, besides a buffer of its own.

use crate::address::Destination;
use crate::memory::{Leftover, PendingBind, Region, SharedBuffer};

#[derive(Default)]
pub(crate) struct Kept {
    pub(crate) shared: Option<SharedBuffer>,
    pub(crate) destination: Option<Destination>,
    pub(super) region: Option<HeldRegion>,
    pub(crate) bind: PendingBind,
    /// For a chain with one completion: how many requests follow its first, and how many of their places
    /// hold further regions.
    pub(super) followers: u32,
    pub(super) further_regions: u32,
    /// For such a chain that has failed: how many of its requests had succeeded.
    pub(super) moved: u8,
}

impl Kept {
    /// Lets go of it all. The caller may hold a lock, so what it was the last to hold is left over.
    pub(super) fn release(self, succeeded: bool, leftovers: &mut Vec<Leftover>) {
        leftovers.extend(self.shared.and_then(SharedBuffer::recycle));
        leftovers.extend(self.destination.and_then(Destination::recycle));
        leftovers.extend(self.region.and_then(HeldRegion::recycle));
        leftovers.extend(self.bind.finish(succeeded));
    }
}

/// A region, held by the last of the requests in a row that use it.
///
/// Sends finish in order, so one clone that lasts until the last of them covers them all. A transfer of
/// thousands of pages thus touches the region's reference count twice.
pub(super) struct HeldRegion {
    pub(super) region: Region,
    /// The id of the first request that it covers.
    pub(super) first: u64,
}

impl HeldRegion {
    pub(super) fn recycle(self) -> Option<Leftover> {
        self.region.recycle()
    }
}
