//! Choosing the simulated device. The choice is the process's, so each test runs in one of its own.

use rdma_async::ErrorKind::*;
use rdma_async::sim::{self, Network};
use rdma_async::verbs::{Context, device_names, diagnose};
use test_support::verbs::{Rig, fails, rerun_behind};

use crate::Two;

fn is_run_with(variables: &str) -> bool {
    rerun_behind(|| format!("env -u RDMA_SIM -u RDMA_SIM_SEED {variables}"))
}

fn assert_default_device() {
    let context = Context::open().unwrap();
    assert!(context.attributes().is_simulated());
    assert_eq!((context.name(), &context.attributes().firmware[..]), ("sim0", "simulated"));
    let port = context.default_port().unwrap();
    assert_eq!(
        [port.gids()[1], port.gids()[2]].map(|entry| entry.gid.to_ip().to_string()),
        ["192.0.2.1", "2001:db8::1"]
    );
    assert_eq!((device_names().unwrap(), diagnose()), (vec!["sim0".into()], None));
    assert!(
        !std::fs::read_to_string("/proc/self/maps").unwrap().contains("libibverbs")
            || cfg!(feature = "rdma-sys")
    );
}

#[test]
fn the_variable_chooses_it_in_any_ordinary_spelling() {
    for setting in ["1", "True", "ON"] {
        if is_run_with(&format!("RDMA_SIM={setting}")) {
            return assert_default_device();
        }
    }
}

#[test]
fn a_call_chooses_it_whatever_the_variable_says() {
    if is_run_with("RDMA_SIM=0") {
        sim::select().unwrap();
        sim::select().unwrap();
        assert_default_device();
    }
}

#[test]
fn it_is_never_chosen_silently_or_after_the_real_libraries() {
    if is_run_with("") {
        assert!(!Context::open().is_ok_and(|context| context.attributes().is_simulated()));
        fails(sim::select(), InvalidState, "already uses rdma-core");
        fails(Network::new(1), InvalidState, "already uses rdma-core");
    }
}

#[test]
#[cfg(not(feature = "rdma-sys"))]
fn a_program_that_finds_no_library_may_still_choose_it() {
    let empty =
        "d=$(mktemp -d); trap 'rm -r $d' EXIT; touch $d/libibverbs.so.1; env -u RDMA_SIM LD_LIBRARY_PATH=$d";
    if rerun_behind(|| empty.into()) {
        fails(Context::open(), NoLibrary, "libibverbs.so.1");
        sim::select().unwrap();
        assert_default_device();
    }
}

#[test]
fn a_setting_that_means_nothing_is_named() {
    if is_run_with("RDMA_SIM=maybe") {
        fails(Context::open(), InvalidInput, r#"RDMA_SIM must be 1 or 0, not "maybe""#);
    }
}

#[test]
fn a_seed_that_is_no_number_is_named() {
    if is_run_with("RDMA_SIM=1 RDMA_SIM_SEED=x") {
        fails(Context::open(), InvalidInput, r#"RDMA_SIM_SEED must be a whole number, not "x""#);
    }
}

#[test]
fn numbers_and_keys_follow_the_seed() {
    let choices = |seed| {
        let rig = Two::from_seed(seed).hosts[0].sync_scope(Rig::new);
        let key = rig.expose(8, rdma_async::Access::REMOTE).remote().key();
        (rig.context.attributes().guid, rig.pair().0.number(), key)
    };
    let ([first, again], other) = ([7, 7].map(choices), choices(8));
    assert_eq!(first, again);
    assert!(first.0 != other.0 && first.1 != other.1 && first.2 != other.2);
}

#[test]
fn the_default_device_opens_by_name_from_any_host_before_anything_else_has_used_it() {
    if is_run_with("") {
        assert_eq!(Two::new().hosts[0].sync_scope(|| Context::open_named("SIM0")).unwrap().name(), "sim0");
    }
}
