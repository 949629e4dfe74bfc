//! WRITEs on a stubbed device, so that only the library's cost shows.

use std::array;
use std::task::{Context, Waker};
use std::time::Duration;

use futures::FutureExt;
use futures::executor::block_on;
use rdma_async::verbs::raw::{self, Segment, SendRequest};
use rdma_async::verbs::{Completion, Request};
use rdma_async::{Connection, Options, RemoteKey, RemoteRegion, Resources};

use crate::c::Baseline;
use crate::ends::{End, SMALL, looped};
use crate::harness::Harness;
use crate::stub;

const BATCH: usize = 16;

pub fn run(harness: &mut Harness) {
    harness.c("stubbed/single/c", 1, || Baseline::new(end(), SMALL, 1).workload("write_singly"));
    harness.rust("stubbed/single/raw", 1, raw::<1>);
    harness.rust("stubbed/single/safe", 1, safe_singly);
    harness.c("stubbed/batch/c", BATCH, || Baseline::new(end(), SMALL, BATCH).workload("write_batches"));
    harness.rust("stubbed/batch/raw", BATCH, raw::<BATCH>);
    harness.rust("stubbed/batch/safe", BATCH, safe_in_batches);
    harness.rust("stubbed/awaited", 1, || awaited(connections(1, Options::new())));
    harness.rust("stubbed/awaited_later", 1, awaited_later);
    for count in [10, 10_000] {
        harness.rust(&format!("stubbed/queue_pairs/{count}"), 1, || among_receivers(count));
    }
}

fn end() -> End {
    let end = End::to_memory(SMALL);
    // SAFETY: workloads run one at a time on this thread, and each takes all its completions.
    unsafe { stub::install(end.pool.domain().context()) };
    end
}

fn raw<const N: usize>() -> impl FnMut(u64) {
    let end = end();
    let buffer = end.pool.zeroed(SMALL).unwrap();
    let mut done: [raw::Completion; N] = array::from_fn(|_| raw::Completion::default());
    move |count| {
        let (queue_pair, completions) = (&end.queue_pair, end.queue_pair.send_completions());
        let (start, key, remote) = (buffer.as_ptr(), buffer.local_key(), end.remote);
        for _ in 0..count {
            let segments = [[Segment::new(start, SMALL as u32, key)]; N];
            let mut requests: [_; N] =
                array::from_fn(|index| SendRequest::write(index as u64, &segments[index], remote).inline());
            // SAFETY: the data is inline, and the queue is empty and has room for all.
            unsafe { queue_pair.post_send_raw(&mut requests) }.unwrap();
            let mut left = N;
            while left != 0 {
                // SAFETY: only the raw path is used here.
                let count = unsafe { completions.poll_raw(&mut done[..left]) }.unwrap();
                assert!(done[..count].iter().all(raw::Completion::is_success));
                left -= count;
            }
        }
    }
}

fn safe_singly() -> impl FnMut(u64) {
    let (end, mut done) = (end(), Vec::new());
    move |count| {
        let (queue_pair, completions, remote) =
            (&end.queue_pair, end.queue_pair.send_completions(), end.remote);
        let mut buffer = end.pool.zeroed(SMALL).unwrap();
        for tag in 0..count {
            queue_pair.post_send(Request::write(buffer, remote), tag).unwrap();
            while completions.poll(&mut done).unwrap() == 0 {}
            buffer = done.pop().unwrap().into_result().unwrap().unwrap();
        }
    }
}

/// Each batch goes out in the buffers that the one before gives back.
fn safe_in_batches() -> impl FnMut(u64) {
    let (end, mut done) = (end(), Vec::new());
    for _ in 0..BATCH {
        end.queue_pair.post_send(Request::write(end.pool.zeroed(SMALL).unwrap(), end.remote), 0).unwrap();
        end.queue_pair.send_completions().poll(&mut done).unwrap();
    }
    move |count| {
        let (queue_pair, completions, remote) =
            (&end.queue_pair, end.queue_pair.send_completions(), end.remote);
        for tag in 0..count {
            let request =
                move |done: Completion| (Request::write(done.into_result().unwrap().unwrap(), remote), tag);
            assert!(queue_pair.post_send_batch(done.drain(..).map(request)).unwrap() == BATCH);
            while done.len() < BATCH {
                completions.poll(&mut done).unwrap();
            }
        }
    }
}

fn connections(count: usize, options: Options) -> Vec<Connection> {
    let connections: Vec<_> = (0..count).map(|_| looped(&options)).collect();
    // SAFETY: as in `end`. No event comes, so the reactor's thread never polls.
    unsafe { stub::install(connections[0].resources().context()) };
    connections
}

/// Goes round the connections.
fn awaited(connections: impl AsRef<[Connection]>) -> impl FnMut(u64) {
    let remote = RemoteRegion::new(0, SMALL as u64, RemoteKey(1)).unwrap();
    move |count| {
        let connections = connections.as_ref();
        let mut buffer = connections[0].pool().zeroed(SMALL).unwrap();
        block_on(async move {
            for connection in connections.iter().cycle().take(count as usize) {
                buffer = connection.write(buffer, remote).await.unwrap();
            }
        });
    }
}

/// A device that takes time makes a future go through the driver's tables. A spinning one then finds
/// its completion without sleeping.
fn awaited_later() -> impl FnMut(u64) {
    let spinning = Resources::builder().spin(Duration::from_secs(1));
    let connections = connections(1, Options::new().resources_from(spinning));
    // SAFETY: as in `connections`.
    unsafe { stub::delay(connections[0].resources().context()) };
    awaited(connections)
}

/// As [`awaited`], on one completion queue, while a task waits for a message on each connection.
fn among_receivers(count: usize) -> impl FnMut(u64) {
    // Shallow queues let them all fit the largest completion queue of Soft-RoCE.
    let connections = connections(count, Options::new().send_depth(1).receive_depth(1).receive_len(SMALL));
    let mut receivers: Vec<_> = connections
        .iter()
        .cloned()
        .map(|connection| async move { connection.recv().await }.boxed())
        .collect();
    let mut context = Context::from_waker(Waker::noop());
    assert!(receivers.iter_mut().all(|receiver| receiver.poll_unpin(&mut context).is_pending()));
    let mut workload = awaited(connections);
    move |count| {
        let _ = &receivers;
        workload(count)
    }
}
