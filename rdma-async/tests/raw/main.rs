//! Raw connections and datagram sockets on one device.

#[allow(dead_code)]
#[path = "../../examples/rping.rs"]
mod rping;
#[path = "../../../rdma-core-safe/tests/support/stub.rs"]
mod stub;
#[path = "../support/mod.rs"]
mod support;

mod cancellation;
mod closing;
mod connecting;
mod edges;
mod interop;
mod queues;
mod unsignalled;
mod verbs;
mod wakeups;
