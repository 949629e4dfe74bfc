//! The ends of connections and of devices' queues.

use std::time::Duration;

use futures::join;
use nix::libc::{EIO, ENOMEM};
use rdma_async::{Connection, ErrorKind, Listener, QueuePairState, Resources};

use crate::imitation::{Need, has, needs};
use crate::stub::Stub;
use crate::support::*;

on_every_executor!(closing_delivers_what_was_sent, a_dropped_peer_resolves_every_future);

async fn closing_delivers_what_was_sent(executor: Executor) {
    needs!(Immediates);
    let (a, b) = pair(&executor.options().send_depth(2).receive_depth(2)).await;
    for number in 0..20 {
        let mut send = a.send(&[0; 4096]).immediate(number);
        let _ = poll_once(&mut send);
        std::mem::forget(send);
    }
    let read = async {
        for number in 0..20 {
            assert_eq!(b.recv().await.unwrap().immediate(), Some(number));
        }
        assert_eq!(b.recv().await.unwrap_err().kind(), ErrorKind::Disconnected);
    };
    let (closed, receive, ()) = join!(a.close(), a.recv(), read);
    closed.unwrap();
    assert_eq!([receive.unwrap_err().kind(), a.send(b"").await.unwrap_err().kind()], [ErrorKind::Closed; 2]);
    futures::try_join!(a.close(), b.close()).unwrap();
}

#[test]
fn errors_of_connecting_failing_and_ending_give_the_peer_and_the_device() {
    run(async {
        let (a, b) = pair(&options()).await;
        let (peer, device) = (a.peer_addr().unwrap(), a.resources().context().name());
        let check = |error: &rdma_async::Error, kind, peer| {
            assert_eq!(
                (error.kind(), error.peer(), error.device()),
                (kind, Some(peer), Some(device)),
                "{error}"
            );
        };
        drop(b);
        check(&a.recv().await.unwrap_err(), ErrorKind::Disconnected, peer);
        check(&a.send(b"").await.unwrap_err(), ErrorKind::Disconnected, peer);

        if has(Need::Acknowledgements) {
            let (c, _d) = pair(&options()).await;
            let nowhere = rdma_async::RemoteRegion::new(8, 1, rdma_async::RemoteKey(0xbad)).unwrap();
            check(
                &c.write(b"x", nowhere).await.unwrap_err(),
                ErrorKind::PermissionDenied,
                c.peer_addr().unwrap(),
            );
            check(&c.recv().await.unwrap_err(), ErrorKind::PermissionDenied, c.peer_addr().unwrap());
        }

        // A listener that has been dropped leaves a port on which nobody listens.
        let nobody = Listener::bind((host(), 0)).await.unwrap().local_addr();
        check(&Connection::connect(nobody).await.unwrap_err(), ErrorKind::Refused, nobody);
    });
}

