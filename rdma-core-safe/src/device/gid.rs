//! Global identifiers, and the choice of the best one.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use crate::error::{Error, ErrorKind};
use crate::sys;

/// A port's global address. On RoCE v2 it is an IP address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias = "ibv_gid")]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The GID as an IP address: IPv4 if it is an IPv4-mapped one.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// Whether it is all zeros, which means "none".
    pub fn is_unspecified(self) -> bool {
        self == Self::default()
    }

    pub(crate) fn is_link_local(self) -> bool {
        match self.to_ip() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }

    pub(crate) fn from_raw(raw: sys::ibv_gid) -> Self {
        // SAFETY: both members of the union are 16 plain bytes.
        Self(unsafe { raw.raw })
    }

    pub(crate) fn to_raw(self) -> sys::ibv_gid {
        sys::ibv_gid { raw: self.0 }
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        Self(match address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        })
    }
}

impl FromStr for Gid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        text.parse::<IpAddr>().map(Self::from).map_err(|_| {
            let message = format_args!("{text:?} is not a GID; write it as an IPv4 or IPv6 address");
            Error::new(ErrorKind::InvalidInput, message)
        })
    }
}

/// Writes it as an IPv6 address, as rdma-core's tools do.
impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The protocol that a GID selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_gid_type")]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE v1, which cannot cross routers.
    RoceV1,
    /// RoCE v2, over UDP.
    RoceV2,
    /// A kind that this library does not know.
    Unknown,
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
            Self::Unknown => "unknown",
        })
    }
}

/// A filled slot of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_gid_entry")]
#[non_exhaustive]
pub struct GidEntry {
    /// The slot's index.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// The protocol.
    pub kind: GidKind,
    /// The index of its network interface, in that interface's own namespace; 0 on InfiniBand.
    pub(crate) interface: u32,
    /// Whether the address belongs to another network namespace. The table lists those of all.
    pub(crate) is_foreign: bool,
}

impl GidEntry {
    /// `None` for an empty slot, or one whose index an address vector cannot hold.
    pub(super) fn from_raw(raw: &sys::ibv_gid_entry) -> Option<Self> {
        let kind = match raw.gid_type {
            0 => GidKind::InfiniBand,
            1 => GidKind::RoceV1,
            2 => GidKind::RoceV2,
            _ => GidKind::Unknown,
        };
        let index = raw.gid_index.try_into().ok()?;
        let gid = Gid::from_raw(raw.gid);
        let entry = Self { index, gid, kind, interface: raw.ndev_ifindex, is_foreign: false };
        (!gid.is_unspecified()).then_some(entry)
    }

    /// Whether both stand for one address, whichever slot the kernel has given it.
    pub(crate) fn is_same_address(&self, other: &Self) -> bool {
        (self.gid, self.kind, self.interface) == (other.gid, other.kind, other.interface)
    }

    /// Sorts our own namespace's first, then RoCE v2, then routable addresses, then IPv4.
    pub(crate) fn rank(&self) -> (bool, bool, bool, bool, u8) {
        let Self { gid, index, is_foreign, .. } = *self;
        match self.kind {
            GidKind::InfiniBand => (false, false, false, false, index),
            kind => (is_foreign, kind != GidKind::RoceV2, gid.is_link_local(), gid.to_ip().is_ipv6(), index),
        }
    }

    #[cfg(test)]
    pub(crate) fn made_up(index: u8, gid: &str, kind: GidKind) -> Self {
        Self { index, gid: gid.parse().unwrap(), kind, interface: 0, is_foreign: false }
    }
}

pub(super) fn best(entries: impl Iterator<Item = GidEntry>) -> Option<GidEntry> {
    entries.min_by_key(GidEntry::rank)
}

#[cfg(test)]
mod tests {
    use super::GidKind::*;
    use super::*;

    fn choose(table: &[(u8, &str, GidKind)]) -> Option<u8> {
        let entries = table.iter().map(|&(index, gid, kind)| GidEntry::made_up(index, gid, kind));
        best(entries).map(|entry| entry.index)
    }

    #[test]
    fn the_routable_v2_entry_is_chosen_across_gaps() {
        let table = [
            (0, "fe80::1", RoceV1),
            (1, "fe80::1", RoceV2),
            (3, "2001:db8::1", RoceV2),
            (4, "192.0.2.1", RoceV1),
            (7, "192.0.2.1", RoceV2),
        ];
        assert_eq!(choose(&table), Some(7));
        assert_eq!(choose(&table[..4]), Some(3));
        assert_eq!(choose(&table[..2]), Some(1));
        assert_eq!(choose(&[]), None);
    }

    #[test]
    fn link_local_gids_are_accepted_on_infiniband() {
        assert_eq!(choose(&[(0, "fe80::1", InfiniBand), (1, "fec0::2", InfiniBand)]), Some(0));
    }
}
