//! The single-owner form, and the verbs that few devices have.

use rdma_async::Options;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{
    Access, CompletionQueue, CompletionQueueBuilder, FlushPlacement, QueuePair, QueuePairBuilder, Request,
    Result, Transition,
};

use super::data::{LONG, expect, expect_contents, sample, wrong};
use super::rig::{Rig, expect_payload};
use super::target::Target;

pub(super) fn single_owner(target: &Target) -> Result<()> {
    send_to_itself(target, |builder, _| builder)
}

pub(super) fn single_threaded(target: &Target) -> Result<()> {
    send_to_itself(target, |builder, _| builder.single_threaded(true))
}

pub(super) fn thread_domain(target: &Target) -> Result<()> {
    send_to_itself(target, |builder, rig| builder.thread_domain(&rig.domain))
}

/// Sends a message on a queue pair that is its own peer, and that a completion queue with these settings owns.
fn send_to_itself(
    target: &Target,
    adjust: fn(CompletionQueueBuilder, &Rig) -> CompletionQueueBuilder,
) -> Result<()> {
    let rig = Rig::open(target)?;
    let mut queue = adjust(CompletionQueue::builder(rig.domain.context()), &rig).build_owned()?;
    let key = queue.create_queue_pair(QueuePairBuilder::<Rc>::new(&rig.domain), None)?;
    let end = queue.queue_pair(key)?;
    end.modify(Transition::reset_to_init(&rig.port, Access::empty()))?;
    end.modify(Transition::init_to_rtr(&end.endpoint()?))?;
    end.modify(Transition::rtr_to_rts())?;

    queue.post_receive(key, rig.pool.zeroed(LONG)?, 0)?;
    queue.post_send(key, Request::send(rig.pool.copy_from(&sample(LONG))?), 1)?;
    let mut done = Vec::new();
    while done.len() < 2 {
        if queue.poll(|_, completion| done.push(completion))? == 0 {
            std::thread::yield_now();
        }
    }
    // Each gives back a buffer with the message.
    done.into_iter().try_for_each(|completion| expect_payload(completion, &sample(LONG)))
}

pub(super) fn timestamps(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let queue = CompletionQueue::builder(rig.domain.context()).timestamps(true).build()?;
    let (near, _far) = rig.pair_from::<Rc>(QueuePair::builder(&rig.domain, &queue), rig.builder()?)?;
    let memory = rig.expose(&[0; LONG], Access::REMOTE_WRITE)?;
    let mut done = Vec::new();
    for count in 1..=2 {
        near.post_send(Request::write(rig.pool.zeroed(LONG)?, memory.remote()), 0)?;
        while done.len() < count {
            queue.poll_timed(&mut done)?;
            std::thread::yield_now();
        }
    }
    done.iter().try_for_each(|(completion, _)| completion.result())?;
    match (done[0].1, done[1].1) {
        (Some(first), Some(second)) if first != second => Ok(()),
        times => Err(wrong(format_args!("two WRITEs in a row have the timestamps {times:?}"))),
    }
}

pub(super) async fn atomic_write(target: &Target) -> Result<()> {
    let (near, far) = target.pair(|options| options.atomic_writes(true)).await?;
    let word = far.resources().expose(far.pool().zeroed(8)?, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
    near.atomic_write(word.remote(), 0x0102_0304_0506_0708).await?;
    let found = near.read(near.pool().zeroed(8)?, word.remote()).await?;
    expect("the word after an atomic write", &found[..], &0x0102_0304_0506_0708_u64.to_ne_bytes())
}

pub(super) async fn flush(target: &Target) -> Result<()> {
    const RIGHTS: Access = Access::REMOTE_WRITE.union(Access::FLUSH_GLOBAL);
    let (near, far) = target.pair(|options: Options| options.flushes(true).access(RIGHTS)).await?;
    let memory = far.resources().expose(far.pool().zeroed(LONG)?, RIGHTS)?;
    near.write(&sample(LONG), memory.remote()).await?;
    near.flush_remote(memory.remote(), FlushPlacement::Global).await?;
    expect_contents(&memory, &sample(LONG))
}
