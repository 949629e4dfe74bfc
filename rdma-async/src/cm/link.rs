//! Ids whose events are read for them, whether or not anybody waits.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use parking_lot::Mutex;
use rdma_core_safe::cm::{Event, EventChannel, EventKind, Id, IdKey, Service};
use rdma_core_safe::{Error, ErrorKind, Result};

use super::mailbox::{Mailbox, Notice};
use crate::events::removed;
use crate::reactor::{Reactor, Source};
use crate::time::Deadline;
use crate::wake::callback;

/// The most events that one wake-up handles.
const BATCH: usize = 64;

/// One event channel, and its ids.
pub(crate) struct Hub {
    channel: EventChannel,
    source: Source<EventChannel>,
    waker: Waker,
    links: Mutex<HashMap<IdKey, Weak<Link>>>,
    has_failed: AtomicBool,
}

/// The process's hub, which is opened on demand and closed with its last id.
static SHARED: Mutex<Weak<Hub>> = Mutex::new(Weak::new());

impl Link {
    /// A new id on the process's one event channel.
    pub(crate) fn new(service: Service) -> Result<Arc<Self>> {
        let mut shared = SHARED.lock();
        let hub = shared.upgrade().filter(|hub| hub.source.is_ours() && !hub.has_failed.load(Relaxed));
        let hub = hub.map_or_else(|| Hub::new(Hub::read_events), Ok)?;
        *shared = Arc::downgrade(&hub);
        drop(shared);
        Ok(hub.adopt(Id::new(&hub.channel, service)?))
    }

    /// A new id on a channel of its own, for calls that block with the channel's lock held.
    ///
    /// Reading an event takes that lock too, so this channel is read on the blocking pool. The reactor's thread
    /// could otherwise wait behind such a call, and stop every timer and connection of the process.
    pub(crate) fn alone(service: Service) -> Result<Arc<Self>> {
        let hub = Hub::new(|hub| {
            let hub = hub.clone();
            blocking::unblock(move || hub.read_events()).detach();
        })?;
        Ok(hub.adopt(Id::new(&hub.channel, service)?))
    }
}

impl Hub {
    /// `on_ready` runs on the reactor's thread when the channel has an event.
    fn new(on_ready: fn(&Arc<Self>)) -> Result<Arc<Self>> {
        let channel = EventChannel::new()?;
        let source = Source::new(channel.clone(), Reactor::AsyncIo)?;
        let hub = Arc::new_cyclic(|this| Self {
            channel,
            source,
            waker: callback(this.clone(), on_ready),
            links: Mutex::default(),
            has_failed: false.into(),
        });
        hub.source.watch(&hub.waker)?;
        Ok(hub)
    }

    fn adopt(self: &Arc<Self>, id: Id) -> Arc<Link> {
        let link = Arc::new(Link { id, hub: self.clone(), mailbox: Arc::default() });
        self.links.lock().insert(link.id.key(), Arc::downgrade(&link));
        link
    }

    /// Routes the events that wait, and then watches for more. So no two calls overlap.
    fn read_events(self: &Arc<Self>) {
        for _ in 0..BATCH {
            match self.channel.wait(Some(Duration::ZERO)) {
                Ok(Some(event)) => self.route(event),
                Ok(None) => break,
                Err(error) => return self.fail(&error),
            }
        }
        if let Err(error) = self.source.watch(&self.waker) {
            self.fail(&error);
        }
    }

    fn route(self: &Arc<Self>, event: Event) {
        let link = self.links.lock().get(&event.key).and_then(Weak::upgrade);
        let Some(link) = link else { return };
        let notice = match event.kind {
            EventKind::ConnectRequest { id, offer, .. } => Notice::Request(self.adopt(id), offer),
            EventKind::DeviceRemoved => Notice::Failed(removed(&link.id.device_name().unwrap_or_default())),
            EventKind::Failed(error) => Notice::Failed(error),
            EventKind::Disconnected => Notice::Failed(link.disconnected()),
            EventKind::TimeWaitEnded | EventKind::Unknown => return,
            kind => Notice::Progress(kind),
        };
        // An observer that drops the link must be able to count on its id being gone.
        let mailbox = link.mailbox.clone();
        drop(link);
        mailbox.deliver(notice);
    }

    fn fail(&self, error: &Error) {
        self.has_failed.store(true, Relaxed);
        let links: Vec<_> = self.links.lock().values().filter_map(Weak::upgrade).collect();
        links.iter().for_each(|link| link.mailbox.deliver(Notice::Failed(error.clone())));
    }
}

/// An id, with the events that it has had.
pub(crate) struct Link {
    pub(crate) id: Id,
    pub(crate) mailbox: Arc<Mailbox>,
    hub: Arc<Hub>,
}

impl Link {
    /// The outcome of the step that was just started.
    pub(crate) async fn progress(&self) -> Result<EventKind> {
        loop {
            match self.mailbox.next().await {
                Notice::Progress(EventKind::AddressChanged) | Notice::Request(..) => {}
                Notice::Progress(kind) => return Ok(kind),
                Notice::Failed(error) => return Err(error),
            }
        }
    }

    /// Finds the device that reaches `peer`.
    pub(crate) async fn resolve_address(
        &self,
        source: Option<std::net::IpAddr>,
        peer: SocketAddr,
        deadline: Deadline,
    ) -> Result<()> {
        self.id.resolve_address(source.map(|source| (source, 0).into()), peer)?;
        deadline.limit(format!("resolve {peer}"), self.progress()).await.map(drop)
    }

    /// Finds the route, once the address is resolved.
    pub(crate) async fn resolve_route(&self, peer: SocketAddr, deadline: Deadline) -> Result<()> {
        self.id.resolve_route()?;
        deadline.limit(format!("find a route to {peer}"), self.progress()).await.map(drop)
    }

    /// The error for a peer that has left.
    pub(crate) fn disconnected(&self) -> Error {
        let peer = self.id.peer_addr().map_or("the peer".into(), |peer| peer.to_string());
        Error::new(ErrorKind::Disconnected, format_args!("{peer} has disconnected"))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.hub.source.is_ours() {
            self.hub.links.lock().remove(&self.id.key());
        }
    }
}
