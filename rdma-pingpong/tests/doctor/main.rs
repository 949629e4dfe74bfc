//! `rdma-doctor` on a working machine, and on each kind of broken one; and all that needs two devices.

mod network;
#[expect(dead_code)]
#[path = "../pingpong/process.rs"]
mod process;
mod tools;

use std::process::{Command, Output};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;

/// Empties the list of providers, which an rdma-core outside `/usr` keeps beside its tools.
const HIDE_PROVIDERS: &str = r#"tool=$(command -v ibv_devinfo); prefix=${tool%/bin/*}
    mount -t tmpfs none "${prefix%/usr}/etc/libibverbs.d";"#;

/// These tests take the guest's one device apart, so they take turns.
fn guest() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    assert!(std::env::var_os("WITH_RDMA_IN_GUEST").is_some(), "run these with ci/with-rdma --guest");
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a script in a mount namespace of its own. `$0` is the doctor.
fn shell(script: &str) -> Output {
    let doctor = env!("CARGO_BIN_EXE_rdma-doctor");
    Command::new("unshare").args(["--mount", "sh", "-ec", script, doctor]).output().unwrap()
}

/// Runs the doctor for text and for JSON, after `prefix`.
#[track_caller]
fn examine(prefix: &str, status: i32) -> (String, Value) {
    let [text, json] = ["", "--json"].map(|option| shell(&format!("{prefix} \"$0\" {option}")));
    assert_eq!([text.status.code(), json.status.code()], [Some(status); 2], "{text:?}");
    (String::from_utf8(text.stdout).unwrap(), serde_json::from_slice(&json.stdout).unwrap())
}

#[track_caller]
fn expect_problem(prefix: &str, kind: &str, remedy: &str) -> Value {
    let (text, json) = examine(prefix, 1);
    assert!(json["usable"] == false && json["problem"]["kind"] == kind, "{json}");
    assert!(text.contains(json["problem"]["cause"].as_str().unwrap()) && text.contains(remedy), "{text}");
    json
}

/// Runs a script when the test ends, however it does.
struct Repair(&'static str);

impl Drop for Repair {
    fn drop(&mut self) {
        let ready = "until rdma link | grep -q ACTIVE && ibv_devinfo -v | grep -q 192.0.2.1; do :; done";
        let repaired = shell(&format!("{}; timeout 60 sh -c '{ready}'", self.0)).status.success();
        assert!(repaired || std::thread::panicking(), "the device did not come back");
    }
}

/// Gives the guest `rxea` and `rxeb` for as long as the result lives.
fn two_devices() -> Repair {
    const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/two-devices");
    assert!(shell(SCRIPT).status.success());
    Repair(concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/two-devices --remove"))
}

#[test]
fn a_working_device_is_described_and_passes() {
    let _guest = guest();
    let (text, json) = examine("", 0);
    for part in ["rxe0", "port 1: active, Ethernet, MTU 4096", "queue pairs", "self-test passed", "unlimited"]
    {
        assert!(text.contains(part), "{text} lacks {part}");
    }
    let marked: Vec<_> = text.lines().filter(|line| line.ends_with("(default)")).collect();
    assert!(matches!(marked[..], [line] if line.contains("192.0.2.1")), "{text}");
    let port = &json["devices"][0]["ports"][0];
    assert!(json["usable"] == true && json["problem"].is_null() && port["self_test"]["passed"] == true);
}

#[test]
fn a_kernel_without_rdma_gets_the_soft_roce_commands() {
    let _guest = guest();
    let hide = "mount -t tmpfs none /sys/class; mount -t tmpfs none /dev/infiniband;";
    expect_problem(hide, "no_kernel_support", "modprobe rdma_rxe");
}

#[test]
fn a_kernel_without_a_device_gets_the_soft_roce_commands() {
    let _guest = guest();
    let _repair = Repair("rdma link add rxe0 type rxe netdev rdma0");
    assert!(shell("rdma link delete rxe0").status.success());
    expect_problem("", "no_device", "rdma link add");
}

#[test]
fn a_missing_provider_is_named() {
    let _guest = guest();
    expect_problem(HIDE_PROVIDERS, "no_provider", "ibverbs-providers");
}

#[test]
fn missing_device_nodes_are_named() {
    let _guest = guest();
    expect_problem("mount -t tmpfs none /dev/infiniband;", "no_device_nodes", "--device /dev/infiniband");
}

#[test]
fn a_missing_connection_manager_is_named_though_the_port_works() {
    let _guest = guest();
    let hide = "mount -t tmpfs none /run; cp -a /dev/infiniband /run; rm /run/infiniband/rdma_cm
        mount --bind /run/infiniband /dev/infiniband;";
    let json = expect_problem(hide, "no_connection_manager", "modprobe rdma_ucm");
    assert!(json["problem"]["cause"].as_str().unwrap().starts_with("nothing can connect"), "{json}");
    assert_eq!(json["devices"][0]["ports"][0]["self_test"]["passed"], true);
}

#[test]
fn a_port_that_is_down_is_shown() {
    let _guest = guest();
    // Soft-RoCE leaves the connection manager's queue pair in ERR once its interface has been down.
    let _repair =
        Repair("rdma link delete rxe0; ip link set rdma0 up; rdma link add rxe0 type rxe netdev rdma0");
    let down = "ip link set rdma0 down; while rdma link | grep -q ACTIVE; do :; done;";
    assert_eq!(expect_problem(down, "port_down", "ip link set")["devices"][0]["ports"][0]["state"], "down");
}

#[test]
fn too_little_locked_memory_fails_the_self_test() {
    let _guest = guest();
    let json =
        expect_problem("ulimit -l 8; setpriv --bounding-set=-ipc_lock", "self_test_failed", "ulimit -l");
    assert_eq!(json["locked_memory_limit"], 8192);
}

/// Runs `--self-test --json` after `prefix`.
#[track_caller]
fn self_test(prefix: &str, options: &str, status: i32) -> Value {
    let output = shell(&format!("{prefix} \"$0\" --self-test --json {options}"));
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!([report["passed"] == true, report["problem"].is_null()], [status == 0; 2], "{report}");
    report
}

fn checks(port: &Value) -> impl Iterator<Item = [&str; 3]> {
    let checks = port["checks"].as_array().unwrap();
    // The manual lists every check, so none can go missing from a report unnoticed.
    let manual = include_str!("../../../docs/doctor.md");
    let section = manual.split_once("### The checks").unwrap().1.split("\n## ").next().unwrap();
    let rows = section.lines().filter(|line| line.starts_with("| `"));
    let listed = rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2));
    assert_eq!(Vec::from_iter(checks.iter().map(|check| &check["name"])), Vec::from_iter(listed));
    checks.iter().map(|check| ["name", "result", "detail"].map(|key| check[key].as_str().unwrap_or("")))
}

