//! A peer that speaks the wire format by hand, and breaks its rules.

use std::net::{IpAddr, SocketAddr};

use rdma_async::rails::{Listener, Peer, Rails};
use rdma_async::{Connection, ErrorKind};

use crate::support::rails::*;
use crate::support::*;

const MESSAGE: u8 = 0;
const READ: u8 = 1;
const EXPECT: u8 = 2;
const DONE: u8 = 5;
const VERDICT: u8 = 10;

fn hello(session: &[u8], nics: [u8; 2]) -> Vec<u8> {
    [b"rdmarl\0\x01", session, &[0; 8], &nics].concat()
}

fn frame(answers: u8, received: u64, offset: u64, bytes: &[u8]) -> Vec<u8> {
    [&[1, answers][..], &received.to_be_bytes(), &offset.to_be_bytes(), bytes].concat()
}

fn record(kind: u8, number: u64, payload: &[u8]) -> Vec<u8> {
    [&[kind][..], &number.to_be_bytes(), &(payload.len() as u32).to_be_bytes(), payload].concat()
}

async fn connect(address: SocketAddr, hello: &[u8]) -> rdma_async::Result<Connection> {
    Connection::connect_with(address, &options().private_data(hello)).await
}

async fn listen() -> Listener {
    Rails::open_with(&on_default_device(1)).unwrap().listen((host(), 0)).await.unwrap()
}

/// Greets with so many NICs, and returns the session and the address for rails.
async fn greet(listener: &Listener, nics: usize) -> rdma_async::Result<(Vec<u8>, SocketAddr)> {
    let first = connect(listener.local_addr(), &hello(&[0; 8], [0, 0])).await?;
    first.send(&vec![1; 16 + 18 * nics]).unsignalled().await?;
    let greeting = first.recv().await?;
    Ok((greeting[8..16].into(), (host(), u16::from_be_bytes([greeting[32], greeting[33]])).into()))
}

struct Impostor {
    rail: Connection,
    server: Peer,
    offset: u64,
}

impl Impostor {
    async fn join(listener: &Listener) -> Self {
        let (session, address) = greet(listener, 1).await.unwrap();
        let rail = connect(address, &hello(&session, [0, 0])).await.unwrap();
        rail.send(&frame(0, 0, 0, b"")).await.unwrap();
        rail.recv().await.unwrap();
        Self { rail, server: listener.accept().await.unwrap(), offset: 0 }
    }

    /// Sends each frame once the one before has been answered, for as long as the rail lasts.
    async fn say(&mut self, stream: &[u8]) {
        for bytes in stream.chunks(4078) {
            let _ = self.rail.send(&frame(0, 0, self.offset, bytes)).unsignalled().await;
            self.offset += bytes.len() as u64;
            while self.rail.recv().await.is_ok_and(|frame| frame[1] == 0) {}
        }
    }

