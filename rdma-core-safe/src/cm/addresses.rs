//! The form of an IP address that the connection manager needs, and the errors that an address can cause.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use nix::errno::Errno;

use crate::device::{Context, device_names, interfaces};
use crate::error::{Error, ErrorKind, Result};

/// The form that the kernel needs: IPv4 spelt as IPv4, and a link-local address with its interface.
///
/// An interface that was not given is that of the connection's `other` end, or the address's own.
pub(super) fn scoped(address: SocketAddr, other: Option<SocketAddr>) -> SocketAddr {
    match (address, address.ip().to_canonical()) {
        (_, ip @ IpAddr::V4(_)) => SocketAddr::new(ip, address.port()),
        (SocketAddr::V6(mut address), ip)
            if address.ip().is_unicast_link_local() && address.scope_id() == 0 =>
        {
            let given = match other {
                Some(SocketAddr::V6(other)) if other.scope_id() != 0 => Some(other.scope_id()),
                _ => None,
            };
            address.set_scope_id(given.or_else(|| interfaces::owner(ip)).unwrap_or(0));
            address.into()
        }
        _ => address,
    }
}

/// Names the local addresses that do have a device.
pub(super) fn usable_addresses() -> String {
    let contexts =
        device_names().unwrap_or_default().into_iter().filter_map(|name| Context::open_named(&name).ok());
    let first =
        |context: Context| context.active_ports().ok()?.iter().find_map(|port| port.ips().first().copied());
    let addresses = contexts.filter_map(first);
    match addresses.map(|address| address.to_string()).collect::<Vec<_>>().join(" or ") {
        none if none.is_empty() => "give the RDMA interface an IP address, and use that".into(),
        some => format!("this machine's RDMA address is {some}"),
    }
}

pub(super) fn check_not_loopback(address: IpAddr) -> Result<()> {
    if !address.to_canonical().is_loopback() {
        return Ok(());
    }
    let message =
        format!("cannot use {address}: loopback addresses have no RDMA device; {}", usable_addresses());
    Err(Error::new(ErrorKind::AddressNotAvailable, message))
}

/// The kernel says EADDRNOTAVAIL when a wildcard and another address meet on one port.
pub(super) fn in_use(step: fmt::Arguments<'_>) -> Error {
    Error::os(step, Errno::EADDRINUSE)
}

pub(super) fn address_error(step: fmt::Arguments<'_>, errno: Errno) -> Error {
    match errno {
        Errno::ENODEV | Errno::EADDRNOTAVAIL => Error::new(
            ErrorKind::AddressNotAvailable,
            format_args!("cannot {step}: no RDMA device has that local address; {}", usable_addresses()),
        ),
        errno => Error::os(step, errno),
    }
}
