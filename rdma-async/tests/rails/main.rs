//! Rails on one device, which stands for several NICs. `host_rails` and `faults` break them.

#[allow(dead_code)]
#[path = "../../examples/kv_transfer.rs"]
mod kv_transfer;

mod cancelling;
mod impostor;
mod memory;
mod messages;
mod refusals;
mod transfers;

use test_support::{connections as support, counting, imitation};

#[global_allocator]
static ALLOCATOR: counting::Counting = counting::Counting;

#[test]
fn the_example_runs_both_ends_with_and_without_names() {
    let context = rdma_async::verbs::Context::open().unwrap();
    support::run(kv_transfer::run(&[])).unwrap();
    support::run(kv_transfer::run(&[context.name(), context.name()])).unwrap();
}
