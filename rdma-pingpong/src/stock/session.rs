//! One run, from opening the device to the report.

use rdma_core_safe::{Context, Endpoint, Gid, LinkLayer, Port, PortState};
use serde_json::{Value, json};

use super::arguments::Arguments;
use super::handshake::Handshake;
use super::link::{Link, QUEUE_KEY, Unconnected};
use super::rounds::{ping, pong};
use crate::failure::{During, Failure, Result, say};
use crate::port;
use crate::report::Report;
use crate::statistics::Statistics;
use crate::watchdog::supervise;

const SET_UP: &str = "set-up";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Rc,
    Ud,
}

struct Session<'a> {
    kind: Kind,
    arguments: &'a Arguments,
    device: Context,
    port: Port,
}

pub(super) fn run<U: Unconnected>(kind: Kind, arguments: &Arguments) -> Result<()> {
    let Arguments { host, size, common, .. } = arguments;
    let mut session = Session::new(kind, arguments).during(SET_UP)?;
    session.check_port()?;
    let (mut link, local, remote) = match host {
        Some(host) => session.call::<U>(host)?,
        None => session.answer::<U>()?,
    };

    let suspects = match kind {
        Kind::Rc => "the peer has stopped, or was given fewer --iters or another --size",
        Kind::Ud => {
            "a datagram was lost, or the peer has stopped, or was given fewer --iters or another --size"
        }
    };
    let mut statistics = Statistics::new(false);
    let resources = link.resources();
    let elapsed = supervise(common.schedule(), suspects, resources.as_ref(), async |progress| match host {
        Some(_) => ping(&mut link, arguments, &mut statistics, progress).await,
        None => pong(&mut link, arguments, &mut statistics, progress).await,
    })?;

    let object = json!({
        "transport": if kind == Kind::Rc { "rc" } else { "ud" },
        "role": if host.is_some() { "client" } else { "server" },
        "device": session.device.name(),
        "events": arguments.events,
        "checked": arguments.chk,
        "local": address_json(&local),
        "remote": address_json(&remote),
    });
    Report { size: *size, bytes_per_iter: 2 * *size as u64, elapsed, statistics }.print(common, object)
}

fn address_json(endpoint: &Endpoint) -> Value {
    let Endpoint { path, queue_pair, sequence, .. } = endpoint;
    json!({"lid": path.lid.0, "qpn": queue_pair.get(), "psn": sequence.get(), "gid": path.gid.to_string()})
}

impl<'a> Session<'a> {
    fn new(kind: Kind, arguments: &'a Arguments) -> rdma_core_safe::Result<Self> {
        let (device, port) = port::open(arguments.ib_dev.as_deref(), arguments.ib_port, arguments.gid_idx)?;
        Ok(Self { kind, arguments, device, port })
    }

    /// Refuses what could only fail after a peer has been kept waiting.
    fn check_port(&self) -> Result<()> {
        let (port, size) = (&self.port, self.arguments.size);
        let mtu = self.arguments.mtu(port);
        let cause = match self.kind {
            _ if port.state() != PortState::Active => format!("{port} is not active; see rdma-doctor"),
            Kind::Ud if size > port.mtu().bytes() => {
                format!("--size is {size}, but a datagram is limited to the MTU of {port}, {}", port.mtu())
            }
            Kind::Rc if size > port.max_message_len() => {
                format!("--size is {size}, but the limit of {port} is {}", port.max_message_len())
            }
            Kind::Rc if mtu > port.mtu() => format!("--mtu is {mtu}, but that of {port} is {}", port.mtu()),
            _ => return Ok(()),
        };
        Err(Failure::new(SET_UP, cause))
    }

    fn call<U: Unconnected>(&self, host: &str) -> Result<(U::Link, Endpoint, Endpoint)> {
        let (unconnected, local) = self.open::<U>()?;
        let mut handshake = Handshake::connect(host, self.arguments.port, self.arguments.common.timeout)?;
        handshake.send_address(&local)?;
        let remote = handshake.receive_address()?;
        let link = self.connect(unconnected, remote)?;
        handshake.send_done()?;
        Ok((link, local, remote))
    }

    fn answer<U: Unconnected>(&mut self) -> Result<(U::Link, Endpoint, Endpoint)> {
        let (mut unconnected, mut local) = self.open::<U>()?;
        let mut handshake = Handshake::accept(self.arguments.port, self.arguments.common.timeout)?;
        let remote = handshake.receive_address()?;
        if let (None, Some(index)) = (self.arguments.gid_idx, port::gid_like(&self.port, remote.path.gid)) {
            drop(unconnected);
            self.port = self.port.clone().with_gid_index(index).during(SET_UP)?;
            (unconnected, local) = self.open::<U>()?;
        }
        // The client may send as soon as it has our address.
        let link = self.connect(unconnected, remote)?;
        handshake.send_address(&local)?;
        handshake.receive_done()?;
        Ok((link, local, remote))
    }

    fn open<U: Unconnected>(&self) -> Result<(U, Endpoint)> {
        let unconnected = U::open(self.arguments, &self.device, &self.port).during(SET_UP)?;
        let mut local = unconnected.endpoint().during(SET_UP)?;
        // A stock peer answers any GID with a global route, which it cannot make without its own -g.
        if self.port.link_layer() == LinkLayer::InfiniBand && self.arguments.gid_idx.is_none() {
            local.path.gid = Gid::default();
        }
        // The colon is how `ibv_ud_pingpong` prints this line.
        self.show("local address: ", &local, if self.kind == Kind::Ud { ':' } else { ',' })?;
        Ok((unconnected, local))
    }

    fn connect<U: Unconnected>(&self, unconnected: U, mut remote: Endpoint) -> Result<U::Link> {
        self.show("remote address:", &remote, ',')?;
        (remote.mtu, remote.queue_key) = (Some(self.arguments.mtu(&self.port)), QUEUE_KEY);
        unconnected.connect(&remote).during("connecting the queue pair")
    }

    fn show(&self, label: &str, endpoint: &Endpoint, separator: char) -> Result<()> {
        if self.arguments.common.json {
            return Ok(());
        }
        let (lid, gid) = (endpoint.path.lid.0, endpoint.path.gid);
        let (qpn, psn) = (endpoint.queue_pair.get(), endpoint.sequence.get());
        say(format_args!("  {label} LID {lid:#06x}, QPN {qpn:#08x}, PSN {psn:#08x}{separator} GID {gid}"))
    }
}
