//! RDMA futures that run on any executor, with no `unsafe` and no background task.
//!
//! | you want | use |
//! | --- | --- |
//! | to talk to any RDMA program, by RC or UC | [`Connection`] and [`Listener`] |
//! | messages of any size, lent memory and byte streams, with this library at both ends | [`managed`] |
//! | datagrams and multicast | [`DatagramSocket`] |
//! | many connections on one device, queue and pool | [`Resources`] |
//! | to post and poll by hand | [`verbs`], which is `rdma-core-safe` |
//!
//! # Buffers
//!
//! An operation takes a [`Buffer`] by value and gives it back when it has finished, or in a
//! [`Failed`] if it failed. Meanwhile the completion queue owns it, not the future, so any future may
//! be dropped or forgotten. Each method says what cancelling it means.
#![forbid(unsafe_code)]

mod clock;
mod cm;
mod driver;
mod events;
pub mod managed;
#[cfg(doctest)]
mod manual;
mod raw;
mod reactor;
mod resources;
mod time;
mod wake;

pub use cm::ToSocketAddrs;
pub use events::DeviceEvents;
pub use raw::{
    ConnectRequest, Connection, Data, DatagramSocket, Incoming, Listener, Membership, Message, Options,
    Returned, Transfer,
};
pub use rdma_core_safe as verbs;
#[doc(inline)]
pub use rdma_core_safe::{
    Access, AckTimeout, Buffer, BufferPool, Destination, DeviceEvent, DeviceEventKind, Endpoint, EndpointId,
    Error, ErrorKind, EventSubject, Exposed, Failed, Mtu, QueueKey, QueuePairAttributes, QueuePairNumber,
    QueuePairState, RemoteKey, RemoteRegion, Result, RetryCount, RnrTimer, SharedBuffer, Transition,
    transport,
};
pub use reactor::Reactor;
pub use resources::{Resources, ResourcesBuilder};
