//! Our memory that the peer holds leases on.

use std::alloc::Layout;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use rdma_core_safe::{Access, Buffer, Error, Exposed, Result};
use slab::Slab;

use crate::managed::options::Options;
use crate::managed::protocol::{Frame, Grant, Hello, Refusal, violation};
use crate::resources::Resources;

/// Why a [`Loan`](crate::managed::Loan) ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LoanEnd {
    /// The peer handed it back.
    HandedBack,
    /// The peer dropped it.
    Released,
    /// Its term ran out.
    Expired,
    /// The connection ended.
    Disconnected,
}

/// Lent memory, shared with its `Loan` if there is one.
pub(crate) struct Lent(pub(crate) RwLock<Memory>);

pub(crate) struct Memory {
    pub(crate) exposed: Option<Exposed>,
    /// The buffer, once its key is revoked.
    pub(crate) ended: Option<(Result<Buffer>, LoanEnd)>,
    /// Whether a `Loan` may yet take the buffer. It changes only under the session's lock.
    has_loan: bool,
}

impl Lent {
    /// Revokes the key, and tells whether there was one.
    fn end(&self, end: LoanEnd) -> bool {
        let mut memory = self.0.write();
        let Some(exposed) = memory.exposed.take() else { return false };
        memory.ended = Some((exposed.revoke().map_err(Error::from), end));
        true
    }

    /// Takes the buffer, if it was handed back and no `Loan` is there for it.
    fn take_unclaimed(&self) -> Option<Buffer> {
        let mut memory = self.0.write();
        let has_loan = memory.has_loan;
        memory.ended.take_if(|(_, end)| !has_loan && *end == LoanEnd::HandedBack)?.0.ok()
    }
}

/// It stays until the peer releases it, even once revoked. That bounds what the peer must track.
struct Entry {
    memory: Arc<Lent>,
    /// `None` once revoked, or if the term is endless.
    expires: Option<Instant>,
    /// What it counts against the peer's cap, if the peer asked for it.
    charge: Option<usize>,
}

pub(crate) struct Lender {
    entries: Slab<Entry>,
    /// Handed back with no `Loan` to take it. It keeps its charge until the program does.
    returned: VecDeque<(Buffer, Option<usize>)>,
    /// The bytes and the leases that the peer has asked for.
    charged: (usize, usize),
    caps: (usize, usize),
    cap_on_access: Access,
    peer_holds: usize,
    term: Duration,
    /// No lease expires before this.
    pub(super) next_expiry: Option<Instant>,
}

impl Lender {
    pub(super) fn new(options: &Options, own: &Hello, peer: &Hello) -> Self {
        Self {
            entries: Slab::new(),
            returned: VecDeque::new(),
            charged: (0, 0),
            caps: (options.max_requested_bytes, own.max_leases.into()),
            cap_on_access: options.max_requested_access & options.raw.access,
            peer_holds: peer.max_leases.into(),
            term: options.lease_term,
            next_expiry: None,
        }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.entries.len() < self.peer_holds
    }

    /// Starts a lease. There must be room. One with no `charge` gets a `Loan`.
    pub(crate) fn lend(
        &mut self,
        exposed: Exposed,
        access: Access,
        charge: Option<usize>,
    ) -> (Grant, Arc<Lent>) {
        let (region, expires) = (exposed.remote(), self.new_expiry());
        let memory = Memory { exposed: Some(exposed), ended: None, has_loan: charge.is_none() };
        let memory = Arc::new(Lent(RwLock::new(memory)));
        let lease = self.entries.insert(Entry { memory: memory.clone(), expires, charge }) as u32;
        (
            Grant {
                lease,
                access,
                term_millis: self.term.as_millis().try_into().unwrap_or(u64::MAX),
                region,
            },
            memory,
        )
    }

    fn new_expiry(&mut self) -> Option<Instant> {
        let expires = Instant::now().checked_add(self.term);
        self.next_expiry = self.next_expiry.or(expires);
        expires
    }

