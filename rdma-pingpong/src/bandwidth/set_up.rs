//! The handshake, from its first message until all queue pairs are ready.

use rdma_core_safe::{Context, LinkLayer, Mtu, Port, PortState};

use super::arguments::{Arguments, Operation, SAME_OPTIONS};
use super::control::Control;
use super::queue::Queues;
use super::wire::{self, Key, Layout};
use crate::failure::{During, Failure, Result};
use crate::port;
use crate::wiring::{self, Manager};

const SET_UP: &str = "set-up";
const CONNECTING: &str = "connecting the queue pairs";

/// Two connected ends, with a key for each lane.
pub(super) struct Link {
    pub(super) control: Control,
    pub(super) queues: Queues,
    pub(super) manager: Option<Manager>,
    pub(super) layout: Layout,
    pub(super) ours: Vec<Key>,
    pub(super) theirs: Vec<Key>,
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
        if arguments.op == Operation::Read && link.theirs[0].reads == 0 {
            return Err(link.control.failure("the peer takes no READs; its device may lack them"));
        }
        // A client without `-b` takes the same steps, but has finished by when we start. We would report a sum of two runs.
        if arguments.bidirectional && !arguments.is_client() {
            link.queues.admit(false).during(CONNECTING)?;
        }
        // All keys go back and forth again, and the first once more.
        let mut lanes = Vec::from_iter(0..link.ours.len());
        lanes.insert(if arguments.op == Operation::Send { 0 } else { lanes.len() }, 0);
        for lane in lanes {
            if link.control.exchange_keys(&link.ours[lane])?.queue_pair != link.theirs[lane].queue_pair {
                let cause = "the peer has more queue pairs, or another operation";
                return Err(link.control.failure(format_args!("{cause}; {SAME_OPTIONS}")));
            }
        }
        Ok(link)
    }

    /// Waits until the peer has come as far.
    pub(super) fn barrier(&mut self) -> Result<()> {
        self.control.exchange_keys(&self.ours[0]).map(drop)
    }

    fn by_tcp(arguments: &Arguments, device: &Context, mut port: Port) -> Result<Self> {
        // What can be refused without a peer is refused before one is kept waiting.
        check_port(arguments, &port)?;
        if device.quirks().needs_connection_manager() {
            let cause =
                format_args!("{} connects only through the connection manager; add -R", device.name());
            return Err(Failure::new(SET_UP, cause));
        }
        let mut queues = Queues::new(arguments, device).during(SET_UP)?;
        let mut control = Control::over_tcp(arguments)?;
        let (layout, mtu) = agree(&mut control, arguments.mtu.unwrap_or(port.mtu()).min(port.mtu()))?;
        queues.expose(arguments.largest_size(), layout).during(SET_UP)?;

        // A server sees the client's key first, so it can answer in the same form and IP version.
        let first = (!arguments.is_client()).then(|| control.receive_key("its key")).transpose()?;
        let better = first.and_then(|key| port::gid_like(&port, key.gid?));
        if let (None, Some(index)) = (arguments.gid_index, better) {
            port = port.with_gid_index(index).during(SET_UP)?;
        }
        let is_roce = port.link_layer() != LinkLayer::InfiniBand;
        let with_gid = first.map_or(is_roce || arguments.gid_index.is_some(), |key| key.gid.is_some());
        queues.lanes.iter().try_for_each(|lane| wiring::bind(lane, &port, queues.rights)).during(SET_UP)?;
        let (ours, theirs) = introduce(&mut control, &queues, with_gid, first)?;

        let gids = ours[0].gid.zip(theirs[0].gid);
        if is_roce && gids.is_none_or(|(a, b)| a.to_ip().is_ipv4() != b.to_ip().is_ipv4()) {
            return Err(control.failure("on RoCE both ends need GIDs of one IP version; choose them with -x"));
        }
        for (lane, key) in queues.lanes.iter().zip(&theirs) {
            let connected =
                key.endpoint(mtu).and_then(|peer| wiring::connect(lane, &peer, arguments.class.qos()));
            connected.during(CONNECTING)?;
        }
        Ok(Self { control, queues, manager: None, layout, ours, theirs })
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
        let mut queues = Queues::new(arguments, device).during(SET_UP)?;
        // The route decides the MTU, whatever is agreed here.
        let (layout, _) = agree(&mut control, named_port.mtu())?;
        queues.expose(arguments.largest_size(), layout).during(SET_UP)?;

        // The lanes connect to the handshake's address and port, between two exchanges of an empty key.
        let mut manager =
            Manager::new(queues.rights, arguments.class.qos(), arguments.timeout).during(SET_UP)?;
        let (callers, answerers) =
            queues.lanes.split_at(if arguments.is_client() { queues.lanes.len() } else { 0 });
        // A stock client connects as soon as it has our key, so a server listens before it answers.
        if !arguments.is_client() {
            manager.listen(local, answerers.len()).during(CONNECTING)?;
        }
        control.exchange_keys(&Key::default())?;
        let joined = manager.join((local, peer), callers, answerers);
        joined.map_err(|error| format!("{error}; {SAME_OPTIONS}")).during(CONNECTING)?;
        control.exchange_keys(&Key::default())?;

        let (ours, theirs) = introduce(&mut control, &queues, false, None)?;
        Ok(Self { control, queues, manager: Some(manager), layout, ours, theirs })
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

/// Exchanges each lane's key, and returns ours and the peer's. A server may have received the `first` already.
fn introduce(
    control: &mut Control,
    queues: &Queues,
    with_gid: bool,
    mut first: Option<Key>,
) -> Result<(Vec<Key>, Vec<Key>)> {
    let ours = (0..queues.lanes.len()).map(|lane| queues.key(lane, with_gid).during(SET_UP));
    let ours = ours.collect::<Result<Vec<_>>>()?;
    let mut theirs: Vec<Key> = Vec::new();
    for key in &ours {
        let answer = match first.take() {
            Some(answer) => control.send_key(key).map(|()| answer)?,
            None => control.exchange_keys(key)?,
        };
        if theirs.first().is_some_and(|first| first.queue_pair == answer.queue_pair) {
            let cause = format!("the peer has -q {}, not -q {}", theirs.len(), ours.len());
            return Err(control.failure(format_args!("{cause}; {SAME_OPTIONS}")));
        }
        theirs.push(answer);
    }
    Ok((ours, theirs))
}
