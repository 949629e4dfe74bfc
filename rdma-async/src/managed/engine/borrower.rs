//! The leases that we hold on the peer's memory, and our requests for them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rdma_core_safe::{Access, Error, ErrorKind, Result};
use slab::Slab;

use crate::managed::protocol::{Frame, Grant, MAX_REQUESTS, Refusal, violation};

#[derive(Debug)]
pub(crate) struct Lease {
    pub(crate) grant: Grant,
    start: Instant,
    /// Microseconds after `start` at which we stop using it; 0 once revoked.
    ends: AtomicU64,
}

impl Lease {
    /// Fails if the owner would refuse an access now, which would cost the connection.
    #[inline]
    pub(crate) fn check(&self, right: Access, now: Instant) -> Result<()> {
        self.check_right(right)?;
        if self.remaining(now).is_zero() {
            return Err(Error::from_static(
                ErrorKind::Expired,
                "the lease has expired or was revoked; renew it sooner",
            ));
        }
        Ok(())
    }

    pub(crate) fn check_right(&self, right: Access) -> Result<()> {
        let denied = Error::from_static(
            ErrorKind::PermissionDenied,
            "the memory was not lent with the right to do that",
        );
        if self.grant.access.contains(right) { Ok(()) } else { Err(denied) }
    }

    /// How much longer we may use it.
    pub(crate) fn remaining(&self, now: Instant) -> Duration {
        Duration::from_micros(self.ends.load(Relaxed)).saturating_sub(now - self.start)
    }

    /// Starts the term. We stop a little before the owner does, since an access that arrives late
    /// fails the whole connection.
    fn run_from(&self, from: Instant) {
        let term = Duration::from_millis(self.grant.term_millis);
        let ends = (from - self.start).saturating_add(term - (term / 8).min(Duration::from_secs(1)));
        self.ends.store(ends.as_micros().try_into().unwrap_or(u64::MAX), Relaxed);
    }
}

/// The lease that was granted or renewed.
pub(crate) type Answer = Result<Arc<Lease>>;

struct Question {
    frame: Frame,
    asked: Instant,
    abandoned: bool,
    answer: Option<Answer>,
}

pub(super) struct Borrower {
    held: HashMap<u32, Arc<Lease>>,
    most: usize,
    /// Lent unasked, and not yet taken by the program.
    pub(super) offered: VecDeque<Arc<Lease>>,
    questions: Slab<Question>,
    /// The keys of the unanswered questions. A request's number is its place here plus 1, and is free
    /// again with its answer, so that a forgotten future holds none.
    numbers: Slab<usize>,
}

impl Borrower {
    pub(super) fn new(most: usize) -> Self {
        Self {
            held: HashMap::new(),
            most,
            offered: VecDeque::new(),
            questions: Slab::new(),
            numbers: Slab::new(),
        }
    }

    /// Makes a request, unless too many are unanswered, and returns its key and frame.
    pub(super) fn ask(&mut self, frame: impl FnOnce(u16) -> Frame, now: Instant) -> Option<(usize, Frame)> {
        (self.numbers.len() < MAX_REQUESTS).then(|| {
            let frame = frame(self.numbers.insert(self.questions.vacant_key()) as u16 + 1);
            (self.questions.insert(Question { frame, asked: now, abandoned: false, answer: None }), frame)
        })
    }

    /// Takes a request's answer, after which its key is void.
    pub(super) fn collect(&mut self, key: usize) -> Option<Answer> {
        self.questions[key].answer.take().inspect(|_| _ = self.questions.remove(key))
    }

    /// Voids a request's key. Memory that is granted for it is released.
    pub(super) fn abandon(&mut self, key: usize, outbox: &mut VecDeque<Frame>) {
        let question = &mut self.questions[key];
        question.abandoned = true;
        if let (Frame::Request { .. }, Some(Ok(lease))) = (question.frame, self.collect(key)) {
            outbox.push_back(self.release(lease.grant.lease, false));
        }
    }

    /// Returns the frame that says so.
    pub(super) fn release(&mut self, lease: u32, handed_back: bool) -> Frame {
        self.held.remove(&lease);
        Frame::Release { lease, handed_back }
    }

    pub(super) fn on_lend(
        &mut self,
        request: u16,
        grant: Grant,
        outbox: &mut VecDeque<Frame>,
        now: Instant,
    ) -> Result<()> {
        if self.held.len() == self.most || self.held.contains_key(&grant.lease) {
            return Err(violation("it lent more than we hold, or one lease twice"));
        }
        // The owner's term began some time after we asked, however long its answer then took.
        let key = self.numbers.get(place_of(request));
        let start = key.map_or(now, |&key| self.questions[key].asked);
        let lease = Arc::new(Lease { grant, start, ends: AtomicU64::new(0) });
        lease.run_from(lease.start);
        self.held.insert(grant.lease, lease.clone());
        if request == 0 {
            self.offered.push_back(lease);
            return Ok(());
        }
        self.answer(request, outbox, |_, question| match question.frame {
            Frame::Request { len, access, .. } if (len, access) == (grant.region.len(), grant.access) => {
                Some(Ok(lease))
            }
            _ => None,
        })
    }

    pub(super) fn on_renewed(&mut self, request: u16, outbox: &mut VecDeque<Frame>) -> Result<()> {
        self.answer(request, outbox, |held, question| match question.frame {
            // If the lease is gone, the request was abandoned and nobody sees this.
            Frame::Renew { lease, .. } => {
                Some(held.get(&lease).cloned().ok_or(refusal(Refusal::Expired)).inspect(|lease| {
                    lease.run_from(question.asked);
                }))
            }
            _ => None,
        })
    }

    pub(super) fn on_refuse(
        &mut self,
        request: u16,
        reason: Refusal,
        outbox: &mut VecDeque<Frame>,
    ) -> Result<()> {
        self.answer(request, outbox, |held, question| {
            // The owner's `Revoked` may come only later, once the key has gone.
            if let Frame::Renew { lease, .. } = question.frame {
                held.get(&lease).inspect(|lease| lease.ends.store(0, Relaxed));
            }
            Some(Err(refusal(reason)))
        })
    }

    /// It may cross our release, so an unknown lease is no fault.
    pub(super) fn on_revoked(&self, lease: u32) {
        self.held.get(&lease).inspect(|lease| lease.ends.store(0, Relaxed));
    }

    fn answer(
        &mut self,
        request: u16,
        outbox: &mut VecDeque<Frame>,
        answer: impl FnOnce(&HashMap<u32, Arc<Lease>>, &Question) -> Option<Answer>,
    ) -> Result<()> {
        let unasked = || violation("its answer fits no request of ours");
        let key = self.numbers.try_remove(place_of(request)).ok_or_else(unasked)?;
        let question = &mut self.questions[key];
        question.answer = Some(answer(&self.held, question).ok_or_else(unasked)?);
        if question.abandoned {
            self.abandon(key, outbox);
        }
        Ok(())
    }
}

/// Where a request's number is in `Borrower::numbers`. For 0, that is nowhere.
fn place_of(request: u16) -> usize {
    usize::from(request).wrapping_sub(1)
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
        Refusal::Expired => (ErrorKind::Expired, "the lease has expired or was revoked"),
    };
    Error::from_static(kind, message)
}
