//! Ids whose events are read for them, whether or not anybody waits.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::time::Duration;

use futures::TryFutureExt;
use parking_lot::Mutex;
use rdma_core_safe::cm::{Event, EventChannel, EventKind, Id, IdKey, Offer, Service};
use rdma_core_safe::internal::ErrorExt;
use rdma_core_safe::{Error, ErrorKind, Result};

use crate::events::removed;
use crate::mailbox::Mailbox;
use crate::maybe;
use crate::reactor::{Reactor, Source};
use crate::slow::{Guard, Runner};
use crate::time::Deadline;
use crate::wake::callback;

/// What an id hears, unless it fails.
pub(crate) enum Notice {
    Progress(EventKind),
    Request(Arc<Link>, Offer),
}

/// One event channel, and its ids.
struct Hub {
    channel: EventChannel,
    source: Source<EventChannel>,
    waker: Waker,
    links: Mutex<HashMap<IdKey, Weak<Link>>>,
    has_failed: AtomicBool,
}

/// The process's hub, which is opened on demand and closed with its last id.
static SHARED: Mutex<Weak<Hub>> = Mutex::new(Weak::new());

impl Hub {
    fn new() -> Result<Arc<Self>> {
        let channel = EventChannel::new()?;
        let source = Source::new(channel.clone(), Reactor::AsyncIo)?;
        // Reading an event can open a device, so the reactor's thread only passes the work
        // on. The channel is watched again when that has ended, so it takes one thread at most.
        let on_ready = |hub: &Arc<Self>| {
            let hub = hub.clone();
            Runner::Pool.start(move || hub.read_events());
        };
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

    fn shared() -> Result<Arc<Self>> {
        let mut shared = SHARED.lock();
        let hub = shared.upgrade().filter(|hub| hub.source.is_ours() && !hub.has_failed.load(Relaxed));
        let hub = hub.map_or_else(Self::new, Ok)?;
        *shared = Arc::downgrade(&hub);
        Ok(hub)
    }

    fn adopt(self: &Arc<Self>, id: Id, destroyer: Runner) -> Arc<Link> {
        let link = Arc::new(Link {
            id: destroyer.guard(id),
            hub: self.clone(),
            device: OnceLock::new(),
            mailbox: Mailbox::new(),
            has_disconnected: false.into(),
            awaits_server: false.into(),
        });
        self.links.lock().insert(link.id.key(), Arc::downgrade(&link));
        link
    }

    /// Routes the events that wait, and then watches for more.
    fn read_events(self: &Arc<Self>) {
        let read = || {
            while let Some(event) = self.channel.wait(Some(Duration::ZERO))? {
                self.route(event);
            }
            self.source.watch(&self.waker)
        };
        if let Err(error) = read() {
            self.fail(&error);
        }
    }

    fn route(self: &Arc<Self>, event: Event) {
        let link = self.links.lock().get(&event.key).and_then(Weak::upgrade);
        let Some(link) = link else { return };
        let notice = match event.kind {
            EventKind::ConnectRequest { id, offer, .. } => {
                Ok(Notice::Request(self.adopt(id, Runner::Background), offer))
            }
            EventKind::DeviceRemoved => Err(removed(link.device().unwrap_or_default())),
            EventKind::Failed(error) => Err(error),
            EventKind::Disconnected => Err(link.disconnected()),
            EventKind::TimeWaitEnded | EventKind::Unknown => return,
            EventKind::AddressResolved => {
                // The name is read on this thread, so that the task which goes on from here need not.
                link.device();
                Ok(Notice::Progress(EventKind::AddressResolved))
            }
            kind => Ok(Notice::Progress(kind)),
        };
        // An observer that drops the link must be able to count on its id being gone.
        let mailbox = link.mailbox.clone();
        drop(link);
        mailbox.deliver(notice);
    }

    fn fail(&self, error: &Error) {
        self.has_failed.store(true, Relaxed);
        let links: Vec<_> = self.links.lock().values().filter_map(Weak::upgrade).collect();
        for link in links {
            link.mailbox.deliver(Err(error.clone()));
        }
    }
}

/// An id, with the events that it has had.
pub(crate) struct Link {
    pub(crate) id: Guard<Id>,
    pub(crate) mailbox: Arc<Mailbox<Notice>>,
    hub: Arc<Hub>,
    device: OnceLock<String>,
    has_disconnected: AtomicBool,
    /// Set while destroying the id would wait for a server, so that whoever drops the link does that on a thread of its choice.
    pub(crate) awaits_server: AtomicBool,
}

impl Link {
    /// A new id on the process's one event channel, which `destroyer` will destroy. This is slow.
    pub(super) fn new(service: Service, destroyer: Runner) -> Result<Arc<Self>> {
        let hub = Hub::shared()?;
        Ok(hub.adopt(Id::new(&hub.channel, service)?, destroyer))
    }

