//! Connection-manager ids.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ptr::{self, NonNull};

use nix::errno::Errno;
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use parking_lot::Mutex;

use super::addresses::{address_error, check_not_loopback, in_use, scoped};
use super::channel::{EventChannel, Message, State};
use super::parameters::{Parameters, REJECTION_LEN, REQUEST_LEN, RESPONSE_LEN, check_private_data};
use crate::device::{Context, Gid, LinkLayer, Port, Qos, interfaces, names};
use crate::error::{DeviceName, Error, ErrorKind, Result, destroyed};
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
    raw: NonNull<sys::rdma_cm_id>,
    key: IdKey,
    service: Service,
    /// Held for every use of `raw`, so that a call which waits holds up no other id.
    calls: Mutex<()>,
    groups: Mutex<Vec<SockaddrStorage>>,
    channel: EventChannel,
}

// SAFETY: `with_raw` and `start_resolving` keep each use of the id apart from the others, and from the events that write to it.
unsafe impl Send for Id {}
// SAFETY: as for `Send`.
unsafe impl Sync for Id {}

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
        state.last_key += 1;
        // SAFETY: the caller's promise.
        unsafe {
            (*raw).context = ptr::without_provenance_mut(state.last_key);
            let service = service_of(raw);
            Self {
                raw: NonNull::new_unchecked(raw),
                key: IdKey(state.last_key),
                service,
                calls: Mutex::new(()),
                groups: Mutex::default(),
                channel: channel.clone(),
            }
        }
    }

    /// The name by which events refer to it.
    pub fn key(&self) -> IdKey {
        self.key
    }

    /// Binds to a local address. A wildcard covers every device, and port 0 picks a free one.
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        self.channel.process().check()?;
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
        self.call(|raw| unsafe { sys::rdma_bind_addr(raw, pointer(&storage)) })
    }

    /// Starts to deliver [`ConnectRequest`](super::EventKind::ConnectRequest)s. At most `backlog`
    /// wait in the channel, and clients beyond those retry.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, backlog: usize) -> Result<()> {
        self.channel.process().check()?;
        // SAFETY: the id is alive.
        self.call(|raw| unsafe { sys::rdma_listen(raw, backlog.try_into().unwrap_or(c_int::MAX)) }).map_err(
            |errno| match (errno, self.local_addr()) {
                (Errno::EADDRNOTAVAIL, Some(address)) => {
                    in_use(format_args!("listen on {address}")).caused_by(errno)
                }
                _ => self.step_error("listen", errno),
            },
        )
    }

    /// Starts to find the device that reaches `peer`, from `source` if given.
    #[doc(alias = "rdma_resolve_addr")]
    pub fn resolve_address(&self, source: Option<SocketAddr>, peer: SocketAddr) -> Result<()> {
        self.channel.process().check()?;
        source.iter().chain([&peer]).try_for_each(|address| check_not_loopback(address.ip()))?;
        let from = source.map(|source| scoped(source, Some(peer)));
        let to = SockaddrStorage::from(scoped(peer, from));
        let from = from.map(SockaddrStorage::from);
        let from = from.as_ref().map_or(ptr::null_mut(), pointer);
        let origin = source.map(|source| format!(" from {}", source.ip())).unwrap_or_default();
        let started = self.start_resolving(|raw| {
            // The call does not wait, but it still writes to the id after its event may have come.
            let _events = self.channel.lock_events();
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
        self.start_resolving(|raw| unsafe { sys::rdma_resolve_route(raw, RESOLVE_TIMEOUT) })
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
            self.channel.lock().id(self.key.0).asked.get_or_insert(parameters.without_private_data());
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
        if self.is_iwarp() && self.unanswered() == Some(Message::Response) {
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
        // SAFETY: the id has a device, and the address is valid for the call.
        self.call_on_device(&format!("join {group}"), |raw| unsafe {
            sys::rdma_join_multicast(raw, pointer(&address), ptr::null_mut())
        })?;
        self.groups.lock().push(address);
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
        self.read(local_addr)
    }

    /// The peer's address, once resolved or requested.
    #[doc(alias = "rdma_get_peer_addr")]
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.read(peer_addr)
    }

    /// The name of its device, once it has one. Make the queue pair on any [`Context`] of that name.
    pub fn device_name(&self) -> Option<String> {
        self.read(device_name)
    }

    /// Its port on `context`, with the GID and the partition of its local address selected.
    pub fn port(&self, context: &Context) -> Result<Port> {
        let step = "use a connection-manager id";
        let device = self.device_name().ok_or_else(|| no_device(step))?;
        if self.listed_name() != Some(context.listed_name()) {
            let message =
                format!("cannot {step} on {}: its address is on {device}; open that device", context.name());
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let mut port = context.port(self.port_number())?;
        if port.link_layer() == LinkLayer::InfiniBand {
            // SAFETY: the union has one member, which is plain data.
            port.select(self.read(|raw| Gid::from_raw(unsafe { raw.route.addr.addr.ibaddr.sgid })), None);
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
        self.listed_name() == Some(port.listed_name)
            && self.port_number() == port.number()
            && (port.link_layer() != LinkLayer::InfiniBand
                || self.partition_index().ok() == Some(port.partition_index))
    }

    pub(super) fn is_iwarp(&self) -> bool {
        // SAFETY: the id keeps librdmacm's own context alive, and that its device.
        let transport =
            self.read(|raw| unsafe { raw.verbs.as_ref().map(|verbs| (*verbs.device).transport_type) });
        transport == Some(sys::ibv_transport_type::IBV_TRANSPORT_IWARP)
    }

    pub(super) fn offered_depths(&self) -> Option<(u8, u8)> {
        self.channel.lock().id(self.key.0).offered_depths
    }

    pub(super) fn unanswered(&self) -> Option<Message> {
        self.channel.lock().id(self.key.0).unanswered
    }

    /// The vendor's options in the peer's message, if that is `message` and waits for its answer.
    pub(super) fn offered_options(&self, message: Message) -> Option<sys::ibv_ece> {
        self.unanswered().filter(|&unanswered| unanswered == message)?;
        let mut options = sys::zeroed();
        // SAFETY: the one event that writes the options has been read, and the output is valid for the call.
        self.call(|raw| unsafe { sys::rdma_get_remote_ece(raw, &mut options) }).ok().map(|()| options)
    }

    pub(super) fn listed_name(&self) -> Option<DeviceName> {
        // SAFETY: the id keeps librdmacm's own context alive, and that its device.
        self.read(|raw| unsafe { raw.verbs.as_ref().map(|verbs| names::listed(verbs.device)) })
    }

    pub(super) fn port_number(&self) -> u8 {
        self.read(|raw| raw.port_num)
    }

    /// The `rdma_cm_id` pointer, valid while this handle lives. Its `context` field is in use.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.as_ptr().cast()
    }

    fn limit(&self, connection: u8, datagram: u8) -> u8 {
        if self.service == Service::Connection { connection } else { datagram }
    }

    fn read<R>(&self, read: impl FnOnce(&sys::rdma_cm_id) -> R) -> R {
        // SAFETY: the id is alive, and nothing writes to it meanwhile.
        self.with_raw(|raw| read(unsafe { &*raw }))
    }

    fn call(&self, call: impl FnOnce(*mut sys::rdma_cm_id) -> c_int) -> Result<(), Errno> {
        self.with_raw(|raw| sys::minus_one(|| call(raw)))
    }

    /// Runs `work` while no other call and no event writes to the id. Only the events that end a resolution do.
    fn with_raw<R>(&self, work: impl FnOnce(*mut sys::rdma_cm_id) -> R) -> R {
        let _calls = self.calls.lock();
        let is_resolving = self.channel.lock().id(self.key.0).is_resolving;
        let _events = is_resolving.then(|| self.channel.lock_events());
        work(self.raw.as_ptr())
    }

    /// Makes a call whose event will write to the id. It is out of order while an earlier one's event is unread.
    fn start_resolving(&self, call: impl FnOnce(*mut sys::rdma_cm_id) -> c_int) -> Result<(), Errno> {
        let _calls = self.calls.lock();
        if std::mem::replace(&mut self.channel.lock().id(self.key.0).is_resolving, true) {
            return Err(Errno::EINVAL);
        }
        sys::minus_one(|| call(self.raw.as_ptr()))
            .inspect_err(|_| self.channel.lock().id(self.key.0).is_resolving = false)
    }

    /// Many calls would crash librdmacm on an id with no device. An id never loses its device.
    fn check_device(&self, step: &str) -> Result<()> {
        self.channel.process().check()?;
        if self.read(|raw| raw.verbs.is_null()) { Err(no_device(step)) } else { Ok(()) }
    }

    pub(super) fn call_on_device(
        &self,
        step: &str,
        call: impl FnOnce(*mut sys::rdma_cm_id) -> c_int,
    ) -> Result<()> {
        self.check_device(step)?;
        self.call(call).map_err(|errno| self.step_error(step, errno))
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
        self.channel.process().check()?;
        let result = self.with_raw(|raw| {
            self.unanswered().filter(|message| to.contains(message)).ok_or(Errno::EINVAL)?;
            sys::minus_one(|| call(raw))?;
            self.channel.lock().id(self.key.0).unanswered = None;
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
        self.read(|raw| locate(error.caused_by(errno), raw))
    }

    fn set_option<V>(&self, step: &str, name: c_int, mut value: V) -> Result<()> {
        self.channel.process().check()?;
        // SAFETY: the value is valid for the call, and as long as we say.
        self.call(|raw| unsafe {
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

/// Gives `error` the id's device and peer, as far as it has them.
pub(super) fn locate(error: Error, raw: &sys::rdma_cm_id) -> Error {
    let error = error.on(device_name(raw).map_or(DeviceName::NONE, |name| DeviceName::new(&name)));
    match peer_addr(raw) {
        Some(peer) => error.with_peer(peer),
        None => error,
    }
}

fn device_name(raw: &sys::rdma_cm_id) -> Option<String> {
    // SAFETY: the id keeps librdmacm's own context alive, and that its device.
    unsafe { raw.verbs.as_ref().map(|verbs| names::current(verbs.device)) }
}

pub(super) fn local_addr(raw: &sys::rdma_cm_id) -> Option<SocketAddr> {
    // SAFETY: the union is a zero-initialised socket-address storage.
    unsafe { socket_addr((&raw const raw.route.addr.src_addr_union).cast()) }
}

pub(super) fn peer_addr(raw: &sys::rdma_cm_id) -> Option<SocketAddr> {
    // SAFETY: as in `local_addr`.
    unsafe { socket_addr((&raw const raw.route.addr.dst_addr_union).cast()) }
}

/// # Safety
///
/// `storage` must point to an initialised `sockaddr_storage`.
unsafe fn socket_addr(storage: *const nix::libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: the caller's promise.
    let storage = unsafe { SockaddrStorage::from_raw(storage, None) }?;
    storage.as_sockaddr_in().map(|&v4| v4.into()).or_else(|| storage.as_sockaddr_in6().map(|&v6| v6.into()))
}

fn pointer(address: &SockaddrStorage) -> *mut nix::libc::sockaddr {
    address.as_ptr().cast_mut()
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

impl Drop for Id {
    fn drop(&mut self) {
        if !self.channel.process().is_current() {
            return std::mem::forget(self.channel.clone());
        }
        // Reading a resolving id's event asks the kernel about it, by a handle that the next id gets once this one has gone.
        let is_resolving = self.channel.lock().id(self.key.0).is_resolving;
        let _events = (is_resolving || !self.groups.get_mut().is_empty()).then(|| self.channel.lock_events());
        for group in self.groups.get_mut() {
            // SAFETY: the id has joined it. Even a failed call frees what the group's unread events point
            // to, so this is done only here, where destroying the id discards them before any can be read.
            unsafe { sys::rdma_leave_multicast(self.raw.as_ptr(), pointer(group)) };
        }
        // SAFETY: we own the id. No event of it that asks the kernel is being read, and the call waits for any other.
        let result = sys::minus_one(|| unsafe { sys::rdma_destroy_id(self.raw.as_ptr()) });
        if !destroyed("connection-manager id", result) {
            std::mem::forget(self.channel.clone());
        }
        let mut state = self.channel.lock();
        state.ids.remove(&self.key.0);
        let device_removed = state.device_removed;
        drop(state);
        if device_removed {
            // librdmacm keeps a removed device open, which blocks its removal, until it lists them.
            // SAFETY: the list is freed once, and only if there is one.
            unsafe {
                if let Some(list) = NonNull::new(sys::rdma_get_devices(ptr::null_mut())) {
                    sys::rdma_free_devices(list.as_ptr());
                }
            }
        }
    }
}
