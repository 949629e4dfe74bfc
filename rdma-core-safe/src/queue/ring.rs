//! The lifetime of a posted request: every place that takes or releases its memory is here.

use std::mem::{self, MaybeUninit};
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::canary::Canary;
use crate::address::Destination;
use crate::error::{Error, ErrorKind};
use crate::memory::{Buffer, PendingBind, SharedBuffer};
use crate::raw;
use crate::status::{CANCELLED, Operation};
use crate::sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM;
use crate::sys::ibv_wc_status::{IBV_WC_BAD_RESP_ERR, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};
use crate::work::{Arrival, Cause, Completion, Limits, Outcome};

/// A request's id is its ring's key, then 32 bits of sequence number. From the top, the key is a 1,
/// which no raw id has, an epoch of 11 bits, and the ring's index in the table.
pub(super) const INDEX_BITS: u32 = 20;
const SAFE: u64 = 1 << 63;

/// Where the two rings of a queue pair keep its first failure.
pub(crate) type Fault = Arc<Mutex<Option<Cause>>>;

/// What a request keeps alive, besides a buffer of its own.
#[derive(Default)]
pub(crate) struct Kept {
    pub(crate) _shared: Option<SharedBuffer>,
    pub(crate) _destination: Option<Destination>,
    pub(crate) bind: PendingBind,
}

/// A free slot holds no buffer.
struct Slot {
    tag: u64,
    buffer: Option<Buffer>,
    operation: Operation,
    /// Whether it holds a send with no canary, whose entry in `Ring::kept` is empty.
    plain_send: bool,
}

impl Slot {
    /// Empties it. This is the only place that lets go of a posted buffer.
    #[inline(always)]
    fn release(&mut self, queue_pair: u32, outcome: Outcome) -> Completion {
        self.plain_send = false;
        Completion {
            tag: self.tag,
            buffer: self.buffer.take(),
            queue_pair,
            operation: self.operation,
            outcome,
        }
    }

    /// The common case of [`Ring::complete`], for speed: the success of a plain send with this `id`.
    #[inline(always)]
    fn complete_send(&mut self, id: u64, raw: &raw::Completion, queue_pair: u32) -> Option<Completion> {
        (raw.tag() == id && raw.is_success() && self.plain_send)
            .then(|| self.release(queue_pair, Outcome::Sent))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Send,
    Receive,
    /// Completes in any order, so its ids hold a slot's index in place of a sequence number.
    Shared,
}

/// Why a ring does or does not take requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Gate {
    Open,
    /// The queue pair's state does not allow it.
    NotReady,
    /// The queue pair is in ERR or SQE.
    Failed,
    /// A post failed without saying what was queued, so only RESET can tell.
    Broken,
}

/// Our mirror of one of the device's queues.
pub(crate) struct Ring {
    /// A power of two long, and never empty.
    slots: Box<[Slot]>,
    /// One less than that.
    mask: u32,
    /// As long as `slots` on a send ring, and otherwise empty.
    kept: Box<[Kept]>,
    /// The high half of its ids.
    key: u64,
    /// Requests `tail..head` are outstanding. On a shared ring only the difference has meaning.
    head: u32,
    tail: u32,
    /// `depth` while the gate is open and otherwise 0, so that one comparison admits a request.
    allowed: u32,
    depth: u32,
    /// The positions of the latest run of unsignalled sends. It has ended unless it reaches `head`.
    quiet: Range<u32>,
    pub(crate) limits: Limits,
    kind: Kind,
    gate: Gate,
    pub(crate) datagram: bool,
    /// Set if the device's word on a READ cannot be trusted.
    pub(crate) canary: Option<Canary>,
    /// The queue pair's number.
    pub(crate) number: u32,
    /// The free slots of a shared ring.
    free: Vec<u32>,
    fault: Fault,
}

