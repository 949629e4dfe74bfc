//! Reading big-endian fields from untrusted bytes.

use rdma_core_safe::{Access, Error, ErrorKind, RemoteRegion, Result};

/// The peer broke the protocol.
#[cold]
pub(crate) fn violation(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("the peer broke the managed protocol: {what}"))
}

#[cold]
fn cut_short() -> Error {
    violation("a record is cut short")
}

pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub(super) fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or_else(cut_short)?;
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

    #[inline]
    pub(super) fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_be_bytes)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_be_bytes)
    }

    /// A length, and so many bytes.
    #[inline]
    pub(super) fn payload(&mut self) -> Result<&'a [u8]> {
        let len = self.u32()? as usize;
        self.0.split_off(..len).ok_or_else(cut_short)
    }

    pub(super) fn access(&mut self) -> Result<Access> {
        let access = Access::from_bits_retain(self.u8()?.into());
        if Access::REMOTE.contains(access) {
            Ok(access)
        } else {
            Err(violation("a record names unknown rights"))
        }
    }

    pub(super) fn region(&mut self) -> Result<RemoteRegion> {
        RemoteRegion::from_bytes(&self.bytes::<{ RemoteRegion::ENCODED_LEN }>()?).map_err(violation)
    }

    /// The number of a request that wants an answer.
    pub(super) fn request(&mut self) -> Result<u16> {
        Some(self.u16()?).filter(|&number| number != 0).ok_or_else(|| violation("a request has no number"))
    }

    /// One of `choices`, the first of which has the code `first`.
    #[inline]
    pub(super) fn choice<T: Copy>(&mut self, what: &str, first: u8, choices: &[T]) -> Result<T> {
        let chosen = choices.get(usize::from(self.u8()?.wrapping_sub(first)));
        chosen.copied().ok_or_else(|| violation(format_args!("a record has an unknown {what}")))
    }
}
