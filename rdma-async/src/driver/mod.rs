//! The completion driver: many tasks and queue pairs on one completion queue, with no task or thread.
//!
//! The reactor holds one waker, which the driver owns. Waking it polls the queue, and wakes just the tasks
//! whose work has finished. Futures poll the queue too. So no future has a duty that others depend on, and
//! any of them may be dropped or forgotten.
//!
//! There is one lock, which is the completion queue's own. A [`Handle`] takes it, and gives its [`Pair`] a [`Scope`].
//!
//! | word | meaning |
//! | --- | --- |
//! | pair | what the driver keeps for one queue pair, known by its index |
//! | entry | a place in the driver's one table, known by its key |
//! | transfer | requests on a send queue whose completion a future awaits |
//! | detached | said of a request whose completion no future awaits |
//! | line | entries that wait in order: to be posted, or for a message |
//! | barrier | a transfer that posts nothing, and holds the line until all before it has finished |
//! | marker | a signalled request of ours, whose completion shows that the peer is there and has all before it |
//! | protocol | what runs a managed connection's pair, in place of the plain posting and receiving |
//! | ended | said of a pair that has failed, once all that had arrived is in its inbox |

mod batch;
mod blocking;
mod counters;
mod delivery;
mod doubt;
mod handle;
mod health;
mod hosting;
mod jobs;
mod line;
mod order;
mod pair;
mod polling;
mod protocol;
mod readers;
mod receive_queue;
mod refill;
mod routes;
mod scope;
mod send_queue;
mod sleep;
mod table;
mod tag;
mod totals;
mod waiting;

use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use rdma_core_safe::internal::{QueueGuard, QueueMutex};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{
    CompletionChannel, CompletionQueue, Error, QueuePairNumber, Result, SharedReceiveQueue,
};
use slab::Slab;

pub use batch::PageLayout;
pub(crate) use batch::{Batch, Spares, span_request};
pub(crate) use counters::BARE_IMMEDIATES;
pub(crate) use handle::{Handle, Parked, Pending};
pub(crate) use pair::{Owner, Pair};
pub(crate) use protocol::{Io, Protocol, Signal, Terms};
pub(crate) use readers::{PATIENCE, Reader};
pub(crate) use receive_queue::{Receives, SPARE_DATAGRAMS};
pub(crate) use refill::Refill;
pub(crate) use scope::Scope;
pub(crate) use send_queue::Flow;
pub(crate) use table::{Key, Outcome, Request, Topic};
pub(crate) use totals::Totals;

use self::routes::Routes;
use self::scope::Common;
use self::sleep::Sleep;
use crate::budget;
use crate::clock::{Alarm, Clock};
use crate::reactor::{Reactor, Source};
use crate::wake::{Wakeups, callback};

/// How often a spinning future polls the queue before it yields to its executor.
const BURST: usize = 64;

/// How often the reactor's thread checks that a task still spins, while the driver has duties.
const SPIN_CHECK: Duration = Duration::from_millis(10);

pub(crate) struct Driver {
    state: QueueMutex<State>,
    channel: CompletionChannel,
    source: Source<CompletionChannel>,
    shared: Option<SharedReceiveQueue<Rc>>,
    clock: Arc<Clock>,
    /// How long each future spins, unless none does.
    spin: Option<Duration>,
    on_readable: Waker,
    on_reader_alarm: Waker,
    on_spin_alarm: Waker,
}

/// All that the lock covers, beside the queues themselves.
struct State {
    pairs: Slab<Pair>,
    common: Common,
    routes: Routes,
    sleep: Sleep,
    /// Set while a pair has a message that a woken reader has yet to take; see `readers.rs`.
    reader_alarm: Option<Alarm>,
    /// Set while a spinning task stands in for the reactor.
    spin_alarm: Option<Alarm>,
    /// How often that may still go off before the last task that spun is taken to have left.
    spin_grace: u8,
    /// Why the completion queue is unusable.
    failure: Option<Error>,
}

/// The hold on a driver's lock. It keeps the invariant of `sleep.rs` whenever it lets go.
pub(crate) struct Locked<'a> {
    guard: QueueGuard<'a, State>,
    driver: &'a Driver,
    wakeups: &'a mut Wakeups,
}

/// What a future waits for.
pub(crate) trait Wait {
    type Output;

    /// Whether it is about to start something that takes a round trip.
    #[inline]
    fn is_new(&self) -> bool {
        false
    }

    /// Starts it, at the first poll. Returns true only if its result cannot have come yet.
    #[inline]
    fn start(&mut self, _: &mut Locked<'_>) -> bool {
        false
    }

