//! The real memory that an engine holds.

use std::ops::Range;
use std::sync::Arc;

use rdma_core_safe::internal::RegionExt;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Buffer, Error, Region, RemoteRegion, Request, SharedBuffer};

use super::engine::Memory;
use super::lent::Lent;
use crate::driver::Batch;
use crate::maybe;
use crate::wake::Wakeups;

/// The longest message whose body goes in frames, and so needs no registration.
pub(super) const EAGER_LEN: usize = 256 << 10;

pub(crate) struct Real;

impl Memory for Real {
    type Buffer = Buffer;
    type Source = Source;
    type Key = super::jobs::Key;
    type Loan = Loaned;
    type Work = Work;

    fn bytes(source: &Source) -> Option<&[u8]> {
        (!matches!(source, Source::Span(..))).then(|| source.as_ref())
    }

    fn is_write(work: &Work) -> bool {
        matches!(work.verb, Verb::Write)
    }

    fn fetch(buffer: Buffer, offset: usize, remote: RemoteRegion) -> Work {
        Work { verb: Verb::Read, local: Local::buffer(buffer, offset), remote }
    }

    fn fetched(work: Work) -> Option<Buffer> {
        work.local.into_buffer()
    }
}

/// Lent memory, compared by identity.
#[derive(Clone)]
pub(crate) struct Loaned(pub(super) Arc<Lent>);

impl PartialEq for Loaned {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// The bytes of a long message.
#[derive(Clone)]
pub(crate) enum Source {
    Buffer(SharedBuffer),
    /// A copy that is not registered, so that it pins nothing while it waits.
    Heap(Arc<Vec<u8>>),
    #[cfg(feature = "bytes")]
    Bytes(bytes::Bytes),
    Span(Region, Range<usize>),
}

/// A span has none that the CPU may touch.
impl AsRef<[u8]> for Source {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Buffer(buffer) => buffer,
            Self::Heap(bytes) => bytes,
            #[cfg(feature = "bytes")]
            Self::Bytes(bytes) => bytes,
            Self::Span(..) => &[],
        }
    }
}

/// A one-sided operation.
pub(crate) struct Work {
    pub(super) verb: Verb,
    pub(super) local: Local,
    pub(super) remote: RemoteRegion,
}

#[derive(Clone, Copy)]
pub(super) enum Verb {
    Write,
    Read,
    CompareAndSwap { expected: u64, new: u64 },
    FetchAndAdd(u64),
}

pub(super) enum Local {
    Empty,
    /// The buffer is missing while the device has it. The operation begins `offset` bytes into `selection`.
    Buffer {
        buffer: Option<Buffer>,
        selection: Range<usize>,
        offset: usize,
    },
    Shared(SharedBuffer),
    /// With the offset at which the operation begins.
    Span(Region, usize),
    /// What has not been posted of it.
    Batch(Batch),
}

impl Local {
    pub(super) fn buffer(buffer: Buffer, offset: usize) -> Self {
        Self::Buffer { selection: buffer.selection(), buffer: Some(buffer), offset }
    }

    pub(super) fn into_buffer(self) -> Option<Buffer> {
        let Self::Buffer { buffer: Some(mut buffer), selection, .. } = self else { return None };
        buffer.select(selection);
        Some(buffer)
    }

    /// Makes the error of a batch say how far that got.
    pub(super) fn count_posted(&self, error: Error) -> Error {
        if let Self::Batch(batch) = self { batch.locate(error) } else { error }
    }

    /// As `into_buffer`, under a lock.
    pub(super) fn recycle(self, wakeups: &mut Wakeups) -> Option<Buffer> {
        match self {
            Self::Shared(shared) => wakeups.recycle(shared.thaw().ok()),
            Self::Span(region, _) => wakeups.drop_slowly(region.recycle()),
            Self::Batch(mut batch) => batch.release(wakeups),
            other => return other.into_buffer(),
        }
        None
    }
}

impl Work {
    /// The request for a range of anything but a batch. A chain of buffers must be taken whole.
    pub(super) fn request(&mut self, range: Range<usize>, immediate: Option<u32>) -> Request<'_, Rc> {
        const CHECKED: &str = "an operation's ranges have been checked";
        let remote = self.remote.slice(range.start as u64..).expect(CHECKED);
        let shifted = |by| by + range.start..by + range.end;
        let request = match &mut self.local {
            Local::Buffer { buffer, selection, offset } => {
                let mut buffer =
                    buffer.take().expect("the engine posts a range only once the last has come back");
                if buffer.segments().nth(1).is_none() {
                    buffer.select(shifted(selection.start + *offset));
                }
                match self.verb {
                    Verb::Write => Request::write(buffer, remote),
                    Verb::Read => Request::read(buffer, remote),
                    Verb::CompareAndSwap { expected, new } => {
                        Request::compare_and_swap(buffer, remote, expected, new)
                    }
                    Verb::FetchAndAdd(addend) => Request::fetch_and_add(buffer, remote, addend),
                }
            }
            Local::Shared(shared) if range.len() < shared.len() => {
                Request::write(&shared.slice(range), remote)
            }
            Local::Shared(shared) => Request::write(&*shared, remote),
            Local::Span(region, offset) => match (self.verb, region.span(shifted(*offset)).expect(CHECKED)) {
                (Verb::Read, span) => Request::read_into(span, remote),
                (_, span) => Request::write(span, remote),
            },
            Local::Empty | Local::Batch(_) => Request::write(b"", remote),
        };
        maybe(request, immediate, Request::immediate)
    }
}
