//! Reading big-endian fields from untrusted bytes.

use rdma_core_safe::{Access, Error, ErrorKind, RemoteRegion, Result};

/// The peer broke the protocol.
#[cold]
pub(crate) fn violation(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("the peer broke the managed protocol: {what}"))
}

pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl Reader<'_> {
    #[inline]
    pub(super) fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or_else(|| violation("a frame is cut short"))?;
        self.0 = rest;
        Ok(*bytes)
    }

    #[inline]
    pub(super) fn u8(&mut self) -> Result<u8> {
        self.bytes().map(u8::from_be_bytes)
    }

    #[inline]
    pub(super) fn u16(&mut self) -> Result<u16> {
        self.bytes().map(u16::from_be_bytes)
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_be_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_be_bytes)
    }

    pub(super) fn access(&mut self) -> Result<Access> {
        let access = Access::from_bits_retain(self.u8()?.into());
        if Access::REMOTE.contains(access) {
            Ok(access)
        } else {
            Err(violation("a frame names unknown rights"))
        }
    }

    pub(super) fn region(&mut self) -> Result<RemoteRegion> {
        RemoteRegion::from_bytes(&self.bytes::<{ RemoteRegion::ENCODED_LEN }>()?).map_err(violation)
    }
}