    /// Takes the result, if there is one.
    fn check(&mut self, locked: &mut Locked<'_>) -> Option<Self::Output>;

    /// The entry in which an earlier poll may have left a waker.
    fn key(&self) -> Option<Key>;

    /// Keeps `waker` until `check` may find something.
    fn watch(&mut self, locked: &mut Locked<'_>, waker: Waker);
}

/// When one future ended its first burst of spinning. Most need no second, and so never read the clock.
#[derive(Debug, Default)]
pub(crate) struct Spin(Option<Instant>);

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
        let source = Source::new(channel.clone(), reactor)?;
        let (shared, refill) = shared.unzip();
        let driver = Arc::new_cyclic(|this: &Weak<Self>| {
            let state = State {
                pairs: Slab::new(),
                common: Common::new(refill, this.clone()),
                routes: Routes::default(),
                sleep: Sleep::default(),
                reader_alarm: None,
                spin_alarm: None,
                spin_grace: 0,
                failure: None,
            };
            Self {
                state: QueueMutex::new(completions, state),
                channel,
                source,
                shared,
                clock,
                spin: Some(spin).filter(|spin| !spin.is_zero()),
                on_readable: callback(this.clone(), |driver| driver.with(|locked| locked.on_readable(true))),
                on_reader_alarm: callback(this.clone(), |driver| {
                    driver.with(|locked| locked.on_reader_alarm())
                }),
                on_spin_alarm: callback(this.clone(), |driver| driver.with(|locked| locked.on_spin_alarm())),
            }
        });
        driver.fill(None, false)?;
        Ok(driver)
    }

    /// `wakeups` gets all that must wait until this lock, and any that the caller holds, is released.
    #[inline]
    pub(crate) fn lock<'a>(&'a self, wakeups: &'a mut Wakeups) -> Locked<'a> {
        Locked { guard: self.state.lock(), driver: self, wakeups }
    }

