//! `cm-pingpong` as the client of an imitation of `RDMAServer`.

use std::time::Duration;

use rdma_core_safe::cm::{EventChannel, EventKind, Id, Parameters, Service};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{
    Access, BufferPool, CompletionQueue, Context, ProtectionDomain, QueuePair, Request, Result, RetryCount,
    RnrTimer,
};

use crate::cm::{ECHO, any_port};
use crate::process::Process;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(90));

#[test]
fn the_client_survives_a_server_that_posts_its_receives_late() -> Result<()> {
    let (context, channel) = (Context::open()?, EventChannel::new()?);
    let (domain, completions) = (ProtectionDomain::new(&context)?, CompletionQueue::new(&context)?);
    let (pool, listener) = (BufferPool::new(&domain), Id::new(&channel, Service::Connection)?);
    listener.bind(any_port())?;
    listener.listen(1)?;
    let client = Process::start(&format!("cm-pingpong {} -s 1M -n 2", listener.local_addr().unwrap()));

    let EventKind::ConnectRequest { id, offer, .. } = channel.wait(PATIENCE)?.unwrap().kind else {
        panic!("the first event is not a request");
    };
    assert!(offer.private_data.iter().all(|&byte| byte == 0));
    let queue_pair = QueuePair::<Rc>::builder(&domain, &completions).build()?.erase();
    queue_pair.modify(id.reset_to_init(&context, Access::empty())?)?;
    queue_pair.modify(id.init_to_rtr()?.rnr_timer(RnrTimer::new(Duration::from_millis(10))?))?;
    queue_pair.modify(id.rtr_to_rts()?.rnr_retries(RetryCount::new(0)?))?;
    id.accept(&Parameters::new(&queue_pair).rnr_retries(RetryCount::new(0)?))?;
    assert!(matches!(channel.wait(PATIENCE)?.unwrap().kind, EventKind::Established));

    let next = |timeout| {
        let mut done = Vec::new();
        completions.wait(&mut done, timeout).map(|_| done.pop())
    };
    for _ in 0..2 {
        // The lateness that is under test.
        assert!(next(Some(Duration::from_millis(500)))?.is_none());
        queue_pair.post_receive(pool.with_capacity(1 << 20)?, 0)?;
        let message = next(PATIENCE)?.unwrap();
        assert_eq!((message.immediate(), message.received_len()), (Some(ECHO), Some(1 << 20)));
        queue_pair.post_send(Request::send(message.into_buffer().unwrap()), 0)?;
        next(PATIENCE)?.unwrap().result()?;
    }
    client.succeeds();
    Ok(())
}
