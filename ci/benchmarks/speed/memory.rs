//! The memory that a connection takes.

use rdma_async::{Options, Resources, managed};

use crate::counting::live_bytes;
use crate::ends::looped;
use crate::harness::Harness;
use crate::messages::Peer;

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
    harness.other("managed/crowd/default", || crowd("crowd", managed::Options::new).0);
    harness.other("managed/crowd/descriptors", || crowd("crowd", managed::Options::new).1);
    harness.other("managed/crowd/shared", || {
        let options = managed::Options::new().shared_receive_queue(256);
        crowd("crowd shared", || options.clone()).0
    });
}

/// Connects to a server that has 8 MiB and 1,024 descriptors, and has a message echoed each time, until that fails
/// or there are 2,000. Returns how many connections there were, and our descriptors for each.
fn crowd(role: &str, options: impl Fn() -> managed::Options) -> (f64, f64) {
    let confined = ["prlimit", "--memlock=8388608", "--nofile=1024", "setpriv", "--bounding-set=-ipc_lock"];
    let ((_peer, address), mut connections) = (Peer::listening(role, &confined), Vec::new());
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count() as f64;
    let connect = async || {
        let connection = managed::Connection::connect_with(address, &options()).await?;
        futures::try_join!(connection.send(b"echo"), connection.recv()).map(drop).map(|()| connection)
    };
    let before = descriptors();
    connections.extend(std::iter::from_fn(|| async_io::block_on(connect()).ok()).take(2000));
    (connections.len() as f64, (descriptors() - before) / connections.len() as f64)
}

pub async fn serve_crowd(listener: managed::Listener) -> std::io::Result<()> {
    let mut connections = Vec::new();
    loop {
        let Ok((connection, _)) = listener.accept().await else { continue };
        connection.send(&connection.recv().await?).await?;
        connections.push(connection);
    }
}