    /// Runs `work` under the lock, and then what that has deferred.
    #[inline]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut Locked<'_>) -> R) -> R {
        let mut wakeups = Wakeups::default();
        let mut locked = self.lock(&mut wakeups);
        work(&mut locked)
    }

    /// The body of every future's `poll`: check, poll the queue, spin, and at last sleep. A task whose results are always
    /// ready yields here now and then.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn poll<W: Wait>(&self, wait: &mut W, spin: &mut Spin, waker: &Waker) -> Poll<W::Output> {
        if budget::is_spent() {
            self.start_and_yield(wait, waker);
            return Poll::Pending;
        }
        let polled = if self.is_spinning(spin) {
            self.poll_spinning(wait, spin, waker)
        } else {
            self.poll_sleeping(wait, waker)
        };
        if polled.is_ready() {
            budget::spend();
        }
        polled
    }

    /// A request takes its place in the order at its first poll, even if that yields.
    #[cold]
    #[inline(never)]
    fn start_and_yield(&self, wait: &mut impl Wait, waker: &Waker) {
        if wait.is_new() {
            self.with(|locked| wait.start(locked));
        }
        budget::renew(waker);
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll_sleeping<W: Wait>(&self, wait: &mut W, waker: &Waker) -> Poll<W::Output> {
        let is_new = wait.is_new();
        // Cloning a waker runs the program's code, so it never happens under the lock. A new request will
        // nearly always need the clone, and making it now saves releasing the lock for it.
        let mut clone = is_new.then(|| waker.clone());
        let mut wakeups = Wakeups::default();
        let mut locked = self.lock(&mut wakeups);
        // A request that was just posted is not done yet, and if the driver is listening, the completions of
        // others will be noticed without a poll.
        if is_new && wait.start(&mut locked) && locked.guard.sleep.is_listening() {
            wait.watch(&mut locked, clone.take().expect("it is new"));
            return Poll::Pending;
        }
        locked.sleep(wait, waker, &mut clone)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll_spinning<W: Wait>(&self, wait: &mut W, spin: &mut Spin, waker: &Waker) -> Poll<W::Output> {
        let mut wakeups = Wakeups::default();
        let mut locked = self.lock(&mut wakeups);
        locked.note_spinning();
        let mut may_have_result = !(wait.is_new() && wait.start(&mut locked));
        for _ in 0..BURST {
            if may_have_result {
                if let Some(output) = wait.check(&mut locked) {
                    return Poll::Ready(output);
                }
                // Tasks that it has woken should not wait for the rest of the burst.
                if !locked.wakeups.is_empty() {
                    break;
                }
            }
            may_have_result = locked.poll_inline() != 0;
        }
        drop(locked);
        drop(wakeups);
        spin.yield_once(waker);
        Poll::Pending
    }

    /// Whether a future should still spin.
    #[inline]
    fn is_spinning(&self, spin: &Spin) -> bool {
        self.spin.is_some_and(|budget| spin.0.is_none_or(|start| start.elapsed() < budget))
    }

    /// Fails every pair, for good.
    pub(crate) fn fail(&self, error: &Error) {
        self.with(|locked| locked.fail(error));
    }

    /// Acts on a device event that says that a queue pair has failed, if it is one of ours.
    pub(crate) fn on_failure_event(&self, number: QueuePairNumber, error: &Error) {
        self.with(|locked| {
            if let Some(index) = locked.guard.routes.get(number) {
                locked.guard.pairs[index].end_if_failed(error.clone(), locked.wakeups);
            }
        });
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

impl Spin {
    fn yield_once(&mut self, waker: &Waker) {
        self.0.get_or_insert_with(Instant::now);
        waker.wake_by_ref();
    }
}

/// Going to sleep.
impl Locked<'_> {
    /// Polls the queue and leaves the waker, unless the result has come.
    #[inline(never)]
    fn sleep<W: Wait>(&mut self, wait: &mut W, waker: &Waker, clone: &mut Option<Waker>) -> Poll<W::Output> {
        if let Some(output) = wait.check(self) {
            return Poll::Ready(output);
        }
        if self.poll_queue() != 0
            && let Some(output) = wait.check(self)
        {
            return Poll::Ready(output);
        }
        // Unlocking would listen by itself. But the poll that follows the arming might then wake this very
        // task, and finding the result here is cheaper.
        if !self.guard.sleep.is_listening() {
            self.with_sleep(Sleep::listen);
            if let Some(output) = wait.check(self) {
                return Poll::Ready(output);
            }
        }
        if clone.is_none() {
            if wait.key().is_some_and(|key| self.guard.common.table[key].will_wake(waker)) {
                return Poll::Pending;
            }
            *clone = Some(self.unlocked(|| waker.clone()));
            if let Some(output) = wait.check(self) {
                return Poll::Ready(output);
            }
        }
        wait.watch(self, clone.take().expect("it has been cloned"));
        Poll::Pending
    }

    /// Runs `work` with the lock released. Anything may have changed afterwards.
    fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        self.before_unlock();
        self.guard.unlocked(work)
    }

    fn on_readable(&mut self, by_reactor: bool) {
        self.with_sleep(|sleep, queue| sleep.on_readable(queue, by_reactor));
    }

    #[inline]
    fn before_unlock(&mut self) {
        let State { common, sleep, spin_grace, spin_alarm, .. } = &*self.guard;
        // This covers the test of `Sleep`, and is here so that the common cases make no call.
        let has_stand_in = || *spin_grace != 0 && spin_alarm.is_some();
        if (common.table.has_sleepers() || common.duties != 0 && !has_stand_in()) && !sleep.is_listening() {
            self.keep_watch();
        }
    }

    /// A task that spins sees to the driver's duties, and arming would cost it interrupts. But it may never poll again,
    /// and only time can tell that. So the alarm hands the queue to the reactor once nobody has spun for a while.
    #[inline(never)]
    fn keep_watch(&mut self) {
        self.with_sleep(Sleep::before_unlock);
        if !self.guard.sleep.is_listening() && self.guard.spin_grace != 0 && self.guard.spin_alarm.is_none() {
            let Driver { clock, on_spin_alarm, .. } = self.driver;
            self.guard.spin_alarm = Some(clock.alarm(Instant::now() + SPIN_CHECK, on_spin_alarm));
        }
    }

    /// Notes that a task spins. The first alarm may come at once, so it takes two to show that none has since.
    #[inline]
    fn note_spinning(&mut self) {
        self.guard.spin_grace = 2;
    }

    fn on_spin_alarm(&mut self) {
        self.guard.spin_alarm = None;
        self.guard.spin_grace = self.guard.spin_grace.saturating_sub(1);
    }

    /// Nothing that `step` reaches releases the lock or looks at the state's own `Sleep`, so a copy will do.
    #[inline(never)]
    fn with_sleep(&mut self, step: impl FnOnce(&mut Sleep, &mut Self) -> Result<()>) {
        if self.guard.failure.is_none() {
            let mut sleep = self.guard.sleep;
            let result = step(&mut sleep, self);
            self.guard.sleep = sleep;
            result.unwrap_or_else(|error| self.fail(&error));
        }
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.before_unlock();
    }
}

impl sleep::Queue for Locked<'_> {
    type Error = Error;

    /// This is derived from where the wakers and the waiting requests are kept, so it cannot drift.
    fn has_sleepers(&self) -> bool {
        let State { common, spin_grace, .. } = &*self.guard;
        common.table.has_sleepers() || common.duties != 0 && *spin_grace == 0
    }

    fn arm(&mut self) -> Result<()> {
        self.driver.completions().arm()
    }

    fn watch(&mut self) -> Result<bool> {
        self.driver.source.watch(&self.driver.on_readable)
    }

    fn take_event(&mut self) -> Result<bool> {
        self.driver.source.clear();
        Ok(self.driver.channel.wait(Some(Duration::ZERO))?.is_some())
    }

    fn poll(&mut self) {
        self.drain();
    }
}
