//! Bad frames, foreign protocols and silence end their own connection alone, with a clear error.

use std::time::Duration;

use futures::future::{Either, select};
use futures::join;
use rdma_async::managed::{ByteStream, Connection, Listener, LoanEnd};
use rdma_async::{Access, ErrorKind};

use crate::imitation::needs;
use crate::peer::*;
use crate::support::managed::{options, pair, works};
use crate::support::{self, *};

#[test]
fn a_bad_frame_ends_its_connection_alone() {
    let cases = [
        (vec![MESSAGE], "a record is cut short"),
        (vec![MESSAGE, 0, 0, 0, 2, 0], "a record is cut short"),
        (numbered(BYTES, u32::MAX), "a record is cut short"),
        (record(RELEASE, &[0; 4]), "a record is cut short"),
        (vec![SHRINK, NOTICE, 0], "a record is cut short"),
        (vec![0], "unknown kind 0x00"),
        (vec![PAD + 1], "unknown kind 0x19"),
        (vec![SHRINK, 0x63], "unknown kind 0x63"),
        (credit(0, RECEIVE_LEN), "a credit out of range"),
        (credit(1, 127), "a credit out of range"),
        (credit(1, (1 << 23) + 1), "a credit out of range"),
        (credit(4097, RECEIVE_LEN), "a credit out of range"),
        (credit(2048, RECEIVE_LEN).repeat(2), "a credit out of range"),
        (freed(0, 1), "freed more than we had sent"),
        (freed(1, 1), "freed more than we had sent"),
        (freed(2, 1), "freed more than we had sent"),
        (freed(3, u32::MAX), "freed more than we had sent"),
        (freed(4, 0), "unknown window"),
        (numbered(PONG, 100), "more SENDs than we had posted"),
        (numbered(CLOSE, 100), "more SENDs than we had posted"),
        (record(MESSAGE, &[0; 101]), "a message of 101 bytes, but the limit is 100"),
        (numbered(START, u32::MAX), "a message of 4294967295 bytes, but the limit is 100"),
        ([vec![FINISH], record(MESSAGE, b"")].concat(), "a message after its last one"),
        ([numbered(CLOSE, 0), numbered(START, 1)].concat(), "a message after its last one"),
        (record(REQUEST, &request(8, 0, Access::BIND_WINDOW)), "unknown rights"),
        (record(REQUEST, &[0; 12]), "a request has no number"),
        (record(RENEW, &[0; 6]), "a request has no number"),
        (record(LEND, &[&offer(1)[..15], &[0xff; 20]].concat()), "past the end of the address space"),
        (record(LEND, &offer(1)).repeat(2), "it lent more than we hold, or one lease twice"),
        (record(LEND, &[&[0, 1], &offer(1)[2..]].concat()), "its answer fits no request of ours"),
        (record(RENEW, &[0, 1, 0, 0, 0, 0]), "a lease that it does not hold"),
        (record(RELEASE, &[0; 5]), "a lease that it does not hold"),
        (record(RELEASE, &[0, 0, 0, 0, 2]), "unknown flag"),
        (numbered(STOPPED, 0), "a lease that it does not hold"),
        (record(RENEWED, &[0, 1]), "its answer fits no request of ours"),
        (record(REFUSE, &[0, 0, 1]), "its answer fits no request of ours"),
        (record(REFUSE, &[0, 1, 9]), "unknown reason"),
    ];
    run(async {
        let (a, b) = pair(&options().max_message_len(100)).await;
        for (frame, cause) in cases {
            let (peer, server) = Peer::with(&b.options()).await;
            let _ = peer.send_frame(&frame).await;
            assert_broken(&server, cause).await;
            assert_eq!(server.send(b"").await.unwrap_err().kind(), ErrorKind::Protocol);
            assert_eq!(peer.next().await.unwrap_err().kind(), ErrorKind::Disconnected);
            works(&a, &b).await;
        }
    });
}

