//! All that one end knows of a peer. It does no I/O: the rails' tasks tell it what has happened, and ask what to post.
//!
//! **A slice leaves its rail only when it has landed, or when both ends have fenced that rail.** A transfer ends only when
//! it has no slice on a rail, and the peer hears of that end only then. If the peer is given up, nothing ends before we have
//! fenced every rail. So whichever way a handle ends, its pages are quiet.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Waker;

use super::control::{Control, Outcome, Promise};
use super::descriptor::Keys;
use super::nics::{Nics, random};
use super::options::STALL_TICKS;
use super::plan::{Ends, Verb};
use super::rail::{Rail, Stage};
use super::stats::{RailState, RailStats};
use super::transfers::Transfers;
use super::wire::{Frame, Kind, MESSAGE_WINDOW, MOST_TICKETS, Record, cost, violation};
use crate::{Error, ErrorKind, Result};

/// An honest peer never leaves this much of our control stream unacknowledged.
const LONGEST_BACKLOG: usize = 16 << 20;

const CLOSED: Error = Error::from_static(ErrorKind::Closed, "the rails to the peer were closed");

pub(super) struct State {
    nics: Arc<Nics>,
    theirs: Vec<IpAddr>,
    rails: Vec<Rail>,
    pub(super) stats: BTreeMap<Ends, RailStats>,
    pub(super) control: Control,
    pub(super) transfers: Transfers,
    /// The transfers that we expect, each with whether we have cancelled it.
    expected: HashMap<u64, (Promise, bool)>,
    next_ticket: u64,
    inbox: VecDeque<Vec<u8>>,
    /// The cost of the messages that the peer counts as unread, and of those among them that have been read.
    unreported: usize,
    read: usize,
    /// The ticks for which the control stream and the slices have each waited in vain.
    unheard: u32,
    unmoved: u32,
    /// The ticks since we began to close.
    closing: Option<u32>,
    /// Why the peer was given up. Once it is set, no rail is added.
    cause: Option<Error>,
    /// Why a rail could not be fenced.
    pub(super) unfenced: Option<Error>,
    /// Whether something has changed that a task may be waiting for.
    pub(super) has_news: bool,
    pub(super) has_been_up: bool,
}

impl State {
    pub(super) fn new(nics: Arc<Nics>, theirs: Vec<IpAddr>) -> Self {
        Self {
            nics,
            theirs,
            rails: Vec::new(),
            stats: BTreeMap::new(),
            control: Control::default(),
            transfers: Transfers::default(),
            expected: HashMap::new(),
            // A ticket of another peer, or from before a restart, then matches none of these.
            next_ticket: random(),
            inbox: VecDeque::new(),
            unreported: 0,
            read: 0,
            unheard: 0,
            unmoved: 0,
            closing: None,
            cause: None,
            unfenced: None,
            has_news: false,
            has_been_up: false,
        }
    }

    /// Does all that the latest change allows.
    pub(super) fn advance(&mut self) {
        if self.closing.is_some() && (self.control.backlog() == 0 || !self.is_up()) {
            self.end(CLOSED);
        }
        if let Some(cause) = self.ending() {
            let outcome = self.unfenced.clone().map_or(Outcome::Failed(cause), Outcome::Unfenced);
            self.transfers.fail_all(&outcome, &mut self.control);
            self.control.fail_all(&outcome);
            self.control
                .finished
                .extend(self.expected.drain().map(|(_, (promise, _))| (promise, outcome.clone())));
        } else if self.cause.is_none() && self.closing.is_none() {
            self.transfers.schedule(&mut self.rails, self.nics.options.stall_timeout, &mut self.control);
            self.transfers.announce(&mut self.control);
            for rail in &mut self.rails {
                rail.ask_for_proof(self.transfers.current());
            }
        }
        self.control.choose_carrier(self.rails.iter().filter(|rail| rail.is_live()).map(|rail| rail.id));
    }

