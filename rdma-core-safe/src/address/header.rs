//! The routing header in front of every received datagram.

use std::net::{IpAddr, Ipv4Addr};

use crate::device::Gid;
use crate::values::FlowLabel;

pub(crate) const LEN: usize = 40;

/// The next-header values that follow an IPv6-style header: UDP on RoCE v2, and otherwise the transport.
const UDP: u8 = 17;
const TRANSPORT: u8 = 0x1b;

/// What a datagram's header says of its way.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct RoutingHeader {
    pub(crate) source: Gid,
    pub(crate) destination: Gid,
    /// Whether it came by RoCE v2, and not by RoCE v1 or InfiniBand.
    pub(crate) is_over_udp: bool,
    pub(crate) class: u8,
    /// It is 0 over IPv4.
    pub(crate) flow_label: FlowLabel,
}

impl RoutingHeader {
    /// Reads an IPv6-style header, or 20 undefined bytes and an IPv4 header.
    ///
    /// Two IPv6 addresses can spell a whole IPv4 header, checksum and all, so the first 20 bytes decide.
    /// Where a device leaves those alone, the first is the 0 that was put there as the receive was posted.
    pub(crate) fn parse(bytes: &[u8; LEN]) -> Self {
        let is_long = bytes[0] >> 4 == 6 && matches!(bytes[6], UDP | TRANSPORT);
        if bytes[20] == 0x45 && !is_long {
            let gid =
                |at: usize| IpAddr::V4(Ipv4Addr::from(std::array::from_fn(|index| bytes[at + index]))).into();
            return Self {
                source: gid(32),
                destination: gid(36),
                is_over_udp: true,
                class: bytes[21],
                flow_label: FlowLabel(0),
            };
        }
        let gid = |at: usize| Gid(std::array::from_fn(|index| bytes[at + index]));
        let first = u32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
        Self {
            source: gid(8),
            destination: gid(24),
            is_over_udp: bytes[6] == UDP,
            class: (first >> 20) as u8,
            flow_label: FlowLabel(first & 0xf_ffff),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipv4_is_recognised_behind_leftovers_that_look_like_ipv6() {
        let mut header = [0x66; LEN];
        header[20..].copy_from_slice(&[
            0x45, 106, 0, 60, 0, 0, 0x40, 0, 64, 17, 0xb6, 0xa8, 192, 0, 2, 7, 192, 0, 2, 1,
        ]);
        let source = "192.0.2.7".parse().unwrap();
        let destination = "192.0.2.1".parse().unwrap();
        assert_eq!(
            RoutingHeader::parse(&header),
            RoutingHeader { source, destination, is_over_udp: true, class: 106, flow_label: FlowLabel(0) }
        );
    }

    #[test]
    fn ipv6_addresses_that_spell_an_ipv4_header_stay_ipv6() {
        for (text, next) in
            [("2001:db8::4500:1", UDP), ("2001:db8::4500:2423", UDP), ("fe80::4500:1", TRANSPORT)]
        {
            let gid: Gid = text.parse().unwrap();
            let mut header = [0; LEN];
            header[..4].copy_from_slice(&[0x66, 0xa1, 0x23, 0x45]);
            header[6] = next;
            header[8..].copy_from_slice([gid.0; 2].as_flattened());
            assert_eq!(
                RoutingHeader::parse(&header),
                RoutingHeader {
                    source: gid,
                    destination: gid,
                    is_over_udp: next == UDP,
                    class: 0x6a,
                    flow_label: FlowLabel(0x1_2345)
                }
            );
        }
    }
}
