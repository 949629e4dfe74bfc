//! Every verb of every transport, under every executor.

use futures::future::{join_all, try_join_all};
use rdma_async::transport::Connected;
use rdma_async::{Access, Connection, DatagramSocket, ErrorKind, QueueKey};

use crate::imitation::{Need, has, needs};
use crate::support::*;

on_every_executor!(
    rc_carries_every_verb,
    uc_carries_sends_and_writes,
    datagrams_arrive_exactly_and_can_be_answered,
    many_tasks_and_queue_pairs_share_one_completion_queue,
    tasks_that_share_a_connection_get_each_message_once,
);

async fn sends_and_writes<T: Connected>(a: &Connection<T>, b: &Connection<T>) {
    let target = b.resources().expose(b.pool().zeroed(4096).unwrap(), Access::REMOTE).unwrap();
    for len in [0, 1, 128, 129, 4096] {
        let bytes = pattern(len, len as u64);
        let shared = a.pool().copy_from(&bytes).unwrap().freeze();
        let owned = a.send(a.pool().copy_from(&bytes).unwrap()).await.unwrap();
        a.send(&bytes).immediate(0x0102_0304).await.unwrap();
        a.send(&shared).solicited().await.unwrap();
        for immediate in [None, Some(0x0102_0304), None] {
            let message = b.recv().await.unwrap();
            assert_eq!(
                (&message[..], message.immediate(), message.written_len()),
                (&bytes[..], immediate, None)
            );
        }
        assert_eq!(owned[..], bytes);
        shared.thaw().expect("the queue has let go of it");

        let mut landed = vec![0; len];
        a.write(owned, target.remote()).immediate(7).await.unwrap();
        let notice = b.recv().await.unwrap();
        assert_eq!((notice.len(), notice.immediate(), notice.written_len()), (0, Some(7), Some(len)));
        target.read_at(&mut landed, 0).unwrap();
        assert_eq!(landed, bytes);
    }
    a.write(b"plain", target.remote().slice(9..).unwrap()).await.unwrap();
    a.send(a.pool().copy_from(b"two ").unwrap().chain(a.pool().copy_from(b"parts").unwrap())).await.unwrap();
    assert_eq!(&b.recv().await.unwrap()[..], b"two parts");
    let mut landed = [0; 5];
    target.read_at(&mut landed, 9).unwrap();
    assert_eq!(&landed, b"plain");

    let (error, buffer) =
        a.write(a.pool().zeroed(4097).unwrap(), target.remote()).await.unwrap_err().into_parts();
    assert_eq!(buffer.unwrap().len(), 4097, "{error}");
    a.send(b"still works").await.unwrap();
    assert_eq!(&b.recv().await.unwrap()[..], b"still works");
}

