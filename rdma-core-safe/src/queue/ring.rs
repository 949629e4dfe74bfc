//! Our mirror of a device's queue, which owns the memory of posted requests.
//!
//! Memory is taken in here. Every place that releases it is in `release`.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::{mem, ptr};

use parking_lot::Mutex;

use super::detour::Detour;
use super::kept::{HeldRegion, Kept};
use super::staging::Staging;
use crate::error::{DeviceName, Error, ErrorKind};
use crate::memory::{Buffer, Leftover, Region};
use crate::status::Operation;
use crate::work::{Cause, Limits};

mod detour;
mod release;

pub(super) use release::Proof;
pub(crate) use release::Stop;

/// A request's id is its ring's key, then 32 bits of sequence number. From the top, the key is a 1,
/// which no raw id has, an epoch of 11 bits, and the ring's index in the table.
pub(super) const INDEX_BITS: u32 = 20;
const SAFE: u64 = 1 << 63;

/// Where the two rings of a queue pair keep its first failure.
pub(crate) type Fault = Arc<Mutex<Option<Cause>>>;

/// A free slot holds no buffer.
struct Slot {
    tag: u64,
    buffer: Option<Buffer>,
    operation: Operation,
    /// Whether its entry in `Ring::kept` is empty, and it has no canary.
    is_plain: bool,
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
    /// Empty until a request keeps more than a buffer, and then as long as `slots`.
    kept: Vec<Kept>,
    /// The region of the latest sends that use one. It goes to `kept` once another region follows it.
    latest: Option<HeldRegion>,
    /// The id of the last request that `latest` covers, or else 0, which is no id.
    latest_id: u64,
    /// What released requests were the last to hold, until the table takes it.
    pub(super) leftovers: Vec<Leftover>,
    /// What to post to: the device's `ibv_qp` or `ibv_srq`.
    pub(crate) queue: *mut c_void,
    detour: Option<Box<Detour>>,
    /// The number by which keys name it. It is never reused, and is 0 unless `queue` is alive.
    pub(crate) identity: u64,
    /// The high half of its ids.
    key: u64,
    /// `key` if a completion proves that all before it have finished, and otherwise what no completion for
    /// this ring has. So the test for a stale completion also diverts those that come out of order.
    ordered_key: u64,
    /// Requests `tail..head` are outstanding. On a shared ring only the difference has meaning.
    head: u32,
    tail: u32,
    /// How many of the newest wait for their doorbell, and where they are described; see `gathering.rs`.
    pub(super) gathered: u32,
    pub(super) gathering: Option<Box<Staging>>,
    /// `depth` while the gate is open and nothing is gathered, and otherwise 0, so that one comparison admits a request.
    allowed: u32,
    depth: u32,
    /// The positions of the latest run of unsignalled sends. It has ended unless it reaches `head`.
    quiet: Range<u32>,
    /// The length at which such a run is ended.
    longest_quiet: u32,
    pub(crate) limits: Limits,
    kind: Kind,
    gate: Gate,
    pub(crate) on_infiniband: bool,
    /// How many places a request can take in the device's queue, and in its completion queue.
    pub(crate) places_each: u8,
    /// The queue pair's number.
    pub(crate) number: u32,
    pub(crate) device: DeviceName,
    /// The free slots of a shared ring.
    free: Vec<u32>,
    /// The queue pairs that are being made to fail, so that they give a shared receive back.
    pub(crate) recovering: Vec<u32>,
    fault: Fault,
}

