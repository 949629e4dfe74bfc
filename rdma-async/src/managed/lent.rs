//! Lent memory, which its `Loan`, the engine and a revoking job all hold.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rdma_core_safe::{Buffer, Error, Exposed, Region, RemoteRegion, Result};

use super::engine::LoanEnd;

/// What the peer's key belongs to.
#[derive(Debug)]
pub(super) enum Exposure {
    Buffer(Exposed),
    /// A registration of just the lent range.
    Span(Region),
}

impl Exposure {
    pub(super) fn remote(&self) -> RemoteRegion {
        match self {
            Self::Buffer(exposed) => exposed.remote(),
            Self::Span(region) => region.remote(),
        }
    }
}

pub(crate) struct Lent {
    /// This lock is held throughout a revocation, so it is never taken under the session's.
    pub(super) exposure: RwLock<Option<Exposure>>,
    pub(super) outcome: Mutex<Outcome>,
}

pub(super) struct Outcome {
    /// Why the lease has ended, once its key is gone.
    pub(super) end: Option<LoanEnd>,
    /// The buffer from then on, until somebody takes it, or why the key could not be removed.
    pub(super) buffer: Option<Result<Buffer>>,
    /// Whether a `Loan` may yet take it. This changes only under the session's lock.
    pub(super) has_loan: bool,
}

impl Lent {
    pub(super) fn new(exposure: Exposure, has_loan: bool) -> Arc<Self> {
        let outcome = Outcome { end: None, buffer: None, has_loan };
        Arc::new(Self { exposure: Some(exposure).into(), outcome: outcome.into() })
    }

    /// Revokes the key, unless that has been done. It is gone when this returns.
    pub(super) fn revoke(&self, end: LoanEnd) {
        let mut exposure = self.exposure.write();
        let buffer = match exposure.take() {
            Some(Exposure::Buffer(exposed)) => Some(exposed.revoke().map_err(Error::from)),
            Some(Exposure::Span(region)) => region.deregister().err().map(|stuck| Err(stuck.into())),
            None => return,
        };
        let mut outcome = self.outcome.lock();
        (outcome.end, outcome.buffer) = (Some(end), buffer);
    }

    /// Takes the buffer if no `Loan` is there for it, and tells whether it was handed back.
    pub(super) fn take_unclaimed(&self) -> Option<(Buffer, bool)> {
        let outcome = &mut *self.outcome.lock();
        let buffer = outcome.buffer.take_if(|_| !outcome.has_loan)?.ok()?;
        Some((buffer, outcome.end == Some(LoanEnd::HandedBack)))
    }
}
