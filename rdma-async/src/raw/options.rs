//! The settings of raw connections, listeners and datagram sockets.

use std::net::IpAddr;
use std::time::Duration;

use rdma_core_safe::cm::{Id, Parameters};
use rdma_core_safe::state::{Init, Rtr, Rts};
use rdma_core_safe::transport::{Rc, Transport};
use rdma_core_safe::{
    Access, AckTimeout, Error, ErrorKind, FlowLabel, Mtu, Qos, QueueKey, Result, RetryCount, RnrTimer,
    ServiceLevel, Transition,
};

use crate::cm::Origin;
use crate::maybe;
use crate::reactor::Reactor;
use crate::resources::{QueueCache, ReceiveSharing, ResourceOptions, Resources, ResourcesBuilder};

/// The settings of a [`Connection`](crate::Connection), [`Listener`](crate::Listener) or
/// [`DatagramSocket`](crate::DatagramSocket).
///
/// It is plain data, and a later call replaces only the same setting. Each connection has a protection domain and a pool of
/// its own, unless it is given [`resources`](Self::resources).
///
/// ```
/// use rdma_async::{AckTimeout, Options, RetryCount};
/// use std::time::Duration;
///
/// let options = Options::new()
///     .receive_len(1 << 20)
///     .receive_depth(4)
///     .ack_timeout(AckTimeout::new(Duration::from_millis(10))?)
///     .retries(RetryCount::new(3)?);
/// # Ok::<(), rdma_async::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) resources: ResourceOptions,
    pub(crate) timeout: Duration,
    pub(super) source: Option<IpAddr>,
    pub(super) private_data: Vec<u8>,
    send_depth: Option<usize>,
    pub(super) send_segments: usize,
    receive_depth: Option<usize>,
    receive_len: Option<usize>,
    pub(super) inline_len: Option<usize>,
    pub(crate) access: Access,
    pub(super) queue_key: QueueKey,
    pub(super) qos: Qos,
    pub(super) tuning: Tuning,
    pub(super) keep_alive: Option<Duration>,
    pub(crate) overtakes_reads: bool,
    /// Set beneath a managed connection, which sees to order and delivery by itself.
    pub(super) managed: Option<Managed>,
    pub(super) receives_into_regions: bool,
    pub(super) atomic_writes: bool,
    pub(super) flushes: bool,
}

/// What a managed connection needs of its queue pair.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Managed {
    pub(crate) receive_depth: usize,
    pub(crate) receive_len: usize,
    /// How many receives are posted from the start.
    pub(crate) first_receives: usize,
    /// How many more buffers of that size it wants to send from.
    pub(crate) frames: usize,
    /// The size of the one that it wants instead if its receives are shared.
    pub(crate) tiny_frame_len: usize,
    /// The depth of a shared receive queue to use instead, where the device allows it.
    pub(crate) shared_depth: Option<usize>,
}

