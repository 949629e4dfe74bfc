//! Managed connections on one device.

#[allow(dead_code)]
#[path = "../../examples/client.rs"]
mod client;
#[path = "../../../rdma-core-safe/tests/support/imitation.rs"]
mod imitation;
#[allow(dead_code)]
#[path = "../../examples/server.rs"]
mod server;
#[path = "../../../rdma-core-safe/tests/support/stub.rs"]
mod stub;
#[path = "../support/mod.rs"]
mod support;

mod cancellation;
mod closing;
mod connecting;
mod greed;
mod lending;
mod malformed;
mod messages;
mod observing;
mod peer;
mod reach;
mod regions;
mod sharing;
mod stream;
