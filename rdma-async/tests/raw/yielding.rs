//! A loop whose results are always ready lets its task's other futures, and other tasks, run.

use std::pin::pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use futures::FutureExt;
use futures::future::{join_all, try_join_all};
use rdma_async::{Access, Region};

use crate::imitation::needs;
use crate::support::*;

const COUNT: usize = 600;

/// The most results that `next` gives in a row, within one poll of its task.
async fn longest_run<F: Future>(mut next: impl FnMut() -> F) -> usize {
    let (run, mut longest) = (AtomicUsize::new(0), 0);
    let mut work = pin!(async {
        for _ in 0..COUNT {
            next().await;
            run.fetch_add(1, SeqCst);
        }
    });
    std::future::poll_fn(|context| {
        let poll = work.as_mut().poll(context);
        longest = longest.max(run.swap(0, SeqCst));
        poll
    })
    .await;
    longest
}

#[test]
fn a_loop_whose_messages_are_always_ready_yields() {
    Executor::Tokio.run(async {
        let options = options().send_depth(2 * COUNT).receive_depth(COUNT + 1);
        let (a, b) = rc_pair(&options, &options);
        assert!(longest_run(|| a.send("").unsignalled().map(Result::unwrap)).await <= 256);
        a.send("").await.unwrap();
        assert!((2..=256).contains(&longest_run(|| b.recv().map(Result::unwrap)).await));

        let (a, b) = managed::pair(&managed::options().small_message_len(64).window(COUNT)).await;
        join_all((0..COUNT).map(|_| a.send("").map(Result::unwrap))).await;
        a.close().await.unwrap();
        assert!((2..=256).contains(&longest_run(|| b.recv().map(Result::unwrap)).await));
    });
}

/// Soft-RoCE in Linux 6.1 finishes a WRITE during its post. A refusal is ready at once on any device.
#[test]
fn a_loop_whose_transfers_finish_at_once_yields() {
    run(async {
        let (a, b) = pair(&options()).await;
        let ours = Region::anonymous(a.resources().domain(), 8, Access::empty()).unwrap();
        let theirs = Region::anonymous(b.resources().domain(), 8, Access::REMOTE_WRITE).unwrap();
        let write = || a.write(&ours, theirs.remote());
        let batch = || a.write_pages(8, &ours, &[0], theirs.remote(), &[0]);
        assert!(longest_run(|| write().map(Result::unwrap)).await <= 128);
        assert!(longest_run(|| batch().map(Result::unwrap)).await <= 128);
        a.fence().await.unwrap();
        assert!((2..=128).contains(&longest_run(|| write().map(Result::unwrap_err)).await));
        assert!((2..=128).contains(&longest_run(|| batch().map(Result::unwrap_err)).await));
    });
}

/// On a device that finishes them at once, every 129th yields at its only poll.
#[test]
fn a_transfer_that_yields_keeps_its_place() {
    needs!(Immediates);
    run(async {
        let (a, b) = pair(&options().receive_depth(COUNT)).await;
        let mut sends = Vec::from_iter((0..COUNT as u32).map(|number| a.send("").immediate(number)));
        sends.retain_mut(|send| send.now_or_never().map(Result::unwrap).is_none());
        for number in 0..COUNT as u32 {
            assert_eq!(b.recv().await.unwrap().immediate(), Some(number));
        }
        try_join_all(sends).await.unwrap();
    });
}

#[test]
fn a_loop_whose_immediates_are_always_ready_yields() {
    run(async {
        let (a, b) = managed::pair(&managed::options().window(2 * COUNT)).await;
        let theirs = Region::anonymous(b.resources().domain(), 8, Access::REMOTE_WRITE).unwrap();
        let counter = futures::lock::Mutex::new(b.count_immediates(1).unwrap());
        let writes = (0..2 * COUNT as u32).map(|number| a.write("x", theirs.remote()).immediate(number % 2));
        try_join_all(writes).await.unwrap();
        a.close().await.unwrap();
        let counted = || async { counter.lock().await.wait(1).await.unwrap() };
        assert!((2..=128).contains(&longest_run(counted).await));
        assert!((2..=128).contains(&longest_run(|| b.recv_immediate().map(Result::unwrap)).await));
    });
}

#[test]
fn a_loop_whose_messages_over_rails_are_always_ready_yields() {
    run(async {
        let (a, b) = rails::peers(1).await;
        try_join_all((0..COUNT).map(|_| a.peer.send("x"))).await.unwrap();
        assert!((2..=128).contains(&longest_run(|| b.peer.recv().map(Result::unwrap)).await));
    });
}
