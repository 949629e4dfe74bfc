//! Messages, and their flow control.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures::future::{join_all, try_join_all};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, join, try_join};
use rdma_async::{Access, ErrorKind, Resources};

use crate::imitation::{Need, has};
use crate::peer::Peer;
use crate::stub::Stub;
use crate::support::managed::{options, options_from, pair, pair_at, works};
use crate::support::*;

on_every_executor!(messages_arrive_whole_and_in_order, tasks_share_a_connection);

async fn messages_arrive_whole_and_in_order(executor: Executor) {
    const LENS: [usize; 13] = [0, 1, 120, 121, 248, 249, 4095, 4096, 4097, 0, 100_000, 300_000, 7];
    let message = |index: usize| {
        (
            pattern(LENS[index % LENS.len()], index as u64),
            (index % 5 < 2).then_some(0x0102_0300 + index as u32),
        )
    };
    let (a, b) = pair(&options_from(executor.options()).max_message_len(300_000)).await;
    let reader = executor.spawn(async move {
        for index in 0..60 {
            let received = b.recv().await.unwrap();
            assert!((received.to_vec(), received.immediate()) == message(index), "message {index}");
        }
        assert_eq!(b.recv().await.unwrap_err().kind(), ErrorKind::Closed);
    });
    for (bytes, immediate) in (0..60).map(message) {
        match immediate {
            Some(value) => a.send(&bytes).immediate(value).await.unwrap(),
            None => assert!(a.send(a.pool().copy_from(&bytes).unwrap()).await.unwrap()[..] == bytes),
        }
    }
    join!(a.close(), reader).0.unwrap();
}

async fn tasks_share_a_connection(executor: Executor) {
    let (a, b) = pair(&options_from(executor.options().send_depth(2)).window(3).small_message_len(64)).await;
    let senders = Vec::from_iter((0..4u8).map(|task| {
        let a = a.clone();
        executor.spawn(async move {
            for count in 0..50u8 {
                a.send(&[task, count].repeat(1 + usize::from(count))).await.unwrap();
            }
        })
    }));
    let mut next = [0; 4];
    for _ in 0..200 {
        let message = b.recv().await.unwrap();
        let count = &mut next[usize::from(message[0])];
        assert_eq!(message[..], [message[0], *count].repeat(1 + usize::from(*count)));
        *count += 1;
    }
    join_all(senders).await;
}

#[test]
fn the_default_limit_is_64_mib_and_such_a_message_is_not_copied() {
    run(async {
        let (a, b) = pair(&options()).await;
        assert_eq!(a.peer_max_message_len(), 64 << 20);
        let mut buffer = a.pool().zeroed(64 << 20).unwrap();
        buffer
            .chunks_mut(1 << 16)
            .zip(1u32..)
            .for_each(|(part, mark)| part[..4].copy_from_slice(&mark.to_be_bytes()));
        let (address, registered) = (buffer.as_ptr(), a.pool().registered_bytes());
        let (buffer, message) = join!(a.send(buffer), b.recv());
        let (message, buffer) = (message.unwrap(), buffer.unwrap());
        assert!(message[..] == buffer[..]);
        assert!(buffer.as_ptr() == address && a.pool().registered_bytes() < registered + (1 << 20));
    });
}

#[test]
fn a_message_that_is_sent_in_parts_is_not_overtaken() {
    run(async {
        let (a, b) = pair(&options().prefetch(usize::MAX)).await;
        let mut long = a.pool().zeroed((8 << 20) + 1).unwrap();
        (long[0], long[8 << 20]) = (1, 2);
        let read = async { [b.recv().await.unwrap(), b.recv().await.unwrap()] };
        let (long, short, [first, second]) = join!(a.send(long), a.send(&[3; 5000]), read);
        short.unwrap();
        assert!(first[..] == long.unwrap()[..] && second[..] == [3; 5000]);
    });
}

