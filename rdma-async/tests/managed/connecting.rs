//! Connecting, sharing resources, and each connection's own limits.

use std::time::Duration;

use futures::{StreamExt, join, try_join};
use rdma_async::managed::{Connection, Listener, Options};
use rdma_async::{Access, ErrorKind, Region};

use crate::imitation::{Need, has};
use crate::support::managed::{options, pair, pair_at, works};
use crate::support::*;

#[test]
fn the_examples_agree() {
    run(async {
        let listener = Listener::bind((host(), 0)).await.unwrap();
        let address = listener.local_addr().to_string();
        try_join!(crate::server::serve(listener), crate::client::visit(&address)).unwrap();
    });
}

#[test]
fn a_listener_accepts_and_rejects() {
    run(async {
        let (options, listener) = (options(), Listener::bind_with((host_v6(), 0), &options()).await.unwrap());
        let connect = || Connection::connect_with(listener.local_addr(), &options);
        let (refused, _) =
            join!(connect(), async { listener.next_request().await.unwrap().reject(b"busy").unwrap() });
        assert!(refused.unwrap_err().rejection().unwrap().starts_with(b"busy\0"));

        let mut incoming = listener.incoming();
        let (a, b) = try_join!(connect(), async { incoming.next().await.unwrap() }).unwrap();
        assert_eq!((a.local_addr(), a.peer_addr()), (b.peer_addr(), Some(listener.local_addr())));
        works(&b, &a).await;
    });
}

#[test]
fn bad_options_are_explained() {
    for (options, hint) in [
        (Options::new().window(0), "window"),
        (Options::new().window(1 << 16), "window"),
        (Options::new().small_message_len(63), "small-message"),
        (Options::new().max_message_len(1 << 32), "longest message"),
        (Options::new().max_leases(4097), "leases"),
        (Options::new().shared_receive_queue(0), "shared receive queue"),
        (Options::new().lease_term(Duration::ZERO), "lease term"),
        (Options::new().keep_alive(Some(Duration::ZERO)), "keep-alive"),
    ] {
        let bound = run(Listener::bind_with((host(), 0), &options)).unwrap_err();
        for error in [bound, run(Connection::connect_with((host(), 1), &options)).unwrap_err()] {
            assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(hint), "{error}");
        }
    }
}

#[test]
fn further_connections_share_resources_or_have_their_own_domain() {
    let domain = |end: &Connection| end.resources().domain().as_raw();
    run(async {
        let (a, b) = pair(&options()).await;
        assert_ne!(domain(&a), domain(&b));
        let (shared, own) = pair_at(host(), &a.options(), &a.options().own_domain(true)).await;
        assert!(domain(&shared) == domain(&a) && domain(&own) != domain(&a));
        assert_eq!(own.resources().context().as_raw(), a.resources().context().as_raw());

        let _large = a.pool().zeroed(1 << 20).unwrap();
        assert!(shared.pool().registered_bytes() > 1 << 20 && own.pool().registered_bytes() < 1 << 20);
        let (remote, buffer) =
            (shared.request_memory(8, Access::REMOTE).await.unwrap(), a.pool().zeroed(8).unwrap());
        // They outlive the first.
        drop((a, b));
        remote.write(buffer, 0).await.unwrap();
        works(&shared, &own).await;
    });
}

#[test]
fn a_further_connection_has_its_own_access_and_caps() {
    run(async {
        let (a, b) = pair(&options()).await;
        let strict = b.options().raw(|raw| raw.access(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC));
        // A device that ignores a queue pair's rights can withhold one only from a whole domain.
        let strict = strict.own_domain(!has(Need::AccessFence));
        let strict = strict.max_requested_access(Access::REMOTE_WRITE | Access::REMOTE_READ);
        let (c, d) = pair_at(host(), &a.options(), &strict.max_requested_bytes(100)).await;
        for (len, access, kind) in [
            (8, Access::REMOTE_ATOMIC, ErrorKind::PermissionDenied),
            (8, Access::REMOTE_READ, ErrorKind::PermissionDenied),
            (101, Access::REMOTE_WRITE, ErrorKind::LimitExceeded),
        ] {
            assert_eq!(c.request_memory(len, access).await.unwrap_err().kind(), kind);
            a.request_memory(len, access).await.unwrap();
        }
        c.request_memory(100, Access::REMOTE_WRITE).await.unwrap();

        let buffer = || d.pool().zeroed(10_000).unwrap();
        let (error, buffer) = d.lend(buffer(), Access::REMOTE_READ).await.unwrap_err().into_parts();
        assert_eq!((error.kind(), buffer.is_some()), (ErrorKind::PermissionDenied, true));
        // No message needs the peer to have any right.
        let region = Region::anonymous(d.resources().domain(), 8, Access::empty()).unwrap();
        assert_eq!(try_join!(c.recv(), d.send(&region)).unwrap().0[..], [0; 8]);
        let bytes = pattern(300_000, 1);
        assert!(try_join!(c.recv(), d.send(&bytes)).unwrap().0[..] == bytes);
        works(&c, &d).await;
    });
}
