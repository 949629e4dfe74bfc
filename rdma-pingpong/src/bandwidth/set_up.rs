//! The handshake, from its first message until both queue pairs are ready.

use std::net::SocketAddr;

use rdma_core_safe::{Context, LinkLayer, Mtu, Port, PortState};

use super::arguments::{Arguments, Operation};
use super::control::Control;
use super::manager::Manager;
use super::queue::Queue;
use super::wire::{self, Key, Layout};
use crate::failure::{During, Failure, Result};
use crate::port;

const SET_UP: &str = "set-up";
const CONNECTING: &str = "connecting the queue pair";

/// Two connected ends.
pub(super) struct Link {
    pub(super) control: Control,
    pub(super) queue: Queue,
    pub(super) manager: Option<Manager>,
    pub(super) layout: Layout,
    pub(super) ours: Key,
    pub(super) theirs: Key,
}

impl Link {
    pub(super) fn establish(arguments: &Arguments) -> Result<Self> {
        let (device, port) =
            port::open(arguments.ib_dev.as_deref(), arguments.ib_port, arguments.gid_index).during(SET_UP)?;
        let mut link = match arguments.rdma_cm {
            true => Self::by_manager(arguments, &device, &port)?,
            false => Self::by_tcp(arguments, &device, port)?,
        };
        // With no READ allowed at once, the first would wait for ever.
        if arguments.op == Operation::Read && link.theirs.reads == 0 {
            return Err(link.control.failure("the peer takes no READs; its device may lack them"));
        }
        // The keys go back and forth three times in all before the traffic.
        link.barrier()?;
        link.barrier()?;
        Ok(link)
    }

    /// Waits until the peer has come as far.
    pub(super) fn barrier(&mut self) -> Result<()> {
        self.control.exchange_keys(&self.ours).map(drop)
    }

    fn by_tcp(arguments: &Arguments, device: &Context, mut port: Port) -> Result<Self> {
        // What can be refused without a peer is refused before one is kept waiting.
        check_port(arguments, &port)?;
        if device.quirks().needs_connection_manager() {
            let cause =
                format_args!("{} connects only through the connection manager; add -R", device.name());
            return Err(Failure::new(SET_UP, cause));
        }
        let mut queue = Queue::new(arguments, device).during(SET_UP)?;
        let mut control = Control::over_tcp(arguments)?;
        let (layout, mtu) = agree(&mut control, port.mtu())?;
        queue.expose(arguments.largest_size(), layout).during(SET_UP)?;

        let is_roce = port.link_layer() != LinkLayer::InfiniBand;
        let (ours, theirs);
        if arguments.is_client() {
            queue.bind(&port).during(SET_UP)?;
            ours = queue.key(is_roce || arguments.gid_index.is_some()).during(SET_UP)?;
            theirs = control.exchange_keys(&ours)?;
        } else {
            // A server sees the client's key first, so it can answer in the same form and IP version.
            theirs = control.receive_key("its key", arguments.timeout)?;
            let better = theirs.gid.and_then(|gid| port::gid_like(&port, gid));
            if let (None, Some(index)) = (arguments.gid_index, better) {
                port = port.with_gid_index(index).during(SET_UP)?;
            }
            queue.bind(&port).during(SET_UP)?;
            ours = queue.key(theirs.gid.is_some()).during(SET_UP)?;
            control.send_key(&ours)?;
        }
        if is_roce && ours.gid.zip(theirs.gid).is_none_or(|(a, b)| a.to_ip().is_ipv4() != b.to_ip().is_ipv4())
        {
            return Err(control.failure("on RoCE both ends need GIDs of one IP version; choose them with -x"));
        }
        queue.connect(&theirs, mtu).during(CONNECTING)?;
        Ok(Self { control, queue, manager: None, layout, ours, theirs })
    }

    /// The addresses choose the device here. `named_device` and `named_port` count only as far as
    /// the options named them.
    fn by_manager(arguments: &Arguments, named_device: &Context, named_port: &Port) -> Result<Self> {
        let is_named =
            arguments.ib_dev.is_some() || arguments.ib_port.is_some() || arguments.gid_index.is_some();
        let mut control = Control::over_rdma(arguments, named_port.ip().filter(|_| is_named))?;
        let (device, local, peer) = control.route().expect("the handshake is over RDMA");
        if is_named && device.name() != named_device.name() {
            let cause = format!("{} is on {}, not on {}", local.ip(), device.name(), named_device.name());
            return Err(Failure::new(
                SET_UP,
                format_args!("{cause}; with -R, use an address of that device"),
            ));
        }
        let mut queue = Queue::new(arguments, device).during(SET_UP)?;
        // The route decides the MTU, whatever is agreed here.
        let (layout, _) = agree(&mut control, named_port.mtu())?;
        queue.expose(arguments.largest_size(), layout).during(SET_UP)?;
        let manager = connect_by_manager(arguments, &mut control, &queue, local, peer)?;
        let ours = queue.key(true).during(SET_UP)?;
        let theirs = control.exchange_keys(&ours)?;
        Ok(Self { control, queue, manager: Some(manager), layout, ours, theirs })
    }
}

fn check_port(arguments: &Arguments, port: &Port) -> Result<()> {
    let size = arguments.largest_size();
    let most = port.max_message_len();
    let cause = match port.state() {
        PortState::Active if size <= most => return Ok(()),
        PortState::Active => format!("a message has {size} bytes, but the limit of {port} is {most}"),
        _ => format!("{port} is not active; see rdma-doctor"),
    };
    Err(Failure::new(SET_UP, cause))
}

/// The four exchanges that open every handshake.
fn agree(control: &mut Control, mtu: Mtu) -> Result<(Layout, Mtu)> {
    let version = control.exchange(wire::VERSION, "its version")?;
    wire::check_version(&version).map_err(|cause| control.failure(cause))?;
    let page = u32::from_be_bytes(control.exchange(Layout::OURS.page.to_be_bytes(), "its page size")?);
    let cache_line =
        u32::from_be_bytes(control.exchange(Layout::OURS.cache_line.to_be_bytes(), "its cache line")?);
    let layout = Layout::agree_with(Layout { page, cache_line }).map_err(|cause| control.failure(cause))?;
    let theirs = control.exchange(wire::encode_mtu(mtu), "its MTU")?;
    Ok((layout, mtu.min(wire::decode_mtu(theirs).map_err(|cause| control.failure(cause))?)))
}

/// Makes the second connection, between two exchanges of an empty key.
fn connect_by_manager(
    arguments: &Arguments,
    control: &mut Control,
    queue: &Queue,
    local: SocketAddr,
    peer: SocketAddr,
) -> Result<Manager> {
    // A stock client connects as soon as it has our key, so a server listens before it answers.
    let listener = (!arguments.is_client()).then(|| Manager::listen(local, arguments.timeout));
    let listener = listener.transpose().during(CONNECTING)?;
    control.exchange_keys(&Key::default())?;
    let manager = match listener {
        Some(listener) => listener.accept(queue),
        None => Manager::connect(local, peer, queue, arguments.timeout),
    };
    let manager = manager.during(CONNECTING)?;
    control.exchange_keys(&Key::default())?;
    Ok(manager)
}
