//! What connections can share: a device, a protection domain, a completion queue and a pool.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{
    Access, Buffer, BufferPool, CompletionChannel, CompletionQueue, Context, Error, ErrorKind, Exposed,
    Failed, Port, ProtectionDomain, Result, SharedReceiveQueue,
};

use crate::clock::Clock;
use crate::driver::{Driver, Supply};
use crate::events::{DeviceEvents, Watcher};
use crate::reactor::Reactor;

/// An open device with a protection domain, a completion queue and a buffer pool. Clones share them.
///
/// Connections open their own unless [`Options::resources`](crate::Options::resources) gives them
/// some. Those that share a domain can use each other's buffers, and their peers can reach any
/// memory exposed in it whose key they learn or guess. Those that share a completion queue share a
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
pub struct Resources(Arc<Inner>);

pub(crate) struct Inner {
    settings: ResourcesBuilder,
    port: Port,
    pool: BufferPool,
    watcher: Arc<Watcher>,
    /// The completion queue for new queue pairs. It is replaced when the device's limit is reached.
    driver: Arc<Mutex<Arc<Driver>>>,
    shared: Option<SharedReceiveQueue<Rc>>,
    /// What these were derived from. It stays open so that further ones share its completion queue.
    _origin: Option<Resources>,
}

/// The settings of [`Resources`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ResourcesBuilder {
    device: Option<String>,
    port: Option<u8>,
    gid_index: Option<u8>,
    reactor: Reactor,
    spin: Duration,
    vector: usize,
    capacity: Option<usize>,
    pool_limit: Option<usize>,
    huge_pages: bool,
    shared: Option<(usize, usize)>,
}

impl ResourcesBuilder {
    /// The device. The default is the first with an active port.
    pub fn device(mut self, name: &str) -> Self {
        self.device = Some(name.into());
        self
    }

    /// The port, where no IP address decides it. The default is the first active one.
    pub fn port(mut self, number: u8) -> Self {
        self.port = Some(number);
        self
    }

    /// The GID, where no IP address decides it. The default is the port's best.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.gid_index = Some(index);
        self
    }

    /// What watches for completions. The default is async-io.
    pub fn reactor(mut self, reactor: Reactor) -> Self {
        self.reactor = reactor;
        self
    }

    /// How long each future polls before it sleeps. The default is not at all.
    ///
    /// Spinning trades CPU time for the latency of a wake-up. It yields to the executor between bursts.
    pub fn spin(mut self, budget: Duration) -> Self {
        self.spin = budget;
        self
    }

    /// The interrupt vector for completion events. The default is 0.
    pub fn completion_vector(mut self, vector: usize) -> Self {
        self.vector = vector;
        self
    }

    /// The completion queue's first size. The default is 1,024 entries, and it grows as needed.
    pub fn completion_capacity(mut self, entries: usize) -> Self {
        self.capacity = Some(entries);
        self
    }

    /// The most bytes that the pool keeps registered. By default only the system's limits apply.
    pub fn pool_limit(mut self, bytes: usize) -> Self {
        self.pool_limit = Some(bytes);
        self
    }

    /// Makes the pool use 2 MiB pages, which must be reserved with `vm.nr_hugepages`.
    pub fn huge_pages(mut self, enabled: bool) -> Self {
        self.huge_pages = enabled;
        self
    }

    /// Keeps `depth` receives of `len` bytes posted for all raw RC connections together, instead of
    /// some for each.
    ///
    /// A connection may leave its [`receive_depth`](crate::Options::receive_depth) of messages unread
    /// at no cost to the others. Beyond that it uses up the shared receives, and all senders wait.
    #[doc(alias = "SRQ")]
    pub fn shared_receive_queue(mut self, depth: usize, len: usize) -> Self {
        self.shared = Some((depth, len));
        self
    }

    /// Opens them.
    pub fn open(self) -> Result<Resources> {
        let context = self.device.as_deref().map_or_else(Context::open, Context::open_named)?;
        let port = self.port.map_or_else(|| context.default_port(), |number| context.port(number))?;
        let port = match self.gid_index {
            Some(index) => port.with_gid_index(index)?,
            None => port,
        };
        let (pool, watcher) = (self.new_pool(&context)?, Watcher::new(&context)?);
        self.with_driver(port, pool, watcher)
    }

    fn new_pool(&self, context: &Context) -> Result<BufferPool> {
        let pool = BufferPool::builder(&ProtectionDomain::new(context)?).huge_pages(self.huge_pages);
        Ok(pool.limit(self.pool_limit.unwrap_or(usize::MAX)).build())
    }

    fn new_driver(&self, context: &Context, watcher: &Watcher) -> Result<Arc<Driver>> {
        let channel = CompletionChannel::new(context)?;
        let completions = CompletionQueue::builder(context).channel(&channel).vector(self.vector);
        let completions = completions.capacity(self.capacity.unwrap_or(1024)).build()?;
        Driver::new(completions, channel, self.reactor, self.spin).inspect(|driver| watcher.add(driver))
    }

    fn with_driver(self, port: Port, pool: BufferPool, watcher: Arc<Watcher>) -> Result<Resources> {
        let driver = self.new_driver(pool.domain().context(), &watcher)?;
        let mut shared = None;
        if let Some((depth, len)) = self.shared {
            let queue = SharedReceiveQueue::new(pool.domain(), driver.completions(), depth, 1)?;
            driver.share_receives(queue.clone(), Supply::new(pool.clone(), len, depth))?;
            shared = Some(queue);
        }
        Ok(Resources(Arc::new(Inner {
            settings: self,
            port,
            pool,
            watcher,
            driver: Arc::new(Mutex::new(driver)),
            shared,
            _origin: None,
        })))
    }
}

