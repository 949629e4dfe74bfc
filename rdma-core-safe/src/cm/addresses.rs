//! The IP addresses by which the connection manager knows ports, and what goes wrong with them.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use nix::errno::Errno;

use super::channel::EventChannel;
use super::id::{Id, Service};
use crate::device::{Context, Gid, Port, device_names, interfaces};
use crate::error::{Error, ErrorKind, Result};

impl Port {
    /// The IP address by which the connection manager reaches this port, if it has one.
    ///
    /// On RoCE it is the one that the selected GID stands for. On InfiniBand and iWARP it is the first
    /// of [`ips`](Self::ips), so finding it takes some system calls.
    pub fn ip(&self) -> Option<IpAddr> {
        if self.is_roce() { self.gid().map(|entry| entry.gid.to_ip()) } else { self.ips().first().copied() }
    }

    /// All of this network namespace's IP addresses on the port, the best first.
    ///
    /// On InfiniBand they are those of its IPoIB interfaces, in any partition.
    pub fn ips(&self) -> Vec<IpAddr> {
        if !self.is_roce() {
            return self.bindable_addresses();
        }
        let mut entries = Vec::from_iter(self.gids().iter().filter(|entry| !entry.is_foreign));
        entries.sort_by_key(|&entry| (self.gid() != Some(*entry), entry.rank()));
        let mut addresses = Vec::new();
        // An address has an entry for each version of RoCE.
        for address in entries.iter().map(|entry| entry.gid.to_ip()) {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        addresses
    }

    /// A GID says nothing of them, so the connection manager is asked about each local address.
    fn bindable_addresses(&self) -> Vec<IpAddr> {
        let Ok(channel) = EventChannel::new() else { return Vec::new() };
        let partition = |address: IpAddr| {
            let id = Id::new(&channel, Service::Connection).ok()?;
            id.bind_quietly((address, 0).into()).ok()?;
            let is_here = id.device_name()? == self.device() && id.port_number() == self.number();
            id.partition_index().ok().filter(|_| is_here)
        };
        let local = interfaces::addresses().into_iter().map(|(address, _)| address);
        let found =
            local.filter(|address| !address.is_loopback()).filter_map(|ip| Some((partition(ip)?, ip)));
        let mut found = Vec::from_iter(found);
        found.sort_by_key(|&(partition, ip)| (Gid::from(ip).is_link_local(), partition, ip.is_ipv6()));
        found.into_iter().map(|(_, address)| address).collect()
    }
}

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
    let addresses = contexts.filter_map(|context| context.default_port().ok()?.ips().first().copied());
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
