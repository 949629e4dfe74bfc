//! The routing header in front of every received datagram.

use std::net::{IpAddr, Ipv4Addr};

use crate::device::Gid;

pub(crate) const LEN: usize = 40;

/// The sender's GID.
///
/// The header is an IPv6-style one, or 20 undefined bytes and an IPv4 header. As those bytes may
/// look like the former, the IPv4 checksum decides in that case.
pub(crate) fn source(header: &[u8; LEN]) -> Gid {
    let ipv4 = &header[20..];
    let sum: u32 = ipv4.chunks(2).map(|pair| u32::from(u16::from_be_bytes([pair[0], pair[1]]))).sum();
    if ipv4[0] == 0x45 && (header[0] >> 4 != 6 || sum.is_multiple_of(0xffff)) {
        IpAddr::V4(Ipv4Addr::new(ipv4[12], ipv4[13], ipv4[14], ipv4[15])).into()
    } else {
        Gid(std::array::from_fn(|index| header[8 + index]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipv4_is_recognised_behind_leftovers_that_look_like_ipv6() {
        let mut header = [0x66; LEN];
        header[20..].copy_from_slice(&[
            0x45, 0, 0, 60, 0, 0, 0x40, 0, 64, 17, 0xb6, 0xa8, 192, 0, 2, 7, 192, 0, 2, 1,
        ]);
        assert_eq!(source(&header), "192.0.2.7".parse().unwrap());
    }

    #[test]
    fn an_ipv6_source_that_looks_like_an_ipv4_header_stays_ipv6() {
        let gid: Gid = "2001:db8::4500:1".parse().unwrap();
        let mut header = [0; LEN];
        header[0] = 0x60;
        header[8..24].copy_from_slice(&gid.0);
        assert_eq!(source(&header), gid);
    }
}