    async fn ends_for(self, cause: &str) {
        let error = self.server.closed().await;
        assert!(error.kind() == ErrorKind::Protocol && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn each_broken_rule_ends_that_peer_with_its_cause() {
    run(async {
        let listener = listen().await;
        let frames = [
            (vec![1; 17], "cut short"),
            (frame(9, 0, 0, b""), "miscounts"),
            (frame(0, 1, 0, b""), "acknowledges what was not sent"),
            (frame(0, 0, u64::MAX, b"x"), "gap"),
        ];
        for (frame, cause) in frames {
            let impostor = Impostor::join(&listener).await;
            let _ = impostor.rail.send(&frame).await;
            impostor.ends_for(cause).await;
        }
        let streams = [
            (record(12, 0, b""), "unknown kind"),
            ([&[MESSAGE][..], &[0xff; 12]].concat(), "4294967295 bytes, but the limit is 1048576"),
            (record(DONE, 0, &[0; 4097]), "the limit is 4096"),
            (record(DONE, 0, b""), "not expected"),
            (record(READ, 1, b""), "more messages than were sent"),
            (record(VERDICT, 1, b""), "check that was not made"),
            (record(EXPECT, 1, b"").repeat(2), "repeats a ticket"),
            ((0..=1 << 16).flat_map(|ticket| record(EXPECT, ticket, b"")).collect(), "more than 65536"),
            (record(MESSAGE, 0, b"").repeat((1 << 14) + 1), "beyond its window"),
        ];
        for (stream, cause) in streams {
            let mut impostor = Impostor::join(&listener).await;
            impostor.say(&stream).await;
            impostor.ends_for(cause).await;
        }
    });
}

#[test]
fn bytes_that_come_again_are_taken_once() {
    run(async {
        let mut impostor = Impostor::join(&listen().await).await;
        let stream =
            [record(MESSAGE, 0, b"one"), record(MESSAGE, 0, b"two"), record(MESSAGE, 0, b"end")].concat();
        for range in [0..20, 0..5, 10..40, 40..48] {
            impostor.offset = range.start as u64;
            impostor.say(&stream[range]).await;
        }
        for message in [b"one", b"two", b"end"] {
            assert_eq!(impostor.server.recv().await.unwrap(), message);
        }
    });
}

#[test]
fn random_records_never_panic_and_a_close_still_ends_the_peer() {
    let mut random = rng();
    run(async {
        let listener = listen().await;
        for _ in 0..scaled(10) {
            let mut impostor = Impostor::join(&listener).await;
            let expected = impostor.server.expect().unwrap();
            for _ in 0..20 {
                let number = random.choice([0, 1, u64::MAX, expected.ticket()]).unwrap();
                let kind = random.choice([0, 2, 3, 4, 7, 8, 9, random.clone().u8(..12)]).unwrap();
                let payload =
                    pattern(if matches!(kind, 0 | 9) { random.usize(..100) } else { 0 }, random.u64(..));
                impostor.say(&record(kind, number, &payload)).await;
            }
            drop(impostor.rail);
            impostor.server.close().await.unwrap();
            expected.cancel().await.unwrap();
        }
    });
}

#[test]
fn a_bad_greeting_or_a_rail_of_no_session_is_turned_away_and_the_listener_goes_on() {
    run(async {
        let listener = listen().await;
        for nics in [0, 33] {
            assert_eq!(greet(&listener, nics).await.unwrap_err().kind(), ErrorKind::Disconnected);
        }
        let (session, address) = greet(&listener, 1).await.unwrap();
        for hello in [hello(&[7; 8], [0, 0]), hello(&session, [1, 0]), hello(&session, [0, 1])] {
            let error = connect(address, &hello).await.unwrap_err();
            assert!(error.to_string().contains("closed or restarted"), "{error}");
        }
        let mut impostor = Impostor::join(&listener).await;
        impostor.say(&record(MESSAGE, 0, b"in")).await;
        assert_eq!(impostor.server.recv().await.unwrap(), b"in");
    });
}

#[test]
fn a_rail_that_never_came_up_keeps_its_cause_when_the_server_has_given_up() {
    run(async {
        let listener = rdma_async::Listener::bind((host(), 0)).await.unwrap();
        let address = listener.local_addr();
        let accepting = options().private_data(&hello(&[0; 8], [0, 0]));
        let server = async {
            let first = listener.next_request().await.unwrap().accept_async(&accepting).await.unwrap();
            first.recv().await.unwrap();
            let ip = match address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            let nic = [&ip.octets()[..], &address.port().to_be_bytes()].concat();
            first.send(&[&[1; 16][..], &nic, &nic].concat()).unsignalled().await.unwrap();

            // The first NIC's rail comes up. A third attempt of the other shows that the second was heard of.
            let mut reasons = ["no memory", "the peer has closed or restarted"].into_iter();
            let (mut rails, mut unanswered) = (Vec::new(), None);
            while rails.is_empty() || unanswered.is_none() {
                let request = listener.next_request().await.unwrap();
                if request.private_data()[25] == 0 {
                    let rail = request.accept_async(&accepting).await.unwrap();
                    rail.recv().await.unwrap();
                    rail.send(&frame(1, 0, 0, b"")).await.unwrap();
                    rails.push(rail);
                } else if let Some(reason) = reasons.next() {
                    request.reject(reason.as_bytes()).unwrap();
                } else {
                    unanswered = Some(request);
                }
            }
            (first, rails, unanswered)
        };
        let client = Rails::open_with(&on_default_device(1).stall_timeout(PATIENCE / 20)).unwrap();
        let (peer, _held) = futures::join!(client.connect(address), server);
        let error = peer.unwrap().stats()[1].last_error.clone().unwrap();
        assert!(error.rejection().unwrap().starts_with(b"no memory"), "{error}");
    });
}
