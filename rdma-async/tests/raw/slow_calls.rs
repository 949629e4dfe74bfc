//! The control path's slow calls keep off the thread that polls.

use std::panic::AssertUnwindSafe;
use std::sync::mpsc;
use std::time::Duration;
use std::{mem, thread};

use futures::{FutureExt, try_join};
use rdma_async::transport::Rc;
use rdma_async::{
    Access, Connection, DatagramSocket, ErrorKind, Listener, QueuePairState, Region, Resources, Transition,
    unblock,
};

use crate::imitation::{self, Need, has, needs};
use crate::support::*;

/// Runs a test, and under an imitation also checks that its thread has made none of the slow calls.
fn run_with_no_slow_call(test: impl Future<Output = ()>) {
    // Finding the address opens the device.
    host();
    let slow = [
        "create_cq",
        "create_qp",
        "create_ah",
        "modify_qp",
        "query_qp",
        "reg_mr",
        "dereg_mr",
        "listen",
        "query_port",
        "resolve_route",
        "connect",
    ];
    let counts = || has(Need::Imitation).then(|| slow.map(|verb| (verb, imitation::thread_count(verb))));
    let before = counts();
    run(test);
    assert_eq!(counts(), before);
}

#[test]
fn connecting_accepting_and_closing() {
    run_with_no_slow_call(async {
        let options = options();
        let listener = Listener::bind_with((host(), 0), &options).await.unwrap();
        let connect = || Connection::connect_with(listener.local_addr(), &options);
        let (a, (b, _)) = try_join!(connect(), listener.accept()).unwrap();
        let (c, d) =
            try_join!(connect(), async { listener.next_request().await?.accept_async(&options).await })
                .unwrap();
        try_join!(a.close(), d.close()).unwrap();
        assert_eq!([b.closed().await.kind(), c.closed().await.kind()], [ErrorKind::Disconnected; 2]);

        let reject = async { listener.next_request().await?.reject(b"") };
        assert_eq!(try_join!(connect(), reject).unwrap_err().kind(), ErrorKind::Rejected);
        unblock(move || drop((a, b, c, d))).await;
    });
}

#[test]
fn the_same_for_managed_connections() {
    use rdma_async::managed::{Connection, Listener};
    run_with_no_slow_call(async {
        let options = managed::options();
        let listener = Listener::bind_with((host(), 0), &options).await.unwrap();
        let connect = || Connection::connect_with(listener.local_addr(), &options);
        let (a, (b, _)) = try_join!(connect(), listener.accept()).unwrap();
        let (c, d) =
            try_join!(connect(), async { listener.next_request().await?.accept_async(&options).await })
                .unwrap();
        let pool = c.pool().clone();
        let loan = c.lend(unblock(move || pool.zeroed(8)).await.unwrap(), Access::REMOTE_READ).await.unwrap();
        assert_eq!(unblock(|| loan.revoke()).await.unwrap().len(), 8);
        try_join!(a.close(), d.close()).unwrap();
        unblock(move || drop((a, b, c, d))).await;
    });
}

#[test]
fn binding_and_looking_up_a_socket() {
    needs!(Ud);
    run_with_no_slow_call(async {
        let socket = DatagramSocket::bind_with((host(), 0), &options()).await.unwrap();
        let destination = socket.lookup(socket.local_addr().unwrap()).await.unwrap();
        unblock(move || drop((destination, socket))).await;
    });
}

#[test]
fn opening_registering_and_modifying() {
    needs!(Endpoints);
    run_with_no_slow_call(async {
        let resources = Resources::builder().open_async().await.unwrap();
        let pool = resources.pool().clone();
        let buffer = unblock(move || pool.copy_from(b"bytes")).await.unwrap();
        let exposed = resources.expose_async(buffer, Access::REMOTE_READ).await.unwrap();
        assert_eq!(&unblock(|| exposed.revoke()).await.unwrap()[..], b"bytes");

        let domain = resources.domain().clone();
        let region = unblock(move || Region::anonymous(&domain, 4096, Access::REMOTE)).await.unwrap();
        unblock(|| region.deregister()).await.unwrap();

        let connection = Connection::<Rc>::unconnected_async(&options_on(&resources)).await.unwrap();
        connection.modify_async(Transition::to_error()).await.unwrap();
        let state = unblock(move || (connection.query().unwrap().state, drop(resources)).0).await;
        assert_eq!(state, QueuePairState::Error);
    });
}

