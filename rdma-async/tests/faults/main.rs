//! Tests that need two devices, damage them, or count what the process holds. They take turns.

#[path = "../../../rdma-core-safe/tests/support/counting.rs"]
mod counting;
#[allow(dead_code)]
#[path = "../../examples/kv_transfer.rs"]
mod kv_transfer;
#[path = "../support/mod.rs"]
mod support;

mod addresses;
mod leaks;
mod limits;
mod managed;
mod multicast;
mod network;
mod pinning;
mod processes;
mod rerun;
mod striping;
