//! The class that packets travel in, and the administrator's defaults for it.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use super::context::Context;
use super::gid::GidEntry;
use super::port::Port;
use super::route_probe::route_to_itself;
use crate::error::{ErrorKind, Result};
use crate::sys;
use crate::values::{FlowLabel, ServiceLevel};

/// How the network is to treat the packets of a connection or a datagram. What is `None` has its default.
///
/// ```
/// use rdma_core_safe::{Context, Qos};
///
/// // DSCP 26, and able to take ECN marks.
/// let lossless = Qos { class: Some(26 << 2 | 2), ..Qos::default() };
/// let context = Context::open()?;
/// assert_eq!(context.complete_qos(&context.default_port()?, lossless)?.class, Some(106));
/// # Ok::<(), rdma_core_safe::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Qos {
    /// The IP type of service: the DSCP, above two bits for ECN. On RoCE the default is the administrator's
    /// `default_roce_tos`. On InfiniBand only routers see it.
    #[doc(alias = "tclass", alias = "tos", alias = "DSCP")]
    pub class: Option<u8>,
    /// On InfiniBand it chooses the virtual lane. On RoCE it is the VLAN's priority, and by default follows from the class.
    #[doc(alias = "sl")]
    pub service_level: Option<ServiceLevel>,
    /// It chooses among equal routes. On RoCE v2 a NIC derives the UDP source port from it.
    pub flow_label: Option<FlowLabel>,
}

impl Qos {
    /// Takes from `other` what it lacks.
    pub fn or(self, other: Self) -> Self {
        Self {
            class: self.class.or(other.class),
            service_level: self.service_level.or(other.service_level),
            flow_label: self.flow_label.or(other.flow_label),
        }
    }

    /// Fails with [`Unsupported`](ErrorKind::Unsupported) if the device would ignore a part of it, as iWARP ones do.
    pub fn check(self, context: &Context) -> Result<()> {
        let quirks = context.quirks();
        if self.class.is_some() && !quirks.marks_traffic_class() {
            return Err(context.lacks("set the type of service"));
        }
        if quirks.needs_connection_manager() && (self.service_level.is_some() || self.flow_label.is_some()) {
            return Err(context.lacks("set a service level or a flow label"));
        }
        Ok(())
    }
}

impl Context {
    /// Fills in the class and the service level that the connection manager would use from `port`'s selected address.
    /// Queue pairs and destinations do this by themselves.
    ///
    /// It changes nothing except on RoCE, nor where the connection manager is missing or does not know the address. The
    /// context remembers each answer, so it does not notice a later change of the administrator's.
    pub fn complete_qos(&self, port: &Port, qos: Qos) -> Result<Qos> {
        self.process().check()?;
        // The simulated device has no administrator.
        let is_complete = qos.class.is_some() && qos.service_level.is_some() || sys::is_simulated();
        let Some(source) = port.gid().filter(|entry| port.is_roce() && !entry.is_foreign && !is_complete)
        else {
            return Ok(qos);
        };
        let question = (socket_address(source), qos.class);
        let known = self.routes().get(&question).copied();
        match known.map_or_else(|| route_to_itself(question.0, qos.class), Ok) {
            Ok((class, level)) => {
                self.routes().insert(question, (class, level));
                Ok(qos.or(Qos { class: Some(class), service_level: Some(level), flow_label: None }))
            }
            Err(errno) => {
                let error = self
                    .refused(format_args!("find the class of traffic from port {}", port.number()), errno);
                tracing::debug!("{error}");
                // A shortage passes, and must not put a connection into another class for good.
                if error.kind() == ErrorKind::OutOfResources { Err(error) } else { Ok(qos) }
            }
        }
    }
}

fn socket_address(entry: GidEntry) -> SocketAddr {
    match entry.gid.to_ip() {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => SocketAddrV6::new(ip, 0, 0, entry.interface).into(),
        ip => (ip, 0).into(),
    }
}
