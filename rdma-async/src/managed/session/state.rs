//! A session's parts.

use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::time::Instant;

use rdma_core_safe::internal::{Alias, ContextExt};
use rdma_core_safe::{BufferPool, Capacities, Error, Region, Result};

use super::borrower::Borrower;
use super::flights::Flights;
use super::framer::Framer;
use super::frames::Frames;
use super::lender::{Lender, Surroundings};
use super::line::{Line, Means};
use super::receives::PostedReceives;
use super::timers::Timers;
use crate::driver::{Io, Signal};
use crate::managed::engine::{
    Budget, Claim, End, Ending, FlowControl, Growth, Inbox, KeepAlive, Pace, Settings, pooled,
};
use crate::managed::wire::FIRST_CREDITS;
use crate::{Connection, Stats, exit, is_traced};

/// What a connection's handles and jobs share. Its session is in the driver.
pub(crate) struct Core {
    pub(crate) raw: Connection,
    pub(crate) settings: Settings,
    /// Its two addresses, for traces.
    pub(super) name: Arc<str>,
    pub(super) debtor: OnceLock<exit::Registration>,
}

pub(crate) struct Session {
    pub(super) framer: Framer,
    pub(super) inbox: Inbox,
    pub(super) line: Line,
    pub(super) receives: PostedReceives,
    pub(super) receive_growth: Growth,
    pub(crate) lender: Lender,
    pub(crate) borrower: Borrower,
    pub(super) ending: Ending,
    pub(super) keep_alive: KeepAlive,
    pub(super) timers: Timers,
    pub(super) stats: Stats,
    /// Tells of an immediate, an offer, a buffer that was handed back, and each step of closing.
    pub(crate) news: Signal,
    /// Tells that a stream may be able to write more, or that fewer of its bytes wait.
    pub(crate) stream_room: Signal,
    pub(super) core: Weak<Core>,
    pub(super) settings: Settings,
    pub(super) heap: BufferPool,
    pub(super) budget: Budget,
    /// The local keys that regions of other domains have been given.
    pub(super) aliases: Vec<Alias<Region>>,
    /// How much was missing of the message that is arriving, and since when.
    pub(super) unfinished: Option<(usize, Instant)>,
    pub(super) chores: Chores,
    /// Whether anything waits that a completion or a frame could help. If not, those need not be followed up.
    pub(super) is_waiting: bool,
    /// Whether a stream's writer waits for a credit or a completion.
    pub(super) is_writer_blocked: bool,
    name: Arc<str>,
    _claim: Claim,
}

/// What a session has to remember of its background work.
#[derive(Default)]
pub(super) struct Chores {
    /// Memory has been taken since the last tick that a pool may have to give back.
    pub(super) wants_tick: bool,
    /// Nobody is left to read what arrives.
    pub(super) discards: bool,
    /// The peer has broken the protocol, or the connection has ended.
    pub(super) ignores_frames: bool,
    pub(super) is_disconnecting: bool,
    pub(super) is_disconnected: bool,
}

/// About how much memory a new connection has locked.
fn idle_bytes(raw: &Connection, frame_len: usize) -> usize {
    const PAGE: usize = 4096;
    /// The size of a completion, of a receive, and of a send before its inline bytes.
    const ENTRY: usize = 64;
    let Capacities { send_depth, receive_depth, inline_len, .. } = raw.queue.queue_pair().capacities();
    let buffers = match receive_depth {
        0 if raw.pool().registered_bytes() > PAGE => Settings::TINY_FRAME_LEN,
        // The tiny frame has a pool to itself.
        0 => PAGE,
        _ => (FIRST_CREDITS + Settings::FRAMES) * pooled(frame_len),
    };
    let queues = (send_depth * (2 * ENTRY + inline_len) + receive_depth * 2 * ENTRY).next_multiple_of(PAGE);
    buffers + if raw.resources().context().quirks().locks_queues() { queues } else { 0 }
}

