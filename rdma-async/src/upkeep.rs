//! Letting a pool shrink when its managed connections no longer need it all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdma_core_safe::BufferPool;

use crate::clock::{Alarm, Clock};
use crate::wake::{callback, in_background};

/// Memory goes back to the system after one to two of these without use.
const PERIOD: Duration = Duration::from_secs(1);

/// How much a pool may keep beyond its first size, so that a message now and then registers nothing. A shortage
/// anywhere in the process takes that too.
const SLACK: usize = 256 << 10;

pub(crate) struct Upkeep {
    pool: BufferPool,
    clock: Arc<Clock>,
    /// The registered bytes up to which the pool is not trimmed.
    floor: usize,
    alarm: Mutex<Option<Alarm>>,
}

impl Upkeep {
    pub(crate) fn new(pool: &BufferPool, clock: &Arc<Clock>) -> Arc<Self> {
        let floor = pool.registered_bytes() + SLACK;
        Arc::new(Self { pool: pool.clone(), clock: clock.clone(), floor, alarm: None.into() })
    }

    pub(crate) fn pool(&self) -> &BufferPool {
        &self.pool
    }

    /// Trims the pool once in each period, for as long as it is above its floor.
    pub(crate) fn trim_regularly(self: &Arc<Self>) {
        let mut alarm = self.alarm.lock();
        if alarm.is_none() && self.pool.registered_bytes() > self.floor {
            *alarm = Some(self.alarm_after(Duration::ZERO));
        }
    }

    fn alarm_after(self: &Arc<Self>, pause: Duration) -> Alarm {
        let waker = callback(Arc::downgrade(self), |this| {
            let this = this.clone();
            in_background(move || {
                this.pool.trim_unused();
                *this.alarm.lock() =
                    (this.pool.registered_bytes() > this.floor).then(|| this.alarm_after(PERIOD));
            });
        });
        self.clock.alarm(Instant::now() + pause, &waker)
    }
}
