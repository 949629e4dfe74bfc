//! Our memory that the peer holds leases on.

use std::alloc::Layout;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rdma_core_safe::{Access, RemoteRegion, Result};
use slab::Slab;

use super::host::{Host, Job, LoanEnd, Memory, Settings};
use crate::managed::protocol::{Frame, Grant, MAX_REQUESTS, Refusal, violation};

/// It stays until the peer has released it and its key has gone, so that its number means nothing else meanwhile.
struct Entry<L> {
    loan: L,
    stage: Stage,
    is_released: bool,
    /// `None` if the term is endless.
    expires: Option<Instant>,
    /// What it counts against the peer's cap, if the peer asked for it.
    charge: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    /// Its key is being revoked.
    Ending,
    Ended,
}

/// A request that is within the caps, and already counts against them.
struct Request {
    number: u16,
    /// The refusals of the requests that came next. They keep their place, so that whoever is refused has already
    /// been given all that counted against it.
    refusals: Vec<Frame>,
    layout: Layout,
    access: Access,
    charge: usize,
}

pub(super) struct Lender<M: Memory> {
    entries: Slab<Entry<M::Loan>>,
    /// Oldest first. If `is_granting`, a job is working on the first.
    requests: VecDeque<Request>,
    is_granting: bool,
    /// Handed back with no `Loan` to take it. It keeps its charge until the program does.
    returned: VecDeque<(M::Buffer, Option<usize>)>,
    /// How many leases the peer holds, or has been promised.
    held: usize,
    /// How many keys are being revoked.
    ending: usize,
    /// The bytes and the leases that the peer has asked for.
    charged: (usize, usize),
    caps: (usize, usize),
    cap_on_access: Access,
    peer_holds: usize,
    term: Duration,
}

