//! Raw connections and their verbs.

use std::any::Any;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use futures::stream::{self, Stream};
use rdma_core_safe::internal::RcRequestExt;
use rdma_core_safe::state::{Known, State};
use rdma_core_safe::transport::{Connected, Rc};
use rdma_core_safe::{
    Buffer, BufferPool, Endpoint, Error, ErrorKind, FlushPlacement, Qos, QueuePairAttributes,
    QueuePairNumber, RemoteRegion, Request, Result, Span, Transition,
};

use super::data::Data;
use super::keep_alive::Prober;
use super::message::Message;
use super::options::{Options, Tuning};
use super::placement::place;
use super::queue::Queue;
use super::receive::Receive;
use super::transfer::Transfer;
use crate::cm::Link;
use crate::driver::{Pair, Scope, Topic};
use crate::exit;
use crate::resources::Resources;
use crate::slow::Runner;
use crate::stats::Stats;
use crate::time::Deadline;

/// A connected queue pair, RC by default. Clones share it, and any number of tasks may use it at once.
///
/// It has no protocol of its own, so the peer can be any RDMA program. It keeps receives posted; see
/// [`Options::receive_len`]. When it fails or the peer leaves, every pending future resolves with the
/// cause, after the messages that had arrived.
///
/// Make one with [`connect`](Self::connect) or a [`Listener`](crate::Listener), or without the
/// connection manager by [`unconnected`](Self::unconnected). Dropping the last clone disconnects, in the
/// background if something that a call has said Ok for has yet to arrive. [`close`](Self::close) tells whether it has.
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
    pub(super) details: Arc<Details<T>>,
}

/// What only the program's handles hold, so that dropping it means that the last has gone.
pub(super) struct Details<T: Connected> {
    /// It is destroyed before the link, which would otherwise disconnect a queue pair that still answers.
    queue: Arc<Queue<T>>,
    link: Option<Arc<Link>>,
    private_data: Vec<u8>,
    tuning: Tuning,
    qos: Qos,
    _keep_alive: Option<Arc<Prober<T>>>,
}

impl<T: Connected> Drop for Details<T> {
    fn drop(&mut self) {
        if self.queue.debtor.get().is_some() && self.queue.owes() {
            self.queue.clone().linger(self.link.take());
        }
    }
}

const CLOSED: Error = Error::from_static(ErrorKind::Closed, "the connection was closed");
const FENCED: Error = Error::from_static(ErrorKind::Closed, "the connection was fenced");

impl<T: Connected> Connection<T> {
    pub(super) fn new_queue(resources: Resources, options: &Options) -> Result<Arc<Queue<T>>> {
        let is_acknowledged = T::RELIABLE && !resources.context().quirks().sends_complete_before_delivery();
        if options.keep_alive.is_some() && !is_acknowledged {
            let message = "cannot keep a connection alive on UC or iWARP, where no WRITE is acknowledged; send messages \
                           of your own, or use a managed connection";
            return Err(Error::from_static(ErrorKind::Unsupported, message));
        }
        Queue::new(resources, options)
    }

    pub(super) fn new(
        queue: Arc<Queue<T>>,
        options: &Options,
        link: Option<Arc<Link>>,
        private_data: Vec<u8>,
    ) -> Self {
        if T::RELIABLE && options.managed.is_none() {
            queue.debtor.get_or_init(|| exit::Registration::new(Arc::<Queue<T>>::downgrade(&queue)));
        }
        let details = Details {
            queue: queue.clone(),
            link,
            private_data,
            tuning: options.tuning,
            qos: options.qos,
            _keep_alive: options.keep_alive.map(|period| Prober::start(&queue, period)),
        };
        Self { queue, details: details.into() }
    }

