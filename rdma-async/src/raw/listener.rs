//! Listening for connections.

use std::fmt;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::future::{Either, select};
use futures::stream::{self, BoxStream, Stream, StreamExt};
use parking_lot::Mutex;
use rdma_core_safe::cm::{Offer, Service};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Error, ErrorKind, Result};

use super::connection::Connection;
use super::options::Options;
use crate::cm::{Link, Listening, ToSocketAddrs, try_each};
use crate::mailbox::Mailbox;
use crate::resources::QueueCache;
use crate::slow::{Runner, unblock};
use crate::stats::ListenerStats;
use crate::time::Deadline;

/// Accepts RC connections through the connection manager.
///
/// Accepting never waits for the client, so a slow or vanished one holds up nobody. Up to 1,024
/// requests wait to be accepted, and more are rejected. Connections outlive their listener.
///
/// They share a completion queue, and each has a protection domain of its own unless the options give
/// [`resources`](Options::resources).
///
/// ```
/// use rdma_async::{Connection, Listener};
///
/// # async_io::block_on(async {
/// # let host = rdma_async::Resources::open()?.port().ip().unwrap();
/// let listener = Listener::bind((host, 0)).await?;
/// let (client, (server, from)) =
///     futures::try_join!(Connection::connect(listener.local_addr()), listener.accept())?;
/// assert_eq!(Some(from), client.local_addr());
///
/// client.send(b"ping").await?;
/// assert_eq!(&server.recv().await?[..], b"ping");
/// # Ok::<(), rdma_async::Error>(()) }).unwrap();
/// ```
pub struct Listener {
    listening: Arc<Listening>,
    options: Options,
    queues: Arc<QueueCache>,
    acceptor: Acceptor<Connection>,
}

impl Listener {
    /// Listens with the default [`Options`]. A wildcard address covers every device, and port 0 picks
    /// a free one. RDMA's ports are apart from TCP's, except on Soft-iWARP.
    pub async fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(address, &Options::new()).await
    }

    /// As [`bind`](Self::bind). [`accept`](Self::accept) gives each connection these options.
    pub async fn bind_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        options.check::<Rc>()?;
        let (listening, _) = listen(address, Service::Connection, options).await?;
        Ok(Self {
            listening,
            options: options.clone(),
            queues: QueueCache::of_listener().into(),
            acceptor: Acceptor::new(),
        })
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.listening.address
    }

    /// Accepts the next client that is still there, and returns it with its address.
    ///
    /// An error, such as running out of locked memory, rejects that client and leaves the listener usable.
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no request. A client that it had begun to accept goes to the next call of this.
    pub async fn accept(&self) -> Result<(Connection, SocketAddr)> {
        let next = || async {
            let request = self.next_request().await?;
            let options = self.options.clone();
            Ok((request.peer_addr(), move || request.accept(&options)))
        };
        self.acceptor.accept(next).await
    }

    /// The connections that [`accept`](Self::accept) would return, without end.
    pub fn incoming(&self) -> Incoming<'_, Connection> {
        Incoming::new(self, |listener| async { Ok(listener.accept().await?.0) })
    }

    /// As [`incoming`](Self::incoming), for a stream that owns the listener.
    pub fn into_incoming(self) -> Incoming<'static, Connection> {
        Incoming::new(Arc::new(self), |listener| async move { Ok(listener.accept().await?.0) })
    }

    /// What it has done so far.
    pub fn stats(&self) -> ListenerStats {
        ListenerStats { waiting: self.listening.requests().len(), ..*self.listening.counts().lock() }
    }

    /// The next request, to look at before accepting or rejecting it.
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no request.
    pub async fn next_request(&self) -> Result<ConnectRequest> {
        loop {
            let (link, offer) = self.listening.requests().next().await?;
            if let (Some(local), Some(peer)) = (link.id.local_addr(), link.id.peer_addr())
                && !has_left(&link)
            {
                return Ok(ConnectRequest {
                    link,
                    offer,
                    local,
                    peer,
                    counts: self.listening.counts().clone(),
                    queues: self.queues.clone(),
                    class: self.listening.class,
                });
            }
            // Hundreds of clients may have given up, and each costs a few system calls.
            drop(link);
            futures_lite::future::yield_now().await;
        }
    }
}

/// Accepts on the thread pool. Each result waits here, and not in the future that asked for it, so a future that is
/// dropped or forgotten loses no client.
pub(crate) struct Acceptor<C>(Arc<Mailbox<Result<(C, SocketAddr)>>>);

