//! Connections through the connection manager.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{mem, thread};

use rdma_core_safe::cm::{EventChannel, EventKind, Id, Offer, Parameters, Service};
use rdma_core_safe::{Access, Error, ErrorKind, Qos, Result};

use super::End;

/// The pause before a refused client asks again.
const PAUSE: Duration = Duration::from_millis(10);

/// Connections between two addresses. Dropping it disconnects them.
pub(crate) struct Manager {
    connections: Vec<Id>,
    listener: Option<Id>,
    channel: EventChannel,
    /// What the queue pairs allow their peers.
    rights: Access,
    qos: Qos,
    /// The limit on making or ending one connection.
    timeout: Duration,
}

impl Manager {
    pub(crate) fn new(rights: Access, qos: Qos, timeout: Duration) -> Result<Self> {
        let channel = EventChannel::new()?;
        Ok(Self { connections: Vec::new(), listener: None, channel, rights, qos, timeout })
    }

    /// Listens for `count` connections, and returns the address.
    pub(crate) fn listen(&mut self, local: SocketAddr, count: usize) -> Result<SocketAddr> {
        let listener = self.listener.insert(self.new_id()?);
        listener.set_reuse_address(true)?;
        listener.bind(local)?;
        listener.listen(count)?;
        Ok(listener.local_addr().expect("it is bound"))
    }

    /// Connects each of `callers` to `server`, and gives each of `answerers` to a client of the listener.
    pub(crate) fn join(
        &mut self,
        (local, server): (SocketAddr, SocketAddr),
        mut callers: &[End],
        mut answerers: &[End],
    ) -> Result<()> {
        let mut calling = None;
        for _ in 0..callers.len() + answerers.len() {
            let deadline = Instant::now() + self.timeout;
            // A caller that is refused tries again with a new id.
            let mut is_bound = false;
            loop {
                if calling.is_none() && !callers.is_empty() {
                    calling = Some(self.resolve(local, server)?);
                }
                match (self.next_event(deadline, "the peer's next queue pair")?, &calling) {
                    (EventKind::AddressResolved, Some(id)) => id.resolve_route()?,
                    (EventKind::RouteResolved, Some(id)) => {
                        if !mem::replace(&mut is_bound, true) {
                            self.bind(id, &callers[0])?;
                        }
                        // On iWARP the call itself can be refused.
                        if let Err(error) = id.connect(&Parameters::new(&callers[0])) {
                            pause_if_refused(error)?;
                            calling = None;
                        }
                    }
                    (EventKind::ConnectResponse(offer), Some(id)) => {
                        self.make_ready(id, &callers[0], &offer)?;
                        id.establish()?;
                        self.connections.extend(calling.take());
                        callers = &callers[1..];
                        break;
                    }
                    (EventKind::ConnectRequest { id, offer, .. }, _) if !answerers.is_empty() => {
                        self.bind(&id, &answerers[0])?;
                        self.make_ready(&id, &answerers[0], &offer)?;
                        id.accept(&Parameters::new(&answerers[0]))?;
                        self.connections.push(id);
                        answerers = &answerers[1..];
                    }
                    (EventKind::Established, _) => break,
                    (EventKind::Failed(error), Some(_)) => {
                        pause_if_refused(error)?;
                        calling = None;
                    }
                    (EventKind::Failed(error), _) => return Err(error),
                    _ => {}
                }
            }
        }
        self.listener = None;
        Ok(())
    }

    /// Disconnects, and waits until the peer has too.
    pub(crate) fn close(self) -> Result<()> {
        self.connections.iter().try_for_each(Id::disconnect)?;
        for _ in &self.connections {
            let deadline = Instant::now() + self.timeout;
            loop {
                match self.next_event(deadline, "the peer to disconnect")? {
                    EventKind::Disconnected => break,
                    EventKind::Failed(error) => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    fn new_id(&self) -> Result<Id> {
        let id = Id::new(&self.channel, Service::Connection)?;
        self.qos.class.map_or(Ok(()), |class| id.set_type_of_service(class))?;
        Ok(id)
    }

    fn resolve(&self, mut local: SocketAddr, server: SocketAddr) -> Result<Id> {
        local.set_port(0);
        let id = self.new_id()?;
        id.resolve_address(Some(local), server).map(|()| id)
    }

    fn bind(&self, id: &Id, end: &End) -> Result<()> {
        end.modify(id.reset_to_init(end.domain().context(), self.rights)?)
    }

    fn make_ready(&self, id: &Id, end: &End, offer: &Offer) -> Result<()> {
        // On iWARP the class is the id's alone.
        let has_path = !end.domain().context().quirks().needs_connection_manager();
        let qos = if has_path { self.qos } else { Qos::default() };
        let reads = super::reads_at_once(end.domain().context());
        end.modify(id.init_to_rtr()?.qos(qos).responder_depth(reads.min(offer.responder_depth)))?;
        end.modify(id.rtr_to_rts()?.initiator_depth(reads.min(offer.initiator_depth)))
    }

    fn next_event(&self, deadline: Instant, awaited: &str) -> Result<EventKind> {
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if let Some(event) = self.channel.wait(Some(left))? {
                return Ok(event.kind);
            }
        }
        let message = format_args!("timed out after {:?} waiting for {awaited}", self.timeout);
        Err(Error::new(ErrorKind::TimedOut, message))
    }
}

/// A stock server starts to listen only after it has told us to connect, and the protocol has no message to say that it now does.
fn pause_if_refused(error: Error) -> Result<()> {
    if error.kind() != ErrorKind::Refused {
        return Err(error);
    }
    thread::sleep(PAUSE);
    Ok(())
}
