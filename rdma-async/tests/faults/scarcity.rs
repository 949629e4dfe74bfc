//! With 8 MiB of locked memory at each end, a managed connection may slow down, and never stops or fails.
//! `host_sim` runs these too.

use std::net::SocketAddr;

use futures::future::{join_all, try_join_all};
use futures::{AsyncReadExt, AsyncWriteExt, join, try_join};
use rdma_async::managed::{ByteStream, Connection, Listener, Options};
use rdma_async::{Access, ErrorKind, RetryCount};
use test_support::connections::managed::options;
use test_support::connections::*;

use crate::setting::apart;

const MIB: usize = 1 << 20;

/// Options for more connections than 8 MiB holds with receives of their own.
pub fn sharing() -> Options {
    options().raw(|raw| raw.rnr_retries(RetryCount::MAX)).shared_receive_queue(256)
}

/// Ten times `count` in a soak, and otherwise a few.
fn many(count: usize) -> usize {
    if grown(1) > 1 { grown(count) } else { 4 }
}

async fn connect(address: SocketAddr, options: &Options, count: usize) -> Vec<Connection> {
    let mut connections = Vec::new();
    for _ in 0..count {
        connections.push(Connection::connect_with(address, options).await.unwrap());
    }
    connections
}

/// Makes `count` connections, and then does the same at both ends of each, all at once.
fn at_both_ends(options: Options, count: usize, work: impl AsyncFn(&Connection)) {
    let finish = async |connections: Vec<Connection>| {
        join_all(connections.iter().map(|connection| work(connection))).await;
        try_join_all(connections.iter().map(Connection::close)).await.unwrap();
    };
    let server = async |listener: Listener| {
        let mut connections = Vec::new();
        for _ in 0..count {
            connections.push(listener.accept().await.unwrap().0);
        }
        finish(connections).await;
    };
    apart(options.clone(), server, async |address| finish(connect(address, &options, count).await).await);
}

#[test]
fn a_client_that_requests_all_the_memory_that_it_can_leaves_room_for_the_next() {
    let count = grown(1);
    let server = async |listener: Listener| {
        let echo = async || {
            let (connection, _) = listener.accept().await.unwrap();
            while let Ok(message) = connection.recv().await {
                connection.send(&message).await.unwrap();
            }
            assert_eq!(connection.closed().await.kind(), ErrorKind::Closed);
        };
        join_all((0..2 * count).map(|_| echo())).await;
    };
    apart(options(), server, async |address| {
        let (greedy, mut held) = (connect(address, &options(), count).await, Vec::new());
        for connection in &greedy {
            for len in [MIB, 64 << 10, 4096] {
                let refusal = loop {
                    match connection.request_memory(len, Access::REMOTE_WRITE).await {
                        Ok(memory) => held.push(memory),
                        Err(error) => break error,
                    }
                };
                assert!(
                    refusal.kind() == ErrorKind::OutOfResources && !refusal.ended_connection(),
                    "{refusal:?}"
                );
            }
        }
        assert!(held.iter().map(|memory| memory.len()).sum::<u64>() >= MIB as u64);

        let (next, bytes) = (connect(address, &options(), count).await, pattern(MIB, 1));
        for connection in next.iter().chain(&greedy) {
            assert!(try_join!(connection.recv(), connection.send(&bytes)).unwrap().0[..] == bytes);
        }
        // What is released can be had again.
        drop(held);
        greedy[0].request_memory(64 << 10, Access::REMOTE_WRITE).await.unwrap();
        try_join_all(next.iter().chain(&greedy).map(Connection::close)).await.unwrap();
    });
}

#[test]
fn a_message_that_is_longer_than_the_limit_arrives_and_so_does_the_next() {
    let (options, bytes) = (options().max_message_len(grown(64 * MIB)), || pattern(grown(10 * MIB), 1));
    let server = async |listener: Listener| {
        let (connection, _) = listener.accept().await.unwrap();
        assert!(connection.recv().await.unwrap()[..] == bytes());
        assert_eq!(&connection.recv().await.unwrap()[..], b"behind");
        assert_eq!(connection.recv().await.unwrap_err().kind(), ErrorKind::Closed);
    };
    apart(options.clone(), server, async |address| {
        let (connection, bytes) = (Connection::connect_with(address, &options).await.unwrap(), bytes());
        try_join!(connection.send(&bytes), connection.send("behind")).unwrap();
        connection.close().await.unwrap();
    });
}

#[test]
fn both_ends_send_most_of_the_limit_at_once_before_either_reads() {
    const LEN: usize = 6400 << 10;
    at_both_ends(options(), 1, async |connection| {
        // Both ends pin their buffers before either has a reason to take more memory for its receives.
        let buffer = connection.pool().copy_from(&pattern(LEN, 1)).unwrap();
        try_join!(connection.send("ready"), connection.recv()).unwrap();
        let buffer = connection.send(buffer).await.unwrap();
        assert!(connection.recv().await.unwrap()[..] == buffer[..]);
        drop(buffer);

        let bytes = pattern(grown(LEN), 2);
        connection.send(&bytes).await.unwrap();
        assert!(connection.recv().await.unwrap()[..] == bytes);
    });
}

fn streams_write_both_ways(options: Options, count: usize, mebibytes: usize) {
    let block = pattern(MIB, 1);
    at_both_ends(options, count, async |connection| {
        let (mut reader, mut writer) = ByteStream::new(connection.clone()).split();
        // Nobody reads until the first mebibyte is written.
        writer.write_all(&block).await.unwrap();
        let write = async {
            for _ in 1..mebibytes {
                writer.write_all(&block).await.unwrap();
            }
        };
        let read = async {
            let mut bytes = vec![0; 64 << 10];
            for expected in (0..mebibytes).flat_map(|_| block.chunks(64 << 10)) {
                reader.read_exact(&mut bytes).await.unwrap();
                assert!(bytes == expected);
            }
        };
        join!(write, read);
    });
}

#[test]
fn thirty_two_streams_write_a_mebibyte_each_way() {
    streams_write_both_ways(options(), 32, grown(1));
}

#[test]
fn streams_on_shared_receives_write_a_mebibyte_each_way() {
    streams_write_both_ways(sharing(), many(32), 1);
}

fn connections_exchange_messages(options: Options, count: usize, messages: usize) {
    let bytes = pattern(4096, 1);
    at_both_ends(options, count, async |connection| {
        try_join_all((0..messages).map(|_| connection.send(&bytes))).await.unwrap();
        let kept = try_join_all((0..messages).map(|_| connection.recv())).await.unwrap();
        assert!(kept.iter().all(|message| message[..] == bytes));
    });
}

#[test]
fn forty_four_connections_exchange_messages_of_4_kib() {
    connections_exchange_messages(options(), 44, grown(32));
}

#[test]
fn connections_on_shared_receives_exchange_messages_of_4_kib() {
    connections_exchange_messages(sharing(), many(44), 8);
}
