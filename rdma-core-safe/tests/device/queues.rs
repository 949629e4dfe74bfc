//! Completion queues, their channels, and shared receive queues.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::*;

use crate::imitation::{self, needs, needs_no, places_for_each_send};
use crate::support::stub::Stub;
use crate::support::*;

const NOW: Option<Duration> = Some(Duration::ZERO);

#[test]
fn a_completion_between_the_last_poll_and_arming_does_not_stall() {
    let rig = Rig::new();
    let stub = Stub::new(&rig.context);
    let (a, b) = rig.pair_with::<Rc>(|builder| builder.receive_completions(&rig.queue()));
    b.post_receive(rig.zeros(8), 0).unwrap();
    let (ours, arming) = (b.receive_completions().as_raw().addr(), Mutex::new(Some(a)));
    stub.on_arm(move |arm| {
        if arm.queue().addr() == ours {
            // A second message is acknowledged only after the first one's completion is queued.
            let a = arming.lock().unwrap().take().unwrap();
            succeed(&a, Request::send(b"gap"));
            succeed(&a, Request::write(b"", RemoteRegion::default()));
        }
        arm.forward()
    });
    let (done, waited) = std::sync::mpsc::channel();
    std::thread::spawn(move || done.send(b.receive_completions().wait(&mut Vec::new(), None).unwrap()));
    assert_eq!(waited.recv_timeout(PATIENCE), Ok(1));
}

#[test]
fn waiting_consumes_its_events() {
    let rig = Rig::new();
    let ((a, _b), exposed) = (rig.pair(), rig.expose(8, Access::REMOTE));
    seeded(2000, |_| drop(succeed(&a, Request::write(b"again", exposed.remote()))));
    let channel = a.send_completions().channel().unwrap();
    assert!(std::iter::from_fn(|| channel.wait(NOW).unwrap()).count() <= 2);
}

#[test]
fn queues_on_one_channel_are_told_apart_and_drop_with_events_pending() {
    for (consume, reverse) in [(true, false), (false, false), (false, true)] {
        let rig = Rig::new();
        let channel = CompletionChannel::new(&rig.context).unwrap();
        let vectors = [0, rig.context.attributes().completion_vectors - 1];
        let mut ends = vectors.map(|vector| {
            let queue =
                CompletionQueue::builder(&rig.context).channel(&channel).vector(vector).build().unwrap();
            end(QueuePair::<Rc>::builder(&rig.domain, &queue))
        });
        rig.connect(&ends[0], &ends[1]);
        for end in &ends {
            end.send_completions().arm().unwrap();
            end.post_send(Request::write(b"", RemoteRegion::default()), 0).unwrap();
            until(|| !ready(end.send_completions()).is_empty());
            if consume {
                assert_eq!(channel.wait(Some(PATIENCE)).unwrap(), Some(end.send_completions().id()));
            }
        }
        ends.rotate_left(reverse.into());
        drop(ends);
        assert_eq!(channel.wait(NOW).unwrap(), None);
    }
}

#[test]
fn a_queue_without_a_channel_cannot_wait() {
    let queue = CompletionQueue::builder(&Rig::new().context).build().unwrap();
    fails(queue.wait(&mut Vec::new(), NOW), InvalidState, "without a channel");
    fails(queue.arm(), InvalidState, "without a channel");
}

#[test]
fn a_full_queue_says_so_whatever_errno_holds() {
    let rig = Rig::new();
    let (a, _b) = rig.pair_with::<Rc>(|builder| builder.send_depth(4).receive_depth(1));
    for tag in 0..1000 {
        nix::errno::Errno::EPERM.set();
        let result = a.post_send(Request::send(b"x"), tag);
        if tag < 4 { result.unwrap() } else { fails(result, QueueFull, "send queue is full") }
    }
    a.post_receive(rig.zeros(1), 0).unwrap();
    fails(a.post_receive(rig.zeros(1), 0), QueueFull, "receive queue is full");
}

