//! The completion queues that new queue pairs are given.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rdma_core_safe::internal::BufferPoolExt;
use rdma_core_safe::{BufferPool, Result};

use super::builder::ResourcesBuilder;
use crate::driver::Driver;
use crate::events::Watcher;
use crate::reactor::{Reactor, RuntimeId};
use crate::upkeep::Upkeep;

/// Further queues double up to this size. Each is pinned whole, at 64 bytes an entry on a NIC.
const LARGEST_STEP: usize = 16 << 10;

/// One driver for each tokio runtime, and one for async-io. A driver is replaced when its completion queue is full and
/// cannot grow.
pub(super) struct Drivers {
    settings: ResourcesBuilder,
    /// The pool of the shared receive queues.
    pool: BufferPool,
    watcher: Arc<Watcher>,
    /// It is never empty, and nothing slow runs under its lock.
    open: Mutex<Vec<(Option<RuntimeId>, Arc<Driver>)>>,
    /// Held from finding room in a queue until a queue pair has taken it. Only those who make a queue pair wait for it.
    creating: Mutex<()>,
    /// Connections that share a queue's lock can share this pool's too.
    heap: OnceLock<Arc<Upkeep>>,
}

impl Drivers {
    pub(super) fn new(
        settings: &ResourcesBuilder,
        pool: &BufferPool,
        watcher: &Arc<Watcher>,
    ) -> Result<Arc<Self>> {
        let drivers = Self {
            settings: settings.clone(),
            pool: pool.clone(),
            watcher: watcher.clone(),
            open: Mutex::default(),
            creating: Mutex::new(()),
            heap: OnceLock::new(),
        };
        drivers.add(settings.first_capacity(watcher.context()), settings.reactor)?;
        Ok(Arc::new(drivers))
    }

    pub(super) fn heap(&self) -> &Arc<Upkeep> {
        self.heap
            .get_or_init(|| Upkeep::new(&BufferPool::unregistered(self.pool.domain()), self.watcher.clock()))
    }

    pub(super) fn newest(&self) -> Arc<Driver> {
        self.open.lock().last().expect("there is always one").1.clone()
    }

    /// Calls `create` with a driver on `reactor`, whose completion queue can take `entries` more.
    pub(super) fn with_room<R>(
        &self,
        entries: usize,
        reactor: Reactor,
        create: impl FnOnce(&Driver) -> Result<R>,
    ) -> Result<(R, Arc<Driver>)> {
        let _creating = self.creating.lock();
        let mut driver = self.on(reactor)?;
        let most = self.watcher.context().attributes().max_completions;
        let completions = driver.completions();
        let needed = completions.reserved().saturating_add(entries);
        let doubled = most.min(2 * completions.capacity());
        let fits = needed <= completions.capacity() || completions.resize(doubled.max(needed)).is_ok();
        if !fits && entries <= most {
            driver = self.add(doubled.min(LARGEST_STEP).max(entries), reactor)?;
        }
        Ok((create(&driver)?, driver))
    }

    /// Finds or makes the driver that `reactor` stands for in the calling code.
    fn on(&self, reactor: Reactor) -> Result<Arc<Driver>> {
        let runtime = reactor.runtime();
        if let Some((_, driver)) = self.open.lock().iter().find(|(its, _)| *its == runtime) {
            return Ok(driver.clone());
        }
        if !reactor.is_at_hand() {
            return Ok(self.newest());
        }
        match self.add(self.settings.first_capacity(self.watcher.context()), reactor) {
            // A second shared receive queue may not fit the pool. Another reactor's driver is slower, but it works.
            Err(_) if reactor == Reactor::Auto => Ok(self.newest()),
            added => added,
        }
    }

    /// Makes a driver, in place of any that `reactor` had.
    fn add(&self, entries: usize, reactor: Reactor) -> Result<Arc<Driver>> {
        let runtime = reactor.runtime();
        let driver = self.settings.new_driver(entries, reactor, &self.pool, &self.watcher)?;
        let mut open = self.open.lock();
        // Nothing says when a runtime has gone, so the drivers that no queue pair uses go too.
        let old = Vec::from_iter(
            open.extract_if(.., |(its, other)| *its == runtime || Arc::strong_count(other) == 1),
        );
        open.push((runtime, driver.clone()));
        drop(open);
        drop(old);
        Ok(driver)
    }
}
