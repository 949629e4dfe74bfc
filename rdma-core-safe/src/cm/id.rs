//! Connection-manager ids, and the calls on them. `raw_id.rs` has the locking.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ptr;

use nix::errno::Errno;
use nix::sys::socket::SockaddrStorage;

use super::addresses::{address_error, check_not_loopback, in_use, scoped};
use super::channel::{EventChannel, Message, State};
use super::parameters::{Parameters, REJECTION_LEN, REQUEST_LEN, RESPONSE_LEN, check_private_data};
use super::raw_id::{Fields, RawId, pointer};
use crate::device::{Context, LinkLayer, Port, Qos, interfaces};
use crate::error::{DeviceName, Error, ErrorKind, Result};
use crate::sys;
use crate::values::AckTimeout;

/// How long the kernel tries to resolve an address or a route, in milliseconds. Connecting has no
/// such parameter and can take minutes to fail, so callers need a deadline of their own anyway.
///
/// If a neighbour answers before the kernel has begun to wait, that is noticed only when this time
/// is up. So it is as short as rdma-core's own tools have it.
const RESOLVE_TIMEOUT: c_int = 2_000;

pub(super) const NOTHING_LISTENS: &str = "connection refused, as nothing listens on that RDMA port";

/// What an [`Id`] is for. Each has port numbers of its own, apart from TCP's and UDP's, except that
/// Soft-iWARP uses TCP's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "rdma_port_space")]
#[non_exhaustive]
pub enum Service {
    /// RC connections.
    #[doc(alias = "RDMA_PS_TCP")]
    Connection,
    /// The lookup of UD queue pairs, and multicast.
    #[doc(alias = "RDMA_PS_UDP")]
    Datagram,
}

/// The name by which events refer to an [`Id`]. It is never reused on a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IdKey(pub(super) usize);

/// The connection manager's counterpart of a socket. See the [module](super) for the order of calls.
///
/// A call out of order gives an error. Dropping it disconnects, rejects or leaves, as applies.
#[doc(alias = "rdma_cm_id")]
pub struct Id {
    pub(super) raw: RawId,
    service: Service,
}

impl Id {
    /// Creates an id whose events arrive on `channel`.
    #[doc(alias = "rdma_create_id")]
    pub fn new(channel: &EventChannel, service: Service) -> Result<Self> {
        channel.process().check()?;
        let space = match service {
            Service::Connection => sys::rdma_port_space::RDMA_PS_TCP,
            Service::Datagram => sys::rdma_port_space::RDMA_PS_UDP,
        };
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive, and on success `raw` is a new id of it.
        unsafe {
            sys::minus_one(|| sys::rdma_create_id(channel.raw(), &mut raw, ptr::null_mut(), space))
                .map_err(|errno| Error::os("create a connection-manager id", errno))?;
            Ok(Self::adopt(raw, channel, &mut channel.lock()))
        }
    }

