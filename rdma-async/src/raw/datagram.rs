//! Datagram sockets, with lookup and multicast through the connection manager.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;
use rdma_core_safe::cm::{EventKind, Id, Parameters, Service};
use rdma_core_safe::state::{Known, State};
use rdma_core_safe::transport::Ud;
use rdma_core_safe::{
    BufferPool, Destination, Endpoint, Error, ErrorKind, LinkLayer, Port, QueueKey, QueuePairAttributes,
    QueuePairNumber, Request, Result, Transition,
};

use super::listener::listen;
use super::message::Message;
use super::options::Options;
use super::queue::Queue;
use super::receive::Receive;
use super::transfer::{Data, Transfer};
use crate::cm::{Link, Notice, ToSocketAddrs, try_each};
use crate::resources::Resources;
use crate::time::Deadline;

/// A UD queue pair: messages of up to one MTU, to any peer or group, which may be lost. Clones share it.
///
/// A datagram that finds [`Options::receive_depth`] others unread, or carries the wrong key, is
/// dropped without a word to either end.
///
/// ```
/// use rdma_async::{DatagramSocket, Options};
///
/// # async_io::block_on(async {
/// # let host = rdma_async::Resources::open()?.port().ip().unwrap();
/// let server = DatagramSocket::bind((host, 0)).await?;
/// let client = DatagramSocket::unbound(&Options::new())?;
/// let to_server = client.lookup(server.local_addr().unwrap()).await?;
/// client.send_to(b"ping", &to_server).await?;
///
/// let (message, sender) = server.recv_from().await?;
/// server.send_to(message.into_buffer(), &server.destination(&sender).await?).await?;
/// assert_eq!(&client.recv_from().await?.0[..], b"ping");
/// # Ok::<(), rdma_async::Error>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct DatagramSocket {
    queue: Arc<Queue<Ud>>,
    details: Arc<Details>,
}

struct Details {
    port: Port,
    /// The key that we expect, and that senders are taken to expect too.
    queue_key: AtomicU32,
    bound: Option<(Arc<Link>, SocketAddr)>,
    groups: Mutex<Vec<IpAddr>>,
    options: Options,
}

impl DatagramSocket {
    /// Makes a socket that peers find by its [`endpoint`](Self::endpoint), or by hearing from it.
    pub fn unbound(options: &Options) -> Result<Self> {
        let resources = options.provider.get(None)?;
        Self::new(resources.port().clone(), resources, None, options)
    }

