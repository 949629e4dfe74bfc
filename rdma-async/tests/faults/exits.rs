//! What a managed connection has said Ok for arrives, though its process exits.

use std::time::Duration;

use async_io::Timer;
use futures::{AsyncReadExt, AsyncWriteExt, TryStreamExt, join};
use rdma_async::AckTimeout;
use rdma_async::managed::{ByteStream, Connection, Listener, Options};
use test_support::stub::Stub;

use crate::setting::{server_address, start_client_of};
use crate::support::managed::options;
use crate::support::*;

/// Runs a client in a process of its own, which exits as soon as `client` has returned. The link is so long that the
/// client's last bytes are then still with it.
fn exiting(settings: Options, client: impl AsyncFnOnce(Connection), server: impl AsyncFnOnce(&Connection)) {
    if let Some(address) = server_address() {
        let settings = settings.raw(|raw| raw.source(TwoDevices::A));
        return run(async { client(Connection::connect_with(address, &settings).await.unwrap()).await });
    }
    let devices = TwoDevices::take();
    devices.netem("delay 20ms rate 20mbit");
    run(async {
        let listener = Listener::bind_with((TwoDevices::B, 0), &options()).await.unwrap();
        let client = start_client_of(listener.local_addr());
        let (connection, _) = listener.accept().await.unwrap();
        join!(server(&connection), client.finishes());
        // On a dead link it would linger into the next test, which may count queue pairs.
        connection.fence().await.unwrap();
    });
}

async fn read_it_all(connection: &Connection) {
    let mut read = vec![0; grown(200_000)];
    ByteStream::new(connection.clone()).read_exact(&mut read).await.unwrap();
    assert!(read == pattern(read.len(), 1));
}

#[test]
fn a_flushed_stream_arrives_though_main_returns() {
    let client = async |connection| {
        let mut stream = ByteStream::new(connection);
        stream.write_all(&pattern(grown(200_000), 1)).await.and(stream.flush().await).unwrap();
    };
    exiting(options(), client, read_it_all);
}

#[test]
fn a_stream_that_is_neither_flushed_nor_dropped_arrives_though_the_process_exits() {
    let client = async |connection| {
        let mut stream = ByteStream::new(connection);
        stream.write_all(&pattern(grown(200_000), 1)).await.unwrap();
        std::process::exit(0)
    };
    exiting(options(), client, read_it_all);
}

#[test]
fn an_exit_that_is_stopped_for_a_while_still_delivers() {
    let client = async |connection| {
        let mut stream = ByteStream::new(connection);
        stream.write_all(&pattern(1 << 20, 1)).await.unwrap();
        // Most of that waits here, since the server reads only afterwards.
        let id = std::process::id();
        shell(&format!("(sleep 1; kill -STOP {id}; sleep 6; kill -CONT {id}) >/dev/null 2>&1 &"));
        std::process::exit(0)
    };
    exiting(options().prefetch(0), client, async |connection| {
        Timer::after(Duration::from_secs(8)).await;
        let mut read = vec![0; 1 << 20];
        ByteStream::new(connection.clone()).read_exact(&mut read).await.unwrap();
        assert!(read == pattern(read.len(), 1));
    });
}

fn messages() -> Vec<Vec<u8>> {
    Vec::from_iter((0..grown(16)).map(|number| pattern([20_000, 4096, 64, 0][number % 4], number as u64)))
}

#[test]
fn awaited_sends_arrive_though_main_returns() {
    let client = async |connection: Connection| {
        for message in messages() {
            connection.send(&message).await.unwrap();
        }
    };
    exiting(options(), client, async |connection| {
        let arrived: Vec<_> =
            connection.messages().map_ok(|message| message.to_vec()).try_collect().await.unwrap();
        assert!(arrived == messages());
    });
}

#[test]
fn an_exit_waits_only_for_the_timeout_if_the_peer_does_not_answer() {
    // The device never gives up. A peer that answers would get 30 timeouts, which is longer than `finishes` waits.
    let settings = options().raw(|raw| raw.timeout(Duration::from_secs(2)).ack_timeout(AckTimeout::NEVER));
    let client = async |connection: Connection| {
        connection.recv().await.unwrap();
        shell("tc qdisc change dev va root netem loss 100%");
        connection.send("lost").await.unwrap();
    };
    exiting(settings, client, async |connection| connection.send("ready").await.unwrap());
}

#[test]
fn an_exit_ends_though_its_own_thread_holds_the_lock() {
    // So it does if a signal handler calls `exit` during a post.
    let client = async |connection: Connection| {
        let stub = Stub::new(connection.resources().context());
        stub.on_post_send(|_| std::process::exit(0));
        connection.send("never posted").await.unwrap();
        unreachable!("the post has exited");
    };
    exiting(options(), client, async |_| {});
}
