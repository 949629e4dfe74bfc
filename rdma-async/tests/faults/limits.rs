//! Running out of descriptors or locked memory.

use std::fs::{self, File};
use std::{env, iter};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rdma_async::{Connection, Error, ErrorKind, Listener, Resources};

use crate::support::*;

/// Runs the calling test in a process of its own, under limits that even root cannot ignore. Returns
/// whether this is that process.
pub fn is_confined() -> bool {
    crate::rerun::is_behind(&["setpriv", "--bounding-set=-ipc_lock"], "")
}

pub fn lower(resource: Resource, limit: u64) {
    setrlimit(resource, limit, getrlimit(resource).unwrap().1).unwrap();
}

#[track_caller]
fn assert_names(error: &Error, remedy: &str) {
    assert!(error.kind() == ErrorKind::OutOfResources && error.to_string().contains(remedy), "{error:?}");
}

#[test]
fn running_out_of_descriptors_at_any_step_is_explained_and_spares_the_rest() {
    if !is_confined() {
        return;
    }
    lower(Resource::RLIMIT_NOFILE, 64);
    run(async {
        let (a, b) = pair(&options()).await;
        // Their pool grows to its working size.
        futures::try_join!(a.send(b""), b.recv()).unwrap();
        let before = Usage::now();
        for spare in 0.. {
            let mut hoard = Vec::from_iter(iter::from_fn(|| File::open("/dev/null").ok()));
            hoard.truncate(hoard.len() - spare);
            let attempt = async {
                let listener = Listener::bind_with((host(), 0), &options()).await?;
                let options = options();
                futures::try_join!(
                    listener.accept(),
                    Connection::connect_with(listener.local_addr(), &options)
                )
            };
            let result = attempt.await;
            futures::try_join!(a.send(b""), b.recv()).unwrap();
            match result {
                Ok(_) if spare > 1 => break,
                Ok(_) => panic!("the limit had no effect"),
                Err(error) => assert_names(&error, "ulimit -n"),
            }
        }
        before.is_restored().await;
    });
}

#[test]
fn running_out_of_locked_memory_is_explained_and_spares_the_rest() {
    if !is_confined() {
        return;
    }
    lower(Resource::RLIMIT_MEMLOCK, 8 << 20);
    run(async {
        let (a, b) = pair(&options()).await;
        // Their pool grows to its working size.
        futures::try_join!(a.send(b""), b.recv()).unwrap();
        let listener = Listener::bind((host(), 0)).await.unwrap();
        let (before, address) = (Usage::now(), listener.local_addr());
        let greedy = options().receive_len(1 << 20);
        assert_names(&Connection::connect_with(address, &greedy).await.unwrap_err(), "ulimit -l");
        let serve = async { listener.next_request().await?.accept(&greedy) };
        let (client, server) = futures::join!(Connection::connect(address), serve);
        assert_names(&server.unwrap_err(), "ulimit -l");
        assert_eq!(client.unwrap_err().kind(), ErrorKind::Rejected);
        before.is_restored().await;

        // Linux 6.1 takes no longer message.
        assert_names(&a.send(&vec![0; 8 << 20]).await.unwrap_err(), "ulimit -l");
        futures::try_join!(a.send(b""), b.recv()).unwrap();
        futures::try_join!(Connection::connect(address), listener.accept()).unwrap();
    });
}

#[test]
fn a_kernel_that_refuses_any_one_object_is_explained_and_nothing_leaks() {
    if !is_confined() {
        return;
    }
    assert!(env::var_os("WITH_RDMA_IN_GUEST").is_some(), "run this through `ci/with-rdma --guest`");
    let group = "/sys/fs/cgroup/limited";
    shell(&format!("echo +rdma >/sys/fs/cgroup/cgroup.subtree_control && mkdir {group}"));
    fs::write(format!("{group}/cgroup.procs"), "0").unwrap();
    let allow = |objects: &str| fs::write(format!("{group}/rdma.max"), format!("rxe0 hca_object={objects}"));
    run(async {
        // librdmacm keeps a domain of its own while any id lives.
        let listener = Listener::bind((host(), 0)).await.unwrap();
        let before = Usage::now();
        // Each round lets the two ends make one more domain, queue, queue pair or region.
        for objects in 1.. {
            allow(&objects.to_string()).unwrap();
            let small = || options().receive_depth(1);
            let shared = small().resources_from(Resources::builder().shared_receive_queue(1, 64));
            let serve = async { listener.next_request().await?.accept(&shared) };
            let connect = async { Connection::connect_with(listener.local_addr(), &small()).await };
            match futures::try_join!(serve, connect) {
                Ok(_) if objects > 8 => break,
                Ok(_) => panic!("the limit had no effect"),
                Err(error) => assert_names(&error, "rdma.max"),
            }
        }
        before.is_restored().await;
    });
}
