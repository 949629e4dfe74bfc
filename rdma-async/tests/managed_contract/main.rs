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
use rdma_async::{Access, Region};
use test_support::stub::Stub;
use test_support::{connections as support, imitation};

use crate::support::managed::{options, region, works};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const READ_WRITE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// How many of its bytes are 1.
fn ones(region: &Region) -> usize {
    support::contents(region).iter().filter(|&&byte| byte == 1).count()
}

/// A pair that has nothing left in flight, and a stub on the first end's device.
async fn stubbed_pair() -> (Connection, Connection, Stub) {
    let (a, b, stub) = support::managed::stubbed_pair(&options()).await;
    works(&a, &b).await;
    a.drain().await.unwrap();
    (a, b, stub)
}