impl<C: Send + 'static> Acceptor<C> {
    pub(crate) fn new() -> Self {
        Self(Mailbox::new())
    }

    /// `next` waits for a request, and gives its address and the slow call that accepts it.
    pub(crate) async fn accept<F, A>(&self, next: impl Fn() -> F) -> Result<(C, SocketAddr)>
    where
        F: Future<Output = Result<(SocketAddr, A)>>,
        A: FnOnce() -> Result<C> + Send + 'static,
    {
        loop {
            let (peer, accept) = match select(pin!(self.0.next()), pin!(next())).await {
                Either::Left((accepted, _)) => return accepted?,
                Either::Right((request, _)) => request?,
            };
            let results = self.0.clone();
            // On RoCE the kernel may wait a second for the client's address, so this is no job for the background.
            unblock(move || match accept() {
                Err(error) if error.kind() == ErrorKind::Disconnected => {}
                accepted => results.deliver(Ok(accepted.map(|connection| (connection, peer)))),
            })
            .await;
        }
    }
}

impl<C> fmt::Debug for Acceptor<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acceptor").finish_non_exhaustive()
    }
}

/// The kernel forgets a request as soon as its client gives up, before it tells us.
fn has_left(link: &Link) -> bool {
    link.mailbox.has_failed()
        || link.id.init_to_rtr().is_err_and(|error| error.kind() == ErrorKind::InvalidState)
}

pub(super) async fn listen(
    address: impl ToSocketAddrs,
    service: Service,
    options: &Options,
) -> Result<(Arc<Listening>, Arc<Link>)> {
    let class = options.qos.class;
    let start = |address, _| Runner::Background.run(move || Listening::start(service, address, class));
    try_each(address, Deadline::after(options.timeout), start).await
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local_addr()).finish()
    }
}

/// An endless stream of accepted connections. Cancelling `next` loses none.
#[must_use = "streams do nothing unless polled"]
pub struct Incoming<'a, C>(BoxStream<'a, Result<C>>);

impl<'a, C> Incoming<'a, C> {
    pub(crate) fn new<L: Clone + Send + 'a, F: Future<Output = Result<C>> + Send + 'a>(
        listener: L,
        accept: fn(L) -> F,
    ) -> Self {
        Self(stream::repeat(listener).then(accept).boxed())
    }
}

impl<C> Stream for Incoming<'_, C> {
    type Item = Result<C>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

impl<C> fmt::Debug for Incoming<'_, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").finish_non_exhaustive()
    }
}

/// A client that waits for an answer. Dropping it rejects the client, with no reason.
pub struct ConnectRequest {
    link: Arc<Link>,
    offer: Offer,
    local: SocketAddr,
    peer: SocketAddr,
    counts: Arc<Mutex<ListenerStats>>,
    queues: Arc<QueueCache>,
    /// The listener's type of service.
    class: Option<u8>,
}

impl ConnectRequest {
    /// The client's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// The address that the client connects to.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The client's private data, padded with zeros to 56 bytes.
    pub fn private_data(&self) -> &[u8] {
        &self.offer.private_data
    }

    /// Accepts, without waiting for the client. Sends wait for the client's confirmation, and the connection fails
    /// if that takes longer than [`Options::timeout`].
    ///
    /// If the client has already left, the error is [`Disconnected`](ErrorKind::Disconnected). After any other error it is
    /// rejected, and told if the cause was a shortage.
    pub fn accept(self, options: &Options) -> Result<Connection> {
        match Connection::accept(self.link.clone(), self.offer, options, &self.queues, self.class) {
            Ok(connection) => {
                self.counts.lock().accepted += 1;
                Ok(connection)
            }
            Err(error)
                if error.kind() == ErrorKind::Disconnected
                    || error.kind() == ErrorKind::InvalidState && has_left(&self.link) =>
            {
                Err(Error::new(
                    ErrorKind::Disconnected,
                    format_args!("cannot accept {}: it has left", self.peer),
                ))
            }
            Err(error) => {
                self.counts.lock().errors += 1;
                if error.kind() == ErrorKind::OutOfResources {
                    // Only the client may have anybody watching. This fails if it has left.
                    let _ = self
                        .link
                        .id
                        .reject(b"the server is short of locked memory (`ulimit -l`) or of another resource");
                }
                Err(error)
            }
        }
    }

    /// As [`accept`](Self::accept), on a thread pool, so that the executor is not held up.
    ///
    /// # Cancel safety
    ///
    /// Dropping it rejects the client, or disconnects it.
    pub async fn accept_async(self, options: &Options) -> Result<Connection> {
        let options = options.clone();
        unblock(move || self.accept(&options)).await
    }

    /// Rejects with up to 148 bytes of reason, which the client finds in [`Error::rejection`].
    pub fn reject(self, reason: &[u8]) -> Result<()> {
        self.link.id.reject(reason)
    }
}

impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectRequest").field("peer", &self.peer).finish_non_exhaustive()
    }
}
