//! A kernel that refuses to reset, destroy or deregister.

use rdma_core_safe::transport::Rc;
use rdma_core_safe::*;
use tracing::span::{Attributes, Id, Record};

use crate::imitation::{self, Need, has, needs};
use crate::support::*;

const LEN: usize = 4096;

/// Runs `work` while every command of the context fails, and its objects go on working.
fn refusing<R>(rig: &Rig, work: impl FnOnce() -> R) -> R {
    let context = rig.context.as_raw().cast::<rdma_sys::ibv_context>();
    // SAFETY: the context is open, and only this thread uses it.
    let swap = |descriptor| unsafe { (&raw mut (*context).cmd_fd).replace(descriptor) };
    let real = swap(-1);
    let result = work();
    swap(real);
    result
}

/// Checks that `traffic` changes no memory that the pool hands out.
#[track_caller]
fn spares_the_pool(rig: &Rig, traffic: impl FnOnce()) {
    let canaries = [(); 16].map(|()| rig.zeros(LEN));
    traffic();
    assert!(canaries.iter().all(|canary| canary[..] == [0; LEN]), "the device wrote to released memory");
}

#[test]
fn a_failed_reset_releases_nothing() {
    needs!(Reset);
    let rig = Rig::new();
    let (a, b) = rig.pair();
    b.post_receive(rig.zeros(LEN), 0).unwrap();
    assert!(refusing(&rig, || b.modify(Transition::to_reset())).unwrap_err().to_string().contains("RESET"));
    assert!(ready(b.receive_completions()).is_empty());
    spares_the_pool(&rig, || drop(succeed(&a, Request::send(b"late"))));
    assert_eq!(payload(received(&b)), b"late");
    rig.connect(&a, &b);
}

#[test]
fn a_queue_pair_that_cannot_be_destroyed_keeps_its_buffers_and_its_queues() {
    for shares in [false, has(Need::SharedReceives)] {
        let rig = Rig::new();
        let shared = shares.then(|| rig.shared(1));
        let a = end(rig.builder::<Rc>());
        let b = end(shared.iter().fold(rig.builder(), QueuePairBuilder::shared_receive_queue));
        rig.connect(&a, &b);
        b.post_receive(rig.zeros(LEN), 0).unwrap();
        refusing(&rig, || drop(b));
        drop(shared);
        spares_the_pool(&rig, || drop(succeed(&a, Request::send(b"late"))));
        assert_eq!(rig.lent(), LEN);
    }
}

#[test]
fn a_shared_receive_queue_that_cannot_be_destroyed_keeps_its_buffers() {
    needs!(SharedReceives);
    let rig = Rig::new();
    let shared = SharedReceiveQueue::<Rc>::new(&rig.domain, &rig.queue(), 1, 1).unwrap();
    shared.post_receive(rig.zeros(LEN), 0).unwrap();
    refusing(&rig, || drop(shared));
    assert_eq!(rig.lent(), LEN);
}

#[test]
fn a_failed_deregistration_gives_the_handle_back_and_can_be_tried_again() {
    let rig = Rig::new();
    let (exposed, vector) = (rig.expose(LEN, Access::REMOTE), Buffer::from_vec(&rig.domain, vec![7; 9]));
    let (exposed, vector) = refusing(&rig, || (exposed.revoke(), vector.unwrap().into_vec()));
    assert_eq!(exposed.unwrap_err().into_parts().1.revoke().unwrap().len(), LEN);
    assert_eq!(vector.unwrap_err().into_parts().1.into_vec().unwrap(), [7; 9]);
}

#[test]
fn memory_whose_key_cannot_be_removed_is_never_reused() {
    for kind in [None].into_iter().chain(imitation::window_kinds().into_iter().map(Some)) {
        let rig = Rig::new();
        let ((a, b), exposed) = (rig.pair(), rig.expose(LEN, Access::REMOTE | Access::BIND_WINDOW));
        let mut remote = exposed.remote();
        match kind.map(|kind| MemoryWindow::new(&exposed, kind).unwrap()) {
            Some(window) => {
                remote = b.bind_window(&window, .., Access::REMOTE, 0).unwrap();
                take(b.send_completions(), 1);
                refusing(&rig, || drop(window));
                drop(exposed);
            }
            None => refusing(&rig, || drop(exposed)),
        }
        spares_the_pool(&rig, || drop(succeed(&a, Request::write(b"late", remote))));
        // Linux 6.1 waits 50 s to destroy a queue pair whose type 2 window was leaked.
        std::mem::forget(b);
    }
}

/// A log that panics.
struct Faulty;

impl tracing::Subscriber for Faulty {
    fn event(&self, _: &tracing::Event<'_>) {
        std::panic::resume_unwind(Box::new("on purpose"));
    }
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_log_that_panics_cannot_turn_a_leak_into_a_release() {
    let rig = Rig::new();
    let (exposed, queue) = (rig.expose(LEN, Access::REMOTE), rig.queue());
    tracing::subscriber::with_default(Faulty, || refusing(&rig, || drop((exposed, queue))));
    assert_eq!(rig.lent(), LEN);
}
