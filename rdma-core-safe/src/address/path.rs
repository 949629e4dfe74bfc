//! The route to a port, and its translation to an address vector.

use std::hash::{Hash, Hasher};

use super::header::RoutingHeader;
use crate::device::{Context, Gid, GidEntry, GidKind, LinkLayer, Port, Qos};
use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use crate::values::{FlowLabel, Lid, ServiceLevel};

/// The route to a remote port.
///
/// Within an InfiniBand subnet the LID addresses the port. On RoCE, across subnets, and on ports
/// that demand it, the GID does.
///
/// A class or a service level of 0 stands for [its default](Qos), unless [`with_qos`](Self::with_qos) has set it.
///
/// The path of a datagram's [sender](crate::Completion::sender) has the datagram's class, and remembers which of our addresses
/// it came to, so that an answer leaves from that one. Comparisons and serde see only the public fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[doc(alias = "ibv_ah_attr")]
#[non_exhaustive]
pub struct Path {
    /// The remote port's local identifier.
    pub lid: Lid,
    /// The remote port's global identifier; all zeros if there is none.
    pub gid: Gid,
    /// The service level.
    pub service_level: ServiceLevel,
    /// The traffic class, which is the DSCP and ECN byte on RoCE v2.
    pub traffic_class: u8,
    /// The most routers to cross. The default is 64. On RoCE, Linux uses its route's instead.
    pub hop_limit: u8,
    /// The flow label. The default is 0.
    pub flow_label: FlowLabel,
    #[cfg_attr(feature = "serde", serde(skip))]
    local: Local,
}

/// What means something only in this process.
#[derive(Clone, Copy, Debug, Default, Eq)]
struct Local {
    /// The local address that the peer used, and whether it did so by RoCE v2.
    asked: Option<(Gid, bool)>,
    /// Which of our port's LIDs it used.
    path_bits: u8,
    /// Whether the class was set, so that even 0 is meant.
    has_class: bool,
    has_level: bool,
}

impl PartialEq for Local {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Hash for Local {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl Path {
    /// The default route to a port.
    pub fn new(lid: Lid, gid: Gid) -> Self {
        Self {
            lid,
            gid,
            service_level: ServiceLevel(0),
            traffic_class: 0,
            hop_limit: 64,
            flow_label: FlowLabel(0),
            local: Local::default(),
        }
    }

    /// Sets the class, the service level and the flow label, where `qos` has a value.
    #[must_use]
    pub fn with_qos(mut self, qos: Qos) -> Self {
        self.traffic_class = qos.class.unwrap_or(self.traffic_class);
        self.service_level = qos.service_level.unwrap_or(self.service_level);
        self.flow_label = qos.flow_label.unwrap_or(self.flow_label);
        self.local.has_class |= qos.class.is_some();
        self.local.has_level |= qos.service_level.is_some();
        self
    }

    /// The same path, with nothing left to a default.
    pub(crate) fn exactly(self) -> Self {
        Self { local: Local { has_class: true, has_level: true, ..self.local }, ..self }
    }

    /// Fills in the defaults for leaving from `port`.
    pub(crate) fn completed(self, context: &Context, port: &Port) -> Result<Self> {
        let set = Qos {
            class: Some(self.traffic_class).filter(|&class| class != 0 || self.local.has_class),
            service_level: Some(self.service_level).filter(|level| level.0 != 0 || self.local.has_level),
            flow_label: None,
        };
        Ok(self.with_qos(context.complete_qos(port, set)?))
    }

    /// The way back to the sender of a datagram, which came to the LID with these `path_bits`.
    pub(crate) fn back(lid: Lid, path_bits: u8, header: Option<RoutingHeader>) -> Self {
        let mut path = Self::new(lid, Gid::default());
        path.local.path_bits = path_bits;
        let Some(header) = header else { return path };
        path.gid = header.source;
        path.local.asked = Some((header.destination, header.is_over_udp));
        // A switch's mark of congestion was about the way here, so it becomes the mark that only allows one.
        let class = if header.class & 3 == 3 { header.class - 1 } else { header.class };
        path.with_qos(Qos { class: Some(class), service_level: None, flow_label: Some(header.flow_label) })
    }

    /// The entry of `port`'s table that the peer sent to. A group's address is in no table.
    pub(super) fn asked_entry(&self, port: &Port) -> Option<GidEntry> {
        let asked = self.local.asked?;
        let fitting = port.gids().iter().filter(|entry| (entry.gid, entry.kind == GidKind::RoceV2) == asked);
        fitting.copied().min_by_key(GidEntry::rank)
    }

