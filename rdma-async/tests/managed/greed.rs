//! An untrusted peer gets no more than its caps, and cannot make us allocate without bound.

use std::time::Duration;

use futures::future::join_all;
use futures::join;
use rdma_async::{Access, ErrorKind, RetryCount};

use crate::imitation::needs;
use crate::peer::*;
use crate::support::managed::options;
use crate::support::*;

const RIGHTS: u8 = 1;
const BYTES: u8 = 2;
const LEASES: u8 = 3;
const MEMORY: u8 = 4;
const READ: Access = Access::REMOTE_READ;

#[test]
fn requests_beyond_the_caps_are_refused() {
    run(async {
        let capped = options().max_requested_access(READ).max_requested_bytes(1000).max_leases(3);
        let (peer, server) = Peer::with(&capped).await;
        for (len, align_log2, access, reason) in [
            (8, 0, Access::REMOTE_WRITE, RIGHTS),
            (8, 0, READ | Access::REMOTE_ATOMIC, RIGHTS),
            (0, 0, READ, BYTES),
            (1001, 0, READ, BYTES),
            (u64::MAX, 0, READ, BYTES),
            (8, 20, READ, BYTES),
            (8, 63, READ, BYTES),
            (8, 255, READ, BYTES),
        ] {
            assert_eq!(peer.request(len, align_log2, access).await.unwrap_err(), reason);
        }
        // Handing memory back frees nothing until the program has taken it.
        peer.release(&peer.request(600, 0, READ).await.unwrap(), true).await;
        assert_eq!(peer.request(401, 0, READ).await.unwrap_err(), BYTES);
        server.recv_handed_back().await.unwrap();
        for len in [900, 1, 1] {
            peer.request(len, 0, READ).await.unwrap();
        }
        assert_eq!(peer.request(1, 0, READ).await.unwrap_err(), LEASES);

        let (peer, _server) = Peer::with(&options().max_requested_bytes(usize::MAX)).await;
        assert_eq!(peer.request(1 << 62, 0, READ).await.unwrap_err(), MEMORY);
        peer.settle().await;
    });
}

#[test]
fn sending_beyond_a_window_ends_the_connection_and_keeps_what_came_before() {
    run(async {
        let (peer, server) = Peer::with(&options().window(4)).await;
        for number in 0..5 {
            let _ = peer.send(MESSAGE, &[number]).await;
        }
        assert_broken(&server, "a message without room in the window").await;
        for number in 0..4 {
            assert_eq!(server.recv().await.unwrap()[..], [number]);
        }
        assert_eq!(server.recv().await.unwrap_err().kind(), ErrorKind::Protocol);

        let (peer, server) = Peer::with(&options().window(4)).await;
        for number in 0..9 {
            let _ = peer.send_frame(&numbered(NOTICE, number)).await;
        }
        assert_broken(&server, "a notice without room in the window").await;
        for number in 0..8 {
            assert_eq!(server.recv_immediate().await.unwrap(), number);
        }
        assert_eq!(server.recv_immediate().await.unwrap_err().kind(), ErrorKind::Protocol);
    });
}

#[test]
fn sending_without_credit_ends_the_connection() {
    run(async {
        // It returns no credits, so the server can announce its receives only 16 times.
        let (peer, server) = Peer::with(&options()).await;
        for number in 0u32.. {
            let _ = peer.raw.send(&record(MESSAGE, &number.to_be_bytes())).await;
            let Ok(message) = server.recv().await else { break };
            assert!(message[..] == number.to_be_bytes() && number < 400);
        }
        assert_broken(&server, "a SEND without a credit").await;
    });
}

#[test]
fn an_immediate_of_the_device_cannot_get_round_the_window() {
    needs!(Immediates);
    run(async {
        let (peer, server) = Peer::with(&options()).await;
        let region = peer.request(8, 0, Access::REMOTE_WRITE).await.unwrap().region;
        let _ = peer.raw.write(b"", region).immediate(1).await;
        assert_broken(&server, "a WRITE with an immediate").await;
        assert_eq!(server.recv_immediate().await.unwrap_err().kind(), ErrorKind::Protocol);
    });
}

#[test]
fn announced_messages_pin_nothing() {
    run(async {
        let (peer, server) = Peer::with(&options().prefetch(usize::MAX)).await;
        peer.settle().await;
        let (idle, start) = (server.pool().registered_bytes(), numbered(START, 32 << 20));
        peer.send_frame(&[&start[..], &[ABORT]].concat().repeat(16)).await.unwrap();
        peer.send_frame(&start).await.unwrap();
        peer.settle().await;
        assert_eq!((server.pool().registered_bytes(), server.stats().unread), (idle, 0));
    });
}

