//! Raw connections and their verbs.

use std::any::Any;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, Stream};
use rdma_core_safe::state::{Init, Known, Rtr, State};
use rdma_core_safe::transport::{Connected, Rc};
use rdma_core_safe::{
    Buffer, BufferPool, Endpoint, Error, ErrorKind, Failed, FlushPlacement, QueuePairAttributes,
    QueuePairNumber, RemoteRegion, Request, Result, Span, Transition,
};

use super::data::Data;
use super::message::Message;
use super::options::{Options, Tuning};
use super::queue::Queue;
use super::receive::{Receive, delivery, ending};
use super::transfer::Transfer;
use crate::cm::Link;
use crate::maybe;
use crate::resources::Resources;
use crate::stats::Stats;
use crate::time::Deadline;

/// A connected queue pair, RC by default. Clones share it, and any number of tasks may use it at once.
///
/// It adds nothing to the wire, so the peer can be any RDMA program. It keeps receives posted; see
/// [`Options::receive_len`]. When it fails or the peer leaves, every pending future resolves with the
/// cause, after the messages that had arrived.
///
/// Make one with [`connect`](Self::connect) or a [`Listener`](crate::Listener), or without the
/// connection manager by [`unconnected`](Self::unconnected). Dropping the last clone disconnects at
/// once; [`close`](Self::close) first delivers what was sent.
///
/// ```
/// use rdma_async::{Access, Connection, Options};
///
/// # async_io::block_on(async {
/// let options = Options::new();
/// let (a, b): (Connection, Connection) = (Connection::unconnected(&options)?, Connection::unconnected(&options)?);
/// // Two programs would exchange these by any means.
/// a.connect_to(&b.endpoint()?)?;
/// b.connect_to(&a.endpoint()?)?;
///
/// let counter = b.resources().expose(b.pool().zeroed(8)?, Access::REMOTE_ATOMIC)?;
/// assert_eq!(a.fetch_and_add(counter.remote(), 5).await?, 0);
/// a.send(b"added").immediate(5).await?;
/// let message = b.recv().await?;
/// assert_eq!((&message[..], message.immediate()), (&b"added"[..], Some(5)));
/// # Ok::<(), rdma_async::Error>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Connection<T: Connected = Rc> {
    pub(crate) queue: Arc<Queue<T>>,
    pub(super) details: Arc<Details>,
}

pub(super) struct Details {
    pub(super) link: Option<Arc<Link>>,
    pub(super) private_data: Vec<u8>,
    pub(super) tuning: Tuning,
    pub(super) type_of_service: Option<u8>,
    pub(super) timeout: Duration,
}

impl Details {
    pub(super) fn new(options: &Options, link: Option<Arc<Link>>, private_data: Vec<u8>) -> Arc<Self> {
        let (tuning, type_of_service, timeout) = (options.tuning, options.type_of_service, options.timeout);
        Arc::new(Self { link, private_data, tuning, type_of_service, timeout })
    }
}

impl<T: Connected> Connection<T> {
    /// Makes a queue pair in INIT with its receives posted, to connect without the connection manager.
    ///
    /// Name its transport, as in `Connection::<Rc>::unconnected`. Exchange
    /// [`endpoint`](Self::endpoint)s with the peer, and call [`connect_to`](Self::connect_to). Nothing tells
    /// such a connection that its peer has gone, until a send fails. On iWARP both of those calls are
    /// [`Unsupported`](ErrorKind::Unsupported).
    pub fn unconnected(options: &Options) -> Result<Self> {
        let queue = Queue::new(options.provider.get(None)?, options)?;
        queue.modify(Transition::reset_to_init(queue.resources.port(), options.access))?;
        Ok(Self { queue, details: Details::new(options, None, Vec::new()) })
    }

    /// Moves an [`unconnected`](Self::unconnected) queue pair from INIT to RTS, with its options.
    ///
    /// A send that comes before the peer has done the same costs an ack timeout, or on UC is lost.
    /// On RoCE this blocks for up to a second while the kernel looks for a peer that is new to it; see
    /// [`connect_to_async`](Self::connect_to_async).
    pub fn connect_to(&self, peer: &Endpoint) -> Result<()> {
        let Details { tuning, type_of_service, .. } = *self.details;
        match (self as &dyn Any).downcast_ref::<Connection<Rc>>() {
            Some(reliable) => {
                reliable.modify(tuning.to_rtr(edge_to(peer, type_of_service)))?;
                reliable.modify(tuning.to_rts(Transition::rtr_to_rts()))
            }
            None => {
                let mut peer = *peer;
                peer.mtu = tuning.mtu.or(peer.mtu);
                self.modify(edge_to(&peer, type_of_service))?;
                self.modify(Transition::rtr_to_rts())
            }
        }
    }