    pub(crate) fn from_raw(raw: &sys::ibv_ah_attr) -> Self {
        let mut path = Self::new(Lid(raw.dlid), Gid::default());
        path.service_level = ServiceLevel(raw.sl & 15);
        path.local.path_bits = raw.src_path_bits;
        if raw.is_global != 0 {
            path.gid = Gid::from_raw(raw.grh.dgid);
            path.traffic_class = raw.grh.traffic_class;
            path.hop_limit = raw.grh.hop_limit;
            path.flow_label = FlowLabel(raw.grh.flow_label & 0xf_ffff);
        }
        path
    }

    /// Gives an address vector its class, its service level and its flow label.
    pub(crate) fn write_qos(&self, raw: &mut sys::ibv_ah_attr) {
        raw.sl = self.service_level.0;
        raw.grh.traffic_class = self.traffic_class;
        raw.grh.flow_label = self.flow_label.0;
    }

    /// The address vector for leaving `port` from its selected GID.
    pub(crate) fn to_raw(self, port: &Port) -> Result<sys::ibv_ah_attr> {
        let source = port.gid();
        let mut raw: sys::ibv_ah_attr = sys::zeroed();
        raw.port_num = port.number();
        raw.dlid = self.lid.0;
        raw.src_path_bits = self.local.path_bits;
        self.write_qos(&mut raw);

        // This covers multicast too, whose GIDs have a prefix of their own.
        let elsewhere = source.is_some_and(|source| source.gid.0[..8] != self.gid.0[..8]);
        if !port.requires_global_header() && (self.gid.is_unspecified() || !elsewhere) {
            return match self.lid {
                Lid(0) => {
                    Err(unaddressable(port, "LID", "check that its port is active, and is InfiniBand too"))
                }
                _ => Ok(raw),
            };
        }
        if self.gid.is_unspecified() {
            return Err(unaddressable(port, "GID", "rdma-core's tools need `-g` to send one"));
        }
        let same_version = |source: &GidEntry| source.gid.to_ip().is_ipv4() == self.gid.to_ip().is_ipv4();
        let source = source
            .filter(|source| port.link_layer() != LinkLayer::Ethernet || same_version(source))
            .ok_or_else(|| port.no_gid(format_args!("the selected GID cannot reach {}", self.gid.to_ip())))?;
        raw.is_global = 1;
        raw.grh.dgid = self.gid.to_raw();
        raw.grh.sgid_index = source.index;
        raw.grh.hop_limit = self.hop_limit;
        Ok(raw)
    }
}

fn unaddressable(port: &Port, missing: &str, remedy: &str) -> Error {
    let message = format_args!("cannot address the peer from {port}: it has no {missing}; {remedy}");
    port.error(ErrorKind::InvalidInput, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vector(link_layer: u8, flags: u8, own: &str, lid: u16, peer: &str) -> Result<sys::ibv_ah_attr> {
        let mut raw: sys::ibv_port_attr = sys::zeroed();
        raw.link_layer = link_layer;
        raw.flags = flags;
        let entry = GidEntry::made_up(3, own, GidKind::InfiniBand);
        let port = Port::from_raw("made-up".into(), 1, &raw, vec![entry]);
        Path::new(Lid(lid), peer.parse().unwrap()).to_raw(&port)
    }

    #[test]
    fn infiniband_with_link_local_gids_is_addressed_by_lid() {
        for peer in ["fe80::2", "::"] {
            let raw = vector(1, 0, "fe80::1", 7, peer).unwrap();
            assert_eq!((raw.is_global, raw.dlid), (0, 7));
        }
        assert!(vector(1, 0, "fe80::1", 0, "fe80::2").is_err());
    }

    #[test]
    fn a_required_header_another_subnet_and_multicast_are_addressed_globally() {
        for (flags, peer) in [(sys::PORT_GRH_REQUIRED, "fe80::2"), (0, "fec0::2"), (0, "ff12::1")] {
            let raw = vector(1, flags, "fe80::1", 7, peer).unwrap();
            assert_eq!((raw.is_global, raw.grh.sgid_index, raw.dlid), (1, 3, 7));
        }
    }

    #[test]
    fn an_answer_leaves_from_the_lid_that_was_asked_and_carries_no_mark_of_congestion() {
        let mut raw: sys::ibv_port_attr = sys::zeroed();
        raw.link_layer = 1;
        let port = Port::from_raw("made-up".into(), 1, &raw, Vec::new());
        assert_eq!(Path::back(Lid(7), 5, None).to_raw(&port).unwrap().src_path_bits, 5);
        let mut header = [0; 40];
        header[20..22].copy_from_slice(&[0x45, 104 | 3]);
        assert_eq!(Path::back(Lid(0), 0, Some(RoutingHeader::parse(&header))).traffic_class, 104 | 2);
    }

    #[test]
    fn roce_needs_a_gid_of_the_same_ip_version() {
        let message = |peer| vector(2, 0, "192.0.2.1", 0, peer).err().unwrap().to_string();
        assert!(message("::").contains("-g"));
        assert!(message("fe80::2").contains("usable: 3 (192.0.2.1)"));
    }
}
