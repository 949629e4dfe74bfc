//! Our memory that the peer holds leases on, or is about to.
//!
//! Keys are made and removed by one job at a time. So loans get theirs in order, and memory is granted only once that of
//! ended leases has gone.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

use rdma_core_safe::{Access, Error, ErrorKind, RemoteRegion, Result};
use slab::Slab;

use super::lease::{Lease, LoanEnd, Stage};
use super::lent::{Contents, Lent};
use super::timers::{Timer, Timers};
use crate::driver::{Io, PATIENCE, Signal};
use crate::managed::engine::{Budget, Caps, FlowControl, Settings, pooled};
use crate::managed::wire::{Grant, MAX_REQUESTS, Record, Refusal, violation};

/// What the lender works with.
pub(crate) struct Surroundings<'a, 'b> {
    pub(crate) io: &'a mut Io<'b>,
    pub(super) flow: &'a mut FlowControl,
    pub(super) timers: &'a mut Timers,
}

/// Slow work, whose end is for [`Lender::on_exposed`] or [`Lender::on_revoked`].
pub(super) enum KeyJob {
    Expose { number: u32, request: u16, memory: Lent, access: Access },
    Revoke(Vec<(u32, Lent)>),
}

/// What came of a future's try to offer its loan.
pub(crate) enum Offer {
    Made,
    /// An earlier one is ready too, and its future should get the chance to go first.
    Yield,
    Wait,
}

pub(crate) struct Lender {
    leases: Slab<Lease>,
    next_serial: u64,
    /// The peer's requests, with the lease that each has been promised or its refusal. Refusals keep their place, so that
    /// whoever is refused has already been given all that counted against it.
    requests: VecDeque<(u16, Result<u32, Refusal>)>,
    /// Our loans that wait for their keys, and by their serials those that wait to be offered.
    keyless: VecDeque<u32>,
    ready: BTreeMap<u64, u32>,
    /// The serial from which those have not been woken since the peer had room.
    unwoken: u64,
    ending: Vec<u32>,
    is_working: bool,
    /// Handed back with no `Loan` to take them.
    returned: VecDeque<Lease>,
    caps: Caps,
    has_ended: bool,
    settings: Settings,
}

/// The program's side.
impl Lender {
    pub(super) fn new(settings: Settings) -> Self {
        Self {
            leases: Slab::new(),
            next_serial: 0,
            requests: VecDeque::new(),
            keyless: VecDeque::new(),
            ready: BTreeMap::new(),
            unwoken: 0,
            ending: Vec::new(),
            is_working: false,
            returned: VecDeque::new(),
            caps: Caps::new(settings),
            has_ended: false,
            settings,
        }
    }

    fn insert(&mut self, memory: Lent, access: Access, len: usize, has_buffer: bool) -> u32 {
        self.next_serial += 1;
        self.leases.insert(Lease::new(memory, access, len, has_buffer, self.next_serial)) as u32
    }

    /// Starts a loan, which is a buffer if it has a `buffer_len`. Returns its number, which the caller holds.
    pub(crate) fn lend(&mut self, memory: &Lent, access: Access, buffer_len: Option<usize>) -> Result<u32> {
        if buffer_len.is_some() {
            self.caps.check_unclaimed()?;
        }
        let number = self.insert(memory.clone(), access, buffer_len.unwrap_or(0), buffer_len.is_some());
        self.leases[number as usize].has_holder = true;
        self.keyless.push_back(number);
        Ok(number)
    }

    pub(crate) fn stage(&self, number: u32) -> &Stage {
        &self.leases[number as usize].stage
    }

    /// What tells of the next change of a lease's stage, and of its turn to be offered.
    pub(crate) fn changes(&mut self, number: u32) -> &mut Signal {
        &mut self.leases[number as usize].changes
    }

    /// Offers a loan that is ready. Only its future does that, so one that is dropped has lent nothing.
    pub(crate) fn offer(
        &mut self,
        around: &mut Surroundings<'_, '_>,
        number: u32,
        has_yielded: bool,
    ) -> Offer {
        let Lease { stage: Stage::Ready(region), serial, .. } = self.leases[number as usize] else {
            return Offer::Wait;
        };
        if self.caps.room() == 0 {
            self.unwoken = self.unwoken.min(serial);
            return Offer::Wait;
        } else if !has_yielded && self.ready.keys().next() != Some(&serial) {
            return Offer::Yield;
        }
        self.ready.remove(&serial);
        self.caps.on_borrowed();
        self.start(around, number, 0, region);
        Offer::Made
    }

