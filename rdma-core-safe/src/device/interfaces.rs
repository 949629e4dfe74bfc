//! The IP addresses of this network namespace.

use std::net::IpAddr;

use nix::ifaddrs::getifaddrs;
use nix::net::if_::if_nametoindex;

/// Each address with the index of its interface. It is empty if the system will not tell.
pub(crate) fn addresses() -> Vec<(IpAddr, u32)> {
    #[cfg(feature = "sim")]
    if crate::sys::is_simulated() {
        return crate::sys::sim::current_host().map(|host| host.addresses()).unwrap_or_default();
    }
    let each = getifaddrs().into_iter().flatten().filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
        let ip = v4.or_else(|| Some(IpAddr::V6(address.as_sockaddr_in6()?.ip())))?;
        Some((ip, if_nametoindex(entry.interface_name.as_str()).ok()?))
    });
    each.collect()
}

/// The index of the interface that has this address.
pub(crate) fn owner(address: IpAddr) -> Option<u32> {
    addresses().into_iter().find(|&(ip, _)| ip == address).map(|(_, interface)| interface)
}
