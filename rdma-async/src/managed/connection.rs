//! Managed connections.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, future};

use futures::stream::{self, Stream};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{BufferPool, Error, ErrorKind, Result};

use super::closer::Closer;
use super::engine::Unread;
use super::options::Options;
use super::receive::{Receive, Receiver};
use super::session::{Core, Session};
use super::wire::Hello;
use crate::driver::Pending;
use crate::slow::Runner;
use crate::{Data, Message, Resources, Stats, ToSocketAddrs, Transfer};

/// A connection to another user of this library: short and long messages, and memory lent both ways.
///
/// Clones share it, and any number of tasks may use it at once. It serves the peer's requests by
/// itself, even while nobody polls it. All that is started on it takes effect in the order of first poll.
///
/// When the last clone, loan, lease and counter are dropped, it delivers what was sent and closes, in the background. The
/// process's exit waits for that. [`close`](Self::close) tells whether all has arrived.
///
/// See the [module](super) for an example.
#[derive(Clone)]
pub struct Connection {
    pub(super) handle: Arc<Closer>,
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
        let raw = crate::Connection::connect_with(address, &options.for_raw()?).await?;
        let raw = Runner::Background.guard(raw);
        let peer = Hello::decode(raw.peer_private_data()).map_err(|error| {
            let peer = raw.peer_addr().map_or("the server".into(), |peer| peer.to_string());
            raw.queue.locate(Error::new(error.kind(), format_args!("cannot connect to {peer}: {error}")))
        })?;
        Ok(Self::start(raw.into_inner(), options, peer, true))
    }

    pub(super) fn start(raw: crate::Connection, options: &Options, peer: Hello, is_client: bool) -> Self {
        let core = Core::start(raw, options.settings(peer), is_client);
        Self { handle: Arc::new(Closer { core, options: options.clone() }) }
    }

    /// Options for further connections that share this one's device, completion queue, domain and pool.
    ///
    /// Pass them to [`connect_with`](Self::connect_with) or [`ConnectRequest::accept`](super::ConnectRequest::accept).
    pub fn options(&self) -> Options {
        self.handle.options.clone().raw(|raw| raw.resources(self.resources())).own_domain(false)
    }

    /// Sends a message, from 0 bytes to [`peer_max_message_len`](Self::peer_max_message_len). It waits while the
    /// peer's [window](Options::window) is full.
    ///
    /// It finishes once the peer has room for it and it has been copied. A span, and a buffer of more than 256 KiB, are not copied,
    /// and finish once the device has sent them. What has finished is delivered, unless the peer or the link fails.
    ///
    /// # Cancel safety
    ///
    /// The message arrives whole or not at all. Dropping the future withdraws it, unless all of it has been posted. To learn
    /// which it was, [`cancel`](Transfer::cancel) it. Forgetting the future holds up nobody.
    #[inline]
    pub fn send<'a, D: Data<'a>>(&'a self, data: D) -> Transfer<'a, Rc, D::Returned> {
        self.handle.raw.send(data)
    }

    /// Receives the next message. After the peer's last one the error is [`Closed`](ErrorKind::Closed).
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no message.
    #[inline]
    pub async fn recv(&self) -> Result<Message> {
        let mut receive = Receive(&self.handle, Receiver::new(&self.handle, false));
        let Unread { buffer, immediate, .. } =
            future::poll_fn(|context| receive.1.poll(receive.0, context)).await?;
        Ok(Message { buffer, immediate, written_len: None })
    }

    /// The messages that [`recv`](Self::recv) would return. It ends after the peer's last one, or after an error.
    /// It keeps the connection open, and cancelling `next` loses nothing.
    pub fn messages(&self) -> impl Stream<Item = Result<Message>> + Send + Unpin + use<> {
        Box::pin(stream::unfold(Some(self.clone()), async |connection| {
            let connection = connection?;
            match connection.recv().await {
                Err(error) if error.kind() == ErrorKind::Closed => None,
                Err(error) => Some((Err(error), None)),
                message => Some((message, Some(connection))),
            }
        }))
    }

    /// As [`crate::Connection::drain`]: waits until all that was started before it has finished, and the peer has it.
    pub async fn drain(&self) -> Result<()> {
        if let Some(barrier) = self.handle.try_update(Session::start_drain)?
            && Pending::of(&self.handle.raw.queue.handle, barrier).await.is_ok()
        {
            return Ok(());
        }
        // The connection has ended, but perhaps only after the peer had it all.
        self.handle.news(|session| session.drained()).await
    }

    /// As [`crate::Connection::fence`]: ends the connection at once, after which nothing lands or is read through it.
    pub async fn fence(&self) -> Result<()> {
        self.handle.raw.fence().await
    }

    /// Delivers all that was sent, ends all leases, and disconnects.
    ///
    /// It gives up only if the peer takes nothing for the whole [timeout](crate::Options::timeout). If the
    /// peer closed first, it fails only if messages had yet to reach it. If it is cancelled, closing goes
    /// on in the background.
    pub async fn close(&self) -> Result<()> {
        self.handle.try_update(Session::close)?;
        self.handle.news(|session| session.closed()).await
    }

    /// Waits until the connection has ended, and returns why. That is [`Closed`](ErrorKind::Closed) if either
    /// end has closed it in good order. Messages that had arrived can still be received.
    pub async fn closed(&self) -> Error {
        let Err(error) =
            self.handle.news(|session| session.failure().cloned().map(Err::<Infallible, _>)).await;
        error
    }

    /// What [`closed`](Self::closed) would return now, if the connection has ended.
    pub fn close_reason(&self) -> Option<Error> {
        let reason = self.handle.try_update(|session, _| session.failure().cloned()).unwrap_or_else(Some);
        reason.map(|error| self.handle.raw.queue.locate(error))
    }

    /// What it has done so far, and what it is doing.
    ///
    /// This counts the program's messages and operations, and not the protocol's own frames. A stream's
    /// writes count as sends, and what it takes in at once counts as a receive.
    pub fn stats(&self) -> Stats {
        let stats = self.handle.try_update(|session, io| session.stats(io)).unwrap_or_default();
        Stats { registered_bytes: self.pool().registered_bytes(), ..stats }
    }

    /// The longest message that the peer takes.
    pub fn peer_max_message_len(&self) -> usize {
        self.handle.settings.peer.max_message_len as usize
    }

    /// The local address.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.handle.raw.local_addr()
    }

    /// The peer's address.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.handle.raw.peer_addr()
    }

    /// Its device, domain, completion queue and pool.
    pub fn resources(&self) -> &Resources {
        self.handle.raw.resources()
    }

    /// Where to allocate local registered memory.
    #[inline]
    pub fn pool(&self) -> &BufferPool {
        self.handle.raw.pool()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Managed").field(&self.handle.raw).finish()
    }
}
