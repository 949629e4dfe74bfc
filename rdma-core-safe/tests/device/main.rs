//! Tests that need a device and change nothing outside their own context.

mod buf_mut;
mod cm;
mod contract;
mod counters;
mod datagrams;
mod errors;
mod extended_polling;
mod extended_posting;
mod faults;
mod into_bytes;
#[cfg(not(feature = "rdma-sys"))]
mod loading;
mod memory;
mod owned;
mod providers;
mod queues;
mod random;
mod regions;
mod setup;
mod states;
mod teardown;
mod verbs;

use test_support::{imitation, verbs as support};

#[test]
fn the_device_is_the_one_that_was_asked_for() {
    imitation::assert_device_is_as_asked();
}
