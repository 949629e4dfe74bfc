//! What iWARP does differently, on a delayed link, where a request can complete long before it lands.
//!
//! These need Soft-iWARP as the default device: `ci/with-rdma --iwarp-only cargo test --test iwarp`.

/// Ends the test on any other device, and otherwise makes sure of the delay.
macro_rules! needs_delayed_iwarp {
    () => {
        $crate::imitation::needs!(Iwarp);
        $crate::delay_the_link();
    };
}

mod connections;
mod managed;
mod refusals;
mod soundness;

use test_support::{connections as support, imitation, verbs as rig};

/// Traffic between two local addresses goes by way of `lo`. The delay lasts as long as the guest.
fn delay_the_link() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    assert!(
        std::env::var_os("WITH_RDMA_IN_GUEST").is_some(),
        "these change the network, so they need the guest"
    );
    ONCE.call_once(|| drop(support::shell("tc qdisc replace dev lo root netem delay 20ms limit 100000")));
}

#[test]
fn the_device_is_the_one_that_was_asked_for() {
    imitation::assert_device_is_as_asked();
}
