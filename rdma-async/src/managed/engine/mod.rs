//! One end of a managed connection, with no I/O.
//!
//! An [`Engine`] takes the program's calls (`calls.rs`) and the world's events (`events.rs`), and asks its [`Host`]
//! for whatever follows. It names no queue pair, driver, waker or clock, so `tests/host_simulation` can run two of
//! them against each other in memory. The host calls [`Engine::flush`] after anything else.
//!
//! | part | its job |
//! | --- | --- |
//! | `framer` | credits, control frames, and the receipts of frames |
//! | `outbound` | the order of our messages, and gathering a stream's writes |
//! | `bodies` | moving our long messages, in parts or pieces |
//! | `inbound`, `item` | the peer's messages, until the program takes them |
//! | `pieces`, `window` | what is left to fetch of those, and how many bytes they may take |
//! | `line` | pacing WRITEs, READs and atomics |
//! | `landings` | on iWARP, learning when WRITEs have landed |
//! | `lender`, `borrower` | the two sides of leases |
//! | `ending`, `keep_alive` | closing, and noticing a silent peer |

mod bodies;
mod borrower;
mod calls;
mod ending;
mod events;
mod framer;
mod host;
mod inbound;
mod item;
mod keep_alive;
mod landings;
mod lender;
mod line;
mod outbound;
mod pieces;
mod retry;
mod spare;
mod window;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rdma_core_safe::{Error, Result};

pub(crate) use borrower::{Answer, Lease};
pub use host::LoanEnd;
pub(crate) use host::{Done, Host, Job, Memory, Opening, Outlook, Returned, Settings, Shortage, Topic};
pub(crate) use item::Contents;
pub(crate) use line::Operation;

use self::borrower::Borrower;
use self::ending::{End, Ending};
use self::framer::{Framer, Receipt};
use self::inbound::Inbound;
use self::keep_alive::KeepAlive;
use self::landings::Landings;
use self::lender::Lender;
use self::line::{Ended, Line, Mark};
use self::outbound::Outbound;
use super::protocol::{Class, Credits, Frame, MAX_REQUESTS, violation};

/// How long after it was last used a connection starts to give memory back.
const TIDY_PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct Engine<M: Memory> {
    settings: Settings,
    framer: Framer,
    outbound: Outbound<M>,
    inbound: Inbound<M>,
    line: Line<M::Work>,
    landings: Landings<M>,
    lender: Lender<M>,
    borrower: Borrower,
    /// Releases, and the requests that follow them. Each waits for the operations before it, which must not meet
    /// a revoked key.
    deferred: VecDeque<(Mark, Frame)>,
    /// The immediates of the peer's WRITEs.
    notices: VecDeque<u32>,
    /// The immediate that an `Immediate` frame has given for the peer's next message.
    next_immediate: Option<u32>,
    ending: Ending,
    keep_alive: KeepAlive,
    next_tidy: Option<Instant>,
    /// Whether data has moved since the last tidying.
    is_used: bool,
    failure: Option<Error>,
    is_disconnected: bool,
}

impl<M: Memory> Engine<M> {
    /// Call [`tick`](Self::tick) next, which sets its timers.
    pub(crate) fn new(settings: Settings, now: Instant) -> Self {
        let mut framer = Framer::new(&settings);
        match settings.opening {
            Opening::Either => {}
            Opening::Ours => framer.ping(Receipt::Nothing),
            Opening::Peers => framer.is_mute = true,
        }
        Self {
            settings,
            framer,
            outbound: Outbound::new(&settings),
            inbound: Inbound::new(&settings),
            line: Line::new(&settings),
            landings: Landings::new(),
            lender: Lender::new(&settings),
            borrower: Borrower::new(settings.own.max_leases.into()),
            deferred: VecDeque::new(),
            notices: VecDeque::new(),
            next_immediate: None,
            ending: Ending::default(),
            keep_alive: KeepAlive::new(settings.keep_alive, now),
            next_tidy: None,
            is_used: false,
            failure: None,
            is_disconnected: false,
        }
    }

    /// Sends and posts all that is due.
    #[inline]
    pub(crate) fn flush(&mut self, host: &mut impl Host<M>) {
        for _ in 0..std::mem::take(&mut self.inbound.freed_credits) {
            self.framer.credits.free(Class::Message);
        }
        let is_due = !self.framer.outbox.is_empty()
            || self.framer.credits.is_due()
            || self.outbound.is_due()
            || self.inbound.is_due()
            || self.line.is_due()
            || self.ending.is_due()
            || !self.deferred.is_empty()
            || host.unposted_frames() != 0;
        if is_due {
            self.flush_all(host);
        }
    }

