//! The lifetime of a posted request: every place that takes or releases its memory is here.

use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::address::{Destination, header};
use crate::error::{Error, ErrorKind};
use crate::memory::{Buffer, MemoryWindow, SharedBuffer};
use crate::raw;
use crate::status::{CANCELLED, Operation};
use crate::sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM;
use crate::sys::ibv_wc_status::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};
use crate::work::{Cause, Completion, Limits, Notes};

/// A request's id is its ring's key, then 32 bits of sequence number. From the top, the key is a 1,
/// which no raw id has, an epoch of 11 bits, and the ring's index in the table.
pub(super) const INDEX_BITS: u32 = 20;
const SAFE: u32 = 1 << 31;

/// Where the two rings of a queue pair keep its first failure.
pub(crate) type Fault = Arc<Mutex<Option<Cause>>>;

/// What a request keeps alive, besides a buffer of its own.
#[derive(Default)]
pub(crate) struct Kept {
    pub(crate) _shared: Option<SharedBuffer>,
    pub(crate) _destination: Option<Destination>,
    pub(crate) _window: Option<MemoryWindow>,
}

/// A free slot holds no buffer and keeps nothing.
struct Slot {
    tag: u64,
    buffer: Option<Buffer>,
    notes: Notes,
    kept: Kept,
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
    key: u32,
    /// Requests `tail..head` are outstanding. On a shared ring only the difference has meaning.
    head: u32,
    tail: u32,
    /// `depth` while the gate is open and otherwise 0, so that one comparison admits a request.
    allowed: u32,
    depth: u32,
    /// How many more sends may go unsignalled.
    unsignalled_left: u32,
    pub(crate) limits: Limits,
    kind: Kind,
    gate: Gate,
    pub(crate) datagram: bool,
    /// The queue pair's number.
    pub(crate) number: u32,
    /// The free slots of a shared ring.
    free: Vec<u32>,
    fault: Fault,
}

impl Ring {
    pub(crate) fn new(kind: Kind, depth: u32, datagram: bool, fault: Fault) -> Self {
        let slot =
            || Slot { tag: 0, buffer: None, notes: Notes::new(Operation::Unknown), kept: Kept::default() };
        Self {
            slots: std::iter::repeat_with(slot).take(depth.next_power_of_two() as usize).collect(),
            key: 0,
            head: 0,
            tail: 0,
            allowed: 0,
            depth,
            unsignalled_left: depth.saturating_sub(1) / 2,
            limits: Limits::default(),
            kind,
            gate: Gate::NotReady,
            datagram,
            number: 0,
            free: if kind == Kind::Shared { (0..depth).rev().collect() } else { Vec::new() },
            fault,
        }
    }

    /// Gives the ring its place in the table, in the epoch after that of the `previous` one there.
    pub(super) fn place(&mut self, index: u32, previous: Option<&Self>) {
        self.key = previous.map_or(SAFE | index, |previous| previous.key);
        self.advance_epoch();
    }