async fn rc_carries_every_verb(executor: Executor) {
    needs!(Immediates);
    let (a, b) = pair(&executor.options().send_segments(2)).await;
    sends_and_writes(&a, &b).await;
    sends_and_writes(&b, &a).await;

    let bytes = pattern(1 << 20, 1);
    let memory = b.resources().expose(b.pool().zeroed(1 << 20).unwrap(), Access::REMOTE).unwrap();
    let remote = memory.remote();
    a.write(&bytes, remote).await.unwrap();
    let reading = a.read(a.pool().zeroed(1 << 20).unwrap(), remote);
    let (read, written) = futures::join!(reading, a.write(&[0; 8], remote).fenced());
    written.unwrap();
    assert!(read.unwrap()[..] == bytes);

    if !has(Need::Atomics) {
        return assert_eq!(a.fetch_and_add(remote, 5).await.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    assert_eq!(a.fetch_and_add(remote, 5).await.unwrap(), 0);
    assert_eq!(a.compare_and_swap(remote, 4, 9).await.unwrap(), 5, "a failed swap yields the old value");
    assert_eq!(a.compare_and_swap(remote, 5, u64::MAX).await.unwrap(), 5);
    assert_eq!(a.fetch_and_add(remote, 2).await.unwrap(), u64::MAX);
    let misaligned = a.fetch_and_add(remote.slice(4..).unwrap(), 1).await.unwrap_err();
    assert_eq!(misaligned.kind(), ErrorKind::InvalidInput);
    assert_eq!(a.fetch_and_add(remote, 0).await.unwrap(), 1);
}

async fn uc_carries_sends_and_writes(executor: Executor) {
    needs!(Uc);
    let options = executor.options().send_segments(2);
    let (a, b) = uc_pair(&options, &options);
    sends_and_writes(&a, &b).await;
}

async fn datagrams_arrive_exactly_and_can_be_answered(executor: Executor) {
    needs!(Ud);
    let (a, b, to_b) = ud_pair(&executor.options().queue_key(QueueKey(77)));
    let mtu = a.max_message_len();
    let refused = a.send_to(a.pool().zeroed(mtu + 1).unwrap(), &to_b).await.unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::LimitExceeded);
    assert!(refused.into_parts().1.is_some());

    let stranger = DatagramSocket::unbound(&executor.options()).unwrap();
    let mut wrong = b.endpoint().unwrap();
    wrong.queue_key = QueueKey(78);
    stranger.send_to(b"dropped", &stranger.destination(&wrong).await.unwrap()).await.unwrap();

    for len in [0, 1, mtu] {
        let bytes = pattern(len, 2);
        a.send_to(&bytes, &to_b).immediate(3).await.unwrap();
        let (message, sender) = b.recv_from().await.unwrap();
        assert_eq!((&message[..], message.immediate()), (&bytes[..], Some(3)));
        b.send_to(message.into_buffer(), &b.destination(&sender).await.unwrap()).await.unwrap();
        let (echo, sender) = a.recv_from().await.unwrap();
        assert_eq!((&echo[..], sender.queue_pair), (&bytes[..], b.endpoint().unwrap().queue_pair));
    }
}

async fn many_tasks_and_queue_pairs_share_one_completion_queue(executor: Executor) {
    needs!(Atomics);
    // The queue has to grow, while it is in use.
    let resources = executor.resources().completion_capacity(4).open().unwrap();
    let options = options_on(&resources).send_depth(2).receive_depth(2);
    let counter = resources.expose(resources.pool().zeroed(8).unwrap(), Access::REMOTE).unwrap();
    let (remote, mut tasks) = (counter.remote(), Vec::new());
    for _ in 0..8 {
        let (a, b) = rc_pair(&options, &options);
        for connection in [&a, &a, &a, &b] {
            // Each task keeps both ends alive.
            let (connection, ends) = (connection.clone(), (a.clone(), b.clone()));
            tasks.push(executor.spawn(async move {
                (try_join_all((0..10).map(|_| connection.fetch_and_add(remote, 1))).await.unwrap(), ends)
            }));
        }
    }
    let mut seen: Vec<_> = join_all(tasks).await.into_iter().flat_map(|(values, _)| values).collect();
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..320));
}

async fn tasks_that_share_a_connection_get_each_message_once(executor: Executor) {
    needs!(Immediates);
    let (a, b) = pair(&executor.options()).await;
    let readers = [(); 4].map(|()| {
        let b = b.clone();
        executor.spawn(async move {
            let mut seen = Vec::new();
            while let Ok(message) = b.recv().await {
                seen.push(message.immediate().unwrap());
            }
            assert!(seen.is_sorted());
            seen
        })
    });
    for number in 0..200 {
        a.send(b"").immediate(number).await.unwrap();
    }
    a.close().await.unwrap();
    let mut seen = join_all(readers).await.concat();
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..200));
}

#[test]
fn text_and_received_messages_can_be_sent() {
    run(async {
        let (a, b) = rc_pair(&options(), &options());
        a.send("text").await.unwrap();
        b.send(&b.recv().await.unwrap()).await.unwrap();
        let mut buffer = a.recv().await.unwrap().into_buffer();
        buffer.select(1..=2);
        assert_eq!(&buffer[..], b"ex");
        buffer.select(..);
        assert_eq!(buffer.len(), buffer.capacity());
    });
}

#[test]
fn a_message_that_is_too_long_is_named_as_the_cause() {
    run(async {
        let (a, b) = rc_pair(&options(), &options().receive_len(100));
        let (_, received) = futures::join!(a.send(&[0; 101]), b.recv());
        let error = received.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LimitExceeded);
        assert!(error.to_string().contains("longer than the receive buffer"), "{error}");
    });
}
