//! The leases that we hold on the peer's memory, and our requests for them.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use rdma_core_safe::{Access, Error, ErrorKind, Result};
use slab::Slab;

use crate::driver::{Io, Key};
use crate::managed::engine::FlowControl;
use crate::managed::wire::{Grant, MAX_REQUESTS, Record, Refusal, violation};

const EXPIRED: Error = Error::from_static(ErrorKind::Expired, "the lease has expired or was recalled");

/// What stands behind one `RemoteMemory`, from when it is asked for or offered. It is known by its *slot*.
#[derive(Default)]
struct BorrowedLease {
    /// It has this from the Lend until our Release.
    grant: Option<Grant>,
    /// When we stop using it, unless its term is endless.
    ends: Option<Instant>,
    is_over: bool,
    owes_stopped: bool,
    /// Once the program has let go of it, whether that was by handing it back.
    release: Option<bool>,
    /// How many of its operations have not finished, how many flights they have, and how many questions are about it.
    operations: usize,
    flights: usize,
    questions: usize,
}

impl BorrowedLease {
    /// Starts the term. We stop a little before the owner does, since an access that arrives late fails the whole connection.
    fn run_from(&mut self, start: Instant, term_millis: u64) {
        let term = Duration::from_millis(term_millis);
        let ends = start.checked_add(term - (term / 8).min(Duration::from_secs(1)));
        self.ends = ends.filter(|_| term_millis != u64::MAX);
    }
}

/// What to ask the owner.
#[derive(Clone, Copy)]
pub(crate) enum Question {
    Memory { len: u64, align_log2: u8, access: Access },
    Renewal,
}

struct Asked {
    question: Question,
    slot: u32,
    key: Key,
    /// The owner's term begins some time after this, however long its answer then takes.
    at: Instant,
}

pub(crate) struct Borrower {
    leases: Slab<BorrowedLease>,
    /// The slot for each of the owner's numbers.
    slots: HashMap<u32, u32>,
    most: usize,
    /// Lent unasked, and not yet taken by the program.
    offered: VecDeque<u32>,
    /// A question's number is its place here plus 1.
    unanswered: Slab<Asked>,
    unasked: VecDeque<Asked>,
    /// How many Releases wait for their lease's operations. They may be what makes room for a request.
    releasing: usize,
}

/// The program's side.
impl Borrower {
    pub(super) fn new(most: usize) -> Self {
        Self {
            leases: Slab::new(),
            slots: HashMap::new(),
            most,
            offered: VecDeque::new(),
            unanswered: Slab::new(),
            unasked: VecDeque::new(),
            releasing: 0,
        }
    }

    /// Makes a slot for memory that is about to be asked for.
    pub(crate) fn add_slot(&mut self) -> u32 {
        self.leases.insert(BorrowedLease::default()) as u32
    }

    pub(crate) fn grant(&self, slot: u32) -> Grant {
        self.leases[slot as usize].grant.expect("it has been lent")
    }

    pub(crate) fn take_offered(&mut self) -> Option<u32> {
        self.offered.pop_front()
    }

    /// How much longer we may use it.
    pub(crate) fn remaining(&self, slot: u32) -> Duration {
        match self.leases[slot as usize] {
            BorrowedLease { is_over: true, .. } => Duration::ZERO,
            BorrowedLease { ends, .. } => {
                ends.map_or(Duration::MAX, |ends| ends.saturating_duration_since(Instant::now()))
            }
        }
    }

    /// Fails if the owner might refuse an access now, which would cost the connection.
    pub(crate) fn check_term(&self, slot: u32) -> Result<()> {
        if self.remaining(slot).is_zero() { Err(EXPIRED) } else { Ok(()) }
    }

    /// Returns the key of an entry that gets the answer.
    pub(crate) fn ask(&mut self, io: &mut Io<'_>, slot: u32, question: Question) -> Key {
        let key = io.open_entry(true);
        self.leases[slot as usize].questions += 1;
        self.unasked.push_back(Asked { question, slot, key, at: Instant::now() });
        key
    }

    pub(super) fn release(&mut self, slot: u32, handed_back: bool, flow: &mut FlowControl) {
        let lease = &mut self.leases[slot as usize];
        lease.release = Some(handed_back);
        self.releasing += usize::from(lease.grant.is_some());
        self.settle(slot, flow);
    }

    /// Whether a Release has yet to be made.
    pub(super) fn is_releasing(&self) -> bool {
        self.releasing != 0
    }

    pub(super) fn on_started(&mut self, slot: u32) {
        self.leases[slot as usize].operations += 1;
    }

    pub(super) fn on_posted(&mut self, slot: u32, flights: usize) {
        self.leases[slot as usize].flights += flights;
    }

    pub(super) fn on_landed(&mut self, slot: u32, flow: &mut FlowControl) {
        self.leases[slot as usize].flights -= 1;
        self.settle(slot, flow);
    }

    pub(super) fn on_finished(&mut self, slot: u32, flow: &mut FlowControl) {
        self.leases[slot as usize].operations -= 1;
        self.settle(slot, flow);
    }

    /// Tells the owner what has become true of a lease, and frees its slot once nothing refers to it.
    fn settle(&mut self, slot: u32, flow: &mut FlowControl) {
        let lease = &mut self.leases[slot as usize];
        if let Some(Grant { lease: number, .. }) = lease.grant {
            if let Some(handed_back) = lease.release.filter(|_| lease.operations == 0) {
                flow.outbox.push_back(Record::Release { lease: number, handed_back });
                self.slots.remove(&number);
                self.releasing -= 1;
                lease.grant = None;
            } else if lease.owes_stopped && lease.flights == 0 {
                // Those that have not been posted never will be.
                flow.outbox.push_back(Record::Stopped(number));
                lease.owes_stopped = false;
            }
        }
        if lease.release.is_some() && lease.operations + lease.questions == 0 {
            self.leases.remove(slot as usize);
        }
    }

