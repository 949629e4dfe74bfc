//! The edges that a queue pair takes after it is connected.

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Access, QueuePairState, Request, Result, Status, Transition};

use super::data::{expect, expect_contents, sample};
use super::rig::{Rig, expect_payload, next, run, take};
use super::target::Target;

pub(super) fn error_flush(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let (near, _far) = rig.pair::<Rc>()?;
    for tag in 0..3 {
        near.post_receive(rig.pool.zeroed(8)?, tag)?;
    }
    if rig.domain.context().quirks().retries_when_receiver_not_ready() {
        // The peer has no receive, so this send is still outstanding at the flush.
        near.post_send(Request::send(rig.pool.zeroed(8)?), 3)?;
    } else {
        near.post_receive(rig.pool.zeroed(8)?, 3)?;
    }
    near.modify(Transition::to_error())?;
    let mut flushed = take(near.receive_completions(), 4)?;
    flushed.sort_by_key(|done| done.tag());
    flushed.iter().zip(0..).try_for_each(|(done, tag)| {
        expect("a completion's tag and status after ERR", (done.tag(), done.status()), (tag, Status::Flushed))
    })
}

pub(super) fn reset_and_reconnect(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let (near, far) = rig.pair::<Rc>()?;
    rig.exchange(&near, &far)?;
    // If the device kept this receive, the next message would overflow it.
    far.post_receive(rig.pool.zeroed(8)?, 0)?;
    near.modify(Transition::to_reset())?;
    far.modify(Transition::to_reset())?;
    rig.connect(&near, &far)?;
    expect("a receive's success after RESET", take(far.receive_completions(), 1)?[0].is_success(), false)?;
    rig.exchange(&near, &far)
}

pub(super) fn send_queue_drain(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let (near, far) = rig.pair::<Rc>()?;
    near.modify(Transition::rts_to_sqd())?;
    while near.query()?.draining {
        std::thread::yield_now();
    }
    expect("the state after draining", near.query()?.state, QueuePairState::Sqd)?;
    far.post_receive(rig.pool.zeroed(8)?, 0)?;
    near.post_send(Request::send(rig.pool.copy_from(&sample(8))?), 0)?;
    // A drained queue pair still receives. This gives a send that was not held the time to arrive,
    // and its completion would then be one too many.
    rig.exchange(&far, &near)?;
    expect("the number of messages sent in SQD", far.receive_completions().poll(&mut Vec::new())?, 0)?;
    near.modify(Transition::sqd_to_rts())?;
    next(near.send_completions())?;
    expect_payload(next(far.receive_completions())?, &sample(8))
}

pub(super) fn access_fence(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let ((near, far), memory) = (rig.pair::<Rc>()?, rig.expose(&[0; 8], Access::REMOTE_WRITE)?);
    run(&near, Request::write(rig.pool.copy_from(&sample(8))?, memory.remote()))?;
    rig.exchange(&near, &far)?;
    far.modify(Transition::rts_to_rts().access(Access::REMOTE_READ))?;
    rig.expect_denied(&near, memory.remote())?;
    expect_contents(&memory, &sample(8))
}
