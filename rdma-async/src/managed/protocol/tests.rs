use std::collections::VecDeque;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rdma_core_safe::{Access, RemoteKey, RemoteRegion};

use super::*;

fn config(cases: u32) -> ProptestConfig {
    let variable = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (rng_seed, cases) =
        (RngSeed::Fixed(variable("RDMA_TEST_SEED", 1)), cases * variable("RDMA_TEST_SCALE", 1) as u32);
    ProptestConfig { rng_seed, cases, failure_persistence: None, ..ProptestConfig::default() }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn encoded(frame: Frame, credits: [u16; 3]) -> Vec<u8> {
    let mut bytes = vec![0; LONGEST_FIXED];
    let len = frame.encode(credits, &mut bytes);
    bytes.truncate(len);
    bytes
}

/// Version 1, frozen: each frame's kind and body.
fn version_1() -> Vec<(Frame, &'static str, &'static str)> {
    let region = RemoteRegion::new(0x11, 0x22, RemoteKey(0x33)).unwrap();
    let grant = Grant { lease: 7, access: Access::REMOTE_READ, term_millis: 0x44, region };
    vec![
        (Frame::Message, "01", ""),
        (Frame::Large(region), "02", "0000000000000011 0000000000000022 00000033"),
        (Frame::Credits, "03", ""),
        (Frame::Fetched(9), "04", "00000009"),
        (Frame::Finish, "05", ""),
        (Frame::Ping, "06", ""),
        (Frame::Pong, "07", ""),
        (
            Frame::Lend { request: 5, grant },
            "08",
            "0005 00000007 04 0000000000000044 0000000000000011 0000000000000022 00000033",
        ),
        (
            Frame::Request { request: 5, access: Access::REMOTE, align_log2: 12, len: 0x22 },
            "09",
            "0005 0e 0c 0000000000000022",
        ),
        (Frame::Renew { request: 5, lease: 7 }, "0a", "0005 00000007"),
        (Frame::Renewed { request: 5 }, "0b", "0005"),
        (Frame::Refuse { request: 5, reason: Refusal::Bytes }, "0c", "0005 02"),
        (Frame::Release { lease: 7, handed_back: true }, "0d", "00000007 01"),
        (Frame::Revoked { lease: 7 }, "0e", "00000007"),
        (Frame::Close, "0f", ""),
    ]
}

/// The bulk extension, frozen likewise.
fn bulk() -> Vec<(Frame, &'static str, &'static str)> {
    let region = RemoteRegion::new(0x11, 0x22, RemoteKey(0x33)).unwrap();
    vec![
        (Frame::Start(9), "10", "00000009"),
        (Frame::Part, "11", ""),
        (Frame::Piece(region), "12", "0000000000000011 0000000000000022 00000033"),
        (Frame::Abort, "13", ""),
        (Frame::Bytes, "14", ""),
        (Frame::Progress { consumed: 8, read: 9 }, "15", "00000008 00000009"),
        (Frame::Immediate(9), "16", "00000009"),
        (Frame::Notice(9), "17", "00000009"),
    ]
}

fn all_frames() -> Vec<(Frame, &'static str, &'static str)> {
    [version_1(), bulk()].concat()
}

#[test]
fn frames_keep_their_bytes() {
    for (index, (frame, kind, body)) in all_frames().into_iter().enumerate() {
        let bytes = encoded(frame, [1, 2, 3]);
        assert_eq!(hex(&bytes), format!("{kind}00000100020003{}", body.replace(' ', "")));
        let is_bulk = index >= version_1().len();
        assert_eq!(Frame::decode(&bytes, is_bulk).unwrap(), (frame, [1, 2, 3]));
        assert_eq!(Frame::decode(&bytes, !is_bulk).is_err(), is_bulk || matches!(frame, Frame::Large(_)));
    }
}

#[test]
fn the_hello_keeps_its_bytes() {
    let hello = Hello {
        small_len: 4096,
        max_message_len: 64 << 20,
        windows: [16, 8, 4],
        max_leases: 256,
        byte_window: None,
    };
    assert_eq!(hex(&hello.encode()), format!("{}0001{}", hex(b"rdmamc"), "00001000040000000010000800040100"));
    let bulk = Hello { byte_window: Some(4 << 20), ..hello };
    assert_eq!(hex(&bulk.encode()), hex(&hello.encode()) + "0100000000400000");
    for hello in [hello, bulk] {
        assert_eq!(Hello::decode(&hello.encode()).unwrap(), hello);
        assert_eq!(Hello::decode(&[hello.encode(), vec![0; 24]].concat()).unwrap(), hello);
    }
}

proptest! {
    #![proptest_config(config(2000))]

    #[test]
    fn a_damaged_frame_is_refused_or_means_exactly_its_bytes(
        which in 0..all_frames().len(),
        is_bulk in any::<bool>(),
        damage in vec((0..48usize, any::<u8>()), 0..4),
        len in proptest::option::of(0..60usize),
    ) {
        let mut bytes = encoded(all_frames()[which].0, [0; 3]);
        bytes.resize(len.unwrap_or(bytes.len()), 0xff);
        damage.into_iter().for_each(|(at, value)| bytes.get_mut(at).into_iter().for_each(|byte| *byte = value));
        match Frame::decode(&bytes, is_bulk) {
            Ok((frame @ (Frame::Message | Frame::Part | Frame::Bytes), credits)) => prop_assert!(bytes.starts_with(&encoded(frame, credits))),
            Ok((frame, credits)) => prop_assert_eq!(encoded(frame, credits), bytes),
            Err(error) => prop_assert_eq!(error.kind(), rdma_core_safe::ErrorKind::Protocol),
        }
    }

    #[test]
    fn an_accepted_hello_is_within_the_limits(tail in vec(prop_oneof![Just(0u8), Just(1), any::<u8>()], 0..28)) {
        let bytes = [&b"rdmamc\0\x01"[..], &tail].concat();
        if let Ok(hello) = Hello::decode(&bytes) {
            prop_assert!(bytes.starts_with(&hello.encode()[..24]) && Credits::receives(hello.windows) < 3 * 4096 + 7);
        }
    }
}

proptest! {
    #![proptest_config(config(100))]

    /// Two ends send, read frames and consume messages in any order.
    #[test]
    fn frames_in_flight_never_outnumber_the_receives_and_every_credit_returns(
        windows in [1..6u16, 1..6, 1..6],
        moves in vec((0..2usize, 0..3usize, 0..3usize), 0..300),
    ) {
        const CLASSES: [Class; 3] = [Class::Message, Class::Notice, Class::Control];
        let mut ends = [Credits::new(windows), Credits::new(windows)];
        let mut arriving: [VecDeque<(Option<Class>, [u16; 3])>; 2] = Default::default();
        let mut unread = [[0; 3]; 2];
        let settle = (0..100).flat_map(|turn| (0..3).flat_map(move |class| [(turn % 2, 1, 0), (turn % 2, 2, class)]));
        for (end, action, class) in moves.into_iter().chain(settle) {
            let credits = &mut ends[end];
            if action == 0 && credits.spend(CLASSES[class]) {
                let returned = if class == 1 { [0; 3] } else { credits.take_freed() };
                arriving[1 - end].push_back((Some(CLASSES[class]), returned));
            } else if action == 1 && let Some((class, returned)) = arriving[end].pop_front() {
                credits.earn(returned).unwrap();
                class.into_iter().for_each(|class| (credits.charge(class).unwrap(), unread[end][class as usize] += 1).0);
            } else if action == 2 && unread[end][class] != 0 {
                unread[end][class] -= 1;
                credits.free(CLASSES[class]);
            }
            if credits.is_due() {
                arriving[1 - end].push_back((None, credits.take_freed()));
            }
            prop_assert!(arriving[1 - end].len() <= Credits::receives(windows));
        }
        prop_assert!(ends.iter().all(|credits| CLASSES.iter().all(|&class| credits.can_spend(class))));
    }
}
