//! Rails on simulated networks, which break in every way. Each test has a network of its own.

mod dying;
mod failover;
mod finding;
mod trial;

use std::time::Duration;

use rdma_async::rails::{Options, Rails};
use rdma_async::sim::{Host, Link, Network, Nic};
use test_support::connections::rails::{End, all_up};
use test_support::connections::{PATIENCE, seed};

/// A host whose NIC `i` is in the subnet `10.0.i.0`.
struct Machine {
    host: Host,
    nics: Vec<Nic>,
}

impl Machine {
    fn new(network: &Network, number: u8, nics: u8) -> Self {
        let host = network.add_host();
        Self { nics: (0..nics).map(|index| host.add_nic([10, 0, index, number]).unwrap()).collect(), host }
    }

    fn open(&self, options: &Options) -> Rails {
        self.host
            .sync_scope(|| Rails::open_with(&options.clone().devices(self.nics.iter().map(Nic::name))))
            .unwrap()
    }
}

/// A stall is noticed soon. A busy machine may see one where there is none, which only costs time.
fn impatient() -> Options {
    Options::new().stall_timeout(Duration::from_millis(100)).timeout(PATIENCE)
}

/// A client's machine and a server's.
struct Two {
    network: Network,
    client: Machine,
    server: Machine,
}

impl Two {
    fn new(client_nics: u8, server_nics: u8) -> Self {
        let network = Network::new(seed()).unwrap();
        Self {
            client: Machine::new(&network, 1, client_nics),
            server: Machine::new(&network, 2, server_nics),
            network,
        }
    }

    fn link(&self, client: usize, server: usize) -> Link {
        self.client.nics[client].link(&self.server.nics[server])
    }

    /// Connects to the server's first NIC, and waits for so many rails.
    async fn join(&self, options: &Options, rails: usize) -> (End, End) {
        let (client, server) = (self.client.open(options), self.server.open(options));
        let listener = self.server.host.scope(server.listen("10.0.0.2:7000")).await.unwrap();
        let connecting = self.client.host.scope(client.connect("10.0.0.2:7000"));
        let (a, b) = futures::try_join!(connecting, listener.accept()).unwrap();
        futures::join!(all_up(&a, rails), all_up(&b, rails));
        (End { rails: client, peer: a }, End { rails: server, peer: b })
    }
}
