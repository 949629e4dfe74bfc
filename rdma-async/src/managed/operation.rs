//! The one future behind every WRITE, READ, atomic and batch of a managed connection.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use rdma_core_safe::internal::ErrorExt;
use rdma_core_safe::{Access, Buffer, Error, Failed, Operation as Kind, RemoteRegion, Result, Span};

use super::engine::{self, Engine, Lease, Topic};
use super::memory::{Local, Verb, Work};
use super::session::Session;
use super::waiting::{Submitted, Wait, Withdraw};
use crate::Returned;
use crate::driver::{Batch, Outcome};
use crate::raw::Parts;

const WITHDRAW: Withdraw = |engine, shell, position| Engine::withdraw_operation(engine, shell, position);

/// The peer's side of an operation, with the lease that it is used under.
pub(super) struct Target<'a> {
    pub(super) region: Result<RemoteRegion>,
    pub(super) lease: Option<&'a Arc<Lease>>,
}

impl From<RemoteRegion> for Target<'_> {
    fn from(region: RemoteRegion) -> Self {
        Self { region: Ok(region), lease: None }
    }
}

pub(super) struct Operation<'a> {
    session: &'a Session,
    stage: Stage<'a>,
    pub(super) immediate: Option<u32>,
    /// For an immediate's credit.
    wait: Wait<'a>,
}

enum Stage<'a> {
    New(Verb, Parts<'a>, Target<'a>),
    Checked(engine::Operation<Work>),
    Refused(Failed<Option<Buffer>>),
    Submitted(Submitted<'a>),
    Finished,
}

impl<'a> Operation<'a> {
    pub(super) fn write(session: &'a Session, data: Parts<'a>, target: Target<'a>) -> Self {
        Self::new(session, Stage::New(Verb::Write, data, target))
    }

    pub(super) async fn read(
        session: &Session,
        buffer: Buffer,
        target: Target<'_>,
    ) -> Result<Buffer, Failed<Option<Buffer>>> {
        Operation::new(session, Stage::New(Verb::Read, Parts::Buffer(buffer), target)).run().await
    }

    pub(super) async fn read_into(session: &Session, span: Span<'_>, target: Target<'_>) -> Result<()> {
        Operation::new(session, Stage::New(Verb::Read, Parts::Span(span), target)).run().await
    }

    pub(super) async fn atomic(session: &Session, verb: Verb, target: Target<'_>) -> Result<u64> {
        let old = Parts::Buffer(session.raw.pool().copy_from(&[0; 8])?);
        Operation::new(session, Stage::New(verb, old, target)).run().await
    }

    pub(super) fn batch(session: &'a Session, batch: Result<Batch>) -> Self {
        let checked = |batch: Batch| {
            let (len, verb) =
                (batch.bytes(), if batch.operation() == Kind::Read { Verb::Read } else { Verb::Write });
            let work = Work { verb, local: Local::Batch(batch), remote: RemoteRegion::default() };
            Stage::Checked(engine::Operation { work, len, is_divisible: true, notice: None, lease: None })
        };
        let refused = |error: Error| Stage::Refused(Failed::new(error.with_posted(0), None));
        Self::new(session, batch.map_or_else(refused, checked))
    }

    fn new(session: &'a Session, stage: Stage<'a>) -> Self {
        Self { session, stage, immediate: None, wait: Wait::new(session, Topic::Send) }
    }