#[test]
fn a_message_over_the_peers_limit_is_refused_and_its_buffer_comes_back() {
    run(async {
        for limit in [10, 10_000] {
            let (a, b) = pair_at(host(), &options(), &options().max_message_len(limit)).await;
            let (error, buffer) = a.send(a.pool().zeroed(limit + 1).unwrap()).await.unwrap_err().into_parts();
            assert_eq!((error.kind(), buffer.unwrap().len()), (ErrorKind::LimitExceeded, limit + 1));
            let ending = format!("limit is {limit} (on {})", a.pool().domain().context().name());
            assert!(error.to_string().ends_with(&ending), "{error}");
            works(&a, &b).await;
        }
    });
}

#[test]
fn chains_shared_buffers_sub_ranges_and_received_buffers_can_be_sent() {
    run(async {
        let (a, b) = pair(&options()).await;
        for len in [100, 10_000] {
            let bytes = pattern(len, 1);
            let copy = |range| a.pool().copy_from(&bytes[range]).unwrap();
            let chain = a.send(copy(0..30).chain(copy(30..len))).await.unwrap();
            assert_eq!(chain.segments().count(), 2);
            a.send(&copy(0..len).freeze()).await.unwrap();
            let mut padded = a.pool().copy_from(&[&[9; 5], &bytes[..], &[9; 5]].concat()).unwrap();
            padded.select(5..5 + len);
            a.send(padded).await.unwrap();
            for _ in 0..3 {
                // It is from the other end's domain.
                a.send(b.recv().await.unwrap().into_buffer()).await.unwrap();
            }
            for _ in 0..3 {
                assert!(b.recv().await.unwrap()[..] == bytes);
            }
        }
    });
}

#[test]
fn a_small_message_costs_one_work_request_and_waits_for_no_answer() {
    let resources = Resources::open().unwrap();
    let (stub, posted) = (Stub::new(resources.context()), Arc::new(AtomicUsize::new(0)));
    let counter = posted.clone();
    stub.on_post_send(move |post| {
        counter.fetch_add(post.requests().count(), Relaxed);
        post.forward()
    });
    run(async {
        // The count is of both ends' requests.
        let (a, b) = pair(&options_from(options_on(&resources))).await;
        if resources.context().quirks().client_speaks_first() {
            // That is the opening ping, and its pong.
            until(|| posted.load(Relaxed) == 2).await;
            posted.store(0, Relaxed);
        }
        for len in [0, 64, 4096].repeat(20) {
            for (from, to) in [(&a, &b), (&b, &a)] {
                let bytes = vec![1; len];
                let mut sending = from.send(&bytes);
                // A busy task is now and then made to yield.
                assert!(poll_once(&mut sending).is_ready() || poll_once(&mut sending).is_ready());
                assert_eq!(to.recv().await.unwrap().len(), len);
            }
        }
        assert_eq!(posted.swap(0, Relaxed), 120);

        // With no answers to ride on, credits take one frame for each half window.
        for _ in 0..80 {
            try_join!(a.send(b"one way"), b.recv()).unwrap();
        }
        assert_eq!(posted.load(Relaxed), 80 + 10);
    });
}

#[test]
fn a_slow_reader_slows_the_sender_whose_messages_keep_their_order() {
    run(async {
        // The smaller window applies. With no prefetch, the reader keeps to its first receives.
        let (a, b) = pair_at(host(), &options().window(100), &options().window(4).prefetch(0)).await;
        let registered = b.pool().registered_bytes();
        let messages = Vec::from_iter((0..300).map(|index| pattern(4096, index)));
        for message in &messages[..4] {
            a.send(message).await.unwrap();
        }
        let waiting = Vec::from_iter(messages[4..].iter().map(|message| pending(a.send(message))));
        let read = async {
            for message in &messages {
                assert!(b.recv().await.unwrap()[..] == message[..] && b.stats().unread <= 4);
            }
        };
        // They go in their turn, even while nobody polls them.
        read.await;
        try_join_all(waiting).await.unwrap();
        assert_eq!(b.pool().registered_bytes(), registered);
    });
}