#[test]
fn a_bad_part_of_a_message_or_stream_ends_its_connection() {
    const MISFIT: &str = "a part does not fit its message's length";
    const INSIDE: &str = "a record inside a message";
    const FULL: &str = "a message without room in the window";
    let start = |len| numbered(START, len);
    let part = |len| record(PART, &vec![0; len]);
    let direct = |len| numbered(DIRECT, len);
    let cases = [
        (vec![start(0)], "an empty message in parts"),
        (vec![start(1 << 20)], "but the limit is 100000"),
        (vec![part(1)], "a part of no message"),
        (vec![direct(1)], "a part of no message"),
        (vec![vec![ABORT]], "a part of no message"),
        (vec![start(8), part(8), vec![ABORT]], "a part of no message"),
        (vec![start(8), vec![ABORT], part(8)], "a part of no message"),
        (vec![start(8), part(9)], MISFIT),
        (vec![start(8), part(0)], MISFIT),
        (vec![start(8), part(1), direct(8)], MISFIT),
        (vec![start(8), direct(0)], MISFIT),
        (vec![start(8), direct(4), vec![0; 5]], MISFIT),
        (vec![start(8), direct(4), vec![]], MISFIT),
        (vec![start(8), [direct(8), vec![PING]].concat()], "a record after a Direct"),
        (vec![start(8), record(MESSAGE, b"")], INSIDE),
        (vec![start(8), part(1), start(8)], INSIDE),
        (vec![start(8), record(BYTES, b"1")], INSIDE),
        (vec![start(8), vec![FINISH]], INSIDE),
        (vec![start(8), numbered(CLOSE, 0)], INSIDE),
        (vec![start(5000), part(4000), part(1000), start(5000), part(1)], FULL),
        (vec![record(MESSAGE, b""); 5], FULL),
        (vec![record(BYTES, b"")], "bytes without room in the window"),
        (vec![record(BYTES, &[0; 4096]); 17], "bytes without room in the window"),
        (vec![vec![FINISH], record(BYTES, b"1")], "a message after its last one"),
        (vec![numbered(NOTICE, 0); 9], "a notice without room in the window"),
    ];
    run(async {
        let server = options().max_message_len(100_000).prefetch(8).window(4);
        for (frames, cause) in cases {
            let (peer, server) = Peer::with(&server).await;
            for frame in frames {
                let _ = peer.send_frame(&frame).await;
            }
            assert_broken(&server, cause).await;
        }
    });
}

#[test]
fn odd_frames_that_keep_to_the_format_are_taken() {
    let frames = [
        vec![],
        numbered(RECALL, 7),
        [numbered(IMMEDIATE, 1), numbered(START, 9), record(PART, b"never"), vec![ABORT]].concat(),
        [numbered(START, 6), numbered(NOTICE, 2), record(PART, b"a"), numbered(DIRECT, 4)].concat(),
        b"bcd".to_vec(),
        b"e".to_vec(),
        [record(PART, b"f"), numbered(IMMEDIATE, 3), record(MESSAGE, b""), vec![FINISH]].concat(),
    ];
    run(async {
        let (peer, server) = Peer::with(&options()).await;
        for frame in frames {
            peer.send_frame(&frame).await.unwrap();
        }
        for expected in [(&b"abcdef"[..], None), (b"", Some(3))] {
            let message = server.recv().await.unwrap();
            assert_eq!((&message[..], message.immediate()), expected);
        }
        assert_eq!(server.recv().await.unwrap_err().kind(), ErrorKind::Closed);
        assert_eq!(server.recv_immediate().await.unwrap(), 2);
        peer.settle().await;
    });
}

#[test]
fn stopping_a_lease_that_was_not_recalled_ends_the_connection() {
    run(async {
        let (peer, server) = Peer::with(&options()).await;
        let mut loan = server.lend(server.pool().zeroed(8).unwrap(), Access::REMOTE).await.unwrap();
        let _ = peer.send(STOPPED, &peer.lent().await.number).await;
        assert_broken(&server, "it stopped a lease that was not recalled").await;
        assert_eq!(loan.ended().await.unwrap().1, LoanEnd::Disconnected);
    });
}