impl Resources {
    /// Opens the first device that has an active port, with the default settings.
    pub fn open() -> Result<Self> {
        Self::builder().open()
    }

    /// Starts from the default settings.
    pub fn builder() -> ResourcesBuilder {
        ResourcesBuilder::default()
    }

    /// The same device and completion queue, with a new domain and pool and no shared receive queue.
    pub fn with_own_domain(&self) -> Result<Self> {
        let Inner { settings, port, watcher, driver, .. } = &*self.0;
        let settings = ResourcesBuilder { shared: None, ..settings.clone() };
        let pool = settings.new_pool(self.context())?;
        Ok(Self(Arc::new(Inner {
            settings,
            port: port.clone(),
            pool,
            watcher: watcher.clone(),
            driver: driver.clone(),
            shared: None,
            _origin: Some(self.0._origin.as_ref().unwrap_or(self).clone()),
        })))
    }

    /// The same device, domain and pool, with a new completion queue, and a new shared receive queue
    /// if these have one.
    pub fn with_own_completion_queue(&self) -> Result<Self> {
        self.0.settings.clone().with_driver(self.0.port.clone(), self.0.pool.clone(), self.0.watcher.clone())
    }

    /// Runs a future on this thread, which sleeps on the completion queue itself meanwhile.
    ///
    /// That makes a wake-up about as cheap as C's, with no allocation. Any future works, a whole
    /// executor's too. But this thread replaces the reactor for all who share the completion queue, so
    /// the future must not block. Starting takes a few system calls, so call it around a loop.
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
        let driver = self.0.driver.lock().clone();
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

    /// The protection domain.
    pub fn domain(&self) -> &ProtectionDomain {
        self.0.pool.domain()
    }

    /// The device. Its events are already being read, so use [`events`](Self::events) for those.
    pub fn context(&self) -> &Context {
        self.domain().context()
    }

    /// The port and GID that are used where no IP address decides them.
    pub fn port(&self) -> &Port {
        &self.0.port
    }

    /// The device's events from now on.
    pub fn events(&self) -> DeviceEvents {
        self.0.watcher.subscribe()
    }

    pub(crate) fn clock(&self) -> &Arc<Clock> {
        self.0.watcher.clock()
    }

    pub(crate) fn shared_receive_queue(&self) -> Option<&SharedReceiveQueue<Rc>> {
        self.0.shared.as_ref()
    }

    /// Calls `create` with a completion queue that can take `entries` more.
    pub(crate) fn with_room<R>(
        &self,
        entries: usize,
        create: impl FnOnce(&CompletionQueue) -> Result<R>,
    ) -> Result<(R, Arc<Driver>)> {
        let mut driver = self.0.driver.lock();
        let most = self.context().attributes().max_completions;
        let full = entries <= most && driver.completions().reserved() + entries > most;
        // A shared receive queue is tied to its completion queue, so that one must refuse.
        if full && !driver.lock().shares_receives() {
            *driver = self.0.settings.new_driver(self.context(), &self.0.watcher)?;
        }
        Ok((create(driver.completions())?, driver.clone()))
    }
}

impl fmt::Debug for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Resources({})", self.port())
    }
}

/// Where connections get their resources.
#[derive(Clone, Debug)]
pub(crate) enum Provider {
    Given(Resources),
    /// One set for each device, opened on demand and closed with its last user.
    OnDemand(ResourcesBuilder, Arc<Mutex<Vec<Weak<Inner>>>>),
}

impl Provider {
    pub(crate) fn on_demand(settings: ResourcesBuilder) -> Self {
        Self::OnDemand(settings, Arc::default())
    }

    /// Resources on `device`, or on the default one.
    pub(crate) fn get(&self, device: Option<&str>) -> Result<Resources> {
        let (settings, opened) = match self {
            Self::Given(resources) => {
                return check_device(resources.context().name(), device).map(|()| resources.clone());
            }
            Self::OnDemand(settings, opened) => (settings, opened),
        };
        settings.device.as_deref().map_or(Ok(()), |chosen| check_device(chosen, device))?;
        let device = device.or(settings.device.as_deref());
        let mut opened = opened.lock();
        opened.retain(|resources| resources.strong_count() != 0);
        let fits = |resources: &Resources| {
            !resources.0.watcher.has_failed() && device.is_none_or(|name| resources.context().name() == name)
        };
        if let Some(resources) = opened.iter().filter_map(Weak::upgrade).map(Resources).find(fits) {
            return Ok(resources);
        }
        let resources = ResourcesBuilder { device: device.map(Into::into), ..settings.clone() }.open()?;
        opened.push(Arc::downgrade(&resources.0));
        Ok(resources)
    }
}

fn check_device(ours: &str, needed: Option<&str>) -> Result<()> {
    match needed {
        Some(needed) if !needed.eq_ignore_ascii_case(ours) => Err(Error::new(
            ErrorKind::InvalidInput,
            format_args!(
                "cannot use resources on {ours}: the address is on {needed}; open that device, or choose a source address"
            ),
        )),
        _ => Ok(()),
    }
}