    fn advance_epoch(&mut self) {
        self.key = self.key.wrapping_add(1 << INDEX_BITS) | SAFE;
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

    /// Whether a send must be signalled. On hardware an unsignalled one holds its slot until a later
    /// one completes, so a full ring must always contain a signalled one.
    #[inline(always)]
    pub(crate) fn signal(&mut self, wanted: bool) -> bool {
        let signal = wanted || self.unsignalled_left == 0;
        self.unsignalled_left =
            if signal { self.depth.wrapping_sub(1) / 2 } else { self.unsignalled_left - 1 };
        signal
    }

    #[inline(always)]
    fn slot(&mut self, position: u32) -> &mut Slot {
        let index = position as usize & (self.slots.len() - 1);
        // SAFETY: `slots` is never empty, so the mask keeps the index in bounds.
        unsafe { self.slots.get_unchecked_mut(index) }
    }

    /// Takes ownership of a request's memory, and returns its id. There must be [`room`](Self::room).
    ///
    /// `shared` tells the ring's kind, as a constant.
    #[inline(always)]
    pub(crate) fn push(&mut self, shared: bool, tag: u64, notes: Notes, buffer: Option<Buffer>) -> u64 {
        let position =
            if shared { self.free.pop().expect("a ring with room has a free slot") } else { self.head };
        self.head = self.head.wrapping_add(1);
        let slot = self.slot(position);
        (slot.tag, slot.notes) = (tag, notes);
        // The slot is free, so there is nothing to drop.
        mem::forget(mem::replace(&mut slot.buffer, buffer));
        u64::from(self.key) << 32 | u64::from(position)
    }

    /// Keeps more alive for the request with this id.
    #[inline(always)]
    pub(crate) fn keep(&mut self, id: u64, kept: Kept) {
        let slot = self.slot(id as u32);
        slot.notes.keeps = true;
        slot.kept = kept;
    }

    /// Takes back the newest request, which the device has certainly not queued.
    #[cold]
    pub(crate) fn withdraw(&mut self, id: u64) -> Completion {
        self.head = self.head.wrapping_sub(1);
        self.unsignalled_left = 0;
        if self.kind == Kind::Shared {
            self.free.push(id as u32);
        }
        self.release_as(id as u32, CANCELLED)
    }

    /// Empties a slot. This is the only place that lets go of posted memory.
    #[inline(always)]
    fn release(&mut self, position: u32, mut raw: raw::Completion) -> Completion {
        let slot = self.slot(position);
        if slot.notes.keeps {
            drop_kept(slot);
        }
        raw.0.wr_id = slot.tag;
        Completion { raw, buffer: slot.buffer.take(), notes: slot.notes }
    }

    /// Empties a slot for which the device wrote no completion.
    #[inline(always)]
    fn release_as(&mut self, position: u32, status: u32) -> Completion {
        let mut raw = raw::Completion::default();
        (raw.0.status, raw.0.qp_num) = (status, self.number);
        let mut completion = self.release(position, raw);
        if status != IBV_WC_SUCCESS {
            self.explain(&mut completion);
        }
        completion
    }

    /// Releases what a device's completion proves finished, if it is one of this ring and epoch.
    #[inline(always)]
    pub(super) fn complete(&mut self, raw: &raw::Completion, out: &mut Vec<Completion>) {
        let (key, position) = ((raw.id() >> 32) as u32, raw.id() as u32);
        if key != self.key {
            return;
        }
        if position != self.tail || position == self.head || !raw.is_success() || self.kind == Kind::Shared {
            return self.complete_in_general(raw, out);
        }
        self.tail = position.wrapping_add(1);
        let mut completion = self.release(position, raw.clone());
        if self.kind != Kind::Send {
            select_received(&mut completion);
        }
        out.push(completion);
    }

    #[inline(never)]
    fn complete_in_general(&mut self, raw: &raw::Completion, out: &mut Vec<Completion>) {
        let position = raw.id() as u32;
        if self.kind == Kind::Shared {
            if position >= self.depth || self.slot(position).buffer.is_none() {
                return;
            }
            self.free.push(position);
        } else {
            if position.wrapping_sub(self.tail) >= self.outstanding() {
                return;
            }
            // A queue completes in order, and reports every failure. So what it passed over were
            // unsignalled sends that succeeded; behind a flush, we do not claim even that.
            let passed_over = match (self.kind, raw.0.status) {
                (Kind::Send, IBV_WC_WR_FLUSH_ERR) => IBV_WC_WR_FLUSH_ERR,
                (Kind::Send, _) => IBV_WC_SUCCESS,
                _ => CANCELLED,
            };
            while self.tail != position {
                out.push(self.release_as(self.tail, passed_over));
                self.tail = self.tail.wrapping_add(1);
            }
        }
        self.tail = self.tail.wrapping_add(1);
        let mut completion = self.release(position, raw.clone());
        if !completion.is_success() {
            self.record_failure(&completion);
            self.explain(&mut completion);
        } else if self.kind != Kind::Send {
            select_received(&mut completion);
        }
        out.push(completion);
    }

    #[cold]
    fn record_failure(&mut self, completion: &Completion) {
        let flushed = completion.raw.0.status == IBV_WC_WR_FLUSH_ERR;
        // A shared queue outlives its queue pairs' failures, and UD may survive a bad receive.
        if self.kind == Kind::Shared || (self.kind == Kind::Receive && self.datagram && !flushed) {
            return;
        }
        self.set_gate(Gate::Failed);
        if !flushed {
            let cause =
                Cause { operation: completion.notes.operation, status: completion.raw.0.status as u16 };
            self.fault.lock().get_or_insert(cause);
        }
    }

    /// Gives a failed request its cause, and a failed receive no length.
    #[cold]
    fn explain(&self, completion: &mut Completion) {
        if matches!(completion.raw.0.status, IBV_WC_WR_FLUSH_ERR | CANCELLED) {
            completion.notes.cause = *self.fault.lock();
        }
        if let Some(buffer) = completion.buffer.as_mut().filter(|_| self.kind != Kind::Send) {
            buffer.received(0, 0);
        }
    }

    /// Cancels all that is outstanding, and disowns any completion that may still surface for it.
    ///
    /// # Safety
    ///
    /// The ring is not shared, and its queue pair has been reset since the last post.
    pub(super) unsafe fn cancel_all(&mut self, out: &mut Vec<Completion>) {
        while self.tail != self.head {
            out.push(self.release_as(self.tail, CANCELLED));
            self.tail = self.tail.wrapping_add(1);
        }
        self.advance_epoch();
        self.gate = Gate::NotReady;
        self.allowed = 0;
    }
}

#[inline(never)]
fn drop_kept(slot: &mut Slot) {
    slot.kept = Kept::default();
}

#[inline(always)]
fn select_received(completion: &mut Completion) {
    let skip = if completion.notes.datagram { header::LEN } else { 0 };
    let written_elsewhere = completion.raw.0.opcode == IBV_WC_RECV_RDMA_WITH_IMM;
    let len = if written_elsewhere { 0 } else { completion.raw.byte_len() as usize };
    if let Some(buffer) = &mut completion.buffer {
        buffer.received(skip, len);
    }
}
