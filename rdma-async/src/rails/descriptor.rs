//! The description of memory that is registered with all of a peer's NICs.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use super::wire::{MOST_NICS, take, take_u64};
use crate::{Access, Error, ErrorKind, RemoteKey, RemoteRegion, Result};

const FORMAT: u8 = 1;
/// The most parts times NICs.
pub(super) const MOST_REGISTRATIONS: usize = 2048;

/// Where some of a peer's [`Memory`](super::Memory) is, with a key for each of its NICs. It owns nothing, and clones are cheap.
///
/// With the feature `serde`, it is serialised as its [bytes](Self::to_bytes).
#[derive(Clone, PartialEq, Eq)]
pub struct Descriptor {
    pub(super) keys: Arc<Keys>,
    /// The part of the memory that it describes.
    pub(super) range: Range<u64>,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Keys {
    pub(super) incarnation: u64,
    pub(super) access: Access,
    pub(super) nics: usize,
    /// Each part on the first NIC, then each on the second, and so on. All parts but the last are equally long.
    pub(super) regions: Vec<RemoteRegion>,
}

impl Keys {
    pub(super) fn parts_on(&self, nic: usize) -> &[RemoteRegion] {
        let count = self.regions.len() / self.nics;
        &self.regions[nic * count..][..count]
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self.incarnation.to_be_bytes());
        out.extend([self.access.bits() as u8, self.nics as u8]);
        out.extend(self.regions.iter().flat_map(RemoteRegion::to_bytes));
    }

    /// Returns them with the length of their memory.
    pub(super) fn decode(mut bytes: &[u8]) -> Result<(Self, u64), &'static str> {
        let (incarnation, [access, nics]) = take_u64(&mut bytes).zip(take(&mut bytes)).ok_or(CUT_SHORT)?;
        let (regions, rest) = bytes.as_chunks::<{ RemoteRegion::ENCODED_LEN }>();
        let nics = usize::from(nics);
        if !(1..=MOST_NICS).contains(&nics) || regions.len() > MOST_REGISTRATIONS {
            return Err("it must have 1 to 32 NICs, and at most 2,048 keys");
        } else if regions.is_empty() || regions.len() % nics != 0 || !rest.is_empty() {
            return Err(CUT_SHORT);
        }
        let regions = regions.iter().map(|region| RemoteRegion::from_bytes(region)).collect::<Result<_>>();
        let regions = regions.map_err(|_| "a part wraps round the address space")?;
        let keys = Self { incarnation, access: Access::from_bits_retain(access.into()), nics, regions };

        let lens = |nic| keys.parts_on(nic).iter().map(RemoteRegion::len);
        let part_len = keys.regions[0].len();
        let is_regular = lens(0).all(|len| (1..=part_len).contains(&len))
            && lens(0).rev().skip(1).all(|len| len == part_len)
            && (1..nics).all(|nic| lens(nic).eq(lens(0)));
        let len = lens(0).try_fold(0, u64::checked_add).filter(|_| is_regular);
        Ok((keys, len.ok_or("its parts do not fit together")?))
    }
}

const CUT_SHORT: &str = "it is cut short";

impl Descriptor {
    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A part of it, such as one layer of a cache. That has the same keys, so it holds back only an honest peer.
    pub fn slice(&self, range: impl RangeBounds<u64>) -> Result<Self> {
        let part = RemoteRegion::new(self.range.start, self.len(), RemoteKey(0))?.slice(range)?;
        Ok(Self { keys: self.keys.clone(), range: part.address()..part.address() + part.len() })
    }

    /// Encodes it in 27 bytes, and 20 more for each key.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes =
            [&[FORMAT][..], &self.range.start.to_be_bytes(), &self.range.end.to_be_bytes()].concat();
        self.keys.encode(&mut bytes);
        bytes
    }

    /// Decodes exactly what [`to_bytes`](Self::to_bytes) made.
    pub fn from_bytes(mut bytes: &[u8]) -> Result<Self> {
        let mut parse = || {
            if take(&mut bytes).ok_or(CUT_SHORT)? != [FORMAT] {
                return Err("it is not of format 1");
            }
            let (start, end) = take_u64(&mut bytes).zip(take_u64(&mut bytes)).ok_or(CUT_SHORT)?;
            let (keys, len) = Keys::decode(bytes)?;
            if start > end || end > len {
                return Err("its range is not within its memory");
            }
            Ok(Self { keys: keys.into(), range: start..end })
        };
        parse().map_err(|cause| {
            Error::new(ErrorKind::Protocol, format_args!("cannot decode a descriptor: {cause}"))
        })
    }
}

impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Descriptor").field("range", &self.range).field("access", &self.keys.access).finish()
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Descriptor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_bytes().serialize(serializer)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Descriptor {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_bytes(&Vec::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
