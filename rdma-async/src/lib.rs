//! RDMA futures that run on any executor, with no `unsafe` and no background task.
//!
//! | you want | use |
//! | --- | --- |
//! | to talk to any RDMA program, by RC or UC | [`Connection`] and [`Listener`] |
//! | messages of up to 1 GiB, lent memory and byte streams, with this library at both ends | [`managed`] |
//! | to move memory of your own, or a GPU's, with no copy | [`Region`] and [`Connection::write_pages`] |
//! | to move it over several NICs at once, with failover | [`rails`] |
//! | datagrams and multicast | [`DatagramSocket`] |
//! | many connections in one protection domain, with one pool | [`Resources`] |
//! | to make a slow call, such as registering memory, from async code | [`unblock`] |
//! | to run and test with no RDMA device | the module `sim`, with the feature of that name |
//! | to post and poll by hand | [`verbs`], which is `rdma-core-safe` |
//!
//! # Buffers
//!
//! An operation takes a [`Buffer`] by value and gives it back when it has finished, or in a
//! [`Failed`] if it failed. Meanwhile the completion queue owns it, not the future, so any future may
//! be dropped or forgotten. Each method says what cancelling it means.
#![forbid(unsafe_code)]

mod budget;
mod clock;
mod cm;
mod driver;
mod events;
mod exit;
mod mailbox;
pub mod managed;
#[cfg(doctest)]
mod manual;
pub mod rails;
mod raw;
mod reactor;
mod resources;
mod slow;
mod soft;
mod stats;
mod time;
mod upkeep;
mod wake;

pub use cm::ToSocketAddrs;
pub use driver::PageLayout;
pub use events::DeviceEvents;
pub use raw::{
    Batch, Cancelled, ConnectRequest, Connection, Data, DatagramSocket, ImmediateCounter, Incoming, Listener,
    Membership, Message, Moved, Options, Placed, Returned, Transfer,
};
pub use rdma_core_safe as verbs;
#[cfg(feature = "sim")]
#[doc(inline)]
pub use rdma_core_safe::sim;
#[doc(inline)]
pub use rdma_core_safe::{
    Access, AckTimeout, Buffer, BufferPool, Destination, DeviceEvent, DeviceEventKind, Endpoint, EndpointId,
    Error, ErrorKind, EventSubject, Exposed, Failed, FlowLabel, FlushPlacement, Mtu, QueueKey,
    QueuePairAttributes, QueuePairNumber, QueuePairState, Region, RemoteKey, RemoteRegion, Result,
    RetryCount, RnrTimer, ServiceLevel, SharedBuffer, Span, Transition, transport,
};
pub use reactor::Reactor;
pub use resources::{Resources, ResourcesBuilder};
pub use slow::unblock;
pub use stats::{ListenerStats, Stats, Traffic};

/// Applies a builder method if its value is set.
fn maybe<B, V>(builder: B, value: Option<V>, set: impl FnOnce(B, V) -> B) -> B {
    match value {
        Some(value) => set(builder, value),
        None => builder,
    }
}

/// Whether a debug event may be wanted. Unlike `tracing::enabled`, this calls no subscriber, so a lock may be held.
fn is_traced() -> bool {
    tracing::Level::DEBUG <= tracing::level_filters::LevelFilter::current()
}