#[test]
fn a_completion_queue_grows_to_fit_and_loses_nothing() {
    needs!(Resize, Drain);
    let rig = Rig::new();
    let channel = CompletionChannel::new(&rig.context).unwrap();
    let queue = CompletionQueue::builder(&rig.context).capacity(1).channel(&channel).build().unwrap();
    let builder = QueuePair::<Rc>::builder(&rig.domain, &queue).send_depth(16).receive_depth(16);
    let flushing = |_| {
        let end = end(builder.clone());
        rig.connect(&end, &crate::support::end(rig.builder()));
        end.modify(Transition::rts_to_sqd()).unwrap();
        end.post_receive_batch(&mut (0..).map(|tag| (rig.zeros(1), tag))).unwrap();
        end.post_send_batch(&mut (0..).map(|tag| (Request::send(b"").unsignalled(), tag))).unwrap();
        end.modify(Transition::to_error()).unwrap();
        end
    };
    let ends: Vec<_> = (0..8).map(flushing).collect();
    let reserved = 8 * (16 + 16 * places_for_each_send());
    assert_eq!(queue.reserved(), reserved);
    fails(queue.resize(reserved - 1), InvalidInput, &format!("reserved {reserved}"));
    queue.resize(5000).unwrap();
    assert!(queue.capacity() >= 5000);
    take(&queue, 256);
    drop(ends);
    queue.resize(1).unwrap();
    assert!(queue.reserved() == 0 && queue.capacity() < 256);
}

#[test]
fn a_completion_queue_that_cannot_grow_refuses_the_queue_pair() {
    needs!(SmallQueues);
    needs_no!(Iwarp);
    let rig = Rig::new();
    let (queue, most) = (rig.queue(), rig.context.attributes().max_completions);
    let depth = most.min(rig.context.attributes().max_queue_depth);
    let builder = QueuePair::<Rc>::builder(&rig.domain, &queue).send_depth(1).receive_depth(depth);
    let fitting = Vec::from_iter((0..most / (depth + 1)).map(|_| end(builder.clone())));
    assert_eq!(builder.clone().build().unwrap_err().device(), Some(rig.context.name()));
    fails(builder.build(), LimitExceeded, "use another completion queue");
    assert_eq!(queue.reserved(), fitting.len() * (depth + 1));
}

#[test]
fn polling_does_not_arm() {
    let rig = Rig::new();
    let (stub, armings) = (Stub::new(&rig.context), Arc::new(AtomicUsize::new(0)));
    let (count, queue) = (armings.clone(), rig.queue());
    stub.on_arm(move |arm| {
        count.fetch_add(1, Relaxed);
        arm.forward()
    });
    assert!(ready(&queue).is_empty() && armings.load(Relaxed) == 0);
    assert_eq!((queue.wait(&mut Vec::new(), NOW).unwrap(), armings.load(Relaxed)), (0, 1));
}

/// A queue of 4 posted receives, and two pairs whose second ends draw on it.
fn sharing(rig: &Rig) -> (SharedReceiveQueue<Rc>, [(End, End); 2]) {
    let shared = SharedReceiveQueue::new(&rig.domain, &rig.queue(), 4, 1).unwrap();
    assert_eq!(shared.post_receive_batch(&mut (0..).map(|tag| (rig.zeros(64), tag))).unwrap(), 4);
    let pairs = [(); 2].map(|()| (end(rig.builder()), end(rig.builder().shared_receive_queue(&shared))));
    pairs.iter().for_each(|(a, b)| rig.connect(a, b));
    (shared, pairs)
}

#[test]
fn a_shared_receive_queue_serves_many_and_reports_its_limit() {
    needs!(SharedReceives);
    let rig = Rig::new();
    let (shared, pairs) = sharing(&rig);
    fails(shared.post_receive(rig.zeros(64), 0), QueueFull, "full");
    for (round, (a, b)) in pairs.iter().cycle().take(11).enumerate() {
        succeed(a, Request::send(&[round as u8]));
        let message = received(b);
        assert_eq!((message.queue_pair(), payload(message)), (b.number(), vec![round as u8]));
        b.post_receive(rig.zeros(64), 0).unwrap();
    }
    fails(shared.arm_limit(5), LimitExceeded, "the limit is 4");
    shared.arm_limit(3).unwrap();
    pairs.iter().for_each(|(a, _)| drop(succeed(a, Request::send(b""))));
    let subject = rig.event(DeviceEventKind::SharedReceiveLimitReached);
    assert_eq!(subject, EventSubject::SharedReceiveQueue(shared.id()));
}

