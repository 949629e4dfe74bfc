//! Ids whose events are read for them, whether or not anybody waits.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use rdma_core_safe::cm::{Event, EventChannel, EventKind, Id, IdKey, Offer, Service};
use rdma_core_safe::{Error, ErrorKind, Result};

use crate::clock::{Alarm, Clock};
use crate::events::removed;
use crate::reactor::{Reactor, Source};
use crate::time::Deadline;
use crate::wake::{Ticket, Waiters, Wakeups, callback};

/// The most requests that wait for a listener, after which more are rejected.
const BACKLOG: usize = 1024;

/// The most events that one wake-up handles.
const BATCH: usize = 64;

/// One event channel, and its ids.
pub(crate) struct Hub {
    channel: EventChannel,
    source: Source<EventChannel>,
    waker: Waker,
    links: Mutex<HashMap<IdKey, Weak<Link>>>,
}

/// A hub that is opened on demand, and closed with its last id.
#[derive(Clone, Debug, Default)]
pub(crate) struct SharedHub(Arc<Mutex<Weak<Hub>>>);

impl SharedHub {
    pub(crate) fn link(&self, service: Service) -> Result<Arc<Link>> {
        let mut shared = self.0.lock();
        let hub = shared.upgrade().map_or_else(Hub::new, Ok)?;
        *shared = Arc::downgrade(&hub);
        drop(shared);
        Ok(hub.adopt(Id::new(&hub.channel, service)?))
    }
}

impl Hub {
    fn new() -> Result<Arc<Self>> {
        let channel = EventChannel::new()?;
        let source = Source::new(channel.clone(), Reactor::AsyncIo)?;
        let hub = Arc::new_cyclic(|this| Self {
            channel,
            source,
            waker: callback(this.clone(), Self::on_ready),
            links: Mutex::default(),
        });
        hub.source.watch(&hub.waker)?;
        Ok(hub)
    }

    fn adopt(self: &Arc<Self>, id: Id) -> Arc<Link> {
        let link = Arc::new(Link { id, hub: self.clone(), state: Mutex::default() });
        self.links.lock().insert(link.id.key(), Arc::downgrade(&link));
        link
    }

    /// Runs on the reactor's thread.
    fn on_ready(self: &Arc<Self>) {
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
        link.deliver(match event.kind {
            EventKind::ConnectRequest { id, offer, .. } => Notice::Request(self.adopt(id), offer),
            EventKind::DeviceRemoved => Notice::Failed(removed(&link.id.device_name().unwrap_or_default())),
            EventKind::Failed(error) => Notice::Failed(error),
            EventKind::Disconnected => Notice::Failed(link.disconnected()),
            EventKind::TimeWaitEnded | EventKind::AddressChanged | EventKind::Unknown => return,
            kind => Notice::Progress(kind),
        });
    }

    fn fail(&self, error: &Error) {
        let links: Vec<_> = self.links.lock().values().filter_map(Weak::upgrade).collect();
        links.iter().for_each(|link| link.deliver(Notice::Failed(error.clone())));
    }
}

/// What a link hears.
pub(crate) enum Notice {
    Progress(EventKind),
    Request(Arc<Link>, Offer),
    /// The link is of no more use. This one is repeated to all who ask.
    Failed(Error),
}

type Observer = Arc<dyn Fn(&Link, Notice) + Send + Sync>;

pub(crate) struct Link {
    pub(crate) id: Id,
    hub: Arc<Hub>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    notices: VecDeque<Notice>,
    failure: Option<Error>,
    waiters: Waiters,
    observer: Option<Observer>,
    /// What is still expected to happen, and by when.
    expected: Option<(Alarm, Error)>,
}

impl Link {
    /// The next notice. Cancelling it loses none.
    pub(crate) fn next(&self) -> impl Future<Output = Notice> + Unpin + Send {
        Next { link: self, ticket: Ticket::default() }
    }

    /// The outcome of the step that was just started.
    pub(crate) async fn progress(&self) -> Result<EventKind> {
        loop {
            match self.next().await {
                Notice::Progress(kind) => return Ok(kind),
                Notice::Failed(error) => return Err(error),
                Notice::Request(..) => {}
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

    pub(crate) fn listen(&self) -> Result<()> {
        self.id.listen(BACKLOG)
    }

    /// The error for a peer that has left.
    pub(crate) fn disconnected(&self) -> Error {
        let peer = self.id.peer_addr().map_or("the peer".into(), |peer| peer.to_string());
        Error::new(ErrorKind::Disconnected, format_args!("{peer} has disconnected"))
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        self.state.lock().failure.clone()
    }

    /// Hands every notice, past and future, to `observer`, on the reactor's thread.
    pub(crate) fn observe(&self, observer: impl Fn(&Link, Notice) + Send + Sync + 'static) {
        let observer = Arc::new(observer);
        let mut state = self.state.lock();
        state.observer = Some(observer.clone());
        let (notices, failure) = (std::mem::take(&mut state.notices), state.failure.clone());
        drop(state);
        notices.into_iter().chain(failure.map(Notice::Failed)).for_each(|notice| observer(self, notice));
    }

    /// Reports a timeout to the observer, unless any notice comes before the deadline.
    pub(crate) fn expect(
        self: &Arc<Self>,
        clock: &Arc<Clock>,
        deadline: Deadline,
        step: impl std::fmt::Display,
    ) {
        let waker = callback(Arc::downgrade(self), |link| {
            let mut state = link.state.lock();
            if let (Some((_, error)), Some(observer)) = (state.expected.take(), state.observer.clone()) {
                drop(state);
                observer(link, Notice::Failed(error));
            }
        });
        let mut state = self.state.lock();
        state.expected = deadline.instant().map(|at| (clock.alarm(at, &waker), deadline.missed(step)));
    }

    fn deliver(&self, notice: Notice) {
        let mut wakeups = Wakeups::default();
        let mut state = self.state.lock();
        state.expected = None;
        if let Some(observer) = state.observer.clone() {
            drop(state);
            return observer(self, notice);
        }
        state.waiters.wake(&mut wakeups);
        match notice {
            Notice::Failed(error) => state.failure = state.failure.take().or(Some(error)),
            // Dropping a request rejects it.
            Notice::Request(..) if state.notices.len() >= BACKLOG => drop(state),
            notice => state.notices.push_back(notice),
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.hub.links.lock().remove(&self.id.key());
    }
}

struct Next<'a> {
    link: &'a Link,
    ticket: Ticket,
}

impl Future for Next<'_> {
    type Output = Notice;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Notice> {
        let mut state = self.link.state.lock();
        let notice = state.notices.pop_front().or_else(|| state.failure.clone().map(Notice::Failed));
        if notice.is_none() {
            state.waiters.register(&mut self.ticket, context.waker());
        }
        notice.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Next<'_> {
    fn drop(&mut self) {
        let waker = self.link.state.lock().waiters.remove(&mut self.ticket);
        drop(waker);
    }
}
