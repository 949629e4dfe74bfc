//! What connections can share: a device, a protection domain, a completion queue and a pool.

mod builder;
mod drivers;
mod handle;
mod options;

pub use builder::ResourcesBuilder;
pub use handle::Resources;
pub(crate) use options::{QueueCache, ReceiveSharing, ResourceOptions};