/// The attributes of a connection's edges to RTR and RTS.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tuning {
    pub(super) mtu: Option<Mtu>,
    pub(super) ack_timeout: Option<AckTimeout>,
    retries: Option<RetryCount>,
    rnr_retries: Option<RetryCount>,
    rnr_timer: Option<RnrTimer>,
    pub(super) initiator_depth: Option<u8>,
    pub(super) responder_depth: Option<u8>,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// The default settings.
    pub fn new() -> Self {
        Self {
            resources: ResourceOptions::default(),
            timeout: Duration::from_secs(10),
            source: None,
            private_data: Vec::new(),
            send_depth: None,
            send_segments: 1,
            receive_depth: None,
            receive_len: None,
            inline_len: None,
            access: Access::REMOTE,
            queue_key: Id::QUEUE_KEY,
            qos: Qos::default(),
            tuning: Tuning::default(),
            keep_alive: None,
            overtakes_reads: false,
            managed: None,
            receives_into_regions: false,
            atomic_writes: false,
            flushes: false,
        }
    }

    /// Uses these resources, in place of [`resources_from`](Self::resources_from). Connections then leave from an
    /// address of their device, and **share their domain**: each peer can reach all that is exposed in it.
    pub fn resources(mut self, resources: &Resources) -> Self {
        self.resources.given = Some(resources.clone());
        self
    }

    /// Opens each connection's own resources with these settings, on whichever device an address turns out to need.
    /// This and [`resources`](Self::resources) are one setting.
    ///
    /// A shared receive queue serves all of one listener's connections, or all the clients that have equal settings.
    /// They share a domain only [if the device demands it](crate::verbs::Quirks::shares_within_domain).
    pub fn resources_from(mut self, settings: ResourcesBuilder) -> Self {
        self.resources.given = None;
        self.resources.settings = settings;
        self
    }

    /// The device, such as `mlx5_0`. Connections then leave from one of its addresses.
    ///
    /// This, [`reactor`](Self::reactor) and [`spin`](Self::spin) prevail over the settings of
    /// [`resources_from`](Self::resources_from). If they contradict [`resources`](Self::resources), using the options is
    /// [`InvalidInput`](ErrorKind::InvalidInput).
    pub fn device(mut self, name: &str) -> Self {
        self.resources.device = Some(name.into());
        self
    }

    /// What watches for completions. The default is [`Reactor::Auto`].
    pub fn reactor(mut self, reactor: Reactor) -> Self {
        self.resources.reactor = Some(reactor);
        self
    }

    /// How long each future polls before it sleeps; see [`ResourcesBuilder::spin`].
    pub fn spin(mut self, budget: Duration) -> Self {
        self.resources.spin = Some(budget);
        self
    }

    /// Probes an idle RC connection this often, so that it fails with [`Unreachable`](ErrorKind::Unreachable) once its
    /// link or its peer's host is dead. The default is `None`, which never does.
    ///
    /// A probe is an empty WRITE, which the peer's program does not see. Its queue pair must allow WRITEs, as the
    /// connection manager's do by default. iWARP acknowledges no WRITE, so there this is
    /// [`Unsupported`](ErrorKind::Unsupported).
    pub fn keep_alive(mut self, period: Option<Duration>) -> Self {
        self.keep_alive = period;
        self
    }

    /// Lets a request go ahead while earlier READs are still under way. That is faster where the two have nothing to do
    /// with each other, but a READ can then see a later WRITE, or finish after a later message has arrived. A
    /// [`fenced`](crate::Transfer::fenced) request still waits.
    pub fn overtake_reads(mut self, allowed: bool) -> Self {
        self.overtakes_reads = allowed;
        self
    }

    /// The limit on connecting, on an accepted client's confirmation, and on a lookup or a join. It is also how long
    /// closing, dropping and exiting wait for a peer that takes nothing. The default is 10 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The local address to connect from, which also chooses the device.
    pub fn source(mut self, address: IpAddr) -> Self {
        self.source = Some(address);
        self
    }

    /// Bytes for the peer: up to 56 when connecting and 196 when accepting, or for datagram sockets,
    /// 136.
    pub fn private_data(mut self, bytes: &[u8]) -> Self {
        self.private_data = bytes.into();
        self
    }

    /// How many sends the device holds at once; more wait their turn. The default is 256 for a raw RC connection, which
    /// fills most of a 400 Gb/s link with pages of 1 KiB. It is 64 for all others, and for those on a shared receive queue,
    /// which are meant to be many and cheap. A managed connection on one has 32.
    pub fn send_depth(mut self, depth: usize) -> Self {
        self.send_depth = Some(depth);
        self
    }

    /// The longest [chain](crate::Buffer::chain) of buffers in one request. The default is 1.
    pub fn send_segments(mut self, count: usize) -> Self {
        self.send_segments = count;
        self
    }

    /// How many messages can have arrived unread. Beyond that an RC sender waits, an iWARP connection
    /// ends, and other transports lose messages. The default is 32, and for a datagram socket 128.
    pub fn receive_depth(mut self, depth: usize) -> Self {
        self.receive_depth = Some(depth);
        self
    }

    /// The longest message that a connection can receive; a longer one fails it. The default is 4 KiB.
    /// Datagram sockets always take a whole MTU.
    pub fn receive_len(mut self, bytes: usize) -> Self {
        self.receive_len = Some(bytes);
        self
    }

    /// Makes a raw connection post no receives of its own. The program then gives it its own memory with
    /// [`post_receive_into`](crate::Connection::post_receive_into), and uses `recv_placed` in place of `recv`.
    pub fn receive_into_regions(mut self, enabled: bool) -> Self {
        self.receives_into_regions = enabled;
        self
    }

    /// The longest payload to copy during the post. The default is 128 bytes, where the device can.
    pub fn inline_len(mut self, bytes: usize) -> Self {
        self.inline_len = Some(bytes);
        self
    }

    /// What the peer may do to [exposed](Resources::expose) memory through this connection. The
    /// default is whatever that memory allows, except for [flushes](Access::FLUSH_GLOBAL).
    ///
    /// [Some devices](crate::verbs::Quirks::fences_by_access) ignore this. There, memory of the connection's domain
    /// cannot have a right that this leaves out, and whichever comes second is [`Unsupported`](ErrorKind::Unsupported).
    pub fn access(mut self, access: Access) -> Self {
        self.access = access;
        self
    }

    /// Lets RC connections [write atomically](crate::Connection::atomic_write). If the device or rdma-core lacks
    /// that, making one is [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn atomic_writes(mut self, wanted: bool) -> Self {
        self.atomic_writes = wanted;
        self
    }

    /// Lets RC connections [flush the peer's memory](crate::Connection::flush_remote). If the device or rdma-core
    /// lacks that, making one is [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn flushes(mut self, wanted: bool) -> Self {
        self.flushes = wanted;
        self
    }

    /// The key that incoming datagrams must carry. The default is the connection manager's, which
    /// a socket must keep in order to be bound or to join a group.
    pub fn queue_key(mut self, key: QueueKey) -> Self {
        self.queue_key = key;
        self
    }

    /// The IP type of service, or traffic class: the DSCP times four, plus two to allow ECN marks. On RoCE it also decides
    /// the VLAN's priority, and the default is the administrator's `default_roce_tos`.
    ///
    /// A peer that sets none follows this end: a server its client, an end that is connected by hand the peer's
    /// [`endpoint`](crate::Connection::endpoint), and an answer the datagram that it answers. A client cannot learn its
    /// server's, and on iWARP each end must set its own. On a device that
    /// [would ignore it](crate::verbs::Quirks::marks_traffic_class), this is [`Unsupported`](ErrorKind::Unsupported).
    #[doc(alias = "traffic_class", alias = "tclass", alias = "DSCP")]
    pub fn type_of_service(mut self, value: u8) -> Self {
        self.qos.class = Some(value);
        self
    }

    /// The service level of what this end sends, which on InfiniBand chooses the virtual lane. The default is the route's,
    /// and on RoCE follows from the [type of service](Self::type_of_service). iWARP has none.
    pub fn service_level(mut self, level: ServiceLevel) -> Self {
        self.qos.service_level = Some(level);
        self
    }

    /// The flow label of what this end sends, by which switches choose among equal routes. iWARP has none.
    pub fn flow_label(mut self, label: FlowLabel) -> Self {
        self.qos.flow_label = Some(label);
        self
    }

    /// A smaller MTU than the path's. The connection manager cannot announce it, so both ends must set it.
    pub fn mtu(mut self, mtu: Mtu) -> Self {
        self.tuning.mtu = Some(mtu);
        self
    }

    /// How long to wait for an acknowledgement. The default is the route's, from 67 ms to 4.3 s, and
    /// on RoCE 0.5 to 2 s. Without the connection manager it is 67 ms. ConnectX is reported to wait about half a second
    /// at least, whatever is asked.
    pub fn ack_timeout(mut self, timeout: AckTimeout) -> Self {
        self.tuning.ack_timeout = Some(timeout);
        self
    }

    /// How often to retry after the ack timeout. The default is 6, whatever the peer proposes.
    pub fn retries(mut self, count: RetryCount) -> Self {
        self.tuning.retries = Some(count);
        self
    }

    /// How often to retry when the peer has no receive posted. The default is 7, for ever.
    pub fn rnr_retries(mut self, count: RetryCount) -> Self {
        self.tuning.rnr_retries = Some(count);
        self
    }

    /// How long the peer waits when we have no receive posted. The default is 0.64 ms.
    pub fn rnr_timer(mut self, timer: RnrTimer) -> Self {
        self.tuning.rnr_timer = Some(timer);
        self
    }

    /// The most READs and atomics to have outstanding. The default is 16, or what the peer allows.
    pub fn initiator_depth(mut self, depth: u8) -> Self {
        self.tuning.initiator_depth = Some(depth);
        self
    }

    /// The most of the peer's READs and atomics to serve at once. The default is 16.
    pub fn responder_depth(mut self, depth: u8) -> Self {
        self.tuning.responder_depth = Some(depth);
        self
    }

    pub(super) fn origin(&self) -> Origin<'_> {
        Origin { resources: &self.resources, source: self.source }
    }

    /// A default leaves the device half its `limit`, since a request may take two places.
    pub(super) fn send_depth_on<T: Transport>(&self, limit: usize, shares_receives: bool) -> usize {
        if self.managed.is_some() {
            // A frame that announces a span and the span's own SEND are posted together.
            return self.send_depth.unwrap_or(if shares_receives { 32 } else { 64 }).max(2);
        }
        let is_deep = T::RELIABLE && !shares_receives;
        let default = if is_deep { (limit / 2).clamp(64, 256) } else { 64 };
        self.send_depth.unwrap_or(default)
    }

    pub(super) fn receive_depth_on<T: Transport>(&self) -> usize {
        self.receive_depth.unwrap_or(if T::DATAGRAM { 128 } else { 32 })
    }

    pub(super) fn receive_len_or_default(&self) -> usize {
        self.receive_len.unwrap_or(4096)
    }

    pub(super) fn receives<T: Transport>(&self) -> ReceiveSharing {
        let may_share = T::RELIABLE && !self.receives_into_regions;
        match self.managed {
            Some(Managed { shared_depth: Some(depth), receive_len, .. }) => {
                ReceiveSharing::Shared(depth, receive_len)
            }
            None if may_share => ReceiveSharing::AsResources,
            _ => ReceiveSharing::Own,
        }
    }

    /// The resources for one queue pair, on `device` if an address has decided that.
    pub(super) fn resources_for<T: Transport>(
        &self,
        device: Option<&str>,
        queues: &QueueCache,
    ) -> Result<Resources> {
        self.check::<T>()?;
        let resources = self.resources.get(device, self.receives::<T>(), queues)?;
        self.qos.check(resources.context()).map(|()| resources)
    }

    /// Fails for a setting that can apply on no device.
    pub(super) fn check<T: Transport>(&self) -> Result<()> {
        let invalid = |message| Err(Error::from_static(ErrorKind::InvalidInput, message));
        if self.send_depth == Some(0) || self.receive_depth == Some(0) {
            return invalid("the send and receive depths must be at least 1");
        }
        if self.keep_alive.is_some_and(|period| period < Duration::from_millis(1)) {
            return invalid("the keep-alive period must be at least 1 ms");
        }
        let shared_len =
            self.resources.shared_receives().filter(|_| self.receives::<T>() == ReceiveSharing::AsResources);
        if self.receive_len.zip(shared_len).is_some_and(|(asked, (_, len))| asked > len) {
            return invalid(
                "cannot apply the option `receive_len`: the shared receive queue's receives are shorter",
            );
        }
        self.resources.check()
    }

    /// The options beneath a managed connection, which chooses the private data and the receives.
    pub(crate) fn for_managed(&self, hello: &[u8], managed: Managed) -> Result<Self> {
        let chosen = [
            ("private_data", !self.private_data.is_empty()),
            ("receive_depth", self.receive_depth.is_some()),
            ("receive_len", self.receive_len.is_some()),
            ("receive_into_regions", self.receives_into_regions),
            ("keep_alive", self.keep_alive.is_some()),
            (
                "shared_receive_queue",
                self.resources.given.is_none() && self.resources.shared_receives().is_some(),
            ),
        ];
        if let Some((name, _)) = chosen.into_iter().find(|&(_, is_set)| is_set) {
            let message = format_args!(
                "cannot apply the raw option `{name}` to a managed connection, which chooses that itself; see \
                 `managed::Options`"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let options = Self { managed: Some(managed), ..self.clone() };
        Ok(options.private_data(hello).receive_depth(managed.receive_depth).receive_len(managed.receive_len))
    }
}

impl Tuning {
    /// Sets all that a connection manager's peer could otherwise choose for us.
    pub(super) fn with_defaults(mut self, resources: &Resources) -> Result<Self> {
        let device = resources.context().attributes();
        self.initiator_depth.get_or_insert(device.max_initiator_depth.min(16) as u8);
        self.responder_depth.get_or_insert(device.max_responder_depth.min(16) as u8);
        self.retries.get_or_insert(RetryCount::new(6)?);
        self.rnr_retries.get_or_insert(RetryCount::new(7)?);
        Ok(self)
    }

    /// Takes the route's ack timeout by default. On a server that is the client's word, so it is bounded.
    pub(super) fn with_route(mut self, id: &Id) -> Result<Self> {
        let least = Duration::from_millis(67);
        let most = Duration::from_secs(4);
        let proposed = id.ack_timeout()?.duration().unwrap_or(most);
        self.ack_timeout.get_or_insert(AckTimeout::new(proposed.clamp(least, most))?);
        Ok(self)
    }

    pub(super) fn to_rtr(self, edge: Transition<Rc, Init, Rtr>) -> Transition<Rc, Init, Rtr> {
        let edge = maybe(edge, self.mtu, Transition::mtu);
        let edge = maybe(edge, self.rnr_timer, Transition::rnr_timer);
        maybe(edge, self.responder_depth, Transition::responder_depth)
    }

    pub(super) fn to_rts(self, edge: Transition<Rc, Rtr, Rts>) -> Transition<Rc, Rtr, Rts> {
        let edge = maybe(edge, self.ack_timeout, Transition::ack_timeout);
        let edge = maybe(edge, self.retries, Transition::retries);
        let edge = maybe(edge, self.rnr_retries, Transition::rnr_retries);
        // With a depth of 0 a READ would wait for ever. With 1, the peer refuses it.
        maybe(edge, self.initiator_depth.map(|depth| depth.max(1)), Transition::initiator_depth)
    }

    pub(super) fn announce(self, parameters: Parameters<'_>) -> Parameters<'_> {
        let parameters = maybe(parameters, self.retries, Parameters::retries);
        let parameters = maybe(parameters, self.rnr_retries, Parameters::rnr_retries);
        let parameters = maybe(parameters, self.initiator_depth, Parameters::initiator_depth);
        maybe(parameters, self.responder_depth, Parameters::responder_depth)
    }
}
