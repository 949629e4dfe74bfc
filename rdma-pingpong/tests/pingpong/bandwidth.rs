//! `rdma-bandwidth` against perftest and against itself.

use std::process::Command;

use rdma_core_safe::Context;
use serde_json::Value;

use crate::process::{Process, default_gid, default_ip};

const OPERATIONS: [&str; 3] = ["write", "read", "send"];

/// Starts a server, and a client of the port's own address, since perftest cannot use loopback with `-R`.
pub fn pair(server: &str, client: &str) -> (Process, Process) {
    let (server, port) = Process::serve(server);
    (server, Process::start(&format!("{client} -p {port} {}", default_ip())))
}

/// The numbers in each row of a table, ours or perftest's. Both start with the size and the count.
fn rows(output: &str) -> Vec<Vec<f64>> {
    let numbers = |line: &str| line.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>().ok();
    output.lines().filter_map(numbers).filter(|row| row.len() >= 5).collect()
}

/// Runs us against perftest in one role, and checks that both ends list what they should.
#[track_caller]
pub fn against_perftest(operation: &str, options: &str, we_serve: bool, sizes: &[u32], iters: u32) {
    let options = format!("{options} -n {iters} -x {}", default_gid().index);
    let (ours, stock) =
        (format!("rdma-bandwidth --op {operation} {options}"), format!("ib_{operation}_bw -F {options}"));
    let (server, client) = if we_serve {
        let (server, client) = pair(&ours, &stock);
        (rows(&server.succeeds()), rows(&client.succeeds_with_warnings()))
    } else {
        let (server, client) = pair(&stock, &ours);
        let client = rows(&client.succeeds());
        (rows(&server.succeeds_with_warnings()), client)
    };
    let heads = |rows: &[Vec<f64>]| Vec::from_iter(rows.iter().map(|row| (row[0] as u32, row[1] as u32)));
    assert_eq!(heads(&client), Vec::from_iter(sizes.iter().map(|&size| (size, iters))), "{ours}");
    if operation == "send" {
        assert_eq!(heads(&server), heads(&client), "{ours}");
    } else {
        // The server prints the client's last result. Both tables have MiB a second in this column.
        let last = &client[client.len() - 1..];
        assert_eq!(heads(&server), heads(last), "{ours}");
        assert!((server[0][3] - last[0][3]).abs() <= 0.011, "{ours}: {server:?} and {last:?}");
    }
}

/// Runs us against perftest with the same options, and returns the last row of our table and of its.
#[track_caller]
pub fn beside_perftest(operation: &str, options: &str, we_serve: bool) -> [Vec<f64>; 2] {
    let options = format!("-F {options} -x {}", default_gid().index);
    let (ours, stock) =
        (format!("rdma-bandwidth --op {operation} {options}"), format!("ib_{operation}_bw {options}"));
    let (ours, stock) = if we_serve { pair(&ours, &stock) } else { swap(pair(&stock, &ours)) };
    [ours.succeeds(), stock.succeeds_with_warnings()].map(|output| rows(&output).pop().expect(&output))
}

fn swap<T>((a, b): (T, T)) -> (T, T) {
    (b, a)
}

/// Each operation in turn, with the role and `-R` changing so that a soak's four rounds make every combination.
fn variants(first: usize) -> impl Iterator<Item = (&'static str, bool, &'static str)> {
    let rounds = if is_soak() { 4 } else { 1 };
    let variant = move |index: usize| {
        let turn = first + index % 3 + index / 3;
        (OPERATIONS[index % 3], turn & 1 == 0, if turn & 2 == 0 { "" } else { "-R" })
    };
    (0..3 * rounds).map(variant)
}

fn is_soak() -> bool {
    std::env::var("RDMA_TEST_SCALE").is_ok_and(|scale| scale != "1")
}

#[test]
fn a_pasted_command_line_with_several_queue_pairs_counts_all_their_messages() {
    for (operation, we_serve, manager) in variants(0) {
        let options = format!("{manager} -c RC -m 1024 -q 3 -s 4096 -n 40 --report_gbit --tclass=104 -S 1");
        let [ours, stock] = beside_perftest(operation, &options, we_serve);
        assert_eq!(ours[..2], [4096.0, 120.0], "{operation} {options}");
        assert!((ours[3] * 1000.0 - ours[4]).abs() <= 5.01, "{ours:?} is not in Gbit/sec");
        assert!(operation == "send" || (ours[3] - stock[3]).abs() <= 0.011, "{ours:?} and {stock:?}");
    }
}

#[test]
fn both_directions_add_up_to_the_same_at_both_ends() {
    for (operation, we_serve, manager) in variants(1) {
        let [ours, stock] = beside_perftest(operation, &format!("{manager} -b -q 2 -s 4096 -n 40"), we_serve);
        assert_eq!(ours[..2], [4096.0, 160.0], "{operation} {manager}");
        assert!((ours[3] - stock[3]).abs() <= 0.011, "{operation} {manager}: {ours:?} and {stock:?}");
    }
}

