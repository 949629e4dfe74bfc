//! Managed connections under the usual limit on locked memory, which each end's process has for itself.

use std::fs;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use futures::{AsyncReadExt, AsyncWriteExt, join};
use rdma_async::managed::{ByteStream, Connection, Listener};
use rdma_async::{Access, ErrorKind, Region, Resources};

use crate::scarcity::sharing;
use crate::setting::apart;
use crate::support::managed::{options, pair, works};
use crate::support::*;

const MIB: usize = 1 << 20;

async fn connect(address: SocketAddr) -> Connection {
    Connection::connect_with(address, &options()).await.unwrap()
}

async fn accept(listener: &Listener) -> Connection {
    listener.accept().await.unwrap().0
}

fn pinned() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.split_whitespace().skip_while(|&word| word != "VmPin:").nth(1).unwrap().parse::<usize>().unwrap()
        << 10
}

#[test]
fn streams_carry_more_than_the_limit_both_ways_at_once() {
    let (block, blocks) = (pattern(8 * MIB, 1), grown(4));
    let exchange = async |connection, (writes, reads): (usize, usize)| {
        let (mut reader, mut writer) = ByteStream::new(connection).split();
        let write = async {
            for _ in 0..writes {
                writer.write_all(&block).await.unwrap();
            }
            writer.close().await.unwrap();
        };
        let read = async {
            let mut bytes = vec![0; block.len()];
            for _ in 0..reads {
                reader.read_exact(&mut bytes).await.unwrap();
                assert!(bytes == block);
            }
            assert_eq!(reader.read(&mut bytes).await.unwrap(), 0);
        };
        join!(write, read);
    };
    apart(
        options(),
        async |listener| exchange(accept(&listener).await, (1, blocks)).await,
        async |address| exchange(connect(address).await, (blocks, 1)).await,
    );
}

#[test]
fn a_pool_buffer_of_nearly_the_whole_limit_can_be_sent() {
    let server = async |listener| {
        let connection = accept(&listener).await;
        for len in [6 * MIB, 7 * MIB] {
            assert!(connection.recv().await.unwrap()[..] == pattern(len, 1));
        }
        assert_eq!(connection.recv().await.unwrap_err().kind(), ErrorKind::Closed);
    };
    apart(options(), server, async |address| {
        let connection = connect(address).await;
        for len in [6 * MIB, 7 * MIB] {
            connection.send(connection.pool().copy_from(&pattern(len, 1)).unwrap()).await.unwrap();
        }
        connection.close().await.unwrap();
    });
}

#[test]
fn a_region_that_cannot_get_a_key_is_refused_alone() {
    let server = async |listener| {
        let connection = accept(&listener).await;
        assert_eq!(&connection.recv().await.unwrap()[..], b"next");
        assert_eq!(connection.recv().await.unwrap().len(), 5 * MIB);
        assert_eq!(connection.recv().await.unwrap_err().kind(), ErrorKind::Closed);
    };
    apart(options(), server, async |address| {
        let connection = connect(address).await;
        // A key in the connection's domain would pin it a second time.
        let region =
            Region::anonymous(Resources::open().unwrap().domain(), 5 * MIB, Access::empty()).unwrap();
        let (refused, next) = join!(connection.send(&region), connection.send(b"next"));
        assert!(refused.unwrap_err().to_string().contains("ulimit -l"));
        next.unwrap();
        drop(region);
        let region = Region::anonymous(connection.resources().domain(), 5 * MIB, Access::empty()).unwrap();
        connection.send(&region).await.and(connection.close().await).unwrap();
    });
}

#[test]
fn many_clients_send_a_mebibyte_each_in_turn_and_then_all_at_once() {
    let (count, bytes) = (grown(12), pattern(MIB, 1));
    let settings = || if count <= 40 { options() } else { sharing() };
    let server = async |listener| {
        let mut connections = Vec::new();
        for _ in 0..count {
            connections.push(accept(&listener).await);
            assert!(connections[connections.len() - 1].recv().await.unwrap()[..] == bytes);
        }
        // Those that it reads last arrive first, and must not keep the memory.
        for connection in connections.iter().rev() {
            assert!(connection.recv().await.unwrap()[..] == bytes);
        }
        join_all(connections.iter().map(Connection::closed)).await;
    };
    apart(settings(), server, async |address| {
        let (mut connections, options) = (Vec::new(), settings());
        for _ in 0..count {
            connections.push(Connection::connect_with(address, &options).await.unwrap());
            connections[connections.len() - 1].send(&bytes).await.unwrap();
        }
        try_join_all(connections.iter().map(|connection| connection.send(&bytes))).await.unwrap();
        try_join_all(connections.iter().map(Connection::close)).await.unwrap();
    });
}