    /// Wakes as many of those that are ready as the peer has room for. They may have been forgotten, which only time can tell.
    pub(super) fn wake_ready(&mut self, around: &mut Surroundings<'_, '_>) {
        let mut waiting = self.ready.range(self.unwoken..);
        for (serial, &number) in waiting.by_ref().take(self.caps.room()) {
            self.unwoken = serial + 1;
            self.leases[number as usize].changes.notify(around.io);
        }
        if self.caps.room() != 0 && waiting.next().is_some() {
            around.timers.set(Timer::Offers, PATIENCE);
        }
    }

    fn start(&mut self, around: &mut Surroundings<'_, '_>, number: u32, request: u16, region: RemoteRegion) {
        let term = self.settings.lease_term;
        let lease = &mut self.leases[number as usize];
        lease.stage = Stage::Running;
        lease.is_borrowed = true;
        lease.deadline = around.timers.set(Timer::Leases, term);
        let term_millis = term.as_millis().try_into().unwrap_or(u64::MAX);
        let grant = Grant { lease: number, access: lease.access & Access::REMOTE, term_millis, region };
        around.flow.outbox.push_back(Record::Lend { request, grant });
    }

    /// Asks the peer to stop using a lease that is running.
    pub(crate) fn recall(&mut self, around: &mut Surroundings<'_, '_>, number: u32) {
        let lease = &mut self.leases[number as usize];
        if let Stage::Running = lease.stage {
            lease.stage = Stage::Recalled;
            lease.is_recalled = true;
            lease.deadline = around.timers.set(Timer::Leases, self.settings.timeout);
            around.flow.outbox.push_back(Record::Recall(number));
        }
    }

    /// Notes that a lease's holder has gone, perhaps with its buffer. One that has not been offered never is.
    pub(crate) fn let_go(&mut self, io: &mut Io<'_>, number: u32, has_taken_buffer: bool) {
        let lease = &mut self.leases[number as usize];
        lease.has_holder = false;
        lease.has_buffer &= !has_taken_buffer;
        if let Stage::Ready(_) = lease.stage {
            self.end(number, LoanEnd::Released);
        }
        self.settle(io, number);
    }

    pub(crate) fn take_handed_back(&mut self) -> Option<Lent> {
        let mut lease = self.returned.pop_front()?;
        if lease.charge.is_none() {
            self.caps.on_claimed(lease.len);
        }
        self.caps.discharge(lease.charge.take());
        Some(lease.memory)
    }

    /// Whether no key is being made or removed.
    pub(crate) fn is_settled(&self) -> bool {
        !self.is_working && self.ending.is_empty()
    }

    /// Has the key of a lease removed.
    fn end(&mut self, number: u32, end: LoanEnd) {
        let lease = &mut self.leases[number as usize];
        lease.stage = Stage::Ending(end);
        lease.deadline = None;
        self.ready.remove(&lease.serial);
        self.ending.push(number);
    }

    /// Passes on or frees the memory of a lease that has ended and has no holder, and its number once the peer has released it.
    fn settle(&mut self, io: &mut Io<'_>, number: u32) {
        let lease = &mut self.leases[number as usize];
        if lease.has_holder || !matches!(lease.stage, Stage::Ended(_) | Stage::Failed(_)) {
            return;
        }
        lease.changes.notify(io);
        if lease.has_buffer && matches!(lease.stage, Stage::Ended(LoanEnd::HandedBack)) {
            if lease.charge.is_none() {
                self.caps.on_unclaimed(lease.len);
            }
            return self.returned.push_back(self.leases.remove(number as usize));
        }
        let memory = mem::replace(&mut lease.memory, Lent::new(Contents::Gone));
        io.wakeups().run(|| drop(memory));
        lease.claim = None;
        if !lease.is_borrowed {
            let charge = self.leases.remove(number as usize).charge;
            self.caps.discharge(charge);
        }
    }
}

