//! The rows of the single-owner form.

use rdma_async::verbs::transport::Rc;
use rdma_async::verbs::{OwnedCompletionQueue, QueuePairBuilder, QueuePairKey, Request, Transition};
use rdma_async::{Access, Buffer};

use crate::ends::{self, BATCH, DEPTH, SMALL, remote};

fn queue() -> (OwnedCompletionQueue, QueuePairKey<Rc>) {
    let context = ends::domain().context();
    let mut queue = OwnedCompletionQueue::new(context).unwrap();
    let key = queue.create_queue_pair(QueuePairBuilder::new(ends::domain()).send_depth(DEPTH), None).unwrap();
    let end = queue.queue_pair(key).unwrap();
    end.modify(Transition::reset_to_init(&context.default_port().unwrap(), Access::empty())).unwrap();
    end.modify(Transition::init_to_rtr(&end.endpoint().unwrap())).unwrap();
    end.modify(Transition::rtr_to_rts()).unwrap();
    (queue, key)
}

pub fn singly() -> impl FnMut(u64) {
    let ((mut queue, key), remote) = (queue(), remote(SMALL));
    move |count| {
        let mut buffer = ends::pool().zeroed(SMALL).ok();
        for tag in 0..count {
            queue.post_send(key, Request::write(buffer.take().unwrap(), remote), tag).unwrap();
            while buffer.is_none() {
                queue.poll(|_, done| buffer = done.into_result().unwrap()).unwrap();
            }
        }
    }
}

/// Each batch goes out in the buffers that the one before gave back. The queue signals its last request.
pub fn in_batches() -> impl FnMut(u64) {
    let ((mut queue, key), remote) = (queue(), remote(SMALL));
    let mut buffers: Vec<Buffer> = (0..BATCH).map(|_| ends::pool().zeroed(SMALL).unwrap()).collect();
    move |count| {
        for tag in 0..count / BATCH as u64 {
            assert!(
                queue
                    .post_send_batch(
                        key,
                        &mut buffers
                            .drain(..)
                            .map(move |buffer| (Request::write(buffer, remote).unsignalled(), tag))
                    )
                    .unwrap()
                    == BATCH
            );
            while buffers.len() < BATCH {
                queue.poll(|_, done| buffers.push(done.into_result().unwrap().unwrap())).unwrap();
            }
        }
    }
}
