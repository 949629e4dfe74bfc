//! The program's handle on resources, and deriving further ones from it.

use std::fmt;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use rdma_core_safe::{
    Access, Buffer, BufferPool, Context, Exposed, Failed, Port, PortState, ProtectionDomain, Result,
};

use super::builder::ResourcesBuilder;
use super::drivers::Drivers;
use crate::clock::Clock;
use crate::driver::Driver;
use crate::driver::Totals;
use crate::events::{DeviceEvents, Watcher};
use crate::reactor::Reactor;
use crate::slow::Runner;
use crate::stats::Stats;
use crate::upkeep::Upkeep;

/// An open device with a protection domain, a completion queue and a buffer pool. Clones share them.
///
/// Each connection has a domain and a pool of its own, unless [`Options::resources`](crate::Options::resources) gives
/// it these. Those that share a domain can use each other's regions, and their peers can reach any
/// memory exposed in it whose descriptor they learn or guess. Those that share a completion queue share a
/// lock, so give each busy thread [its own](Self::with_own_completion_queue).
///
/// ```
/// use rdma_async::{Access, Resources};
///
/// let resources = Resources::open()?;
/// let exposed = resources.expose(resources.pool().zeroed(4096)?, Access::REMOTE_READ)?;
/// assert_eq!(exposed.remote().len(), 4096);
/// # Ok::<(), rdma_async::Error>(())
/// ```
#[derive(Clone)]
pub struct Resources(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub(super) settings: ResourcesBuilder,
    pub(super) port: Port,
    pool: BufferPool,
    pub(super) watcher: Arc<Watcher>,
    drivers: Arc<Drivers>,
    /// What these were derived from. It stays open, so that further ones find it and share its completion queue.
    origin: Option<Resources>,
    /// Those that `with_shared_receive_queue` has made from these.
    sharing: Mutex<Vec<Weak<Inner>>>,
    upkeep: OnceLock<Arc<Upkeep>>,
    totals: Arc<Totals>,
}

impl Inner {
    fn new(
        settings: ResourcesBuilder,
        port: Port,
        pool: BufferPool,
        watcher: Arc<Watcher>,
        drivers: Arc<Drivers>,
    ) -> Self {
        Self {
            settings,
            port,
            pool,
            watcher,
            drivers,
            origin: None,
            sharing: Mutex::default(),
            upkeep: OnceLock::new(),
            totals: Arc::default(),
        }
    }
}

impl ResourcesBuilder {
    /// Opens them.
    pub fn open(self) -> Result<Resources> {
        let context = self.device.as_deref().map_or_else(Context::open, Context::open_named)?;
        let port = self.port_of(&context)?;
        self.open_on(Watcher::new(&context)?, port)
    }

    /// As [`open`](Self::open), on a thread pool, so that the executor is not held up.
    pub async fn open_async(self) -> Result<Resources> {
        Runner::Background.run(|| self.open()).await
    }

    pub(super) fn open_on(self, watcher: Arc<Watcher>, port: Port) -> Result<Resources> {
        let pool = self.new_pool(watcher.context())?;
        let drivers = Drivers::new(&self, &pool, &watcher)?;
        Ok(Resources(Arc::new(Inner::new(self, port, pool, watcher, drivers))))
    }
}

impl Resources {
    /// Opens the first device that has an active port with an address, with the default settings.
    pub fn open() -> Result<Self> {
        Self::builder().open()
    }

    /// Starts from the default settings.
    pub fn builder() -> ResourcesBuilder {
        ResourcesBuilder::default()
    }

    /// The same device and completion queue, with a new domain and pool and no shared receive queue.
    pub fn with_own_domain(&self) -> Result<Self> {
        self.apart(self.port().clone(), false)
    }

    /// As `with_own_domain`, on `port`. With `shares`, it keeps the shared receive queue.
    pub(super) fn apart(&self, port: Port, shares: bool) -> Result<Self> {
        let Inner { settings, watcher, drivers, .. } = &*self.0;
        let settings = ResourcesBuilder { shared: settings.shared.filter(|_| shares), ..settings.clone() };
        let pool = settings.new_pool(self.context())?;
        let origin = self.0.origin.as_ref().filter(|origin| Arc::ptr_eq(&origin.0.drivers, drivers));
        Ok(Self(Arc::new(Inner {
            origin: Some(origin.unwrap_or(self).clone()),
            ..Inner::new(settings, port, pool, watcher.clone(), drivers.clone())
        })))
    }

    /// The same device, domain and pool, with a new completion queue, and a new shared receive queue
    /// if these have one.
    pub fn with_own_completion_queue(&self) -> Result<Self> {
        Ok(Self(Arc::new(self.with_settings(self.0.settings.clone())?)))
    }

    fn with_settings(&self, settings: ResourcesBuilder) -> Result<Inner> {
        let Inner { port, pool, watcher, .. } = &*self.0;
        let drivers = Drivers::new(&settings, pool, watcher)?;
        Ok(Inner::new(settings, port.clone(), pool.clone(), watcher.clone(), drivers))
    }