    /// # Safety
    ///
    /// `raw` is a live id of `channel` that nothing else owns.
    pub(super) unsafe fn adopt(raw: *mut sys::rdma_cm_id, channel: &EventChannel, state: &mut State) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self { service: service_of(raw), raw: RawId::adopt(raw, channel, state) } }
    }

    /// The name by which events refer to it.
    pub fn key(&self) -> IdKey {
        IdKey(self.raw.key())
    }

    /// Binds to a local address. A wildcard covers every device, and port 0 picks a free one.
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.raw.check_process()?;
        check_not_loopback(address.ip())?;
        let is_local =
            || address.ip().is_unspecified() || interfaces::owner(address.ip().to_canonical()).is_some();
        self.bind_quietly(address).map_err(|errno| {
            match errno {
                Errno::EADDRNOTAVAIL if address.port() != 0 && is_local() => {
                    in_use(format_args!("bind to {address}"))
                }
                errno => address_error(format_args!("bind to {address}"), errno),
            }
            .caused_by(errno)
        })
    }

    /// Binds without explaining a failure, since the explanation tries addresses itself.
    pub(super) fn bind_quietly(&self, address: SocketAddr) -> Result<(), Errno> {
        let storage = SockaddrStorage::from(scoped(address, None));
        // SAFETY: the address is valid for the call.
        self.raw.call(|raw| unsafe { sys::rdma_bind_addr(raw, pointer(&storage)) })
    }

    /// Starts to deliver [`ConnectRequest`](super::EventKind::ConnectRequest)s. At most `backlog`
    /// wait in the channel, and clients beyond those retry.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, backlog: usize) -> Result<()> {
        self.raw.check_process()?;
        // SAFETY: the id is alive.
        self.raw
            .call(|raw| unsafe { sys::rdma_listen(raw, backlog.try_into().unwrap_or(c_int::MAX)) })
            .map_err(|errno| match (errno, self.local_addr()) {
                (Errno::EADDRNOTAVAIL, Some(address)) => {
                    in_use(format_args!("listen on {address}")).caused_by(errno)
                }
                _ => self.step_error("listen", errno),
            })
    }

    /// Starts to find the device that reaches `peer`, from `source` if given.
    #[doc(alias = "rdma_resolve_addr")]
    pub fn resolve_address(&self, source: Option<SocketAddr>, peer: SocketAddr) -> Result<()> {
        self.raw.check_process()?;
        source.iter().chain([&peer]).try_for_each(|address| check_not_loopback(address.ip()))?;
        let from = source.map(|source| scoped(source, Some(peer)));
        let to = SockaddrStorage::from(scoped(peer, from));
        let from = from.map(SockaddrStorage::from);
        let from = from.as_ref().map_or(ptr::null_mut(), pointer);
        let origin = source.map(|source| format!(" from {}", source.ip())).unwrap_or_default();
        let started = self.raw.start_resolving(|raw| {
            // The call does not wait, but it still writes to the id after its event may have come.
            let _events = self.raw.channel().lock_events();
            // SAFETY: the addresses are valid for the call.
            unsafe { sys::rdma_resolve_addr(raw, from, pointer(&to), RESOLVE_TIMEOUT) }
        });
        started.map_err(|errno| {
            address_error(format_args!("resolve {peer}{origin}"), errno).caused_by(errno).with_peer(peer)
        })
    }

    /// Starts to find the route, once the address is resolved.
    ///
    /// Where the service ibacm runs, this blocks until that has answered, which takes 6 seconds if the peer is silent.
    #[doc(alias = "rdma_resolve_route")]
    pub fn resolve_route(&self) -> Result<()> {
        let step = "resolve a route";
        self.check_device(step)?;
        // SAFETY: the id has a device. The call has finished reading the id before its event can come.
        self.raw
            .start_resolving(|raw| unsafe { sys::rdma_resolve_route(raw, RESOLVE_TIMEOUT) })
            .map_err(|errno| self.step_error(step, errno))
    }

    /// Sends the request to connect, or to look up a datagram service, once the route is resolved.
    ///
    /// On iWARP this may block while it makes a TCP connection, and may itself fail with
    /// [`Refused`](ErrorKind::Refused). Until the answer has come, dropping the id or the queue pair blocks too.
    #[doc(alias = "rdma_connect")]
    pub fn connect(&self, parameters: &Parameters<'_>) -> Result<()> {
        let mut offered = parameters.to_raw("connect", self.limit(REQUEST_LEN, 180))?;
        if self.is_iwarp() {
            self.raw.handshake().asked.get_or_insert(parameters.without_private_data());
        }
        // SAFETY: the id has a device, and the private data is within the library's buffer.
        self.call_on_device("connect", |raw| unsafe {
            parameters.offer_options(raw);
            sys::rdma_connect(raw, &mut offered)
        })
    }

    /// Completes a connection on the client, once its queue pair is in RTS.
    #[doc(alias = "rdma_establish")]
    pub fn establish(&self) -> Result<()> {
        // iWARP has no third message, so the connection exists already.
        let is_iwarp = self.is_iwarp();
        self.answer("establish a connection", &[Message::Response], |raw| {
            // SAFETY: the id has a device.
            if is_iwarp { 0 } else { unsafe { sys::rdma_establish(raw) } }
        })
    }

    /// Accepts the request that brought this id.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&self, parameters: &Parameters<'_>) -> Result<()> {
        let mut offered = parameters.to_raw("accept", self.limit(RESPONSE_LEN, 136))?;
        // SAFETY: the id has a device, and the private data is within the library's buffer.
        self.answer("accept", &[Message::Request], |raw| unsafe {
            parameters.offer_options(raw);
            sys::rdma_accept(raw, &mut offered)
        })
    }

    /// Rejects the request that brought this id, with up to 148 bytes of reason (136 for datagrams).
    #[doc(alias = "rdma_reject")]
    pub fn reject(&self, reason: &[u8]) -> Result<()> {
        let len = check_private_data("reject", reason, self.limit(REJECTION_LEN, 136))?;
        if self.is_iwarp() && self.raw.handshake().unanswered == Some(Message::Response) {
            // It is too late to reject an iWARP server's answer.
            // SAFETY: the id has a device.
            return self.answer("reject", &[Message::Response], |raw| unsafe { sys::rdma_disconnect(raw) });
        }
        // SAFETY: the id has a device, and the reason is within the library's buffer.
        self.answer("reject", &[Message::Request, Message::Response], |raw| unsafe {
            sys::rdma_reject(raw, reason.as_ptr().cast(), len)
        })
    }

    /// Ends the connection, or answers the peer's ending it. Except on iWARP, the queue pair is left as
    /// it is. Move that to ERR too, on every transport.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) -> Result<()> {
        // SAFETY: the id has a device.
        self.call_on_device("disconnect", |raw| unsafe { sys::rdma_disconnect(raw) })
    }

    /// Starts to join a group, on a datagram id that is bound to a device's address or resolved.
    ///
    /// Dropping the id leaves its groups, so use an id for each group that you may leave by itself.
    #[doc(alias = "rdma_join_multicast", alias = "rdma_leave_multicast")]
    pub fn join_multicast(&self, group: IpAddr) -> Result<()> {
        let address = SockaddrStorage::from(SocketAddr::new(group, 0));
        self.raw.prepare_to_join();
        // SAFETY: the id has a device, and the address is valid for the call.
        self.call_on_device(&format!("join {group}"), |raw| unsafe {
            sys::rdma_join_multicast(raw, pointer(&address), ptr::null_mut())
        })?;
        self.raw.leave_when_dropped(address);
        Ok(())
    }

    /// Sets the IP type of service, before resolving the route or listening.
    ///
    /// A client's is the [class](crate::Qos::class) of both directions. A listener's counts only on iWARP, where each
    /// end sets its own. On [a device that would ignore it](crate::Quirks::marks_traffic_class), this is
    /// [`Unsupported`](ErrorKind::Unsupported).
    #[doc(alias = "RDMA_OPTION_ID_TOS")]
    pub fn set_type_of_service(&self, value: u8) -> Result<()> {
        if let Some(device) = self.device_name().filter(|_| self.is_iwarp()) {
            Qos { class: Some(value), ..Qos::default() }.check(&Context::open_named(&device)?)?;
        }
        self.set_option("set the type of service", sys::OPTION_TYPE_OF_SERVICE, value)
    }

    /// Sets the ack timeout that the route proposes to the peer, before resolving it.
    #[doc(alias = "RDMA_OPTION_ID_ACK_TIMEOUT")]
    pub fn set_ack_timeout(&self, timeout: AckTimeout) -> Result<()> {
        self.set_option("set the ack timeout", sys::OPTION_ACK_TIMEOUT, timeout.0)
    }

    /// Lets several ids bind one address, as `SO_REUSEADDR` does. Set it before binding.
    #[doc(alias = "RDMA_OPTION_ID_REUSEADDR")]
    pub fn set_reuse_address(&self, enabled: bool) -> Result<()> {
        self.set_option("set address reuse", sys::OPTION_REUSE_ADDRESS, c_int::from(enabled))
    }

    /// Keeps an IPv6 wildcard from covering IPv4, as `IPV6_V6ONLY` does. Set it before binding.
    #[doc(alias = "RDMA_OPTION_ID_AFONLY")]
    pub fn set_only_v6(&self, enabled: bool) -> Result<()> {
        self.set_option("restrict the address family", sys::OPTION_ONE_FAMILY, c_int::from(enabled))
    }

    /// The local address, once bound or resolved.
    #[doc(alias = "rdma_get_local_addr")]
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.raw.read(Fields::local_addr)
    }

    /// The peer's address, once resolved or requested.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.raw.read(Fields::peer_addr)
    }

    /// The name of its device, once it has one. Make the queue pair on any [`Context`] of that name.
    pub fn device_name(&self) -> Option<String> {
        self.raw.read(Fields::device_name)
    }

    /// Its port on `context`, with the GID and the partition of its local address selected.
    pub fn port(&self, context: &Context) -> Result<Port> {
        let step = "use a connection-manager id";
        let device = self.device_name().ok_or_else(|| no_device(step))?;
        let Some((_, number)) = self.place().filter(|&(name, _)| name == context.listed_name()) else {
            let message =
                format!("cannot {step} on {}: its address is on {device}; open that device", context.name());
            return Err(context.error(ErrorKind::InvalidInput, message));
        };
        let mut port = context.port(number)?;
        if port.link_layer() == LinkLayer::InfiniBand {
            port.select(self.raw.read(Fields::source_gid), None);
            port.partition_index = self.partition_index()?;
        } else if let Some(address) = self.local_addr().filter(|_| port.is_roce()) {
            let interface = match address {
                SocketAddr::V6(address) if address.scope_id() != 0 => Some(address.scope_id()),
                _ => None,
            };
            port.select(address.ip().into(), interface);
        }
        Ok(port)
    }

    /// Whether its address is on `port`, and in that port's partition. It asks the device nothing.
    pub fn is_on(&self, port: &Port) -> bool {
        self.place() == Some((port.listed_name, port.number()))
            && (port.link_layer() != LinkLayer::InfiniBand
                || self.partition_index().ok() == Some(port.partition_index))
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.raw.read(Fields::is_iwarp)
    }

    /// The vendor's options in the peer's message, if that is `message` and waits for its answer.
    pub(super) fn offered_options(&self, message: Message) -> Option<sys::ibv_ece> {
        self.raw.handshake().unanswered.filter(|&unanswered| unanswered == message)?;
        let mut options = sys::zeroed();
        // SAFETY: the one event that writes the options has been read, and the output is valid for the call.
        self.raw.call(|raw| unsafe { sys::rdma_get_remote_ece(raw, &mut options) }).ok().map(|()| options)
    }

    /// The name under which its device was first listed, and the number of its port there.
    pub(super) fn place(&self) -> Option<(DeviceName, u8)> {
        self.raw.read(Fields::place)
    }

    /// The `rdma_cm_id` pointer, valid while this handle lives. Its `context` field is in use.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.as_ptr().cast()
    }

    fn limit(&self, connection: u8, datagram: u8) -> u8 {
        if self.service == Service::Connection { connection } else { datagram }
    }

    /// Many calls would crash librdmacm on an id with no device. An id never loses its device.
    fn check_device(&self, step: &str) -> Result<()> {
        self.raw.check_process()?;
        if self.place().is_none() { Err(no_device(step)) } else { Ok(()) }
    }

    pub(super) fn call_on_device(
        &self,
        step: &str,
        call: impl FnOnce(*mut sys::rdma_cm_id) -> c_int,
    ) -> Result<()> {
        self.check_device(step)?;
        self.raw.call(call).map_err(|errno| self.step_error(step, errno))
    }

    /// Answers the peer's message, once. Such an id has a device.
    ///
    /// The kernel takes an answer out of turn for a rejection, but goes on resending the id's own
    /// last message, and destroying the id then blocks for over a minute.
    fn answer(
        &self,
        step: &str,
        to: &[Message],
        call: impl FnOnce(*mut sys::rdma_cm_id) -> c_int,
    ) -> Result<()> {
        self.raw.check_process()?;
        let result = self.raw.with(|raw| {
            self.raw.handshake().unanswered.filter(|message| to.contains(message)).ok_or(Errno::EINVAL)?;
            sys::minus_one(|| call(raw))?;
            self.raw.handshake().unanswered = None;
            Ok(())
        });
        result.map_err(|errno| self.step_error(step, errno))
    }

    fn step_error(&self, step: &str, errno: Errno) -> Error {
        let place = match (self.local_addr(), self.peer_addr()) {
            (_, Some(peer)) => format!(" for {peer}"),
            (Some(local), None) => format!(" on {local}"),
            (None, None) => String::new(),
        };
        let error = match errno {
            Errno::EINVAL => Error::new(
                ErrorKind::InvalidState,
                format_args!(
                    "cannot {step}{place}: the call is out of order, an argument is invalid, or the peer has gone"
                ),
            ),
            Errno::ECONNREFUSED => {
                Error::new(ErrorKind::Refused, format_args!("cannot {step}{place}: {NOTHING_LISTENS}"))
            }
            Errno::ECONNRESET | Errno::EPIPE => {
                Error::new(ErrorKind::Disconnected, format_args!("cannot {step}{place}: the peer has gone"))
            }
            errno => Error::os(format_args!("{step}{place}"), errno),
        };
        self.raw.read(|fields| fields.locate(error.caused_by(errno)))
    }

    fn set_option<V>(&self, step: &str, name: c_int, mut value: V) -> Result<()> {
        self.raw.check_process()?;
        // SAFETY: the value is valid for the call, and as long as we say.
        self.raw
            .call(|raw| unsafe {
                sys::rdma_set_option(raw, sys::OPTION_LEVEL_ID, name, (&raw mut value).cast(), size_of::<V>())
            })
            .map_err(|errno| self.step_error(step, errno))
    }
}

/// # Safety
///
/// The id is alive.
pub(super) unsafe fn service_of(raw: *const sys::rdma_cm_id) -> Service {
    // SAFETY: the caller's promise, and this field never changes.
    if unsafe { (*raw).ps } == sys::rdma_port_space::RDMA_PS_TCP {
        Service::Connection
    } else {
        Service::Datagram
    }
}

fn no_device(step: &str) -> Error {
    let message = format_args!(
        "cannot {step}: the id has no device yet; bind it to a device's address, or resolve one"
    );
    Error::new(ErrorKind::InvalidState, message)
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Id").field("local", &self.local_addr()).field("peer", &self.peer_addr()).finish()
    }
}
