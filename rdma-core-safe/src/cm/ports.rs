//! The IP addresses by which the connection manager knows a port.

use std::net::IpAddr;

use super::channel::EventChannel;
use super::id::{Id, Service};
use crate::device::{Gid, Port, interfaces};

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
            let is_here = id.place()? == (self.listed_name, self.number());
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