    /// Makes a queue pair in INIT with its receives posted, to connect without the connection manager.
    ///
    /// Name its transport, as in `Connection::<Rc>::unconnected`. Exchange
    /// [`endpoint`](Self::endpoint)s with the peer, and call [`connect_to`](Self::connect_to). Nothing tells
    /// such a connection that its peer has gone, until a send or a [probe](Options::keep_alive) fails. On iWARP both of those calls are
    /// [`Unsupported`](ErrorKind::Unsupported).
    pub fn unconnected(options: &Options) -> Result<Self> {
        let (resources, port) = place::<T>(None, options)?;
        let queue = Self::new_queue(resources, options)?;
        queue.modify(Transition::reset_to_init(&port, options.access))?;
        Ok(Self::new(queue, options, None, Vec::new()))
    }

    /// As [`unconnected`](Self::unconnected), on a thread pool, so that the executor is not held up.
    pub async fn unconnected_async(options: &Options) -> Result<Self> {
        let options = options.clone();
        Runner::Background.run(move || Self::unconnected(&options)).await
    }

    /// Moves an [`unconnected`](Self::unconnected) queue pair from INIT to RTS, with its options.
    ///
    /// A send that comes before the peer has done the same costs an ack timeout, or on UC is lost.
    /// On RoCE this blocks for up to a second while the kernel looks for a peer that is new to it; see
    /// [`connect_to_async`](Self::connect_to_async).
    pub fn connect_to(&self, peer: &Endpoint) -> Result<()> {
        let Details { tuning, qos, .. } = *self.details;
        match (self as &dyn Any).downcast_ref::<Connection<Rc>>() {
            Some(reliable) => {
                reliable.modify(tuning.to_rtr(Transition::init_to_rtr(peer).qos(qos)))?;
                reliable.modify(tuning.to_rts(Transition::rtr_to_rts()))
            }
            None => {
                let mut peer = *peer;
                peer.mtu = tuning.mtu.or(peer.mtu);
                self.modify(Transition::init_to_rtr(&peer).qos(qos))?;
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
        let peer = *peer;
        self.run_on(Runner::Pool, move |this| this.connect_to(&peer)).await?
    }

    /// Makes a slow call on another thread.
    async fn run_on<R: Send + 'static>(
        &self,
        runner: Runner,
        call: impl FnOnce(&Self) -> R + Send + 'static,
    ) -> Result<R> {
        self.queue.driver().check_process()?;
        let this = self.clone();
        Ok(runner.run(move || call(&this)).await)
    }

    /// Sends a message. See [`Transfer`] for its options and its cancel safety.
    #[inline]
    pub fn send<'a, D: Data<'a>>(&'a self, data: D) -> Transfer<'a, T, D::Returned> {
        Transfer::new(&self.queue, Request::send(data.into_payload()))
    }

    /// Writes to the start of `remote`. See [`Transfer`] for its options and its cancel safety.
    #[inline]
    pub fn write<'a, D: Data<'a>>(&'a self, data: D, remote: RemoteRegion) -> Transfer<'a, T, D::Returned> {
        Transfer::new(&self.queue, Request::write(data.into_payload(), remote))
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

    /// Waits until all that was started on the connection before this has finished, whatever became of its futures.
    /// What is started later waits behind it.
    ///
    /// Ok means that the peer's device has taken all of it, or on UC that all has left. So none of it moves any more
    /// at either end.
    ///
    /// After an [`unsignalled`](Transfer::unsignalled) send it asks with an empty WRITE. A peer whose queue pair allows
    /// no WRITEs ends the connection over that, once it has the rest. On iWARP it asks with an empty READ, which can end
    /// the connection if a Soft-iWARP peer is sending just then.
    ///
    /// # Errors
    ///
    /// The cause, if the connection ended before all was known to have arrived. Our own memory is free again, but packets
    /// may still be on their way to the peer's, which must [`fence`](Self::fence).
    ///
    /// # Cancel safety
    ///
    /// Dropping it has no effect on the other requests.
    pub async fn drain(&self) -> Result<()> {
        self.queue.drain().await
    }

    /// [Drains](Self::drain), and then disconnects.
    ///
    /// It disconnects even if that fails, or if the peer takes no request for a whole [`Options::timeout`]. Messages that have
    /// arrived can still be received. If it is cancelled before it has drained, the connection stays open.
    pub async fn close(&self) -> Result<()> {
        self.queue.driver().check_process()?;
        // Another task may send meanwhile, and be told Ok.
        let stop_if_settled = |pair: &mut Pair, scope: &mut Scope<'_>| {
            (!pair.owes(scope)).then(|| pair.stop_posting(scope, CLOSED))
        };
        let mut delivered = self.queue.deliver().await;
        let rest = async {
            while self.queue.handle.with_current(stop_if_settled).is_none() {
                self.queue.drain().await?;
            }
            Ok(())
        };
        if delivered.is_ok() {
            delivered = Deadline::after(self.queue.timeout).limit("deliver what was sent", rest).await;
        }
        self.run_on(Runner::Background, |this| this.shut_down(CLOSED)).await?;
        delivered.map_err(|error| self.queue.locate(error))
    }

    /// Ends the connection at once, for all its clones. Once this has returned Ok, nothing of the peer's can land or be
    /// read through it, and no request of ours touches memory any more. That holds though the peer is dead, or its packets
    /// are still on their way. It waits for nothing but our own device.
    ///
    /// What has not been delivered is lost, so [`drain`](Self::drain) first if that matters. Pending futures fail with
    /// [`Closed`](ErrorKind::Closed), unless the connection had already ended. Messages and immediates that had arrived
    /// can still be received and counted.
    ///
    /// # Errors
    ///
    /// Those of [`QueuePair::fence`](crate::verbs::QueuePair::fence). The connection has ended all the same.
    ///
    /// # Cancel safety
    ///
    /// Once it has been polled, it goes on in the background. Call it again to learn when it is done.
    pub async fn fence(&self) -> Result<()> {
        self.queue.driver().check_process()?;
        self.queue.stop_posting(FENCED);
        let fence = |this: &Self| {
            let fenced = this.queue.fence(FENCED);
            this.disconnect();
            fenced
        };
        self.run_on(Runner::Background, fence).await?.map_err(|error| self.queue.locate(error))
    }

    /// What [`closed`](Self::closed) would return now, if the connection has ended.
    ///
    /// [`Closed`](ErrorKind::Closed) means that we ended it, and [`Disconnected`](ErrorKind::Disconnected) that the peer
    /// did. Any other kind is a failure. An error of any call also [tells](Error::ended_connection) whether it was the end.
    pub fn close_reason(&self) -> Option<Error> {
        if let Err(error) = self.queue.driver().check_process() {
            return Some(error);
        }
        let reason = self.queue.handle.with_current(|pair, _| pair.health.cause().cloned());
        reason.map(|error| self.queue.locate(error))
    }

    /// Waits until the connection has ended, and returns why. Messages that had arrived can still be received.
    pub async fn closed(&self) -> Error {
        if let Err(error) = self.queue.driver().check_process() {
            return error;
        }
        self.queue.locate(self.queue.handle.until(Topic::End, |pair, _| pair.health.ending()).await)
    }

    /// The messages that [`recv`](Self::recv) would return. It ends when either end disconnects, and after any
    /// other error that has ended the connection. It keeps the connection open, and cancelling `next` loses nothing.
    pub fn messages(&self) -> impl Stream<Item = Result<Message>> + Send + Unpin + use<T> {
        Box::pin(stream::unfold(Some(self.clone()), |connection| async move {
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
        self.queue.handle.stats()
    }

    pub(crate) fn shut_down(&self, error: Error) {
        self.queue.shut_down(error);
        self.disconnect();
    }

    fn disconnect(&self) {
        if let Some(link) = &self.details.link {
            link.disconnect();
        }
    }

    /// Takes an edge of the queue pair's state machine, checked at run time.
    ///
    /// ERR and RESET fail all pending futures with [`Cancelled`](ErrorKind::Cancelled). In SQD sends
    /// wait. The move from RESET to INIT posts new receives, and `connect_to` can follow it.
    pub fn modify<From: State, To: Known>(&self, edge: Transition<T, From, To>) -> Result<()> {
        self.queue.modify(edge)
    }

    /// As [`modify`](Self::modify), on a thread pool, so that the executor is not held up.
    ///
    /// # Cancel safety
    ///
    /// Once it has been polled, the edge is taken even if this is dropped.
    pub async fn modify_async<From: State, To: Known>(&self, edge: Transition<T, From, To>) -> Result<()> {
        self.run_on(Runner::Pool, move |this| this.modify(edge)).await?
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
        endpoint.path.traffic_class = self.details.qos.class.unwrap_or(0);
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

    /// The pool whose buffers it posts with no copy.
    #[inline]
    pub fn pool(&self) -> &BufferPool {
        self.queue.handle.pool()
    }

    /// The `ibv_qp` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.queue.queue_pair().as_raw()
    }
}

impl Connection<Rc> {
    /// Fills the selected bytes of `buffer` from the start of `remote`. One that has room but nothing selected, as
    /// from [`with_capacity`](BufferPool::with_capacity), is refused. See [`Transfer`] for its cancel safety.
    #[inline]
    pub fn read(&self, buffer: Buffer, remote: RemoteRegion) -> Transfer<'_, Rc, Buffer> {
        Transfer::new(&self.queue, Request::read(buffer, remote))
    }

    /// Fills a [`Span`] or a whole [`Region`](crate::Region) from the start of `remote`. See [`Transfer`] for its
    /// cancel safety.
    #[inline]
    pub fn read_into<'a>(&'a self, span: impl Into<Span<'a>>, remote: RemoteRegion) -> Transfer<'a, Rc, ()> {
        Transfer::new(&self.queue, Request::read_into(span, remote))
    }

    /// Replaces the `u64` at the start of `remote` with `new` if it equals `expected`, and yields the
    /// earlier value either way. `remote` must be aligned to 8. See [`Transfer`] for its cancel safety.
    #[inline]
    pub fn compare_and_swap(&self, remote: RemoteRegion, expected: u64, new: u64) -> Transfer<'_, Rc, u64> {
        Transfer::new(&self.queue, Request::compare_and_swap_unpinned(remote, expected, new))
    }

    /// Adds to the `u64` at the start of `remote`, wrapping, and yields the earlier value. `remote`
    /// must be aligned to 8. See [`Transfer`] for its cancel safety.
    #[inline]
    pub fn fetch_and_add(&self, remote: RemoteRegion, addend: u64) -> Transfer<'_, Rc, u64> {
        Transfer::new(&self.queue, Request::fetch_and_add_unpinned(remote, addend))
    }

    /// Stores `value` in the `u64` at the start of `remote`, all at once and after the earlier WRITEs and flushes.
    /// `remote` must be aligned to 8. This needs [`Options::atomic_writes`]. See [`Transfer`] for its cancel safety.
    pub fn atomic_write(&self, remote: RemoteRegion, value: u64) -> Transfer<'_, Rc, ()> {
        Transfer::new(&self.queue, Request::atomic_write(remote, value))
    }

    /// Finishes once the earlier WRITEs to `remote` have got as far as `placement`. This needs
    /// [`Options::flushes`]. See [`Transfer`] for its cancel safety.
    #[doc(alias = "ibv_wr_flush")]
    pub fn flush_remote(&self, remote: RemoteRegion, placement: FlushPlacement) -> Transfer<'_, Rc, ()> {
        Transfer::new(&self.queue, Request::flush(remote, placement))
    }
}

impl<T: Connected> fmt::Debug for Connection<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("queue_pair", self.queue.queue_pair())
            .field("peer", &self.peer_addr())
            .finish()
    }
}
