//! Devices that fail, or that behave as Soft-RoCE does not.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use nix::libc::{EINVAL, ENOMEM};
use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::*;

use crate::imitation::{Need, has, needs};
use crate::support::stub::Stub;
use crate::support::*;

fn stubbed() -> (Rig, Stub, End, End) {
    let rig = Rig::new();
    let (stub, (a, b)) = (Stub::new(&rig.context), rig.pair());
    (rig, stub, a, b)
}

/// A WRITE that carries a buffer and needs no remote memory.
fn write(rig: &Rig) -> Request<'static, Rc> {
    Request::write(rig.zeros(0), RemoteRegion::default())
}

/// Takes completions that must each hold a buffer, and sorts them by tag.
fn sorted(queue: &CompletionQueue, count: usize) -> Vec<Status> {
    let mut done = take(queue, count);
    done.sort_by_key(Completion::tag);
    let status = |done: Completion| (done.status(), done.into_buffer().unwrap()).0;
    done.into_iter().map(status).collect()
}

#[test]
fn a_refusal_that_names_the_request_gives_its_buffer_back() {
    let (rig, stub, a, _b) = stubbed();
    let shared = has(Need::SharedReceives).then(|| rig.shared(1));
    for (code, kind) in [(ENOMEM, OutOfResources), (-EINVAL, InvalidInput), (-1, Other)] {
        stub.on_post_send(move |post| post.refuse_from(0, code));
        stub.on_post_receive(move |post| post.refuse_from(0, code));
        stub.on_post_shared_receive(move |post| post.refuse_from(0, code));
        let own = [a.post_send(write(&rig), 0), a.post_receive(rig.zeros(1), 0)];
        for result in own.into_iter().chain(shared.iter().map(|shared| shared.post_receive(rig.zeros(1), 0)))
        {
            let (error, buffer) = result.unwrap_err().into_parts();
            assert_eq!((error.kind(), buffer.is_some()), (kind, true));
        }
    }
    stub.clear();
    assert_eq!((a.send_room(), a.receive_room()), (64, 64));
    assert!(shared.is_none_or(|shared| shared.receive_room() == 1));
    succeed(&a, write(&rig));
}

#[test]
fn a_refusal_that_names_nothing_keeps_the_buffer_until_it_is_proven_free() {
    needs!(Reset);
    let (rig, stub, a, b) = stubbed();
    for queued in [true, false] {
        stub.on_post_send(move |post| if queued { post.forward() + EINVAL } else { EINVAL });
        assert!(a.post_send(write(&rig), 0).unwrap_err().into_parts().1.is_none());
        fails(a.post_send(write(&rig), 1), InvalidState, "reset the queue pair");
        assert_eq!(rig.lent(), 64);
        if queued {
            assert_eq!(sorted(a.send_completions(), 1), [Status::Success]);
        }
        rig.connect(&a, &b);
    }
    assert_eq!(sorted(a.send_completions(), 1), [Status::Cancelled]);
    fails(a.post_send_batch(&mut (0..3).map(|tag| (write(&rig), tag))), InvalidInput, "post a send");
    assert!(ready(a.send_completions()).is_empty());
    rig.connect(&a, &b);
    assert_eq!(sorted(a.send_completions(), 3), [Status::Cancelled; 3]);
    stub.clear();
    succeed(&a, write(&rig));
}

#[test]
fn a_batch_refused_midway_cancels_only_the_rest() {
    let (rig, stub, a, b) = stubbed();
    stub.on_post_send(|post| post.refuse_from(2, ENOMEM));
    stub.on_post_receive(|post| post.refuse_from(2, ENOMEM));
    fails(b.post_receive_batch(&mut (0..4).map(|tag| (rig.zeros(1), tag))), OutOfResources, "post a receive");
    fails(
        a.post_send_batch(&mut (0..4).map(|tag| (Request::send(rig.zeros(1)), tag))),
        OutOfResources,
        "post a send",
    );
    for end in [&a, &b] {
        let expected = [Status::Success, Status::Success, Status::Cancelled, Status::Cancelled];
        assert_eq!(sorted(end.send_completions(), 4), expected);
    }
    succeed(&a, write(&rig));
}

#[test]
fn an_invalid_request_ends_a_batch_after_those_before_it() {
    let (rig, _stub, a, _b) = stubbed();
    let invalid = Request::write(rig.bytes(b"long"), RemoteRegion::default());
    let failed = a
        .post_send_batch(&mut [(write(&rig).unsignalled(), 0), (invalid, 1), (write(&rig), 2)].into_iter())
        .unwrap_err();
    assert_eq!(&failed.into_parts().1.unwrap()[..], b"long");
    assert_eq!(sorted(a.send_completions(), 1), [Status::Success]);
}

#[test]
fn a_panic_in_a_batchs_iterator_loses_nothing() {
    let (rig, _stub, a, _b) = stubbed();
    let mut requests = (0..).inspect(|&tag| assert!(tag < 35, "on purpose")).map(|tag| (write(&rig), tag));
    assert!(catch_unwind(AssertUnwindSafe(|| a.post_send_batch(&mut requests))).is_err());
    assert_eq!(
        sorted(a.send_completions(), 35),
        [&[Status::Success; 32][..], &[Status::Cancelled; 3]].concat()
    );
    succeed(&a, write(&rig));
    assert_eq!((rig.lent(), a.send_room()), (0, 64));
}

#[test]
fn a_raw_refusal_says_how_many_were_queued() {
    let (_rig, stub, a, _b) = stubbed();
    let post = || {
        let mut requests = [0, 1, 2].map(|id| raw::SendRequest::write(id, &[], RemoteRegion::default()));
        // SAFETY: the requests name no local memory.
        unsafe { a.post_send_raw(&mut requests) }.unwrap_err().into_parts().1
    };
    stub.on_post_send(|post| post.refuse_from(2, ENOMEM));
    assert_eq!(post(), Some(2));
    stub.on_post_send(|_| EINVAL);
    assert_eq!(post(), None);
}

