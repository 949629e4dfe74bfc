//! Queue pairs that are made, connected and polled by hand, for the checks of `rdma-core-safe`.

use std::cell::RefCell;
use std::time::Duration;
use std::{any, slice};

use rdma_core_safe::transport::{Connected, Transport};
use rdma_core_safe::{
    Access, Buffer, BufferPool, Completion, CompletionQueue, Context, ErrorKind, Exposed, Port,
    ProtectionDomain, Qos, QueuePair, QueuePairBuilder, RemoteRegion, Request, Result,
};

use super::data::{LONG, expect, expect_bytes, sample, wrong};
use super::target::Target;
use crate::doctor::ports;
use crate::wiring::{self, End, Manager};

/// Longer than any `--timeout`, which is the real limit.
const PATIENCE: Duration = Duration::from_secs(1 << 20);

pub(super) struct Rig {
    pub(super) port: Port,
    pub(super) domain: ProtectionDomain,
    pub(super) pool: BufferPool,
    /// What keeps its queue pairs connected, on a device that needs the connection manager.
    managers: RefCell<Vec<Manager>>,
}

impl Rig {
    pub(super) fn open(target: &Target) -> Result<Self> {
        let context = Context::open_named(&target.device)?;
        let domain = ProtectionDomain::new(&context)?;
        Ok(Self {
            port: context.port(target.port)?,
            pool: BufferPool::new(&domain),
            domain,
            managers: RefCell::default(),
        })
    }

    pub(super) fn builder<T: Transport>(&self) -> Result<QueuePairBuilder<T>> {
        Ok(QueuePair::builder(&self.domain, &CompletionQueue::new(self.domain.context())?))
    }

    pub(super) fn pair<T: Connected>(&self) -> Result<(End<T>, End<T>)> {
        self.pair_from(self.builder()?, self.builder()?)
    }

    pub(super) fn pair_from<T: Connected>(
        &self,
        near: QueuePairBuilder<T>,
        far: QueuePairBuilder<T>,
    ) -> Result<(End<T>, End<T>)> {
        let near = near.build()?.erase();
        let far = far.build()?.erase();
        self.connect(&near, &far)?;
        Ok((near, far))
    }

    /// Takes both from RESET to RTS.
    pub(super) fn connect<T: Connected>(&self, near: &End<T>, far: &End<T>) -> Result<()> {
        let reliable = |end| <dyn any::Any>::downcast_ref::<End>(end);
        if self.domain.context().quirks().needs_connection_manager()
            && let (Some(near), Some(far)) = (reliable(near), reliable(far))
        {
            let mut manager = Manager::new(Access::REMOTE, Qos::default(), PATIENCE)?;
            let address = manager.listen((ports::address(&self.port)?, 0).into(), 1)?;
            manager.join((address, address), slice::from_ref(near), slice::from_ref(far))?;
            self.managers.borrow_mut().push(manager);
            return Ok(());
        }
        [near, far].into_iter().try_for_each(|end| wiring::bind(end, &self.port, self.rights()))?;
        wiring::connect(near, &far.endpoint()?, Qos::default())?;
        wiring::connect(far, &near.endpoint()?, Qos::default())
    }

    /// A device without atomics refuses the right to them, which must not fail other checks.
    pub(super) fn rights(&self) -> Access {
        let mut access = Access::REMOTE;
        access.set(Access::REMOTE_ATOMIC, self.domain.context().attributes().atomics);
        access
    }

    pub(super) fn expose(&self, bytes: &[u8], access: Access) -> Result<Exposed> {
        Ok(Exposed::new(&self.domain, self.pool.copy_from(bytes)?, access)?)
    }

    /// Sends one message of several packets, and checks it.
    pub(super) fn exchange<T: Connected>(&self, near: &End<T>, far: &End<T>) -> Result<()> {
        far.post_receive(self.pool.zeroed(LONG)?, 0)?;
        run(near, Request::send(self.pool.copy_from(&sample(LONG))?))?;
        expect_payload(next(far.receive_completions())?, &sample(LONG))
    }

    /// Checks that a WRITE is refused. That ends the connection.
    pub(super) fn expect_denied(&self, near: &End, remote: RemoteRegion) -> Result<()> {
        match run(near, Request::write(self.pool.copy_from(b"denied")?, remote)) {
            Ok(_) => Err(wrong("a WRITE succeeded after its right was taken away")),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
            Err(error) => Err(error),
        }
    }
}

/// Waits for `count` completions. It polls, so that a device whose events are broken fails only the
/// checks that are about events.
pub(super) fn take(queue: &CompletionQueue, count: usize) -> Result<Vec<Completion>> {
    let mut done = Vec::new();
    while done.len() < count {
        if queue.poll(&mut done)? == 0 {
            std::thread::yield_now();
        }
    }
    expect("the number of completions", done.len(), count)?;
    Ok(done)
}

/// Waits for one completion, which must be a success.
pub(super) fn next(queue: &CompletionQueue) -> Result<Completion> {
    let completion = take(queue, 1)?.remove(0);
    completion.result().map(|()| completion)
}

/// Posts a request, and waits for it to succeed.
pub(super) fn run<T: Transport>(end: &End<T>, request: Request<'_, T>) -> Result<Completion> {
    end.post_send(request, 0)?;
    next(end.send_completions())
}

pub(super) fn expect_payload(completion: Completion, expected: &[u8]) -> Result<()> {
    let buffer = completion.into_result()?;
    let segments = buffer.iter().flat_map(Buffer::segments);
    let found: Vec<u8> = segments.flat_map(|segment| segment.iter().copied()).collect();
    expect_bytes("the data that arrived", &found, expected)
}
