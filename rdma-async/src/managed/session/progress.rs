//! What follows each change of a session: posting, starting slow jobs in the background, and keeping its deadlines.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdma_core_safe::internal::{Alias, RegionExt};
use rdma_core_safe::{Buffer, BufferPool, Error, ErrorKind, Region, Result};

use super::frames::Supply;
use super::lender::KeyJob;
use super::state::{Core, Session};
use super::timers::Timer;
use crate::driver::Io;
use crate::managed::engine::{CLOSED, Ending, LONGEST_COPIED, Plan};
use crate::managed::wire::{Record, SLACK};

/// How often a busy connection's use of memory is judged.
const TICK: Duration = Duration::from_millis(250);

impl Core {
    /// Changes its session, and then does all that follows from that.
    #[inline]
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut Session, &mut Io<'_>) -> R) -> R {
        let handle = &self.raw.queue.handle;
        handle.driver().with(|locked| {
            locked.with_protocol(handle.index(), |session: &mut Session, io| {
                let result = change(session, io);
                session.advance(io);
                result
            })
        })
    }

    /// As `update`, for a call of the program's. In a forked child it does nothing and fails, which a destructor ignores.
    #[inline]
    pub(crate) fn try_update<R>(&self, change: impl FnOnce(&mut Session, &mut Io<'_>) -> R) -> Result<R> {
        self.raw.queue.driver().check_process()?;
        Ok(self.update(change))
    }

    /// As `update`, for a call that a task may make in a loop, with no other occasion to poll.
    pub(crate) fn update_and_poll<R>(&self, change: impl FnOnce(&mut Session, &mut Io<'_>) -> R) -> R {
        let (result, wants_poll) = self.update(|session, io| (change(session, io), session.wants_poll()));
        if wants_poll {
            self.raw.queue.driver().with(|locked| locked.poll_queue());
        }
        result
    }

    /// Runs on async-io's thread.
    pub(super) fn on_alarm(self: &Arc<Self>) {
        // The peer must not be judged silent because another reactor is stalled.
        self.raw.queue.driver().with(|locked| locked.drain());
        self.update(|session, io| {
            let now = Instant::now();
            for timer in session.timers.expire(now) {
                session.on_timer(io, timer, now).unwrap_or_else(|error| session.fail(io, error));
            }
            session.wake_writer(io);
        });
        self.trim_pools();
    }

    /// Has its pools give back what they do not use, for as long as they have much more than at first.
    fn trim_pools(&self) {
        self.raw.resources().upkeep().trim_regularly();
        self.raw.resources().heap().trim_regularly();
    }
}

/// Gets buffers with few registrations. One that the program may be handed gets a slab of its own, so that keeping it
/// keeps no others pinned.
pub(super) fn allocate(pool: &BufferPool, len: usize, count: usize) -> Result<Vec<Buffer>> {
    let mut buffers = Vec::with_capacity(count);
    loop {
        buffers.extend(std::iter::from_fn(|| pool.take_idle(len)).take(count - buffers.len()));
        match count - buffers.len() {
            0 => return Ok(buffers),
            missing => pool.reserve(len, if len > LONGEST_COPIED + SLACK { 1 } else { missing })?,
        }
    }
}

impl Session {
    /// Does all that can be done now.
    #[inline]
    pub(super) fn advance(&mut self, io: &mut Io<'_>) {
        let is_running = io.health.cause().is_none();
        if is_running {
            // All that waits tries again now, but for a stream's writer.
            if !self.is_writer_blocked {
                self.framer.unblock();
            }
            if !self.line.is_idle(io) && !self.ending.has_peer_closed {
                self.framer.post_control(io);
                self.with_line(io, |line, means| line.advance(means));
            }
            if self.borrower.has_unasked() {
                self.borrower.advance(io, &mut self.framer.flow);
            }
        }
        if self.lender.has_work() {
            self.start_lender_job(io);
        }
        if is_running {
            self.framer.flush(io);
            if self.has_chores() {
                self.do_chores(io);
            }
        }
        self.is_waiting = !self.line.is_idle(io)
            | self.is_writer_blocked
            | self.framer.is_waiting()
            | self.ending.is_under_way();
    }

    /// Whether it has memory, or wants some, that a tick must judge.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn is_busy(&self) -> bool {
        self.receive_growth.is_active() | self.framer.frames.growth.is_active() | self.chores.wants_tick
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn has_chores(&self) -> bool {
        let frames = &self.framer.frames;
        let grows = self.is_busy()
            && (self.receive_growth.is_due() || frames.growth.is_due() || !self.timers.is_set(Timer::Tick));
        grows | (frames.supply == Supply::Wanted) | self.line.foreign.is_some() | self.line.close.is_some()
    }

    #[inline(never)]
    fn do_chores(&mut self, io: &mut Io<'_>) {
        if self.receive_growth.is_due() && self.receives.may_grow() {
            self.grow_receives(io);
        }
        if self.framer.frames.growth.is_due() {
            self.grow_frames(io);
        }
        if self.framer.frames.supply == Supply::Wanted {
            self.framer.frames.supply = Supply::Coming;
            let len = self.settings.frame_len();
            self.spawn(io, move |core| core.raw.pool().with_capacity(len).ok(), Self::on_frame_allocated);
        }
        if let Some(region) = self.line.foreign.take() {
            self.make_alias(io, region);
        }
        if self.line.close.is_some_and(|send| self.framer.flights.is_confirmed(send)) {
            self.fail(io, CLOSED);
        }
        self.keep_ticking();
    }

    fn keep_ticking(&mut self) {
        if (self.is_busy() || self.inbox.unfinished().is_some()) && !self.timers.is_set(Timer::Tick) {
            self.timers.set(Timer::Tick, TICK);
        }
    }

    /// Runs `slow` in the background, and then `apply` under the lock. Neither runs if the connection has gone.
    fn spawn<T>(
        &self,
        io: &mut Io<'_>,
        slow: impl FnOnce(&Core) -> T + Send + 'static,
        apply: impl FnOnce(&mut Self, &mut Io<'_>, T) + Send + 'static,
    ) {
        let core = self.core.clone();
        io.wakeups().run_slow(move || {
            if let Some(core) = core.upgrade() {
                let result = slow(&core);
                core.update(|session, io| {
                    apply(session, io, result);
                    session.wake_writer(io);
                });
            }
        });
    }

    /// Allocates what a plan says, and passes that on unless the connection has ended meanwhile.
    fn carry_out(
        &self,
        io: &mut Io<'_>,
        plan: Plan,
        apply: impl FnOnce(&mut Self, &mut Io<'_>, Plan, Option<Vec<Buffer>>) + Send + 'static,
    ) {
        let Plan { len, count, .. } = plan;
        let allocate = move |core: &Core| {
            allocate(core.raw.pool(), len, count)
                .inspect_err(|error| tracing::debug!(connection = &*core.name, "staying small: {error}"))
                .ok()
        };
        self.spawn(io, allocate, |session, io, buffers| match session.failure() {
            None => apply(session, io, plan, buffers),
            Some(_) => io.wakeups().run(|| drop(buffers)),
        });
    }

    fn grow_receives(&mut self, io: &mut Io<'_>) {
        let Some(plan) = self.receive_growth.poll(&self.budget) else { return };
        self.carry_out(io, plan, |session, io, plan, buffers| {
            session.receive_growth.on_allocated(plan.len, buffers.is_some());
            if let Some(buffers) = buffers {
                session.receives.resize(io, &mut session.framer.flow, Some((buffers, plan.claim)));
            }
        });
    }

    fn grow_frames(&mut self, io: &mut Io<'_>) {
        let Some(plan) = self.framer.frames.growth.poll(&self.budget) else { return };
        self.carry_out(io, plan, |session, io, plan, buffers| {
            session.framer.frames.growth.on_allocated(plan.len, buffers.is_some());
            if let Some(buffers) = buffers {
                session.framer.frames.resize(io.wakeups(), Some((buffers, plan.claim)));
            }
        });
    }

    fn on_frame_allocated(&mut self, io: &mut Io<'_>, frame: Option<Buffer>) {
        self.framer.frames.on_allocated(frame);
        // The tick gives the frame back, or lets it try again.
        self.chores.wants_tick = true;
        if self.failure().is_some() {
            self.framer.frames.clear(io.wakeups());
        }
    }

    fn make_alias(&mut self, io: &mut Io<'_>, region: Region) {
        let register = |core: &Core| (region.make_alias(core.raw.resources().domain()), region);
        self.spawn(io, register, |session, io, (alias, region)| {
            session.line.is_aliasing = false;
            session.aliases.retain(Alias::is_live);
            match alias {
                Ok(alias) => session.aliases.push(alias),
                Err(error) => session.line.on_no_alias(io, &region, error),
            }
            io.wakeups().drop_slowly(region.recycle());
        });
    }

    #[inline(never)]
    fn start_lender_job(&mut self, io: &mut Io<'_>) {
        let budget = self.budget.clone();
        match self.with_lender(io, |lender, around| lender.poll_job(around, &budget)) {
            Some(KeyJob::Expose { number, request, memory, access }) => {
                let expose = move |core: &Core| {
                    let key = memory.expose(core.raw.resources(), access);
                    if let Err(error) = &key
                        && request != 0
                    {
                        tracing::warn!("refusing a peer's request for memory: {error}");
                    }
                    key
                };
                self.spawn(io, expose, move |session, io, key| {
                    session.with_lender(io, |lender, around| lender.on_exposed(around, number, request, key));
                    session.on_lender_job(io);
                });
            }
            Some(KeyJob::Revoke(leases)) => {
                let revoke = |_: &Core| {
                    leases.iter().for_each(|(_, memory)| memory.revoke());
                    leases.into_iter().map(|(number, _)| number).collect()
                };
                self.spawn(io, revoke, |session, io, numbers| {
                    session.with_lender(io, |lender, around| lender.on_revoked(around, numbers));
                    session.on_lender_job(io);
                });
            }
            None => {}
        }
    }

    fn on_lender_job(&mut self, io: &mut Io<'_>) {
        // The tick has the pool trimmed.
        self.chores.wants_tick = true;
        self.news.notify(io);
    }

    fn on_timer(&mut self, io: &mut Io<'_>, timer: Timer, now: Instant) -> Result<()> {
        let timeout = self.settings.timeout;
        match timer {
            Timer::KeepAlive => {
                let period = self.settings.keep_alive.expect("it was set");
                self.framer.flow.owes_ping |= self.keep_alive.check(period)?;
                self.timers.set(timer, period);
            }
            Timer::Delivery => {
                self.ending.check_progress(timeout)?;
                // The Pong comes with all that the peer's program has taken, however little.
                self.framer.flow.owes_ping = true;
                self.timers.set(timer, Ending::check_period(timeout));
            }
            Timer::Tick => self.on_tick(io, now)?,
            Timer::Leases => self.lender.on_deadline(&mut self.timers, now)?,
            Timer::Offers => self.with_lender(io, |lender, around| lender.wake_ready(around)),
        }
        Ok(())
    }

    fn on_tick(&mut self, io: &mut Io<'_>, now: Instant) -> Result<()> {
        if self.receive_growth.on_tick(&self.budget) {
            self.receives.resize(io, &mut self.framer.flow, None);
            self.framer.flow.outbox.push_back(Record::Shrink);
            self.inbox.unpin_all().for_each(|receive| io.wakeups().recycle(Some(receive)));
        }
        let frames = &mut self.framer.frames;
        if frames.growth.on_tick(&self.budget) {
            frames.resize(io.wakeups(), None);
        }
        frames.on_tick(io.wakeups());
        self.chores.wants_tick = false;
        self.keep_ticking();

        let missing = self.inbox.unfinished().map(|(_, missing)| missing);
        let since =
            self.unfinished.filter(|&(before, _)| Some(before) == missing).map_or(now, |(_, since)| since);
        self.unfinished = missing.map(|missing| (missing, since));
        if now - since < self.settings.timeout.max(TICK) {
            return Ok(());
        }
        let message =
            format_args!("the peer has sent no more of its message for {:?}", self.settings.timeout);
        Err(Error::new(ErrorKind::TimedOut, message))
    }

    /// Ends the connection. [`on_end`](Self::on_end) follows once the device has stopped.
    pub(super) fn fail(&mut self, io: &mut Io<'_>, error: Error) {
        io.stop(error.clone());
        self.disconnect(io, error);
    }

    fn disconnect(&mut self, io: &mut Io<'_>, error: Error) {
        if !mem::replace(&mut self.chores.is_disconnecting, true) {
            self.spawn(
                io,
                |core| {
                    core.raw.shut_down(error);
                    core.trim_pools();
                },
                |session, io, ()| {
                    session.chores.is_disconnected = true;
                    session.news.notify(io);
                    let aliases = mem::take(&mut session.aliases);
                    io.wakeups().run(|| drop(aliases));
                },
            );
        }
    }

    /// Tells all who wait that the pair has ended, and gives up what the connection no longer needs.
    pub(super) fn on_end(&mut self, io: &mut Io<'_>, cause: Error) {
        if self.failure().is_some() {
            return;
        }
        let error = self.ending.explain(cause);
        self.ending.on_end(error.clone());
        io.health.replace_cause(error.clone());
        self.chores.ignores_frames = true;
        self.stats.errors += u64::from(error.kind() != ErrorKind::Closed);
        self.trace(io, "ended", Some(error.clone()));
        self.with_line(io, |line, means| line.on_end(means, &error));
        self.borrower.on_end(io, &mut self.framer.flow, &error);
        self.lender.on_end();
        self.inbox.on_end();
        self.inbox.unpin_all().for_each(|receive| io.wakeups().recycle(Some(receive)));
        self.receives.clear(io);
        self.receive_growth.on_end();
        self.framer.on_end(io);
        self.timers.clear();
        self.news.notify(io);
        self.stream_room.notify(io);
        self.disconnect(io, error);
        self.advance(io);
    }
}
