//! Closing, and dropping.

use std::sync::Mutex;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{AsyncWriteExt, StreamExt, join, try_join};
use rdma_async::managed::ByteStream;
use rdma_async::{Access, ErrorKind};

use crate::imitation::needs;
use crate::support::managed::{options, options_from, pair, pair_at, works};
use crate::support::*;

on_every_executor!(dropping_delivers_what_was_sent);

async fn dropping_delivers_what_was_sent(executor: Executor) {
    let (a, b) = pair(&options_from(executor.options()).prefetch(0)).await;
    let large = pattern(50_000, 1);
    // The server's sends may still wait for the client's confirmation.
    b.send(b"first").await.unwrap();
    // One fills the window. Of those that wait for room, a dropped one is withdrawn and a forgotten one goes.
    b.send(&large).await.unwrap();
    drop(pending(b.send(&[0; 5000])));
    b.send(b"next").await.unwrap();
    for _ in 0..2 {
        std::mem::forget(pending(b.send(b.pool().copy_from(&large).unwrap())));
    }
    drop(b);
    for expected in [&b"first"[..], &large, b"next", &large, &large] {
        assert!(a.recv().await.unwrap()[..] == *expected);
    }
    assert_eq!(a.recv().await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(a.recv_lent().await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(a.send(b"late").await.unwrap_err().kind(), ErrorKind::Closed);
    a.close().await.unwrap();
}

#[test]
fn closing_waits_for_messages_that_wait_for_room() {
    run(async {
        let (a, b) = pair(&options().window(1)).await;
        a.send(&[0]).await.unwrap();
        let (waiting, closing) = (pending(a.send(&[1])), pending(a.close()));
        assert_eq!(a.send(&[2]).await.unwrap_err().kind(), ErrorKind::Closed);
        assert_eq!([b.recv().await.unwrap()[0], b.recv().await.unwrap()[0]], [0, 1]);
        try_join!(waiting, closing).unwrap();
        assert_eq!(b.recv().await.unwrap_err().kind(), ErrorKind::Closed);
    });
}

#[test]
fn both_ends_can_close_at_once() {
    run(async {
        for _ in 0..scaled(5) {
            let (a, b) = pair(&options()).await;
            works(&a, &b).await;
            try_join!(a.close(), b.close()).unwrap();
            assert_eq!(
                [a.recv().await, b.recv().await].map(|end| end.unwrap_err().kind()),
                [ErrorKind::Closed; 2]
            );
        }
    });
}

#[test]
fn a_lease_keeps_its_connection_open() {
    run(async {
        let (a, b) = pair(&options()).await;
        let remote = a.request_memory(4, Access::REMOTE).await.unwrap();
        drop(a);
        remote.write(b"kept", 0).await.unwrap();
        remote.hand_back().unwrap();
        assert_eq!(&b.recv_handed_back().await.unwrap()[..], b"kept");
        assert_eq!(b.recv().await.unwrap_err().kind(), ErrorKind::Closed);
    });
}

#[test]
fn messages_that_the_peer_never_takes_fail_the_close() {
    run(async {
        for peer_closes in [true, false] {
            let limit = if peer_closes { PATIENCE } else { Duration::from_secs(2) };
            let (b, a) =
                pair_at(host(), &options().prefetch(0), &options().raw(|raw| raw.timeout(limit))).await;
            a.send(&[0; 5000]).await.unwrap();
            let waiting = pending(a.send(a.pool().zeroed(5000).unwrap()));
            if peer_closes {
                b.close().await.unwrap();
            }
            let (sent, closed) = join!(waiting, a.close());
            let kind = if peer_closes { ErrorKind::Disconnected } else { ErrorKind::TimedOut };
            assert!(sent.unwrap_err().into_parts().1.is_some());
            assert_eq!(closed.unwrap_err().kind(), kind);
            if !peer_closes {
                // A lost message does not pass for a clean end.
                b.recv_lent().await.unwrap_err();
                assert_eq!(b.recv().await.unwrap().len(), 5000);
                assert_eq!(b.recv().await.unwrap_err().kind(), ErrorKind::Disconnected);
            }
        }
    });
}

#[test]
fn pings_that_cannot_go_inline_do_not_pass_for_progress() {
    run(async {
        let hasty = options().raw(|raw| raw.inline_len(0).timeout(Duration::from_secs(2)));
        let (_b, a) = pair_at(host(), &options().window(1), &hasty).await;
        a.send(b"fills the window").await.unwrap();
        let _waiting = pending(a.send(b"never taken"));
        assert_eq!(soon(a.close()).await.unwrap_err().kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn a_reader_does_not_take_what_the_exit_discards_for_the_end() {
    static READER: Mutex<Option<JoinHandle<Result<usize, ErrorKind>>>> = Mutex::new(None);
    extern "C" fn check_reader() {
        let reader = READER.lock().unwrap().take().unwrap();
        assert_eq!(reader.join().unwrap(), Err(ErrorKind::Cancelled));
    }
    if !is_own_process() {
        return;
    }
    // SAFETY: the hook is a safe function. It runs after the library's, which is registered later.
    assert_eq!(unsafe { nix::libc::atexit(check_reader) }, 0);
    let (a, b) = run(async {
        let (a, b) = pair(&options().prefetch(0)).await;
        b.send(b"discarded").await.unwrap();
        until(|| a.stats().unread == 1).await;
        // The last byte waits for the window, and the exit waits for that byte.
        ByteStream::new(a.clone()).write_all(&vec![0; (64 << 10) + 1]).await.unwrap();
        (a, b)
    });
    let read = async move {
        until(|| a.stats().unread == 0).await;
        b.close().await.unwrap();
        a.recv().await.map(|message| message.len()).map_err(|error| error.kind())
    };
    *READER.lock().unwrap() = Some(thread::spawn(|| run(read)));
}

#[test]
fn every_waiting_reader_hears_of_the_end_that_follows_the_last_message() {
    run(async {
        let (a, b) = pair(&options()).await;
        // Each has a waker of its own, and none runs before the message and the end have both arrived.
        let mut readers = FuturesUnordered::from_iter((0..8).map(|_| b.recv()));
        assert!(poll_once(&mut readers.next()).is_pending());
        try_join!(a.send(b"last"), a.close()).unwrap();
        b.closed().await;
        let first = b.recv().await.unwrap();
        assert!(first[..] == *b"last" && readers.all(async |result| result.is_err()).await);
    });
}

#[test]
fn a_kept_message_does_not_keep_its_pool() {
    needs!(Kernel);
    if !is_own_process() {
        return;
    }
    run(async {
        let (a, b) = pair(&options()).await;
        let (kept, ()) = try_join!(b.recv(), a.send(b"kept")).unwrap();
        try_join!(a.close(), b.close()).unwrap();
        drop((a, b));
        until(|| Usage::now().locked_kib <= 16).await;
        assert_eq!(&kept.into_buffer()[..], b"kept");
    });
}