#[test]
fn a_client_that_a_dropped_or_forgotten_accept_has_taken_goes_to_the_next() {
    run(async {
        let options = options();
        let listener = Listener::bind_with((host(), 0), &options).await.unwrap();
        for forgets in [false, true] {
            let abandon = async {
                until(|| listener.stats().waiting == 1).await;
                let mut accept = Box::pin(listener.accept());
                // The pool may be so quick that this already has its result.
                let accepted = accept.as_mut().now_or_never();
                assert_eq!(listener.stats().waiting, 0);
                if forgets {
                    mem::forget(accept);
                }
                accepted.transpose()
            };
            let connecting = Connection::connect_with(listener.local_addr(), &options);
            let (client, accepted) = try_join!(connecting, abandon).unwrap();
            let (server, _) = match accepted {
                Some(accepted) => accepted,
                None => soon(listener.accept()).await.unwrap(),
            };
            assert_eq!(&try_join!(server.recv(), client.send("kept")).unwrap().0[..], b"kept");
        }
    });
}

#[test]
fn work_whose_future_is_dropped_goes_on_and_its_result_is_dropped_on_the_pool() {
    struct Witness(mpsc::Sender<thread::ThreadId>);
    impl Drop for Witness {
        fn drop(&mut self) {
            self.0.send(thread::current().id()).unwrap();
        }
    }
    let (go, held) = mpsc::channel();
    let (sender, dropped) = mpsc::channel();
    drop(pending(unblock(move || held.recv().map(|()| Witness(sender)))));
    go.send(()).unwrap();
    assert_ne!(dropped.recv_timeout(PATIENCE).unwrap(), thread::current().id());
}

#[test]
fn a_panic_of_the_work_reaches_the_task() {
    let work = unblock(|| std::panic::resume_unwind(Box::new(7_u8)));
    let outcome: Result<(), _> = run(AssertUnwindSafe(work).catch_unwind());
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&7_u8));
}

#[test]
fn a_cold_pool_grows_elsewhere_for_borrowed_bytes_atomics_and_kept_messages() {
    let (a, b) = rc_pair(&options(), &options().receive_len(5000).receive_depth(4));
    let word = b.resources().expose(b.pool().zeroed(8).unwrap(), imitation::remote_rights()).unwrap();
    run_with_no_slow_call(async {
        let mut kept = Vec::new();
        for len in [300, 1000, 2000, 3000, 4000, 5000] {
            let bytes = pattern(len, 1);
            a.send(&bytes).unsignalled().await.unwrap();
            kept.push(b.recv().await.unwrap());
            assert!(kept.last().unwrap()[..] == bytes);
        }
        if has(Need::Atomics) {
            assert_eq!(a.fetch_and_add(word.remote(), 5).await.unwrap(), 0);
            assert_eq!(a.compare_and_swap(word.remote(), 5, 6).await.unwrap(), 5);
        }
    });
}

#[test]
fn a_route_that_waits_for_a_silent_peer_holds_up_no_timeout_and_no_other_connection() {
    needs!(Imitation);
    if !is_own_process() {
        return;
    }
    run(async {
        let ((a, b), resolved) = (pair(&options()).await, imitation::count("resolve_route"));
        imitation::silence_routes(7000);
        let hasty = options().timeout(Duration::from_secs(3));
        let meanwhile = async {
            until(|| imitation::count("resolve_route") > resolved).await;
            let (c, d) = pair(&options()).await;
            try_join!(c.send("new"), d.recv(), a.close()).unwrap();
            assert_eq!(b.closed().await.kind(), ErrorKind::Disconnected);
        };
        let error =
            futures::join!(Connection::connect_with((host(), 7000), &hasty), meanwhile).0.unwrap_err();
        assert_eq!(
            (error.kind(), error.device()),
            (ErrorKind::TimedOut, Some(a.resources().context().name()))
        );
        assert!(error.to_string().contains(&format!("find a route to {0}:7000 from {0}", host())), "{error}");
        imitation::silence_routes(0);
    });
}
