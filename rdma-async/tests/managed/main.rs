//! Managed connections on one device.

#[allow(dead_code)]
#[path = "../../examples/client.rs"]
mod client;
#[allow(dead_code)]
#[path = "../../examples/server.rs"]
mod server;
#[path = "../../../rdma-core-safe/tests/support/stub.rs"]
mod stub;
#[path = "../support/mod.rs"]
mod support;

mod closing;
mod connecting;
mod lending;
mod messages;
mod stream;
