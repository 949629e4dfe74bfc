//! Shared receive queues and completion queues.

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{CompletionChannel, CompletionQueue, QueuePair, Request, Result, SharedReceiveQueue};

use super::data::{expect, sample, wrong};
use super::rig::{Rig, expect_payload, next, run};
use super::target::Target;

pub(super) fn shared_receives(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let shared =
        SharedReceiveQueue::<Rc>::new(&rig.domain, &CompletionQueue::new(rig.domain.context())?, 4, 1)?;
    let pair = || rig.pair_from(rig.builder()?, rig.builder()?.shared_receive_queue(&shared));
    let pairs = [pair()?, pair()?];
    for (len, (near, far)) in (1..=8).zip(pairs.iter().cycle()) {
        shared.post_receive(rig.pool.zeroed(8)?, 0)?;
        run(near, Request::send(rig.pool.copy_from(&sample(len))?))?;
        let arrival = next(shared.completions())?;
        expect("the queue pair that received", arrival.queue_pair(), far.number())?;
        expect_payload(arrival, &sample(len))?;
    }
    Ok(())
}

pub(super) fn resize(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let (near, far) = rig.pair::<Rc>()?;
    let queue = far.receive_completions();
    // A completion that is in the queue, or on its way there, must survive the resize.
    far.post_receive(rig.pool.zeroed(8)?, 0)?;
    run(&near, Request::send(rig.pool.copy_from(&sample(8))?))?;
    let wanted = 2 * queue.capacity();
    queue.resize(wanted)?;
    if queue.capacity() < wanted {
        return Err(wrong(format_args!(
            "the queue has {} entries after a resize to {wanted}",
            queue.capacity()
        )));
    }
    expect_payload(next(queue)?, &sample(8))?;
    rig.exchange(&near, &far)
}

pub(super) fn events(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let channel = CompletionChannel::new(rig.domain.context())?;
    let queue = CompletionQueue::builder(rig.domain.context()).channel(&channel).build()?;
    let (near, far) = rig.pair_from::<Rc>(rig.builder()?, QueuePair::builder(&rig.domain, &queue))?;
    for solicited in [false, true] {
        far.post_receive(rig.pool.zeroed(8)?, 0)?;
        let request = Request::send(rig.pool.copy_from(&sample(8))?);
        if solicited { queue.arm_solicited() } else { queue.arm() }?;
        run(&near, if solicited { request.solicited() } else { request })?;
        expect("the queue that the event names", channel.wait(None)?, Some(queue.id()))?;
        expect_payload(next(&queue)?, &sample(8))?;
    }
    Ok(())
}
