//! The mistakes that a forgiving device would hide. These tests make them on purpose, by the unchecked calls.

use std::time::Duration;

use rdma_async::verbs::transport::{Rc, Uc};
use rdma_async::verbs::{
    Access, Buffer, DeviceEventKind, EventSubject, Mtu, QueuePairState, RemoteKey, RemoteRegion, Request,
    Status, Transition, raw,
};
use test_support::verbs::*;

use crate::{Two, introduce, patient};

fn segment(buffer: &Buffer) -> [raw::Segment; 1] {
    [raw::Segment::new(buffer.as_ptr(), buffer.len() as u32, buffer.local_key())]
}

#[test]
fn memory_is_read_when_the_link_delivers_and_not_at_the_post() {
    let two = Two::new();
    let rigs = two.rigs();
    let ([a, b], mut buffer) = (patient(&rigs), rigs[0].bytes(b"early"));
    b.post_receive(rigs[1].zeros(8), 0).unwrap();
    two.link().hold();
    // SAFETY: the buffer outlives the completion, and is changed only while the link is held.
    unsafe { a.post_send_raw(&mut [raw::SendRequest::send(0, &segment(&buffer))]) }.unwrap();
    buffer.copy_from_slice(b"later");
    two.link().release();
    assert_eq!(payload(received(&b)), b"later");
    take(a.send_completions(), 1);
}

#[test]
fn a_send_whose_memory_is_deregistered_on_the_way_fails() {
    let two = Two::new();
    let rigs = two.rigs();
    let ([a, b], buffer) = (patient(&rigs), Buffer::from_vec(&rigs[0].domain, vec![1; 8]).unwrap());
    b.post_receive(rigs[1].zeros(8), 0).unwrap();
    two.link().hold();
    // SAFETY: the device checks the key before it touches the memory.
    unsafe { a.post_send_raw(&mut [raw::SendRequest::send(0, &segment(&buffer))]) }.unwrap();
    drop(buffer);
    two.link().release();
    assert_eq!(take(a.send_completions(), 1)[0].status(), Status::LocalProtection);
    assert!(ready(b.receive_completions()).is_empty());
}

#[test]
fn a_completion_that_came_before_the_arming_raises_no_event() {
    let two = Two::new();
    let [a, _b] = patient(&two.rigs());
    two.link().hold();
    a.post_send(Request::write(b"", RemoteRegion::default()), 0).unwrap();
    assert_eq!(two.link().pass(1), 2);
    a.send_completions().arm().unwrap();
    assert_eq!(a.send_completions().channel().unwrap().wait(Some(Duration::ZERO)).unwrap(), None);
    assert_eq!(ready(a.send_completions()).len(), 1);
}

#[test]
fn a_read_sees_a_later_write_unless_that_is_fenced() {
    let two = Two::new();
    let rigs = two.rigs();
    let [a, _b] = patient(&rigs);
    for (is_fenced, seen) in [(false, b"new"), (true, b"\0\0\0")] {
        let target = rigs[1].expose(3, Access::REMOTE);
        let write = Request::write(b"new", target.remote());
        let write = if is_fenced { write.fenced() } else { write };
        a.post_send_batch(
            &mut [(Request::read(rigs[0].zeros(3), target.remote()), 0), (write, 1)].into_iter(),
        )
        .unwrap();
        assert_eq!(payload(take(a.send_completions(), 2).remove(0)), seen);
    }
}

#[test]
fn a_local_key_opens_nothing_to_a_peer_and_the_owner_hears_of_the_attempt() {
    let rigs = Two::new().rigs();
    let ([a, b], target) = (patient(&rigs), rigs[1].expose(8, Access::REMOTE));
    // SAFETY: the region is alive.
    let local = unsafe { (*target.as_raw().cast::<rdma_sys::ibv_mr>()).lkey };
    let remote = RemoteRegion::new(target.remote().address(), 8, RemoteKey(local)).unwrap();
    assert_eq!(run(&a, Request::write(b"no", remote)).status(), Status::RemoteAccess);
    assert_eq!(rigs[1].event(DeviceEventKind::AccessViolation), EventSubject::QueuePair(b.number()));
}

#[test]
fn a_window_keeps_its_own_bounds() {
    let rigs = Two::new().rigs();
    let ([a, b], memory) = (patient(&rigs), rigs[1].expose(16, Access::BIND_WINDOW));
    let window = rdma_async::verbs::MemoryWindow::new(&memory, rdma_async::verbs::WindowKind::Type2).unwrap();
    let half = b.bind_window(&window, ..8, Access::REMOTE_READ, 0).unwrap();
    succeed(&a, Request::read(rigs[0].zeros(8), half));
    let whole = RemoteRegion::new(half.address(), 16, half.key()).unwrap();
    assert_eq!(run(&a, Request::read(rigs[0].zeros(16), whole)).status(), Status::RemoteAccess);
}

#[test]
fn ends_that_disagree_on_the_mtu_or_the_read_depth_fail() {
    let rigs = Two::new().rigs();
    let target = rigs[1].expose(2048, Access::REMOTE);
    for reads in [false, true] {
        let [a, b] = rigs.each_ref().map(|rig| end(rig.builder::<Rc>()));
        a.modify(Transition::reset_to_init(&rigs[0].port, Access::REMOTE)).unwrap();
        b.modify(Transition::reset_to_init(&rigs[1].port, Access::REMOTE)).unwrap();
        a.modify(Transition::init_to_rtr(&b.endpoint().unwrap())).unwrap();
        a.modify(Transition::rtr_to_rts()).unwrap();
        let edge = Transition::init_to_rtr(&a.endpoint().unwrap());
        b.modify(if reads { edge.responder_depth(1) } else { edge.mtu(Mtu::new(1024).unwrap()) }).unwrap();
        let read = || Request::read(rigs[0].zeros(8), target.remote());
        let second = if reads { read() } else { Request::write(rigs[0].zeros(2048), target.remote()) };
        a.post_send_batch(&mut [(read(), 0), (second, 1)].into_iter()).unwrap();
        let done = take(a.send_completions(), 2);
        assert_eq!(outcomes(&done), [(0, Status::Success), (1, Status::RemoteInvalidRequest)]);
    }
}

#[test]
fn a_failed_send_on_uc_stops_only_the_send_queue_until_it_is_resumed() {
    let rigs = Two::new().rigs();
    let [a, b] = introduce::<Uc>(&rigs);
    for (end, rig) in [&a, &b].into_iter().zip(&rigs) {
        end.modify(Transition::rtr_to_rts()).unwrap();
        end.post_receive(rig.zeros(8), 0).unwrap();
    }
    let unregistered = segment(&rigs[1].zeros(8));
    // SAFETY: the key is of another device, so this one refuses it.
    unsafe { a.post_send_raw(&mut [raw::SendRequest::send(0, &unregistered)]) }.unwrap();
    assert_eq!(take(a.send_completions(), 1)[0].status(), Status::LocalProtection);
    assert_eq!(a.query().unwrap().state, QueuePairState::Sqe);
    succeed(&b, Request::send(b"in"));
    assert_eq!(payload(received(&a)), b"in");
    a.modify(Transition::sqe_to_rts()).unwrap();
    succeed(&a, Request::send(b"out"));
    assert_eq!(payload(received(&b)), b"out");
}
