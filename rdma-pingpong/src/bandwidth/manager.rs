//! With `-R`, the traffic's own connection. It goes to the same address and port as the handshake's.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use rdma_core_safe::cm::{EventChannel, EventKind, Id, Offer, Parameters, Service};
use rdma_core_safe::{Error, ErrorKind, Result};

use super::queue::Queue;

/// The pause before a refused client asks again.
const PAUSE: Duration = Duration::from_millis(10);

/// An id with a channel of its own. Dropping it disconnects.
pub(super) struct Manager {
    id: Id,
    channel: EventChannel,
    timeout: Duration,
}

impl Manager {
    fn new(timeout: Duration) -> Result<Self> {
        let channel = EventChannel::new()?;
        Ok(Self { id: Id::new(&channel, Service::Connection)?, channel, timeout })
    }

    pub(super) fn listen(local: SocketAddr, timeout: Duration) -> Result<Self> {
        let listener = Self::new(timeout)?;
        listener.id.set_reuse_address(true)?;
        listener.id.bind(local)?;
        listener.id.listen(1)?;
        Ok(listener)
    }

    /// Turns a listener into its first connection.
    pub(super) fn accept(mut self, queue: &Queue) -> Result<Self> {
        let (id, offer) = self.expect("the client to connect", |event| match event {
            EventKind::ConnectRequest { id, offer, .. } => Some((id, offer)),
            _ => None,
        })?;
        self.id = id;
        queue.pair.modify(self.id.reset_to_init(queue.pool.domain().context(), queue.rights)?)?;
        self.make_ready(queue, &offer)?;
        self.id.accept(&Parameters::new(&queue.pair))?;
        self.expect("the client to confirm", |event| matches!(event, EventKind::Established).then_some(()))?;
        Ok(self)
    }

    pub(super) fn connect(
        mut local: SocketAddr,
        server: SocketAddr,
        queue: &Queue,
        timeout: Duration,
    ) -> Result<Self> {
        local.set_port(0);
        let deadline = Instant::now() + timeout;
        let mut client = Self::resolve(local, server, timeout)?;
        queue.pair.modify(client.id.reset_to_init(queue.pool.domain().context(), queue.rights)?)?;
        let offer = loop {
            match client.request(queue) {
                // A stock server starts to listen only after it has told us to connect, and the
                // protocol has no message to say that it now does.
                Err(error) if error.kind() == ErrorKind::Refused && Instant::now() < deadline => {
                    thread::sleep(PAUSE);
                    client = Self::resolve(local, server, timeout)?;
                }
                outcome => break outcome?,
            }
        };
        client.make_ready(queue, &offer)?;
        client.id.establish()?;
        Ok(client)
    }

    fn resolve(local: SocketAddr, server: SocketAddr, timeout: Duration) -> Result<Self> {
        let client = Self::new(timeout)?;
        client.id.resolve_address(Some(local), server)?;
        client.expect("the server's address", |event| {
            matches!(event, EventKind::AddressResolved).then_some(())
        })?;
        client.id.resolve_route()?;
        client.expect("a route", |event| matches!(event, EventKind::RouteResolved).then_some(()))?;
        Ok(client)
    }

    fn request(&self, queue: &Queue) -> Result<Offer> {
        self.id.connect(
            &Parameters::new(&queue.pair).initiator_depth(queue.reads).responder_depth(queue.reads),
        )?;
        self.expect("the server to accept", |event| match event {
            EventKind::ConnectResponse(offer) => Some(offer),
            _ => None,
        })
    }

    fn make_ready(&self, queue: &Queue, offer: &Offer) -> Result<()> {
        queue.pair.modify(self.id.init_to_rtr()?.responder_depth(queue.reads.min(offer.responder_depth)))?;
        queue.pair.modify(self.id.rtr_to_rts()?.initiator_depth(queue.reads.min(offer.initiator_depth)))
    }

    /// Disconnects, and waits until the peer has too. The peer does so only after the handshake's
    /// last message has been acknowledged, so the handshake's connection can then be dropped.
    pub(super) fn close(self) -> Result<()> {
        self.id.disconnect()?;
        self.expect("the peer to disconnect", |event| matches!(event, EventKind::Disconnected).then_some(()))
    }

    /// Waits for the first event that `pick` takes.
    fn expect<T>(&self, awaited: &str, pick: impl Fn(EventKind) -> Option<T>) -> Result<T> {
        let deadline = Instant::now() + self.timeout;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            match self.channel.wait(Some(left))?.map(|event| event.kind) {
                Some(EventKind::Failed(error)) => return Err(error),
                event => {
                    if let Some(picked) = event.and_then(&pick) {
                        return Ok(picked);
                    }
                }
            }
        }
        let message = format_args!("timed out after {:?} waiting for {awaited}", self.timeout);
        Err(Error::new(ErrorKind::TimedOut, message))
    }
}