#[test]
fn a_shared_receive_queue_outlives_its_queue_pairs_failures() {
    needs!(SharedReceives, Acknowledgements);
    let rig = Rig::new();
    let (shared, [(a, b), (c, d)]) = sharing(&rig);
    succeed(&a, Request::send(b"first"));
    assert!(!run(&a, Request::send(rig.zeros(65))).is_success());
    drop((a, b));
    let done = take(shared.completions(), 2);
    assert_eq!((done[0].is_success(), done[1].is_success(), shared.receive_room()), (true, false, 2));
    rig.connect(&c, &d);
    succeed(&c, Request::send(b"third"));
    assert_eq!(payload(received(&d)), b"third");
    drop((done, shared, c, d));
    assert_eq!(rig.lent(), 0);
}

#[test]
fn a_shared_receive_that_is_cut_off_in_mid_message_is_recovered() {
    // A NIC may check both segments before it sends anything.
    needs!(SharedReceives, LateReceives, Software);
    let rig = Rig::new();
    let shared = SharedReceiveQueue::<Rc>::new(&rig.domain, &rig.queue(), 2, 1).unwrap();
    let (a, b) = (end(rig.builder().send_segments(2)), end(rig.builder().shared_receive_queue(&shared)));
    rig.connect(&a, &b);
    shared.post_receive_batch(&mut (0..2).map(|tag| (rig.zeros(16384), tag))).unwrap();
    shared.arm_limit(2).unwrap();
    // The second segment is not registered, so the sender fails after its first packets.
    let first = rig.zeros(8192);
    let segments =
        [first.as_ptr(), std::ptr::dangling()].map(|at| raw::Segment::new(at, 8192, first.local_key()));
    // SAFETY: `first` outlives the completion, and the device refuses the other segment.
    unsafe { a.post_send_raw(&mut [raw::SendRequest::send(0, &segments)]) }.unwrap();
    assert!(!take(a.send_completions(), 1)[0].is_success());
    rig.event(DeviceEventKind::SharedReceiveLimitReached);
    drop(first);

    rig.connect(&a, &b);
    let flushed = ready(shared.completions()).len();
    // An imitation keeps it as Soft-RoCE does, but the library takes it for a NIC, which would not.
    assert!(flushed == 1 || imitation::name().is_some(), "the receive is stranded");
    assert_eq!((shared.receive_room(), rig.lent()), (flushed, (2 - flushed) * 16384));
    succeed(&a, Request::send(b"next"));
    assert_eq!(payload(received(&b)), b"next");
    drop((a, b, shared));
    assert_eq!(rig.lent(), 0);
}

#[test]
fn a_queue_pair_that_waits_to_leave_its_shared_queue_keeps_other_events_for_the_program() {
    needs!(SharedReceives, LateReceives);
    let rig = Rig::new();
    let shared = rig.shared(2);
    let (a, b) = (end(rig.builder()), end(rig.builder().shared_receive_queue(&shared)));
    rig.connect(&a, &b);
    shared.post_receive_batch(&mut (0..2).map(|tag| (rig.zeros(8), tag))).unwrap();
    shared.arm_limit(2).unwrap();
    succeed(&a, Request::send(b"one"));
    let is_readable =
        |limit: u16| poll(&mut [PollFd::new(rig.context.as_fd(), PollFlags::POLLIN)], limit) == Ok(1);
    assert!(is_readable(30_000));

    drop(b);
    assert!(is_readable(0));
    let event = rig.context.wait_event(Some(Duration::ZERO)).unwrap().unwrap();
    assert_eq!((event.kind, is_readable(0)), (DeviceEventKind::SharedReceiveLimitReached, false));
}

#[test]
fn soft_roce_is_refused_a_shared_receive_queue_of_another_domain() {
    needs!(SoftRoce);
    let rig = Rig::new();
    let other = ProtectionDomain::new(&rig.context).unwrap();
    let shared = SharedReceiveQueue::<Rc>::new(&other, &rig.queue(), 1, 1).unwrap();
    fails(rig.builder().shared_receive_queue(&shared).build(), Unsupported, "same domain");
}
