//! The simulated device itself, and what only it can show. Each test has a network of its own.

mod choice;
mod harshness;
mod hosts;
mod links;
mod poison;
mod promises;
#[path = "../faults/scarcity.rs"]
mod scarcity;
mod setting;
#[path = "../faults/slow_link.rs"]
mod slow_link;

use rdma_async::sim::{Host, Link, Network, Nic};
use rdma_async::verbs::transport::{Connected, Rc};
use rdma_async::verbs::{Access, AckTimeout, RetryCount, Transition};
use rdma_async::{Connection, Listener, Options};
use test_support::connections::seed;
use test_support::verbs::{End, Rig, end};

/// Two hosts with a NIC each.
struct Two {
    network: Network,
    hosts: [Host; 2],
    nics: [Nic; 2],
}

impl Two {
    fn new() -> Self {
        Self::from_seed(seed())
    }

    fn from_seed(seed: u64) -> Self {
        let network = Network::new(seed).unwrap();
        let hosts = [(); 2].map(|()| network.add_host());
        let nics = [0, 1].map(|index| hosts[index].add_nic([10, 0, 0, 1 + index as u8]).unwrap());
        Self { network, hosts, nics }
    }

    fn link(&self) -> Link {
        self.nics[0].link(&self.nics[1])
    }

    /// The direction from the first to the second.
    fn forth(&self) -> Link {
        self.nics[0].link_to(&self.nics[1])
    }

    fn back(&self) -> Link {
        self.nics[1].link_to(&self.nics[0])
    }

    fn rigs(&self) -> [Rig; 2] {
        self.hosts.each_ref().map(|host| host.sync_scope(Rig::new))
    }

    /// A client on the first, and a server on the second.
    async fn connect(&self, options: &Options) -> (Connection, Connection) {
        let listener = self.hosts[1].scope(Listener::bind_with("10.0.0.2:0", options)).await.unwrap();
        let client = self.hosts[0].scope(Connection::connect_with(listener.local_addr(), options));
        let (client, (server, _)) = futures::try_join!(client, listener.accept()).unwrap();
        (client, server)
    }
}

/// A queue pair on each rig, both in RTR.
fn introduce<T: Connected>(rigs: &[Rig; 2]) -> [End<T>; 2] {
    let ends = rigs.each_ref().map(|rig| end(rig.builder::<T>()));
    for (end, rig) in ends.iter().zip(rigs) {
        end.modify(Transition::reset_to_init(&rig.port, Access::REMOTE)).unwrap();
    }
    for (end, peer) in ends.iter().zip(ends.iter().rev()) {
        end.modify(Transition::init_to_rtr(&peer.endpoint().unwrap())).unwrap();
    }
    ends
}

/// An RC queue pair on each rig, which wait this long for an acknowledgement, and try this often again.
fn connect(rigs: &[Rig; 2], timeout: AckTimeout, retries: u8) -> [End; 2] {
    let ends = introduce::<Rc>(rigs);
    for end in &ends {
        end.modify(Transition::rtr_to_rts().ack_timeout(timeout).retries(RetryCount::new(retries).unwrap()))
            .unwrap();
    }
    ends
}

/// Such queue pairs, which never give up and never repeat a packet.
fn patient(rigs: &[Rig; 2]) -> [End; 2] {
    connect(rigs, AckTimeout::NEVER, 0)
}

fn millisecond() -> AckTimeout {
    AckTimeout::new(std::time::Duration::from_millis(1)).unwrap()
}
