//! The measuring tools between two devices.

use std::collections::BTreeSet;

use test_support::connections::{TwoDevices, run, sniff};

use crate::process::Process;
use crate::{guest, shell, two_devices};

/// Runs a server on `rxeb` and its client on `rxea`, and returns the client's output.
fn between(server: &str, client: &str) -> String {
    let (server, port) = Process::serve(&format!("{server} -d rxeb"));
    let output = Process::start(&format!("{client} {} -d rxea -p {port}", TwoDevices::B)).succeeds();
    server.succeeds();
    output
}

#[track_caller]
fn expect_class(line: &str, work: impl FnOnce()) {
    let seen = run(sniff(async { work() }));
    assert_eq!(seen, BTreeSet::from([(TwoDevices::A, 104), (TwoDevices::B, 104)]), "{line}");
}

#[test]
fn every_tool_puts_all_its_packets_in_the_class() {
    let (_guest, _devices) = (guest(), two_devices());
    for line in [
        "rc-pingpong -n 2 --tclass 104",
        "rc-pingpong -n 2 -e --tos=104 -l 1",
        "ud-pingpong -n 2 -T 104 -S 1",
        "ud-pingpong -n 2 -e --tclass 104",
        "rdma-bandwidth -n 2 -s 8 --tclass=104 -S 3 --flow_label 77",
        "rdma-bandwidth -n 2 -s 8 -R -T 104",
    ] {
        expect_class(line, || drop(between(line, line)));
    }

    // The connection manager tells the server the client's class.
    expect_class("cm-pingpong", || {
        let mut server = Process::start(&format!("cm-pingpong --once --listen {}:0", TwoDevices::B));
        let address = server.await_line("listening on");
        Process::start(&format!("cm-pingpong {address} --source {} -n 2 -T 104", TwoDevices::A)).succeeds();
        server.succeeds();
    });
    expect_class("rdma-doctor", || {
        drop(between(
            "rdma-doctor --listen --once --timeout 60",
            "rdma-doctor --timeout 60 --tclass 104 --peer",
        ))
    });
}

#[test]
fn the_default_mtu_is_no_larger_than_the_ports() {
    let (_guest, _devices) = (guest(), two_devices());
    let lower = "for end in a b; do
            ip link set v$end mtu 700; until ibv_devinfo -d rxe$end | grep -q 'active_mtu.*512'; do :; done
        done";
    assert!(shell(lower).status.success());
    for line in ["rc-pingpong -c -n 2", "rc-pingpong -c -n 2 -e", "rdma-bandwidth -n 2 -m 4096"] {
        assert!(!between(line, line).is_empty());
    }
}
