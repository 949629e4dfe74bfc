//! Managed connections on one device.

#[allow(dead_code)]
#[path = "../../examples/client.rs"]
mod client;
#[allow(dead_code)]
#[path = "../../examples/server.rs"]
mod server;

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

use test_support::{connections as support, imitation, stub};

#[test]
fn the_device_is_the_one_that_was_asked_for() {
    imitation::assert_device_is_as_asked();
}
