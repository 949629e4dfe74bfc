//! `--peer` and `--listen`, between two devices and a link that is damaged in various ways.

use std::io::Write;
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::process::{Process, command};
use crate::{guest, shell, two_devices};

/// Runs a client on `rxea` against a listener on `rxeb`, and returns its standard output.
#[track_caller]
fn examine(options: &str, status: i32) -> String {
    let (listener, port) = Process::serve("rdma-doctor --listen --once -d rxeb --timeout 60");
    let output =
        command(&format!("rdma-doctor --peer localhost -p {port} -d rxea {options}")).output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    assert!(listener.succeeds().contains("has made"));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn only_pair(options: &str, status: i32) -> Value {
    let report: Value = serde_json::from_str(&examine(&format!("--json {options}"), status)).unwrap();
    assert_eq!([report["passed"] == true, report["problem"].is_null()], [status == 0; 2], "{report}");
    let [pair] = &report["pairs"].as_array().unwrap()[..] else { panic!("{report}") };
    pair.clone()
}

#[track_caller]
fn damage(script: &str) {
    let output = shell(script);
    assert!(output.status.success(), "{output:?}");
}

fn cause(pair: &Value) -> &str {
    pair["cause"].as_str().unwrap()
}

#[test]
fn a_sound_link_passes_with_its_figures() {
    let (_guest, _devices) = (guest(), two_devices());
    let pair = only_pair("--timeout 60", 0);
    assert!(pair["result"] == "pass" && pair["error"].is_null() && pair["largest_packet"] == 1024, "{pair}");
    assert_eq!([&pair["local"]["address"], &pair["remote"]["address"]], ["198.51.100.1", "198.51.100.2"]);
    for figure in ["round_trip_usec", "write_gbit_per_sec", "read_gbit_per_sec"] {
        assert!(pair[figure].as_f64().unwrap() > 0.0, "{pair}");
    }
}

#[test]
fn every_pair_has_a_row_and_one_that_nothing_joins_says_what_to_ping() {
    let (_guest, _devices) = (guest(), two_devices());
    let text = examine("-d rxe0 --timeout 10", 1);
    let rows = text.lines().filter(|line| !line.starts_with(' '));
    let heads = Vec::from_iter(rows.map(|row| Vec::from_iter(row.split_whitespace().take(4)).join(" ")));
    let expected = [
        "local remote result packet",
        "rxea/1 rxeb/1 pass 1024",
        "rxe0/1 rxeb/1 fail -",
        "1 passed, 1 failed,",
    ];
    assert_eq!(heads, expected, "{text}");
    assert!(text.contains("likely cause: if `ping -I 192.0.2.1 198.51.100.2` fails"), "{text}");
}

#[test]
fn a_link_with_a_smaller_mtu_than_its_ports_is_found() {
    let (_guest, _devices) = (guest(), two_devices());
    // It drops each IP packet of 1,024 bytes or more, as it arrives.
    damage(
        "tc qdisc add dev vb ingress
        tc filter add dev vb ingress protocol ip u32 match u16 0x0400 0x0400 at 2 action drop",
    );
    let pair = only_pair("--timeout 10", 1);
    assert!(pair["largest_packet"] == 512 && pair["write_gbit_per_sec"].is_null(), "{pair}");
    assert!(cause(&pair).contains("drops packets of 1024 bytes"), "{pair}");
}

#[test]
fn ports_whose_mtus_differ_are_named() {
    let (_guest, _devices) = (guest(), two_devices());
    damage("ip link set va mtu 9000; until ibv_devinfo -d rxea | grep -q 'active_mtu.*4096'; do :; done");
    let pair = only_pair("--timeout 60", 1);
    assert!(cause(&pair).contains("MTUs are 4096 and 1024"), "{pair}");
}

#[test]
fn lost_packets_show_in_the_counters_of_a_pair_that_passes() {
    let (_guest, _devices) = (guest(), two_devices());
    damage("tc qdisc add dev va root netem loss gemodel 0.5% 100% 100% 0%");
    let pair = only_pair("--timeout 120", 0);
    assert!(pair["remote"]["counters"]["out_of_seq_request"].as_u64() > Some(0), "{pair}");
    assert!(pair["local"]["counters"]["sent_pkts"].is_null() && cause(&pair).contains("--tclass"), "{pair}");
}

#[test]
fn ports_without_addresses_are_joined_by_hand() {
    let (_guest, _devices) = (guest(), two_devices());
    damage(
        "ip address flush dev va to 198.51.100.0/24; ip address flush dev vb to 198.51.100.0/24
        while ibv_devinfo -v | grep -q 198.51.100 || [ -n \"$(ip -6 address show tentative)\" ]; do :; done",
    );
    let (listener, port) = Process::serve("rdma-doctor --listen --once -d rxea --timeout 60");
    let client =
        Process::start(&format!("rdma-doctor --peer localhost -p {port} -d rxea --json --timeout 60"));
    let pair = &serde_json::from_str::<Value>(&client.succeeds()).unwrap()["pairs"][0];
    assert!(pair["local"]["address"].is_null() && pair["largest_packet"] == 1024, "{pair}");
    listener.succeeds();
}

const GREETING: &[u8] = b"rdma-doctor\x01";

fn framed(message: Value) -> Vec<u8> {
    let text = message.to_string();
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}

#[test]
fn the_listener_refuses_what_is_beyond_its_limits() {
    let _guest = guest();
    let ask = |nic: usize, way: Value| framed(json!({"Try": {"nic": nic, "way": way}}));
    let elsewhere = ask(0, json!({"Address": "203.0.113.9:0"}));
    let trial = ask(0, json!({"Address": "192.0.2.1:0"}));
    let after_greeting = |bytes: &[u8]| [GREETING, bytes].concat();
    for (bytes, part) in [
        (b"GET / HTTP/1.1\r\n".to_vec(), "is not rdma-doctor's greeting"),
        (b"rdma-doctor\x02".to_vec(), "version 2 of the protocol, and we have 1"),
        (after_greeting(&[0xff; 4]), "4294967295 bytes; the limit is 65536"),
        (after_greeting(&framed(json!("\u{1b}[2J"))), "is damaged: unknown variant `\\u{1b}[2J`"),
        (after_greeting(&ask(7, json!({"Endpoint": []}))), "NIC 7 of 1"),
        (after_greeting(&framed(json!("End"))), "has not begun"),
        (after_greeting(&elsewhere.repeat(65)), "more than 64 trials"),
        (after_greeting(&trial.repeat(2)), "has not ended its trial"),
        (after_greeting(&trial), "waiting for the end of its trial"),
        (after_greeting(&[]), "waiting for its next request"),
    ] {
        let (listener, port) = Process::serve("rdma-doctor --listen --once --timeout 0.5");
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.write_all(&bytes).unwrap();
        listener.fails(&["127.0.0.1", part]);
    }
}

#[test]
fn a_listener_outlives_a_bad_client() {
    let _guest = guest();
    let (_listener, port) = Process::serve("rdma-doctor --listen --timeout 60");
    drop(TcpStream::connect(("127.0.0.1", port)).unwrap());
    let text = Process::start(&format!("rdma-doctor --peer [::1] -p {port} --timeout 60")).succeeds();
    assert!(text.ends_with("1 passed, 0 failed, 0 skipped\n"), "{text}");
}

#[test]
fn nics_of_another_kind_are_skipped_and_a_peers_text_is_escaped() {
    let _guest = guest();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = Process::start(&format!(
        "rdma-doctor --timeout 60 --peer 127.0.0.1 -p {}",
        listener.local_addr().unwrap().port()
    ));
    let mut stream = listener.accept().unwrap().0;
    let nics =
        json!([{"device": "\u{1b}x", "port": 1, "fabric": "InfiniBand", "mtu": 4096, "addresses": []}]);
    stream.write_all(&[GREETING, &framed(nics)].concat()).unwrap();
    assert!(client.await_line("rxe0/1").starts_with("\\u{1b}x/1"));
    assert_eq!(client.await_line("likely cause:"), "RoCE cannot talk to InfiniBand");
    client.fails(&["no kind of NIC in common"]);
}

#[test]
fn options_of_the_network_need_a_mode_of_it() {
    for options in
        ["--tclass 104", "-d rxe0", "--self-test -p 7", "--once", "--peer a --listen", "--listen --json"]
    {
        Process::start(&format!("rdma-doctor {options}")).refuses("--");
    }
}