#[test]
fn a_run_for_a_time_ends_at_both_ends() {
    for (operation, we_serve, manager) in variants(2) {
        let options = format!("{manager} -D 2 -s 1024 -t 8");
        let [ours, stock] = beside_perftest(operation, &options, we_serve);
        assert!(
            ours[0] == 1024.0 && ours[1] > 0.0 && stock[0] == 1024.0,
            "{options}: {ours:?} and {stock:?}"
        );
    }
}

#[test]
fn two_of_ours_run_in_both_directions_for_a_time() {
    for (operation, manager) in [("write", "-R"), ("read", ""), ("send", "")] {
        let line = format!("rdma-bandwidth --op {operation} {manager} -b -q 2 -D 0.5 -s 1K -t 8");
        let (server, client) = pair(&line, &line);
        assert!([client, server].map(|end| rows(&end.succeeds())[0][1]).iter().all(|&iters| iters > 0.0));
    }
}

#[test]
fn we_serve_perftest() {
    // Messages this small move about in the server's page, and this many outlast any queue.
    OPERATIONS.iter().for_each(|operation| against_perftest(operation, "-s 100", true, &[100], 600));
}

#[test]
fn perftest_serves_us() {
    OPERATIONS.iter().for_each(|operation| against_perftest(operation, "-s 100", false, &[100], 600));
}

#[test]
fn we_serve_perftest_through_the_connection_manager() {
    OPERATIONS.iter().for_each(|operation| against_perftest(operation, "-R -t 8", true, &[65536], 20));
}

#[test]
fn perftest_serves_us_through_the_connection_manager() {
    OPERATIONS.iter().for_each(|operation| against_perftest(operation, "-R -t 8", false, &[65536], 20));
}

#[test]
fn all_sizes_run_in_step_with_perftest() {
    let sizes = Vec::from_iter((1..=23).map(|power| 1 << power));
    // A send test has barriers around each size. The other two have none, and share their steps.
    // Each run moves 80 MiB, so only a soak tries both roles with both kinds of step.
    let runs = [("send", true), ("read", false), ("send", false), ("write", true)];
    for (operation, we_serve) in runs.into_iter().take(if is_soak() { 4 } else { 2 }) {
        against_perftest(operation, "-a", we_serve, &sizes, 5);
    }
}

#[test]
fn json_accounts_for_every_message_at_both_ends() {
    for (operation, options) in [("write", "-R"), ("read", "-t 1"), ("send", "-R -t 3")] {
        let line = format!("rdma-bandwidth --json --op {operation} -s 5K -n 70 {options}");
        let (server, client) = pair(&line, &line);
        for (end, role) in [(client, "client"), (server, "server")] {
            let report: Value = serde_json::from_str(&end.succeeds()).unwrap();
            assert!(report["op"] == operation && report["role"] == role, "{report}");
            assert_eq!(report["rdma_cm"], options.contains("-R"));
            let [result] = &report["results"].as_array().unwrap()[..] else { panic!("{report}") };
            let number = |name: &str| result[name].as_f64().expect(name);
            assert_eq!([number("size"), number("iters"), number("bytes")], [5120.0, 70.0, 358_400.0]);
            for (rate, total) in [
                ("mib_per_sec", 358_400.0 / 1_048_576.0),
                ("mbit_per_sec", 2.8672),
                ("messages_per_sec", 70.0),
            ] {
                assert!((number(rate) * number("seconds") / total - 1.0).abs() < 1e-9, "{rate} in {report}");
            }
        }
    }
}

#[test]
fn a_server_follows_its_client_to_ipv6() {
    let port = Context::open().unwrap().default_port().unwrap();
    let routable = |ip| matches!(ip, std::net::IpAddr::V6(ip) if !ip.is_unicast_link_local());
    let entry = port.gids().iter().find(|entry| routable(entry.gid.to_ip())).expect("an IPv6 address");
    for options in [format!("-x {} localhost", entry.index), format!("-R [{}]", entry.gid.to_ip())] {
        let line =
            format!("rdma-bandwidth --op send -n 5 {}", if options.contains("-R") { "-R" } else { "" });
        let (server, port) = Process::serve(&line);
        let client = Process::start(&format!("{line} -p {port} {options}"));
        assert_eq!([client, server].map(|end| rows(&end.succeeds()).len()), [1, 1]);
    }
}

#[test]
fn reads_make_do_with_the_memory_that_can_be_locked() {
    // The full depth would take 128 buffers of 64 KiB.
    let (server, port) = Process::serve("rdma-bandwidth --op read -n 130");
    let script = "ulimit -l 2048; exec setpriv --bounding-set=-ipc_lock \"$@\"";
    let mut client = Command::new("sh");
    client.args([
        "-c",
        script,
        "sh",
        env!("CARGO_BIN_EXE_rdma-bandwidth"),
        "--timeout=90",
        "--op=read",
        "-n130",
    ]);
    let output = client.args([&format!("-p{port}"), "localhost"]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(rows(&server.succeeds())[0][..2], [65536.0, 130.0]);
}