    /// Makes a link on the device that has `address`. A wildcard decides no device, and gives none. This is slow.
    pub(crate) fn bound(service: Service, address: IpAddr) -> Result<Option<Arc<Self>>> {
        let link = Self::new(service, Runner::Background)?;
        link.id.bind((address, 0).into())?;
        Ok(link.device().is_some().then_some(link))
    }

    /// The name of its device, once it has one. Only the first call that finds one reads sysfs, and for a link that is
    /// [bound](Self::bound) or [resolved](Self::resolved), that call has been made.
    pub(crate) fn device(&self) -> Option<&str> {
        match self.device.get() {
            Some(name) => Some(name),
            None => self.id.device_name().map(|name| self.device.get_or_init(|| name).as_str()),
        }
    }

    /// Makes a link, and finds the device that reaches `peer`.
    pub(crate) async fn resolved(
        service: Service,
        source: Option<IpAddr>,
        peer: SocketAddr,
        deadline: Deadline,
    ) -> Result<Arc<Self>> {
        let start = move || {
            let link = Self::new(service, Runner::Background)?;
            link.id.resolve_address(source.map(|source| (source, 0).into()), peer).map(|()| link)
        };
        let link = Runner::Background.run(start).await?;
        let step = source
            .map_or_else(|| format!("resolve {peer}"), |source| format!("resolve {peer} from {source}"));
        deadline.limit(step, link.progress()).await?;
        Ok(link)
    }

    /// The outcome of the step that was just started.
    pub(crate) async fn progress(&self) -> Result<EventKind> {
        loop {
            match self.mailbox.next().await? {
                Notice::Progress(EventKind::AddressChanged) | Notice::Request(..) => {}
                Notice::Progress(kind) => return Ok(kind),
            }
        }
    }

    /// Finds the route for traffic of this class, once the address is resolved.
    pub(crate) async fn resolve_route(
        self: &Arc<Self>,
        class: Option<u8>,
        peer: SocketAddr,
        deadline: Deadline,
    ) -> Result<()> {
        let link = self.clone();
        let start = move || {
            class.map_or(Ok(()), |class| link.id.set_type_of_service(class))?;
            link.id.resolve_route()
        };
        // Where ibacm runs, the call waits for the peer.
        let resolve = async {
            Runner::Pool.run(start).await?;
            self.progress().await.map(drop)
        };
        self.limit(deadline, format!("find a route to {peer}"), resolve).await
    }

    /// Limits a step that follows the resolving of its address. An error says where the step started from.
    ///
    /// That is read beforehand, since a call that waits keeps the id to itself. The result does not hold the link.
    pub(crate) fn limit<T, Work: Future<Output = Result<T>>>(
        &self,
        deadline: Deadline,
        step: String,
        work: Work,
    ) -> impl Future<Output = Result<T>> + use<T, Work> {
        let source = self.id.local_addr().map(|source| format!(" from {}", source.ip())).unwrap_or_default();
        let device = self.device().map(String::from);
        deadline
            .limit(step + &source, work)
            .map_err(move |error| maybe(error, device.as_deref(), Error::with_device_named))
    }

    /// Ends the connection, or answers the peer's ending it.
    pub(crate) fn disconnect(&self) {
        self.has_disconnected.store(true, SeqCst);
        // This fails only if the connection has already ended, or the client has yet to confirm it.
        let _ = self.id.disconnect();
    }

    /// Call this when the client has confirmed. A disconnect from before that was never sent, so it is repeated.
    pub(crate) fn on_confirmed(&self) {
        if self.has_disconnected.load(SeqCst) {
            self.disconnect();
        }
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
        if *self.awaits_server.get_mut() {
            self.id.runner = Runner::Caller;
        }
    }
}
