//! The local memory of a message, WRITE or READ, which is posted or copied a piece at a time.

use rdma_core_safe::internal::{RegionExt, RequestExt};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Buffer, BufferPool, Operation, Payload, Region, RemoteRegion, Result, SharedBuffer};

use crate::driver::{Request, span_request};
use crate::wake::Wakeups;

pub(super) enum Memory {
    /// Bytes that are copied through the connection's frames, with the offset of the next.
    Copied(Buffer, usize),
    CopiedShared(SharedBuffer, usize),
    /// A buffer that the device uses in place. It is cut as it is posted, and joined as it comes back.
    Owned {
        finished: Option<Buffer>,
        rest: Option<Buffer>,
    },
    /// With the offset of the next piece.
    Shared(SharedBuffer, usize),
    Span(Region, usize),
}

fn request<'a>(verb: Operation, payload: impl Into<Payload<'a>>, remote: RemoteRegion) -> Request<'a> {
    match verb {
        Operation::Send => rdma_core_safe::Request::<Rc>::send(payload).erase_transport(),
        _ => rdma_core_safe::Request::<Rc>::write(payload, remote).erase_transport(),
    }
}

pub(super) fn is_chain(buffer: &Buffer) -> bool {
    buffer.segments().nth(1).is_some()
}

impl Memory {
    /// Takes a request's memory, for the device to use in place.
    pub(super) fn in_place(request: &mut Request<'_>) -> Self {
        match (request.span(), request.shared()) {
            (Some(span), _) => Self::Span(span.region().clone(), span.range().start),
            (_, Some(shared)) => Self::Shared(shared.clone(), 0),
            _ => Self::Owned { finished: None, rest: request.take_buffer() },
        }
    }

    /// Takes a request's bytes from `offset`, to be copied. Those that it borrows go to `heap` first.
    pub(super) fn copied(request: &mut Request<'_>, offset: usize, heap: &BufferPool) -> Result<Self> {
        Ok(match (request.shared().cloned(), request.take_buffer()) {
            (Some(shared), _) => Self::CopiedShared(shared, offset),
            (_, Some(buffer)) => Self::Copied(buffer, offset),
            _ => Self::Copied(heap.copy_from(&request.borrowed()[offset..])?, 0),
        })
    }

    /// Whether it can only be posted whole.
    pub(super) fn is_indivisible(&self) -> bool {
        match self {
            Self::Owned { rest, .. } => rest.as_ref().is_some_and(is_chain),
            Self::Shared(shared, _) => is_chain(shared),
            _ => false,
        }
    }

    /// If it is copied, its next bytes, and the offset that has to move past those that then are. Of a chain, those are the
    /// rest of one segment.
    pub(super) fn next_to_copy(&mut self) -> Option<(&[u8], &mut usize)> {
        let (chain, offset): (&Buffer, _) = match self {
            Self::Copied(buffer, offset) => (buffer, offset),
            Self::CopiedShared(shared, offset) => (shared, offset),
            _ => return None,
        };
        let mut skipped = *offset;
        let rest = chain.segments().find_map(|segment| {
            let rest = segment.get(skipped..).filter(|rest| !rest.is_empty());
            skipped = skipped.saturating_sub(segment.len());
            rest
        });
        Some((rest.unwrap_or_default(), offset))
    }

    /// The request for the next `len` bytes of memory that is used in place.
    pub(super) fn next_piece(&mut self, verb: Operation, len: usize, remote: RemoteRegion) -> Request<'_> {
        match self {
            Self::Copied(..) | Self::CopiedShared(..) => unreachable!("it is used in place"),
            Self::Owned { rest, .. } => {
                let piece = match rest {
                    Some(rest) if len < rest.len() => rest.split_to(len),
                    _ => rest.take().expect("it has more"),
                };
                match verb {
                    Operation::Read => rdma_core_safe::Request::read(piece, remote).erase_transport(),
                    _ => request(verb, piece, remote),
                }
            }
            Self::Shared(shared, 0) if len >= shared.len() => request(verb, &*shared, remote),
            Self::Shared(shared, offset) => {
                *offset += len;
                request(verb, &shared.slice(*offset - len..*offset), remote)
            }
            Self::Span(region, offset) => {
                *offset += len;
                let span = region.span(*offset - len..*offset).expect("it lies within the whole span");
                span_request(verb, span, remote)
            }
        }
    }

    /// Takes back the oldest piece that the device has.
    pub(super) fn on_finished(&mut self, wakeups: &mut Wakeups, piece: Option<Buffer>) {
        if let Self::Owned { finished, .. } = self {
            *finished = join(wakeups, finished.take(), piece);
        }
    }

    /// Takes back the newest piece, which the device has refused.
    pub(super) fn on_refused(&mut self, wakeups: &mut Wakeups, piece: Option<Buffer>) {
        if let Self::Owned { rest, .. } = self {
            *rest = join(wakeups, piece, rest.take());
        }
    }

    /// Lets go of it, and returns the buffer for its future.
    pub(super) fn release(self, wakeups: &mut Wakeups) -> Option<Buffer> {
        match self {
            Self::Copied(buffer, _) => return Some(buffer),
            Self::Owned { finished, rest } => return join(wakeups, finished, rest),
            Self::Shared(shared, _) | Self::CopiedShared(shared, _) => wakeups.recycle(shared.thaw().ok()),
            Self::Span(region, _) => wakeups.drop_slowly(region.recycle()),
        }
        None
    }
}

/// Two pieces fail to join only if the device has kept one between them.
fn join(wakeups: &mut Wakeups, first: Option<Buffer>, second: Option<Buffer>) -> Option<Buffer> {
    match (first, second) {
        (Some(mut first), Some(second)) => {
            wakeups.recycle(first.unsplit(second).err().map(|failed| failed.into_parts().1));
            Some(first)
        }
        (first, second) => first.or(second),
    }
}
