//! `rdma-doctor` on a working machine, and on each kind of broken one.

use std::process::{Command, Output};
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;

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
        shell(&format!("{}; {ready}", self.0));
    }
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
    expect_problem("mount -t tmpfs none /etc/libibverbs.d;", "no_provider", "ibverbs-providers");
}

#[test]
fn missing_device_nodes_are_named() {
    let _guest = guest();
    expect_problem("mount -t tmpfs none /dev/infiniband;", "no_device_nodes", "--device /dev/infiniband");
}

#[test]
fn a_port_that_is_down_is_shown() {
    let _guest = guest();
    let _repair = Repair("ip link set rdma0 up");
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