    /// As [`connect_to`](Self::connect_to), on a thread pool, so that the executor is not held up.
    ///
    /// # Cancel safety
    ///
    /// Once it has been polled, the queue pair may be connected even if this is dropped.
    pub async fn connect_to_async(&self, peer: &Endpoint) -> Result<()> {
        let (this, peer) = (self.clone(), *peer);
        blocking::unblock(move || this.connect_to(&peer)).await
    }

    /// Sends a message. See [`Transfer`] for its options and its cancel safety.
    #[inline]
    pub fn send<'a, D: Data<'a>>(&'a self, data: D) -> Transfer<'a, T, D::Returned> {
        Transfer::new(&self.queue, Ok(Request::send(data.into_payload())))
    }

    /// Writes to the start of `remote`. See [`Transfer`] for its options and its cancel safety.
    #[inline]
    pub fn write<'a, D: Data<'a>>(&'a self, data: D, remote: RemoteRegion) -> Transfer<'a, T, D::Returned> {
        Transfer::new(&self.queue, Ok(Request::write(data.into_payload(), remote)))
    }

    /// Receives the next message. After the last one of a peer that has closed or died, the error is
    /// [`Disconnected`](ErrorKind::Disconnected).
    ///
    /// Once in 128 times it yields although a message is there, so that a busy loop lets other tasks run.
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no message. If several tasks wait, each message goes to one of them.
    #[inline]
    pub async fn recv(&self) -> Result<Message> {
        self.check_receives(false)?;
        Message::new(Receive::new(&self.queue).await?)
    }

    /// Waits until all that was sent has completed, cancelled sends included, and then disconnects.
    ///
    /// It disconnects even if that fails or exceeds [`Options::timeout`]. Messages that have arrived
    /// can still be received. If it is cancelled, the connection stays open.
    ///
    /// After an [`unsignalled`](Transfer::unsignalled) send it must ask with an empty WRITE. If the
    /// peer's queue pair allows no WRITEs, make the last send an ordinary one instead.
    ///
    /// On iWARP it asks with an empty READ whether all has arrived. It fails if the peer leaves before it has
    /// answered, since nothing then shows what it got. It can also fail if a Soft-iWARP peer is sending just then.
    pub async fn close(&self) -> Result<()> {
        let delivery = async {
            if self.queue.driver().with(|locked| locked.ends_unsignalled(self.queue.pair())) {
                self.write(b"", RemoteRegion::default()).await?;
            }
            delivery(&self.queue).await?;
            let (driver, pair) = (self.queue.driver(), self.queue.pair());
            if driver.with(|locked| locked.is_unconfirmed(pair)) {
                driver.with(|locked| locked.confirm(pair))?;
                delivery(&self.queue).await?;
            }
            Ok(())
        };
        let delivered = Deadline::after(self.details.timeout).limit("deliver what was sent", delivery).await;
        self.shut_down(Error::from_static(ErrorKind::Closed, "the connection was closed"));
        delivered.map_err(|error| self.queue.locate(error))
    }

    /// Waits until the connection has ended, and returns why. Messages that had arrived can still be received.
    pub async fn closed(&self) -> Error {
        ending(&self.queue).await
    }

    /// The messages that [`recv`](Self::recv) would return. It ends when either end disconnects, and after any
    /// other error that has ended the connection. It keeps the connection open, and cancelling `next` loses nothing.
    pub fn messages(&self) -> impl Stream<Item = Result<Message>> + Send + Unpin + use<T> {
        let state = Some(Self { queue: self.queue.clone(), details: self.details.clone() });
        Box::pin(stream::unfold(state, |connection| async move {
            let connection = connection?;
            match connection.recv().await {
                Err(error) if matches!(error.kind(), ErrorKind::Closed | ErrorKind::Disconnected) => None,
                Err(error) if error.kind() != ErrorKind::OutOfResources => Some((Err(error), None)),
                received => Some((received, Some(connection))),
            }
        }))
    }

    /// What it has done so far, and what it is doing.
    pub fn stats(&self) -> Stats {
        self.queue.stats()
    }

    pub(crate) fn shut_down(&self, error: Error) {
        self.queue.shut_down(error);
        if let Some(link) = &self.details.link {
            // This fails only if the connection has already ended.
            let _ = link.id.disconnect();
        }
    }

    /// Takes an edge of the queue pair's state machine, checked at run time.
    ///
    /// ERR and RESET fail all pending futures with [`Cancelled`](ErrorKind::Cancelled). In SQD sends
    /// wait. The move from RESET to INIT posts new receives, and `connect_to` can follow it.
    pub fn modify<From: State, To: Known>(&self, edge: Transition<T, From, To>) -> Result<()> {
        self.queue.modify(edge)
    }

    /// The queue pair's real state and attributes.
    pub fn query(&self) -> Result<QueuePairAttributes> {
        self.queue.queue_pair().query()
    }

    /// The description that a peer needs for `connect_to`.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let mut endpoint = self.queue.queue_pair().endpoint()?;
        endpoint.mtu = self.details.tuning.mtu.or(endpoint.mtu);
        endpoint.responder_depth = self.details.tuning.responder_depth.or(endpoint.responder_depth);
        Ok(endpoint)
    }

    /// The queue pair's number, by which device events refer to it.
    pub fn number(&self) -> QueuePairNumber {
        self.queue.queue_pair().number()
    }

    /// The local address, if the connection manager made the connection.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.details.link.as_ref()?.id.local_addr()
    }

