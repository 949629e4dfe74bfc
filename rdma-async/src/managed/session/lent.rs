//! Lent memory, which its `Loan`, the lender and a job all hold.

use std::alloc::Layout;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, mem};

use parking_lot::RwLock;
use rdma_core_safe::{Access, Buffer, Error, ErrorKind, Exposed, Region, RemoteRegion, Result};

use crate::Resources;

const GONE: Error = Error::from_static(ErrorKind::InvalidState, "the loan's buffer has already been taken");

#[derive(Debug)]
pub(crate) enum Contents {
    /// These three have no key.
    Buffer(Buffer),
    Span(Region, Range<usize>),
    Zeros(Layout),
    ExposedBuffer(Exposed),
    /// A registration of just the lent range.
    ExposedSpan(Region),
    /// Why its key could not be removed.
    Stuck(Error),
    Gone,
}

/// Its lock is held throughout slow calls, so it is never taken under the driver's.
#[derive(Clone)]
pub(crate) struct Lent(Arc<RwLock<Contents>>);

impl Lent {
    pub(crate) fn new(contents: Contents) -> Self {
        Self(Arc::new(contents.into()))
    }

    /// Gives it a key. This is slow. After a failure, a buffer is still there.
    pub(super) fn expose(&self, resources: &Resources, access: Access) -> Result<RemoteRegion> {
        let contents = &mut *self.0.write();
        let buffer = match mem::replace(contents, Contents::Gone) {
            Contents::Buffer(buffer) => buffer,
            Contents::Zeros(layout) => resources.pool().zeroed_layout(layout)?,
            Contents::Span(region, range) => {
                let region = region.span(range)?.register_at_fresh_address(resources.domain(), access)?;
                let remote = region.remote();
                *contents = Contents::ExposedSpan(region);
                return Ok(remote);
            }
            other => unreachable!("{other:?} is exposed once"),
        };
        let (exposed, remote) = match resources.expose(buffer, access).map_err(|failed| failed.into_parts()) {
            Ok(exposed) => {
                let remote = exposed.remote();
                (Contents::ExposedBuffer(exposed), Ok(remote))
            }
            Err((error, buffer)) => (Contents::Buffer(buffer), Err(error)),
        };
        *contents = exposed;
        remote
    }

    /// Removes its key, if it has one. This is slow.
    pub(super) fn revoke(&self) {
        let contents = &mut *self.0.write();
        *contents = match mem::replace(contents, Contents::Gone) {
            Contents::ExposedBuffer(exposed) => {
                exposed.revoke().map_or_else(|stuck| Contents::Stuck(stuck.into()), Contents::Buffer)
            }
            Contents::ExposedSpan(region) => {
                region.deregister().map_or_else(|stuck| Contents::Stuck(stuck.into()), |()| Contents::Gone)
            }
            Contents::Span(..) => Contents::Gone,
            other => other,
        };
    }

    /// Fails if its key could not be removed.
    pub(crate) fn check_revoked(&self) -> Result<()> {
        if let Contents::Stuck(error) = &*self.0.read() { Err(error.clone()) } else { Ok(()) }
    }

    /// Takes the buffer of a lease that has ended.
    pub(crate) fn take_buffer(&self) -> Result<Buffer> {
        self.check_revoked()?;
        match mem::replace(&mut *self.0.write(), Contents::Gone) {
            Contents::Buffer(buffer) => Ok(buffer),
            _ => Err(GONE),
        }
    }

    pub(crate) fn read_at(&self, out: &mut [u8], offset: usize) -> Result<()> {
        let outside = Error::from_static(ErrorKind::LimitExceeded, "the range is outside the lent memory");
        match &*self.0.read() {
            Contents::ExposedBuffer(exposed) => exposed.read_at(out, offset),
            Contents::Buffer(buffer) => {
                out.copy_from_slice(
                    buffer.get(offset..).and_then(|rest| rest.get(..out.len())).ok_or(outside)?,
                );
                Ok(())
            }
            _ => Err(GONE),
        }
    }

    pub(crate) fn write_at(&self, bytes: &[u8], offset: usize) -> Result<()> {
        match &*self.0.read() {
            Contents::ExposedBuffer(exposed) => exposed.write_at(bytes, offset),
            _ => Err(Error::from_static(ErrorKind::Expired, "the lease has ended")),
        }
    }
}

impl fmt::Debug for Lent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.read().fmt(f)
    }
}
