//! Registered memory: local buffers, their pool, the program's own regions, and memory that peers may reach.

mod access;
mod address;
mod aliases;
mod backing;
mod buffer;
mod cache;
mod cells;
mod exposed;
mod free_lists;
mod locked_memory;
mod mapping;
mod mappings;
mod pool;
mod range;
mod refusal;
mod region;
mod registration;
mod remote;
mod rights;
mod sink;
mod slab;
mod window;

pub use access::Access;
pub use aliases::Alias;
pub(crate) use buffer::Header;
pub use buffer::{Buffer, SharedBuffer, Tether, Watch};
pub use exposed::Exposed;
pub use free_lists::PoolStats;
pub(crate) use locked_memory::with_locked_memory;
pub use pool::{BufferPool, BufferPoolBuilder};
pub use region::{Region, Span};
pub use registration::{LocalKey, MemoryRegion, is_fork_protected, protect_from_fork};
pub use remote::{RemoteKey, RemoteRegion};
pub(crate) use rights::Claim;
pub(crate) use sink::Sink;
pub use window::{MemoryWindow, WindowKind};
pub(crate) use window::{OwnedWindow, PendingBind};

/// Something whose drop deregisters memory, calls the kernel or runs the program's own code. Drop it
/// under no lock, on a thread that may block.
pub struct Leftover {
    _contents: Box<dyn Send>,
}

impl Leftover {
    #[cold]
    pub(crate) fn new(contents: impl Send + 'static) -> Self {
        Self { _contents: Box::new(contents) }
    }
}

impl std::fmt::Debug for Leftover {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Leftover").finish_non_exhaustive()
    }
}
