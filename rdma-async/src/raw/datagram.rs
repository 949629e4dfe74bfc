//! Datagram sockets, with lookup and multicast through the connection manager.

use std::collections::HashSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rdma_core_safe::cm::{EventKind, Id, Parameters, Service};
use rdma_core_safe::internal::{DestinationExt, ErrorExt};
use rdma_core_safe::state::{Known, State};
use rdma_core_safe::transport::Ud;
use rdma_core_safe::{
    BufferPool, Destination, Endpoint, Error, ErrorKind, Port, QueueKey, QueuePairAttributes,
    QueuePairNumber, Request, Result, Transition,
};

use super::data::Data;
use super::listener::listen;
use super::message::Message;
use super::options::Options;
use super::placement::place;
use super::queue::Queue;
use super::receive::Receive;
use super::transfer::Transfer;
use crate::cm::{Link, Listening, Origin, ToSocketAddrs, nearest, try_each};
use crate::resources::{ResourceOptions, Resources};
use crate::slow::{Runner, unblock};
use crate::time::Deadline;
use crate::wake::in_background;

/// A UD queue pair: messages of up to one MTU, to any peer or group, which may be lost. Clones share it.
///
/// A datagram that finds [`Options::receive_depth`] others unread is dropped, and counted in the
/// [`stats`](Self::stats). The device itself drops one that carries the wrong key, without a word to either end.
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
    bound: Option<Arc<Listening>>,
    /// The address of the port's GID, if the program has chosen that GID.
    chosen_address: Option<IpAddr>,
    groups: Mutex<HashSet<IpAddr>>,
    options: Options,
}

impl DatagramSocket {
    /// Makes a socket that peers find by its [`endpoint`](Self::endpoint), or by hearing from it.
    pub fn unbound(options: &Options) -> Result<Self> {
        let (resources, port) = place::<Ud>(None, options)?;
        Self::new(port, resources, None, options)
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
        let (listening, link) = listen(address, Service::Datagram, options).await?;
        let options = options.clone();
        Runner::Background.run(move || Self::answering(listening, link, &options)).await
    }

    /// Makes a socket on the device of `link`, which answers the lookups that `listening` hears.
    fn answering(listening: Arc<Listening>, link: Arc<Link>, options: &Options) -> Result<Self> {
        let (resources, port) = place::<Ud>(Some(link), options)?;
        let socket = Self::new(port.clone(), resources, Some(listening.clone()), options)?;

        let queue = Arc::downgrade(&socket.queue);
        let private_data = options.private_data.clone();
        // This asks the device, so it is done once and here.
        let parameters: Parameters<'static> = Parameters::new(socket.queue.queue_pair());
        listening.requests().observe(move |request| match request {
            Ok((request, _)) if request.id.is_on(&port) => {
                if let Err(error) = request.id.accept(&parameters.private_data(&private_data)) {
                    tracing::debug!("{error}");
                }
            }
            Ok(_) => {}
            Err(error) => shut_down_in_background(&queue, error),
        });
        Ok(socket)
    }