    pub(super) fn wake_rails(&self) {
        for rail in self.rails.iter().filter(|rail| rail.is_live() && rail.has_work(&self.control)) {
            rail.waker.wake_by_ref();
        }
    }

    pub(super) fn is_up(&self) -> bool {
        self.rails.iter().any(Rail::is_live)
    }

    pub(super) fn is_ending(&self) -> bool {
        self.cause.is_some()
    }

    /// Why it has ended, once every rail has been fenced.
    pub(super) fn ending(&self) -> Option<Error> {
        self.cause.as_ref().filter(|_| self.rails.is_empty()).cloned()
    }

    /// Gives the peer up.
    pub(super) fn end(&mut self, cause: Error) {
        if self.cause.is_none() {
            self.cause = Some(cause.clone());
            self.has_news = true;
            for id in Vec::from_iter(self.rails.iter().map(|rail| rail.id)) {
                self.fail_rail(id, cause.clone());
            }
            self.remove_fenced_rails();
        }
    }

    /// Tells the peer, and then ends.
    pub(super) fn close(&mut self) {
        if self.closing.is_none() {
            self.closing = Some(0);
            self.control.push(Kind::Close, 0, &[]);
        }
    }

    pub(super) fn tick(&mut self) {
        let options = &self.nics.options;
        let timeout = options.timeout;
        let stall_timeout = options.stall_timeout;
        let (most_ticks, greeting_ticks) =
            (options.ticks_in(timeout), options.ticks_in(options.attempt_timeout()));
        let stalled = self.rails.iter_mut().filter_map(|rail| rail.tick(greeting_ticks).then_some(rail.id));
        for id in Vec::from_iter(stalled) {
            let message = format_args!("the rail has answered nothing for {stall_timeout:?}");
            self.fail_rail(id, Error::new(ErrorKind::TimedOut, message));
        }
        let count = |ticks: u32, is_waiting| if is_waiting { ticks.saturating_add(1) } else { 0 };
        let has_slices =
            self.transfers.current().is_some() || self.rails.iter().any(|rail| !rail.slices.is_empty());
        self.unheard = count(self.unheard, !self.is_up() || self.control.backlog() > 0);
        self.unmoved = count(self.unmoved, has_slices);
        self.closing = self.closing.map(|ticks| ticks.saturating_add(1));
        if self.closing > Some(STALL_TICKS) {
            self.end(CLOSED);
        } else if self.unheard.max(self.unmoved) > most_ticks && self.cause.is_none() {
            let mut message = format!("no rail has carried our work to the peer for {timeout:?}");
            if let Some((device, error)) =
                self.stats.values().find_map(|rail| Some((&rail.device, rail.last_error.as_ref()?)))
            {
                message += &format!("; on {device}, {error}");
            }
            self.end(Error::new(ErrorKind::Unreachable, message));
        }
    }
}

/// The rails.
impl State {
    /// A rail whose task runs, with what that needs beside it.
    pub(super) fn rail(&mut self, id: u64) -> (&mut Rail, &mut Control, &Transfers) {
        let rail = self.rails.iter_mut().find(|rail| rail.id == id);
        (rail.expect("a rail stays until its task has fenced it"), &mut self.control, &self.transfers)
    }

    /// Lists a rail in the statistics.
    pub(super) fn stats_of(&mut self, ends: Ends) -> &mut RailStats {
        self.stats.entry(ends).or_insert_with(|| RailStats {
            device: self.nics.list[ends.ours].name().into(),
            peer: self.theirs[ends.theirs],
            state: RailState::Connecting,
            bytes_written: 0,
            bytes_read: 0,
            failures: 0,
            last_error: None,
        })
    }