    /// Allocates and lends zeroed memory, within the caps.
    pub(super) fn grant(
        &mut self,
        resources: &Resources,
        len: u64,
        align_log2: u8,
        access: Access,
    ) -> Result<Grant, Refusal> {
        if !self.cap_on_access.contains(access) {
            return Err(Refusal::Rights);
        }
        let align = 1usize.checked_shl(align_log2.into()).ok_or(Refusal::Bytes)?;
        let layout = usize::try_from(len)
            .ok()
            .and_then(|len| Layout::from_size_align(len, align).ok())
            .ok_or(Refusal::Bytes)?;
        // The pool pads for any alignment above its own.
        let charge = layout.size().saturating_add(align.saturating_sub(64));
        if len == 0 || charge > self.caps.0 - self.charged.0 {
            return Err(Refusal::Bytes);
        }
        if !self.has_room() || self.charged.1 == self.caps.1 {
            return Err(Refusal::Leases);
        }
        let exposed =
            resources.pool().zeroed_layout(layout).and_then(|buffer| Ok(resources.expose(buffer, access)?));
        let exposed = exposed.map_err(|error| {
            tracing::warn!("refusing a peer's request for memory: {error}");
            Refusal::Memory
        })?;
        self.charged = (self.charged.0 + charge, self.charged.1 + 1);
        Ok(self.lend(exposed, access, Some(charge)).0)
    }

    /// Starts a lease's term again, and tells whether it was still running.
    pub(super) fn renew(&mut self, lease: u32) -> Result<bool> {
        let expires = self.new_expiry();
        let entry = self
            .entries
            .get_mut(lease as usize)
            .ok_or_else(|| violation("it renewed a lease that it does not hold"))?;
        let running = entry.memory.0.read().exposed.is_some();
        entry.expires = expires.filter(|_| running);
        Ok(running)
    }

    pub(super) fn release(&mut self, lease: u32, handed_back: bool) -> Result<()> {
        let entry = self
            .entries
            .try_remove(lease as usize)
            .ok_or_else(|| violation("it released a lease that it does not hold"))?;
        entry.memory.end(if handed_back { LoanEnd::HandedBack } else { LoanEnd::Released });
        match entry.memory.take_unclaimed() {
            Some(buffer) => self.returned.push_back((buffer, entry.charge)),
            None => self.discharge(entry.charge),
        }
        Ok(())
    }

    /// Notes that a `Loan` is gone, and tells whether it left a buffer that was handed back.
    pub(crate) fn disclaim(&mut self, memory: &Lent) -> bool {
        memory.0.write().has_loan = false;
        memory.take_unclaimed().map(|buffer| self.returned.push_back((buffer, None))).is_some()
    }

    pub(crate) fn take_handed_back(&mut self) -> Option<Buffer> {
        let (buffer, charge) = self.returned.pop_front()?;
        self.discharge(charge);
        Some(buffer)
    }

    fn discharge(&mut self, charge: Option<usize>) {
        if let Some(bytes) = charge {
            self.charged = (self.charged.0 - bytes, self.charged.1 - 1);
        }
    }

    /// Revokes a lease early, if it is still running.
    pub(crate) fn revoke(&mut self, lease: u32, memory: &Lent, outbox: &mut VecDeque<Frame>) {
        // A running lease has its entry, so the number cannot have been reused.
        if memory.end(LoanEnd::Expired) {
            self.entries[lease as usize].expires = None;
            outbox.push_back(Frame::Revoked { lease });
        }
    }

    pub(super) fn expire(&mut self, now: Instant, outbox: &mut VecDeque<Frame>) {
        for (lease, entry) in &mut self.entries {
            if entry.expires.take_if(|expires| *expires <= now).is_some()
                && entry.memory.end(LoanEnd::Expired)
            {
                outbox.push_back(Frame::Revoked { lease: lease as u32 });
                if entry.charge.is_some() {
                    // Nobody can claim it, so it is freed now. Its count stays until the release.
                    entry.memory.0.write().ended = None;
                    self.charged.0 -= entry.charge.replace(0).unwrap_or(0);
                }
            }
        }
        self.next_expiry = self.entries.iter().filter_map(|(_, entry)| entry.expires).min();
    }

    /// Revokes every lease.
    pub(super) fn end_all(&mut self) {
        self.entries.iter().for_each(|(_, entry)| _ = entry.memory.end(LoanEnd::Disconnected));
        self.entries.clear();
        self.next_expiry = None;
    }
}
