//! Atomic writes and flushes.

use super::{Data, Request};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{RemoteKey, RemoteRegion};
use crate::status::Operation;
use crate::sys::extended as raw;
use crate::transport::Rc;
use crate::work::segments::Limits;

/// How far a [flush](Request::flush) takes the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_placement_type")]
#[non_exhaustive]
pub enum FlushPlacement {
    /// Everything on the peer's machine can see it. This needs [`FLUSH_GLOBAL`](crate::Access::FLUSH_GLOBAL).
    Global,
    /// It is in persistent memory. This needs [`FLUSH_PERSISTENT`](crate::Access::FLUSH_PERSISTENT).
    Persistent,
}

impl Request<'_, Rc> {
    /// Stores `value` in the `u64` at the start of `remote`, so that nobody sees a part of it, and only after the
    /// earlier WRITEs and flushes of this queue pair.
    ///
    /// `remote` must be aligned to 8 bytes and allow WRITEs. The bytes are `value.to_ne_bytes()`. The queue pair
    /// must be built with [`atomic_writes`](crate::QueuePairBuilder::atomic_writes).
    #[doc(alias = "ibv_wr_atomic_write")]
    pub fn atomic_write(remote: RemoteRegion, value: u64) -> Self {
        Self::new(Operation::AtomicWrite, raw::IBV_WR_ATOMIC_WRITE, Data::Borrowed(&[]))
            .at(remote, [value, 0])
    }

    /// Completes once this queue pair's earlier WRITEs to `remote`, which is less than 2 GiB, have got as far as
    /// `placement`. The queue pair must be built with [`flushes`](crate::QueuePairBuilder::flushes).
    #[doc(alias = "ibv_wr_flush")]
    pub fn flush(remote: RemoteRegion, placement: FlushPlacement) -> Self {
        Self::flush_of(remote, placement, raw::IBV_FLUSH_RANGE)
    }

    /// As [`flush`](Self::flush), for all the memory that was registered under `key`, however large.
    #[doc(alias = "IBV_FLUSH_MR")]
    pub fn flush_all(key: RemoteKey, placement: FlushPlacement) -> Self {
        Self::flush_of(RemoteRegion { address: 0, len: 0, key }, placement, raw::IBV_FLUSH_MR)
    }

    fn flush_of(remote: RemoteRegion, placement: FlushPlacement, extent: u32) -> Self {
        let placement = match placement {
            FlushPlacement::Global => raw::IBV_FLUSH_GLOBAL,
            FlushPlacement::Persistent => raw::IBV_FLUSH_PERSISTENT,
        };
        let manner = u64::from(extent << 8 | placement);
        Self::new(Operation::Flush, raw::IBV_WR_FLUSH, Data::Borrowed(&[])).at(remote, [remote.len, manner])
    }
}

/// Checks an atomic write or a flush at `address`, where the remote region has `len` bytes.
#[inline(never)]
pub(super) fn check(operation: Operation, limits: &Limits, address: u64, len: u64) -> Result<()> {
    let unsupported = |message| Err(Error::from_static(ErrorKind::Unsupported, message));
    match operation {
        Operation::Flush if !limits.extended.flushes => {
            unsupported("cannot flush: the queue pair was made without the option `flushes`")
        }
        Operation::Flush if len > limits.len.into() => {
            Err(Error::limit(&"the length to flush", len, limits.len.into()))
        }
        Operation::Flush => Ok(()),
        _ if !limits.extended.atomic_writes => {
            unsupported("cannot write atomically: the queue pair was made without the option `atomic_writes`")
        }
        _ if len < 8 || !address.is_multiple_of(8) => {
            Err(Error::invalid("an atomic write needs 8 remote bytes, at an address that is aligned to 8"))
        }
        _ => Ok(()),
    }
}