impl Ring {
    pub(crate) fn new(kind: Kind, depth: u32, datagram: bool, fault: Fault) -> Self {
        let slot = || Slot { tag: 0, buffer: None, operation: Operation::Unknown, plain_send: false };
        let len = depth.next_power_of_two();
        Self {
            slots: (0..len).map(|_| slot()).collect(),
            mask: len - 1,
            kept: (0..if kind == Kind::Send { len } else { 0 }).map(|_| Kept::default()).collect(),
            key: 0,
            head: 0,
            tail: 0,
            allowed: 0,
            depth,
            quiet: 0..0,
            limits: Limits::default(),
            kind,
            gate: Gate::NotReady,
            datagram,
            canary: None,
            number: 0,
            free: if kind == Kind::Shared { (0..depth).rev().collect() } else { Vec::new() },
            fault,
        }
    }

    /// Gives the ring its place in the table, in the epoch after that of the `previous` one there.
    pub(super) fn place(&mut self, index: u32, previous: Option<&Self>) {
        self.key = previous.map_or(SAFE | u64::from(index) << 32, |previous| previous.key);
        self.advance_epoch();
    }

    fn advance_epoch(&mut self) {
        self.key = self.key.wrapping_add(1 << (32 + INDEX_BITS)) | SAFE;
    }

    pub(super) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn depth(&self) -> usize {
        self.depth as usize
    }

    #[inline(always)]
    pub(crate) fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    /// How many requests the ring takes now.
    #[inline(always)]
    pub(crate) fn room(&self) -> u32 {
        self.allowed.saturating_sub(self.outstanding())
    }

    pub(crate) fn gate(&self) -> Gate {
        self.gate
    }

    /// Sets the gate, unless it is broken.
    pub(crate) fn set_gate(&mut self, gate: Gate) {
        if self.gate != Gate::Broken {
            self.gate = gate;
        }
        self.allowed = if self.gate == Gate::Open { self.depth } else { 0 };
    }

    /// Why there is no room.
    #[cold]
    pub(crate) fn refusal(&self) -> Error {
        use ErrorKind::{InvalidState, QueueFull};
        let (kind, message) = match (self.gate, self.kind) {
            (Gate::Open, Kind::Send) => (QueueFull, "the send queue is full; poll for completions first"),
            (Gate::Open, _) => (QueueFull, "the receive queue is full; poll for completions first"),
            (Gate::NotReady, Kind::Send) => (InvalidState, "cannot send before the queue pair is in RTS"),
            (Gate::NotReady, _) => (InvalidState, "cannot post a receive before the queue pair is in INIT"),
            (Gate::Broken, Kind::Shared) => {
                (InvalidState, "the device refused an earlier post; make a new shared receive queue")
            }
            (Gate::Broken, _) => (InvalidState, "the device refused an earlier post; reset the queue pair"),
            (Gate::Failed, _) => match *self.fault.lock() {
                Some(cause) => return cause.to_error(self.number),
                None => (InvalidState, "the queue pair is in the error state; reset and reconnect it"),
            },
        };
        Error::from_static(kind, message)
    }

    /// Whether the next send must be signalled. On hardware an unsignalled one holds its slot until a later
    /// one completes, so a full ring must always contain a signalled one.
    #[inline(always)]
    pub(crate) fn signal(&mut self, wanted: bool) -> bool {
        if wanted {
            return true;
        }
        let start = if self.quiet.end == self.head { self.quiet.start } else { self.head };
        let end = self.head.wrapping_add(1);
        let signal = end.wrapping_sub(start) >= self.depth.div_ceil(2);
        self.quiet = if signal { end..end } else { start..end };
        signal
    }

    /// Notes that the newest send was signalled after all.
    #[inline(always)]
    pub(crate) fn signalled_newest(&mut self) {
        self.quiet = self.head..self.head;
    }

    #[inline(always)]
    fn slot(&mut self, position: u32) -> &mut Slot {
        // SAFETY: the mask is below the length of `slots`.
        unsafe { self.slots.get_unchecked_mut((position & self.mask) as usize) }
    }

    #[inline(always)]
    fn id(&self, position: u32) -> u64 {
        self.key | u64::from(position)
    }

