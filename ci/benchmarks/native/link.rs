//! The rows that show how much of the null device's link is filled. Our futures sleep, as by default.

use std::cell::Cell;
use std::time::Duration;

use async_io::block_on;
use futures::future::{join, join_all};
use futures::{AsyncReadExt, AsyncWriteExt};
use rdma_async::managed::ByteStream;
use rdma_async::{Access, Connection, Exposed, Options, Region, managed};

use crate::awaited::{run_tasks, with_tokio};
use crate::ends::{self, DEPTH};
use crate::messages::receive;
use crate::pages::{MEMORY_LEN, PAGE};

/// How many times slower than life the link runs. Waking a thread then takes a small part of a round trip.
pub const SLOWDOWN: u32 = 400;
/// The same for rows that sleep in every round trip, and are compared with C, which spins.
pub const SLOWDOWN_BESIDE_C: u32 = 2000;
/// 400 Gb/s, as in `link.c`.
const BYTES_PER_NS: f64 = 50.0;

/// The share of the link that is filled by moving `len` bytes in every so many nanoseconds.
pub fn share(len: usize, nanoseconds: f64, slowdown: u32) -> f64 {
    len as f64 / BYTES_PER_NS * f64::from(slowdown) / nanoseconds
}

fn expose(connection: &Connection, len: usize) -> Exposed {
    connection.resources().expose(connection.pool().zeroed(len).unwrap(), Access::REMOTE_WRITE).unwrap()
}

/// The pages of each end. None follows its neighbour at either, so none can be merged.
pub fn scattered(pages: u32) -> [Vec<u32>; 2] {
    [7, 13].map(|step| Vec::from_iter((0..pages).map(|index| index * step % pages)))
}

/// A run is one transfer.
pub fn pages<const LEN: usize>() -> impl FnMut(u64) {
    let (client, server) = ends::peers(&Options::new());
    let source = Region::anonymous(client.resources().domain(), MEMORY_LEN, Access::empty()).unwrap();
    let sink = expose(&server, MEMORY_LEN);
    let [ours, theirs] = scattered((MEMORY_LEN / LEN) as u32);
    move |count| {
        let _connected = &server;
        let count = count as usize;
        block_on(client.write_pages(LEN, &source, &ours[..count], sink.remote(), &theirs[..count])).unwrap();
    }
}

/// `N` tokio tasks on one connection, each of which awaits one WRITE of a page after another.
pub fn tasks<const N: u64>() -> impl FnMut(u64) {
    let (runtime, options) = with_tokio(Duration::ZERO);
    let (client, server) = ends::peers(&options.send_depth(DEPTH));
    let sink = expose(&server, PAGE);
    move |count| {
        let _connected = &server;
        let remote = sink.remote();
        run_tasks(&runtime, N, || {
            let client = client.clone();
            async move {
                let mut buffer = client.pool().zeroed(PAGE).unwrap();
                for _ in 0..count / N {
                    buffer = client.write(buffer, remote).await.unwrap();
                }
            }
        })
    }
}

/// Keeps `N` sends of a `Buffer` under way. A run lasts until the peer has read every message.
pub fn messages<const LEN: usize, const N: usize>() -> impl FnMut(u64) {
    let (client, server) = ends::managed_peers(&managed::Options::new());
    let mut buffers = Vec::from_iter((0..N).map(|_| client.pool().zeroed(LEN).unwrap()));
    move |count| {
        let left = Cell::new(count);
        let senders = join_all(buffers.drain(..).map(async |mut buffer| {
            while left.get() > 0 {
                left.set(left.get() - 1);
                buffer = client.send(buffer).await.unwrap();
            }
            buffer
        }));
        buffers = block_on(join(senders, receive(&server, count, LEN))).0;
    }
}

/// Writes and reads `LEN` bytes at a time. A run lasts until the peer has read them all.
pub fn stream<const LEN: usize>() -> impl FnMut(u64) {
    let (client, server) = ends::managed_peers(&managed::Options::new());
    let (mut writer, mut reader) = (ByteStream::new(client), ByteStream::new(server));
    let (source, mut sink) = (vec![1; LEN], vec![0; LEN]);
    move |count| {
        let write = async {
            for _ in 0..count {
                writer.write_all(&source).await.unwrap();
            }
            writer.flush().await.unwrap();
        };
        let read = async {
            for _ in 0..count {
                reader.read_exact(&mut sink).await.unwrap();
            }
        };
        block_on(join(write, read));
    }
}
