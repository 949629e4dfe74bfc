//! Choosing the device, the port and the GID of a run.

use rdma_core_safe::{Context, Gid, GidKind, Port, Result};

/// Opens what the options name, and takes the default for the rest.
pub(crate) fn open(
    device: Option<&str>,
    number: Option<u8>,
    gid_index: Option<u8>,
) -> Result<(Context, Port)> {
    let device = device.map_or_else(Context::open, Context::open_named)?;
    let mut port = number.map_or_else(|| device.default_port(), |number| device.port(number))?;
    if let Some(index) = gid_index {
        port = port.with_gid_index(index)?;
    }
    Ok((device, port))
}

/// The index of a GID with the IP version and scope of the peer's, unless the selected one has them.
pub(crate) fn gid_like(port: &Port, peer: Gid) -> Option<u8> {
    let scope = |gid: Gid| (gid.to_ip().is_ipv4(), gid.0[..2] == [0xfe, 0x80]);
    if peer.is_unspecified() || scope(port.gid()?.gid) == scope(peer) {
        return None;
    }
    let mut routable = port.gids().iter().filter(|entry| entry.kind == GidKind::RoceV2);
    routable.find(|entry| scope(entry.gid) == scope(peer)).map(|entry| entry.index)
}
