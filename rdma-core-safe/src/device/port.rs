//! A port, with the GID that traffic leaves from.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use super::gid::{self, Gid, GidEntry};
use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use crate::values::{Lid, Mtu};

/// The state of a port's link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_port_state")]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, but no subnet manager has configured it.
    Init,
    /// The subnet manager is configuring it.
    Armed,
    /// It carries traffic.
    Active,
    /// A state that this library does not know.
    Unknown,
}

/// The network that a port is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand.
    InfiniBand,
    /// Ethernet.
    Ethernet,
    /// A link layer that this library does not know.
    Unknown,
}

/// A snapshot of a port, with one of its GIDs selected as the source address.
///
/// [`Context::default_port`](crate::Context::default_port) and [`Context::port`](crate::Context::port)
/// select the best GID: RoCE v2 before v1, routable before link-local, IPv4 before IPv6.
#[derive(Clone, Debug)]
#[doc(alias = "ibv_port_attr", alias = "ibv_query_port")]
pub struct Port {
    device: Arc<str>,
    number: u8,
    state: PortState,
    link_layer: LinkLayer,
    lid: Lid,
    mtu: Mtu,
    max_message_len: u32,
    requires_global_header: bool,
    gids: Arc<[GidEntry]>,
    selected: Option<GidEntry>,
}

impl Port {
    pub(crate) fn from_raw(
        device: Arc<str>,
        number: u8,
        raw: &sys::ibv_port_attr,
        gids: Vec<GidEntry>,
    ) -> Self {
        Self {
            device,
            number,
            state: match raw.state {
                1 => PortState::Down,
                2 => PortState::Init,
                3 => PortState::Armed,
                4 | 5 => PortState::Active,
                _ => PortState::Unknown,
            },
            link_layer: match raw.link_layer {
                // Old drivers leave it unspecified (0), which means InfiniBand.
                0 | 1 => LinkLayer::InfiniBand,
                sys::LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
                _ => LinkLayer::Unknown,
            },
            lid: Lid(raw.lid),
            mtu: Mtu::from_code(raw.active_mtu).unwrap_or(Mtu::MIN),
            max_message_len: raw.max_msg_sz,
            requires_global_header: raw.flags & sys::PORT_GRH_REQUIRED != 0,
            selected: gid::best(gids.iter().copied()),
            gids: gids.into(),
        }
    }

    /// Selects the GID at `index`. The error for an empty slot lists the usable ones.
    pub fn with_gid_index(mut self, index: u8) -> Result<Self> {
        self.selected = self.gids.iter().copied().find(|entry| entry.index == index);
        match self.selected {
            Some(_) => Ok(self),
            None => Err(self.no_gid(format_args!("GID {index} is empty"))),
        }
    }

    /// Selects this GID, by its RoCE v2 entry if it has several.
    pub fn with_gid(mut self, gid: Gid) -> Result<Self> {
        self.selected = gid::best(self.gids.iter().copied().filter(|entry| entry.gid == gid));
        match self.selected {
            Some(_) => Ok(self),
            None => Err(self.no_gid(format_args!("it has no GID {}", gid.to_ip()))),
        }
    }

    /// The port's number on its device, from 1.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// The state of the link.
    pub fn state(&self) -> PortState {
        self.state
    }

    /// The kind of network.
    pub fn link_layer(&self) -> LinkLayer {
        self.link_layer
    }

    /// The local identifier.
    pub fn lid(&self) -> Lid {
        self.lid
    }

    /// The active MTU, which is also the largest datagram.
    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// The largest message on a connection, in bytes.
    pub fn max_message_len(&self) -> usize {
        self.max_message_len as usize
    }

    /// The filled slots of the GID table.
    #[doc(alias = "ibv_query_gid", alias = "ibv_query_gid_table")]
    pub fn gids(&self) -> &[GidEntry] {
        &self.gids
    }

    /// The selected GID; `None` if the table is empty.
    pub fn gid(&self) -> Option<GidEntry> {
        self.selected
    }

    /// The IP address that the selected GID stands for, by which the connection manager reaches this
    /// port. `None` on InfiniBand, where that is the address of an IPoIB interface.
    pub fn ip(&self) -> Option<IpAddr> {
        self.selected.filter(|_| self.link_layer == LinkLayer::Ethernet).map(|entry| entry.gid.to_ip())
    }

    pub(crate) fn device(&self) -> &str {
        &self.device
    }

    pub(crate) fn requires_global_header(&self) -> bool {
        self.requires_global_header || self.link_layer == LinkLayer::Ethernet
    }

    /// The GID to reach `peer` from: the selected one, or the best of `peer`'s IP version.
    pub(crate) fn gid_towards(&self, peer: Gid) -> Option<GidEntry> {
        let same_version = |entry: &GidEntry| entry.gid.to_ip().is_ipv4() == peer.to_ip().is_ipv4();
        self.selected
            .filter(same_version)
            .or_else(|| gid::best(self.gids.iter().copied().filter(same_version)))
    }

    pub(crate) fn no_gid(&self, cause: fmt::Arguments<'_>) -> Error {
        let usable: Vec<_> =
            self.gids.iter().map(|entry| format!("{} ({})", entry.index, entry.gid.to_ip())).collect();
        let usable = match usable.is_empty() {
            true => "none; give its network interface an IP address".into(),
            false => usable.join(", "),
        };
        Error::new(ErrorKind::InvalidInput, format_args!("cannot use {self}: {cause}; usable: {usable}"))
    }
}

/// Writes "rxe0 port 1".
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.device, self.number)
    }
}
