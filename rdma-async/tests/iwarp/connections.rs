//! Raw connections.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use futures::{join, try_join};
use rdma_async::*;

use crate::rig::{contents, fails, rerun_behind};
use crate::support::*;

fn expose(on: &Connection, bytes: &[u8]) -> Exposed {
    on.resources().expose(on.pool().copy_from(bytes).unwrap(), Access::REMOTE).unwrap()
}

#[test]
fn close_returns_only_once_the_peer_has_everything() {
    needs_delayed_iwarp!();
    run(async {
        for signals in [true, false] {
            let ((a, b), bytes) = (pair(&options()).await, pattern(64 << 10, 1));
            let target = expose(&b, &vec![0; bytes.len()]);
            a.send(b"first").await.unwrap();
            let write = a.write(&bytes, target.remote());
            if signals { write.await } else { write.unsignalled().await }.unwrap();
            a.close().await.unwrap();
            assert!(contents(&target) == bytes);
            assert_eq!(&b.recv().await.unwrap()[..], b"first");
            assert_eq!(b.recv().await.unwrap_err().kind(), ErrorKind::Disconnected);
            // Neither has anything unconfirmed now.
            try_join!(a.close(), b.close()).unwrap();
        }
    });
}

#[test]
fn close_fails_if_the_peer_refused_what_had_completed() {
    needs_delayed_iwarp!();
    run(async {
        let (a, b) = pair(&options()).await;
        a.write(b"refused", RemoteRegion::new(8, 8, RemoteKey(1)).unwrap()).await.unwrap();
        fails(a.close().await, ErrorKind::Disconnected, "");
        b.recv().await.unwrap_err();

        let (a, b) = pair(&options().receive_depth(1)).await;
        try_join!(a.send(b"fills it"), a.send(b"finds no receive")).unwrap();
        fails(a.close().await, ErrorKind::Disconnected, "");
        assert_eq!(&b.recv().await.unwrap()[..], b"fills it");
        assert_eq!(b.recv().await.unwrap_err().kind(), ErrorKind::Disconnected);

        let (a, _b) = pair(&options().initiator_depth(0)).await;
        a.send(b"unconfirmed").await.unwrap();
        fails(a.close().await, ErrorKind::Unsupported, "READ depth is 0");
    });
}

#[test]
fn two_ends_that_both_read_beyond_their_depth_and_fence_do_not_stall() {
    needs_delayed_iwarp!();
    run(async {
        let bytes = pattern(4096, 2);
        let flood = async |end: &Connection, memory: &Exposed| {
            let (remote, pages) = (memory.remote(), Vec::from_iter((0..12).map(|page| 2 * page)));
            let region = Region::anonymous(end.resources().domain(), 4096, Access::empty())?;
            let reads =
                try_join_all((0..12).map(|_| async { Ok(end.read(end.pool().zeroed(200)?, remote).await?) }));
            let batch = end.read_pages(128, &region, &pages, remote, &pages);
            let (reads, (), ()) = try_join!(reads, end.write(b"", remote).fenced(), batch)?;
            let mut last = [0; 128];
            region.read_at(&mut last, 22 * 128)?;
            assert!(reads.iter().all(|read| read[..] == bytes[..200]) && last == bytes[22 * 128..][..128]);
            Ok::<_, Error>(())
        };
        for depth in [1, 4] {
            let (a, b) = pair(&options().initiator_depth(depth)).await;
            let memories = [&a, &b].map(|end| expose(end, &bytes));
            try_join!(flood(&a, &memories[1]), flood(&b, &memories[0])).unwrap();
        }
    });
}