impl<M: Memory> Lender<M> {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            entries: Slab::new(),
            requests: VecDeque::new(),
            is_granting: false,
            returned: VecDeque::new(),
            held: 0,
            ending: 0,
            charged: (0, 0),
            caps: (settings.max_requested_bytes, settings.own.max_leases.into()),
            cap_on_access: settings.max_requested_access & settings.access,
            peer_holds: settings.peer.max_leases.into(),
            term: settings.lease_term,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        self.held < self.peer_holds
    }

    /// Whether no key is being made or revoked.
    pub(super) fn is_settled(&self) -> bool {
        self.ending == 0 && !self.is_granting
    }

    /// Starts a lease that the peer has not asked for. There must be room.
    pub(super) fn lend(
        &mut self,
        host: &mut impl Host<M>,
        loan: M::Loan,
        region: RemoteRegion,
        access: Access,
    ) -> Grant {
        self.held += 1;
        self.start(host, loan, region, access, None)
    }

    fn start(
        &mut self,
        host: &mut impl Host<M>,
        loan: M::Loan,
        region: RemoteRegion,
        access: Access,
        charge: Option<usize>,
    ) -> Grant {
        let entry =
            Entry { loan, stage: Stage::Running, is_released: false, expires: self.new_expiry(host), charge };
        let term_millis = self.term.as_millis().try_into().unwrap_or(u64::MAX);
        Grant { lease: self.entries.insert(entry) as u32, access, term_millis, region }
    }

    fn new_expiry(&self, host: &mut impl Host<M>) -> Option<Instant> {
        host.now().checked_add(self.term).inspect(|&at| host.tick_at(at))
    }

    /// Returns the answer, if that is a refusal which can go at once.
    pub(super) fn on_request(
        &mut self,
        host: &mut impl Host<M>,
        request: u16,
        size: (u64, u8),
        access: Access,
    ) -> Result<Option<Frame>> {
        let Err(reason) = self.accept(host, request, size, access) else { return Ok(None) };
        let refusal = Frame::Refuse { request, reason };
        match self.requests.back_mut() {
            None => return Ok(Some(refusal)),
            Some(last) if last.refusals.len() < MAX_REQUESTS => last.refusals.push(refusal),
            Some(_) => return Err(violation("it keeps asking, and takes no answers")),
        }
        Ok(None)
    }

    fn accept(
        &mut self,
        host: &mut impl Host<M>,
        number: u16,
        (len, align_log2): (u64, u8),
        access: Access,
    ) -> Result<(), Refusal> {
        if !self.cap_on_access.contains(access) {
            return Err(Refusal::Rights);
        }
        let align = 1usize.checked_shl(align_log2.into()).ok_or(Refusal::Bytes)?;
        let layout = usize::try_from(len).ok().and_then(|len| Layout::from_size_align(len, align).ok());
        let layout = layout.ok_or(Refusal::Bytes)?;
        // The pool pads for any alignment above its own.
        let charge = layout.size().saturating_add(align.saturating_sub(64));
        if len == 0 || charge > self.caps.0 - self.charged.0 {
            return Err(Refusal::Bytes);
        }
        if !self.has_room() || self.charged.1 == self.caps.1 {
            return Err(Refusal::Leases);
        }
        (self.charged, self.held) = ((self.charged.0 + charge, self.charged.1 + 1), self.held + 1);
        self.requests.push_back(Request { number, refusals: Vec::new(), layout, access, charge });
        self.grant_next(host);
        Ok(())
    }

    /// A lease stops counting against the caps as soon as it ends. So this waits until its memory has really gone.
    fn grant_next(&mut self, host: &mut impl Host<M>) {
        if let Some(&Request { layout, access, .. }) = self.requests.front().filter(|_| self.is_settled()) {
            self.is_granting = true;
            host.start(Job::Grant { layout, access });
        }
    }

    /// Queues the answer, unless the connection has ended meanwhile.
    pub(super) fn on_granted(
        &mut self,
        host: &mut impl Host<M>,
        memory: Option<(M::Loan, RemoteRegion)>,
        outbox: &mut VecDeque<Frame>,
    ) {
        self.is_granting = false;
        let Some(Request { number: request, refusals, access, charge, .. }) = self.requests.pop_front()
        else {
            let Some((loan, region)) = memory else { return };
            let lease = self.start(host, loan, region, Access::empty(), None).lease;
            return self.end(host, lease, LoanEnd::Disconnected);
        };
        let answer = match memory {
            Some((loan, region)) => {
                Frame::Lend { request, grant: self.start(host, loan, region, access, Some(charge)) }
            }
            None => {
                self.discharge(Some(charge));
                self.held -= 1;
                Frame::Refuse { request, reason: Refusal::Memory }
            }
        };
        outbox.extend([answer].into_iter().chain(refusals));
        self.grant_next(host);
    }

    fn held_entry(&mut self, lease: u32) -> Option<&mut Entry<M::Loan>> {
        self.entries.get_mut(lease as usize).filter(|entry| !entry.is_released)
    }

    /// Starts a lease's term again, and tells whether it was still running.
    pub(super) fn renew(&mut self, host: &mut impl Host<M>, lease: u32) -> Result<bool> {
        let expires = self.new_expiry(host);
        let entry =
            self.held_entry(lease).ok_or_else(|| violation("it renewed a lease that it does not hold"))?;
        entry.expires = expires;
        Ok(entry.stage == Stage::Running)
    }

    pub(super) fn release(&mut self, host: &mut impl Host<M>, lease: u32, handed_back: bool) -> Result<()> {
        let entry =
            self.held_entry(lease).ok_or_else(|| violation("it released a lease that it does not hold"))?;
        entry.is_released = true;
        let (stage, charge) =
            (entry.stage, entry.charge.take_if(|_| !handed_back || entry.stage != Stage::Running));
        self.discharge(charge);
        self.held -= 1;
        match stage {
            Stage::Running => {
                self.end(host, lease, if handed_back { LoanEnd::HandedBack } else { LoanEnd::Released })
            }
            Stage::Ending => {}
            Stage::Ended => drop(self.entries.remove(lease as usize)),
        }
        Ok(())
    }

    fn end(&mut self, host: &mut impl Host<M>, lease: u32, end: LoanEnd) {
        let entry = &mut self.entries[lease as usize];
        (entry.stage, self.ending) = (Stage::Ending, self.ending + 1);
        host.start(Job::EndLease { lease, loan: entry.loan.clone(), end });
    }

    /// Returns the frame that tells the peer, if that still holds the lease.
    pub(super) fn on_ended(
        &mut self,
        host: &mut impl Host<M>,
        lease: u32,
        unclaimed: Option<M::Buffer>,
    ) -> Option<Frame> {
        self.ending -= 1;
        self.grant_next(host);
        let entry = &mut self.entries[lease as usize];
        entry.stage = Stage::Ended;
        if !entry.is_released {
            return Some(Frame::Revoked { lease });
        }
        match (self.entries.remove(lease as usize).charge, unclaimed) {
            (charge, Some(buffer)) => self.returned.push_back((buffer, charge)),
            (charge, None) => self.discharge(charge),
        }
        None
    }

    /// Notes a key that the program has revoked itself. Returns the frame that tells the peer.
    pub(super) fn on_revoked_early(&mut self, lease: u32, loan: &M::Loan) -> Option<Frame> {
        let entry =
            self.held_entry(lease).filter(|entry| entry.loan == *loan && entry.stage == Stage::Running)?;
        entry.stage = Stage::Ended;
        Some(Frame::Revoked { lease })
    }

    /// Takes a buffer that was handed back to a `Loan`, which has gone without it.
    pub(super) fn on_unclaimed(&mut self, buffer: M::Buffer) {
        self.returned.push_back((buffer, None));
    }

    pub(super) fn take_handed_back(&mut self) -> Option<M::Buffer> {
        let (buffer, charge) = self.returned.pop_front()?;
        self.discharge(charge);
        Some(buffer)
    }

    fn discharge(&mut self, charge: Option<usize>) {
        if let Some(bytes) = charge {
            self.charged = (self.charged.0 - bytes, self.charged.1 - 1);
        }
    }

    fn running(&self) -> impl Iterator<Item = (u32, Option<Instant>)> {
        let running = self.entries.iter().filter(|(_, entry)| entry.stage == Stage::Running);
        running.map(|(lease, entry)| (lease as u32, entry.expires))
    }

    pub(super) fn tick(&mut self, host: &mut impl Host<M>, now: Instant) {
        for (lease, _) in
            Vec::from_iter(self.running().filter(|(_, expires)| expires.is_some_and(|at| at <= now)))
        {
            self.end(host, lease, LoanEnd::Expired);
            // Nobody can claim it, so its bytes count no more. The lease itself counts until its release.
            self.charged.0 -= self.entries[lease as usize].charge.as_mut().map_or(0, std::mem::take);
        }
        self.running().filter_map(|(_, expires)| expires).min().into_iter().for_each(|at| host.tick_at(at));
    }

    /// Revokes every lease.
    pub(super) fn fail(&mut self, host: &mut impl Host<M>) {
        self.requests.clear();
        for (lease, _) in Vec::from_iter(self.running()) {
            self.end(host, lease, LoanEnd::Disconnected);
        }
    }
}
