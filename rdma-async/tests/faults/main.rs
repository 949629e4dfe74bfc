//! Tests that need two devices, damage them, or count what the process holds. They take turns.

#[path = "../../../rdma-core-safe/tests/support/counting.rs"]
mod counting;
#[path = "../support/mod.rs"]
mod support;

mod leaks;
mod limits;
mod managed;
mod multicast;
mod network;