    /// The peer's address, if the connection manager made the connection.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.details.link.as_ref()?.id.peer_addr()
    }

    /// The peer's private data, padded with zeros to its limit.
    pub fn peer_private_data(&self) -> &[u8] {
        &self.details.private_data
    }

    /// Its device, domain, completion queue and pool.
    #[inline]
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

impl Connection<Rc> {
    /// Fills the selected bytes of `buffer` from the start of `remote`. A buffer from
    /// [`with_capacity`](BufferPool::with_capacity) has none selected yet. See [`Transfer`] for its
    /// cancel safety.
    #[inline]
    pub fn read(&self, buffer: Buffer, remote: RemoteRegion) -> Transfer<'_, Rc, Buffer> {
        Transfer::new(&self.queue, Ok(Request::read(buffer, remote)))
    }

    /// Fills a [`Span`] or a whole [`Region`](crate::Region) from the start of `remote`. See [`Transfer`] for its
    /// cancel safety.
    #[inline]
    pub fn read_into<'a>(&'a self, span: impl Into<Span<'a>>, remote: RemoteRegion) -> Transfer<'a, Rc, ()> {
        Transfer::new(&self.queue, Ok(Request::read_into(span, remote)))
    }

    /// Replaces the `u64` at the start of `remote` with `new` if it equals `expected`, and yields the
    /// earlier value either way. `remote` must be aligned to 8. See [`Transfer`] for its cancel safety.
    #[inline]
    pub fn compare_and_swap(&self, remote: RemoteRegion, expected: u64, new: u64) -> Transfer<'_, Rc, u64> {
        Transfer::new(
            &self.queue,
            self.word().map(|old| Request::compare_and_swap(old, remote, expected, new)),
        )
    }

    /// Adds to the `u64` at the start of `remote`, wrapping, and yields the earlier value. `remote`
    /// must be aligned to 8. See [`Transfer`] for its cancel safety.
    #[inline]
    pub fn fetch_and_add(&self, remote: RemoteRegion, addend: u64) -> Transfer<'_, Rc, u64> {
        Transfer::new(&self.queue, self.word().map(|old| Request::fetch_and_add(old, remote, addend)))
    }

    /// Stores `value` in the `u64` at the start of `remote`, all at once and after the earlier WRITEs and flushes.
    /// `remote` must be aligned to 8. This needs [`Options::atomic_writes`]. See [`Transfer`] for its cancel safety.
    pub fn atomic_write(&self, remote: RemoteRegion, value: u64) -> Transfer<'_, Rc, ()> {
        Transfer::new(&self.queue, Ok(Request::atomic_write(remote, value)))
    }

    /// Finishes once the earlier WRITEs to `remote` have got as far as `placement`. This needs
    /// [`Options::flushes`]. See [`Transfer`] for its cancel safety.
    #[doc(alias = "ibv_wr_flush")]
    pub fn flush_remote(&self, remote: RemoteRegion, placement: FlushPlacement) -> Transfer<'_, Rc, ()> {
        Transfer::new(&self.queue, Ok(Request::flush(remote, placement)))
    }

    #[inline]
    fn word(&self) -> Result<Buffer, Failed<Option<Buffer>>> {
        self.pool().copy_from(&[0; 8]).map_err(|error| Failed::new(error, None))
    }
}

fn edge_to<T: Connected>(peer: &Endpoint, type_of_service: Option<u8>) -> Transition<T, Init, Rtr> {
    maybe(Transition::init_to_rtr(peer), type_of_service, Transition::traffic_class)
}

impl<T: Connected> fmt::Debug for Connection<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("queue_pair", self.queue.queue_pair())
            .field("peer", &self.peer_addr())
            .finish()
    }
}
