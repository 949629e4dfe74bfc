//! The single-owner form.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::internal::*;
use rdma_core_safe::transport::{Rc, Ud};
use rdma_core_safe::*;

use crate::imitation::needs;
use crate::support::*;

/// A queue with one queue pair that is connected to itself.
fn looped(rig: &Rig) -> (OwnedCompletionQueue, QueuePairKey<Rc>) {
    let mut queue = OwnedCompletionQueue::new(&rig.context).unwrap();
    let key = queue.create_queue_pair(QueuePairBuilder::new(&rig.domain), None).unwrap();
    let end = queue.queue_pair(key).unwrap();
    end.modify(Transition::reset_to_init(&rig.port, Access::REMOTE)).unwrap();
    end.modify(Transition::init_to_rtr(&end.endpoint().unwrap())).unwrap();
    end.modify(Transition::rtr_to_rts()).unwrap();
    (queue, key)
}

fn writes<'a>(rig: &'a Rig, memory: &'a Exposed, count: u64) -> impl Iterator<Item = (Request<'a, Rc>, u64)> {
    (0..count).map(|tag| (Request::write(rig.zeros(64), memory.remote()).unsignalled(), tag))
}

#[test]
fn the_closure_gets_each_completion_in_order_and_may_post() {
    needs!(Endpoints);
    let rig = Rig::new();
    let ((mut queue, key), memory) = (looped(&rig), rig.expose(64, Access::REMOTE));
    assert_eq!(queue.post_send_batch(key, &mut writes(&rig, &memory, 10)).unwrap(), 10);
    assert_eq!((queue.outstanding_sends(key), queue.send_room(key)), (10, 54));
    let mut tags = Vec::new();
    until(|| {
        let repost = |queue: &mut Queues, completion: Completion| {
            let tag = completion.tag();
            tags.push(tag);
            let buffer = completion.into_result().unwrap().unwrap();
            if tag < 190 {
                queue.post_send(key, Request::write(buffer, memory.remote()), tag + 10).unwrap();
            }
        };
        queue.poll(repost).unwrap();
        tags.len() == 200
    });
    assert_eq!((tags, rig.lent()), (Vec::from_iter(0..200), 64));
}

#[test]
fn a_closure_that_panics_or_polls_loses_no_completion() {
    needs!(Endpoints);
    let rig = Rig::new();
    let ((mut queue, key), memory) = (looped(&rig), rig.expose(64, Access::REMOTE));
    queue.post_send_batch(key, &mut writes(&rig, &memory, 9)).unwrap();
    let mut tags = Vec::new();
    until(|| {
        let poll = || {
            queue.poll(|_, completion| tags.extend(Some(completion.tag()).inspect(|&tag| assert_ne!(tag, 2))))
        };
        catch_unwind(AssertUnwindSafe(poll)).is_err()
    });
    let nest = |queue: &mut Queues, outer: Completion| {
        tags.push(outer.tag());
        queue.poll(|_, inner| tags.push(inner.tag())).unwrap();
    };
    queue.poll(nest).unwrap();
    assert_eq!(tags, [0, 1, 3, 4, 5, 6, 7, 8]);
}

#[test]
fn a_key_never_reaches_another_queue_pair() {
    needs!(Endpoints);
    let rig = Rig::new();
    let [(mut queue, key), (_other, foreign)] = [(); 2].map(|()| looped(&rig));
    queue.post_receive(key, rig.zeros(64), 0).unwrap();
    queue.destroy_queue_pair(key).unwrap();
    assert_eq!(rig.lent(), 0);
    // This one takes the destroyed one's rings.
    queue.create_queue_pair(QueuePairBuilder::<Rc>::new(&rig.domain), None).unwrap();
    for key in [key, foreign] {
        let refused = queue.post_send(key, Request::send(rig.zeros(64)), 0).unwrap_err();
        assert!(refused.kind() == InvalidInput && refused.into_parts().1.is_some());
        fails(queue.post_receive(key, rig.zeros(64), 0), InvalidInput, "is gone");
        fails(queue.queue_pair(key), InvalidInput, "is gone");
        fails(queue.destroy_queue_pair(key), InvalidInput, "is gone");
        assert_eq!(queue.send_room(key), 0);
    }
}

#[test]
fn no_shared_handle_can_join_an_owned_queue() {
    needs!(Endpoints);
    let rig = Rig::new();
    let (mut queue, key) = looped(&rig);
    fails(queue.create_queue_pair(rig.builder::<Rc>(), None), InvalidInput, "shared queues");
    let split = QueuePairBuilder::<Rc>::new(&rig.domain).receive_completions(&rig.queue());
    fails(queue.create_queue_pair(split, None), InvalidInput, "shared queues");
    fails(
        queue.create_queue_pair(QueuePairBuilder::<Rc>::new(&rig.domain), Some(key.into())),
        InvalidInput,
        "another kind",
    );
    fails(QueuePairBuilder::<Rc>::new(&rig.domain).build(), InvalidInput, "no completion queue");
}

#[test]
fn an_erased_request_is_refused_on_another_transport() {
    needs!(Ud);
    let rig = Rig::new();
    let socket = rig.datagram(rig.builder::<Ud>(), KEY);
    let mutex = QueueMutex::new(socket.send_completions(), ());
    let posted = mutex.lock().split().0.post_send(
        socket.key().erase_transport(),
        Request::<Rc>::send("").erase_transport(),
        0,
    );
    fails(posted, InvalidInput, "another transport");
}

#[test]
fn a_shared_queue_pairs_key_dies_with_it() {
    let rig = Rig::new();
    let (a, _b) = rig.pair();
    let (mutex, key) = (QueueMutex::new(a.send_completions(), ()), a.key());
    assert_eq!(mutex.lock().split().0.send_room(key), 64);
    drop(a);
    fails(mutex.lock().split().0.post_send(key, Request::send(""), 0), InvalidInput, "is gone");
}

#[test]
fn gathered_requests_keep_others_out_and_are_never_posted_after_a_reset() {
    needs!(Reset);
    let rig = Rig::new();
    let (a, _b) = rig.pair();
    let target = rig.expose(4, Access::REMOTE_WRITE);
    let mutex = QueueMutex::new(a.send_completions(), ());
    let mut request = Request::write(rig.bytes(b"late"), target.remote());
    assert_eq!(mutex.lock().split().0.gather(a.key(), &mut request, 7).unwrap(), Some(4));
    fails(a.post_send(Request::write("", target.remote()), 8), QueueFull, "full");

    a.modify(Transition::to_reset()).unwrap();
    let cancelled = take(a.send_completions(), 1).remove(0);
    assert_eq!((cancelled.tag(), cancelled.status()), (7, Status::Cancelled));
    drop(cancelled);
    let c = end(rig.builder::<Rc>());
    rig.connect(&a, &c);
    mutex.lock().split().0.post_gathered(a.key()).unwrap();
    succeed(&a, Request::write("", target.remote()));
    assert_eq!(contents(&target), [0; 4]);
}
