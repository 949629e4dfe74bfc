//! The contract on managed connections, on any device: delivery, order, cancelling and recalling.
//!
//! The cases that need a slow link, a limit on locked memory or a second process are in `faults`.

mod cancelling;
mod delivery;
mod leases;
mod memory;
mod order;
mod registering;
mod verbs;

use rdma_async::managed::Connection;
use rdma_async::{Access, Region, Resources};
use test_support::stub::Stub;
use test_support::{connections as support, imitation};

use crate::support::managed::{options, options_from, pair_at, works};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const READ_WRITE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

fn region(on: &Connection, bytes: Vec<u8>, access: Access) -> Region {
    Region::from_vec(on.resources().domain(), bytes, access).unwrap()
}

/// How many of its bytes are 1.
fn ones(region: &Region) -> usize {
    support::contents(region).iter().filter(|&&byte| byte == 1).count()
}

/// A pair, and a stub on the first end's device.
async fn stubbed_pair() -> (Connection, Connection, Stub) {
    let resources = Resources::open().unwrap();
    let stub = Stub::new(resources.context());
    let (a, b) = pair_at(support::host(), &options_from(support::options_on(&resources)), &options()).await;
    works(&a, &b).await;
    a.drain().await.unwrap();
    (a, b, stub)
}

/// Runs `step` while the stub's end sees no completion, so that long work stops at what it can post at once.
fn stalled<T>(stub: &Stub, step: impl FnOnce() -> T) -> T {
    stub.on_poll(|_| 0);
    let result = step();
    stub.clear();
    result
}
