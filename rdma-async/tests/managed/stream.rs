//! Byte streams.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::time::Duration;

use async_io::Timer;
use futures::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, join, try_join};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::{Request, Response};
use rdma_async::managed::{ByteStream, Options};
use rdma_async::{Access, ErrorKind};
use smol_hyper::rt::FuturesIo;

use crate::support::managed::{options, options_from, pair, pour};
use crate::support::*;

on_every_executor!(each_direction_closes_alone);

async fn streams(options: &Options) -> (ByteStream, ByteStream) {
    let (a, b) = pair(options).await;
    (ByteStream::new(a), ByteStream::new(b))
}

async fn each_direction_closes_alone(executor: Executor) {
    let ((mut a, mut b), mut rng) = (streams(&options_from(executor.options())).await, rng());
    pour(&mut a, &mut b, &pattern(300_000, 1), &mut rng).await;
    assert_eq!(a.write(b"late").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    pour(&mut b, &mut a, &pattern(300_000, 2), &mut rng).await;
    assert_eq!(a.read(&mut [0]).await.unwrap(), 0);
    b.close().await.unwrap();
}

#[test]
fn a_stream_works_within_any_limits() {
    let mut rng = rng();
    for options in [
        options().window(1).small_message_len(64).prefetch(0),
        options().max_message_len(1000),
        options().raw(|raw| raw.access(Access::empty())),
    ] {
        run(async {
            let (mut a, mut b) = streams(&options).await;
            pour(&mut a, &mut b, &pattern(100_000, 1), &mut rng).await;
        });
    }
}

#[test]
fn closing_our_own_connection_is_not_the_end_of_the_peers_stream() {
    run(async {
        let (mut a, _b) = streams(&options()).await;
        a.get_ref().close().await.unwrap();
        assert_eq!(a.read(&mut [0]).await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    });
}

#[test]
fn reads_join_messages_and_an_empty_one_is_not_the_end() {
    run(async {
        let (a, b) = pair(&options()).await;
        try_join!(a.send(b"one li"), a.send(b""), a.send(b"ne\nrest"), a.close()).unwrap();
        let (mut b, mut line, mut rest) = (ByteStream::new(b), String::new(), String::new());
        assert_eq!(b.read(&mut []).await.unwrap(), 0);
        b.read_line(&mut line).await.unwrap();
        b.read_to_string(&mut rest).await.unwrap();
        assert_eq!([line, rest], ["one line\n", "rest"]);
    });
}

#[test]
fn a_writer_waits_for_its_reader_and_hears_if_that_leaves() {
    run(async {
        let ((mut a, b), chunk) = (streams(&options().prefetch(0)).await, vec![1; 4 << 20]);
        // The reader's window takes 64 KiB, and 4 MiB wait for that.
        a.write_all(&chunk).await.unwrap();
        let blocked = pending(a.write_all(&chunk[..(64 << 10) + 1]));
        drop(b);
        assert_eq!(blocked.await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        assert_eq!(a.close().await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    });
}

#[test]
fn many_small_requests_can_be_written_before_any_echo_is_read() {
    run(async {
        let ((mut client, server), count) = (streams(&options()).await, grown(10_000));
        let echo = async {
            let (mut server, mut request) = (server, [0; 5]);
            for _ in 0..count {
                server.read_exact(&mut request).await?;
                server.write_all(&request).await?;
            }
            Ok::<_, io::Error>(())
        };
        let (requests, mut echoes) = (pattern(5 * count, 1), Vec::new());
        let ask = async {
            for request in requests.chunks(5) {
                client.write_all(request).await?;
            }
            client.read_to_end(&mut echoes).await
        };
        try_join!(echo, ask).unwrap();
        assert!(echoes == requests);
    });
}

#[test]
fn small_writes_are_gathered_and_go_out_with_no_flush() {
    run(async {
        let (a, b) = pair(&options()).await;
        let (mut a, mut messages, mut received) = (ByteStream::new(a), 0, 0);
        for _ in 0..1000 {
            a.write_all(&[1; 64]).await.unwrap();
        }
        while received != 64_000 {
            (received, messages) = (received + b.recv().await.unwrap().len(), messages + 1);
        }
        assert!(messages < 500, "{messages}");
    });
}

#[test]
fn a_vectored_write_takes_all_its_slices() {
    run(async {
        let ((mut a, mut b), long) = (streams(&options().prefetch(0)).await, pattern(300_000, 1));
        let slices = [&b"head"[..], b"", b"body", &long[..10_000], b"tail"];
        assert_eq!(a.write_vectored(&slices.map(IoSlice::new)).await.unwrap(), 10_012);
        // Once the window is full, the link's speed plays no part. One call then takes 256 KiB, and cuts a slice for that.
        a.write_all(&long[..64 << 10]).await.unwrap();
        assert_eq!(a.write_vectored(&[&b"more"[..], &long].map(IoSlice::new)).await.unwrap(), 256 << 10);
        let mut read = Vec::new();
        try_join!(a.close(), b.read_to_end(&mut read)).unwrap();
        assert!(read == [&slices.concat(), &long[..64 << 10], b"more", &long[..(256 << 10) - 4]].concat());
    });
}

#[test]
fn a_dropped_stream_loses_nothing_to_a_slow_reader() {
    // The soak has the default timeout, and a reader that takes 256 KiB a second.
    let (timeout, pause) = if scaled(1) == 1 { (3000, 50) } else { (10_000, 250) };
    run(async {
        let hasty = options().raw(|raw| raw.timeout(Duration::from_millis(timeout))).prefetch(0);
        let ((mut a, mut b), bytes) =
            (streams(&hasty).await, pattern(if scaled(1) == 1 { 5 << 20 } else { 80 << 20 }, 1));
        let write = async {
            a.write_all(&bytes).await?;
            a.flush().await.map(|()| drop(a))
        };
        let read = async {
            for expected in bytes.chunks(64 << 10) {
                let mut piece = vec![0; expected.len()];
                b.read_exact(&mut piece).await?;
                assert!(piece == expected);
                Timer::after(Duration::from_millis(pause)).await;
            }
            b.read(&mut [0]).await
        };
        assert_eq!(try_join!(write, read).unwrap().1, 0);
    });
}

#[test]
fn a_pool_that_cannot_grow_slows_a_stream_and_does_not_end_it() {
    run(async {
        // It has no room for long frames, though the stream is busy enough to ask for them. The stream outlasts the timeout several times over.
        let tight = rdma_async::Resources::builder().pool_limit(184 << 10);
        let tight = options().raw(|raw| raw.resources_from(tight).timeout(Duration::from_secs(2)));
        let (a, b) = crate::support::managed::pair_at(host(), &tight, &options()).await;
        let (mut a, mut b, mut bytes) = (ByteStream::new(a), ByteStream::new(b), vec![0; 200_000]);
        let start = std::time::Instant::now();
        while start.elapsed() < Duration::from_secs(5) {
            try_join!(a.write_all(&[1; 200_000]), b.read_exact(&mut bytes)).unwrap();
            Timer::after(Duration::from_millis(100)).await;
        }
        assert_eq!(a.get_ref().pool().zeroed(128 << 10).unwrap_err().kind(), ErrorKind::OutOfResources);
    });
}

#[test]
fn hyper_serves_a_body_of_16_mib() {
    let body = Bytes::from(pattern(16 << 20, 1));
    run(async {
        let (client, server) = streams(&options()).await;
        let service = hyper::service::service_fn(async |request: Request<Incoming>| {
            assert_eq!(request.into_body().collect().await.unwrap().to_bytes(), "please");
            Ok::<_, Infallible>(Response::new(Full::new(body.clone())))
        });
        let serving =
            hyper::server::conn::http1::Builder::new().serve_connection(FuturesIo::new(server), service);
        let (mut sender, driving) =
            hyper::client::conn::http1::handshake(FuturesIo::new(client)).await.unwrap();
        let fetching = async move {
            let response =
                sender.send_request(Request::post("/").body(Full::new(Bytes::from("please"))).unwrap());
            response.await.unwrap().into_body().collect().await.unwrap().to_bytes()
        };
        let (served, driven, fetched) = join!(serving, driving, fetching);
        served.and(driven).unwrap();
        assert!(fetched == body);
    });
}
