//! This machine's NICs, and their counters.

use std::time::Duration;

use rdma_async::{Options, Resources};
use rdma_core_safe::{Context, LinkLayer, Port, device_names, diagnose};

use super::causes::Trouble;
use super::wire::{Fabric, MOST_ADDRESSES, MOST_NICS, Moved, Nic};
use crate::class::Class;
use crate::doctor::ports;
use crate::failure::{During, Failure, Result};

const STAGE: &str = "finding the NICs";

/// How long a waiting client polls before it sleeps, so that waking is no part of a NIC's latency.
const SPIN: Duration = Duration::from_micros(50);

/// The options of both ends.
pub(in crate::doctor) struct Settings<'a> {
    /// None stands for all.
    pub(in crate::doctor) devices: &'a [String],
    pub(in crate::doctor) port: u16,
    pub(in crate::doctor) class: Class,
    pub(in crate::doctor) timeout: Duration,
}

impl Settings<'_> {
    /// There is at least one.
    pub(super) fn nics(&self) -> Result<Vec<Nic>> {
        let contexts: Vec<_> = match self.devices {
            // A container also lists devices that it was not given.
            [] => device_names().during(STAGE)?.iter().flat_map(|name| Context::open_named(name)).collect(),
            names => {
                names.iter().map(|name| Context::open_named(name).during(STAGE)).collect::<Result<_>>()?
            }
        };
        let mut nics = Vec::new();
        for context in &contexts {
            let ports = (1..=context.attributes().ports).flat_map(|number| context.port(number));
            nics.extend(ports.filter(ports::can_send).filter_map(|port| describe(context, &port)));
        }
        let cause = match (nics.len(), diagnose()) {
            (1..=MOST_NICS, _) => return Ok(nics),
            (0, Some(problem)) => format!("{problem}; {}", problem.remedy()),
            (0, None) => "none of these devices has an active port; see rdma-doctor".into(),
            (count, _) => format!("there are {count}, but the limit is {MOST_NICS}; choose some with -d"),
        };
        Err(Failure::new(STAGE, cause))
    }

    /// Options for one trial. It has resources of its own, so nothing of it outlasts it.
    pub(super) fn open(&self, nic: &Nic) -> rdma_core_safe::Result<(Resources, Options)> {
        let resources = Resources::builder().device(&nic.device).port(nic.port).spin(SPIN).open()?;
        let options = self.class.options().resources(&resources).timeout(self.timeout).receive_depth(1);
        Ok((resources, options))
    }
}

fn describe(context: &Context, port: &Port) -> Option<Nic> {
    let fabric = match port.link_layer() {
        _ if context.attributes().iwarp_transport => Fabric::Iwarp,
        LinkLayer::InfiniBand => Fabric::InfiniBand,
        LinkLayer::Ethernet => Fabric::Roce,
        _ => return None,
    };
    let addresses = ports::addresses(port).into_iter().take(MOST_ADDRESSES).collect();
    Some(Nic {
        device: context.name().into(),
        port: port.number(),
        fabric,
        mtu: port.mtu().bytes(),
        addresses,
    })
}

/// A reading of a NIC's counters of trouble. It is empty if they cannot be read.
pub(super) struct Counters<'a>(&'a Nic, Moved);

impl<'a> Counters<'a> {
    pub(super) fn read(nic: &'a Nic) -> Self {
        let all = Context::open_named(&nic.device).and_then(|context| context.port(nic.port)?.counters());
        let all = all.unwrap_or_default();
        Self(
            nic,
            all.standard
                .into_iter()
                .chain(all.hardware)
                .filter(|(name, _)| Trouble::of(name).is_some())
                .collect(),
        )
    }

    pub(super) fn moved(&self) -> Moved {
        let rise = |(name, now): (String, u64)| Some((name.clone(), now.checked_sub(*self.1.get(&name)?)?));
        Self::read(self.0).1.into_iter().filter_map(rise).filter(|&(_, rise)| rise != 0).collect()
    }
}