/// The guest's CPUs are emulated, and may be shared with a build.
const PATIENT: &str = "--timeout 60";

/// What Soft-RoCE lacks with Debian 12's rdma-core. Atomic writes came with Linux 6.2.
fn lacking() -> &'static [&'static str] {
    let all = &["extended/atomic-write", "extended/flush", "extended/timestamps", "extended/thread-domain"];
    if test_support::linux_series() < (6, 2) { all } else { &all[1..] }
}

#[test]
fn the_self_test_passes_for_an_unprivileged_user_with_8_mib_and_no_checkout() {
    let _guest = guest();
    // These are the permissions that udev gives the nodes. The copies exist in this namespace only.
    let script = format!(
        "mount -t tmpfs none /run; cp \"$0\" /run; cp -a /dev/infiniband /run; chmod 666 /run/infiniband/*
        mount --bind /run/infiniband /dev/infiniband; cd /; ulimit -l 8192
        setpriv --reuid=65534 --regid=65534 --clear-groups /run/rdma-doctor --self-test {PATIENT}"
    );
    let output = shell(&script);
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    let lines = Vec::from_iter(text.lines());
    let [heading, results @ .., summary] = &lines[..] else { panic!("{text}") };
    assert!(heading.starts_with("rxe0 port 1: provider rdma_rxe, firmware 0."), "{text}");
    let others = results.iter().filter(|line| !line.starts_with("  pass "));
    let others = others.map(|line| line.trim_start_matches("  unsupported  ").split(':').next().unwrap());
    let lacking = lacking();
    assert!(others.eq(lacking.iter().copied()) && text.contains("managed/leases"), "{text}");
    let (passed, unsupported) = (results.len() - lacking.len(), lacking.len());
    assert_eq!(*summary, format!("{passed} passed, 0 failed, {unsupported} unsupported"));
}

#[test]
fn checks_that_run_out_of_locked_memory_fail_and_the_others_still_run() {
    let _guest = guest();
    let report = self_test("ulimit -l 128; setpriv --bounding-set=-ipc_lock", PATIENT, 1);
    let results = Vec::from_iter(checks(&report["ports"][0]));
    let failed = Vec::from_iter(results.iter().filter(|[_, result, _]| *result == "fail"));
    assert!(failed.iter().all(|[_, _, detail]| detail.contains("ulimit -l")), "{report}");
    assert!(failed.iter().any(|[name, ..]| *name == "managed/large-messages"), "{report}");
    let mut after_a_failure = results.iter().skip_while(|[_, result, _]| *result != "fail");
    assert!(after_a_failure.any(|[_, result, _]| *result == "pass"), "{report}");
    assert_eq!(report["counts"]["fail"], failed.len());
}