/// The peer's records. An error ends the connection.
impl Lender {
    pub(super) fn on_request(
        &mut self,
        request: u16,
        len: u64,
        align_log2: u8,
        access: Access,
    ) -> Result<()> {
        if self.requests.len() >= MAX_REQUESTS + usize::from(self.settings.own.max_leases) {
            return Err(violation("it keeps asking, and takes no answers"));
        }
        let promised = self.promise(len, align_log2, access);
        self.requests.push_back((request, promised));
        Ok(())
    }

    fn promise(&mut self, len: u64, align_log2: u8, access: Access) -> Result<u32, Refusal> {
        let (layout, charge) = self.caps.charge(len, align_log2, access)?;
        let number = self.insert(Lent::new(Contents::Zeros(layout)), access, charge, true);
        self.leases[number as usize].charge = Some(charge);
        Ok(number)
    }

    fn borrowed(&mut self, number: u32) -> Result<&mut Lease> {
        let lease = self.leases.get_mut(number as usize).filter(|lease| lease.is_borrowed);
        lease.ok_or_else(|| violation("it named a lease that it does not hold"))
    }

    pub(super) fn on_renew(
        &mut self,
        around: &mut Surroundings<'_, '_>,
        request: u16,
        number: u32,
    ) -> Result<()> {
        let term = self.settings.lease_term;
        let lease = self.borrowed(number)?;
        around.flow.outbox.push_back(match lease.stage {
            Stage::Running => {
                lease.deadline = around.timers.set(Timer::Leases, term);
                Record::Renewed { request }
            }
            _ => Record::Refuse { request, reason: Refusal::Expired },
        });
        Ok(())
    }

    pub(super) fn on_stopped(&mut self, number: u32) -> Result<()> {
        let lease = self.borrowed(number)?;
        if !mem::take(&mut lease.is_recalled) {
            return Err(violation("it stopped a lease that was not recalled"));
        }
        if let Stage::Recalled = lease.stage {
            self.end(number, LoanEnd::Recalled);
        }
        Ok(())
    }

    pub(super) fn on_release(
        &mut self,
        around: &mut Surroundings<'_, '_>,
        number: u32,
        handed_back: bool,
    ) -> Result<()> {
        let lease = self.borrowed(number)?;
        lease.is_borrowed = false;
        let end = match lease.stage {
            Stage::Running | Stage::Recalled if handed_back => Some(LoanEnd::HandedBack),
            Stage::Running => Some(LoanEnd::Released),
            Stage::Recalled => Some(LoanEnd::Recalled),
            _ => None,
        };
        // What is handed back counts until the program takes it.
        let charge = lease.charge.take_if(|_| end != Some(LoanEnd::HandedBack));
        self.caps.discharge(charge);
        self.caps.on_released();
        match end {
            Some(end) => self.end(number, end),
            None => self.settle(around.io, number),
        }
        self.wake_ready(around);
        Ok(())
    }
}

/// Jobs and deadlines.
impl Lender {
    #[inline]
    pub(super) fn has_work(&self) -> bool {
        !self.is_working && self.ending.len() + self.requests.len() + self.keyless.len() != 0
    }

    /// The next job, for a lender that [has work](Self::has_work).
    pub(super) fn poll_job(&mut self, around: &mut Surroundings<'_, '_>, budget: &Budget) -> Option<KeyJob> {
        let job = if self.ending.is_empty() {
            let (number, request) =
                self.next_request(around, budget).or_else(|| self.next_loan(around.io))?;
            let Lease { memory, access, .. } = &self.leases[number as usize];
            KeyJob::Expose { number, request, memory: memory.clone(), access: *access }
        } else {
            let memory = |number| (number, self.leases[number as usize].memory.clone());
            KeyJob::Revoke(self.ending.drain(..).map(memory).collect())
        };
        self.is_working = true;
        Some(job)
    }

    fn next_request(&mut self, around: &mut Surroundings<'_, '_>, budget: &Budget) -> Option<(u32, u16)> {
        loop {
            let (request, promised) = self.requests.pop_front()?;
            match promised {
                Ok(number) => {
                    // Whole pages are locked once for the pool, and again for the peer's key.
                    let lease = &mut self.leases[number as usize];
                    let pinned = pooled(lease.len).saturating_add(lease.len).saturating_add(4096);
                    lease.claim = budget.claim_for_peer(pinned);
                    if lease.claim.is_some() {
                        return Some((number, request));
                    }
                    let spent =
                        Error::from_static(ErrorKind::OutOfResources, "requests have their share of memory");
                    self.on_no_key(around, number, request, spent);
                }
                Err(reason) => around.flow.outbox.push_back(Record::Refuse { request, reason }),
            }
        }
    }