    /// Takes ownership of a request's memory, and returns its id. There must be [`room`](Self::room).
    ///
    /// `kind` is the ring's, as a constant.
    #[inline(always)]
    pub(crate) fn push(&mut self, kind: Kind, tag: u64, operation: Operation, buffer: Option<Buffer>) -> u64 {
        let position = if kind == Kind::Shared {
            self.free.pop().expect("a ring with room has a free slot")
        } else {
            self.head
        };
        self.head = self.head.wrapping_add(1);
        let (id, plain_send) = (self.id(position), kind == Kind::Send);
        // The slot is free, so there is nothing to drop.
        mem::forget(mem::replace(self.slot(position), Slot { tag, buffer, operation, plain_send }));
        id
    }

    /// Keeps more alive for the send with this id.
    #[inline(always)]
    pub(crate) fn keep(&mut self, id: u64, kept: Kept) {
        self.slot(id as u32).plain_send = false;
        self.kept[(id as u32 & self.mask) as usize] = kept;
    }

    /// Marks the buffer of the READ with this id, which the device has yet to be given.
    #[inline(never)]
    pub(crate) fn plant(&mut self, canary: Canary, id: u64) {
        let slot = self.slot(id as u32);
        slot.plain_send &= !slot.buffer.as_mut().is_some_and(|buffer| canary.plant(id, buffer));
    }

    /// The true status of a request that the device has finished with.
    fn verify(&mut self, id: u64, status: u32) -> u32 {
        let (canary, slot) = (self.canary, self.slot(id as u32));
        match (status, slot.operation, canary, &mut slot.buffer) {
            (IBV_WC_SUCCESS, Operation::Read, Some(canary), Some(buffer)) => {
                if canary.survives(id, buffer) {
                    IBV_WC_BAD_RESP_ERR
                } else {
                    status
                }
            }
            _ => status,
        }
    }

    /// Takes back the newest request, which the device has certainly not queued.
    #[cold]
    pub(crate) fn withdraw(&mut self, id: u64) -> Completion {
        self.head = self.head.wrapping_sub(1);
        // It may have been the signalled one, so the next must be.
        self.quiet = self.head.wrapping_sub(self.depth)..self.head;
        if self.kind == Kind::Shared {
            self.free.push(id as u32);
        }
        self.release_failed(id as u32, CANCELLED)
    }

    #[inline(always)]
    fn release(&mut self, position: u32, queue_pair: u32, outcome: Outcome) -> Completion {
        if self.kind == Kind::Send && !self.slot(position).plain_send {
            self.let_go_of_kept(position, matches!(outcome, Outcome::Sent));
        }
        self.slot(position).release(queue_pair, outcome)
    }

    fn let_go_of_kept(&mut self, position: u32, succeeded: bool) {
        let kept = mem::take(&mut self.kept[(position & self.mask) as usize]);
        if succeeded {
            kept.bind.succeed();
        }
    }

    #[inline(always)]
    fn release_received(&mut self, position: u32, raw: &raw::Completion) -> Completion {
        let arrival = Arrival::new(raw, self.datagram);
        let mut completion = self.release(position, raw.0.qp_num, Outcome::Received(arrival));
        let mut len = raw.byte_len() as usize;
        if raw.0.opcode == IBV_WC_RECV_RDMA_WITH_IMM {
            (completion.operation, len) = (Operation::ReceiveWrite, 0);
        }
        if let Some(buffer) = &mut completion.buffer {
            buffer.received(arrival.header_len(), len);
        }
        completion
    }

    /// Gives a flushed request its cause, and a failed receive no length.
    #[cold]
    fn release_failed(&mut self, position: u32, status: u32) -> Completion {
        let cause = self.fault.lock().filter(|_| matches!(status, IBV_WC_WR_FLUSH_ERR | CANCELLED));
        let mut completion =
            self.release(position, self.number, Outcome::Failed { status: status as u16, cause });
        if let Some(buffer) = completion.buffer.as_mut().filter(|_| self.kind != Kind::Send) {
            buffer.received(0, 0);
        }
        completion
    }

