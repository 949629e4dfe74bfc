//! Safe, thin types for RDMA verbs and the connection manager, for programs that steer their own
//! queue pairs. For futures, see `rdma-async`.
//!
//! Open a [`Context`], and make a [`ProtectionDomain`], a [`CompletionQueue`] and a [`BufferPool`] on
//! it. Move a [`QueuePair`] through its [`state`]s with [`Transition`]s, by hand or with the
//! connection manager in [`cm`]. Then post [`Request`]s and poll for [`Completion`]s. [`QueuePair`]
//! has a whole example.
//!
//! # Ownership
//!
//! Handles are `Send + Sync`, carry no lifetimes, and keep their parents alive, so they may be
//! dropped in any order.
//!
//! Posting takes a [`Buffer`] by value, and the queue owns it until the device has provably finished
//! with it. Its completion gives it back. Any call that takes a value and fails gives that back in a
//! [`Failed`]. Memory that a peer may reach is [`Exposed`], and is only ever copied in and out.
//!
//! The [`raw`] path does without these checks.

mod address;
pub mod cm;
mod device;
mod error;
mod memory;
mod queue;
mod queue_pair;
pub mod raw;
pub mod state;
mod status;
mod sys;
pub mod transport;
mod values;
mod wait;
mod work;

pub use address::{Destination, Endpoint, EndpointId, Path};
pub use device::{
    Context, DeviceAttributes, DeviceEvent, DeviceEventKind, EventSubject, Gid, GidEntry, GidKind, LinkLayer,
    Port, PortState, ProtectionDomain, QueueId, SetupProblem, device_names, diagnose,
};
pub use error::{Error, ErrorKind, Failed, Result};
pub use memory::{
    Access, Buffer, BufferPool, BufferPoolBuilder, Exposed, LocalKey, MemoryRegion, MemoryWindow, RemoteKey,
    RemoteRegion, SharedBuffer, WindowKind, is_fork_protected, protect_from_fork,
};
pub use queue::{CompletionChannel, CompletionQueue, CompletionQueueBuilder, SharedReceiveQueue};
pub use queue_pair::{
    Capacities, Migration, QueuePair, QueuePairAttributes, QueuePairBuilder, Transition, attribute,
};
pub use state::QueuePairState;
pub use status::{Operation, Status};
pub use values::{
    AckTimeout, FlowLabel, Lid, Mtu, PartitionKey, QueueKey, QueuePairNumber, RetryCount, RnrTimer,
    SequenceNumber, ServiceLevel,
};
pub use work::{Completion, Payload, Request};