    fn next_loan(&mut self, io: &mut Io<'_>) -> Option<(u32, u16)> {
        loop {
            let number = self.keyless.pop_front()?;
            let lease = &mut self.leases[number as usize];
            if lease.has_holder && !self.has_ended {
                return Some((number, 0));
            }
            lease.stage = Stage::Ended(LoanEnd::Disconnected);
            lease.changes.notify(io);
            self.settle(io, number);
        }
    }

    fn on_no_key(&mut self, around: &mut Surroundings<'_, '_>, number: u32, request: u16, error: Error) {
        if request != 0 {
            around.flow.outbox.push_back(Record::Refuse { request, reason: Refusal::Memory });
            self.caps.on_released();
        }
        let lease = &mut self.leases[number as usize];
        lease.stage = Stage::Failed(error);
        lease.changes.notify(around.io);
        self.settle(around.io, number);
        self.wake_ready(around);
    }

    pub(super) fn on_exposed(
        &mut self,
        around: &mut Surroundings<'_, '_>,
        number: u32,
        request: u16,
        key: Result<RemoteRegion>,
    ) {
        self.is_working = false;
        let lease = &mut self.leases[number as usize];
        match key {
            Err(error) => self.on_no_key(around, number, request, error),
            Ok(_) if self.has_ended => self.end(number, LoanEnd::Disconnected),
            Ok(region) if request != 0 => self.start(around, number, request, region),
            Ok(_) if !lease.has_holder => self.end(number, LoanEnd::Released),
            Ok(region) => {
                lease.stage = Stage::Ready(region);
                self.ready.insert(lease.serial, number);
                self.wake_ready(around);
            }
        }
    }

    pub(super) fn on_revoked(&mut self, around: &mut Surroundings<'_, '_>, numbers: Vec<u32>) {
        self.is_working = false;
        for number in numbers {
            let lease = &mut self.leases[number as usize];
            let Stage::Ending(end) = lease.stage else { unreachable!("only this ends that stage") };
            lease.stage = Stage::Ended(end);
            lease.changes.notify(around.io);
            if end == LoanEnd::Expired && lease.is_borrowed {
                lease.is_recalled = true;
                around.flow.outbox.push_back(Record::Recall(number));
            }
            self.settle(around.io, number);
        }
    }

    /// Ends the leases whose terms have run out. It fails if the peer has not stopped one that was recalled.
    pub(super) fn on_deadline(&mut self, timers: &mut Timers, now: Instant) -> Result<()> {
        let mut expired = Vec::new();
        for (number, lease) in &mut self.leases {
            match (lease.deadline, &lease.stage) {
                (Some(at), _) if now < at => timers.set_at(Timer::Leases, at),
                (Some(_), Stage::Recalled) => return Err(unanswered(self.settings.timeout)),
                (Some(_), _) => {
                    self.caps.on_expired(&mut lease.charge);
                    expired.push(number as u32);
                }
                (None, _) => {}
            }
        }
        expired.into_iter().for_each(|number| self.end(number, LoanEnd::Expired));
        Ok(())
    }

    /// Ends every lease.
    pub(super) fn on_end(&mut self) {
        self.has_ended = true;
        self.requests.clear();
        let has_key = |stage: &Stage| matches!(stage, Stage::Ready(_) | Stage::Running | Stage::Recalled);
        let numbers = Vec::from_iter(
            self.leases.iter().filter(|(_, lease)| has_key(&lease.stage)).map(|(number, _)| number),
        );
        numbers.into_iter().for_each(|number| self.end(number as u32, LoanEnd::Disconnected));
    }
}

fn unanswered(timeout: Duration) -> Error {
    let message = format_args!(
        "the peer has not stopped using a lease within {timeout:?} of its recall, and is cut off"
    );
    Error::new(ErrorKind::TimedOut, message)
}