#[test]
fn a_frame_that_is_too_big_or_lent_memory_that_is_not_there_fails_the_reader() {
    needs!(Acknowledgements);
    run(async {
        let (peer, server) = Peer::with(&options()).await;
        let _ = peer.send(MESSAGE, &[0; RECEIVE_LEN]).await;
        let error = server.recv().await.unwrap_err();
        assert!(error.status().is_some() && error.to_string().contains("receive"), "{error}");

        let (peer, server) = Peer::with(&options()).await;
        peer.send(LEND, &offer(1)).await.unwrap();
        let remote = server.recv_lent().await.unwrap();
        let (read, buffer) = remote.read(server.pool().zeroed(8).unwrap(), 0).await.unwrap_err().into_parts();
        assert!(buffer.is_some());
        for error in [read, server.recv().await.unwrap_err()] {
            assert!(error.status().is_some() && error.to_string().contains("READ"), "{error}");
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
    let mut rng = rng();
    let limits = options().max_message_len(1 << 16).max_requested_bytes(1 << 16).max_leases(4);
    run(async {
        for _ in 0..scaled(40) {
            let (peer, server) = Peer::with(&limits).await;
            // These give its frames something to refer to.
            let loan = server.lend(server.pool().zeroed(8).unwrap(), Access::REMOTE).await.unwrap();
            server.send(&[0; 5000]).await.unwrap();
            let asking = pending(server.request_memory(1, Access::empty()));
            for _ in 0..8 {
                // Records of the right length, and mostly of zeros, get past the decoder.
                let kind = rng.u8(MESSAGE..=PAD);
                let mut body = vec![0; fields_len(kind).unwrap_or(3)];
                body.iter_mut().for_each(|byte| *byte = [rng.u8(..), 1, 0][rng.usize(..16).min(2)]);
                match kind {
                    CREDIT => body = credit(1, RECEIVE_LEN).split_off(1),
                    START | DIRECT => body[3] = 3,
                    REQUEST..=REFUSE => body[1] = 1,
                    _ => {}
                }
                let _ = peer.send(kind, &body).await;
            }
            // A `DIRECT` can take any frame for a part of its message, so only leaving is sure to end it.
            let _ = peer.raw.close().await;
            let _ = asking.await;
            while server.recv_handed_back().await.is_ok() {}
            assert_eq!(loan.revoke().unwrap()[..], [0; 8]);
            assert!(server.pool().registered_bytes() < 1 << 20);
        }
    });
}

/// Hellos that cannot be accepted, and what is said about each.
fn foreign_hellos() -> [(Vec<u8>, &'static str); 5] {
    let version_1 = b"rdmamc\0\x01\0\0\x10\0\x04\0\0\0\0\x10\0\x08\0\x08\x01\0\x01\0\0\0\0\x40\0\0";
    [
        (Vec::new(), "only one end speaks the managed protocol of rdma-async"),
        (b"GET / HTTP/1.1".to_vec(), "only one end speaks the managed protocol of rdma-async"),
        (version_1.to_vec(), "one end speaks version 1 of the managed protocol, and the other version 2"),
        (
            [b"rdmamc\0\x03", &HELLO[8..]].concat(),
            "one end speaks version 3 of the managed protocol, and the other version 2",
        ),
        ([&HELLO[..16], &[0xff; 2], &HELLO[18..]].concat(), "a window must be from 1 to 4096"),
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
        let (peer, _server) = Peer::using(&[HELLO, &[0xfe; 32]].concat(), peer_options(), &options()).await;
        peer.settle().await;
        let (ours, rest) = peer.raw.peer_private_data().split_at(HELLO.len());
        // The default limits: 4 KiB, 64 MiB, 1,024 messages, 256 leases and 4 MiB.
        assert_eq!(ours, b"rdmamc\0\x02\0\0\x10\0\x04\0\0\0\x04\0\x01\0\0\x40\0\0");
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
            assert_eq!(peer.next().await.unwrap().0, PING);
            peer.pong().await.unwrap();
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
