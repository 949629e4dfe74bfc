//! The data path allocates nothing.

use rdma_core_safe::internal::ErrorExt;
use rdma_core_safe::transport::{Transport, Ud};
use rdma_core_safe::*;
use test_support::counting;
use test_support::counting::allocations_in;
use test_support::verbs::stub::Stub;
use test_support::verbs::*;

#[global_allocator]
static ALLOCATOR: counting::Counting = counting::Counting;

/// Checks that `round`, which leads to `count` completions on `queue`, allocates only the first time.
fn assert_free(queue: &CompletionQueue, count: usize, round: impl Fn()) {
    let mut done = Vec::with_capacity(count);
    let mut round = || {
        round();
        while done.len() < count {
            assert_ne!(queue.wait(&mut done, Some(PATIENCE)).unwrap(), 0);
        }
        done.drain(..).for_each(|completion| completion.result().unwrap());
    };
    round();
    assert_eq!(allocations_in(|| (0..50).for_each(|_| round())), 0);
}

fn on<T: Transport>(rig: &Rig, queue: &CompletionQueue) -> QueuePairBuilder<T> {
    QueuePair::builder(&rig.domain, queue).send_segments(2).receive_segments(2)
}

#[test]
fn the_allocator_counts() {
    assert_eq!(allocations_in(|| drop(std::hint::black_box(vec![0; 9]))), 1);
}

#[test]
fn no_connected_verb_allocates() {
    let rig = Rig::new();
    let queue = rig.queue();
    let (a, b) = (end(on(&rig, &queue)), end(on(&rig, &queue)));
    rig.connect(&a, &b);
    let (exposed, shared) = (rig.expose(1024, Access::REMOTE), rig.zeros(200).freeze());
    let remote = exposed.remote();
    assert_free(&queue, 12, || {
        b.post_receive(rig.zeros(256).chain(rig.zeros(256)), 0).unwrap();
        b.post_receive_batch(&mut (0..3).map(|tag| (rig.zeros(256), tag))).unwrap();
        a.post_send(Request::send(rig.zeros(200).chain(rig.zeros(200))), 0).unwrap();
        let batch = [
            Request::send(b"inline").immediate(1),
            Request::send(&shared).unsignalled(),
            Request::write(rig.zeros(512), remote).unsignalled(),
            Request::write(b"inline", remote).immediate(2),
            Request::read(rig.zeros(512), remote),
            Request::compare_and_swap(rig.zeros(8), remote, 0, 1),
            Request::fetch_and_add(rig.zeros(8), remote, 1),
        ];
        a.post_send_batch(&mut batch.into_iter().zip(0..)).unwrap();
        exposed.read_at(&mut [0; 64], 3).unwrap();
    });
}

#[test]
fn datagrams_and_shared_receives_do_not_allocate() {
    let rig = Rig::new();
    let queue = rig.queue();
    let shared = SharedReceiveQueue::<Ud>::new(&rig.domain, &queue, 4, 1).unwrap();
    let end = rig.datagram(on(&rig, &queue).shared_receive_queue(&shared), KEY);
    let to = rig.destination(&end.endpoint().unwrap());
    assert_free(&queue, 2, || {
        shared.post_receive(rig.zeros(256), 0).unwrap();
        end.post_send(Request::send_to(rig.zeros(200), &to), 0).unwrap();
    });
}

#[test]
fn data_path_errors_do_not_allocate() {
    let rig = Rig::new();
    let stub = Stub::new(&rig.context);
    let (a, _b) = rig.pair_with::<transport::Rc>(|builder| builder.receive_depth(0));
    stub.on_post_send(|post| post.refuse_from(0, nix::libc::ENOMEM));
    let buffer = rig.zeros(8);
    let refusals = || {
        a.post_receive(buffer, 0).unwrap_err();
        a.post_send(Request::send(&[0; 600]), 0).unwrap_err();
        a.post_send(Request::send(b"refused"), 0).unwrap_err();
    };
    assert_eq!(allocations_in(refusals), 0);
}

#[test]
fn naming_the_peer_and_the_device_of_a_failed_request_does_not_allocate() {
    let rig = Rig::new();
    let ((a, _b), forbidden) = (rig.pair(), rig.expose(8, Access::REMOTE_READ));
    let failed = run(&a, Request::write(b"no", forbidden.remote()));
    let peer = std::sync::Arc::new("192.0.2.7:1".parse().unwrap());
    let name = || {
        for error in [failed.result().unwrap_err(), Error::from_static(ErrorKind::Closed, "closed")] {
            let error = error.with_peer(std::sync::Arc::clone(&peer)).with_device(&rig.context);
            assert_eq!((error.peer(), error.device()), (Some(*peer), Some(rig.context.name())));
        }
    };
    assert_eq!(allocations_in(name), 0);
}