#[test]
fn unread_large_messages_are_taken_only_up_to_the_budget() {
    const LEN: usize = 256 << 10;
    run(async {
        let (a, b) = pair(&options().prefetch(2 * LEN)).await;
        let bytes = pattern(LEN, 1);
        let mut sends = Vec::from_iter((0..8).map(|_| a.send(&bytes)));
        try_join_all(sends.drain(..2)).await.unwrap();
        assert!(sends.iter_mut().all(|send| poll_once(send).is_pending()));
        // The answer shows that all that was sent has been seen.
        drop(a.request_memory(1, Access::REMOTE_READ).await.unwrap());
        assert!(sends.iter_mut().all(|send| poll_once(send).is_pending()));
        assert_eq!(b.stats().unread, 2);
        for _ in 0..8 {
            // None of them has waited in locked memory.
            let buffer = b.recv().await.unwrap().into_buffer();
            assert!(buffer[..] == bytes && !buffer.is_in(b.resources().domain()));
        }
        try_join_all(sends).await.unwrap();

        // No part of a third is sent either, since the next record is the answer to a ping.
        let (peer, server) = Peer::with(&b.options()).await;
        let mut sends = Vec::from_iter((0..8).map(|_| server.send(&bytes)));
        sends.retain_mut(|send| poll_once(send).is_pending());
        for _ in 0..2 {
            assert!(peer.message().await.0 == bytes);
        }
        peer.settle().await;
    });
}

#[test]
fn an_empty_message_waits_for_the_window() {
    run(async {
        let (a, b) = pair(&options().window(1)).await;
        a.send(b"first").await.unwrap();
        let waiting = (pending(a.send(b"")), pending(a.send(a.pool().zeroed(0).unwrap())));
        for expected in [&b"first"[..], b"", b""] {
            assert_eq!(&b.recv().await.unwrap()[..], expected);
        }
        waiting.0.await.unwrap();
        waiting.1.await.unwrap();
    });
}

#[test]
fn full_windows_never_block_control_traffic() {
    run(async {
        let (a, b) = pair(&options().window(1)).await;
        let remote = a.request_memory(8, Access::REMOTE).await.unwrap();
        try_join!(a.send(b"unread"), b.send(b"unread")).unwrap();
        for value in 0..8 {
            remote.write(b"", 0).immediate(value).await.unwrap();
        }
        // An atomic needs no window. It would wait only behind something of the program's that does.
        if has(Need::Atomics) {
            assert_eq!(remote.fetch_and_add(0, 1).await.unwrap(), 0);
        }
        let blocked =
            (pending(a.send(b"")), pending(b.send(b"")), pending(remote.write(b"", 0).immediate(8)));
        for _ in 0..20 {
            let mut loan = b.lend(b.pool().zeroed(8).unwrap(), Access::REMOTE).await.unwrap();
            a.recv_lent().await.unwrap().hand_back().unwrap();
            loan.ended().await.unwrap();
            drop(b.request_memory(8, Access::REMOTE).await.unwrap());
            remote.renew().await.unwrap();
        }
        let read = async {
            // The last WRITE is in line behind a message.
            try_join!(a.recv(), b.recv())?;
            for value in 0..9 {
                assert_eq!(b.recv_immediate().await?, value);
            }
            Ok(())
        };
        try_join!(blocked.0, blocked.1, blocked.2, read).unwrap();
    });
}

#[test]
fn a_reader_with_no_registered_memory_for_a_message_still_gets_it() {
    run(async {
        let tight = options().raw(|raw| raw.resources_from(Resources::builder().pool_limit(1 << 20)));
        let (a, b) = pair_at(host(), &options(), &tight).await;
        let (_hog, bytes) = (b.pool().zeroed(512 << 10).unwrap(), pattern(512 << 10, 1));
        assert_eq!(b.pool().zeroed(bytes.len()).unwrap_err().kind(), ErrorKind::OutOfResources);
        assert!(try_join!(b.recv(), a.send(&bytes)).unwrap().0[..] == bytes);
    });
}