impl Ring {
    pub(crate) fn new(kind: Kind, depth: u32, fault: Fault) -> Self {
        let slot = || Slot { tag: 0, buffer: None, operation: Operation::Unknown, is_plain: true };
        let len = depth.next_power_of_two();
        Self {
            slots: (0..len).map(|_| slot()).collect(),
            mask: len - 1,
            kept: Vec::new(),
            latest: None,
            latest_id: 0,
            leftovers: Vec::new(),
            queue: ptr::null_mut(),
            detour: None,
            identity: 0,
            key: 0,
            ordered_key: 0,
            head: 0,
            tail: 0,
            gathered: 0,
            gathering: None,
            allowed: 0,
            depth,
            quiet: 0..0,
            longest_quiet: depth.div_ceil(2),
            limits: Limits::default(),
            kind,
            gate: Gate::NotReady,
            on_infiniband: false,
            places_each: 1,
            number: 0,
            device: DeviceName::NONE,
            free: if kind == Kind::Shared { (0..depth).rev().collect() } else { Vec::new() },
            recovering: Vec::new(),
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
        self.update_ordered_key();
    }

    fn update_ordered_key(&mut self) {
        // A completion is routed by the index in its id, so it never has another.
        self.ordered_key = self.key ^ u64::from(self.is_unordered()) << (31 + INDEX_BITS);
    }

    #[inline]
    pub(super) fn kind(&self) -> Kind {
        self.kind
    }

    #[inline]
    pub(super) fn is_shared(&self) -> bool {
        self.kind == Kind::Shared
    }

    #[inline]
    pub(super) fn has_detour(&self) -> bool {
        self.detour.is_some()
    }

    /// Makes it no deeper than the device's queue turned out to be.
    pub(super) fn shrink(&mut self, places: u32) {
        self.depth = self.depth.min(places / u32::from(self.places_each));
        self.longest_quiet = self.longest_quiet.min(self.depth.div_ceil(2));
        self.free.retain(|&slot| slot < self.depth);
    }

    /// The most completions that the device can have for it at once.
    pub(super) fn completions(&self) -> usize {
        self.depth() * usize::from(self.places_each)
    }

    pub(crate) fn depth(&self) -> usize {
        self.depth as usize
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    /// How many requests the ring takes now.
    #[cfg_attr(not(debug_assertions), inline(always))]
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
        self.set_gathered(self.gathered);
    }

    #[inline]
    pub(super) fn set_gathered(&mut self, count: u32) {
        self.gathered = count;
        self.allowed = if count == 0 && self.gate == Gate::Open { self.depth } else { 0 };
    }

    #[inline]
    pub(super) fn has_room_to_gather(&self) -> bool {
        self.gate == Gate::Open && self.outstanding() < self.depth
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
                Some(cause) => return cause.to_error(self.number).on(self.device),
                None => (InvalidState, "the queue pair is in the error state; reset and reconnect it"),
            },
        };
        Error::from_static(kind, message).on(self.device)
    }

    /// Notes that the next send is unsignalled, and tells whether it must be signalled all the same. On hardware an
    /// unsignalled one holds its slot until a later one completes, so a full ring must always contain a signalled one.
    #[inline]
    pub(super) fn ends_quiet_run(&mut self) -> bool {
        let start = if self.quiet.end == self.head { self.quiet.start } else { self.head };
        let end = self.head.wrapping_add(1);
        let signal = end.wrapping_sub(start) >= self.longest_quiet;
        self.quiet = if signal { end..end } else { start..end };
        signal
    }

    /// Notes that the newest send was signalled after all.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn signalled_newest(&mut self) {
        self.quiet = self.head..self.head;
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn slot(&mut self, position: u32) -> &mut Slot {
        // SAFETY: the mask is below the length of `slots`.
        unsafe { self.slots.get_unchecked_mut((position & self.mask) as usize) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn id(&self, position: u32) -> u64 {
        self.key | u64::from(position)
    }

    /// The id of the request that follows `skipped` more, unless the ring is shared.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn next_id(&self, skipped: u32) -> u64 {
        self.id(self.head.wrapping_add(skipped))
    }

    /// Takes ownership of a request's memory, and returns its id. There must be [`room`](Self::room).
    ///
    /// `kind` is the ring's, as a constant.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn push(&mut self, kind: Kind, tag: u64, operation: Operation, buffer: Option<Buffer>) -> u64 {
        let position = if kind == Kind::Shared {
            self.free.pop().expect("a ring with room has a free slot")
        } else {
            self.head
        };
        self.head = self.head.wrapping_add(1);
        // The slot is free, so there is nothing to drop.
        mem::forget(mem::replace(self.slot(position), Slot { tag, buffer, operation, is_plain: true }));
        self.id(position)
    }

    /// Takes in a chain of `len` sends that ends in one completion, and holds its regions. There must be room
    /// for `len`, and no more regions than that.
    ///
    /// Only its first position's slot is used. The regions go where the following positions would keep theirs.
    pub(super) fn push_pieces(
        &mut self,
        tag: u64,
        operation: Operation,
        len: u32,
        regions: &[Option<&Region>],
    ) {
        // No run of requests on one region may span a chain, or `withdraw` would hand its region to the chain.
        if let Some(earlier) = self.latest.take() {
            let last_user = mem::take(&mut self.latest_id);
            self.kept(last_user).region = Some(earlier);
        }
        let first = self.push(Kind::Send, tag, operation, None);
        for (offset, region) in (0..).zip(regions.iter().flatten()) {
            let id = self.id((first as u32).wrapping_add(offset));
            self.kept(id).region = Some(HeldRegion { region: (*region).clone(), first: id });
        }
        let kept = self.kept(first);
        kept.followers = len - 1;
        kept.further_regions = regions.len() as u32 - 1;
        self.head = self.head.wrapping_add(len - 1);
    }

    /// What the outstanding request with this id keeps alive.
    pub(crate) fn kept(&mut self, id: u64) -> &mut Kept {
        self.slot(id as u32).is_plain = false;
        if self.kept.is_empty() {
            self.kept = self.slots.iter().map(|_| Kept::default()).collect();
        }
        &mut self.kept[(id as u32 & self.mask) as usize]
    }

    /// Keeps a region alive until the send with this id, which is the newest, has finished.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn hold(&mut self, region: &Region, id: u64) {
        // After 2³² requests the first one's id comes round again, and then it must start afresh.
        if self.latest.as_ref().is_none_or(|held| held.region != *region || held.first == id) {
            self.change_region(region, id);
        }
        self.latest_id = id;
    }

    fn change_region(&mut self, region: &Region, id: u64) {
        if let Some(earlier) = self.latest.replace(HeldRegion { region: region.clone(), first: id }) {
            self.kept(self.latest_id).region = Some(earlier);
        }
    }

    /// Takes the region of which the request with this id is the last user.
    fn take_region(&mut self, id: u64) -> Option<HeldRegion> {
        if id == self.latest_id {
            self.latest_id = 0;
            return self.latest.take();
        }
        self.kept.get_mut((id as u32 & self.mask) as usize)?.region.take()
    }
}
