//! The state of one end, and what each frame and timer does to it.
//!
//! All of it runs under the session's lock, so it never drains the completion queue and never wakes
//! anybody: wakers go to the caller's `Wakeups`.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use rdma_core_safe::{Error, ErrorKind, Exposed, Request, Result};

use super::borrower::Borrower;
use super::inbound::Inbound;
use super::lender::Lender;
use super::outbound::Outbound;
use crate::managed::options::Options;
use crate::managed::protocol::{
    Class, Credits, Frame, HEADER_LEN, Hello, LONGEST_FIXED, MAX_REQUESTS, Refusal, violation,
};
use crate::raw::maybe;
use crate::time::Deadline;
use crate::wake::{Ticket, Waiters, Wakeups};
use crate::{Connection, Message};

/// The longest frame that is built on the stack, to be sent inline.
const STACK_FRAME: usize = 256;

/// The periods of silence after which the peer counts as dead.
const PATIENCE: u32 = 3;

const CLOSED: Error = Error::from_static(ErrorKind::Closed, "the connection was closed");

/// What a future waits for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Topic {
    Receive,
    Send,
    Other,
}

/// How far our sending direction has closed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Finish {
    Open,
    Queued,
    /// The key of the frame's SEND.
    Posted(usize),
    Delivered,
}

pub(crate) struct Machine {
    raw: Connection,
    /// Runs `step`.
    waker: Waker,
    ticket: Ticket,
    own: Hello,
    peer: Hello,
    pub(crate) credits: Credits,
    inbound: Inbound,
    pub(crate) outbound: Outbound,
    pub(crate) lender: Lender,
    pub(crate) borrower: Borrower,
    /// Control frames that wait for credit.
    pub(crate) outbox: VecDeque<Frame>,
    /// The immediates of the peer's WRITEs.
    notices: VecDeque<u32>,
    pub(super) waiters: [Waiters; 3],
    finish: Finish,
    peer_finished: bool,
    closing: Option<Deadline>,
    keep_alive: Option<(Duration, Instant)>,
    /// Keep-alive checks since the peer was last heard.
    silence: u32,
    pub(super) failure: Option<Error>,
}

impl Machine {
    pub(super) fn new(raw: Connection, waker: Waker, options: &Options, own: Hello, peer: Hello) -> Self {
        Self {
            raw,
            waker,
            ticket: Ticket::default(),
            own,
            peer,
            credits: Credits::new(own.windows, peer.windows),
            inbound: Inbound::new(own.windows[Class::Message as usize].into(), options.prefetch),
            outbound: Outbound::default(),
            lender: Lender::new(options, &own, &peer),
            borrower: Borrower::new(own.max_leases.into()),
            outbox: VecDeque::new(),
            notices: VecDeque::new(),
            waiters: Default::default(),
            finish: Finish::Open,
            peer_finished: false,
            closing: None,
            keep_alive: options
                .keep_alive
                .and_then(|period| Some((period, Instant::now().checked_add(period)?))),
            silence: 0,
            failure: None,
        }
    }

    /// Takes in all that the raw connection has for us.
    pub(super) fn step(&mut self, wakeups: &mut Wakeups) {
        if self.failure.is_some() {
            return;
        }
        let received = self.take_frames(wakeups);
        // Fetches that finished before a failure still count.
        match self.take_transfers(wakeups).and(received) {
            Ok(()) if self.inbound.has_news() || self.peer_finished => self.wake(Topic::Receive, wakeups),
            Ok(()) => {}
            Err(error) => self.fail(error, wakeups),
        }
    }

    fn take_frames(&mut self, wakeups: &mut Wakeups) -> Result<()> {
        loop {
            let (queue, lane) = (&self.raw.queue, self.raw.queue.lane());
            let mut driver = queue.driver().lock();
            let Some(completion) = driver.receive(lane) else {
                driver.watch_receives(lane, &mut self.ticket, &self.waker);
                return Ok(());
            };
            drop(driver);
            self.silence = 0;
            self.on_message(Message::new(completion?)?, wakeups)?;
        }
    }

