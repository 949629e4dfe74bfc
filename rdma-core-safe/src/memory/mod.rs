//! Registered memory: local buffers, their pool, and memory that peers may reach.

mod access;
mod buffer;
mod exposed;
mod pool;
mod region;
mod remote;
mod shelves;
mod slab;
mod window;

pub use access::Access;
pub(crate) use buffer::Header;
pub use buffer::{Buffer, SharedBuffer};
pub use exposed::Exposed;
pub use pool::{BufferPool, BufferPoolBuilder};
pub use region::{LocalKey, MemoryRegion, is_fork_protected, protect_from_fork};
pub use remote::{RemoteKey, RemoteRegion};
pub use window::{MemoryWindow, WindowKind};
pub(crate) use window::{OwnedWindow, PendingBind};
