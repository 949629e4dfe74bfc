//! Finding the resources and the port of a queue pair that the connection manager does not connect.

use std::net::IpAddr;
use std::sync::Arc;

use rdma_core_safe::cm::Service;
use rdma_core_safe::transport::Transport;
use rdma_core_safe::{LinkLayer, Port, Result};

use super::options::Options;
use crate::cm::Link;
use crate::resources::{Queues, Resources};

/// An address decides them: the one that `bound` has, or the options' source, or for a datagram socket on InfiniBand
/// the port's own, which brings its partition.
pub(super) fn place<T: Transport>(bound: Option<Arc<Link>>, options: &Options) -> Result<(Resources, Port)> {
    let mut link = bound.filter(|link| link.id.device_name().is_some());
    let bind = |address: IpAddr| {
        let link = Link::new(if T::DATAGRAM { Service::Datagram } else { Service::Connection })?;
        link.id.bind((address, 0).into()).map(|()| Some(link).filter(|link| link.id.device_name().is_some()))
    };
    if let (None, Some(source)) = (&link, options.source) {
        link = bind(source)?;
    }
    let device = link.as_ref().and_then(|link| link.id.device_name());
    let resources = options.resources_for::<T>(device.as_deref(), Queues::of_process())?;
    let port = resources.port();
    if T::DATAGRAM
        && link.is_none()
        && port.link_layer() == LinkLayer::InfiniBand
        && !resources.has_chosen_gid()
    {
        link = port.ip().map_or(Ok(None), bind)?;
    }
    let port = link.map_or_else(|| Ok(port.clone()), |link| link.id.port(resources.context()))?;
    Ok((resources, port))
}
