//! Choosing both ends' addresses, where the program has not spelt them out.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rdma_core_safe::cm::Service;
use rdma_core_safe::internal::ErrorExt;
use rdma_core_safe::{Error, ErrorKind, Gid, Result};

use super::link::Link;
use crate::events::is_link_local;
use crate::resources::ResourceOptions;
use crate::slow::Runner;
use crate::time::Deadline;

/// Where a connection or a lookup starts from.
pub(crate) struct Origin<'a> {
    pub(crate) resources: &'a ResourceOptions,
    pub(crate) source: Option<IpAddr>,
}

impl Origin<'_> {
    /// A link whose address is resolved, on the device of the resources if they name one.
    pub(crate) async fn resolve(
        &self,
        service: Service,
        peer: SocketAddr,
        deadline: Deadline,
    ) -> Result<Arc<Link>> {
        let peer = self.spell_out(peer).await?;
        let resolve_from = |source| Link::resolved(service, source, peer, deadline);
        let Some(device) = self.resources.device().filter(|_| self.source.is_none()) else {
            return resolve_from(self.source).await;
        };
        // The routing table knows best which of a device's addresses reaches the peer. But it may choose another device.
        let routed = Link::resolved(service, None, peer, deadline.share(2)).await;
        let resolved = match &routed {
            Ok(link) if link.device().is_some_and(|name| self.resources.is_on(name)) => routed,
            _ => {
                // Of a device that exists, this fails with `NoDevice` only if its ports are down.
                let own = match self.own_addresses().await {
                    Err(error) if error.kind() == ErrorKind::NoDevice && error.device().is_some() => {
                        Vec::new()
                    }
                    own => own?,
                };
                match nearest(own, peer.ip()) {
                    Some(source) => resolve_from(Some(source)).await,
                    None => routed.and_then(|_| {
                        let message = format_args!(
                            "cannot reach {peer} from {device}: its port is down, or has no address of that IP version"
                        );
                        Err(Error::new(ErrorKind::AddressNotAvailable, message))
                    }),
                }
            }
        };
        resolved
            .map_err(|error| if error.device().is_none() { error.with_device_named(device) } else { error })
    }

    async fn own_addresses(&self) -> Result<Vec<IpAddr>> {
        let resources = self.resources.clone();
        Runner::Background.run(move || resources.addresses()).await
    }

    /// Loopback and wildcard addresses mean this machine, which RDMA reaches only by a device's address.
    async fn spell_out(&self, peer: SocketAddr) -> Result<SocketAddr> {
        let ip = peer.ip().to_canonical();
        if !ip.is_loopback() && !ip.is_unspecified() {
            return Ok(peer);
        }
        let own = match self.source.filter(|source| !source.is_unspecified()) {
            Some(source) => vec![source],
            None => self.own_addresses().await?,
        };
        let own = own.into_iter().min_by_key(|own| (is_link_local(*own), own.is_ipv4() != ip.is_ipv4()));
        own.map(|own| SocketAddr::new(own, peer.port())).ok_or_else(|| {
            let message =
                format_args!("cannot reach {peer}: the RDMA interface has no IP address; give it one");
            Error::new(ErrorKind::AddressNotAvailable, message)
        })
    }
}

/// The first of `own` that has the IP version of `peer`, and the longest prefix in common with it.
pub(crate) fn nearest(own: Vec<IpAddr>, peer: IpAddr) -> Option<IpAddr> {
    let peer = peer.to_canonical();
    let bits = |address| u128::from_be_bytes(Gid::from(address).0);
    let fitting = own.into_iter().filter(|own| own.is_ipv4() == peer.is_ipv4());
    fitting.min_by_key(|&own| {
        // A group's address says nothing of a subnet.
        let difference = if peer.is_multicast() { 0 } else { bits(own) ^ bits(peer) };
        (is_link_local(own) != is_link_local(peer), difference.checked_ilog2())
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_source_is_in_the_subnet_and_scope_of_the_peer() {
        let own = ["192.0.2.1", "198.51.100.1", "fe80::1", "2001:db8::1"].map(|text| text.parse().unwrap());
        let nearest = |peer: &str| super::nearest(own.into(), peer.parse().unwrap()).unwrap().to_string();
        assert_eq!(nearest("198.51.100.9"), "198.51.100.1");
        assert_eq!(nearest("::ffff:192.0.2.9"), "192.0.2.1");
        assert_eq!(nearest("239.1.1.1"), "192.0.2.1");
        assert_eq!(nearest("fd00::9"), "2001:db8::1");
        assert_eq!(nearest("fe80::9"), "fe80::1");
    }
}
