//! Runs that must succeed.

use rdma_core_safe::Context;

use crate::process::{Process, VARIANTS, default_gid, pair};

#[track_caller]
fn exchange(server: &str, client: &str, bytes: usize) {
    let (server_process, client_process) = pair(server, client);
    // Ours has a timeout, so it is the one to wait for first.
    let mut ends = [server_process, client_process];
    if server.starts_with("ibv_") {
        ends.reverse();
    }
    for output in ends.map(Process::succeeds) {
        assert!(output.contains(&format!("\n{bytes} bytes in ")), "{server}, {client}: {output}");
        assert!(!output.contains("invalid data"), "{server}, {client}: {output}");
    }
}

fn against_stock(transport: &str, mode: &str, sizes: &[usize]) {
    for size in sizes {
        let options = format!("{mode} -c -n 3 -s {size}");
        let ours = format!("{transport}-pingpong {options}");
        let stock = format!("ibv_{transport}_pingpong -g {} {options}", default_gid().index);
        exchange(&ours, &stock, 6 * size);
        exchange(&stock, &ours, 6 * size);
    }
}

const RC_SIZES: [usize; 4] = [1, 64, 4097, 1 << 20];

fn ud_sizes() -> [usize; 3] {
    [1, 1025, Context::open().unwrap().default_port().unwrap().mtu().bytes()]
}

#[test]
fn polling_rc_works_with_the_stock_tool_in_both_roles() {
    against_stock("rc", "", &RC_SIZES);
}

#[test]
fn sleeping_rc_works_with_the_stock_tool_in_both_roles() {
    against_stock("rc", "-e", &RC_SIZES);
}

#[test]
fn polling_ud_works_with_the_stock_tool_in_both_roles() {
    against_stock("ud", "", &ud_sizes());
}

#[test]
fn sleeping_ud_works_with_the_stock_tool_in_both_roles() {
    against_stock("ud", "-e", &ud_sizes());
}

#[test]
fn the_defaults_are_the_stock_ones() {
    let gid = default_gid().index;
    exchange("rc-pingpong -e -c", &format!("ibv_rc_pingpong -e -g {gid}"), 2000 * 4096);
    exchange(&format!("ibv_ud_pingpong -e -c -g {gid}"), "ud-pingpong -e", 2000 * 1024);
}

#[test]
fn two_of_ours_check_every_byte_with_one_receive_and_no_gid() {
    for variant in VARIANTS {
        let line = format!("{variant} -c -r 1 -n 5 -s 1k");
        exchange(&line, &line, 10 * 1024);
    }
}

#[test]
fn messages_may_be_empty() {
    exchange("rc-pingpong -c -s 0 -n 2", "rc-pingpong -e -c -s 0 -n 2", 0);
    exchange("ud-pingpong -e -c -s 0 -n 2", "ud-pingpong -c -s 0 -n 2", 0);
}

#[test]
fn the_long_options_are_the_stock_ones() {
    let (device, gid) = (Context::open().unwrap().name().to_owned(), default_gid().index);
    let options = format!(
        "--ib-dev={device} --ib-port=1 --gid-idx={gid} --size=0x800 --mtu=512 --rx-depth=4 --iters=9 --sl=1 \
         --events --chk"
    );
    exchange(&format!("ibv_rc_pingpong {options}"), &format!("rc-pingpong {options}"), 18 * 2048);
}

#[test]
fn a_server_answers_an_ipv6_gid_with_one() {
    let port = Context::open().unwrap().default_port().unwrap();
    let global = port.gids().iter().rfind(|entry| entry.gid.0[0] & 0xe0 == 0x20).expect("an IPv6 address");
    let (server, port) = Process::serve("rc-pingpong -e -n 2");
    let client = Process::start(&format!("rc-pingpong -e -n 2 -g {} -p {port} ::1", global.index));
    assert_eq!(client.succeeds().matches(&format!("GID {}", global.gid)).count(), 2);
    server.succeeds();
}
