//! Counting the WRITEs that arrive with one immediate.

use std::sync::Arc;
use std::task::Waker;
use std::{fmt, future};

use rdma_core_safe::transport::Connected;
use rdma_core_safe::{Error, ErrorKind, Result};

use super::connection::Connection;
use super::receive::RESET;
use crate::driver::{Driver, Locked, Spin, Wait};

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
        let (driver, pair) = (self.queue.shared_driver(), self.queue.pair());
        driver.with(|locked| locked.add_counter(pair, immediate))?;
        Ok(ImmediateCounter { driver, pair, immediate, _connection: self.details.clone() })
    }
}

/// The number of WRITEs that have arrived with one immediate, from [`Connection::count_immediates`].
///
/// It keeps its connection open, as a clone does. [`Batch`](crate::Batch) has an example.
#[must_use = "dropping it ends the count"]
pub struct ImmediateCounter {
    driver: Arc<Driver>,
    pair: usize,
    immediate: u32,
    _connection: Arc<dyn Send + Sync>,
}

impl ImmediateCounter {
    /// The value that it counts.
    pub fn immediate(&self) -> u32 {
        self.immediate
    }

    /// How many have arrived that [`wait`](Self::wait) has not subtracted. Their data is in place.
    pub fn count(&self) -> u64 {
        if self.driver.is_ours() {
            self.driver.with(|locked| locked.count(self.pair, self.immediate))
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
        self.driver.check_process()?;
        let (mut wanted, mut spin) = (Wanted { counter: self, count, epoch: None }, Spin::default());
        future::poll_fn(|context| self.driver.poll(&mut wanted, &mut spin, context.waker())).await
    }
}

/// A waker that it leaves behind goes with the next wait, or with the counter.
struct Wanted<'a> {
    counter: &'a ImmediateCounter,
    count: u64,
    /// The pair's epoch at the first poll.
    epoch: Option<u32>,
}

impl Wait for Wanted<'_> {
    type Output = Result<()>;

    fn check(&mut self, locked: &mut Locked<'_>) -> Option<Result<()>> {
        let epoch = locked.epoch(self.counter.pair);
        if *self.epoch.get_or_insert(epoch) != epoch {
            return Some(Err(RESET));
        }
        locked.take_count(self.counter.pair, self.counter.immediate, self.count)
    }

    fn watch(&mut self, locked: &mut Locked<'_>, waker: Waker) {
        locked.watch_count(self.counter.pair, self.counter.immediate, self.count, waker);
    }
}

impl Drop for ImmediateCounter {
    fn drop(&mut self) {
        if self.driver.is_ours() {
            self.driver.with(|locked| locked.remove_counter(self.pair, self.immediate));
        }
    }
}

impl fmt::Debug for ImmediateCounter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ImmediateCounter").field(&self.immediate).finish()
    }
}