    /// The same device, domain and pool, with a shared receive queue of this shape. Equal calls get the same one.
    pub(super) fn with_shared_receive_queue(&self, depth: usize, len: usize) -> Result<Self> {
        let shared = Some((depth, len));
        let mut sharing = self.0.sharing.lock();
        sharing.retain(|other| other.strong_count() != 0);
        let mut known = std::iter::once(self.0.clone()).chain(sharing.iter().filter_map(Weak::upgrade));
        if let Some(found) = known.find(|known| known.settings.shared == shared) {
            return Ok(Self(found));
        }
        let made = self.with_settings(ResourcesBuilder { shared, ..self.0.settings.clone() })?;
        let made = Arc::new(Inner { origin: Some(self.clone()), ..made });
        sharing.push(Arc::downgrade(&made));
        Ok(Self(made))
    }

    pub(crate) fn upkeep(&self) -> &Arc<Upkeep> {
        self.0.upkeep.get_or_init(|| Upkeep::new(self.pool(), self.clock()))
    }

    /// A pool of ordinary memory, in which managed connections keep what waits to be sent or read.
    pub(crate) fn heap(&self) -> &Arc<Upkeep> {
        self.0.drivers.heap()
    }

    /// Runs a future on this thread, which sleeps on the completion queue itself meanwhile.
    ///
    /// A sleep then takes one system call more than C's, and no allocation. Any future works, a whole
    /// executor's too. But this thread replaces the reactor for all who share the completion queue, so
    /// the future must not block. Starting takes a few system calls, so call it around a loop.
    ///
    /// Resources have several queues if one was full and could not grow, or if several tokio runtimes use them. This
    /// sleeps on the newest, and the reactor still serves the others.
    ///
    /// ```
    /// use rdma_async::{Connection, Options, transport::Rc};
    ///
    /// let connection = Connection::<Rc>::unconnected(&Options::new())?;
    /// connection.connect_to(&connection.endpoint()?)?;
    /// let message = connection.resources().block_on(async {
    ///     connection.send("to myself").await?;
    ///     connection.recv().await
    /// })?;
    /// assert_eq!(&message[..], b"to myself");
    /// # Ok::<(), rdma_async::Error>(())
    /// ```
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let driver = self.0.drivers.newest();
        driver.block_on(future)
    }

    /// The pool that buffers for these connections come from.
    #[inline]
    pub fn pool(&self) -> &BufferPool {
        &self.0.pool
    }

    /// Opens `buffer` to the peers of all connections in this domain. See [`Exposed`].
    pub fn expose(&self, buffer: Buffer, access: Access) -> Result<Exposed, Failed<Buffer>> {
        Exposed::new(self.domain(), buffer, access)
    }

    /// As [`expose`](Self::expose), on a thread pool. Dropping the future removes the key, and drops the buffer.
    pub async fn expose_async(&self, buffer: Buffer, access: Access) -> Result<Exposed, Failed<Buffer>> {
        if let Err(error) = self.0.watcher.check_process() {
            return Err(Failed::new(error, buffer));
        }
        let domain = self.domain().clone();
        Runner::Background.run(move || Exposed::new(&domain, buffer, access)).await
    }

    /// The protection domain.
    pub fn domain(&self) -> &ProtectionDomain {
        self.0.pool.domain()
    }

    /// The device. Its events are already being read, so use [`events`](Self::events) for those.
    pub fn context(&self) -> &Context {
        self.domain().context()
    }

    /// The port and GID that are used where no IP address decides them, as they were on opening.
    ///
    /// New queue pairs look that address up again. While the port lacks it, they fail with
    /// [`AddressNotAvailable`](crate::ErrorKind::AddressNotAvailable).
    pub fn port(&self) -> &Port {
        &self.0.port
    }

    /// The device's events from now on.
    pub fn events(&self) -> DeviceEvents {
        self.0.watcher.subscribe()
    }

    /// The sum for all the queue pairs that have been made on these. A managed connection counts here with its
    /// frames, and not with its messages.
    pub fn stats(&self) -> Stats {
        Stats { registered_bytes: self.pool().registered_bytes(), ..self.0.totals.total() }
    }

    pub(crate) fn totals(&self) -> &Arc<Totals> {
        &self.0.totals
    }

    pub(crate) fn clock(&self) -> &Arc<Clock> {
        self.0.watcher.clock()
    }

    /// This network namespace's addresses on the device now, those of its own port first.
    pub(crate) fn addresses(&self) -> Vec<IpAddr> {
        addresses_on(self.context(), self.port())
    }

    /// Whether the program has chosen the GID.
    pub(crate) fn has_chosen_gid(&self) -> bool {
        self.0.settings.gid_index.is_some()
    }

    /// The depth and length of their shared receive queue.
    pub(crate) fn shared_receives(&self) -> Option<(usize, usize)> {
        self.0.settings.shared
    }

    /// Calls `create` with a driver whose completion queue can take `entries` more. `chosen` prevails over their own reactor.
    pub(crate) fn with_room<R>(
        &self,
        entries: usize,
        chosen: Option<Reactor>,
        create: impl FnOnce(&Driver) -> Result<R>,
    ) -> Result<(R, Arc<Driver>)> {
        let reactor = chosen.filter(|&chosen| chosen != Reactor::Auto).unwrap_or(self.0.settings.reactor);
        self.0.drivers.with_room(entries, reactor, create)
    }
}

pub(super) fn addresses_on(context: &Context, own: &Port) -> Vec<IpAddr> {
    let first = context.refresh_port(own).or_else(|_| context.port(own.number()));
    let first = first.into_iter().filter(|port| port.state() == PortState::Active);
    let others = context.active_ports().into_iter().flatten().filter(|port| port.number() != own.number());
    first.chain(others).flat_map(|port| port.ips()).collect()
}

impl fmt::Debug for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Resources({})", self.port())
    }
}
