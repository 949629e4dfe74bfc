//! One lease on our memory, and the stages of its life.

use std::time::Instant;

use rdma_core_safe::{Access, Error, RemoteRegion};

use super::lent::Lent;
use crate::driver::Signal;
use crate::managed::engine::Claim;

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
    /// We recalled it.
    Recalled,
}

#[derive(Clone, Debug)]
pub(crate) enum Stage {
    /// It waits for its key, or a job is making that.
    Keyless,
    /// It waits for its future to offer it.
    Ready(RemoteRegion),
    Running,
    /// It waits for the peer to stop.
    Recalled,
    /// Its key is being removed.
    Ending(LoanEnd),
    Ended(LoanEnd),
    /// It could not be given a key.
    Failed(Error),
}

pub(super) struct Lease {
    pub(super) memory: Lent,
    pub(super) access: Access,
    pub(super) len: usize,
    pub(super) stage: Stage,
    /// Its place in the order of lending.
    pub(super) serial: u64,
    /// Whether a future or a loan has it, and whether the peer has yet to release it. Its number is in use until neither does.
    pub(super) has_holder: bool,
    pub(super) is_borrowed: bool,
    /// Whether a Stopped may come for it.
    pub(super) is_recalled: bool,
    /// Whether it is a buffer that nobody has taken.
    pub(super) has_buffer: bool,
    /// The end of its term, or of the wait for the peer to stop.
    pub(super) deadline: Option<Instant>,
    /// If the peer has asked for it, what it counts against the caps, and its part of the budget.
    pub(super) charge: Option<usize>,
    pub(super) claim: Option<Claim>,
    pub(super) changes: Signal,
}

impl Lease {
    pub(super) fn new(memory: Lent, access: Access, len: usize, has_buffer: bool, serial: u64) -> Self {
        Self {
            memory,
            access,
            len,
            stage: Stage::Keyless,
            serial,
            has_holder: false,
            is_borrowed: false,
            is_recalled: false,
            has_buffer,
            deadline: None,
            charge: None,
            claim: None,
            changes: Signal::default(),
        }
    }
}
