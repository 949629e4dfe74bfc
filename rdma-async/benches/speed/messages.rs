//! Messages to a second process on the same device, sleeping on events.

use std::cell::Cell;
use std::env;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use async_io::block_on;
use futures::future::join_all;
use futures::{AsyncReadExt, AsyncWriteExt};
use rdma_async::managed::{ByteStream, Connection, Listener};
use rdma_async::{Endpoint, Resources};

use crate::c::Baseline;
use crate::ends::{End, LARGE, LARGE_DEPTH, SMALL};
use crate::harness::Harness;

/// Tells a copy of this program to be the peer, and of what.
pub const ROLE: &str = "RDMA_BENCH_PEER";

pub fn run(harness: &mut Harness) {
    harness.c("round_trip/c", 1, c_round_trips);
    harness.rust("round_trip/managed", 1, || round_trips(false));
    harness.rust("round_trip/managed_directly", 1, || round_trips(true));
    harness.rust("large/messages", 1, large_messages);
    harness.rust("large/stream", 1, stream);
}

struct Peer(Child);

impl Peer {
    fn start(role: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        Self(command.env(ROLE, role).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn connect(role: &str) -> (Self, Connection) {
        let (mut peer, mut address) = (Self::start(role), String::new());
        BufReader::new(peer.0.stdout.as_mut().unwrap()).read_line(&mut address).unwrap();
        (peer, block_on(Connection::connect(address.trim().parse::<SocketAddr>().unwrap())).unwrap())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Connects to the process at the other end of the pipes, and returns once both can receive.
fn c_end(mut input: impl Read, mut output: impl Write) -> Baseline {
    let mut exchange = |bytes: &mut [u8]| {
        output.write_all(bytes).and_then(|()| output.flush()).and_then(|()| input.read_exact(bytes)).unwrap();
    };
    let end = End::new();
    let mut endpoint = end.queue_pair.endpoint().unwrap().to_bytes();
    exchange(&mut endpoint);
    end.connect(&Endpoint::from_bytes(&endpoint).unwrap());
    let mut baseline = Baseline::new(end, SMALL, 32);
    baseline.call("post_receives", 0);
    exchange(&mut [0]);
    baseline
}

fn c_round_trips() -> impl FnMut(u64) {
    let mut peer = Peer::start("c");
    let mut workload = c_end(peer.0.stdout.take().unwrap(), peer.0.stdin.take().unwrap()).workload("ping");
    move |count| {
        let _ = &peer;
        workload(count)
    }
}

fn round_trips(directly: bool) -> impl FnMut(u64) {
    let (peer, connection) = Peer::connect(if directly { "echo directly" } else { "echo" });
    move |count| {
        let _ = &peer;
        let work = async {
            for _ in 0..count {
                connection.send(&[0; SMALL]).await.unwrap();
                assert_eq!(connection.recv().await.unwrap().len(), SMALL);
            }
        };
        if directly { connection.resources().block_on(work) } else { block_on(work) }
    }
}

/// Each finishes when the peer has fetched it. As many are under way as C has WRITEs.
fn large_messages() -> impl FnMut(u64) {
    let (peer, connection) = Peer::connect("sink");
    move |count| {
        let (_peer, left) = (&peer, Cell::new(count));
        block_on(join_all([(); LARGE_DEPTH].map(async |()| {
            let mut buffer = connection.pool().with_capacity(LARGE).unwrap();
            buffer.select(..);
            while left.replace(left.get().saturating_sub(1)) != 0 {
                buffer = connection.send(buffer).await.unwrap();
            }
        })));
    }
}

/// A run announces its length, and lasts until the peer says that it has read it all.
fn stream() -> impl FnMut(u64) {
    let (peer, connection) = Peer::connect("stream");
    let (mut stream, bytes) = (ByteStream::new(connection), vec![1; LARGE]);
    move |count| {
        let _ = &peer;
        block_on(async {
            stream.write_all(&count.to_le_bytes()).await.unwrap();
            for _ in 0..count {
                stream.write_all(&bytes).await.unwrap();
            }
            stream.read_exact(&mut [0]).await.unwrap();
        })
    }
}

/// Serves until it is killed, or its client goes.
pub async fn be_peer(role: &str) -> io::Result<()> {
    if role == "c" {
        c_end(io::stdin(), io::stdout()).call("pong", u64::MAX);
    }
    let host = Resources::open()?.port().ip().expect("the port has an IP address");
    let listener = Listener::bind((host, 0)).await?;
    println!("{}", listener.local_addr());
    let (connection, _) = listener.accept().await?;
    if role == "stream" {
        let (mut stream, mut count, mut bytes) = (ByteStream::new(connection), [0; 8], vec![0; LARGE]);
        loop {
            stream.read_exact(&mut count).await?;
            for _ in 0..u64::from_le_bytes(count) {
                stream.read_exact(&mut bytes).await?;
            }
            stream.write_all(&[0]).await?;
        }
    }
    let echo = role != "sink";
    let serve = async {
        loop {
            let message = connection.recv().await?;
            if echo {
                connection.send(&message).await?;
            }
        }
    };
    if role == "echo directly" { connection.resources().block_on(serve) } else { serve.await }
}
