//! Bad frames, foreign protocols and silence end their own connection alone, with a clear error.

use std::time::Duration;

use futures::future::{Either, select};
use futures::join;
use rdma_async::managed::{ByteStream, Connection, Listener};
use rdma_async::{Access, ErrorKind};

use crate::imitation::needs;
use crate::peer::*;
use crate::support::managed::{options, pair, works};
use crate::support::{self, *};

#[test]
fn a_bad_frame_ends_its_connection_alone() {
    let one = |kind, body: &[u8]| vec![frame(kind, [0; 3], body)];
    let cases = [
        (vec![vec![]], "cut short"),
        (vec![vec![MESSAGE, 0, 0, 0, 0, 0, 0]], "cut short"),
        (one(RELEASE, &[0; 4]), "cut short"),
        (one(PING, &[0]), "too long"),
        (one(0, b""), "unknown kind 0x0000"),
        (one(16, b""), "unknown kind 0x1000"),
        (vec![vec![MESSAGE, 1, 0, 0, 0, 0, 0, 0]], "unknown kind 0x0101"),
        (vec![frame(CREDITS, [0, 1, 0], b"")], "more credits than we had spent"),
        (one(MESSAGE, &[0; 101]), "101 bytes, but the limit is 100"),
        (one(LARGE, &nowhere(5 << 30)), "but the limit is 100"),
        (one(LARGE, &[0xff; 20]), "past the end of the address space"),
        (one(FETCHED, &[0xff; 4]), "more messages than we had announced"),
        ([one(FINISH, b""), one(MESSAGE, b"")].concat(), "after its last one"),
        ([one(CLOSE, b""), one(LARGE, &nowhere(1))].concat(), "after its last one"),
        (one(REQUEST, &request(8, 0, Access::BIND_WINDOW)), "unknown rights"),
        (one(REQUEST, &[0; 12]), "no number"),
        ([one(LEND, &offer(1)), one(LEND, &offer(1))].concat(), "one lease twice"),
        (one(RENEW, &[0, 1, 0, 0, 0, 0]), "does not hold"),
        (one(RELEASE, &[0; 5]), "does not hold"),
        (one(RELEASE, &[0, 0, 0, 0, 2]), "unknown flag"),
        (one(RENEWED, &[0, 1]), "fits no request"),
        (one(REFUSE, &[0, 0, 1]), "fits no request"),
        (one(REFUSE, &[0, 1, 9]), "unknown reason"),
    ];
    run(async {
        let ((a, b), own) = (pair(&options().max_message_len(100)).await, support::options());
        for (frames, cause) in cases {
            let (peer, server) = Peer::using(HELLO, own.clone(), &b.options()).await;
            for frame in frames {
                let _ = peer.raw.send(&frame).await;
            }
            assert_broken(&server, cause).await;
            assert_eq!(server.send(b"").await.unwrap_err().kind(), ErrorKind::Protocol);
            assert_eq!(peer.next().await.unwrap_err().kind(), ErrorKind::Disconnected);
            works(&a, &b).await;
        }
    });
}

#[test]
fn a_bad_frame_of_the_bulk_extension_ends_its_connection() {
    let start = |len: u32| (START, len.to_be_bytes().to_vec());
    let (part, piece) = (|len| (PART, vec![0; len]), |len| (PIECE, nowhere(len).to_vec()));
    let cases = [
        (vec![(LARGE, nowhere(8).to_vec())], "unknown kind 0x0200"),
        (vec![start(0)], "empty body"),
        (vec![start(1 << 20)], "but the limit is 100000"),
        (vec![part(1)], "body of no message"),
        (vec![start(8), part(9)], "its message's length"),
        (vec![start(8), part(0)], "its message's length"),
        (vec![start(8), piece(9)], "its message's length"),
        (vec![start(8), part(8), start(8), part(1)], "does not keep to the byte window"),
        (vec![start(99_000), part(1), piece(1)], "a piece after a part"),
        (vec![start(8), part(1), (ABORT, vec![])], "cannot withdraw"),
        (vec![(BYTES, vec![])], "does not keep to the byte window"),
        (vec![(BYTES, vec![0; 4096]); 17], "does not keep to the byte window"),
        (vec![(PROGRESS, vec![0, 0, 0, 1, 0, 0, 0, 0])], "more progress"),
        (vec![(PROGRESS, vec![0, 0, 0, 0, 0, 0, 0, 1])], "more progress"),
        (vec![(FINISH, vec![]), (BYTES, vec![0])], "after its last one"),
        (vec![(NOTICE, vec![0; 4]); 9], "without a credit"),
    ];
    run(async {
        let (server, own) = (options().max_message_len(100_000).prefetch(8), support::options());
        for (frames, cause) in cases {
            let (peer, server) = Peer::using(&[HELLO, BULK].concat(), own.clone(), &server).await;
            for (kind, body) in frames {
                let _ = peer.send(kind, &body).await;
            }
            assert_broken(&server, cause).await;
        }
    });
}

#[test]
fn a_frame_that_is_too_big_or_a_message_that_is_not_there_fails_the_reader() {
    needs!(Acknowledgements);
    run(async {
        for (kind, body, operation) in [(MESSAGE, &[0; 4097][..], "receive"), (LARGE, &nowhere(8), "READ")] {
            let (peer, server) = Peer::with(&options()).await;
            let _ = peer.send(kind, body).await;
            let error = server.recv().await.unwrap_err();
            assert!(error.status().is_some() && error.to_string().contains(operation), "{error}");
        }
    });
}