#[test]
fn failures_to_poll_and_to_arm_are_errors() {
    let (_rig, stub, a, _b) = stubbed();
    stub.on_arm(|_| nix::libc::EIO);
    fails(a.send_completions().wait(&mut Vec::new(), None), DeviceRemoved, "arm");
    stub.on_poll(|_| -1);
    fails(a.send_completions().poll(&mut Vec::new()), DeviceRemoved, "poll");
}

#[test]
fn the_immediate_is_found_whatever_other_flags_are_set() {
    needs!(Immediates);
    let (rig, stub, a, b) = stubbed();
    for (flags, immediate) in [(2, Some(9)), (3, Some(9)), (6, Some(9)), (1, None)] {
        stub.on_poll(move |poll| {
            let count = poll.forward();
            poll.entries()[..count as usize].iter_mut().for_each(|entry| entry.wc_flags = flags);
            count
        });
        b.post_receive(rig.zeros(1), 0).unwrap();
        assert_eq!(run(&a, Request::send(b"").immediate(9)).immediate(), None);
        let message = received(&b);
        assert_eq!((message.immediate(), message.invalidated_key()), (immediate, None));
    }
}

#[test]
fn the_move_to_error_releases_nothing_before_the_flush() {
    needs!(LateReceives);
    let (rig, stub, a, _b) = stubbed();
    a.post_receive(rig.zeros(64), 0).unwrap();
    a.post_send(Request::send(rig.zeros(64)), 1).unwrap();
    stub.on_poll(|_| 0);
    a.modify(Transition::to_error()).unwrap();
    assert!(ready(a.send_completions()).is_empty());
    assert_eq!(rig.lent(), 128);
    stub.clear();
    assert_eq!(sorted(a.send_completions(), 2), [Status::Flushed; 2]);
}

#[test]
fn a_stale_completion_releases_nothing() {
    needs!(Reset);
    let rig = Rig::new();
    let (stub, queue, ids) = (Stub::new(&rig.context), rig.queue(), Arc::new(Mutex::new(Vec::new())));
    let record = ids.clone();
    stub.on_post_receive(move |post| {
        record.lock().unwrap().extend(post.requests().map(|request| request.wr_id));
        post.forward()
    });
    // The next queue pair takes the last one's places in the table, and starts at the same positions.
    for _ in 0..3 {
        let end = end(QueuePair::<Rc>::builder(&rig.domain, &queue));
        for _ in 0..2 {
            end.modify(Transition::reset_to_init(&rig.port, Access::empty())).unwrap();
            let stale = Mutex::new(ids.lock().unwrap().clone());
            end.post_receive(rig.zeros(64), 0).unwrap();
            stub.on_poll(move |poll| {
                stale
                    .lock()
                    .unwrap()
                    .drain(..)
                    .enumerate()
                    .map(|(at, id)| poll.fill(at, id).status = 0)
                    .count() as i32
            });
            assert!(ready(&queue).is_empty());
            end.modify(Transition::to_reset()).unwrap();
            assert_eq!(sorted(&queue, 1), [Status::Cancelled]);
        }
    }
}

#[test]
fn a_reset_delivers_what_had_already_arrived() {
    needs!(Reset);
    let (rig, _stub, a, b) = stubbed();
    b.post_receive_batch(&mut (0..2).map(|tag| (rig.zeros(8), tag))).unwrap();
    succeed(&a, Request::send(b"kept"));
    succeed(&a, write(&rig));
    b.modify(Transition::to_reset()).unwrap();
    assert_eq!(sorted(b.receive_completions(), 2), [Status::Success, Status::Cancelled]);
}

#[test]
fn a_shared_receive_queue_that_refuses_without_naming_asks_to_be_replaced() {
    needs!(SharedReceives);
    let (rig, stub, _a, _b) = stubbed();
    let shared = SharedReceiveQueue::<Rc>::new(&rig.domain, &rig.queue(), 2, 1).unwrap();
    stub.on_post_shared_receive(|_| EINVAL);
    assert!(shared.post_receive(rig.zeros(64), 0).unwrap_err().into_parts().1.is_none());
    fails(shared.post_receive(rig.zeros(64), 1), InvalidState, "make a new shared receive queue");
    assert_eq!(rig.lent(), 64);
    drop(shared);
    assert_eq!(rig.lent(), 0);
}

#[test]
fn a_read_that_soft_roce_cuts_short_is_a_failure() {
    needs!(SoftRoce);
    for chained in [false, true] {
        let rig = Rig::new();
        let (stub, (a, _b)) =
            (Stub::new(&rig.context), rig.pair_with::<Rc>(|builder| builder.send_segments(2)));
        let exposed = rig.expose(3000, Access::REMOTE);
        // The end never arrives, and the device reports success.
        stub.on_post_send(|post| {
            for request in post.requests() {
                // SAFETY: the list is valid for the call, lies outside the request, and nothing else uses it.
                let segments =
                    unsafe { std::slice::from_raw_parts_mut(request.sg_list, request.num_sge as usize) };
                segments.last_mut().unwrap().length -= 100;
            }
            post.forward()
        });
        let buffer = if chained { rig.zeros(1000).chain(rig.zeros(2000)) } else { rig.zeros(3000) };
        a.post_send(Request::read(buffer, exposed.remote()), 0).unwrap();
        let (error, buffer) = take(a.send_completions(), 1).remove(0).into_result().unwrap_err().into_parts();
        assert_eq!((error.status(), buffer.is_some()), (Some(Status::BadResponse), true));
    }
}