    /// Returns whether it is wanted. It replaces an older one between the same NICs, which the client has given up.
    pub(super) fn add_rail(&mut self, id: u64, ends: Ends, speaks_first: bool, waker: Waker) -> bool {
        let is_stale = self.rails.iter().any(|rail| rail.id == id || rail.ends == ends && rail.id > id);
        if is_stale || self.cause.is_some() {
            return false;
        }
        if let Some(older) = self.rails.iter().rfind(|rail| rail.ends == ends) {
            self.fail_rail(
                older.id,
                Error::from_static(ErrorKind::Disconnected, "the peer has replaced the rail"),
            );
        }
        self.rails.push(Rail::new(id, ends, speaks_first, waker));
        true
    }

    /// Makes its task fence it, and asks the peer to do the same.
    pub(super) fn fail_rail(&mut self, id: u64, error: Error) {
        let is_working =
            |rail: &&mut Rail| rail.id == id && matches!(rail.stage, Stage::Greeting | Stage::Live);
        let Some(rail) = self.rails.iter_mut().find(is_working) else { return };
        let was_live = rail.is_live();
        rail.stage = Stage::Failed(error.clone());
        rail.waker.wake_by_ref();
        if let Some(stats) = self.stats.get_mut(&rail.ends) {
            stats.state = RailState::Down;
            stats.failures += u64::from(was_live && self.cause.is_none() && self.closing.is_none());
            stats.last_error = Some(error);
        }
        if was_live {
            self.control.push(Kind::Fence, id, &[]);
            self.transfers.on_rail_failed();
            self.has_news = true;
        }
    }

    pub(super) fn on_fenced(&mut self, id: u64, result: Result<()>) {
        let (rail, control, _) = self.rail(id);
        rail.stage = Stage::Fenced;
        match result {
            Ok(()) if rail.owes_fenced => control.push(Kind::Fenced, id, &[]),
            Ok(()) => {}
            Err(error) => {
                self.unfenced = Some(error.clone());
                self.end(error);
            }
        }
        self.remove_fenced_rails();
    }

    fn remove_fenced_rails(&mut self) {
        let is_ending = self.cause.is_some();
        let is_over = |rail: &mut Rail| {
            matches!(rail.stage, Stage::Fenced)
                && (rail.slices.is_empty() || rail.is_fenced_by_peer || is_ending)
        };
        for rail in self.rails.extract_if(.., is_over) {
            self.has_news = true;
            // Without the peer's fence they may still land there, so their transfers end only with the peer.
            if rail.is_fenced_by_peer {
                rail.slices
                    .into_iter()
                    .rev()
                    .for_each(|slice| self.transfers.on_lost(slice, &mut self.control));
            }
        }
    }

    pub(super) fn take_landed(&mut self, id: u64) {
        let rail = self.rails.iter_mut().find(|rail| rail.id == id).expect("its task runs");
        let ends = rail.ends;
        rail.take_landed(|slice| {
            let stats = self.stats.get_mut(&ends).expect("it was listed when it came up");
            match self.transfers.plan(slice.transfer).verb {
                Verb::Write => stats.bytes_written += slice.range.len() as u64,
                Verb::Read => stats.bytes_read += slice.range.len() as u64,
            }
            self.unmoved = 0;
            self.transfers.on_landed(&slice, &mut self.control);
        });
    }
}

/// What the peer says, and what the program takes of that.
impl State {
    /// An error is the peer's fault, and ends it.
    pub(super) fn on_frame(&mut self, id: u64, mut bytes: &[u8]) -> Result<()> {
        let frame = Frame::decode(&mut bytes).ok_or_else(|| violation("a frame is cut short"))?;
        let (rail, ..) = self.rail(id);
        let ends = rail.ends;
        let was_live = rail.is_live();
        rail.on_frame(&frame)?;
        if !was_live {
            self.stats_of(ends).state = RailState::Up;
            self.has_been_up = true;
            self.has_news = true;
        }
        if self.control.acknowledge(frame.received)? || self.control.backlog() == 0 {
            self.unheard = 0;
        }
        for record in self.control.receive(frame.offset, bytes)? {
            self.on_record(record)?;
        }
        match self.control.backlog() {
            ..LONGEST_BACKLOG => Ok(()),
            _ => Err(violation("it asks for more answers than it takes")),
        }
    }

