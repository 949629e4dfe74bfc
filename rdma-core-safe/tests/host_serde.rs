//! The forms that serde gives, which later releases must keep, and the checks on reading them.

use rdma_core_safe::*;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json, to_value};
use serde_test::{Configure, Token, assert_tokens};

fn endpoint() -> Value {
    json!({
        "path": {
            "lid": 7, "gid": "::ffff:192.0.2.1", "service_level": 15, "traffic_class": 96, "hop_limit": 3,
            "flow_label": 0xf_ffff,
        },
        "queue_pair": 0xff_ffff, "sequence": 9, "queue_key": 17, "mtu": 1024, "responder_depth": 4,
    })
}

#[track_caller]
fn refuses<T: DeserializeOwned + std::fmt::Debug>(value: Value, words: &str) {
    let message = from_value::<T>(value).unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn an_endpoint_keeps_every_field() {
    let read: Endpoint = from_value(endpoint()).unwrap();
    assert_eq!((read.path.gid, read.mtu), ("192.0.2.1".parse().unwrap(), Mtu::new(1024).ok()));
    assert_eq!(to_value(read).unwrap(), endpoint());

    let bare = Endpoint::new(Path::new(Lid(1), Gid::default()), read.queue_pair);
    assert_eq!(from_value::<Endpoint>(to_value(bare).unwrap()).unwrap(), bare);
}

#[test]
fn an_endpoint_is_checked_as_its_parts_constructors_do() {
    for (field, value, words) in [
        ("/queue_pair", json!(1 << 24), "the queue-pair number is 16777216"),
        ("/sequence", json!(1 << 24), "the packet sequence number is 16777216"),
        ("/mtu", json!(1500), "1500 is not an MTU"),
        ("/path/service_level", json!(16), "the service level is 16"),
        ("/path/flow_label", json!(1 << 20), "the flow label is 1048576"),
        ("/path/gid", json!("mlx5_0"), "is not a GID"),
    ] {
        let mut wrong = endpoint();
        *wrong.pointer_mut(field).unwrap() = value;
        refuses::<Endpoint>(wrong, words);
    }
}

#[test]
fn a_remote_region_may_reach_the_end_of_the_address_space_and_no_further() {
    let region = RemoteRegion::new(u64::MAX - 8, 8, RemoteKey(5)).unwrap();
    let form = |len: u64| json!({"address": u64::MAX - 8, "len": len, "key": 5});
    assert_eq!((to_value(region).unwrap(), from_value(form(8)).ok()), (form(8), Some(region)));
    refuses::<RemoteRegion>(form(9), "past the end of the address space");
}

#[test]
fn a_gid_is_text_for_people_and_otherwise_16_bytes() {
    let gid: Gid = "fe80::1".parse().unwrap();
    assert_tokens(&gid.readable(), &[Token::Str("fe80::1")]);
    let tokens = [&[Token::Tuple { len: 16 }][..], &gid.0.map(Token::U8), &[Token::TupleEnd]].concat();
    assert_tokens(&gid.compact(), &tokens);
    assert_eq!(from_value::<Gid>(json!("192.0.2.1")).unwrap().to_string(), "::ffff:192.0.2.1");
}

#[test]
fn counters_are_two_maps() {
    let form = json!({"standard": {"link_downed": 2}, "hardware": {"np_cnp_sent": u64::MAX}});
    let counters: PortCounters = from_value(form.clone()).unwrap();
    assert_eq!((counters.standard["link_downed"], counters.hardware["np_cnp_sent"]), (2, u64::MAX));
    assert_eq!(to_value(counters).unwrap(), form);
}
