//! Raw connections and datagram sockets on one device.

#[allow(dead_code)]
#[path = "../../examples/rping.rs"]
mod rping;

mod batches;
mod cancellation;
mod classes;
mod closing;
mod connecting;
mod delivery;
mod doorbells;
mod edges;
mod executors;
mod extended;
mod interop;
mod observing;
mod order;
mod providers;
mod queues;
mod quiet;
mod runtimes;
mod sharing;
mod slow_calls;
mod unsignalled;
mod verbs;
mod wakeups;
mod yielding;

use test_support::{connections as support, imitation, stub};

#[test]
fn the_device_is_the_one_that_was_asked_for() {
    imitation::assert_device_is_as_asked();
}
