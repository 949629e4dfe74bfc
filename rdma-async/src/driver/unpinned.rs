//! Borrowed bytes for whose copy the pool had no memory.
//!
//! They keep their place in line in ordinary memory. At its front they are copied again, once earlier requests or other
//! connections have given memory back. No event tells of the latter, so that is tried at intervals.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_io::Timer;
use rdma_core_safe::transport::{Erased, Rc, Transport};
use rdma_core_safe::{Buffer, BufferPool, Error, ErrorKind, Failed, Request, Result};

use super::locked::Locked;
use super::pair::Owner;
use super::send_queue::{Flow, Work};
use super::sending::Sender;
use super::tag::Tag;

/// The first and the longest pause between tries.
const PAUSES: (Duration, Duration) = (Duration::from_micros(100), Duration::from_millis(50));
/// How long it tries with nothing of its own queue's left to wait for.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Unpinned {
    /// It lacks its payload.
    request: Request<'static, Erased>,
    pub(super) bytes: Arc<[u8]>,
    /// Until the tries begin.
    pub(super) pool: Option<(BufferPool, Weak<dyn Owner>)>,
}

/// One try at copying the bytes at the front of a line.
pub(crate) struct Attempt {
    bytes: Arc<[u8]>,
    copy: Result<Buffer>,
    /// How long the queue has had nothing to wait for.
    idle: Duration,
}

/// What is to follow an [`Attempt`].
pub(crate) enum Next {
    Nothing,
    /// Another, when earlier requests may have finished.
    AwaitOwn,
    AwaitOthers,
}

/// Tries until the bytes have been pinned, have failed or were withdrawn.
pub(super) async fn pin(bytes: Arc<[u8]>, pool: BufferPool, owner: Weak<dyn Owner>) {
    let (mut pause, mut idle) = (PAUSES.0, Duration::ZERO);
    loop {
        let attempt = Attempt { bytes: bytes.clone(), copy: pool.copy_from(&bytes), idle };
        idle = match owner.upgrade().map_or(Next::Nothing, |owner| owner.on_attempt(attempt)) {
            Next::Nothing => return,
            Next::AwaitOwn => Duration::ZERO,
            Next::AwaitOthers => idle + pause,
        };
        Timer::after(pause).await;
        pause = PAUSES.1.min(2 * pause);
    }
}

impl Locked<'_> {
    /// Parks a request whose bytes are borrowed.
    #[cold]
    pub(super) fn park_unpinned<T: Transport>(
        &mut self,
        sender: &Sender<T>,
        request: Request<'_, T>,
        tag: Tag,
    ) {
        let bytes = self.unlocked(|| request.borrowed().into());
        let (pair, mut scope) = self.pair(sender.pair);
        if pair.sends.flow() == Flow::Stopped {
            return pair.refuse(&mut scope, tag, Failed::new(pair.health.refusal(), None));
        }
        let (request, pool) =
            (request.with_payload("".into()), Some((sender.pool.clone(), pair.owner.clone())));
        let unpinned = Unpinned { request: request.erase_transport(), bytes, pool };
        // Unsignalled requests keep their memory until a later one completes.
        if T::RELIABLE && pair.sends.ends_unsignalled(scope.queues) {
            self.mark::<Rc>(sender.pair);
        }
        self.park(sender.pair, tag, Work::Unpinned(unpinned.into()));
    }

    pub(crate) fn has_unpinned(&self, index: usize) -> bool {
        self.guard.pairs[index].sends.has_unpinned()
    }

    pub(crate) fn on_attempt(&mut self, index: usize, Attempt { bytes, copy, idle }: Attempt) -> Next {
        let (pair, mut scope) = self.pair(index);
        if !pair.sends.is_pinning(scope.tables, &bytes) {
            scope.wakeups.recycle(copy.ok());
            return Next::Nothing;
        }
        if copy.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfResources) {
            if pair.sends.awaits_completion(scope.queues) {
                return Next::AwaitOwn;
            } else if idle < PATIENCE {
                return Next::AwaitOthers;
            }
        }
        let (tag, Work::Unpinned(unpinned)) = pair.sends.replace_front(scope.tables, Work::Barrier) else {
            unreachable!("it is being pinned")
        };
        let checked = copy.map_err(|error| Failed::new(error, None)).and_then(|buffer| {
            let request = unpinned.request.with_payload(buffer.into());
            match scope.queues.check_send(pair.key(), &request) {
                Ok(()) => Ok(request),
                Err(error) => Err(Failed::new(error, request.into_buffer())),
            }
        });
        match checked {
            Ok(request) => _ = pair.sends.replace_front(scope.tables, Work::Request(request)),
            Err(refused) => {
                pair.sends.withdraw(&mut scope, tag.transfer().expect("it is awaited"));
                let message = format_args!(
                    "it was not posted, because an earlier request was not: {}",
                    refused.error()
                );
                // A message behind a WRITE would otherwise pass for the proof that it has landed.
                pair.sends.refuse_parked(&mut scope, &Error::new(refused.error().kind(), message));
                pair.refuse(&mut scope, tag, refused);
            }
        }
        pair.unpark(&mut scope);
        Next::Nothing
    }
}