#[test]
fn a_peer_that_leaves_resolves_every_future_with_its_buffer_after_its_last_words() {
    needs_delayed_iwarp!();
    run(async {
        for _ in 0..5 {
            let (a, b) = pair(&options().send_depth(4)).await;
            let memory = expose(&b, &[1; 64]);
            try_join!(a.send(b"hello"), b.recv()).unwrap();
            b.send(b"last words").await.unwrap();
            b.close().await.unwrap();
            let reads = [(); 6].map(|()| a.read(a.pool().zeroed(64).unwrap(), memory.remote()));
            // These go on until one meets the end, at whatever stage that has got to.
            let write = async {
                loop {
                    a.write(a.pool().zeroed(8).unwrap(), memory.remote()).await?;
                }
            };
            let (reads, written): (_, Result<(), _>) = join!(futures::future::join_all(reads), write);
            for failed in reads.into_iter().map(Result::unwrap_err).chain(written.err()) {
                let (error, buffer) = failed.into_parts();
                assert_eq!((error.kind(), buffer.is_some()), (ErrorKind::Disconnected, true), "{error}");
            }
            assert_eq!(&a.recv().await.unwrap()[..], b"last words");
            assert_eq!(a.recv().await.unwrap_err().kind(), ErrorKind::Disconnected);
        }
    });
}

#[test]
fn a_context_makes_any_number_of_queues() {
    needs_delayed_iwarp!();
    let context = verbs::Context::open().unwrap();
    // Each takes one page of the device's file, so one of them would start at any given offset.
    let queues = (0..300).map(|_| verbs::CompletionQueue::builder(&context).capacity(1).build());
    assert_eq!(queues.collect::<Result<Vec<_>>>().unwrap().len(), 300);
}

#[test]
fn an_attempt_that_blocks_in_the_kernel_keeps_its_deadline_and_holds_up_nobody() {
    needs_delayed_iwarp!();
    run(async {
        let shared = options();
        let deaf = Listener::bind((host(), 0)).await.unwrap();
        // The guest's interface swallows what is sent to its other addresses.
        for peer in [deaf.local_addr(), "203.0.113.77:7".parse().unwrap()] {
            let (start, brief) = (Instant::now(), shared.clone().timeout(Duration::from_secs(1)));
            fails(Connection::connect_with(peer, &brief).await, ErrorKind::TimedOut, "");
            let (a, b) = pair(&shared).await;
            try_join!(a.send(b"meanwhile"), b.recv()).unwrap();
            // The kernel gives the first up after 10 seconds, and the second after two minutes.
            assert!(start.elapsed() < Duration::from_secs(9));
        }
    });
}

/// Holds up the thread that wakes a task, as a busy host does, so that the task gets ahead of that thread.
struct Preempting(Waker);

impl Wake for Preempting {
    fn wake(self: Arc<Self>) {
        self.0.wake_by_ref();
        thread::sleep(Duration::from_millis(100));
    }
}

#[test]
fn an_attempt_that_blocks_while_its_events_are_being_read_does_not_stop_the_reactor() {
    needs_delayed_iwarp!();
    // This executor never runs the reactor on the task's thread.
    Executor::Futures.run(async {
        let brief = options().timeout(Duration::from_secs(1));
        let mut attempt = pin!(Connection::connect_with("203.0.113.77:7", &brief));
        let outcome = poll_fn(|context| {
            let waker = Arc::new(Preempting(context.waker().clone())).into();
            attempt.as_mut().poll(&mut Context::from_waker(&waker))
        });
        // The deadline is one of the reactor's timers.
        fails(outcome.await, ErrorKind::TimedOut, "within 1s");
    });
}

#[test]
fn a_read_whose_destination_cannot_be_registered_fails_alone() {
    needs_delayed_iwarp!();
    if !rerun_behind(|| "ulimit -l 16384; setpriv --bounding-set=-ipc_lock".into()) {
        return;
    }
    run(async {
        let (a, b) = pair(&options().send_depth(16).receive_depth(1)).await;
        let [ours, theirs] = [(&a, Access::empty()), (&b, Access::REMOTE_READ)]
            .map(|(end, access)| Region::anonymous(end.resources().domain(), 6 << 20, access).unwrap());
        let small = || a.read_into(ours.span(..8).unwrap(), theirs.remote());
        fails(a.read_into(&ours, theirs.remote()).await, ErrorKind::OutOfResources, "ulimit -l");
        fails(
            a.read_batch([((&ours).into(), theirs.remote())]).await,
            ErrorKind::OutOfResources,
            "ulimit -l",
        );
        // This one has to wait for room.
        let (before, waiting, after) =
            join!(try_join_all((0..16).map(|_| small())), a.read_into(&ours, theirs.remote()), small());
        fails(waiting, ErrorKind::OutOfResources, "ulimit -l");
        before.and(after).unwrap();
    });
}