#[test]
fn closing_gives_up_on_a_peer_that_never_reads() {
    needs!(LateReceives);
    run(async {
        let listener = Listener::bind_with((host(), 0), &options().receive_depth(1)).await.unwrap();
        let options = options().timeout(Duration::from_secs(3));
        let connecting = Connection::connect_with(listener.local_addr(), &options);
        let (a, (b, _)) = futures::try_join!(connecting, listener.accept()).unwrap();
        a.send(b"fills it").await.unwrap();
        let stuck = pending(a.send(b"stuck"));
        assert_eq!(a.close().await.unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(stuck.await.unwrap_err().kind(), ErrorKind::Closed);
        b.recv().await.unwrap();
        assert_eq!(b.recv().await.unwrap_err().kind(), ErrorKind::Disconnected);
    });
}

#[test]
fn a_server_that_closes_before_the_confirmation_is_still_heard() {
    run(async {
        let listener = Listener::bind((host(), 0)).await.unwrap();
        let serve = async {
            let (server, _) = listener.accept().await?;
            server.close().await.map(|()| server)
        };
        let (client, _server) =
            futures::try_join!(Connection::connect(listener.local_addr()), serve).unwrap();
        assert_eq!(soon(client.recv()).await.unwrap_err().kind(), ErrorKind::Disconnected);
    });
}

async fn a_dropped_peer_resolves_every_future(executor: Executor) {
    needs!(LateReceives);
    let patient = executor.options().ack_timeout(rdma_async::AckTimeout::NEVER);
    let (a, b) = pair(&patient.send_depth(1).receive_depth(1)).await;
    b.send(b"last words").await.unwrap();
    a.send(b"fills it").await.unwrap();
    let sends = [(); 2].map(|()| pending(a.send(a.pool().zeroed(1).unwrap())));
    drop(b);
    // Nothing is awaited on the connection meanwhile.
    until(|| a.query().unwrap().state == QueuePairState::Error).await;
    for send in sends {
        let (error, buffer) = send.await.unwrap_err().into_parts();
        assert_eq!((error.kind(), buffer.is_some()), (ErrorKind::Disconnected, true));
    }
    assert_eq!(&a.recv().await.unwrap()[..], b"last words");
    assert_eq!(a.recv().await.unwrap_err().kind(), ErrorKind::Disconnected);
}

#[test]
fn a_killed_peer_fails_the_pending_receive_and_the_next_send() {
    needs!(Kernel, AtomicRight);
    run(async {
        let listener = Listener::bind_with((host(), 0), &options()).await.unwrap();
        let (ip, port) = (host().to_string(), listener.local_addr().port().to_string());
        let peer = Program::start(&["rping", "-c", "-a", &ip, "-p", &port]);
        let (server, _) = listener.accept().await.unwrap();
        server.recv().await.unwrap();
        let (receive, ()) = join!(server.recv(), async { drop(peer) });
        let kinds = [receive.unwrap_err().kind(), server.send(b"").await.unwrap_err().kind()];
        assert_eq!(kinds, [ErrorKind::Disconnected; 2]);
    });
}

#[test]
fn a_completion_queue_that_fails_resolves_every_future() {
    needs!(LateReceives);
    for arming in [false, true] {
        run(async {
            let resources = Resources::open().unwrap();
            let stub = Stub::new(resources.context());
            let (a, _b) = rc_pair(&options_on(&resources).send_depth(1), &options().receive_depth(1));
            if arming {
                stub.on_arm(|_| EIO);
            } else {
                a.send(b"fills it").await.unwrap();
            }
            let break_polling = async { stub.on_poll(|_| -1) };
            // A receive polls the queue before it sleeps, and so meets the failure.
            let (first, second, last, (), receive) =
                join!(a.send(b"1"), a.send(b"2"), a.send(b"3"), break_polling, a.recv());
            assert!(arming || first.is_err());
            for error in [second.unwrap_err(), receive.unwrap_err(), last.unwrap_err()] {
                assert_eq!(error.kind(), ErrorKind::DeviceRemoved);
            }
        });
    }
}

#[test]
fn a_refused_post_returns_its_buffer_and_spares_the_connection() {
    needs!(LateReceives);
    run(async {
        let resources = Resources::open().unwrap();
        let stub = Stub::new(resources.context());
        let (a, b) = rc_pair(&options_on(&resources).send_depth(1).receive_depth(1), &options());
        stub.on_post_send(|post| post.refuse_from(0, ENOMEM));
        let (error, buffer) = a.send(a.pool().copy_from(b"again").unwrap()).await.unwrap_err().into_parts();
        assert_eq!(error.kind(), ErrorKind::OutOfResources);
        stub.clear();
        a.send(buffer.unwrap()).await.unwrap();
        assert_eq!(&b.recv().await.unwrap()[..], b"again");

        stub.on_post_receive(|post| post.refuse_from(0, ENOMEM));
        futures::try_join!(b.send(b"one"), a.recv()).unwrap();
        assert_eq!(soon(a.recv()).await.unwrap_err().kind(), ErrorKind::OutOfResources);
        stub.clear();
        futures::try_join!(b.send(b"two"), a.recv()).unwrap();
    });
}

#[test]
fn the_tokio_reactor_needs_a_runtime_to_start_and_outlives_it() {
    let settings = || Resources::builder().reactor(rdma_async::Reactor::Tokio);
    assert_eq!(settings().open().unwrap_err().kind(), ErrorKind::InvalidState);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_io().build().unwrap();
    let options = options_on(&runtime.block_on(async { settings().open() }).unwrap());
    let (a, b) = rc_pair(&options, &options);
    let send = async {
        drop(runtime);
        b.send("after").await.unwrap();
    };
    assert_eq!(run(async { soon(async { join!(a.recv(), send) }).await.0.unwrap() })[..], *b"after");
}