    /// Takes `raw` if it is the success of the oldest request, and that is a plain send.
    #[inline(always)]
    pub(super) fn complete_send(&mut self, raw: &raw::Completion) -> Option<Completion> {
        let (position, id, number) = (self.tail, self.id(self.tail), self.number);
        let completion = self.slot(position).complete_send(id, raw, number)?;
        self.tail = position.wrapping_add(1);
        Some(completion)
    }

    /// As that, for as many as follow in a row, up to the end of the ring. It fills that much of `out`.
    #[inline(always)]
    pub(super) fn complete_sends(
        &mut self,
        batch: &[raw::Completion],
        out: &mut [MaybeUninit<Completion>],
    ) -> usize {
        let (first, number) = (self.id(self.tail), self.number);
        let (slots, mut id) = (&mut self.slots[(self.tail & self.mask) as usize..], first);
        for ((raw, slot), out) in batch.iter().zip(slots).zip(out) {
            let Some(completion) = slot.complete_send(id, raw, number) else { break };
            out.write(completion);
            id = id.wrapping_add(1);
        }
        let count = id.wrapping_sub(first) as u32;
        self.tail = self.tail.wrapping_add(count);
        count as usize
    }

    /// Releases what a device's completion proves finished, if it is one of this ring and epoch.
    #[inline(never)]
    pub(super) fn complete(&mut self, raw: &raw::Completion, out: &mut Vec<Completion>) {
        let position = raw.tag() as u32;
        if raw.tag() != self.id(position) {
            return;
        }
        if self.kind == Kind::Shared {
            if position >= self.depth || self.slot(position).buffer.is_none() {
                return;
            }
            self.free.push(position);
        } else if position.wrapping_sub(self.tail) >= self.outstanding() {
            return;
        } else if position != self.tail {
            self.pass_over(position, raw.0.status, out);
        }
        self.tail = self.tail.wrapping_add(1);
        let status =
            if self.kind == Kind::Send { self.verify(raw.tag(), raw.0.status) } else { raw.0.status };
        out.push(match (status, self.kind) {
            (IBV_WC_SUCCESS, Kind::Send) => self.release(position, self.number, Outcome::Sent),
            (IBV_WC_SUCCESS, _) => self.release_received(position, raw),
            (status, _) => {
                self.record_failure(position, status);
                Completion { queue_pair: raw.0.qp_num, ..self.release_failed(position, status) }
            }
        });
    }

    /// A queue completes in order, and reports every failure. So what it passed over were unsignalled
    /// sends that succeeded; behind a flush, we do not claim even that.
    #[inline(never)]
    fn pass_over(&mut self, position: u32, status: u32, out: &mut Vec<Completion>) {
        while self.tail != position {
            out.push(match (self.kind, status) {
                (Kind::Send, IBV_WC_WR_FLUSH_ERR) => self.release_failed(self.tail, status),
                (Kind::Send, _) => self.release(self.tail, self.number, Outcome::Sent),
                _ => self.release_failed(self.tail, CANCELLED),
            });
            self.tail = self.tail.wrapping_add(1);
        }
    }

    #[cold]
    fn record_failure(&mut self, position: u32, status: u32) {
        let flushed = status == IBV_WC_WR_FLUSH_ERR;
        // A shared queue outlives its queue pairs' failures, and UD may survive a bad receive.
        if self.kind == Kind::Shared || (self.kind == Kind::Receive && self.datagram && !flushed) {
            return;
        }
        self.set_gate(Gate::Failed);
        if !flushed {
            let cause = Cause { operation: self.slot(position).operation, status: status as u16 };
            self.fault.lock().get_or_insert(cause);
        }
    }

    /// Cancels all that is outstanding, and disowns any completion that may still surface for it.
    ///
    /// # Safety
    ///
    /// The ring is not shared, and its queue pair has been reset since the last post.
    pub(super) unsafe fn cancel_all(&mut self, out: &mut Vec<Completion>) {
        while self.tail != self.head {
            out.push(self.release_failed(self.tail, CANCELLED));
            self.tail = self.tail.wrapping_add(1);
        }
        self.advance_epoch();
        self.gate = Gate::NotReady;
        self.allowed = 0;
    }
}