#[test]
fn thousands_of_tiny_messages_can_be_kept() {
    let count = grown(5000);
    let server = async |listener| {
        let (connection, mut kept) = (accept(&listener).await, Vec::new());
        while let Ok(message) = connection.recv().await {
            kept.push(message);
        }
        assert!(kept.iter().map(|message| message[0]).eq((0..count).map(|number| number as u8)));
    };
    apart(options(), server, async |address| {
        let connection = connect(address).await;
        for number in 0..count {
            connection.send(&[number as u8]).await.unwrap();
        }
        connection.close().await.unwrap();
    });
}

#[test]
fn the_limit_takes_47_connections_from_new_options_at_two_descriptors_each() {
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    let server = async |listener| {
        let mut connections = Vec::new();
        for _ in 0..47 {
            let connection = accept(&listener).await;
            connection.send(&connection.recv().await.unwrap()).await.unwrap();
            connections.push(connection);
        }
        join_all(connections.iter().map(Connection::closed)).await;
    };
    apart(options(), server, async |address| {
        let (mut connections, before) = (Vec::new(), descriptors());
        for _ in 0..47 {
            let connection = connect(address).await;
            futures::try_join!(connection.send(b"echo"), connection.recv()).unwrap();
            connections.push(connection);
        }
        assert!(descriptors() <= before + 2 * 47);
        try_join_all(connections.iter().map(Connection::close)).await.unwrap();
    });
}

#[test]
fn waiting_sends_pin_nothing_and_an_idle_connection_gives_its_memory_back() {
    if !crate::rerun::is_behind(&[], "") {
        return;
    }
    run(async {
        let ((a, b), mut rng, bytes) = (pair(&options()).await, rng(), pattern(4 * MIB, 1));
        let waiting = Vec::from_iter((0..grown(400)).map(|_| pending(a.send(&bytes[..256 << 10]))));
        // The peer takes in 4 MiB unread.
        until(|| b.stats().unread == 16 && a.stats().in_flight == 0).await;
        assert!(pinned() < 8 * MIB, "{}", pinned());
        drop(waiting);
        for _ in 0..16 {
            b.recv().await.unwrap();
        }

        for _ in 0..scaled(10).min(1000) {
            let message = &bytes[..rng.usize(..=bytes.len())];
            let buffer = a.pool().copy_from(message).unwrap();
            let (received, sent) = join!(b.recv(), a.send(buffer));
            assert!(received.unwrap()[..] == sent.unwrap()[..]);
        }
        let silent = Instant::now();
        until(|| pinned() < 2 * MIB).await;
        println!("the memory came back after {:?}", silent.elapsed());
        works(&a, &b).await;
    });
}

#[test]
fn other_connections_go_on_while_a_peers_request_is_served() {
    if !crate::rerun::is_behind(&[], "") {
        return;
    }
    run(async {
        let options = options().max_requested_bytes(usize::MAX);
        let ((a, b), (c, d)) = (pair(&options).await, pair(&options).await);
        works(&c, &d).await;
        let mut asking = pending(a.request_memory(grown(64).min(256) * MIB, Access::REMOTE_WRITE));
        // The pool counts the memory as soon as it starts on it, and the kernel once that is pinned.
        while b.pool().registered_bytes() < 64 * MIB {
            async_io::Timer::after(Duration::from_micros(100)).await;
        }
        let mut rounds = 0;
        while poll_once(&mut asking).is_pending() {
            works(&c, &d).await;
            rounds += 1;
        }
        // A reactor that did the work itself would let through only the round that ends after it.
        assert!(rounds > 2, "{rounds}");
    });
}