#[test]
fn each_port_is_tried_and_one_without_an_address_lacks_only_what_needs_one() {
    let _guest = guest();
    let _repair =
        Repair("rdma link delete bare; rdma link delete idle; ip link delete bare0; ip link delete idle0");
    let add = "for name in bare idle; do
            ip link add ${name}0 type dummy; rdma link add $name type rxe netdev ${name}0
        done
        ip link set bare0 up
        until rdma link show bare/1 | grep -q ACTIVE && ip -6 address show dev bare0 -tentative | grep -q fe80; do :; done;";
    let (report, lacking) = (self_test(add, PATIENT, 0), lacking());
    let port =
        |name: &str| report["ports"].as_array().unwrap().iter().find(|port| port["device"] == name).unwrap();
    assert!(
        checks(port("rxe0")).all(|[name, result, _]| result == "pass" || lacking.contains(&name)),
        "{report}"
    );
    for [name, result, detail] in checks(port("bare")).filter(|[name, ..]| !lacking.contains(name)) {
        let needs_address = ["cm/", "managed/", "rails/"].iter().any(|layer| name.starts_with(layer));
        assert_eq!(result, if needs_address { "unsupported" } else { "pass" }, "{name}: {detail}");
        assert_eq!(detail.contains("no IP address"), needs_address, "{name}: {detail}");
    }
    assert!(port("idle")["active"] == false && port("idle")["checks"] == serde_json::json!([]), "{report}");
}

#[test]
fn checks_that_exceed_the_time_limit_fail_and_all_are_reported() {
    let _guest = guest();
    let report = self_test("", "--timeout 0.001", 1);
    let mut failed = checks(&report["ports"][0]).filter(|[_, result, _]| *result != "pass");
    assert!(failed.all(|[_, result, detail]| result == "fail" && detail.contains("timed out")), "{report}");
}

#[test]
fn a_self_test_with_no_port_to_try_fails_with_the_remedy() {
    let _guest = guest();
    let report = self_test(HIDE_PROVIDERS, "", 1);
    let problem = report["problem"].as_str().unwrap();
    assert!(problem.contains("no port could be tried") && problem.contains("ibverbs-providers"), "{report}");
    assert_eq!(
        shell("\"$0\" --counters --timeout 1").status.code(),
        Some(2),
        "the limit belongs to the checks"
    );
}

#[test]
fn counters_come_as_text_or_json_and_rise_only_with_traffic() {
    let _guest = guest();
    let read = || {
        let output = shell("\"$0\" --counters --json");
        assert!(output.status.success(), "{output:?}");
        let json: Value = serde_json::from_slice(&output.stdout).unwrap();
        let port = &json["ports"][0];
        assert!(port["device"] == "rxe0" && port["port"] == 1 && port["standard"].is_object(), "{json}");
        assert_eq!(json["errors"], Value::Array(Vec::new()));
        port["hardware"]["sent_pkts"].as_u64().unwrap()
    };
    // The kernel would otherwise give the same reading for 10 ms.
    assert!(shell("echo 0 >/sys/class/infiniband/rxe0/ports/1/hw_counters/lifespan").status.success());
    let before = read();
    let text = String::from_utf8(shell("\"$0\" --counters").stdout).unwrap();
    assert!(text.starts_with("rxe0 port 1\n  standard: none\n  hardware\n"), "{text}");
    assert!(
        text.lines().any(|line| line.split_whitespace().eq(["sent_pkts", &before.to_string()])),
        "{text}"
    );
    assert!(shell("\"$0\"").status.success());
    assert!(read() > before);
}

#[test]
fn counters_without_a_device_say_why() {
    let _guest = guest();
    let output = shell("mount -t tmpfs none /dev/infiniband; \"$0\" --counters --json");
    let json: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &json["ports"]), (Some(1), &Value::Array(Vec::new())));
    let cause = json["errors"][0].as_str().unwrap();
    assert!(cause.contains("device nodes") && String::from_utf8(output.stderr).unwrap().contains(cause));
    assert_eq!(shell("\"$0\" --counters --self-test").status.code(), Some(2));
}

#[test]
fn rust_log_selects_events_for_standard_error() {
    let _guest = guest();
    for (filter, shown) in
        [("", false), ("warn", false), ("rdma_async=trace", false), ("rdma_core_safe=debug", true)]
    {
        let output = shell(&format!("RUST_LOG={filter} \"$0\" --counters --json"));
        assert!(serde_json::from_slice::<Value>(&output.stdout).is_ok());
        let log = String::from_utf8(output.stderr).unwrap();
        assert_eq!(
            (log.contains("opened a device device=\"rxe0\""), log.is_empty()),
            (shown, !shown),
            "{log}"
        );
    }
}
