//! Steps of the connection manager.

use std::net::{IpAddr, SocketAddr};

use rdma_core_safe::cm::*;

use super::PATIENCE;

/// An id with a channel of its own.
pub struct Side {
    pub id: Id,
    pub channel: EventChannel,
}

impl Side {
    pub fn new(service: Service) -> Self {
        let channel = EventChannel::new().unwrap();
        Self { id: Id::new(&channel, service).unwrap(), channel }
    }

    pub fn bound(service: Service, address: IpAddr) -> Self {
        let side = Self::new(service);
        side.id.bind((address, 0).into()).unwrap();
        side
    }

    pub fn listening(service: Service, address: IpAddr) -> Self {
        let side = Self::bound(service, address);
        side.id.listen(8).unwrap();
        side
    }

    pub fn address(&self) -> SocketAddr {
        self.id.local_addr().unwrap()
    }

    /// Resolves the address and the route.
    pub fn towards(self, peer: SocketAddr) -> Self {
        self.id.resolve_address(None, peer).unwrap();
        assert!(matches!(self.next(), EventKind::AddressResolved));
        self.id.resolve_route().unwrap();
        assert!(matches!(self.next(), EventKind::RouteResolved));
        self
    }

    #[track_caller]
    pub fn next(&self) -> EventKind {
        self.channel.wait(Some(PATIENCE)).unwrap().expect("no event came").kind
    }

    #[track_caller]
    pub fn request(&self) -> (Id, Offer) {
        match self.next() {
            EventKind::ConnectRequest { id, offer, .. } => (id, offer),
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    pub fn failure(&self) -> rdma_core_safe::Result<()> {
        match self.next() {
            EventKind::Failed(error) => Err(error),
            other => panic!("{other:?}"),
        }
    }
}
