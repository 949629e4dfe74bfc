//! Managed connections.

use std::alloc::Layout;
use std::fmt;
use std::net::SocketAddr;

use futures::stream::{self, Stream};
use rdma_core_safe::{Access, Buffer, BufferPool, Error, ErrorKind, Result};

use super::engine::{Engine, Opening, Topic};
use super::handle::Handle;
use super::memory::Real;
use super::options::Options;
use super::protocol::{Frame, Hello};
use super::remote::{RemoteMemory, ask};
use super::sending::Sending;
use super::session::Session;
use super::waiting::Wait;
use crate::slow::Runner;
use crate::{Data, Message, Resources, Stats, ToSocketAddrs};

/// A connection to another user of this library: messages of any size, and memory lent both ways.
///
/// Clones share it, and any number of tasks may use it at once. It serves the peer's requests by
/// itself, even while nobody polls it. When the last clone, [`Loan`](super::Loan) and [`RemoteMemory`] are dropped,
/// it closes in the background; call [`close`](Self::close) before the process exits.
///
/// See the [module](super) for an example.
#[derive(Clone)]
pub struct Connection {
    pub(super) session: Handle,
}

impl Connection {
    /// Connects to a managed [`Listener`](super::Listener), with the default [`Options`].
    ///
    /// Errors and cancel safety are as for [raw connections](crate::Connection::connect). A server that
    /// speaks something else gives [`Protocol`](ErrorKind::Protocol), and one of another version rejects.
    pub async fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Self::connect_with(address, &Options::new()).await
    }

    /// As [`connect`](Self::connect), with these options.
    pub async fn connect_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        let own = options.hello()?;
        let raw = crate::Connection::connect_with(address, &options.for_raw(&own)?).await?;
        let raw = Runner::Background.guard(raw);
        let peer = Hello::decode(raw.peer_private_data()).map_err(|error| {
            let peer = raw.peer_addr().map_or("the server".into(), |peer| peer.to_string());
            raw.queue.locate(Error::new(error.kind(), format_args!("cannot connect to {peer}: {error}")))
        })?;
        Ok(Self::start(raw.into_inner(), options, (own, peer), Opening::Ours))
    }

    pub(super) fn start(
        raw: crate::Connection,
        options: &Options,
        hellos: (Hello, Hello),
        opening: Opening,
    ) -> Self {
        Self { session: Handle::new(Session::start(raw, options, hellos, opening)) }
    }

    /// Options for further connections that share this one's device, completion queue, domain and pool.
    ///
    /// Pass them to [`connect_with`](Self::connect_with) or [`ConnectRequest::accept`](super::ConnectRequest::accept).
    pub fn options(&self) -> Options {
        self.session.options.clone().raw(|raw| raw.resources(self.resources())).own_domain(false)
    }

    /// Sends a message, from 0 bytes to [`peer_max_message_len`](Self::peer_max_message_len). It waits while the
    /// peer's [window](Options::window) is full. See [`Sending`] for the immediate and for cancel safety.
    #[inline]
    pub fn send<'a, D: Data<'a>>(&'a self, data: D) -> Sending<'a, D::Returned> {
        Sending::new(&self.session, data.into_parts())
    }

    /// Receives the next message. After the peer's last one the error is [`Closed`](ErrorKind::Closed).
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no message.
    #[inline]
    pub async fn recv(&self) -> Result<Message> {
        let taken = Wait::new(&self.session, Topic::Receive).until(|engine, shell| {
            Some(engine.take_message(shell)?.inspect(|(buffer, _)| shell.io.stats.received.add(buffer.len())))
        });
        let (buffer, immediate) = taken.await?;
        Ok(Message { buffer, immediate, written_len: None })
    }

    /// The messages that [`recv`](Self::recv) would return. It ends after the peer's last one, or after an error
    /// that has ended the connection. It keeps the connection open, and cancelling `next` loses nothing.
    pub fn messages(&self) -> impl Stream<Item = Result<Message>> + Send + Unpin + use<> {
        Box::pin(stream::unfold(Some(self.clone()), async |connection| {
            let connection = connection?;
            match connection.recv().await {
                Err(error) if error.kind() == ErrorKind::Closed => None,
                Err(error) => {
                    let lives = connection.session.update(|engine, _| engine.end_of_messages().is_none());
                    Some((Err(error), lives.then_some(connection)))
                }
                message => Some((message, Some(connection))),
            }
        }))
    }

    /// Receives the immediate of the peer's next WRITE that has one. Its data is then in place.
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no immediate.
    pub async fn recv_immediate(&self) -> Result<u32> {
        self.wait_for(Engine::take_immediate).await
    }

    /// Receives the next memory that the peer [lends](Self::lend).
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no lease.
    pub async fn recv_lent(&self) -> Result<RemoteMemory> {
        let lease = self.wait_for(Engine::take_offered).await?;
        Ok(RemoteMemory::new(self.session.clone(), lease))
    }

    /// Asks the peer to allocate `len` zeroed bytes, aligned to 64, and to lend them with these rights.
    ///
    /// The peer's library answers by itself, within its caps. The wait is limited by the
    /// [timeout](crate::Options::timeout).
    ///
    /// # Cancel safety
    ///
    /// Memory that is granted after it was dropped is released.
    pub async fn request_memory(&self, len: usize, access: Access) -> Result<RemoteMemory> {
        self.request(len, 1, access).await
    }

    /// As [`request_memory`](Self::request_memory), with this size and alignment.
    pub async fn request_layout(&self, layout: Layout, access: Access) -> Result<RemoteMemory> {
        self.request(layout.size(), layout.align(), access).await
    }

    async fn request(&self, len: usize, align: usize, access: Access) -> Result<RemoteMemory> {
        if len == 0 {
            return Err(Error::from_static(ErrorKind::InvalidInput, "cannot ask for 0 bytes of memory"));
        }
        let (access, align_log2, len) = (access & Access::REMOTE, align.ilog2() as u8, len as u64);
        let lease = ask(&self.session, "get memory from the peer", |request| Frame::Request {
            request,
            access,
            align_log2,
            len,
        });
        Ok(RemoteMemory::new(self.session.clone(), lease.await?))
    }

    /// Receives the next memory of ours that the peer [hands back](RemoteMemory::hand_back), unless
    /// a [`Loan`](super::Loan) takes it. What the peer had asked for counts against its cap until it is received.
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no buffer.
    pub async fn recv_handed_back(&self) -> Result<Buffer> {
        Wait::new(&self.session, Topic::Other).until(|engine, _| engine.take_handed_back()).await
    }

    fn wait_for<R>(&self, take: fn(&mut Engine<Real>) -> Option<R>) -> impl Future<Output = Result<R>> {
        Wait::new(&self.session, Topic::Other).until(move |engine, _| {
            let found = take(engine);
            engine.or_failure(found)
        })
    }

    /// Delivers all that was sent, ends all leases, and disconnects.
    ///
    /// It gives up only if the peer takes nothing for the whole [timeout](crate::Options::timeout). If the
    /// peer closed first, it fails only if messages had yet to reach it. If it is cancelled, closing goes
    /// on in the background.
    pub async fn close(&self) -> Result<()> {
        self.session.update(|engine, shell| engine.close(shell));
        Wait::new(&self.session, Topic::Send).until(|engine, _| engine.closed()).await
    }

    /// Waits until the connection has ended, and returns why. That is [`Closed`](ErrorKind::Closed) if either
    /// end has closed it in good order. Messages that had arrived can still be received.
    pub async fn closed(&self) -> Error {
        Wait::new(&self.session, Topic::Other).until(|engine, _| engine.failure().cloned()).await
    }

    /// What [`closed`](Self::closed) would return now, if the connection has ended.
    pub fn close_reason(&self) -> Option<Error> {
        self.session.update(|engine, _| engine.failure().cloned())
    }

    /// What it has done so far, and what it is doing.
    ///
    /// This counts the program's messages and operations, and not the protocol's own frames. A stream's
    /// writes count as sends, and what it takes in at once counts as a receive.
    pub fn stats(&self) -> Stats {
        let (stats, [in_flight, waiting, unread]) =
            self.session.update(|engine, shell| (shell.io.stats, engine.load()));
        Stats { in_flight, waiting, unread, registered_bytes: self.pool().registered_bytes(), ..stats }
    }

    /// The longest message that the peer takes.
    pub fn peer_max_message_len(&self) -> usize {
        self.session.peer.max_message_len as usize
    }

    /// The local address.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.session.raw.local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.session.raw.peer_addr()
    }

    /// Its device, domain, completion queue and pool.
    pub fn resources(&self) -> &Resources {
        self.session.raw.resources()
    }

    /// Where to allocate local registered memory.
    #[inline]
    pub fn pool(&self) -> &BufferPool {
        self.session.raw.pool()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Managed").field(&self.session.raw).finish()
    }
}
