//! Probing an idle peer, so that the device notices when it has gone.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdma_core_safe::transport::Connected;

use super::queue::Queue;
use crate::clock::Alarm;
use crate::driver::Pair;
use crate::wake::{callback, release};

/// It probes until it is dropped.
pub(super) struct Prober<T> {
    queue: Weak<Queue<T>>,
    period: Duration,
    alarm: Mutex<Option<Alarm>>,
}

impl<T: Connected> Prober<T> {
    pub(super) fn start(queue: &Arc<Queue<T>>, period: Duration) -> Arc<Self> {
        let this = Arc::new(Self { queue: Arc::downgrade(queue), period, alarm: None.into() });
        this.set_alarm(queue);
        this
    }

    fn set_alarm(self: &Arc<Self>, queue: &Queue<T>) {
        let waker = callback(Arc::downgrade(self), Self::probe);
        let mut alarm = self.alarm.lock();
        *alarm = Instant::now().checked_add(self.period).map(|at| queue.resources.clock().alarm(at, &waker));
    }

    fn probe(self: &Arc<Self>) {
        if let Some(queue) = self.queue.upgrade() {
            queue.handle.with_current(Pair::probe::<T>);
            self.set_alarm(&queue);
            release(queue);
        }
    }
}
