//! Descriptions of a peer's memory.

use std::ops::{Range, RangeBounds};

use super::range::within;
use crate::error::{Error, ErrorKind, Result};

/// The key that a peer presents to reach memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[doc(alias = "rkey")]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(transparent))]
pub struct RemoteKey(pub u32);

/// Where some of a peer's memory is, and its key. It is plain data, and owns nothing.
///
/// To serde, its fields are `address`, `len` and `key`.
///
/// ```
/// use rdma_core_safe::{RemoteKey, RemoteRegion};
///
/// let region = RemoteRegion::new(0x1000, 5 << 30, RemoteKey(7))?;
/// assert_eq!(RemoteRegion::from_bytes(&region.to_bytes())?, region);
/// assert_eq!(region.slice(16..24)?.address(), 0x1010);
/// assert!(region.slice(..6 << 30).is_err());
/// # Ok::<(), rdma_core_safe::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct RemoteRegion {
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) key: RemoteKey,
}

impl RemoteRegion {
    /// The length of the encoding.
    pub const ENCODED_LEN: usize = 20;

    /// Describes `len` bytes at `address`. Fails if they would wrap around.
    #[inline]
    pub fn new(address: u64, len: u64, key: RemoteKey) -> Result<Self> {
        match address.checked_add(len) {
            Some(_) => Ok(Self { address, len, key }),
            None => Err(Error::invalid("a remote region cannot reach past the end of the address space")),
        }
    }

    /// The address of the first byte, in the peer's terms.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The key.
    pub fn key(&self) -> RemoteKey {
        self.key
    }

    /// A part of the region, under the same key.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<u64>) -> Result<Self> {
        let Range { start, end } = within(range, self.len)?;
        Ok(Self { address: self.address + start, len: end - start, key: self.key })
    }

    /// Encodes the address, length and key as 8, 8 and 4 bytes, big-endian.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_be_bytes());
        bytes[16..].copy_from_slice(&self.key.0.to_be_bytes());
        bytes
    }

    /// Decodes exactly what [`to_bytes`](Self::to_bytes) made.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if bytes.len() != Self::ENCODED_LEN {
            let message = format!("cannot decode a remote region: it has {} bytes, not 20", bytes.len());
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        let number = |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
        Self::new(number(&bytes[..8]), number(&bytes[8..16]), RemoteKey(number(&bytes[16..]) as u32))
    }
}
