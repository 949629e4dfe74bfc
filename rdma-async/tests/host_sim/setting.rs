//! Where the tests in `scarcity` and `slow_link` run on the simulated device. `faults` has the same for Soft-RoCE.

use std::net::SocketAddr;

use futures::{join, try_join};
use rdma_async::managed::{Connection, Listener, Options};
use test_support::connections::run;

use crate::Two;

/// Runs a server and a client on two hosts, each of which may lock 8 MiB.
pub fn apart(settings: Options, server: impl AsyncFnOnce(Listener), client: impl AsyncFnOnce(SocketAddr)) {
    let two = Two::new();
    for host in &two.hosts {
        host.set_locked_memory_limit(Some(8 << 20));
    }
    run(async {
        let listener = two.hosts[1].scope(Listener::bind_with("10.0.0.2:0", &settings)).await.unwrap();
        let address = listener.local_addr();
        join!(two.hosts[1].scope(server(listener)), two.hosts[0].scope(client(address)));
    });
}

/// Runs a test on a pair whose link carries 20 Mbit/s each way.
pub fn on_a_slow_link(options: Options, test: impl AsyncFnOnce(&Connection, &Connection)) {
    let two = Two::new();
    two.link().set_rate(Some(20_000_000));
    run(async {
        let listener = two.hosts[1].scope(Listener::bind_with("10.0.0.2:0", &options)).await.unwrap();
        let connecting = two.hosts[0].scope(Connection::connect_with(listener.local_addr(), &options));
        let (a, (b, _)) = try_join!(connecting, listener.accept()).unwrap();
        test(&a, &b).await;
        try_join!(a.close(), b.close()).unwrap();
    });
}
