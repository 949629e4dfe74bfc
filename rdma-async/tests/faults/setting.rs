//! Where the tests in `scarcity` and `slow_link` run on Soft-RoCE. `host_sim` has the same for the simulated device.

use std::net::SocketAddr;
use std::{env, thread};

use futures::join;
use nix::sys::resource::Resource;
use rdma_async::managed::{Connection, Listener, Options};

use crate::limits::{is_confined, lower};
use crate::support::managed::pair_at;
use crate::support::*;

const CLIENT_OF: &str = "RDMA_TEST_CLIENT_OF";

/// The server's address, if this process is a test's client.
pub fn server_address() -> Option<SocketAddr> {
    env::var(CLIENT_OF).ok().map(|address| address.parse().unwrap())
}

/// Runs the calling test again, as a client of `address`.
pub fn start_client_of(address: SocketAddr) -> Program {
    let (program, thread) = (env::current_exe().unwrap(), thread::current());
    let role = format!("{CLIENT_OF}={address}");
    Program::start(&["env", &role, program.to_str().unwrap(), "--exact", thread.name().unwrap()])
}

/// Runs a server and a client in two processes, each of which may lock 8 MiB.
pub fn apart(settings: Options, server: impl AsyncFnOnce(Listener), client: impl AsyncFnOnce(SocketAddr)) {
    if !is_confined() {
        return;
    }
    lower(Resource::RLIMIT_MEMLOCK, 8 << 20);
    if let Some(address) = server_address() {
        return run(client(address));
    }
    run(async {
        let listener = Listener::bind_with((host(), 0), &settings).await.unwrap();
        let client = start_client_of(listener.local_addr());
        let ((), output) = join!(server(listener), client.finishes_within(PATIENCE * grown(3) as u32));
        assert!(output.contains("1 passed"), "{output}");
    });
}

/// Runs a test on a pair whose link carries 20 Mbit/s each way.
pub fn on_a_slow_link(options: Options, test: impl AsyncFnOnce(&Connection, &Connection)) {
    let devices = TwoDevices::take();
    devices.netem("rate 20mbit");
    run(async {
        let options = options.raw(|raw| raw.ack_timeout(ack_timeout(4000)));
        let (a, b) =
            pair_at(TwoDevices::B, &options.clone().raw(|raw| raw.source(TwoDevices::A)), &options).await;
        test(&a, &b).await;
        futures::try_join!(a.close(), b.close()).unwrap();
    });
}