    #[inline(never)]
    fn flush_all(&mut self, host: &mut impl Host<M>) {
        if self.failure.is_some() {
            self.deferred.clear();
            return self.framer.outbox.clear();
        }
        while let Some((_, frame)) = self.deferred.pop_front_if(|(after, _)| self.line.has_finished(*after)) {
            self.framer.outbox.push_back(match frame {
                Frame::Release { lease, handed_back } => self.borrower.release(lease, handed_back),
                request => request,
            });
        }
        // Control frames go before all that could delay them.
        self.framer.flush_outbox(host);
        if let Some(frame @ Frame::Progress { consumed, read }) = self.inbound.report()
            && self.framer.can_send(host, &frame, 0)
        {
            self.framer.send(host, (frame, &[]), None, None);
            self.inbound.on_reported(consumed, read);
        }
        while let Some((work, len)) = self.inbound.next_fetch(host) {
            self.line.push(None, Operation { work, len, is_divisible: true, notice: None, lease: None });
        }
        while let Some(refused) = (!self.framer.is_mute).then(|| self.line.flush(host)).flatten() {
            self.end_operation(host, refused);
        }
        loop {
            self.outbound.flush(host, &mut self.framer, |mark| self.line.has_posted(mark));
            self.flush_end(host);
            // Those two may have queued a ping, which holds back what follows it.
            let queued = self.framer.outbox.len();
            self.framer.flush_outbox(host);
            if self.framer.outbox.len() == queued {
                break;
            }
        }
        self.framer.flush_credits(host);
        // A refused operation may have been the last that a release waited for.
        if self.deferred.front().is_some_and(|(after, ..)| self.line.has_finished(*after)) {
            return self.flush_all(host);
        }
        if let Err(error) = self.check_queues(host) {
            self.fail(host, error);
        }
    }

    /// Sends `Finish` or `Close` if it is wanted, once it can be the last of what it ends.
    fn flush_end(&mut self, host: &mut impl Host<M>) {
        let (frame, is_last) = match self.ending.wanted {
            _ if !self.ending.is_due() => return,
            End::Closed => {
                let has_control = !self.framer.outbox.is_empty() || !self.deferred.is_empty();
                (
                    Frame::Close,
                    self.outbound.is_empty() && !has_control && self.line.has_finished(self.ending.after),
                )
            }
            _ => (Frame::Finish, !self.outbound.has_backlog()),
        };
        if is_last && self.framer.can_send(host, &frame, 0) {
            self.framer.send(host, (frame, &[]), None, Some(Receipt::End(self.ending.wanted)));
            self.ending.sent = self.ending.wanted;
        }
    }

    /// Bounds what a peer can make us queue. The protocol's limits keep an honest one well below both.
    fn check_queues(&self, host: &impl Host<M>) -> Result<()> {
        let Settings { own, peer, .. } = self.settings;
        let (leases, frames) =
            (usize::from(own.max_leases + peer.max_leases), Credits::receives(own.windows));
        if self.framer.outbox.len() > 4 * MAX_REQUESTS + 2 * leases + frames {
            return Err(violation("it keeps asking, and takes no answers"));
        }
        // It cannot honestly return a credit for a frame that has not left.
        if host.unposted_frames() > frames {
            return Err(violation("it keeps sending, and receives nothing"));
        }
        Ok(())
    }

    /// Tells the program of one of its operations. A fetch that comes here has failed, and only loses its buffer.
    fn end_operation(&mut self, host: &mut impl Host<M>, Ended { origin, work, result }: Ended<M::Work>) {
        match (origin.notice, &result) {
            (Some(value), Ok(())) if !self.settings.carries_immediates => {
                self.framer.outbox.push_back(Frame::Notice(value))
            }
            // If the connection lives on, the immediate never left.
            (Some(_), Err(_)) => {
                self.framer.credits.refund(Class::Notice);
                host.wake(Topic::Send);
            }
            _ => {}
        }
        host.finish(origin.id, result, Returned::Work(work));
    }

    #[inline]
    fn note_use(&mut self, host: &mut impl Host<M>) {
        self.is_used = true;
        if self.next_tidy.is_none() {
            host.tick_at(*self.next_tidy.insert(host.now() + TIDY_PERIOD));
        }
    }

    /// Ends the connection: revokes every key, and tells all who wait.
    #[cold]
    pub(crate) fn fail(&mut self, host: &mut impl Host<M>, error: Error) {
        if self.failure.is_some() {
            return;
        }
        let error = host.locate(self.ending.explain(error));
        (self.failure, self.ending.has_lost_messages) = (Some(error.clone()), !self.outbound.is_empty());
        // This comes first, so that the peer's READs meet a disconnect and not a revoked key.
        host.start(Job::Disconnect(error.clone()));
        self.lender.fail(host);
        self.outbound.fail(host, &error);
        for receipt in self.framer.stop() {
            if let Receipt::Body(body) = receipt {
                self.outbound.bodies.release(host, body);
            }
        }
        self.inbound.fail(host);
        self.line.fail(&error).into_iter().for_each(|ended| self.end_operation(host, ended));
        self.take_landed(host);
        [Topic::Receive, Topic::Send, Topic::Other].into_iter().for_each(|topic| host.wake(topic));
    }
}
