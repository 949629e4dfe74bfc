//! Two ends on one port, joined in whichever way its device allows.

use std::net::IpAddr;

use futures::try_join;
use rdma_async::{Connection, Listener, Options, Resources};
use rdma_core_safe::cm::{EventChannel, EventKind, Id, Parameters, Service};
use rdma_core_safe::state::Any;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Access, Error, ErrorKind, Port, QueuePair, Result};

pub(super) fn address(port: &Port) -> Result<IpAddr> {
    // A RoCE port has a link-local GID even when its interface has no address at all.
    let usable = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    port.ip().filter(usable).ok_or(Error::from_static(
        ErrorKind::Unsupported,
        "the port has no IP address, or only a link-local one; give its interface one with `ip address add`",
    ))
}

/// A client and its server, with `options`, which name `resources`. They are joined by hand if they can be, so
/// that a fault of the connection manager fails only its own checks.
pub(super) async fn connections(
    resources: &Resources,
    options: &Options,
) -> Result<(Connection, Connection)> {
    if resources.context().quirks().needs_connection_manager() {
        let ip = address(resources.port())?;
        let listener = Listener::bind_with((ip, 0), options).await?;
        let options = options.clone().source(ip);
        let (near, (far, _)) =
            try_join!(Connection::connect_with(listener.local_addr(), &options), listener.accept())?;
        return Ok((near, far));
    }
    let near: Connection = Connection::unconnected(options)?;
    let far: Connection = Connection::unconnected(options)?;
    near.connect_to(&far.endpoint()?)?;
    far.connect_to(&near.endpoint()?)?;
    Ok((near, far))
}

/// Takes two queue pairs from RESET to RTS through the connection manager. The ids keep them connected.
pub(super) fn join(port: &Port, near: &QueuePair<Rc, Any>, far: &QueuePair<Rc, Any>) -> Result<Vec<Id>> {
    let channel = EventChannel::new()?;
    let context = near.domain().context();
    let ip = address(port)?;
    let listener = Id::new(&channel, Service::Connection)?;
    let client = Id::new(&channel, Service::Connection)?;
    listener.bind((ip, 0).into())?;
    listener.listen(1)?;
    client.resolve_address(Some((ip, 0).into()), listener.local_addr().expect("it is bound"))?;
    let start = |id: &Id, end: &QueuePair<Rc, Any>| end.modify(id.reset_to_init(context, Access::REMOTE)?);
    let finish = |id: &Id, end: &QueuePair<Rc, Any>| {
        end.modify(id.init_to_rtr()?)?;
        end.modify(id.rtr_to_rts()?)
    };
    let mut ids = Vec::new();
    let mut ready = 0;
    while ready < 2 {
        match channel.wait(None)?.map(|event| event.kind) {
            Some(EventKind::AddressResolved) => client.resolve_route()?,
            Some(EventKind::RouteResolved) => {
                start(&client, near).and_then(|()| client.connect(&Parameters::new(near)))?
            }
            Some(EventKind::ConnectRequest { id, .. }) => {
                start(&id, far).and_then(|()| finish(&id, far))?;
                id.accept(&Parameters::new(far))?;
                ids.push(id);
            }
            Some(EventKind::ConnectResponse(_)) => {
                finish(&client, near).and_then(|()| client.establish())?;
                ready += 1;
            }
            Some(EventKind::Established) => ready += 1,
            Some(EventKind::Failed(error)) => return Err(error),
            _ => {}
        }
    }
    ids.push(client);
    Ok(ids)
}
