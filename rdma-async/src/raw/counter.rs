//! Counting the WRITEs that arrive with one immediate.

use std::task::Waker;
use std::{fmt, future};

use rdma_core_safe::transport::Connected;
use rdma_core_safe::{Error, ErrorKind, Result};

use super::connection::Connection;
use super::receive::RESET;
use crate::driver::{Handle, Key, Locked, Spin, Wait};

impl<T: Connected> Connection<T> {
    /// Counts the peer's WRITEs that carry `immediate`, until the result is dropped.
    ///
    /// [`recv`](Self::recv) then no longer yields them, and they hold the peer back no more. Those that have
    /// arrived unread count too. Each immediate can have one counter at a time.
    ///
    /// Those that come after the counter is dropped are unread again, so a later counter of that value counts them.
    /// They still hold nobody back: the latest 1,024 are kept, for the latest 4,096 dropped counters.
    pub fn count_immediates(&self, immediate: u32) -> Result<ImmediateCounter> {
        self.check_receives(false)?;
        if !self.resources().context().quirks().carries_immediates() {
            let message =
                "cannot count immediates: they are unsupported on iWARP; follow the WRITEs with a SEND";
            return Err(Error::from_static(ErrorKind::Unsupported, message));
        }
        self.queue.handle.with(|pair, scope| pair.receives.add_counter(scope, immediate))?;
        Ok(ImmediateCounter::new(Box::new(self.clone()), immediate))
    }
}

/// The number of WRITEs that have arrived with one immediate, from [`Connection::count_immediates`].
///
/// It keeps its connection open, as a clone does. [`Batch`](crate::Batch) has an example.
#[must_use = "dropping it ends the count"]
pub struct ImmediateCounter {
    connection: Box<dyn AnyConnection>,
    immediate: u32,
}

/// A connection of any transport, or a managed one.
pub(crate) trait AnyConnection: Send + Sync {
    fn handle(&self) -> &Handle;
}

impl<T: Connected> AnyConnection for Connection<T> {
    fn handle(&self) -> &Handle {
        &self.queue.handle
    }
}

impl ImmediateCounter {
    /// Takes charge of a counter that has been added to the connection's pair.
    pub(crate) fn new(connection: Box<dyn AnyConnection>, immediate: u32) -> Self {
        Self { connection, immediate }
    }

    /// The value that it counts.
    pub fn immediate(&self) -> u32 {
        self.immediate
    }

    /// How many have arrived that [`wait`](Self::wait) has not subtracted. Their data is in place.
    pub fn count(&self) -> u64 {
        let handle = self.connection.handle();
        if handle.driver().is_ours() {
            handle.with_current(|pair, _| *pair.receives.count_of(self.immediate))
        } else {
            0
        }
    }

    /// Waits until `count` have arrived, and subtracts them. Their data is then in place.
    ///
    /// # Cancel safety
    ///
    /// Dropping it leaves the count as it is.
    pub async fn wait(&mut self, count: u64) -> Result<()> {
        let handle = self.connection.handle();
        handle.driver().check_process()?;
        let mut wanted = Wanted { pair: handle.index(), immediate: self.immediate, count, epoch: None };
        let mut spin = Spin::default();
        future::poll_fn(|context| handle.driver().poll(&mut wanted, &mut spin, context.waker())).await
    }
}

/// A waker that it leaves behind goes with the next wait, or with the counter.
struct Wanted {
    pair: usize,
    immediate: u32,
    count: u64,
    /// The pair's epoch at the first poll.
    epoch: Option<u32>,
}

impl Wait for Wanted {
    type Output = Result<()>;

    fn check(&mut self, locked: &mut Locked<'_>) -> Option<Result<()>> {
        let (pair, _) = locked.pair(self.pair);
        let epoch = pair.health.epoch();
        if *self.epoch.get_or_insert(epoch) != epoch {
            return Some(Err(RESET));
        }
        let count = pair.receives.count_of(self.immediate);
        let Some(rest) = count.checked_sub(self.count) else { return pair.health.ending().map(Err) };
        *count = rest;
        Some(Ok(()))
    }

    /// The waker that an earlier wait has left is for another count.
    fn key(&self) -> Option<Key> {
        None
    }

    fn watch(&mut self, locked: &mut Locked<'_>, waker: Waker) {
        let (pair, mut scope) = locked.pair(self.pair);
        pair.watch_count(&mut scope, self.immediate, self.count, waker);
    }
}

impl Drop for ImmediateCounter {
    fn drop(&mut self) {
        let handle = self.connection.handle();
        if handle.driver().is_ours() {
            handle.with(|pair, scope| pair.receives.remove_counter(scope, self.immediate));
        }
    }
}

impl fmt::Debug for ImmediateCounter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ImmediateCounter").field(&self.immediate).finish()
    }
}
