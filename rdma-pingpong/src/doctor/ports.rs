//! Which ports are worth trying, and their addresses.

use std::net::IpAddr;

use rdma_core_safe::{Error, ErrorKind, Port, PortState, Result};

/// A switch's or a representor's port is active too, but has no GID to send from.
pub(super) fn can_send(port: &Port) -> bool {
    port.state() == PortState::Active && !port.gids().is_empty()
}

/// Those that the connection manager can use. A RoCE port has a link-local GID even when its interface has no address at all.
pub(super) fn addresses(port: &Port) -> Vec<IpAddr> {
    let is_usable = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    port.ips().into_iter().filter(is_usable).collect()
}

pub(super) fn address(port: &Port) -> Result<IpAddr> {
    addresses(port).first().copied().ok_or(Error::from_static(
        ErrorKind::Unsupported,
        "the port has no IP address, or only a link-local one; give its interface one with `ip address add`",
    ))
}
