//! Queue pairs and connections to measure on. Each is connected to itself, unless two are made as peers.

use std::net::Ipv4Addr;
use std::sync::LazyLock;
use std::time::Duration;

use futures::executor::block_on;
use futures::future::try_join;
use rdma_async::rails::{self, Peer, RailState, Rails};
use rdma_async::verbs::state::Rts;
use rdma_async::verbs::transport::Rc;
use rdma_async::verbs::{CompletionQueue, ProtectionDomain, QueuePair, Transition};
use rdma_async::{Access, BufferPool, Connection, Options, RemoteKey, RemoteRegion, Resources, managed};

/// The bytes in a WRITE, which are few enough to go inline.
pub const SMALL: usize = 64;
pub const BATCH: usize = 16;
/// The send depth of C and of the rows that are compared with it.
pub const DEPTH: usize = 64;

/// As in a real program, threads share a device, a domain and a pool.
static SHARED: LazyLock<Resources> =
    LazyLock::new(|| Resources::builder().spin(Duration::from_secs(1)).open().unwrap());

pub fn domain() -> &'static ProtectionDomain {
    SHARED.domain()
}

pub fn pool() -> &'static BufferPool {
    SHARED.pool()
}

/// Memory of the peer, which the null device never looks for.
pub fn remote(len: usize) -> RemoteRegion {
    RemoteRegion::new(1 << 40, len as u64, RemoteKey(1)).unwrap()
}

/// A queue pair with a completion queue of its own.
pub fn queue_pair(send_depth: usize) -> QueuePair<Rc, Rts> {
    let completions = CompletionQueue::new(SHARED.context()).unwrap();
    let queue_pair = QueuePair::builder(domain(), &completions).send_depth(send_depth).build().unwrap();
    assert!(queue_pair.capacities().inline_len >= SMALL, "C writes inline, so the library must too");
    let queue_pair = queue_pair.modify(Transition::reset_to_init(SHARED.port(), Access::empty())).unwrap();
    let itself = queue_pair.endpoint().unwrap();
    queue_pair.modify(Transition::init_to_rtr(&itself)).unwrap().modify(Transition::rtr_to_rts()).unwrap()
}

pub fn connection(options: &Options) -> Connection {
    let connection: Connection = Connection::unconnected(options).unwrap();
    connection.connect_to(&connection.endpoint().unwrap()).unwrap();
    connection
}

/// A connection whose futures spin, with a completion queue of its own.
pub fn spinning(options: Options) -> Connection {
    connection(&options.resources(&spinning_resources()))
}

/// Resources whose futures spin, with a completion queue of their own.
pub fn spinning_resources() -> Resources {
    SHARED.with_own_completion_queue().unwrap()
}

pub fn peers(options: &Options) -> (Connection, Connection) {
    let client: Connection = Connection::unconnected(options).unwrap();
    let server: Connection = Connection::unconnected(options).unwrap();
    client.connect_to(&server.endpoint().unwrap()).unwrap();
    server.connect_to(&client.endpoint().unwrap()).unwrap();
    (client, server)
}

pub fn managed_peers(options: &managed::Options) -> (managed::Connection, managed::Connection) {
    block_on(connect_managed(options))
}

pub async fn connect_managed(options: &managed::Options) -> (managed::Connection, managed::Connection) {
    // The null device's connection manager takes any address for its own. This one is kept for examples.
    const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
    let listener = managed::Listener::bind_with((ADDRESS, 0), options).await.unwrap();
    let connect = managed::Connection::connect_with(listener.local_addr(), options);
    let (client, (server, _)) = try_join(connect, listener.accept()).await.unwrap();
    (client, server)
}

/// A client and a server, with a rail that is up on each of these devices.
pub fn rails(devices: &[&str]) -> [(Rails, Peer); 2] {
    let [ours, theirs] =
        [(); 2].map(|()| Rails::open_with(&rails::Options::new().devices(devices.to_vec())).unwrap());
    let listener = block_on(theirs.listen("10.0.1.1:0")).unwrap();
    let (client, server) =
        block_on(try_join(ours.connect(listener.local_addr()), listener.accept())).unwrap();
    while client.stats().iter().filter(|rail| rail.state == RailState::Up).count() < devices.len() {
        std::thread::sleep(Duration::from_millis(1));
    }
    [(ours, client), (theirs, server)]
}
