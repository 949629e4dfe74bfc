//! Completion queues, and the rings in which they keep posted memory.
//!
//! The one invariant: a ring owns a request's memory until a completion, a successful RESET or a
//! successful destroy proves that the device has finished with it. `ring` holds every release.

pub(crate) mod canary;
mod channel;
mod completion_queue;
pub(crate) mod posting;
pub(crate) mod ring;
mod shared_receive;
pub(crate) mod staging;
mod table;

pub use channel::CompletionChannel;
pub(crate) use completion_queue::Attached;
pub use completion_queue::{CompletionQueue, CompletionQueueBuilder};
pub use shared_receive::SharedReceiveQueue;