    async fn run<R: Returned>(mut self) -> Result<R, R::Error> {
        R::from_outcome(std::future::poll_fn(|context| self.poll(context)).await)
    }

    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<Outcome> {
        loop {
            self.stage = match std::mem::replace(&mut self.stage, Stage::Finished) {
                Stage::New(verb, data, target) => {
                    self.check(verb, data, target).map_or_else(Stage::Refused, Stage::Checked)
                }
                Stage::Checked(operation) => {
                    let mut operation = Some(operation);
                    match (self.poll_submit(&mut operation, context), operation) {
                        (Poll::Ready(Ok(submitted)), _) => Stage::Submitted(submitted),
                        (Poll::Ready(Err(error)), operation) => {
                            let local = operation.map_or(Local::Empty, |operation| operation.work.local);
                            Stage::Refused(Failed::new(local.count_posted(error), local.into_buffer()))
                        }
                        (Poll::Pending, operation) => {
                            self.stage = operation.map_or(Stage::Finished, Stage::Checked);
                            return Poll::Pending;
                        }
                    }
                }
                Stage::Refused(refused) => return Poll::Ready(Err(refused)),
                Stage::Submitted(mut submitted) => {
                    let outcome = submitted.poll(context);
                    if outcome.is_pending() {
                        self.stage = Stage::Submitted(submitted);
                    }
                    return outcome;
                }
                Stage::Finished => panic!("an operation was polled after it had finished"),
            }
        }
    }

    /// Checks the bounds, so that an operation which is cut up cannot fail half way, and takes hold of the memory.
    fn check(
        &self,
        verb: Verb,
        data: Parts<'_>,
        target: Target<'_>,
    ) -> Result<engine::Operation<Work>, Failed<Option<Buffer>>> {
        let right = match verb {
            Verb::Write => Access::REMOTE_WRITE,
            Verb::Read => Access::REMOTE_READ,
            _ => Access::REMOTE_ATOMIC,
        };
        let (len, is_chain) = (data.len(), data.as_slice().is_none() && !matches!(data, Parts::Span(_)));
        let allowed = target.lease.map_or(Ok(()), |lease| lease.check_right(right));
        let remote = match allowed.and(target.region).and_then(|region| region.slice(..len as u64)) {
            Ok(remote) => remote,
            Err(error) => return Err(Failed::new(error, data.into_buffer())),
        };
        let local = match data {
            Parts::Buffer(buffer) => Local::buffer(buffer, 0),
            Parts::Shared(shared) => Local::Shared(shared.clone()),
            Parts::Span(span) => Local::Span(span.region().clone(), span.range().start),
            _ if len == 0 => Local::Empty,
            borrowed => {
                let copy = self.session.raw.pool().copy_from(borrowed.as_slice().unwrap_or_default());
                Local::buffer(copy.map_err(|error: Error| Failed::new(error, None))?, 0)
            }
        };
        let lease = target.lease.map(|lease| (lease.clone(), right));
        Ok(engine::Operation {
            work: Work { verb, local, remote },
            len,
            is_divisible: !is_chain,
            notice: None,
            lease,
        })
    }

    /// Gives the operation to the engine, once any immediate has its credit.
    fn poll_submit(
        &mut self,
        operation: &mut Option<engine::Operation<Work>>,
        context: &mut Context<'_>,
    ) -> Poll<Result<Submitted<'a>>> {
        let (session, notice) = (self.session, self.immediate);
        let submitted = ready!(self.wait.waiting.poll_at_once(session, context, |engine, shell| {
            // The engine checks the lease as it posts. This keeps an ended one from waiting for credit first.
            let lease = operation.as_ref()?.lease.as_ref().filter(|_| notice.is_some());
            let allowed = lease.map_or(Ok(()), |(lease, right)| lease.check(*right, Instant::now()));
            if let Err(error) =
                allowed.map_or_else(|error| Some(Err(error)), |()| engine.admit(notice.is_some()))?
            {
                return Some(Err(error));
            }
            let operation = engine::Operation { notice, ..operation.take()? };
            match operation.work.verb {
                Verb::Write => shell.io.stats.written.add(operation.len),
                Verb::Read => shell.io.stats.read.add(operation.len),
                _ => shell.io.stats.atomics += 1,
            }
            Some(Ok(Submitted::new(session, shell, WITHDRAW, |_, id| engine.submit(id, operation))))
        }));
        Poll::Ready(submitted)
    }
}
