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
//! A [`Region`] registers memory that the program already owns. An [`OwnedCompletionQueue`] posts and polls
//! with no lock, for a thread that has a core to itself.
//!
//! The extended verbs are options of the builders: [`QueuePairBuilder::atomic_writes`],
//! [`QueuePairBuilder::flushes`], [`CompletionQueueBuilder::timestamps`] and [`CompletionQueueBuilder::thread_domain`].
//!
//! The [`raw`] path does without these checks.
//!
//! # Features
//!
//! None is a default.
//!
//! | feature | effect |
//! | --- | --- |
//! | `sim` | Adds the module `sim`: a simulated network inside the process, which needs no RDMA library or device. |
//! | `rdma-sys` | Links to libibverbs and librdmacm. Without it, building needs only Rust, and a library that cannot be loaded at its first use gives [`ErrorKind::NoLibrary`]. |
//! | `serde` | Serialises [`Endpoint`], [`RemoteRegion`], [`Gid`] and [`PortCounters`]. |
//! | `bytes` | Makes [`Buffer`] a `BufMut`, and turns it or a [`SharedBuffer`] into `Bytes` with no copy. |

mod address;
pub mod cm;
mod defaults;
mod device;
mod error;
#[doc(hidden)]
pub mod internal;
mod memory;
mod owned;
mod process;
mod queue;
mod queue_pair;
pub mod raw;
#[cfg(feature = "serde")]
mod serialization;
#[cfg(feature = "sim")]
pub mod sim;
mod soft;
pub mod state;
mod status;
mod sys;
pub mod transport;
mod values;
mod wait;
mod work;

pub use address::{Destination, Endpoint, EndpointId, Path};
pub use defaults::diagnose;
pub use device::{
    Clock, Context, DeviceAttributes, DeviceEvent, DeviceEventKind, EventSubject, ExtendedAttributes, Gid,
    GidEntry, GidKind, LinkLayer, PagedOperations, PciAddress, Port, PortCounters, PortState,
    ProtectionDomain, Qos, QueueId, Quirks, SetupProblem, Timestamp, device_names, devices_near_node,
    devices_near_pci,
};
pub use error::{Error, ErrorKind, Failed, Result};
pub use memory::{
    Access, Buffer, BufferPool, BufferPoolBuilder, Exposed, LocalKey, MemoryRegion, MemoryWindow, PoolStats,
    Region, RemoteKey, RemoteRegion, SharedBuffer, Span, WindowKind, is_fork_protected, protect_from_fork,
};
pub use owned::{OwnedCompletionQueue, OwnedQueuePair};
pub use queue::{
    CompletionChannel, CompletionQueue, CompletionQueueBuilder, QueuePairKey, Queues, ReceiveKey,
    SharedReceiveQueue,
};
pub use queue_pair::{
    Capacities, Migration, QueuePair, QueuePairAttributes, QueuePairBuilder, Transition, attribute,
};
pub use state::QueuePairState;
pub use status::{Operation, Status};
pub use values::{
    AckTimeout, FlowLabel, Lid, Mtu, PartitionKey, QueueKey, QueuePairNumber, RetryCount, RnrTimer,
    SequenceNumber, ServiceLevel,
};
pub use work::{Completion, FlushPlacement, Payload, Request};
