//! The settings of resources, and making each of their parts.

use std::sync::Arc;
use std::time::Duration;

use rdma_core_safe::{
    BufferPool, BufferPoolBuilder, CompletionChannel, CompletionQueue, CompletionQueueBuilder, Context,
    Error, Port, ProtectionDomain, Result, SharedReceiveQueue,
};

use crate::driver::{Driver, Refill};
use crate::events::Watcher;
use crate::maybe;
use crate::reactor::Reactor;

/// The settings of [`Resources`](crate::Resources).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct ResourcesBuilder {
    pub(super) device: Option<String>,
    pub(super) port: Option<u8>,
    pub(super) gid_index: Option<u8>,
    pub(super) reactor: Reactor,
    pub(super) spin: Duration,
    pub(super) vector: Option<usize>,
    pub(super) capacity: Option<usize>,
    pub(super) pool_limit: Option<usize>,
    pub(super) huge_pages: bool,
    pub(super) relaxed_ordering: Option<bool>,
    pub(super) shared: Option<(usize, usize)>,
}

impl ResourcesBuilder {
    /// The device. It then supplies the source address of connections. The default is the one
    /// that an address needs, or else the first that has an active port with an address.
    pub fn device(mut self, name: &str) -> Self {
        self.device = Some(name.into());
        self
    }

    /// The port, where no IP address decides it. The default is the first active one that has an address.
    pub fn port(mut self, number: u8) -> Self {
        self.port = Some(number);
        self
    }

    /// The GID, where no IP address decides it. The default is the port's best.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.gid_index = Some(index);
        self
    }

    /// What watches for completions. The default is [`Reactor::Auto`].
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

    /// The interrupt vector for completion events. By default completion queues take the device's
    /// vectors in turn.
    pub fn completion_vector(mut self, vector: usize) -> Self {
        self.vector = Some(vector);
        self
    }

    /// The completion queue's first size. The default is 1,024 entries, or fewer for a client that is given no
    /// resources. It grows as needed, and where it cannot, later connections get another.
    pub fn completion_capacity(mut self, entries: usize) -> Self {
        self.capacity = Some(entries);
        self
    }

    /// The most bytes that the pool keeps registered. By default only the system's limits apply.
    pub fn pool_limit(mut self, bytes: usize) -> Self {
        self.pool_limit = Some(bytes);
        self
    }

    /// Makes the pool use 2 MiB pages, which must be reserved in `/sys/kernel/mm/hugepages/hugepages-2048kB`.
    pub fn huge_pages(mut self, enabled: bool) -> Self {
        self.huge_pages = enabled;
        self
    }

    /// Whether the device may reorder its writes to the pool's memory; see
    /// [`BufferPoolBuilder::relaxed_ordering`](crate::verbs::BufferPoolBuilder::relaxed_ordering).
    pub fn relaxed_ordering(mut self, enabled: bool) -> Self {
        self.relaxed_ordering = Some(enabled);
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

    pub(super) fn port_of(&self, context: &Context) -> Result<Port> {
        let port = self.port.map_or_else(|| context.default_port(), |number| context.port(number))?;
        match self.gid_index {
            Some(index) => port.with_gid_index(index),
            None => Ok(port),
        }
    }

    pub(super) fn new_pool(&self, context: &Context) -> Result<BufferPool> {
        let pool = BufferPool::builder(&ProtectionDomain::new(context)?).huge_pages(self.huge_pages);
        let pool = maybe(pool, self.relaxed_ordering, BufferPoolBuilder::relaxed_ordering);
        Ok(pool.limit(self.pool_limit.unwrap_or(usize::MAX)).build())
    }

    /// A driver whose completion queue has at least `entries`, besides those of a shared receive queue.
    pub(super) fn new_driver(
        &self,
        entries: usize,
        reactor: Reactor,
        pool: &BufferPool,
        watcher: &Watcher,
    ) -> Result<Arc<Driver>> {
        let context = pool.domain().context();
        let shared_depth = self.shared.map_or(0, |(depth, _)| depth);
        let capacity =
            entries.saturating_add(shared_depth).min(context.attributes().max_completions.max(entries));
        let channel = CompletionChannel::new(context)?;
        let completions = CompletionQueue::builder(context).channel(&channel).capacity(capacity);
        let completions = maybe(completions, self.vector, CompletionQueueBuilder::vector).build()?;
        let shared = self.shared.map(|(depth, len)| {
            let queue = SharedReceiveQueue::new(pool.domain(), &completions, depth, 1)?;
            let refill = Refill::new(queue.key(), pool.clone(), len, queue.receive_room());
            Ok::<_, Error>((queue, refill))
        });
        let driver =
            Driver::new(&completions, shared.transpose()?, reactor, self.spin, watcher.clock().clone())?;
        watcher.add(&driver);
        Ok(driver)
    }

    pub(super) fn first_capacity(&self, context: &Context) -> usize {
        self.capacity.unwrap_or(context.attributes().max_completions.min(1024))
    }
}
