//! Byte streams.

use std::convert::Infallible;
use std::io;

use futures::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, join, try_join};
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::{Request, Response};
use rdma_async::Access;
use rdma_async::managed::{ByteStream, Options};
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
        let ((mut a, b), chunk) = (streams(&options().prefetch(0)).await, vec![1; 20_000]);
        // One is fetched, and four wait for that.
        for _ in 0..5 {
            a.write_all(&chunk).await.unwrap();
        }
        let blocked = pending(a.write_all(&chunk));
        drop(b);
        assert_eq!(blocked.await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        assert_eq!(a.close().await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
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
