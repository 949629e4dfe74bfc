//! The memory that a connection takes.

use rdma_async::{Options, Resources};

use crate::counting::live_bytes;
use crate::ends::looped;
use crate::harness::Harness;

/// Heap and registered memory, but not the provider's queues.
pub fn run(harness: &mut Harness) {
    const COUNT: usize = 256;
    harness.other("memory/idle_connection", || {
        let resources = Resources::builder().shared_receive_queue(256, 4096).open().unwrap();
        let used = || live_bytes() + resources.pool().registered_bytes();
        let (options, before) = (Options::new().resources(&resources), used());
        let _connections: Vec<_> = (0..COUNT).map(|_| looped(&options)).collect();
        (used() - before) as f64 / COUNT as f64
    });
}
