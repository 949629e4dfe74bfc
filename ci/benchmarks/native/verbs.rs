//! The rows of `rdma-core-safe`.

use std::array;
use std::hint::black_box;

use rdma_async::verbs::raw::{self, Segment, SendRequest};
use rdma_async::verbs::{Completion, CompletionQueue, Request};

use crate::ends::{self, BATCH, DEPTH, SMALL, queue_pair, remote};

/// Chains of `N`, with the last request signalled.
pub fn raw<const N: usize>() -> impl FnMut(u64) {
    let (queue_pair, buffer, remote) =
        (queue_pair(DEPTH), ends::pool().zeroed(SMALL).unwrap(), remote(SMALL));
    let mut done: [raw::Completion; CompletionQueue::BATCH] = array::from_fn(|_| raw::Completion::default());
    move |count| {
        let (completions, start, key) = (queue_pair.send_completions(), buffer.as_ptr(), buffer.local_key());
        for tag in 0..count / N as u64 {
            let segments = [[Segment::new(start, SMALL as u32, key)]; N];
            let mut requests: [_; N] = array::from_fn(|index| {
                let request = SendRequest::write(tag, &segments[index], remote).inline();
                if index + 1 < N { request.unsignalled() } else { request }
            });
            // SAFETY: the data is inline, and the queue is empty and has room for all.
            unsafe { queue_pair.post_send_raw(&mut requests) }.unwrap();
            // SAFETY: only the raw path is used on this queue.
            while unsafe { completions.poll_raw(&mut done) }.unwrap() == 0 {}
            assert!(done[0].is_success());
        }
    }
}

pub fn singly() -> impl FnMut(u64) {
    let (queue_pair, remote, mut done) = (queue_pair(DEPTH), remote(SMALL), Vec::new());
    move |count| {
        let (completions, mut buffer) = (queue_pair.send_completions(), ends::pool().zeroed(SMALL).unwrap());
        for tag in 0..count {
            queue_pair.post_send(Request::write(buffer, remote), tag).unwrap();
            while completions.poll(&mut done).unwrap() == 0 {}
            buffer = done.pop().unwrap().into_result().unwrap().unwrap();
        }
    }
}

/// Each batch goes out in the buffers that the one before gave back. The queue signals its last request.
pub fn in_batches() -> impl FnMut(u64) {
    let (queue_pair, remote, mut done) = (queue_pair(DEPTH), remote(SMALL), Vec::new());
    for tag in 0..BATCH as u64 {
        queue_pair.post_send(Request::write(ends::pool().zeroed(SMALL).unwrap(), remote), tag).unwrap();
        while queue_pair.send_completions().poll(&mut done).unwrap() == 0 {}
    }
    move |count| {
        let (completions, remote) = (queue_pair.send_completions(), remote);
        for tag in 0..count / BATCH as u64 {
            let request = move |done: Completion| {
                (Request::write(done.into_result().unwrap().unwrap(), remote).unsignalled(), tag)
            };
            assert!(queue_pair.post_send_batch(&mut done.drain(..).map(request)).unwrap() == BATCH);
            while done.len() < BATCH {
                completions.poll(&mut done).unwrap();
            }
        }
    }
}

pub fn pool() -> impl FnMut(u64) {
    let (pool, bytes) = (ends::pool(), [7; SMALL]);
    move |count| {
        for _ in 0..count {
            let buffer = pool.copy_from(black_box(&bytes)).unwrap();
            black_box(buffer.as_ptr());
        }
    }
}
