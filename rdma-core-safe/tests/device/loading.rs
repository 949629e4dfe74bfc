//! Without `rdma-sys`, the libraries are loaded at first use, and their absence is an ordinary error.

use std::{fs, io};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::cm::EventChannel;
use rdma_core_safe::*;

use crate::imitation::needs;
use crate::support::*;

fn is_mapped(library: &str) -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().contains(library)
}

/// As [`rerun_behind`], with a library that has none of the functions in the place of `file`.
fn rerun_with_hollow(file: &str) -> bool {
    rerun_behind(|| {
        let math = "$(ldd /bin/sh | grep -o '/.*/libc.so.6' | sed s/libc.so/libm.so/)";
        format!(
            "d=$(mktemp -d); trap 'rm -r $d' EXIT; ln -s {math} $d/{file}; LD_LIBRARY_PATH=$d:$LD_LIBRARY_PATH"
        )
    })
}

#[test]
fn each_library_is_loaded_only_when_it_is_needed() {
    needs!(Kernel);
    if !rerun_behind(String::new) {
        return;
    }
    assert!(!is_mapped("libibverbs.so") && !is_mapped("librdmacm.so"));
    Context::open().unwrap();
    assert!(is_mapped("libibverbs.so") && !is_mapped("librdmacm.so"));
    EventChannel::new().unwrap();
    assert!(is_mapped("librdmacm.so"));
}

#[test]
fn every_first_call_reports_a_library_that_cannot_be_opened() {
    needs!(Kernel);
    let empty = "d=$(mktemp -d); trap 'rm -r $d' EXIT; touch $d/libibverbs.so.1; LD_LIBRARY_PATH=$d";
    if !rerun_behind(|| empty.into()) {
        return;
    }
    fails(Context::open(), NoLibrary, "libibverbs.so.1");
    fails(Context::open_named("rxe0"), NoLibrary, "apt install libibverbs1");
    fails(device_names(), NoLibrary, "cannot list the RDMA devices");
    fails(devices_near_node(0), NoLibrary, "libibverbs.so.1");
    fails(EventChannel::new(), NoLibrary, "cannot open the connection manager");
    fails(protect_from_fork(), NoLibrary, "cannot protect from fork");
    assert!(!is_fork_protected());
    assert_eq!(diagnose(), Some(SetupProblem::NoLibrary));
    assert_eq!(io::Error::from(Context::open().unwrap_err()).kind(), io::ErrorKind::NotFound);
}

#[test]
fn a_library_that_lacks_a_function_is_too_old() {
    needs!(Kernel);
    if rerun_with_hollow("libibverbs.so.1") {
        fails(
            Context::open(),
            NoLibrary,
            "libibverbs.so.1 is too old: it lacks ibv_get_device_list@IBVERBS_1.1",
        );
    }
}

#[test]
fn verbs_need_no_connection_manager() {
    needs!(Kernel);
    if rerun_with_hollow("librdmacm.so.1") {
        fails(EventChannel::new(), NoLibrary, "librdmacm.so.1 is too old");
        Context::open().unwrap();
    }
}

#[test]
fn a_shortage_of_descriptors_is_not_taken_for_a_missing_library_or_remembered() {
    needs!(Kernel);
    if !rerun_behind(String::new) {
        return;
    }
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 0, hard).unwrap();
    fails(EventChannel::new(), OutOfResources, "ulimit -n");
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard).unwrap();
    EventChannel::new().unwrap();
}
