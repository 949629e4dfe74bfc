//! Tests that need two devices, damage them, or count what the process holds. They take turns.

#[allow(dead_code)]
#[path = "../../examples/kv_transfer.rs"]
mod kv_transfer;

mod addresses;
mod endings;
mod exits;
mod leaks;
mod limits;
mod managed;
mod multicast;
mod network;
mod pinning;
mod processes;
mod rails;
mod rerun;
mod scarcity;
mod set_up;
mod setting;
mod slow_link;

use test_support::{connections as support, counting};

#[global_allocator]
static ALLOCATOR: counting::Counting = counting::Counting;
