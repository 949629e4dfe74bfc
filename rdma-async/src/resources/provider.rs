//! Choosing or opening the resources for each new connection.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rdma_core_safe::{Error, ErrorKind, Result};

use super::{Inner, Resources, ResourcesBuilder};
use crate::events::Watcher;

/// Where connections get their resources.
#[derive(Clone, Debug)]
pub(crate) enum Provider {
    Given(Resources),
    /// One set for each device, opened on demand and closed with its last user.
    OnDemand(ResourcesBuilder, Arc<Mutex<Vec<Weak<Inner>>>>),
}

impl Provider {
    pub(crate) fn on_demand(settings: ResourcesBuilder) -> Self {
        Self::OnDemand(settings, Arc::default())
    }

    /// The device that the program has named, if it has.
    pub(crate) fn device(&self) -> Option<&str> {
        match self {
            Self::Given(resources) => Some(resources.context().name()),
            Self::OnDemand(settings, _) => settings.device.as_deref(),
        }
    }

    /// Resources on `device`, or on the default one.
    pub(crate) fn get(&self, device: Option<&str>) -> Result<Resources> {
        let (settings, opened) = match self {
            Self::Given(resources) => {
                return check_device(resources.context().name(), device).map(|()| resources.clone());
            }
            Self::OnDemand(settings, opened) => (settings, opened),
        };
        settings.device.as_deref().map_or(Ok(()), |chosen| check_device(chosen, device))?;
        // Where no address has decided the device, the resources' own address will be used.
        let (needs_address, device) = (device.is_none(), device.or(settings.device.as_deref()));
        let mut opened = opened.lock();
        opened.retain(|resources| resources.strong_count() != 0);
        let fits = |resources: &Resources| {
            !resources.0.watcher.has_failed()
                && device.is_none_or(|name| resources.context().name().eq_ignore_ascii_case(name))
                && (!needs_address
                    || resources.has_chosen_gid()
                    || resources.context().refresh_port(resources.port()).is_ok())
        };
        if let Some(resources) = opened.iter().filter_map(Weak::upgrade).map(Resources).find(fits) {
            return Ok(resources);
        }
        let resources = ResourcesBuilder { device: device.map(Into::into), ..settings.clone() }
            .open_on(Watcher::shared(device)?)?;
        opened.push(Arc::downgrade(&resources.0));
        Ok(resources)
    }
}

fn check_device(ours: &str, needed: Option<&str>) -> Result<()> {
    match needed {
        Some(needed) if !needed.eq_ignore_ascii_case(ours) => Err(Error::new(
            ErrorKind::InvalidInput,
            format_args!(
                "cannot use resources on {ours}: the address is on {needed}; open that device, or choose a source address"
            ),
        )),
        _ => Ok(()),
    }
}
