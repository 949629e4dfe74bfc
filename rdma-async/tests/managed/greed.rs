//! An untrusted peer gets no more than its caps, and cannot make us allocate without bound.

use rdma_async::{Access, ErrorKind, RetryCount};

use crate::imitation::{Need, has, needs};
use crate::peer::*;
use crate::support::managed::options;
use crate::support::{self, *};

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
fn sending_without_credit_ends_the_connection_and_keeps_what_came_before() {
    run(async {
        let (peer, server) = Peer::with(&options().window(4)).await;
        for number in 0..5 {
            let _ = peer.send(MESSAGE, &[number]).await;
        }
        assert_broken(&server, "without a credit").await;
        for number in 0..4 {
            assert_eq!(server.recv().await.unwrap()[..], [number]);
        }
        assert_eq!(server.recv().await.unwrap_err().kind(), ErrorKind::Protocol);

        if !has(Need::Immediates) {
            return;
        }
        let (peer, server) = Peer::with(&options()).await;
        let region = peer.request(8, 0, Access::REMOTE_WRITE).await.unwrap().region;
        for number in 0..9 {
            let _ = peer.raw.write(b"", region).immediate(number).await;
        }
        assert_broken(&server, "without a credit").await;
    });
}

#[test]
fn announced_messages_take_memory_only_as_they_are_read() {
    const LEN: usize = 1 << 20;
    run(async {
        let (peer, server) = Peer::with(&options().prefetch(LEN)).await;
        let memory = peer.raw.resources().expose(peer.raw.pool().zeroed(LEN).unwrap(), READ).unwrap();
        for _ in 0..16 {
            peer.send(LARGE, &memory.remote().to_bytes()).await.unwrap();
        }
        assert_eq!(peer.expect(FETCHED).await, 1u32.to_be_bytes());
        peer.settle().await;
        assert!(server.pool().registered_bytes() < 2 * LEN);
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
    [&HELLO[..22], &[0, 0]].concat()
}

#[test]
fn asking_without_taking_the_answers_ends_the_connection() {
    run(async {
        for kind in [PING, LARGE] {
            let (peer, server) =
                Peer::using(&modest_hello(), support::options(), &options().max_leases(0)).await;
            let memory = peer.raw.resources().expose(peer.raw.pool().zeroed(1).unwrap(), READ).unwrap();
            let body = if kind == LARGE { memory.remote().to_bytes().to_vec() } else { Vec::new() };
            // It keeps within its own credits, and never returns ours.
            let (mut credits, mut sent) = (8, 0);
            while peer.raw.send(&frame(kind, [0; 3], &body)).await.is_ok() {
                (credits, sent) = (credits - 1, sent + 1);
                assert!(sent < 400);
                if kind == LARGE && server.recv().await.is_err() {
                    break;
                }
                while credits == 0
                    && let Ok(answer) = peer.raw.recv().await
                {
                    credits += answer[if kind == LARGE { 3 } else { 7 }];
                }
            }
            assert_broken(&server, "takes no answers").await;
        }
    });
}

#[test]
fn giving_credit_without_receiving_ends_the_connection() {
    needs!(LateReceives);
    run(async {
        // Inline frames and buffered ones are posted in different ways.
        for len in [1, 4096] {
            let patient = options().raw(|raw| raw.rnr_retries(RetryCount::MAX).send_depth(4));
            let (peer, server) =
                Peer::using(HELLO, support::options().receive_depth(1).receive_len(5000), &patient).await;
            let mut sent = 0;
            while server.send(&vec![0; len]).await.is_ok() {
                // The credit rides on a message, so it is back before the server runs short.
                let _ = peer.raw.send(&frame(MESSAGE, [1, 0, 0], b"")).await;
                let _ = server.recv().await;
                sent += 1;
                assert!(sent < 100);
            }
            assert_broken(&server, "receives nothing").await;
        }
    });
}

#[test]
fn giving_credit_without_fetching_exposes_at_most_64_messages() {
    run(async {
        let (peer, server) = Peer::with(&options().small_message_len(64)).await;
        let sends = Vec::from_iter((0..70).map(|_| pending(server.send(&[0; 65]))));
        for _ in 0..64 {
            peer.expect(LARGE).await;
            peer.raw.send(&frame(CREDITS, [1, 0, 0], b"")).await.unwrap();
        }
        peer.settle().await;
        drop(sends);
    });
}

#[test]
fn a_body_that_stops_half_way_does_not_keep_its_buffer() {
    run(async {
        let hasty = options().raw(|raw| raw.timeout(std::time::Duration::from_secs(3)));
        let (peer, server) = Peer::using(&[HELLO, BULK].concat(), support::options(), &hasty).await;
        let byte = peer.raw.resources().expose(peer.raw.pool().zeroed(1).unwrap(), READ).unwrap();
        peer.send(START, &(6u32 << 20).to_be_bytes()).await.unwrap();
        peer.send(PIECE, &byte.remote().to_bytes()).await.unwrap();
        assert!(server.closed().await.to_string().contains("no more of its message"));
        until(|| server.pool().registered_bytes() - server.pool().idle_bytes() < 1 << 20).await;
    });
}
