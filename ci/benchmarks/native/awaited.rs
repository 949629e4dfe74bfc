//! The rows of `rdma-async`.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{mem, thread};

use futures::FutureExt;
use futures::executor::block_on;
use rdma_async::{Access, Options, Reactor, Region, Resources};
use tokio::runtime::{self, Runtime};

use crate::ends::{self, DEPTH, SMALL, connection, remote};
use crate::pages::{MEMORY_LEN, PAGE, PAGE_DEPTH, TRANSFER_PAGES, scattered};

const TASKS: u64 = 64;

pub fn singly() -> impl FnMut(u64) {
    let (connection, remote) = (ends::spinning(Options::new().send_depth(DEPTH)), remote(SMALL));
    move |count| {
        block_on(async {
            let mut buffer = connection.pool().zeroed(SMALL).unwrap();
            for _ in 0..count {
                buffer = connection.write(buffer, remote).await.unwrap();
            }
        })
    }
}

pub fn pages() -> impl FnMut(u64) {
    let connection = ends::spinning(Options::new().send_depth(PAGE_DEPTH));
    let region = Region::anonymous(ends::domain(), MEMORY_LEN, Access::empty()).unwrap();
    let number = |offset: u64| (offset / PAGE as u64) as u32;
    let (ours, theirs): (Vec<_>, Vec<_>) =
        scattered().iter().map(|page| (number(page.local_offset), number(page.remote_offset))).unzip();
    move |count| {
        block_on(async {
            for done in (0..count as usize).step_by(TRANSFER_PAGES) {
                let len = TRANSFER_PAGES.min(count as usize - done);
                connection
                    .write_pages(PAGE, &region, &ours[..len], remote(MEMORY_LEN), &theirs[..len])
                    .await
                    .unwrap();
            }
        })
    }
}

/// The tasks do not spin, so each sleeps until its completion wakes it.
pub fn writing_tasks() -> impl FnMut(u64) {
    let (runtime, options) = with_tokio(Duration::ZERO);
    let (connection, remote) = (connection(&options.send_depth(DEPTH)), remote(SMALL));
    move |count| {
        run_tasks(&runtime, TASKS, || {
            let connection = connection.clone();
            async move {
                let mut buffer = connection.pool().zeroed(SMALL).unwrap();
                for _ in 0..count / TASKS {
                    buffer = connection.write(buffer, remote).await.unwrap();
                }
            }
        })
    }
}

/// Tokio's share of [`writing_tasks`]: each task leaves its waker and sleeps, and the next one wakes it.
pub fn idle_tasks() -> impl FnMut(u64) {
    thread_local!(static SLEEPER: Cell<Option<Waker>> = const { Cell::new(None) });
    fn replace_sleeper(next: Option<Waker>) {
        if let Some(sleeper) = SLEEPER.replace(next) {
            sleeper.wake();
        }
    }
    let (runtime, _) = with_tokio(Duration::ZERO);
    move |count| {
        run_tasks(&runtime, TASKS, || async move {
            for _ in 0..count / TASKS {
                let mut has_slept = false;
                poll_fn(|context| {
                    if mem::replace(&mut has_slept, true) {
                        return Poll::Ready(());
                    }
                    replace_sleeper(Some(context.waker().clone()));
                    Poll::Pending
                })
                .await;
            }
            replace_sleeper(None);
        })
    }
}

/// Goes round `N` connections on one completion queue, while a task sleeps in `recv` on each.
pub fn among_receivers<const N: usize>() -> impl FnMut(u64) {
    const SPIN: Duration = Duration::from_millis(100);
    let (runtime, options) = with_tokio(SPIN);
    let options = options.send_depth(1).receive_depth(1).receive_len(SMALL);
    let connections: Vec<_> = (0..N).map(|_| connection(&options)).collect();
    let mut receivers: Vec<_> = connections
        .iter()
        .cloned()
        .map(|connection| async move { connection.recv().await }.boxed())
        .collect();
    // A receiver spins at its first poll, and goes to sleep at the first one after its budget.
    for pause in [Duration::ZERO, SPIN] {
        thread::sleep(pause);
        let mut context = Context::from_waker(Waker::noop());
        assert!(receivers.iter_mut().all(|receiver| receiver.poll_unpin(&mut context).is_pending()));
    }
    let (remote, mut turns) = (remote(SMALL), (0..N).cycle());
    move |count| {
        let _still_waiting = &receivers;
        runtime.block_on(async {
            let mut buffer = connections[0].pool().zeroed(SMALL).unwrap();
            for index in turns.by_ref().take(count as usize) {
                buffer = connections[index].write(buffer, remote).await.unwrap();
            }
        })
    }
}

/// A runtime on this thread, and options for connections that use its reactor.
pub fn with_tokio(spin: Duration) -> (Runtime, Options) {
    let runtime = runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let resources =
        runtime.block_on(async { Resources::builder().reactor(Reactor::Tokio).spin(spin).open() });
    (runtime, Options::new().resources(&resources.unwrap()))
}

pub fn run_tasks<F: Future<Output = ()> + Send + 'static>(
    runtime: &Runtime,
    count: u64,
    task: impl Fn() -> F,
) {
    runtime.block_on(async {
        let tasks: Vec<_> = (0..count).map(|_| tokio::spawn(task())).collect();
        for task in tasks {
            task.await.unwrap();
        }
    })
}