#[test]
fn a_grant_of_something_else_than_was_asked_for_is_refused() {
    run(async {
        let (peer, server) = Peer::with(&options()).await;
        let answer = async {
            let request = peer.expect(REQUEST).await;
            let _ = peer.send(LEND, &[&request[..2], &offer(0)[2..]].concat()).await;
        };
        let (asked, ()) = join!(server.request_memory(9, Access::REMOTE_READ), answer);
        assert_eq!(asked.unwrap_err().kind(), ErrorKind::Protocol);
    });
}

#[test]
fn random_frames_never_panic_or_take_much_memory() {
    const BODY_LENS: [usize; 16] = [0, 3, 20, 0, 4, 0, 0, 0, 35, 12, 6, 2, 3, 5, 4, 0];
    let (mut rng, own) = (rng(), support::options());
    let limits = options().max_message_len(1 << 16).max_requested_bytes(1 << 16).max_leases(4);
    run(async {
        for _ in 0..scaled(40) {
            let (peer, server) = Peer::using(HELLO, own.clone(), &limits).await;
            // These give its frames something to refer to.
            let loan = server.lend(server.pool().zeroed(8).unwrap(), Access::REMOTE).await.unwrap();
            let busy = (pending(server.send(&[0; 5000])), pending(server.request_memory(1, Access::empty())));
            for _ in 0..8 {
                // Frames of the right length, and mostly of zeros, get past the decoder.
                let kind = rng.usize(1..BODY_LENS.len());
                let mut body = vec![0; BODY_LENS[kind]];
                body.iter_mut().for_each(|byte| *byte = [rng.u8(..), 1, 0][rng.usize(..16).min(2)]);
                if (9..=12).contains(&kind) && body.len() > 1 {
                    body[1] = 1;
                }
                let _ = peer.send(kind as u8, &body).await;
            }
            let _ = peer.send(0, b"").await;
            let _ = join!(busy.0, busy.1);
            while server.recv_handed_back().await.is_ok() {}
            assert_eq!(loan.revoke().unwrap()[..], [0; 8]);
            assert!(server.pool().registered_bytes() < 1 << 20);
        }
    });
}

/// Hellos that cannot be accepted, and what is said about each.
fn foreign_hellos() -> [(Vec<u8>, &'static str); 4] {
    [
        (Vec::new(), "only one end speaks"),
        (b"GET / HTTP/1.1".to_vec(), "only one end speaks"),
        ([b"rdmamc\0\x02", &HELLO[8..]].concat(), "version 2 is unknown"),
        ([&HELLO[..16], &[0xff; 8]].concat(), "a window must be"),
    ]
}

#[test]
fn a_client_of_another_protocol_or_version_is_told_why_it_is_rejected() {
    run(async {
        let listener = Listener::bind_with((host(), 0), &options()).await.unwrap();
        let mut accepting = Box::pin(listener.accept());
        for (hello, cause) in foreign_hellos() {
            let own = support::options().private_data(&hello);
            let connecting = Box::pin(rdma_async::Connection::connect_with(listener.local_addr(), &own));
            let Either::Left((Err(error), _)) = select(connecting, &mut accepting).await else {
                panic!("it was accepted")
            };
            assert!(error.kind() == ErrorKind::Rejected && error.to_string().contains(cause), "{error}");
        }
        let options = options();
        let (a, (b, _)) =
            futures::try_join!(Connection::connect_with(listener.local_addr(), &options), accepting).unwrap();
        works(&a, &b).await;
    });
}

#[test]
fn a_server_of_another_protocol_or_version_is_named() {
    run(async {
        for (hello, cause) in foreign_hellos() {
            let (own, options) = (support::options().private_data(&hello), options());
            let listener = rdma_async::Listener::bind_with((host(), 0), &own).await.unwrap();
            let error = join!(Connection::connect_with(listener.local_addr(), &options), listener.accept())
                .0
                .unwrap_err();
            let names = |what: &str| error.to_string().contains(what);
            assert!(
                error.kind() == ErrorKind::Protocol && names(cause) && names(&host().to_string()),
                "{error}"
            );
        }
    });
}

#[test]
fn a_later_extension_of_the_hello_is_ignored_and_ours_ends_in_zeros() {
    run(async {
        let (peer, _server) =
            Peer::using(&[HELLO, &[0xfe; 32]].concat(), support::options(), &options()).await;
        peer.settle().await;
        let (ours, rest) = peer.raw.peer_private_data().split_at(HELLO.len() + 8);
        assert!(ours.starts_with(&HELLO[..8]) && ours.ends_with(&[1, 0, 0, 0, 0, 0x40, 0, 0]));
        assert!(rest.iter().all(|&byte| byte == 0));
    });
}

#[test]
fn a_peer_that_vanishes_after_its_last_message_has_not_taken_ours() {
    run(async {
        let (peer, server) = Peer::with(&options()).await;
        peer.send(FINISH, b"").await.unwrap();
        drop(peer);
        assert_eq!(server.recv_lent().await.unwrap_err().kind(), ErrorKind::Disconnected);
        assert_eq!(server.recv().await.unwrap_err().kind(), ErrorKind::Closed);
        let closed = futures::AsyncWriteExt::close(&mut ByteStream::new(server)).await;
        assert_eq!(closed.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    });
}

#[test]
fn keep_alive_spares_a_peer_that_answers_and_notices_one_whose_program_has_hung() {
    run(async {
        let (peer, server) = Peer::with(&options().keep_alive(Some(Duration::from_millis(400)))).await;
        let mut loan = server.lend(server.pool().zeroed(8).unwrap(), Access::REMOTE).await.unwrap();
        peer.lent().await;
        for _ in 0..3 {
            peer.expect(PING).await;
            peer.send(PONG, b"").await.unwrap();
        }
        // Its device still acknowledges everything.
        let error = server.recv().await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::TimedOut && error.to_string().contains("silent for 1.2s"),
            "{error}"
        );
        loan.ended().await.unwrap();
    });
}
