//! The binaries on iWARP. These run where that is the default device, as under `ci/with-rdma --iwarp-only`.

use std::io::Write;

use rdma_core_safe::Context;
use serde_json::Value;

use crate::bandwidth::{against_perftest, beside_perftest, pair};
use crate::process::{Process, default_ip};

/// Ends the test on any other device, with the line that `ci/test` counts.
macro_rules! needs_iwarp {
    () => {
        if !Context::open().unwrap().attributes().iwarp_transport {
            let line = format!("skipped: {} needs Iwarp\n", std::thread::current().name().unwrap());
            return std::io::stderr().write_all(line.as_bytes()).unwrap();
        }
    };
}

#[test]
fn cm_pingpong_writes_and_reads_and_names_what_iwarp_lacks() {
    needs_iwarp!();
    let mut server = Process::start(&format!("cm-pingpong --listen {}:0", default_ip()));
    let address = server.await_line("listening on");
    let client = |options| Process::start(&format!("cm-pingpong {address} -n 20 --json {options}"));
    for (options, bytes) in
        [("--op write -s 1", 20), ("--op write -s 64K", 20 << 16), ("--op read -s 64K", 20 << 16)]
    {
        let report: Value = serde_json::from_str(&client(options).succeeds()).unwrap();
        assert_eq!(report["bytes"], bytes);
        server.await_line(" left");
    }
    client("--op send").fails(&["immediates are unsupported on iWARP"]);
    client("--op cas").fails(&["atomics are unsupported"]);
}

#[test]
fn we_serve_perftest() {
    needs_iwarp!();
    // That many sends need credits twice.
    ["write", "read", "send"]
        .iter()
        .for_each(|operation| against_perftest(operation, "-R -s 100", true, &[100], 900));
}

#[test]
fn perftest_serves_us() {
    needs_iwarp!();
    ["write", "read", "send"]
        .iter()
        .for_each(|operation| against_perftest(operation, "-R -s 100", false, &[100], 900));
}

#[test]
fn credits_start_afresh_for_each_size() {
    needs_iwarp!();
    let sizes = Vec::from_iter((1..=23).map(|power| 1 << power));
    [true, false].into_iter().for_each(|we_serve| against_perftest("send", "-R -a", we_serve, &sizes, 5));
}

#[test]
fn each_queue_pair_has_credits_in_both_directions() {
    needs_iwarp!();
    for we_serve in [true, false] {
        let [ours, _] = beside_perftest("send", "-R -b -q 2 -s 100 -n 900", we_serve);
        assert_eq!(ours[..2], [100.0, 3600.0]);
    }
}

#[test]
fn the_doctor_measures_the_network() {
    needs_iwarp!();
    let (listener, port) = Process::serve("rdma-doctor --listen --once --timeout 90");
    let text = Process::start(&format!("rdma-doctor --peer localhost -p {port} --timeout 90")).succeeds();
    assert!(text.ends_with("1 passed, 0 failed, 0 skipped\n"), "{text}");
    listener.succeeds();
}

#[test]
fn bandwidth_sends_to_itself_beyond_its_receives() {
    needs_iwarp!();
    for iters in [1, 2, 2000] {
        let line = format!("rdma-bandwidth -R --json --op send -s 8 -n {iters}");
        let (server, client) = pair(&line, &line);
        for end in [client, server] {
            assert_eq!(serde_json::from_str::<Value>(&end.succeeds()).unwrap()["results"][0]["iters"], iters);
        }
    }
}

#[test]
fn what_cannot_use_the_connection_manager_says_so() {
    needs_iwarp!();
    Process::start("rdma-bandwidth").fails(&["add -R"]);
    Process::start(&format!("rdma-bandwidth -R -T 104 {}", default_ip())).fails(&["type of service"]);
    Process::start("ud-pingpong").fails(&["unsupported on iWARP"]);
    Process::start("rc-pingpong").fails(&["unsupported on iWARP; use the connection manager"]);
}

#[test]
fn the_doctor_passes_all_that_iwarp_has() {
    needs_iwarp!();
    let text = Process::start("rdma-doctor").succeeds();
    assert!(
        text.contains("iWARP") && text.contains("self-test passed") && text.contains("RDMA works"),
        "{text}"
    );
    let output = Process::start("rdma-doctor --self-test --json --timeout 90").succeeds();
    let report: Value = serde_json::from_str(&output).unwrap();
    let checks = report["ports"][0]["checks"].as_array().unwrap().iter();
    let others =
        checks.filter(|check| check["result"] != "pass").map(|check| check["name"].as_str().unwrap());
    let lacking = "verbs/immediates verbs/compare-and-swap verbs/fetch-and-add verbs/single-owner verbs/uc-send verbs/uc-write verbs/ud \
        verbs/completion-queue-resize verbs/window-type-1 verbs/window-type-2 verbs/reset-and-reconnect \
        verbs/send-queue-drain verbs/access-fence async/atomics async/uc-send async/uc-write async/ud \
        extended/atomic-write extended/flush extended/timestamps extended/single-threaded extended/thread-domain \
        cm/datagram-lookup cm/multicast";
    assert_eq!(Vec::from_iter(others).join(" "), lacking, "{report}");
}
