//! Steps of the connection manager.

use std::net::{IpAddr, SocketAddr};

use rdma_core_safe::cm::*;

use rdma_core_safe::Access;

use super::{End, PATIENCE};

/// Takes a client and a server from RESET to RTS, and returns their ids, which keep them connected.
pub fn join(address: IpAddr, a: &End, b: &End) -> [Id; 2] {
    let start = |id: &Id, end: &End| end.modify(id.reset_to_init(end.domain().context(), Access::REMOTE)?);
    let finish =
        |id: &Id, end: &End| end.modify(id.init_to_rtr()?).and_then(|()| end.modify(id.rtr_to_rts()?));
    let server = Side::listening(Service::Connection, address);
    let client = Side::new(Service::Connection).towards(server.address());
    start(&client.id, a).and_then(|()| client.id.connect(&Parameters::new(a))).unwrap();
    let (id, _) = server.request();
    start(&id, b).and_then(|()| finish(&id, b)).and_then(|()| id.accept(&Parameters::new(b))).unwrap();
    assert!(matches!(client.next(), EventKind::ConnectResponse(_)));
    finish(&client.id, a).and_then(|()| client.id.establish()).unwrap();
    assert!(matches!(server.next(), EventKind::Established));
    [client.id, id]
}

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
