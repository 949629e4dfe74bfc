//! Access rights.

use crate::device::{DeviceAttributes, ExtendedAttributes};

bitflags::bitflags! {
    /// What may be done to memory, or through a queue pair.
    ///
    /// A peer needs a right on both the queue pair and the memory.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[doc(alias = "ibv_access_flags")]
    pub struct Access: u32 {
        /// The local device may write. The safe calls add this wherever it is needed.
        const LOCAL_WRITE = 1;
        /// A peer may WRITE.
        const REMOTE_WRITE = 1 << 1;
        /// A peer may READ.
        const REMOTE_READ = 1 << 2;
        /// A peer may compare-and-swap and fetch-and-add.
        const REMOTE_ATOMIC = 1 << 3;
        /// Memory windows may be bound to it.
        const BIND_WINDOW = 1 << 4;
        /// Pages are faulted in on use instead of being pinned.
        const ON_DEMAND = 1 << 6;
        /// A peer may [flush](crate::Request::flush) to global visibility. Few devices have this right.
        const FLUSH_GLOBAL = 1 << 8;
        /// A peer may flush to persistence. Of memory, only the persistent kind can have this right.
        const FLUSH_PERSISTENT = 1 << 9;
        /// The device may reorder its writes, even two to one place. Only a completion then proves that they have landed.
        /// It is ignored where it is not supported.
        const RELAXED_ORDERING = 1 << 20;
    }
}

impl Access {
    /// The rights to WRITE, to READ and to use atomics. It leaves out the rights to flush, which few devices have.
    pub const REMOTE: Self = Self::REMOTE_WRITE.union(Self::REMOTE_READ).union(Self::REMOTE_ATOMIC);

    /// Every right that a peer can have.
    pub(crate) const OF_PEERS: Self = Self::REMOTE.union(Self::FLUSH_GLOBAL).union(Self::FLUSH_PERSISTENT);

    /// Whether it has a right to flush that the device lacks.
    pub(crate) fn flushes_beyond(self, device: &ExtendedAttributes) -> bool {
        (self.contains(Self::FLUSH_GLOBAL) && !device.global_flushes)
            || (self.contains(Self::FLUSH_PERSISTENT) && !device.persistent_flushes)
    }

    /// The flags to register with: unknown bits removed, and local write added where verbs need it.
    pub(crate) fn for_registration(self) -> Self {
        let mut access = self & Self::all();
        if access.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC | Self::BIND_WINDOW) {
            access |= Self::LOCAL_WRITE;
        }
        access
    }

    /// Without the right to atomics if the device has none, since it would refuse the rest with it.
    pub(crate) fn within(self, device: &DeviceAttributes) -> Self {
        if device.atomics { self } else { self.difference(Self::REMOTE_ATOMIC) }
    }
}
