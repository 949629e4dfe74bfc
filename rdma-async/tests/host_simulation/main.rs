//! Managed connections through their public API on the simulated device, against a model of the contract.
//!
//! A run makes a [`Plan`] from its seed, and carries it out. `RDMA_TEST_SEED` is the first run's seed, and
//! `RDMA_TEST_SCALE` multiplies the number of runs. A seed gives the same plan again, but not the same timing.

mod crowds;
mod job;
mod leases;
mod model;
mod plan;
mod run;
mod scenarios;

use std::collections::BTreeSet;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{iter, thread};

use async_io::Timer;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rdma_async::managed::{Connection, Listener, Options};
use rdma_async::sim::{Host, Link, Network};
use test_support::connections::{scaled, seed, soon};

use plan::Plan;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A client's host and a server's, and the link between them.
struct Hosts {
    hosts: [Host; 2],
    link: Link,
}

impl Hosts {
    fn new(seed: u64, lock_limits: [Option<usize>; 2]) -> Self {
        let network = Network::new(seed).unwrap();
        let hosts = [(); 2].map(|()| network.add_host());
        let nics = [0, 1].map(|end| {
            hosts[end].set_locked_memory_limit(lock_limits[end]);
            hosts[end].add_nic([10, 0, 0, 1 + end as u8]).unwrap()
        });
        Self { hosts, link: nics[0].link(&nics[1]) }
    }

    async fn listen(&self, options: &Options) -> Listener {
        self.hosts[1].scope(Listener::bind_with("10.0.0.2:0", options)).await.unwrap()
    }

    async fn connect_to(&self, listener: &Listener, options: &Options) -> [Connection; 2] {
        let client = self.hosts[0].scope(Connection::connect_with(listener.local_addr(), options));
        let (client, (server, _)) = futures::try_join!(client, listener.accept()).unwrap();
        [client, server]
    }

    async fn connect(&self, [client, server]: [&Options; 2]) -> [Connection; 2] {
        self.connect_to(&self.listen(server).await, client).await
    }
}

/// Runs tasks side by side. Each has its own waker, so that one's wake-up cannot stand in for another's.
async fn all<'a>(tasks: impl IntoIterator<Item = LocalBoxFuture<'a, ()>>) {
    FuturesUnordered::from_iter(tasks).collect().await
}

/// Runs `work` in good time, beside something that never ends.
async fn beside<T>(work: impl Future<Output = T>, endless: impl Future<Output = ()>) -> T {
    let mut output = None;
    let tasks = [async { output = Some(soon(work).await) }.boxed_local(), endless.boxed_local()];
    FuturesUnordered::from_iter(tasks).next().await;
    output.expect("the other one never ends")
}

/// A pause of 0 does not yield.
async fn pause(microseconds: u64) {
    if microseconds > 0 {
        Timer::after(Duration::from_micros(microseconds)).await;
    }
}

#[test]
fn random_programs_keep_the_contract() {
    // A run spends much of its time waiting for its link.
    const THREADS: usize = 8;
    let (runs, next) = (scaled(300), AtomicUsize::new(0));
    let work = || {
        let mut events = BTreeSet::new();
        for number in iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&number| number < runs) {
            let seed = seed().wrapping_add(number as u64);
            let Ok(seen) = catch_unwind(|| run::check(&Plan::random(seed))) else {
                next.store(runs, Relaxed);
                panic!("RDMA_TEST_SEED={seed} starts with the run that failed");
            };
            events.extend(seen);
        }
        events
    };
    let events: BTreeSet<_> = thread::scope(|scope| {
        [(); THREADS]
            .map(|()| scope.spawn(work))
            .into_iter()
            .flat_map(|thread| thread.join().unwrap())
            .collect()
    });
    for event in [
        "a transfer was withdrawn",
        "a cancelled transfer finished",
        "a batch stopped part of the way",
        "a dropped message arrived",
        "a dropped message did not arrive",
        "a window was full",
        "a READ saw a WRITE",
        "a recall stopped the borrower",
        "memory was handed back",
        "a connection failed",
    ] {
        assert!(events.contains(event), "in no run: {event}");
    }
}
