//! Choosing a device and a port for a program that names none, and saying why there is none to choose.

use std::path::Path;

use crate::device::{Context, Gid, Port, PortState, SetupProblem, check_any_device, device_names};
use crate::error::{ErrorKind, Result};
use crate::sys;

impl Context {
    /// Opens the first device that has an active port with a routable IP address. Failing that, it opens
    /// the one that comes nearest. An iWARP device comes after InfiniBand and RoCE, and a device on which
    /// this library makes no queue pairs comes last.
    #[doc(alias = "ibv_open_device")]
    pub fn open() -> Result<Self> {
        let names = device_names()?;
        let mut failure = None;
        let mut best = None;
        for name in &names {
            let opened = Self::open_named(name).and_then(|context| Ok((context.default_port()?, context)));
            match opened {
                Ok((_, context)) if names.len() == 1 => return Ok(context),
                Ok((port, context)) => {
                    let device = context.attributes();
                    let rank = (!device.infiniband_transport, !device.iwarp_transport, unfitness(&port));
                    if matches!(rank, (false, _, 0)) {
                        return Ok(context);
                    }
                    best = best.into_iter().chain([(rank, context)]).min_by_key(|each| each.0);
                }
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        match (best, failure) {
            (Some((_, context)), _) => Ok(context),
            (None, Some(error)) => Err(error),
            // A device may have appeared since they were listed.
            (None, None) => check_any_device().and_then(|()| Self::open()),
        }
    }

    /// The first active port that has a routable IP address, or else the one that comes nearest, with its
    /// best GID selected.
    pub fn default_port(&self) -> Result<Port> {
        let mut ports = self.active_ports()?;
        if ports.len() > 1 {
            ports.sort_by_cached_key(unfitness);
        }
        let others = (1..=self.attributes().ports).map(|number| self.port(number));
        let mut all = ports.into_iter().map(Ok).chain(others);
        all.find(|port| !port.as_ref().is_ok_and(|port| port.state() != PortState::Active)).unwrap_or_else(
            || {
                let problem = SetupProblem::PortDown;
                let message = format_args!("cannot use {}: {problem}; {}", self.name(), problem.remedy());
                Err(self.error(ErrorKind::NoDevice, message))
            },
        )
    }
}

/// How unfit a port is to be the default: 0 if it has a routable address of ours.
///
/// A port of InfiniBand or iWARP has its GID whether or not it has an IP address, so that takes some system calls to learn.
fn unfitness(port: &Port) -> u8 {
    match port.gid() {
        None => 3,
        Some(entry) if entry.is_foreign => 2,
        Some(_) => port.ip().is_none_or(|ip| Gid::from(ip).is_link_local()).into(),
    }
}

/// Why this machine has no device that this library can use; `None` if it has one, or for any other cause.
pub fn diagnose() -> Option<SetupProblem> {
    let names = match device_names() {
        Err(error) if error.kind() == ErrorKind::NoLibrary => return Some(SetupProblem::NoLibrary),
        Err(error) if error.kind() == ErrorKind::InvalidInput => return None,
        names => names.unwrap_or_default(),
    };
    if names.is_empty() {
        return (!sys::is_simulated()).then(|| SetupProblem::behind_empty_list(Path::new("/")));
    }
    let mut problem = None;
    for name in names {
        match Context::open_named(&name) {
            Ok(context)
                if !context.attributes().infiniband_transport && !context.attributes().iwarp_transport =>
            {
                problem = problem.or(Some(SetupProblem::UnsupportedDevice))
            }
            Ok(context) => match context.default_port() {
                Ok(_) => return None,
                Err(error) if error.kind() == ErrorKind::NoDevice => problem = Some(SetupProblem::PortDown),
                Err(_) => {}
            },
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                problem = Some(SetupProblem::NoPermission)
            }
            Err(_) => {}
        }
    }
    problem
}
