//! Full, empty and shared queues.

use std::time::Duration;

use async_io::Timer;
use futures::future::try_join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use rdma_async::{Access, Connection, ErrorKind, Resources, RetryCount};

use crate::imitation::{Need, has, needs, needs_no};
use crate::support::*;

on_every_executor!(a_thousand_sends_on_a_queue_four_deep_go_in_order, a_shared_receive_queue_serves_many);

async fn numbers(connection: &Connection, count: usize) -> Vec<u32> {
    let mut numbers = Vec::new();
    for _ in 0..count {
        numbers.push(connection.recv().await.unwrap().immediate().unwrap());
    }
    numbers
}

async fn a_thousand_sends_on_a_queue_four_deep_go_in_order(executor: Executor) {
    needs!(Immediates);
    let (a, b) = pair(&executor.options().send_depth(4)).await;
    let reader = executor.spawn(async move { (numbers(&b, 1000).await, b) });
    // Lengths on both sides of the inline limit take different paths.
    let bytes = pattern(300, 0);
    let mut sends = Vec::from_iter((0..1000).map(|n| a.send(&bytes[..n as usize % 300]).immediate(n)));
    sends.retain_mut(|send| poll_once(send).map(Result::unwrap).is_pending());
    try_join_all(sends).await.unwrap();
    assert_eq!(reader.await.0, Vec::from_iter(0..1000));
}

#[test]
fn a_cancelled_sender_passes_its_turn_on() {
    needs!(Immediates);
    run(async {
        let (a, b) = pair(&options().send_depth(1).receive_depth(1)).await;
        a.send(b"").immediate(0).await.unwrap();
        let [posted, first, second, third] = [1, 2, 3, 4].map(|n| pending(a.send(b"").immediate(n)));
        drop((posted, first, third));
        let last = pending(a.send(b"").immediate(5));
        assert_eq!(numbers(&b, 4).await, [0, 1, 3, 5]);
        futures::try_join!(second, last).unwrap();
    });
}

#[test]
fn a_send_waits_for_a_late_receive() {
    needs!(LateReceives);
    run(async {
        let (a, b) = pair(&options().receive_depth(1)).await;
        // Code 0 would make each retry wait 655 ms.
        assert!(b.query().unwrap().rnr_timer.duration() < Duration::from_millis(1));
        a.send(b"").immediate(0).await.unwrap();
        let mut late = a.send(b"").immediate(1);
        assert!(timeout(Duration::from_millis(50), &mut late).await.is_none());
        assert_eq!(numbers(&b, 2).await, [0, 1]);
        late.await.unwrap();
    });
}

#[test]
fn finite_retries_name_a_receiver_that_is_never_ready() {
    needs!(LateReceives);
    run(async {
        let (a, _b) = pair(&options().receive_depth(1).rnr_retries(RetryCount::new(2).unwrap())).await;
        a.send(b"fills it").await.unwrap();
        let receive = pending(a.recv());
        let (error, buffer) = a.send(a.pool().copy_from(b"mine").unwrap()).await.unwrap_err().into_parts();
        assert_eq!((error.kind(), &buffer.unwrap()[..]), (ErrorKind::ReceiverNotReady, &b"mine"[..]));
        assert_eq!(receive.await.unwrap_err().kind(), ErrorKind::ReceiverNotReady);
        assert_eq!(a.send(b"").await.unwrap_err().kind(), ErrorKind::ReceiverNotReady);
        assert_eq!(a.close().await.unwrap_err().kind(), ErrorKind::ReceiverNotReady);
    });
}

#[test]
fn an_oversize_message_fails_both_ends_after_the_earlier_ones() {
    needs!(Acknowledgements);
    run(async {
        // A shorter one could travel inside its completion, where only the provider would find that it is too long.
        let (a, b) = pair(&options().receive_len(128)).await;
        a.send(&[1; 128]).await.unwrap();
        a.send(&[2; 129]).await.unwrap_err();
        assert_eq!(b.recv().await.unwrap()[..], [1; 128]);
        assert_ne!(b.recv().await.unwrap_err().kind(), ErrorKind::Cancelled);
    });
}

#[test]
fn impossible_queue_sizes_are_refused() {
    let empty_shared =
        if has(Need::SharedReceives) { ErrorKind::InvalidInput } else { ErrorKind::Unsupported };
    for (options, kind) in [
        (options().send_depth(0), ErrorKind::InvalidInput),
        (options().receive_depth(0), ErrorKind::InvalidInput),
        (options().send_depth(usize::MAX), ErrorKind::LimitExceeded),
        (options().receive_depth(usize::MAX), ErrorKind::LimitExceeded),
        (options().receive_len(usize::MAX), ErrorKind::LimitExceeded),
        (options().resources_from(Resources::builder().shared_receive_queue(0, 64)), empty_shared),
    ] {
        let refused: Result<Connection, _> = Connection::unconnected(&options);
        assert_eq!(refused.unwrap_err().kind(), kind, "{options:?}");
    }
}

#[test]
fn queue_pairs_beyond_the_largest_completion_queue_get_another() {
    needs!(SmallQueues);
    needs_no!(Iwarp);
    run(async {
        let resources = Resources::open().unwrap();
        let device = resources.context().attributes();
        let depth = device.max_queue_depth.min(4096);
        let count = device.max_completions / (2 * depth) + 1;
        let options = options_on(&resources).send_depth(depth).receive_depth(1);
        for (a, b) in Vec::from_iter((0..count).map(|_| rc_pair(&options, &options))) {
            let (message, ()) = futures::try_join!(b.recv(), a.send(b"here")).unwrap();
            assert_eq!(&message[..], b"here");
        }
    });
}

