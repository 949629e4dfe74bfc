//! Managed connections with default options under tokio, between two processes, and the same loads on other crates.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use futures::future::join;
use rdma_async::managed::{ByteStream, Connection, Listener};
use tokio::sync::Semaphore;

use crate::ends::SMALL;
use crate::harness::Harness;
use crate::messages::{Peer, host};
use crate::stream_loads::{LOADS, Load, Rounds, as_task};

pub fn run(harness: &mut Harness) {
    for load in LOADS {
        harness.other(&format!("managed/tokio/{}/ours", load.name), || ours(load));
        let Some(programs) = env::var_os("RDMA_BENCH_PEERS").map(PathBuf::from) else { continue };
        for peer in ["rdma-io", "ruapc"] {
            harness
                .other(&format!("managed/tokio/{}/{peer}", load.name), || theirs(&programs.join(peer), load));
        }
    }
    harness.other("managed/tokio/in_flight", echoes_in_flight);
}

fn ours(load: Load) -> f64 {
    let (_server, address) = Peer::listening(&format!("tokio {}", load.name), &[]);
    as_task(async move { load.measure(ByteStream::new(Connection::connect(address).await.unwrap())).await })
}

/// `program` is one of `ci/peers`.
fn theirs(program: &Path, load: Load) -> f64 {
    let start = |role, address: SocketAddr| {
        Peer::spawn(Command::new(program).args([role, load.name, &address.to_string()]))
    };
    let mut server = start("serve", (host(), 0).into());
    start("measure", server.answer()).answer()
}

/// Sends a small message for each that comes back.
fn echoes_in_flight() -> f64 {
    const IN_FLIGHT: usize = 64;
    const ECHOES: usize = 30 * IN_FLIGHT;
    let (_server, address) = Peer::listening("tokio messages", &[]);
    as_task(async move {
        let connection = Connection::connect(address).await.unwrap();
        let mut times = Rounds::default();
        while times.start_another() {
            let room = Semaphore::new(IN_FLIGHT);
            let send = async {
                for _ in 0..ECHOES {
                    room.acquire().await.unwrap().forget();
                    connection.send(&[0; SMALL]).await.unwrap();
                }
            };
            let receive = async {
                for _ in 0..ECHOES {
                    assert_eq!(connection.recv().await.unwrap().len(), SMALL);
                    room.add_permits(1);
                }
            };
            join(send, receive).await;
        }
        times.median() / ECHOES as f64
    })
}

/// Serves a stream under the load that `role` names, or else echoes messages, until it is killed or its client goes.
pub fn be_peer(role: &str) -> io::Result<()> {
    let (host, load) = (host(), (role != "messages").then(|| Load::named(role)));
    as_task(async move {
        let listener = Listener::bind((host, 0)).await?;
        println!("{}", listener.local_addr());
        let (connection, _) = listener.accept().await?;
        if let Some(load) = load {
            // It ends with an error when the client goes, and a client that has no answer reports that itself.
            let _ = load.serve(ByteStream::new(connection)).await;
            return Ok(());
        }
        while let Ok(message) = connection.recv().await {
            connection.send(&message).await?;
        }
        Ok(())
    })
}
