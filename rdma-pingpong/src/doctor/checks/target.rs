//! The port that a check runs on.

use std::net::IpAddr;

use futures::try_join;
use rdma_async::{Connection, Listener, Options, Resources, ResourcesBuilder};
use rdma_core_safe::Result;

use crate::doctor::ports;

#[derive(Debug)]
pub(in crate::doctor) struct Target {
    pub(in crate::doctor) device: String,
    pub(in crate::doctor) port: u8,
}

impl Target {
    pub(super) fn resources(&self) -> ResourcesBuilder {
        Resources::builder().device(&self.device).port(self.port)
    }

    /// The library's defaults, which are what programs get, but on this port.
    pub(super) fn options(&self) -> Result<Options> {
        Ok(Options::new().resources(&self.resources().open()?))
    }

    /// A client and its server on the default resources, with the options that `adjust` makes of the default ones.
    pub(super) async fn pair(&self, adjust: fn(Options) -> Options) -> Result<(Connection, Connection)> {
        let resources = self.resources().open()?;
        connections(&resources, &adjust(Options::new().resources(&resources))).await
    }

    /// The port's address, and options that keep the connection manager on this port.
    pub(super) fn addressed(&self) -> Result<(IpAddr, Options)> {
        let resources = self.resources().open()?;
        let ip = ports::address(resources.port())?;
        Ok((ip, Options::new().resources(&resources).source(ip)))
    }
}

/// A client and its server, with `options`, which name `resources`. They are joined by hand if they can be, so
/// that a fault of the connection manager fails only its own checks.
pub(super) async fn connections(
    resources: &Resources,
    options: &Options,
) -> Result<(Connection, Connection)> {
    if resources.context().quirks().needs_connection_manager() {
        let ip = ports::address(resources.port())?;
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
