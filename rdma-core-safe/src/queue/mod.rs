//! Completion queues, and the rings in which they keep posted memory.
//!
//! The one invariant: a ring owns a request's memory until a completion, a successful RESET or a
//! successful destroy proves that the device has finished with it. On Soft-iWARP, a successful move to ERR
//! takes the place of a RESET. `ring` holds every release.

mod adapter;
mod attached;
mod chain;
mod channel;
mod completion_queue;
mod extended_polling;
pub(crate) mod extended_posting;
mod item;
pub(crate) mod kept;
mod mutex;
pub(crate) mod posting;
mod queues;
mod read_proof;
pub(crate) mod ring;
mod shared_receive;
pub(crate) mod staging;
pub(crate) mod table;

pub(crate) use attached::Attached;
pub use channel::CompletionChannel;
pub use completion_queue::{CompletionQueue, CompletionQueueBuilder};
pub use mutex::{QueueGuard, QueueMutex};
pub use queues::{QueuePairKey, Queues, ReceiveKey};
pub use shared_receive::SharedReceiveQueue;
