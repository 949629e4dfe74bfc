//! Completion queues, and the rings in which they keep posted memory.
//!
//! The one invariant: a ring owns a request's memory until a completion, a successful RESET or a
//! successful destroy proves that the device has finished with it. On Soft-iWARP, a successful move to ERR
//! takes the place of a RESET. `ring/release.rs` holds every release.

mod attached;
mod backlog;
mod channel;
mod completion_queue;
mod detour;
mod extended_polling;
pub(crate) mod extended_posting;
mod gathering;
mod item;
mod kept;
mod mutex;
mod pieces;
pub(crate) mod posting;
mod queues;
pub(crate) mod ring;
mod shared_receive;
mod sinks;
pub(crate) mod staging;
pub(crate) mod table;

pub(crate) use attached::Attached;
pub use channel::CompletionChannel;
pub use completion_queue::{CompletionQueue, CompletionQueueBuilder};
pub use mutex::{QueueGuard, QueueMutex};
pub use queues::{QueuePairKey, Queues, ReceiveKey, SendChain};
pub use shared_receive::SharedReceiveQueue;
