//! A port, with the GID that traffic leaves from.

use std::fmt;
use std::sync::Arc;

use super::gid::{self, Gid, GidEntry};
use crate::error::{DeviceName, Error, ErrorKind, Result};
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
/// select the best GID: this network namespace's before another's, RoCE v2 before v1, routable before
/// link-local, IPv4 before IPv6.
///
/// What is selected is the address, not its slot in the table. A queue pair or a destination that is
/// given an old snapshot looks the address up again, and fails if the port no longer has it.
#[derive(Clone, Debug)]
#[doc(alias = "ibv_port_attr", alias = "ibv_query_port")]
pub struct Port {
    device: Arc<str>,
    /// See [`names::listed`](super::names::listed).
    pub(crate) listed_name: DeviceName,
    number: u8,
    state: PortState,
    pub(super) link_layer: LinkLayer,
    lid: Lid,
    mtu: Mtu,
    max_message_len: u32,
    requires_global_header: bool,
    gids: Arc<[GidEntry]>,
    selected: Option<GidEntry>,
    /// The place in the port's P_Key table of the partition that queue pairs join by default.
    pub(crate) partition_index: u16,
    /// Whether it is an iWARP device's. Its only GID then stands for no IP address.
    pub(super) is_iwarp: bool,
}

impl Port {
    pub(crate) fn from_raw(
        device: Arc<str>,
        number: u8,
        raw: &sys::ibv_port_attr,
        gids: Vec<GidEntry>,
    ) -> Self {
        Self {
            listed_name: DeviceName::NONE,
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
            // mana leaves it at 0. The specification allows no more than this.
            max_message_len: if raw.max_msg_sz == 0 { 1 << 31 } else { raw.max_msg_sz },
            requires_global_header: raw.flags & sys::PORT_GRH_REQUIRED != 0,
            selected: gid::best(gids.iter().copied()),
            gids: gids.into(),
            partition_index: 0,
            is_iwarp: false,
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
        if self.select(gid, None) {
            Ok(self)
        } else {
            Err(self.no_gid(format_args!("it has no GID {}", gid.to_ip())))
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

    /// The name of its device.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// Whether its GIDs are IP addresses.
    pub(crate) fn is_roce(&self) -> bool {
        self.link_layer == LinkLayer::Ethernet && !self.is_iwarp
    }

    pub(crate) fn requires_global_header(&self) -> bool {
        self.requires_global_header || self.link_layer == LinkLayer::Ethernet
    }

    /// Selects `gid` on this interface, or on any if none is given, and tells whether the port has it.
    pub(crate) fn select(&mut self, gid: Gid, interface: Option<u32>) -> bool {
        let fits =
            |entry: &GidEntry| entry.gid == gid && interface.is_none_or(|index| index == entry.interface);
        gid::best(self.gids.iter().copied().filter(fits)).map(|entry| self.selected = Some(entry)).is_some()
    }

    /// Takes over the choices that were made in an earlier snapshot. If its address is gone, none is
    /// selected.
    pub(super) fn with_choices_of(mut self, earlier: &Self) -> Self {
        self.partition_index = earlier.partition_index;
        if let Some(chosen) = earlier.selected {
            // The interface's index need not match, because an interface that is deleted and made again has another.
            let alike = self.gids.iter().filter(|entry| (entry.gid, entry.kind) == (chosen.gid, chosen.kind));
            self.selected =
                alike.min_by_key(|entry| (!entry.is_same_address(&chosen), entry.is_foreign)).copied();
        }
        self
    }

    /// The GID to reach `peer` from: the selected one, or the best of `peer`'s IP version and scope.
    pub(crate) fn gid_towards(&self, peer: Gid) -> Option<GidEntry> {
        let same_version = |entry: &GidEntry| entry.gid.to_ip().is_ipv4() == peer.to_ip().is_ipv4();
        self.selected.filter(same_version).or_else(|| {
            let fitting = self.gids.iter().copied().filter(same_version);
            fitting.min_by_key(|entry| (entry.gid.is_link_local() != peer.is_link_local(), entry.rank()))
        })
    }

    pub(crate) fn leaving_from(self, selected: Option<GidEntry>) -> Self {
        Self { selected, ..self }
    }

    pub(crate) fn has_lost_address_of(&self, earlier: &Self) -> bool {
        self.selected.is_none() && earlier.selected.is_some()
    }

    /// The error for a selected address that is gone.
    #[cold]
    pub(crate) fn lost_address(&self) -> Error {
        let address = self.selected.map(|entry| entry.gid).unwrap_or_default().to_ip();
        let message =
            format_args!("{self} no longer has the address {address}; restore it, or choose another");
        self.error(ErrorKind::AddressNotAvailable, message)
    }

    pub(crate) fn error(&self, kind: ErrorKind, message: fmt::Arguments<'_>) -> Error {
        Error::new(kind, message).with_device_named(&self.device)
    }

    pub(crate) fn no_gid(&self, cause: fmt::Arguments<'_>) -> Error {
        let usable: Vec<_> =
            self.gids.iter().map(|entry| format!("{} ({})", entry.index, entry.gid.to_ip())).collect();
        let usable = match usable.is_empty() {
            true => "none; give its network interface an IP address".into(),
            false => usable.join(", "),
        };
        self.error(ErrorKind::InvalidInput, format_args!("cannot use {self}: {cause}; usable: {usable}"))
    }
}

/// Writes "rxe0 port 1".
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.device, self.number)
    }
}