    #[inline]
    pub(super) fn has_unasked(&self) -> bool {
        !self.unasked.is_empty()
    }

    /// Asks the questions whose turn has come.
    pub(super) fn advance(&mut self, io: &mut Io<'_>, flow: &mut FlowControl) {
        while self.unanswered.len() < MAX_REQUESTS
            && let Some(mut asked) = self
                .unasked
                .pop_front_if(|asked| self.releasing == 0 || matches!(asked.question, Question::Renewal))
        {
            let lease = &self.leases[asked.slot as usize];
            let request = self.unanswered.vacant_key() as u16 + 1;
            let record = match (asked.question, lease.grant) {
                _ if lease.release.is_some() || !io.is_awaited(asked.key) => None,
                (Question::Memory { len, align_log2, access }, _) => {
                    Some(Record::Request { request, access, align_log2, len })
                }
                (Question::Renewal, grant) => {
                    grant.map(|grant| Record::Renew { request, lease: grant.lease })
                }
            };
            match record {
                Some(record) => {
                    flow.outbox.push_back(record);
                    asked.at = Instant::now();
                    self.unanswered.insert(asked);
                }
                None => self.answer(io, flow, asked, Err(EXPIRED)),
            }
        }
    }

    fn answer(&mut self, io: &mut Io<'_>, flow: &mut FlowControl, asked: Asked, result: Result<()>) {
        io.finish(asked.key, result, None);
        self.leases[asked.slot as usize].questions -= 1;
        self.settle(asked.slot, flow);
    }

    pub(super) fn on_end(&mut self, io: &mut Io<'_>, flow: &mut FlowControl, error: &Error) {
        for asked in Vec::from_iter(self.unanswered.drain().chain(self.unasked.drain(..))) {
            self.answer(io, flow, asked, Err(error.clone()));
        }
    }
}

/// The owner's records. An error ends the connection.
impl Borrower {
    /// Takes the question with this number, if `fits` says that the answer is one to it.
    fn take_question(&mut self, request: u16, fits: impl FnOnce(Question) -> bool) -> Result<Asked> {
        let place = usize::from(request).wrapping_sub(1);
        if !self.unanswered.get(place).is_some_and(|asked| fits(asked.question)) {
            return Err(violation("its answer fits no request of ours"));
        }
        Ok(self.unanswered.remove(place))
    }

    pub(super) fn on_lend(
        &mut self,
        io: &mut Io<'_>,
        flow: &mut FlowControl,
        request: u16,
        grant: Grant,
    ) -> Result<()> {
        if self.slots.len() == self.most || self.slots.contains_key(&grant.lease) {
            return Err(violation("it lent more than we hold, or one lease twice"));
        }
        let fits = |question| matches!(question, Question::Memory { len, access, .. } if (len, access) == (grant.region.len(), grant.access));
        let asked = (request != 0).then(|| self.take_question(request, fits)).transpose()?;
        let (slot, start) =
            asked.as_ref().map_or_else(|| (self.add_slot(), Instant::now()), |asked| (asked.slot, asked.at));
        self.slots.insert(grant.lease, slot);
        let lease = &mut self.leases[slot as usize];
        lease.grant = Some(grant);
        lease.run_from(start, grant.term_millis);
        self.releasing += usize::from(lease.release.is_some());
        match asked {
            Some(asked) => self.answer(io, flow, asked, Ok(())),
            None => self.offered.push_back(slot),
        }
        Ok(())
    }

    pub(super) fn on_renewed(&mut self, io: &mut Io<'_>, flow: &mut FlowControl, request: u16) -> Result<()> {
        let asked = self.take_question(request, |question| matches!(question, Question::Renewal))?;
        let lease = &mut self.leases[asked.slot as usize];
        if let Some(grant) = lease.grant {
            lease.run_from(asked.at, grant.term_millis);
        }
        self.answer(io, flow, asked, Ok(()));
        Ok(())
    }

    pub(super) fn on_refuse(
        &mut self,
        io: &mut Io<'_>,
        flow: &mut FlowControl,
        request: u16,
        reason: Refusal,
    ) -> Result<()> {
        let asked = self.take_question(request, |_| true)?;
        self.leases[asked.slot as usize].is_over = true;
        self.answer(io, flow, asked, Err(refusal(reason)));
        Ok(())
    }

    /// It may cross our Release, so an unknown lease is no fault.
    pub(super) fn on_recall(&mut self, flow: &mut FlowControl, number: u32) {
        if let Some(&slot) = self.slots.get(&number) {
            let lease = &mut self.leases[slot as usize];
            lease.is_over = true;
            lease.owes_stopped = true;
            self.settle(slot, flow);
        }
    }
}

fn refusal(reason: Refusal) -> Error {
    let (kind, message) = match reason {
        Refusal::Rights => (ErrorKind::PermissionDenied, "the peer does not lend memory with those rights"),
        Refusal::Bytes => (
            ErrorKind::LimitExceeded,
            "the peer will not lend that many bytes; ask for fewer, or release some",
        ),
        Refusal::Leases => (ErrorKind::LimitExceeded, "the peer will not grant more leases; release some"),
        Refusal::Memory => (ErrorKind::OutOfResources, "the peer cannot allocate or register that memory"),
        Refusal::Expired => return EXPIRED,
    };
    Error::from_static(kind, message)
}
