//! The completion driver: many tasks and queue pairs on one completion queue, with no task or thread.
//!
//! The reactor holds one waker, which the driver owns. Waking it polls the queue, and wakes just the tasks
//! whose work has finished. Futures poll the queue too. So no future has a duty that others depend on, and
//! any of them may be dropped or forgotten.
//!
//! There is one lock, which is the completion queue's own. [`Locked`] holds it, and is the way to all else.
//!
//! | word | meaning |
//! | --- | --- |
//! | pair | what the driver keeps for one queue pair, known by its index |
//! | transfer | requests on a send queue that a future awaits, known by a key |
//! | detached | said of a request that no future awaits |
//! | parked | said of a request that waits for room in the send queue |
//! | barrier | a transfer that posts nothing, and holds the line until all before it has finished |
//! | marker | a signalled, empty WRITE, whose completion shows that the peer is there and has all before it |
//! | ended | said of a pair that has failed, once all that had arrived is in its inbox |

mod batch;
mod blocking;
mod counters;
mod doubt;
mod health;
mod locked;
mod pair;
mod read_guard;
mod readers;
mod receive_queue;
mod receiving;
mod routes;
mod routing;
mod send_queue;
mod sending;
mod sleep;
mod state;
mod tag;
mod transfers;
mod unpinned;
mod waiting;

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{
    CompletionChannel, CompletionQueue, Error, QueueMutex, QueuePairNumber, Result, SharedReceiveQueue,
};

pub(crate) use crate::lists::Ticket;
pub(crate) use batch::Batch;
pub use batch::PageLayout;
pub(crate) use locked::Locked;
pub(crate) use pair::{Conduct, Owner, Pair};
pub(crate) use receive_queue::{Refill, SPARE_DATAGRAMS, Source as ReceiveSource};
pub(crate) use send_queue::Flow;
pub(crate) use sending::Sender;
pub(crate) use transfers::Outcome;
pub(crate) use unpinned::{Attempt, Next};
pub(crate) use waiting::{Spin, Wait};

use self::state::State;
use crate::Stats;
use crate::clock::Clock;
use crate::reactor::{Reactor, Source};
use crate::wake::{Wakeups, callback};

pub(crate) struct Driver {
    state: QueueMutex<State>,
    channel: CompletionChannel,
    source: Source<CompletionChannel>,
    shared: Option<SharedReceiveQueue<Rc>>,
    clock: Arc<Clock>,
    spin: Duration,
    this: Weak<Self>,
    on_readable: Waker,
    on_alarm: Waker,
    on_spin_alarm: Waker,
}

impl Driver {
    /// `shared` is a shared receive queue that completes on `completions`, with what keeps it full.
    pub(crate) fn new(
        completions: &CompletionQueue,
        shared: Option<(SharedReceiveQueue<Rc>, Refill)>,
        reactor: Reactor,
        spin: Duration,
        clock: Arc<Clock>,
    ) -> Result<Arc<Self>> {
        let channel = completions.channel().expect("a driver's queue has a channel").clone();
        let (source, (shared, refill)) = (Source::new(channel.clone(), reactor)?, shared.unzip());
        let driver = Arc::new_cyclic(|this| Self {
            state: QueueMutex::new(completions, State::new(refill)),
            channel,
            source,
            shared,
            clock,
            spin,
            this: this.clone(),
            on_readable: callback(this.clone(), |driver| driver.with(|locked| locked.on_readable(true))),
            on_alarm: callback(this.clone(), |driver| driver.with(|locked| locked.wake_more_readers())),
            on_spin_alarm: callback(this.clone(), |driver| driver.with(|locked| locked.on_spin_alarm())),
        });
        driver.with(|locked| locked.refill_shared())?;
        Ok(driver)
    }

    /// Runs `work` under the lock, and then what that has deferred.
    #[inline]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut Locked<'_>) -> R) -> R {
        let mut wakeups = Wakeups::default();
        let mut locked = self.lock(&mut wakeups);
        work(&mut locked)
    }

    /// Fails every pair, for good.
    pub(crate) fn fail(&self, error: &Error) {
        self.with(|locked| locked.fail(error));
    }

    /// Acts on a device event that says that a queue pair has failed, if it is one of ours.
    pub(crate) fn on_failure_event(&self, number: QueuePairNumber, error: &Error) {
        self.with(|locked| locked.on_failure_event(number, error));
    }

    /// A pair's counts. It leaves the queue alone, so that no waker runs, whatever locks the caller holds.
    pub(crate) fn stats(&self, pair: usize) -> Stats {
        let mut guard = self.state.lock();
        let (queues, state) = guard.split();
        state.pairs[pair].stats(queues)
    }

    pub(crate) fn completions(&self) -> &CompletionQueue {
        self.state.completions()
    }

    pub(crate) fn shared_receive_queue(&self) -> Option<&SharedReceiveQueue<Rc>> {
        self.shared.as_ref()
    }

    /// See [`Source::is_ours`].
    #[inline]
    pub(crate) fn is_ours(&self) -> bool {
        self.source.is_ours()
    }

    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        self.source.check_process()
    }
}