    fn on_record(&mut self, Record { kind, number, payload }: Record) -> Result<()> {
        const STOPPED: Error =
            Error::from_static(ErrorKind::Cancelled, "the transfer was cancelled, or failed at the peer");
        match kind {
            Kind::Message if self.unreported >= MESSAGE_WINDOW => {
                return Err(violation("it sends beyond its window"));
            }
            Kind::Message => {
                self.unreported += cost(&payload);
                self.inbox.push_back(payload);
                self.has_news = true;
            }
            Kind::Read => self.transfers.on_read(number)?,
            Kind::Expect => self.transfers.on_expect(number)?,
            Kind::Cancel => self.transfers.on_cancel(number, &mut self.control),
            Kind::Abandon => self.cancel_expected(number),
            Kind::Done | Kind::Stopped => {
                let expected = self.expected.remove(&number);
                let (promise, _) =
                    expected.ok_or_else(|| violation("it ends a transfer that is not expected"))?;
                let outcome =
                    if kind == Kind::Done { Outcome::Done(payload) } else { Outcome::Failed(STOPPED) };
                self.control.finished.push((promise, outcome));
            }
            Kind::Fence => match self.rails.iter_mut().find(|rail| rail.id == number) {
                Some(rail) if !matches!(rail.stage, Stage::Fenced) => {
                    rail.owes_fenced = true;
                    self.fail_rail(
                        number,
                        Error::from_static(ErrorKind::Disconnected, "the peer has given the rail up"),
                    );
                }
                _ if self.unfenced.is_some() => {}
                _ => self.control.push(Kind::Fenced, number, &[]),
            },
            Kind::Fenced => {
                if let Some(rail) = self.rails.iter_mut().find(|rail| rail.id == number) {
                    rail.is_fenced_by_peer = true;
                    self.remove_fenced_rails();
                }
            }
            Kind::Check => {
                let is_live =
                    Keys::decode(&payload).is_ok_and(|(keys, _)| self.nics.registered.lock().contains(&keys));
                self.control.push(Kind::Verdict, is_live.into(), &[]);
            }
            Kind::Verdict => {
                // A slice that fails every rail has its keys checked each time, so a mere yes is no progress.
                if self.transfers.on_verdict(number == 1, &mut self.control)? {
                    self.unmoved = 0;
                }
            }
            Kind::Close => self.end(Error::from_static(ErrorKind::Closed, "the peer has closed its rails")),
        }
        Ok(())
    }

    /// Returns the ticket.
    pub(super) fn expect(&mut self, promise: Promise) -> Result<u64> {
        if self.expected.len() >= MOST_TICKETS {
            let message =
                format_args!("cannot expect more than {MOST_TICKETS} transfers of one peer at once");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        } else if let Some(cause) = self.ending() {
            return Err(cause);
        }
        self.next_ticket = self.next_ticket.wrapping_add(1);
        self.expected.insert(self.next_ticket, (promise, false));
        self.control.push(Kind::Expect, self.next_ticket, &[]);
        Ok(self.next_ticket)
    }

    pub(super) fn cancel_expected(&mut self, ticket: u64) {
        if let Some((_, is_cancelled @ false)) = self.expected.get_mut(&ticket) {
            *is_cancelled = true;
            self.control.push(Kind::Cancel, ticket, &[]);
        }
    }

    pub(super) fn next_message(&mut self) -> Option<Result<Vec<u8>>> {
        let Some(message) = self.inbox.pop_front() else { return self.ending().map(Err) };
        self.read += cost(&message);
        if self.read >= MESSAGE_WINDOW / 4 {
            self.control.push(Kind::Read, self.read as u64, &[]);
            self.unreported -= std::mem::take(&mut self.read);
        }
        Some(Ok(message))
    }
}