    fn new(
        port: Port,
        resources: Resources,
        bound: Option<Arc<Listening>>,
        options: &Options,
    ) -> Result<Self> {
        let port = resources.context().refresh_port(&port)?;
        let queue = Queue::new(resources, options)?;
        queue.modify(Transition::reset_to_init(&port, options.queue_key))?;
        queue.modify(Transition::init_to_rtr_unconnected())?;
        queue.modify(Transition::rtr_to_rts())?;
        let details = Details {
            chosen_address: queue.resources.has_chosen_gid().then(|| port.ip()).flatten(),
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
        if destination.is_stale() {
            return Transfer::after_renewal(&self.queue, data.into_payload(), destination);
        }
        Transfer::new(&self.queue, Request::send_to(data.into_payload(), destination))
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

    /// What it has done so far, and what it is doing.
    pub fn stats(&self) -> crate::Stats {
        self.queue.handle.stats()
    }

    /// Prepares sending to an endpoint. Keep the result for each peer, by [`Endpoint::id`]: this runs
    /// on a thread pool, because the kernel can take a second to find a peer.
    ///
    /// # Cancel safety
    ///
    /// Dropping it has no effect on the socket.
    pub async fn destination(&self, endpoint: &Endpoint) -> Result<Destination> {
        self.resolve(None, endpoint).await
    }

    /// Makes the destination from the address that the connection manager chose for `link`, or else our own.
    async fn resolve(&self, link: Option<Arc<Link>>, endpoint: &Endpoint) -> Result<Destination> {
        self.queue.driver().check_process()?;
        let domain = self.resources().domain().clone();
        let own = self.port().clone();
        let mut endpoint = *endpoint;
        endpoint.path = endpoint.path.with_qos(self.details.options.qos);
        unblock(move || {
            let port = link.map_or(Ok(own), |link| link.id.port(domain.context()))?;
            Destination::new(&domain, &port, &endpoint)
        })
        .await
    }

    /// Finds the socket that is bound to `address`. Errors and cancel safety are as for
    /// [`Connection::connect`](crate::Connection::connect).
    pub async fn lookup(&self, address: impl ToSocketAddrs) -> Result<Destination> {
        self.queue.driver().check_process()?;
        let options = &self.details.options;
        let deadline = Deadline::after(options.timeout);
        try_each(address, deadline, |peer, deadline| async move {
            let resources =
                ResourceOptions { given: Some(self.resources().clone()), ..ResourceOptions::default() };
            let origin = Origin { resources: &resources, source: self.source_towards(peer.ip()) };
            let link = origin.resolve(Service::Datagram, peer, deadline).await?;
            check_port(&link, self.port())?;
            link.resolve_route(options.qos.class, peer, deadline).await?;
            let asking = link.clone();
            let private_data = options.private_data.clone();
            Runner::Background
                .run(move || asking.id.connect(&Parameters::lookup().private_data(&private_data)))
                .await?;
            match link.limit(deadline, format!("look up {peer}"), link.progress()).await? {
                EventKind::ServiceFound { endpoint, .. } => self.resolve(Some(link), &endpoint).await,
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
        self.queue.driver().check_process()?;
        let deadline = Deadline::after(self.details.options.timeout);
        let this = self.clone();
        let link = match Runner::Background.run(move || this.bind_towards(group)).await? {
            Some(link) => link,
            None => Link::resolved(Service::Datagram, None, (group, 0).into(), deadline).await?,
        };
        check_port(&link, self.port())?;
        let joining = link.clone();
        Runner::Background.run(move || joining.id.join_multicast(group)).await?;
        let EventKind::MulticastJoined(endpoint) =
            link.limit(deadline, format!("join {group}"), link.progress()).await?
        else {
            return Err(Error::new(
                ErrorKind::Protocol,
                format_args!("cannot join {group}: the answer was out of order"),
            ));
        };
        let destination = self.resolve(Some(link.clone()), &endpoint).await?;
        let this = self.clone();
        Runner::Background.run(move || this.attach(group, link, destination)).await
    }

    /// A link that is bound to the local address for `group`, if there is one.
    fn bind_towards(&self, group: IpAddr) -> Result<Option<Arc<Link>>> {
        let source = self.source_towards(group).or_else(|| nearest(self.resources().addresses(), group));
        source.map_or(Ok(None), |source| Link::bound(Service::Datagram, source))
    }

    /// Attaches the queue pair to a group that `link` has joined.
    fn attach(self, group: IpAddr, link: Arc<Link>, destination: Destination) -> Result<Membership> {
        if !self.details.groups.lock().insert(group) {
            return Err(Error::new(
                ErrorKind::AddressInUse,
                format_args!("cannot join {group}: this socket already has"),
            ));
        }
        self.queue
            .queue_pair()
            .attach_multicast(destination.endpoint())
            .inspect_err(|_| self.forget_group(group))?;
        let queue = Arc::downgrade(&self.queue);
        link.mailbox.observe(move |notice| match notice {
            Err(error) if error.kind() == ErrorKind::DeviceRemoved => shut_down_in_background(&queue, error),
            _ => {}
        });
        Ok(Membership { socket: self, group, destination, _link: link })
    }

    fn forget_group(&self, group: IpAddr) {
        self.details.groups.lock().remove(&group);
    }

    /// The local address that the program has chosen, if that can reach `peer`.
    fn source_towards(&self, peer: IpAddr) -> Option<IpAddr> {
        let bound = self.local_addr().map(|address| address.ip());
        let chosen = [self.details.options.source, bound, self.details.chosen_address];
        let is_usable = |ip: &IpAddr| !ip.is_unspecified() && ip.is_ipv4() == peer.to_canonical().is_ipv4();
        chosen.into_iter().flatten().find(is_usable)
    }

    /// Takes an edge of the queue pair's state machine, as [`Connection::modify`](crate::Connection::modify) does.
    pub fn modify<From: State, To: Known>(&self, edge: Transition<Ud, From, To>) -> Result<()> {
        self.queue.modify(edge)?;
        if let Ok(endpoint) = self.endpoint() {
            self.details.queue_key.store(endpoint.queue_key.0, Relaxed);
        }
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
        self.details.bound.as_ref().map(|listening| listening.address)
    }

    /// Its port, with its address and partition selected. After a RESET, give this to the edge to INIT.
    pub fn port(&self) -> &Port {
        &self.details.port
    }

    /// The longest datagram that it can send.
    pub fn max_message_len(&self) -> usize {
        self.details.port.mtu().bytes()
    }

    /// Its device, domain, completion queue and pool.
    pub fn resources(&self) -> &Resources {
        &self.queue.resources
    }

    /// The pool whose buffers it sends with no copy.
    #[inline]
    pub fn pool(&self) -> &BufferPool {
        self.queue.handle.pool()
    }

    /// The `ibv_qp` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.queue.queue_pair().as_raw()
    }
}

/// Checks that a socket on `own` can use the route that the connection manager has found.
fn check_port(link: &Link, own: &Port) -> Result<()> {
    if link.id.is_on(own) {
        return Ok(());
    }
    let device = link.device().unwrap_or_default();
    let message = format_args!(
        "cannot use a socket on {own}: the address is on {device}, in another port or partition; bind it to an address there"
    );
    Err(Error::new(ErrorKind::InvalidInput, message).with_device_named(own.device()))
}

/// Stopping a queue pair takes firmware commands, for which the other links' events must not wait.
fn shut_down_in_background(queue: &Weak<Queue<Ud>>, error: Error) {
    let queue = queue.clone();
    in_background(move || {
        if let Some(queue) = queue.upgrade() {
            queue.shut_down(error);
        }
    });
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
        if !self.socket.queue.driver().is_ours() {
            return;
        }
        if let Err(error) = self.socket.queue.queue_pair().detach_multicast(self.destination.endpoint()) {
            tracing::debug!("{error}");
        }
        self.socket.forget_group(self.group);
    }
}