#[test]
fn lending_more_than_we_hold_ends_the_connection() {
    run(async {
        let (peer, server) = Peer::with(&options().max_leases(2)).await;
        for lease in 0..3 {
            let _ = peer.send(LEND, &offer(lease)).await;
        }
        assert_broken(&server, "more than we hold").await;
    });
}

/// The hello of a peer that holds no leases, which lowers the limit on queued answers.
fn modest_hello() -> Vec<u8> {
    [&HELLO[..18], &[0, 0], &HELLO[20..]].concat()
}

#[test]
fn asking_without_taking_the_answers_ends_the_connection() {
    run(async {
        let (peer, server) = Peer::using(&modest_hello(), peer_options(), &options().max_leases(0)).await;
        // It keeps within its own credits, and never returns ours.
        peer.returns_credits.set(false);
        let requests = record(REQUEST, &request(8, 0, READ)).repeat(32);
        let mut sent = 0;
        while peer.send_frame(&requests).await.is_ok() {
            sent += 1;
            assert!(sent < 400);
        }
        assert_broken(&server, "it keeps asking, and takes no answers").await;
    });
}

#[test]
fn a_flood_of_pings_queues_no_answers() {
    run(async {
        let (peer, server) = Peer::using(&modest_hello(), peer_options(), &options().max_leases(0)).await;
        peer.send_frame(&[PING; 4096]).await.unwrap();
        peer.expect(PONG).await;
        // The answer to this is the next record, so no other was waiting.
        assert_eq!(peer.request(8, 0, READ).await.unwrap_err(), LEASES);
        assert!(server.close_reason().is_none());
    });
}

#[test]
fn giving_credit_without_receiving_pins_little_and_fails_the_close() {
    needs!(LateReceives);
    run(async {
        let patient = options()
            .raw(|raw| raw.rnr_retries(RetryCount::MAX).send_depth(4).timeout(Duration::from_secs(3)));
        // Messages that share a frame and those that fill one are posted in different ways.
        let stall = async |len: usize| {
            let (peer, server) = Peer::using(HELLO, peer_options().receive_depth(1), &patient).await;
            peer.send_frame(&credit(4000, RECEIVE_LEN)).await.unwrap();
            let bytes = vec![0; len];
            let (sent, closed) = join!(join_all((0..1000).map(|_| server.send(&bytes))), server.close());
            assert_eq!(closed.unwrap_err().kind(), ErrorKind::TimedOut);
            assert!(sent.iter().filter(|sent| sent.is_ok()).count() * len < 1 << 20);
            assert!(server.pool().registered_bytes() < 1 << 20);
        };
        join!(stall(1), stall(4096));
    });
}

#[test]
fn giving_credit_without_freeing_draws_one_window_of_messages_and_no_key() {
    run(async {
        let (peer, server) = Peer::with(&options().small_message_len(64).window(64)).await;
        let mut sends = Vec::from_iter((0..70).map(|_| server.send(&[1; 65])));
        sends.retain_mut(|send| poll_once(send).is_pending());
        for _ in 0..64 {
            assert_eq!(peer.message().await.0, [1; 65]);
        }
        peer.settle().await;
        assert_eq!(server.stats().waiting, 6);
        peer.send_frame(&freed(0, 1)).await.unwrap();
        peer.message().await;
        peer.settle().await;
        assert_eq!(server.stats().waiting, 5);
    });
}

#[test]
fn a_body_that_stops_half_way_does_not_keep_its_buffer() {
    run(async {
        let hasty = options().raw(|raw| raw.timeout(Duration::from_secs(3)));
        let stop_after = async |rest: Vec<u8>| {
            let (peer, server) = Peer::with(&hasty).await;
            peer.send_frame(&[numbered(START, 6 << 20), rest].concat()).await.unwrap();
            let error = server.closed().await;
            assert!(
                error.kind() == ErrorKind::TimedOut && error.to_string().contains("no more of its message"),
                "{error}"
            );
            until(|| server.pool().registered_bytes() - server.pool().idle_bytes() < 1 << 20).await;
        };
        join!(stop_after(record(PART, b"1")), stop_after(numbered(DIRECT, 6 << 20)));
    });
}