#[test]
fn queue_pairs_beyond_a_full_completion_queue_get_another_shared_receive_queue_too() {
    needs_no!(Iwarp);
    needs!(SharedReceives, SmallQueues);
    run(async {
        let resources = Resources::builder().shared_receive_queue(2, 64).open().unwrap();
        let count = resources.context().attributes().max_completions / 8192 + 1;
        let options = options_on(&resources).send_depth(4096);
        for (a, b) in Vec::from_iter((0..count).map(|_| rc_pair(&options, &options))) {
            for _ in 0..3 {
                assert_eq!(&futures::try_join!(b.recv(), a.send(b"here")).unwrap().0[..], b"here");
            }
        }
    });
}

#[test]
fn a_pool_at_its_limit_fails_a_receive_until_messages_are_dropped() {
    needs!(LateReceives);
    run(async {
        let small = options().resources_from(Resources::builder().pool_limit(4 << 20));
        let (a, b) = rc_pair(&options(), &small.receive_len(1 << 20).receive_depth(1));
        let mut kept = Vec::new();
        let error = loop {
            let _ = poll_once(&mut a.send(b"more"));
            match b.recv().await {
                Ok(message) => kept.push(message),
                Err(error) => break error,
            }
        };
        assert_eq!(error.kind(), ErrorKind::OutOfResources);
        kept.clear();
        assert_eq!(&b.recv().await.unwrap()[..], b"more");
    });
}

#[test]
fn a_receive_is_replaced_although_the_pool_would_free_so_large_a_buffer_at_once() {
    // A kernel's device would pin it all.
    needs_no!(Kernel);
    run(async {
        let (a, b) = rc_pair(&options(), &options().receive_len(257 << 20).receive_depth(1));
        let mut kept = Vec::new();
        for _ in 0..3 {
            kept.push(futures::try_join!(b.recv(), a.send(b"large")).unwrap().0);
        }
        assert!(kept.iter().all(|message| &message[..] == b"large"));
    });
}

async fn a_shared_receive_queue_serves_many(executor: Executor) {
    needs!(SharedReceives, Immediates);
    let shared = executor.options().resources_from(executor.resources().shared_receive_queue(4, 64));
    let (mut tasks, client) = (Vec::new(), executor.options());
    for first in (0..800).step_by(100) {
        let (a, b) = pair_at(host(), &client, &shared).await;
        tasks.push(executor.spawn(async move {
            let sending = async {
                for number in first..first + 100 {
                    a.send(b"").immediate(number).await.unwrap();
                }
            };
            assert_eq!(futures::join!(sending, numbers(&b, 100)).1, Vec::from_iter(first..first + 100));
        }));
    }
    futures::future::join_all(tasks).await;
}

#[test]
fn an_unread_connection_holds_shared_receives_only_beyond_its_depth_and_until_dropped() {
    needs!(SharedReceives, LateReceives);
    run(async {
        let shared =
            options().resources_from(Resources::builder().shared_receive_queue(2, 64)).receive_depth(3);
        let ((flood, unread), (a, b)) = (rc_pair(&options(), &shared), rc_pair(&options(), &shared));
        let mut receive = Box::pin(b.recv());
        for _ in 0..3 + 2 {
            assert!(poll_once(&mut receive).is_pending());
            flood.send(b"unread").await.unwrap();
        }
        let send = pending(a.send(b"through"));
        Timer::after(Duration::from_millis(50)).await;
        assert!(poll_once(&mut receive).is_pending());
        drop(unread);
        assert_eq!(&futures::try_join!(receive, send).unwrap().0[..], b"through");
    });
}

#[test]
fn a_shared_receive_queue_with_no_memory_tells_every_reader_and_refills_from_a_dropped_connection() {
    needs!(SharedReceives, LateReceives);
    run(async {
        let tight = Resources::builder().pool_limit(4 << 20).shared_receive_queue(1, 1 << 20);
        let shared = options().resources_from(tight);
        let ((flood, unread), (a, b)) = (rc_pair(&options(), &shared), rc_pair(&options(), &shared));
        // Only a wake-up of its own polls this reader again.
        let mut reader = FuturesUnordered::from_iter([b.recv()]);
        assert!(poll_once(&mut reader.next()).is_pending());
        for _ in 0..4 {
            flood.send(b"unread").await.unwrap();
        }
        assert_eq!(reader.next().await.unwrap().unwrap_err().kind(), ErrorKind::OutOfResources);
        drop(unread);
        a.send(b"through").await.unwrap();
        assert_eq!(&b.recv().await.unwrap()[..], b"through");
    });
}

#[test]
fn domains_and_completion_queues_are_shared_or_not_as_asked() {
    needs!(Acknowledgements);
    run(async {
        let first = Resources::open().unwrap();
        let exposed = first.expose(first.pool().zeroed(8).unwrap(), Access::REMOTE).unwrap();
        for (server, reaches) in [
            (first.clone(), true),
            (first.with_own_completion_queue().unwrap(), true),
            (first.with_own_domain().unwrap(), false),
        ] {
            let (a, b) = pair_at(host(), &options(), &options_on(&server)).await;
            b.send(first.pool().copy_from(&[7; 1000]).unwrap()).await.unwrap();
            assert_eq!(a.recv().await.unwrap()[..], [7; 1000]);
            let denied = a.write(b"in reach", exposed.remote()).await.err().map(|error| error.kind());
            assert_eq!(denied, (!reaches).then_some(ErrorKind::PermissionDenied));
        }
        let (a, b) = pair(&options()).await;
        assert_ne!(a.resources().domain(), b.resources().domain());
    });
}
