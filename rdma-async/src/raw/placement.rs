//! Finding the resources and the port of a queue pair that the connection manager does not connect.

use std::sync::Arc;

use rdma_core_safe::cm::Service;
use rdma_core_safe::transport::Transport;
use rdma_core_safe::{LinkLayer, Port, Result};

use super::options::Options;
use crate::cm::Link;
use crate::resources::{QueueCache, Resources};

/// An address decides them: the one that `bound` has, or the options' source, or for a datagram socket on InfiniBand
/// the port's own, which brings its partition.
pub(super) fn place<T: Transport>(bound: Option<Arc<Link>>, options: &Options) -> Result<(Resources, Port)> {
    let mut link = bound.filter(|link| link.device().is_some());
    let service = if T::DATAGRAM { Service::Datagram } else { Service::Connection };
    let bind = |address| Link::bound(service, address);
    if let (None, Some(source)) = (&link, options.source) {
        link = bind(source)?;
    }
    let device = link.as_ref().and_then(|link| link.device());
    let resources = options.resources_for::<T>(device, QueueCache::of_process())?;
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