    /// Makes a socket that answers [`lookup`](Self::lookup)s of `address` by itself, with the default
    /// [`Options`]. With a wildcard address it is on the default device.
    pub async fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(address, &Options::new()).await
    }

    /// As [`bind`](Self::bind), with these options.
    pub async fn bind_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        check_key(options.queue_key)?;
        if options.private_data.len() > 136 {
            return Err(Error::from_static(
                ErrorKind::LimitExceeded,
                "a datagram socket's private data is limited to 136 bytes",
            ));
        }
        let (link, address) = listen(address, Service::Datagram, options).await?;
        let device = link.id.device_name();
        let resources = options.provider.get(device.as_deref())?;
        let port =
            if device.is_some() { link.id.port(resources.context())? } else { resources.port().clone() };
        let socket = Self::new(port, resources, Some((link.clone(), address)), options)?;

        let (queue, private_data) = (Arc::downgrade(&socket.queue), options.private_data.clone());
        link.observe(move |_, notice| match (queue.upgrade(), notice) {
            (Some(queue), Notice::Request(request, _))
                if request.id.device_name().as_deref() == Some(queue.resources.context().name()) =>
            {
                if let Err(error) =
                    request.id.accept(&Parameters::new(queue.queue_pair()).private_data(&private_data))
                {
                    tracing::debug!("{error}");
                }
            }
            (Some(queue), Notice::Failed(error)) => queue.shut_down(error),
            _ => {}
        });
        Ok(socket)
    }

    fn new(
        port: Port,
        resources: Resources,
        bound: Option<(Arc<Link>, SocketAddr)>,
        options: &Options,
    ) -> Result<Self> {
        let queue = Queue::new(resources, options)?;
        queue.modify(Transition::reset_to_init(&port, options.queue_key))?;
        queue.modify(Transition::init_to_rtr_unconnected())?;
        queue.modify(Transition::rtr_to_rts())?;
        let details = Details {
            port,
            queue_key: options.queue_key.0.into(),
            bound,
            groups: Mutex::default(),
            options: options.clone(),
        };
        Ok(Self { queue, details: Arc::new(details) })
    }

    /// Sends a datagram. See [`Transfer`] for its options and its cancel safety.
    #[inline]
    pub fn send_to<'a, D: Data<'a>>(
        &'a self,
        data: D,
        destination: &Destination,
    ) -> Transfer<'a, Ud, D::Returned> {
        Transfer::new(&self.queue, Ok(Request::send_to(data.into_payload(), destination)))
    }

    /// Receives the next datagram, without its routing header, and says who sent it.
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no datagram.
    #[inline]
    pub async fn recv_from(&self) -> Result<(Message, Endpoint)> {
        let completion = Receive::new(&self.queue).await?;
        let sender = completion.sender(QueueKey(self.details.queue_key.load(Relaxed)));
        let message = Message::new(completion)?;
        Ok((
            message,
            sender.ok_or(Error::from_static(ErrorKind::Protocol, "a datagram came with no sender"))?,
        ))
    }

    /// Prepares sending to an endpoint. Keep the result for each peer, by [`Endpoint::id`]: this runs
    /// on a thread pool, because the kernel can take a second to find a peer.
    ///
    /// # Cancel safety
    ///
    /// Dropping it has no effect on the socket.
    pub async fn destination(&self, endpoint: &Endpoint) -> Result<Destination> {
        blocking::unblock(self.resolver(endpoint)).await
    }

    /// It blocks, unless the connection manager has just found the route.
    fn resolver(&self, endpoint: &Endpoint) -> impl FnOnce() -> Result<Destination> + use<> {
        let (domain, port, mut endpoint) =
            (self.resources().domain().clone(), self.details.port.clone(), *endpoint);
        endpoint.path.traffic_class =
            self.details.options.type_of_service.unwrap_or(endpoint.path.traffic_class);
        move || Destination::new(&domain, &port, &endpoint)
    }

    /// Finds the socket that is bound to `address`. Errors and cancel safety are as for
    /// [`Connection::connect`](crate::Connection::connect).
    pub async fn lookup(&self, address: impl ToSocketAddrs) -> Result<Destination> {
        let options = &self.details.options;
        let deadline = Deadline::after(options.timeout);
        try_each(address, deadline, |peer| async move {
            let link = options.hub.link(Service::Datagram)?;
            link.resolve_address(self.source_towards(peer.ip()), peer, deadline).await?;
            link.id.port(self.resources().context())?;
            link.resolve_route(peer, deadline).await?;
            link.id.connect(&Parameters::lookup().private_data(&options.private_data))?;
            match deadline.limit(format!("look up {peer}"), link.progress()).await? {
                EventKind::ServiceFound { endpoint, .. } => self.resolver(&endpoint)(),
                _ => Err(Error::new(
                    ErrorKind::Protocol,
                    format_args!("cannot look up {peer}: its answer was out of order"),
                )),
            }
        })
        .await
    }

    /// Joins a multicast group, until the result is dropped. Dropping the future leaves it too.
    ///
    /// A member also receives what it sends to the group. Joining a group twice is [`AddressInUse`](ErrorKind::AddressInUse).
    pub async fn join_multicast(&self, group: IpAddr) -> Result<Membership> {
        check_key(QueueKey(self.details.queue_key.load(Relaxed)))?;
        if !group.is_multicast() {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format_args!("cannot join {group}: it is not a multicast address"),
            ));
        }
        let options = &self.details.options;
        let (link, deadline) = (options.hub.link(Service::Datagram)?, Deadline::after(options.timeout));
        match self.source_towards(group) {
            Some(source) => link.id.bind((source, 0).into())?,
            None => link.resolve_address(None, (group, 0).into(), deadline).await?,
        }
        link.id.port(self.resources().context())?;
        link.id.join_multicast(group)?;
        let EventKind::MulticastJoined(endpoint) =
            deadline.limit(format!("join {group}"), link.progress()).await?
        else {
            return Err(Error::new(
                ErrorKind::Protocol,
                format_args!("cannot join {group}: the answer was out of order"),
            ));
        };
        let destination = self.resolver(&endpoint)()?;
        let mut groups = self.details.groups.lock();
        if groups.contains(&group) {
            return Err(Error::new(
                ErrorKind::AddressInUse,
                format_args!("cannot join {group}: this socket already has"),
            ));
        }
        self.queue.queue_pair().attach_multicast(&endpoint)?;
        groups.push(group);
        drop(groups);
        let queue = Arc::downgrade(&self.queue);
        link.observe(move |_, notice| match (queue.upgrade(), notice) {
            (Some(queue), Notice::Failed(error)) if error.kind() == ErrorKind::DeviceRemoved => {
                queue.shut_down(error)
            }
            _ => {}
        });
        Ok(Membership { socket: self.clone(), group, destination, _link: link })
    }

    /// The local address that keeps the connection manager on this socket's device.
    fn source_towards(&self, peer: IpAddr) -> Option<IpAddr> {
        let Details { port, options, .. } = &*self.details;
        let own = port.gid().iter().chain(port.gids()).map(|entry| entry.gid.to_ip()).collect::<Vec<_>>();
        let own = own.into_iter().filter(|_| port.link_layer() == LinkLayer::Ethernet);
        let usable = |ip: &IpAddr| match ip {
            IpAddr::V4(ip) => peer.is_ipv4() && !ip.is_unspecified(),
            IpAddr::V6(ip) => peer.is_ipv6() && !ip.is_unspecified() && !ip.is_unicast_link_local(),
        };
        options
            .source
            .into_iter()
            .chain(self.local_addr().map(|address| address.ip()))
            .chain(own)
            .find(usable)
    }

    /// Takes an edge of the queue pair's state machine, as [`Connection::modify`](crate::Connection::modify) does.
    pub fn modify<From: State, To: Known>(&self, edge: Transition<Ud, From, To>) -> Result<()> {
        self.queue.modify(edge)?;
        self.endpoint()
            .iter()
            .for_each(|endpoint| self.details.queue_key.store(endpoint.queue_key.0, Relaxed));
        Ok(())
    }

    /// The queue pair's real state and attributes.
    pub fn query(&self) -> Result<QueuePairAttributes> {
        self.queue.queue_pair().query()
    }

    /// The description that a peer needs in order to send to this socket.
    pub fn endpoint(&self) -> Result<Endpoint> {
        self.queue.queue_pair().endpoint()
    }

    /// The queue pair's number, by which device events refer to it.
    pub fn number(&self) -> QueuePairNumber {
        self.queue.queue_pair().number()
    }

    /// The address that it is bound to, if it is.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.details.bound.as_ref().map(|(_, address)| *address)
    }

    /// The longest datagram that it can send.
    pub fn max_message_len(&self) -> usize {
        self.details.port.mtu().bytes()
    }

    /// Its device, domain, completion queue and pool.
    pub fn resources(&self) -> &Resources {
        &self.queue.resources
    }

    /// The pool that its buffers must come from, or share a domain with.
    #[inline]
    pub fn pool(&self) -> &BufferPool {
        &self.queue.sender.pool
    }

    /// The `ibv_qp` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.queue.queue_pair().as_raw()
    }
}

fn check_key(key: QueueKey) -> Result<()> {
    match key {
        Id::QUEUE_KEY => Ok(()),
        _ => Err(Error::from_static(
            ErrorKind::InvalidInput,
            "the connection manager needs the socket to have the default Q_Key",
        )),
    }
}

impl fmt::Debug for DatagramSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DatagramSocket").field(self.queue.queue_pair()).finish()
    }
}

/// A socket's place in a multicast group. Dropping it leaves the group.
#[must_use = "dropping it leaves the group"]
pub struct Membership {
    socket: DatagramSocket,
    group: IpAddr,
    destination: Destination,
    _link: Arc<Link>,
}

impl Membership {
    /// Where to send in order to reach the group.
    pub fn destination(&self) -> &Destination {
        &self.destination
    }
}

impl fmt::Debug for Membership {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Membership").field(&self.destination).finish()
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut groups = self.socket.details.groups.lock();
        groups.retain(|&group| group != self.group);
        if let Err(error) = self.socket.queue.queue_pair().detach_multicast(self.destination.endpoint()) {
            tracing::debug!("{error}");
        }
    }
}
