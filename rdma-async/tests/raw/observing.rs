//! What raw connections, sockets and listeners show of themselves.

use futures::{StreamExt, join, try_join};
use rdma_async::{
    Access, Connection, ErrorKind, Listener, Region, RemoteKey, RemoteRegion, Resources, Traffic,
};

use crate::imitation::needs;
use crate::support::*;

fn counts(traffic: Traffic) -> (u64, u64) {
    (traffic.operations, traffic.bytes)
}

#[test]
fn a_connection_counts_each_kind_of_operation_and_its_resources_outlive_it() {
    run(async {
        let resources = Resources::open().unwrap();
        let (a, b) =
            pair_at(host(), &options_on(&resources).send_depth(1), &options().receive_depth(2)).await;
        let memory = b.resources().expose(b.pool().zeroed(64).unwrap(), Access::REMOTE).unwrap();
        let region = Region::anonymous(resources.domain(), 64, Access::empty()).unwrap();
        try_join!(a.send(b"one"), a.send(b"three")).unwrap();
        a.write(b"four", memory.remote()).await.unwrap();
        a.write_pages(8, &region, &[0, 2], memory.remote(), &[0, 2]).await.unwrap();
        a.read_into(&region, memory.remote()).await.unwrap();
        b.recv().await.unwrap();
        until(|| poll_once(&mut Box::pin(b.closed())).is_pending() && b.stats().unread == 1).await;

        let (ours, theirs) = (a.stats(), b.stats());
        assert_eq!(
            [ours.sent, ours.written, ours.read, theirs.received].map(counts),
            [(2, 8), (3, 20), (1, 64), (2, 8)]
        );
        assert_eq!((ours.errors, ours.in_flight, ours.waiting), (0, 0, 0));
        assert!(
            ours.registered_bytes >= 32 * 4096
                && ours.registered_bytes == resources.pool().stats().registered_bytes
        );

        let nowhere = RemoteRegion::new(0, 64, RemoteKey(0)).unwrap();
        a.read_into(&region, nowhere).await.unwrap_err();
        assert_eq!(a.stats().errors, 1);
        drop(a);
        until(|| resources.stats().errors == 1 && resources.stats().in_flight == 0).await;
        assert_eq!(counts(resources.stats().sent), (2, 8));
    });
}

#[test]
fn sends_show_as_in_flight_or_waiting() {
    needs!(LateReceives);
    run(async {
        let (a, _b) = rc_pair(&options().send_depth(1), &options().receive_depth(1));
        a.send(b"takes the only receive").await.unwrap();
        let _sends = [(); 3].map(|()| pending(a.send(b"waits")));
        assert_eq!((a.stats().in_flight, a.stats().waiting), (1, 2));
    });
}

#[test]
fn a_socket_counts_its_datagrams_and_a_pool_its_growth() {
    needs!(Ud);
    run(async {
        let (a, b, to_b) = ud_pair(&options());
        try_join!(b.recv_from(), a.send_to(b"datagram", &to_b)).unwrap();
        assert_eq!([a.stats().sent, b.stats().received].map(counts), [(1, 8); 2]);

        let pool = Resources::builder().pool_limit(1 << 20).open().unwrap().pool().clone();
        for _ in 0..3 {
            pool.zeroed(1 << 19).unwrap();
        }
        assert_eq!((pool.stats().registrations, pool.stats().idle_bytes), (1, 1 << 19));
        pool.zeroed(2 << 20).unwrap_err();
        assert_eq!(pool.stats().errors, 1);
    });
}

#[test]
fn a_listener_counts_its_requests_and_can_become_a_stream() {
    run(async {
        let (listener, usual) = (Listener::bind_with((host(), 0), &options()).await.unwrap(), options());
        let address = listener.local_addr();
        let (client, ()) = join!(Connection::connect_with(address, &usual), async {
            until(|| listener.stats().waiting == 1).await;
            listener.next_request().await.unwrap().accept(&options().send_depth(0)).unwrap_err();
        });
        client.unwrap_err();
        try_join!(Connection::connect_with(address, &usual), listener.accept()).unwrap();
        let stats = listener.stats();
        assert_eq!(
            (stats.requests, stats.accepted, stats.errors, stats.dropped, stats.waiting),
            (2, 1, 1, 0, 0)
        );

        let accepting = std::thread::spawn({
            let mut incoming = listener.into_incoming();
            move || run(incoming.next()).unwrap().unwrap()
        });
        let client = Connection::connect_with(address, &usual).await.unwrap();
        assert_eq!(accepting.join().unwrap().peer_addr(), client.local_addr());
    });
}

#[test]
fn messages_are_a_stream_and_the_end_can_be_awaited() {
    run(async {
        let (a, b) = pair(&options()).await;
        let (closed, messages) = (pending(b.closed()), b.messages());
        try_join!(a.send(b"one"), a.send(b"two")).unwrap();
        a.close().await.unwrap();
        assert_eq!(
            [closed.await.kind(), a.closed().await.kind()],
            [ErrorKind::Disconnected, ErrorKind::Closed]
        );
        assert_eq!(
            messages.map(|message| message.unwrap().to_vec()).collect::<Vec<_>>().await,
            [b"one", b"two"]
        );
    });
}

#[test]
fn a_batchs_error_names_the_peer_and_counts_no_page_that_failed() {
    run(async {
        let (a, _b) = pair(&options().send_depth(8)).await;
        let region = Region::anonymous(a.resources().domain(), 200, Access::empty()).unwrap();
        let (nowhere, apart) =
            (RemoteRegion::new(0, 200, RemoteKey(0)).unwrap(), Vec::from_iter((0..200).step_by(2)));
        assert_eq!(a.read_pages(1, &region, &[200], nowhere, &[0]).await.unwrap_err().posted(), Some(0));
        // The first request fails, when at most a send queue of them is under way.
        let error = a.read_pages(1, &region, &apart, nowhere, &apart).await.unwrap_err();
        assert_eq!((error.posted(), error.peer()), (Some(0), a.peer_addr()));
    });
}
