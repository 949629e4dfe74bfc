//! Messages to a second process on the same device, sleeping on events.

use std::cell::Cell;
use std::env;
use std::fmt::Debug;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::str::FromStr;

use async_io::block_on;
use futures::future::join_all;
use futures::{AsyncReadExt, AsyncWriteExt};
use rdma_async::managed::{ByteStream, Connection, Listener, Options};
use rdma_async::{Access, Endpoint, Region, Resources};

use crate::c::Baseline;
use crate::ends::{End, LARGE, LARGE_DEPTH, SMALL};
use crate::harness::Harness;

/// Tells a copy of this program to be the peer, and of what.
pub const ROLE: &str = "RDMA_BENCH_PEER";

/// The lengths on both sides of each change in how a message travels.
const SIZES: [usize; 8] = [4 << 10, 5 << 10, 16 << 10, 64 << 10, 256 << 10, 257 << 10, 512 << 10, LARGE];

/// How many small writes make one turn.
const SMALL_WRITES: usize = 4096;

/// So many bytes let a connection grow its receives, which it does in the background.
const WARM_UP_LEN: usize = 8 << 20;

pub fn run(harness: &mut Harness) {
    harness.c("managed/round_trip/c", 1, c_round_trips);
    harness.rust("managed/round_trip/async_io", 1, || round_trips(false));
    harness.rust("managed/round_trip/directly", 1, || round_trips(true));
    harness.rust("managed/small_writes", SMALL_WRITES, || stream(SMALL, SMALL_WRITES));
    harness.rust("managed/large/stream", 1, || warm(LARGE, stream(LARGE, 1)));
    for len in SIZES {
        let writes = || Baseline::new(End::to_memory(len), len, LARGE_DEPTH).workload("await_writes");
        harness.c(&format!("managed/large/{len}/c"), 1, writes);
        harness.rust(&format!("managed/large/{len}/ours"), 1, || warm(len, one_way(len)));
    }
    harness.other("managed/registrations", registrations);
}

/// Warms up a workload that moves `len` bytes in each turn.
fn warm(len: usize, mut workload: impl FnMut(u64)) -> impl FnMut(u64) {
    workload((WARM_UP_LEN / len) as u64);
    workload
}

pub struct Peer(Child);

impl Peer {
    /// `prefix` is a command to run it behind.
    fn start(role: &str, prefix: &[&str]) -> Self {
        let mut command = Command::new("env");
        command.args(prefix).arg(env::current_exe().unwrap());
        Self::spawn(command.env(ROLE, role))
    }

    pub fn spawn(command: &mut Command) -> Self {
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// Waits for the one line that it prints.
    pub fn answer<T: FromStr<Err: Debug>>(&mut self) -> T {
        let mut line = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        line.trim().parse().expect("the peer prints its answer")
    }

    pub fn listening(role: &str, prefix: &[&str]) -> (Self, SocketAddr) {
        let mut peer = Self::start(role, prefix);
        let address = peer.answer();
        (peer, address)
    }

    fn connect(role: &str) -> (Self, Connection) {
        let (peer, address) = Self::listening(role, &[]);
        (peer, block_on(Connection::connect_with(address, &options(role))).unwrap())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// The options of both ends.
fn options(role: &str) -> Options {
    match role {
        "crowd shared" => Options::new().shared_receive_queue(256),
        _ => Options::new(),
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
    let mut peer = Peer::start("c", &[]);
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

/// As many are under way as C has WRITEs. Like C, it makes its buffers once.
fn one_way(len: usize) -> impl FnMut(u64) {
    let (peer, connection) = Peer::connect("sink");
    let mut buffers = Vec::from_iter((0..LARGE_DEPTH).map(|_| connection.pool().zeroed(len).unwrap()));
    move |count| {
        let (_peer, left) = (&peer, Cell::new(count));
        buffers = block_on(join_all(buffers.drain(..).map(async |mut buffer| {
            while left.replace(left.get().saturating_sub(1)) != 0 {
                buffer = connection.send(buffer).await.unwrap();
            }
            buffer
        })));
        // A send that was copied finishes before it has moved, unlike C's WRITE.
        block_on(connection.drain()).unwrap();
    }
}

/// The registrations of both ends for a warm message of 256 KiB. Soft-RoCE numbers them all in one series.
fn registrations() -> f64 {
    const COUNT: u64 = 32;
    let resources = Resources::open().unwrap();
    let number =
        || Region::anonymous(resources.domain(), 1, Access::REMOTE_READ).unwrap().remote().key().0 >> 8;
    let mut send = warm(256 << 10, one_way(256 << 10));
    let before = number();
    send(COUNT);
    let is_counted = resources.context().name().starts_with("rxe");
    if is_counted { f64::from(number() - before - 1) / COUNT as f64 } else { f64::NAN }
}

/// A run announces its length, and lasts until the peer says that it has read it all. The peer reads as much at a
/// time as this writes.
fn stream(len: usize, writes: usize) -> impl FnMut(u64) {
    let (peer, connection) = Peer::connect("stream");
    let (mut stream, bytes) = (ByteStream::new(connection), vec![1; len]);
    move |count| {
        let _ = &peer;
        block_on(async {
            let count = count * writes as u64;
            stream.write_all([count, len as u64].map(u64::to_le_bytes).as_flattened()).await.unwrap();
            for _ in 0..count {
                stream.write_all(&bytes).await.unwrap();
            }
            stream.read_exact(&mut [0]).await.unwrap();
        })
    }
}

/// The default device's address.
pub fn host() -> IpAddr {
    Resources::open().unwrap().port().ip().expect("the port has an IP address")
}

/// Serves until it is killed, or its client goes.
pub async fn be_peer(role: &str) -> io::Result<()> {
    if role == "c" {
        c_end(io::stdin(), io::stdout()).call("pong", u64::MAX);
    }
    let listener = Listener::bind_with((host(), 0), &options(role)).await?;
    println!("{}", listener.local_addr());
    if role.starts_with("crowd") {
        return crate::memory::serve_crowd(listener).await;
    }
    let (connection, _) = listener.accept().await?;
    if role == "stream" {
        let (mut stream, mut run, mut bytes) = (ByteStream::new(connection), [[0; 8]; 2], vec![0; LARGE]);
        loop {
            stream.read_exact(run.as_flattened_mut()).await?;
            let [count, len] = run.map(u64::from_le_bytes);
            for _ in 0..count {
                stream.read_exact(&mut bytes[..len as usize]).await?;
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