    fn take_transfers(&mut self, wakeups: &mut Wakeups) -> Result<()> {
        if self.inbound.has_unfetched() {
            if let count @ 1.. = self.inbound.collect(&self.raw.queue)? {
                self.silence = 0;
                self.outbox.push_back(Frame::Fetched(count));
            }
            // A reader is told if there is no memory, and tries again.
            let _ = self.inbound.fetch(&self.raw.queue, &self.waker, wakeups);
        }
        if let Finish::Posted(key) = self.finish {
            let Some(outcome) = self.raw.queue.driver().lock().collect(key) else { return Ok(()) };
            self.finish = if outcome.is_ok() { Finish::Delivered } else { Finish::Queued };
            self.wake(Topic::Send, wakeups);
            outcome?;
        }
        Ok(())
    }

    #[inline]
    fn on_message(&mut self, mut message: Message, wakeups: &mut Wakeups) -> Result<()> {
        if let (Some(_), Some(immediate)) = (message.written_len, message.immediate) {
            self.credits.charge(Class::Notice)?;
            self.notices.push_back(immediate);
            self.wake(Topic::Other, wakeups);
            return Ok(());
        }
        let (frame, returned) = Frame::decode(&message)?;
        self.credits.earn(returned)?;
        if returned != [0; 3] {
            self.wake(Topic::Send, wakeups);
        }
        frame.class().map_or(Ok(()), |class| self.credits.charge(class))?;
        match frame {
            Frame::Message => {
                self.check_message((message.len() - HEADER_LEN) as u64)?;
                message.buffer.select(HEADER_LEN..message.len());
                self.inbound.push(message);
            }
            Frame::Large(region) => {
                self.check_message(region.len())?;
                self.inbound.announce(region, message.immediate);
            }
            Frame::Credits => {}
            control => {
                self.credits.free(Class::Control);
                self.on_control(control, wakeups)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn check_message(&self, len: u64) -> Result<()> {
        let limit = self.own.max_message_len;
        if len > limit.into() {
            return Err(violation(format_args!(
                "it sent a message of {len} bytes, but the limit is {limit}"
            )));
        }
        if self.peer_finished { Err(violation("it sent a message after its last one")) } else { Ok(()) }
    }

    #[inline(never)]
    fn on_control(&mut self, frame: Frame, wakeups: &mut Wakeups) -> Result<()> {
        self.wake(if matches!(frame, Frame::Fetched(_)) { Topic::Send } else { Topic::Other }, wakeups);
        let outbox = &mut self.outbox;
        match frame {
            Frame::Fetched(count) => self.outbound.on_fetched(count)?,
            Frame::Finish => self.peer_finished = true,
            Frame::Ping => outbox.push_back(Frame::Pong),
            Frame::Lend { request, grant } => self.borrower.on_lend(request, grant, outbox)?,
            Frame::Request { request: 0, .. } => return Err(violation("a request has no number")),
            Frame::Request { request, access, align_log2, len } => {
                outbox.push_back(match self.lender.grant(self.raw.resources(), len, align_log2, access) {
                    Ok(grant) => Frame::Lend { request, grant },
                    Err(reason) => Frame::Refuse { request, reason },
                });
            }
            Frame::Renew { request, lease } => outbox.push_back(match self.lender.renew(lease)? {
                true => Frame::Renewed { request },
                false => Frame::Refuse { request, reason: Refusal::Expired },
            }),
            Frame::Renewed { request } => self.borrower.on_renewed(request, outbox)?,
            Frame::Refuse { request, reason } => self.borrower.on_refuse(request, reason, outbox)?,
            Frame::Release { lease, handed_back } => self.lender.release(lease, handed_back)?,
            Frame::Revoked { lease } => self.borrower.on_revoked(lease),
            Frame::Pong | Frame::Message | Frame::Large(_) | Frame::Credits => {}
        }
        // The protocol's limits keep an honest peer well below this.
        let leases = usize::from(self.own.max_leases) + usize::from(self.peer.max_leases);
        if outbox.len()
            > 4 * MAX_REQUESTS + 2 * leases + usize::from(self.own.windows[Class::Message as usize])
        {
            return Err(violation("it keeps asking, and takes no answers"));
        }
        Ok(())
    }

    /// Sends the control frames and credits that are due. It follows every change.
    #[inline]
    pub(super) fn flush(&mut self, wakeups: &mut Wakeups) {
        if !self.outbox.is_empty() || self.credits.is_due() || self.closing.is_some() {
            self.flush_now(wakeups);
        }
    }

    #[inline(never)]
    fn flush_now(&mut self, wakeups: &mut Wakeups) {
        if self.failure.is_some() {
            return self.outbox.clear();
        }
        while let Some(frame) = self.outbox.pop_front_if(|_| self.credits.spend(Class::Control)) {
            self.post(frame, None, wakeups);
        }
        if self.credits.is_due() {
            self.post(Frame::Credits, None, wakeups);
        }
        // An honest peer cannot return a credit for a frame that has not left, so this bounds them.
        let waiting = self.raw.queue.driver().lock().parked_detached(self.raw.queue.lane());
        if waiting > Credits::receives(self.peer.windows) {
            self.fail(violation("it keeps sending, and receives nothing"), wakeups);
        } else if self.closing.is_some() && self.has_finished() {
            self.fail(CLOSED, wakeups);
        }
    }

    /// Posts a frame with no payload, whose credit is spent.
    fn post(&mut self, frame: Frame, immediate: Option<u32>, wakeups: &mut Wakeups) {
        let mut bytes = [0; LONGEST_FIXED];
        let len = frame.encode(self.credits.take_freed(), &mut bytes);
        let (queue, request) =
            (&self.raw.queue, maybe(Request::send(&bytes[..len]), immediate, Request::immediate));
        let mut driver = queue.driver().lock();
        match frame {
            // Its completion proves that all before it has arrived.
            Frame::Finish => {
                let key = driver.submit(&queue.sender, request, wakeups);
                driver.watch_or_wake(key, &self.waker, wakeups);
                self.finish = Finish::Posted(key);
            }
            // The owner must not revoke the key under a READ whose future was dropped.
            Frame::Release { .. } => {
                driver.submit_detached(&queue.sender, request.fenced().unsignalled(), wakeups)
            }
            _ => driver.submit_detached(&queue.sender, request.unsignalled(), wakeups),
        }
    }

    /// Whether a message can go now; `None` while it must wait for credit.
    #[inline]
    pub(crate) fn may_send(&self) -> Option<Result<()>> {
        match (&self.failure, self.finish) {
            (None, Finish::Open) => self.credits.can_spend(Class::Message).then_some(Ok(())),
            (Some(error), _) => Some(Err(error.clone())),
            _ => Some(Err(CLOSED)),
        }
    }

    /// Sends `len` bytes, which `fill` copies into place. A message must be able to go.
    #[inline]
    pub(crate) fn send_small(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
        immediate: Option<u32>,
        wakeups: &mut Wakeups,
    ) -> Result<()> {
        let (queue, len) = (&self.raw.queue, HEADER_LEN + len);
        let build = |frame: &mut [u8]| {
            self.credits.spend(Class::Message);
            Frame::Message.encode(self.credits.take_freed(), frame);
            fill(&mut frame[HEADER_LEN..]);
        };
        let mut stack;
        let request = if len <= STACK_FRAME.min(queue.sender.queue_pair.capacities().inline_len) {
            stack = [0; STACK_FRAME];
            build(&mut stack[..len]);
            Request::send(&stack[..len])
        } else {
            let mut buffer = queue.sender.pool.with_capacity(len)?;
            buffer.select(0..len);
            build(&mut buffer);
            Request::send(buffer)
        };
        let request = maybe(request, immediate, Request::immediate).unsignalled();
        queue.driver().lock().submit_detached(&queue.sender, request, wakeups);
        Ok(())
    }

    /// Announces a large message, and returns its key in `outbound`. A message must be able to go.
    pub(crate) fn send_large(
        &mut self,
        exposed: Exposed,
        immediate: Option<u32>,
        wakeups: &mut Wakeups,
    ) -> usize {
        self.credits.spend(Class::Message);
        self.post(Frame::Large(exposed.remote()), immediate, wakeups);
        self.outbound.push(exposed)
    }

    #[inline]
    pub(crate) fn take_message(&mut self, wakeups: &mut Wakeups) -> Option<Result<Message>> {
        let message = self.inbound.pop();
        let mut fetching = Ok(());
        if self.inbound.has_unfetched() && self.failure.is_none() {
            fetching = self.inbound.fetch(&self.raw.queue, &self.waker, wakeups);
        }
        if message.is_some() {
            self.credits.free(Class::Message);
            return message.map(Ok);
        }
        if self.peer_finished && self.inbound.is_empty() {
            return Some(Err(Error::from_static(ErrorKind::Closed, "the peer has closed the connection")));
        }
        match &self.failure {
            // A message that we never fetched must not pass for a clean end.
            Some(error) if error.kind() == ErrorKind::Closed && !self.inbound.is_empty() => Some(Err(
                Error::from_static(ErrorKind::Disconnected, "the connection was closed with messages unread"),
            )),
            failure => failure.clone().or(fetching.err()).map(Err),
        }
    }

    pub(crate) fn take_notice(&mut self) -> Option<u32> {
        self.notices.pop_front().inspect(|_| self.credits.free(Class::Notice))
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.failure.is_none()
    }

    /// `found`, or else the failure.
    pub(crate) fn or_failure<R>(&self, found: Option<R>) -> Option<Result<R>> {
        found.map(Ok).or_else(|| self.failure.clone().map(Err))
    }

    /// Ends our messages.
    pub(crate) fn finish(&mut self, wakeups: &mut Wakeups) {
        if self.finish == Finish::Open {
            self.finish = Finish::Queued;
            self.outbox.push_back(Frame::Finish);
            self.wake(Topic::Send, wakeups);
        }
    }

    fn has_finished(&self) -> bool {
        self.finish == Finish::Delivered && self.outbound.len() == 0
    }

    /// Once it is known: whether all our messages reached a peer that still wanted them.
    pub(crate) fn finished(&self) -> Option<Result<()>> {
        match &self.failure {
            None => self.has_finished().then_some(Ok(())),
            Some(error) if error.kind() == ErrorKind::Closed => Some(Ok(())),
            Some(error) if error.kind() == ErrorKind::Disconnected && self.peer_finished => Some(Ok(())),
            Some(error) => Some(Err(error.clone())),
        }
    }

    /// Ends our messages, and the connection once they have arrived or `deadline` has passed.
    pub(crate) fn close(&mut self, deadline: Deadline, wakeups: &mut Wakeups) {
        self.finish(wakeups);
        self.closing.get_or_insert(deadline);
    }

    /// When `tick` is next needed.
    #[inline]
    pub(super) fn next_tick(&self) -> Option<Instant> {
        let times = [
            self.lender.next_expiry,
            self.keep_alive.map(|(_, at)| at),
            self.closing.and_then(Deadline::instant),
        ];
        times.into_iter().flatten().min()
    }

    pub(super) fn tick(&mut self, wakeups: &mut Wakeups) {
        let now = Instant::now();
        if self.lender.next_expiry.is_some_and(|at| at <= now) {
            self.lender.expire(now, &mut self.outbox);
            self.wake(Topic::Other, wakeups);
        }
        if let Some((period, _)) = self.keep_alive.filter(|&(_, at)| at <= now) {
            self.keep_alive = now.checked_add(period).map(|at| (period, at));
            if self.silence >= PATIENCE {
                let message = format_args!(
                    "the peer has been silent for {:?}, and is taken for dead",
                    period * PATIENCE
                );
                return self.fail(Error::new(ErrorKind::TimedOut, message), wakeups);
            }
            if self.silence == 1 {
                self.outbox.push_back(Frame::Ping);
            }
            self.silence += 1;
        }
        if let Some(deadline) = self.closing.filter(|deadline| deadline.instant().is_some_and(|at| at <= now))
        {
            self.fail(deadline.missed("deliver what was sent"), wakeups);
        }
    }

    /// Ends the connection: revokes every key, and tells all who wait.
    #[cold]
    fn fail(&mut self, error: Error, wakeups: &mut Wakeups) {
        if self.failure.is_some() {
            return;
        }
        let queue = &self.raw.queue;
        self.lender.end_all();
        self.outbound.finish(self.outbound.len(), Some(&error));
        self.inbound.abandon(queue, wakeups);
        let mut driver = queue.driver().lock();
        if let Finish::Posted(key) = self.finish {
            driver.abandon(key, true, wakeups);
            self.finish = Finish::Queued;
        }
        driver.unwatch_receives(queue.lane(), &mut self.ticket);
        self.waiters.iter_mut().for_each(|waiters| _ = waiters.wake(wakeups));
        (self.keep_alive, self.closing, self.failure) = (None, None, Some(error));
    }

    #[inline]
    pub(crate) fn wake(&mut self, topic: Topic, wakeups: &mut Wakeups) {
        self.waiters[topic as usize].wake(wakeups);
    }
}
