//! The port that a check runs on.

use std::net::IpAddr;

use rdma_async::{Options, Resources, ResourcesBuilder};
use rdma_core_safe::Result;

use crate::doctor::loopback;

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

    /// The port's address, and options that keep the connection manager on this port.
    pub(super) fn addressed(&self) -> Result<(IpAddr, Options)> {
        let resources = self.resources().open()?;
        let ip = loopback::address(resources.port())?;
        Ok((ip, Options::new().resources(&resources).source(ip)))
    }
}
