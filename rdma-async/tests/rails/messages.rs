//! Messages, notices and closing.

use futures::future::try_join_all;
use futures::{join, try_join};
use rdma_async::ErrorKind;
use rdma_async::rails::Rails;

use crate::support::rails::*;
use crate::support::*;

#[test]
fn messages_of_every_size_arrive_in_order_both_ways() {
    run(async {
        let (a, b) = peers(2).await;
        let messages = [0, 1, 4064, 4065, 4066, 20_000, 1 << 20].map(|len| pattern(len, len as u64));
        let exchange = async |from: &End, to: &End| {
            let receive = async {
                for message in &messages {
                    assert!(to.peer.recv().await? == *message);
                }
                Ok(())
            };
            try_join!(try_join_all(messages.iter().map(|message| from.peer.send(message))), receive).unwrap();
        };
        join!(exchange(&a, &b), exchange(&b, &a));
    });
}

#[test]
fn a_notice_and_a_message_come_once_and_after_all_that_was_started_before_them() {
    run(async {
        let (a, b) = peers(3).await;
        let data = pattern(1 << 20, 1);
        let ((_, local), (theirs, remote)) = (a.memory(&data), b.memory(&vec![0; data.len()]));
        let remote = remote.descriptor();
        let long = a.peer.write_batch(&local, &remote, [(1..data.len(), 1)]);
        let short = a.peer.write_batch(&local, &remote, [(0..1, 0)]).notice("notice");
        let receive = async {
            assert_eq!(b.peer.recv().await?, b"notice");
            assert!(contents(&theirs) == data);
            assert_eq!(b.peer.recv().await?, b"message");
            Ok(())
        };
        try_join!(long, short, a.peer.send("message"), receive).unwrap();
        drop(a);
        assert_eq!(b.peer.recv().await.unwrap_err().kind(), ErrorKind::Closed);
    });
}

#[test]
fn a_sender_waits_while_too_much_is_unread_and_a_ticket_still_ends() {
    run(async {
        let (a, b) = peers(1).await;
        a.peer.send(vec![1; 1 << 20]).await.unwrap();
        let mut withdrawn = pending(a.peer.send("withdrawn"));
        let waiting = pending(a.peer.send("waiting"));
        assert_eq!(b.peer.expect().unwrap().cancel().await.unwrap(), None);
        let ((_, local), (_, remote)) = (a.memory(b"new"), b.memory(b"old"));
        let expected = b.peer.expect().unwrap();
        let transfer = a.peer.write(&local, &remote.descriptor()).ticket(expected.ticket()).notice("passed");
        assert_eq!(futures::try_join!(transfer, expected).unwrap().1, b"passed");
        assert!(poll_once(&mut withdrawn).is_pending());
        drop(withdrawn);

        assert_eq!(b.peer.recv().await.unwrap().len(), 1 << 20);
        waiting.await.unwrap();
        assert_eq!(b.peer.recv().await.unwrap(), b"waiting");
    });
}

#[test]
fn a_receive_that_is_dropped_or_forgotten_takes_no_message() {
    run(async {
        let (a, b) = peers(1).await;
        drop(pending(b.peer.recv()));
        let _forgotten = pending(b.peer.recv());
        let receiving = pending(b.peer.recv());
        a.peer.send("one").await.unwrap();
        assert_eq!(receiving.await.unwrap(), b"one");
    });
}

#[test]
fn closing_ends_all_that_is_unfinished_at_both_ends_and_keeps_what_had_arrived() {
    run(async {
        for is_client in [true, false] {
            let (a, b) = peers(2).await;
            let (a, b) = if is_client { (a, b) } else { (b, a) };
            let (ours, theirs) = (a.peer.expect().unwrap(), b.peer.expect().unwrap());
            a.peer.send("last").await.unwrap();
            a.peer.close().await.unwrap();

            assert_eq!(b.peer.closed().await.kind(), ErrorKind::Closed);
            assert_eq!(b.peer.recv().await.unwrap(), b"last");
            let errors =
                [ours.await, theirs.await, a.peer.recv().await, b.peer.recv().await].map(Result::unwrap_err);
            assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Closed; 4]);
            assert_eq!(b.peer.send("late").await.unwrap_err().kind(), ErrorKind::Closed);
            assert_eq!(a.peer.expect().unwrap_err().kind(), ErrorKind::Closed);
        }
    });
}

#[test]
fn a_waker_may_panic_or_own_the_last_handle() {
    struct Hostile(std::sync::Mutex<Option<End>>);
    impl std::task::Wake for Hostile {
        fn wake(self: std::sync::Arc<Self>) {
            drop(self.0.lock().unwrap().take());
            std::panic::resume_unwind(Box::new(()));
        }
    }
    run(async {
        let (a, b) = peers(1).await;
        let peer = b.peer.clone();
        let waker = std::sync::Arc::new(Hostile(Some(b).into())).into();
        let mut first = Box::pin(peer.recv());
        assert!(first.as_mut().poll(&mut std::task::Context::from_waker(&waker)).is_pending());
        let second = pending(peer.recv());
        a.peer.send("one").await.unwrap();
        assert_eq!(second.await.unwrap(), b"one");
        a.peer.send("two").await.unwrap();
        assert_eq!(first.await.unwrap(), b"two");
    });
}

#[test]
fn an_accept_that_is_forgotten_takes_no_peer() {
    run(async {
        let rails = Rails::open_with(&on_default_device(1)).unwrap();
        let listener = rails.listen((host(), 0)).await.unwrap();
        let mut forgotten = Box::pin(listener.accept());
        assert!(poll_once(&mut forgotten).is_pending());
        let (server, _client) =
            futures::try_join!(listener.accept(), rails.connect(listener.local_addr())).unwrap();
        assert_eq!(server.incarnation(), rails.incarnation());
    });
}
