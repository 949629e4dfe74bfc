//! Letting a pool shrink when its managed connections no longer need it all.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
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

/// Counts the steps of all transfers that hold locked memory. While it moves, a shortage may yet end.
static PROCESS_STEPS: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Upkeep {
    pool: BufferPool,
    pub(crate) pool_limit: Option<usize>,
    /// As `PROCESS_STEPS`, for a pool with a limit of its own, which other pools' transfers do nothing for.
    own_steps: AtomicU64,
    clock: Arc<Clock>,
    /// About how much of the pool the receives take. It is what the pool had in use when its first connection started.
    pub(crate) receives_len: usize,
    /// The registered bytes up to which the pool is not trimmed.
    floor: usize,
    alarm: Mutex<Option<Alarm>>,
}

impl Upkeep {
    pub(crate) fn new(pool: &BufferPool, pool_limit: Option<usize>, clock: &Arc<Clock>) -> Arc<Self> {
        let receives_len = (pool.registered_bytes() - pool.idle_bytes()).min(SLACK);
        Arc::new(Self {
            receives_len,
            pool: pool.clone(),
            pool_limit,
            own_steps: AtomicU64::new(0),
            clock: clock.clone(),
            floor: pool.registered_bytes() + SLACK,
            alarm: None.into(),
        })
    }

    /// The count of steps that bear on this pool's shortages.
    pub(crate) fn steps(&self) -> &AtomicU64 {
        if self.pool_limit.is_some() { &self.own_steps } else { &PROCESS_STEPS }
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