impl Session {
    /// Its timers wake `on_alarm`.
    pub(super) fn new(core: &Arc<Core>, on_alarm: Waker) -> Self {
        let Core { raw, settings, name, .. } = &**core;
        let resources = raw.resources();
        let context = resources.context();
        let capacities = raw.queue.queue_pair().capacities();
        let is_shared = capacities.receive_depth == 0;
        let frame_len = settings.frame_len();
        let small_len = settings.own.small_len as usize;
        let longest = settings.byte_window();
        let first = std::mem::take(&mut *raw.queue.first_frames.lock());
        let frames = Frames::new(raw.pool().clone(), frame_len, first, Growth::of_frames(small_len, longest));
        let flights = Flights::new(Pace::new(settings), !context.quirks().sends_complete_before_delivery());
        let heap = resources.heap().pool().clone();
        let budget = Budget::new(context.lock_account(), context.locked_memory_limit());
        Self {
            framer: Framer::new(FlowControl::new(settings), flights, frames, capacities.inline_len),
            inbox: Inbox::new(settings.own.max_message_len as usize, heap.clone()),
            line: Line::new(resources.domain().clone(), settings.overtakes_reads),
            receives: PostedReceives::new(frame_len, is_shared),
            receive_growth: Growth::of_receives(small_len, if is_shared { 0 } else { longest }),
            lender: Lender::new(*settings),
            borrower: Borrower::new(settings.own.max_leases.into()),
            ending: Ending::default(),
            keep_alive: KeepAlive::default(),
            timers: Timers::new(resources.clock().clone(), on_alarm),
            stats: Stats::default(),
            news: Signal::default(),
            stream_room: Signal::default(),
            core: Arc::downgrade(core),
            settings: *settings,
            heap,
            _claim: budget.insist(idle_bytes(raw, frame_len)),
            budget,
            aliases: Vec::new(),
            unfinished: None,
            chores: Chores::default(),
            is_waiting: true,
            is_writer_blocked: false,
            name: name.clone(),
        }
    }

    #[inline]
    pub(super) fn with_line<'a, R>(
        &mut self,
        io: &mut Io<'a>,
        work: impl FnOnce(&mut Line, &mut Means<'_, 'a>) -> R,
    ) -> R {
        let staged = self.line.staged();
        let result =
            work(&mut self.line, &mut Means { io, framer: &mut self.framer, borrower: &mut self.borrower });
        if self.line.staged() < staged {
            self.stream_room.notify(io);
        }
        result
    }

    pub(crate) fn with_lender<'a, R>(
        &mut self,
        io: &mut Io<'a>,
        work: impl FnOnce(&mut Lender, &mut Surroundings<'_, 'a>) -> R,
    ) -> R {
        work(
            &mut self.lender,
            &mut Surroundings { io, flow: &mut self.framer.flow, timers: &mut self.timers },
        )
    }

    /// Whether data waits for a completion or a credit that may have come by now.
    #[inline]
    pub(super) fn wants_poll(&mut self) -> bool {
        self.framer.wants_poll() || self.line.staged() != 0
    }

    /// Lets a stream's writer try again, after anything that can bring a credit, a frame or room in the queue.
    #[inline]
    pub(super) fn wake_writer(&mut self, io: &mut Io<'_>) {
        if std::mem::take(&mut self.is_writer_blocked) {
            self.stream_room.notify(io);
        }
    }

    /// Why the connection has ended, once it has.
    #[inline]
    pub(crate) fn failure(&self) -> Option<&Error> {
        self.ending.failure()
    }

    /// Fails if we have closed as far as `end`, or the connection is ending.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn check_before(&self, io: &Io<'_>, end: End) -> Result<()> {
        match io.health.cause() {
            Some(cause) if self.failure().is_none() => Err(self.ending.explain(cause.clone())),
            _ => self.ending.check_before(end),
        }
    }

    /// Names a state that it has entered. A subscriber is the program's code, so the event waits for the unlock.
    pub(super) fn trace(&self, io: &mut Io<'_>, state: &'static str, cause: Option<Error>) {
        if is_traced() {
            let connection = self.name.clone();
            let cause = cause.map(tracing::field::display);
            io.wakeups()
                .run(move || tracing::debug!(connection = &*connection, cause, "managed connection {state}"));
        }
    }
}
