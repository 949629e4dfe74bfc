//! Raw connections and datagram sockets on one device.

#[path = "../../../rdma-core-safe/tests/support/imitation.rs"]
mod imitation;
#[allow(dead_code)]
#[path = "../../examples/rping.rs"]
mod rping;
#[path = "../../../rdma-core-safe/tests/support/stub.rs"]
mod stub;
#[path = "../support/mod.rs"]
mod support;

mod batches;
mod cancellation;
mod closing;
mod connecting;
mod edges;
mod executors;
mod extended;
mod interop;
mod observing;
mod providers;
mod queues;
mod unsignalled;
mod verbs;
mod wakeups;