#[test]
fn keeping_more_messages_than_the_pool_could_hold_loses_nothing() {
    run(async {
        let large = || options().small_message_len(64 << 10).window(1);
        let tight = large().raw(|raw| raw.resources_from(Resources::builder().pool_limit(3 << 20)));
        let (a, b) = pair_at(host(), &large(), &tight).await;
        let mut kept = Vec::new();
        for bytes in (0..100).map(|salt| pattern(60_000, salt)) {
            kept.push(try_join!(b.recv(), a.send(&bytes)).unwrap().0);
        }
        assert!(kept.iter().zip(0..).all(|(message, salt)| message[..] == pattern(60_000, salt)));
        works(&a, &b).await;
    });
}

#[test]
fn a_small_message_gives_up_its_own_buffer_with_no_copy() {
    run(async {
        let (a, b) = pair(&options()).await;
        let message = try_join!(b.recv(), a.send(b"1")).unwrap().0;
        let start = message.as_ptr();
        let buffer = message.into_buffer();
        assert!(buffer[..] == *b"1" && buffer.as_ptr() == start);
    });
}

#[test]
fn a_buffer_of_up_to_256_kib_is_copied_into_frames_and_no_message_gets_a_key() {
    run(async {
        let (peer, server) = Peer::with(&options()).await;
        for (len, is_direct) in [(4096, false), (256 << 10, false), ((256 << 10) + 1, true)] {
            let bytes = pattern(len, 1);
            let sending = server.send(server.pool().copy_from(&bytes).unwrap());
            let (sent, received) = join!(sending, peer.message());
            assert!(sent.unwrap()[..] == bytes && received == (bytes, is_direct), "{len}");
        }
    });
}

#[test]
fn a_message_does_not_pass_a_write_that_was_started_before_it() {
    run(async {
        let (a, b) = pair(&options()).await;
        let (bytes, mut last) = (pattern(1 << 20, 1), [0; 64]);
        let loan = b.lend(b.pool().zeroed(bytes.len()).unwrap(), Access::REMOTE).await.unwrap();
        let remote = a.recv_lent().await.unwrap();
        let check = async { b.recv().await.and_then(|_| loan.read_at(&mut last, bytes.len() - 64)) };
        try_join!(remote.write(&bytes, 0), a.send(b"written"), check).unwrap();
        assert!(bytes.ends_with(&last));
    });
}

#[test]
fn cancelling_many_waiting_sends_leaves_none_behind() {
    run(async {
        let (a, b) = pair(&options().window(1)).await;
        a.send(b"fills the window").await.unwrap();
        let mut waiting = Vec::from_iter((0..grown(30_000)).map(|_| pending(a.send(b"never"))));
        assert_eq!(a.stats().waiting, waiting.len());
        // The newest first, which a search from the front would make quadratic.
        while waiting.pop().is_some() {}
        assert_eq!(a.stats().waiting, 0);
        b.recv().await.unwrap();
        works(&a, &b).await;
    });
}

#[test]
fn a_message_wakes_one_of_many_readers_and_a_forgotten_one_stalls_nobody() {
    run(async {
        let ((a, b), polls) = (pair(&options()).await, AtomicUsize::new(0));
        std::mem::forget(pending(b.recv()));
        let counted = || {
            let (mut receive, polls) = (Box::pin(b.recv()), &polls);
            std::future::poll_fn(move |context| {
                polls.fetch_add(1, Relaxed);
                receive.as_mut().poll(context)
            })
        };
        let mut readers = FuturesUnordered::from_iter((0..1000).map(|_| counted()));
        for _ in 0..200 {
            try_join!(async { readers.next().await.unwrap() }, a.send(b"one")).unwrap();
        }
        // A reader that is late makes all the others look, which can happen a few times on a busy machine.
        assert!(polls.load(Relaxed) < 200 * 1000 / 2, "{polls:?}");
    });
}

#[test]
fn spinning_futures_carry_messages() {
    run(async {
        let spinning = Resources::builder().spin(std::time::Duration::from_micros(200));
        let (a, b) = pair(&options().raw(|raw| raw.resources_from(spinning)).window(1)).await;
        for bytes in [10, 10_000].repeat(10).into_iter().map(|len| pattern(len, 1)) {
            let (_, _, first, second) =
                try_join!(a.send(&bytes), a.send(&bytes), b.recv(), b.recv()).unwrap();
            assert!(first[..] == bytes && second[..] == bytes);
        }
    });
}
