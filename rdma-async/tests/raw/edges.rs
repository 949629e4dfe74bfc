//! Queue pairs that are steered by hand while futures are pending.

use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use rdma_async::{
    Access, Connection, DeviceEventKind, ErrorKind, EventSubject, Options, QueueKey, QueuePairState,
    Resources, Transition,
};

use crate::imitation::needs;
use crate::stub::Stub;
use crate::support::*;

on_every_executor!(err_and_reset_resolve_all_and_the_queue_pair_is_reusable);

fn reconnect(a: &Connection, b: &Connection) {
    for end in [a, b] {
        end.modify(Transition::to_reset()).unwrap();
        end.modify(Transition::reset_to_init(end.resources().port(), Access::REMOTE)).unwrap();
    }
    a.connect_to(&b.endpoint().unwrap()).unwrap();
    b.connect_to(&a.endpoint().unwrap()).unwrap();
}

async fn err_and_reset_resolve_all_and_the_queue_pair_is_reusable(executor: Executor) {
    needs!(Reset);
    let options = executor.options().send_depth(2).receive_depth(1);
    let (a, b) = rc_pair(&options, &options);
    for reset in [false, true, false, true] {
        a.send(b"fills it").await.unwrap();
        let receiver = a.clone();
        let (started, is_started) = futures::channel::oneshot::channel();
        let receive = executor.spawn(async move {
            let receive = pending(receiver.recv());
            started.send(()).unwrap();
            receive.await
        });
        // Two are posted, and two wait for room.
        let sends = [0, 1, 2, 3].map(|n| pending(a.send(a.pool().copy_from(&[n]).unwrap())));
        is_started.await.unwrap();
        if reset { a.modify(Transition::to_reset()) } else { a.modify(Transition::to_error()) }.unwrap();
        for (n, send) in (0..).zip(join_all(sends).await) {
            let (error, buffer) = send.unwrap_err().into_parts();
            assert_eq!((error.kind(), buffer.unwrap()[0]), (ErrorKind::Cancelled, n));
        }
        assert_eq!(receive.await.unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(a.send(b"").await.unwrap_err().kind(), ErrorKind::Cancelled);
        reconnect(&a, &b);
        assert_eq!(&b.recv().await.unwrap()[..], b"fills it", "an unread message survives");
    }
}

#[test]
fn futures_from_before_a_reset_never_see_what_comes_after() {
    needs!(Reset);
    run(async {
        let (a, b) = rc_pair(&options().receive_depth(1), &options());
        let receive = pending(b.recv());
        b.send(b"fills it").await.unwrap();
        let send = pending(b.send(b"stuck"));
        reconnect(&a, &b);
        a.send(b"new").await.unwrap();
        assert_eq!(receive.await.unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(send.await.unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(&b.recv().await.unwrap()[..], b"new");
    });
}

#[test]
fn sends_wait_in_sqd_and_its_event_names_the_queue_pair() {
    needs!(Drain);
    run(async {
        // On a context of its own, the other tests raise no events.
        let (a, b) = pair(&options_on(&Resources::open().unwrap()).send_depth(1)).await;
        let mut streams = [a.resources().events(), a.resources().events()];
        a.modify(Transition::rts_to_sqd().notify_when_drained()).unwrap();
        let sends = [pending(a.send(b"1")), pending(a.send(b"2"))];
        for events in &mut streams {
            let event = events.next().await.unwrap();
            assert_eq!(event.kind, DeviceEventKind::SendQueueDrained);
            assert_eq!(event.subject, EventSubject::QueuePair(a.number()));
        }
        b.send(b"still receives").await.unwrap();
        a.recv().await.unwrap();
        let first = pending(b.recv());
        a.modify(Transition::sqd_to_rts()).unwrap();
        assert_eq!([first.await.unwrap()[0], b.recv().await.unwrap()[0]], *b"12");
        assert!(join_all(sends).await.iter().all(Result::is_ok));
    });
}

/// Has `a` fail both ends by a write without the right, and checks that it changed nothing.
async fn trespass(a: &Connection, b: &Connection) {
    let log = b.resources().expose(b.pool().zeroed(4).unwrap(), Access::REMOTE).unwrap();
    a.write(b"mine", log.remote()).await.unwrap();
    b.modify(Transition::rts_to_rts().access(Access::empty())).unwrap();
    assert_eq!(a.write(b"late", log.remote()).await.unwrap_err().kind(), ErrorKind::PermissionDenied);
    assert_eq!(&log.revoke().unwrap()[..], b"mine");
    until(|| b.query().unwrap().state == QueuePairState::Error).await;
}

#[test]
fn revoking_access_fences_the_peer_until_both_reconnect() {
    needs!(AccessFence, Reset);
    run(async {
        let (a, b) = pair(&options()).await;
        for _ in 0..2 {
            let (ours, theirs) = (pending(a.recv()), pending(b.recv()));
            trespass(&a, &b).await;
            assert_eq!(ours.await.unwrap_err().kind(), ErrorKind::PermissionDenied);
            theirs.await.unwrap_err();
            reconnect(&a, &b);
        }
    });
}

#[test]
fn a_queue_pair_that_fails_with_no_receive_posted_still_ends_its_receives() {
    needs!(AccessFence);
    run(async {
        let (a, b) = rc_pair(&options(), &options().receive_depth(2));
        futures::try_join!(a.send(b"1"), a.send(b"2")).unwrap();
        trespass(&a, &b).await;
        assert_eq!([b.recv().await.unwrap()[0], b.recv().await.unwrap()[0]], *b"12");
        soon(b.recv()).await.unwrap_err();
    });
}

#[test]
fn a_silent_failure_is_found_by_a_receiver_that_slept_between_the_last_messages() {
    needs!(AccessFence);
    run(async {
        let resources = Resources::open().unwrap();
        let stub = Stub::new(resources.context());
        // With no events, only the futures take completions, a batch at a time.
        stub.on_arm(|_| 0);
        let (a, b) = rc_pair(&options(), &options_on(&resources).receive_depth(2));
        let (flood, _unread) = rc_pair(&options(), &options_on(&resources).receive_depth(100));
        drop(pending(b.recv()));
        a.send(b"1").await.unwrap();
        for _ in 0..100 {
            flood.send(b"").await.unwrap();
        }
        a.send(b"2").await.unwrap();
        trespass(&a, &b).await;
        for expected in [Some(b'1'), Some(b'2'), None] {
            let mut receive = Box::pin(b.recv().map(|message| message.ok().map(|message| message[0])));
            until(|| poll_once(&mut receive).map(|byte| assert_eq!(byte, expected)).is_ready()).await;
        }
    });
}

#[test]
fn a_silent_failure_is_found_after_receives_could_not_be_replaced() {
    needs!(AccessFence);
    run(async {
        let resources = Resources::open().unwrap();
        let stub = Stub::new(resources.context());
        let (a, b) = rc_pair(&options(), &options_on(&resources).receive_depth(2));
        stub.on_post_receive(|post| post.refuse_from(0, nix::libc::ENOMEM));
        futures::try_join!(a.send(b"1"), b.recv()).unwrap();
        drop(pending(b.recv()));
        a.send(b"2").await.unwrap();
        trespass(&a, &b).await;
        stub.clear();
        assert_eq!(b.recv().await.unwrap()[0], b'2');
        soon(b.recv()).await.unwrap_err();
    });
}

#[test]
fn a_queue_pair_that_fails_on_a_shared_receive_queue_ends_its_receives() {
    needs!(SharedReceives, AccessFence, Reset);
    run(async {
        let shared = options().resources_from(Resources::builder().shared_receive_queue(4, 64));
        let (a, b) = rc_pair(&options(), &shared);
        for _ in 0..2 {
            let receive = pending(b.recv());
            // Older Soft-RoCE raises no event for this, so only a send can find out.
            let silent = test_support::linux_series() == (6, 1);
            trespass(&a, &b).await;
            if silent {
                b.send(b"").await.unwrap_err();
            }
            soon(receive).await.unwrap_err();
            reconnect(&a, &b);
        }
    });
}

#[test]
fn an_event_about_a_failure_spares_the_queue_pair_once_reused() {
    needs!(SharedReceives, Reset);
    run(async {
        let shared = options().resources_from(Resources::builder().shared_receive_queue(4, 64));
        let (a, b) = rc_pair(&options(), &shared);
        for _ in 0..50 {
            b.modify(Transition::to_error()).unwrap();
            reconnect(&a, &b);
            futures::try_join!(b.recv(), a.send(b"")).unwrap();
        }
    });
}

#[test]
fn an_illegal_edge_names_both_states_and_changes_nothing() {
    needs!(Endpoints);
    run(async {
        let (a, b): (Connection, Connection) =
            (Connection::unconnected(&options()).unwrap(), Connection::unconnected(&options()).unwrap());
        assert_eq!(a.send(b"early").await.unwrap_err().kind(), ErrorKind::InvalidState);
        let error = a.modify(Transition::rtr_to_rts()).unwrap_err();
        assert!(error.to_string().contains("from INIT to RTS"), "{error}");
        let receive = pending(a.recv());
        a.connect_to(&b.endpoint().unwrap()).unwrap();
        b.connect_to(&a.endpoint().unwrap()).unwrap();
        assert_eq!(&futures::try_join!(receive, b.send(b"fine")).unwrap().0[..], b"fine");
    });
}

#[test]
fn a_datagram_socket_is_reusable_with_another_key() {
    needs!(Ud, Reset);
    run(async {
        let (a, b, _) = ud_pair(&Options::new());
        let receive = pending(b.recv_from());
        b.modify(Transition::to_reset()).unwrap();
        assert_eq!(receive.await.unwrap_err().kind(), ErrorKind::Cancelled);
        b.modify(Transition::reset_to_init(b.port(), QueueKey(5))).unwrap();
        b.modify(Transition::init_to_rtr_unconnected()).unwrap();
        b.modify(Transition::rtr_to_rts()).unwrap();
        a.send_to(b"again", &a.destination(&b.endpoint().unwrap()).await.unwrap()).await.unwrap();
        let (message, sender) = b.recv_from().await.unwrap();
        assert_eq!((&message[..], sender.queue_key), (&b"again"[..], QueueKey(5)));
    });
}
