//! A send queue, and the requests in it.

use std::collections::VecDeque;

use crate::sys::ibv_sge;
use crate::sys::ibv_wc_opcode::*;
use crate::sys::sim::Handle;
use crate::sys::sim::memory::{Bind, Domain};
use crate::sys::sim::packet::{Part, Verb};

/// The most packets that a queue pair has on its way.
pub(super) const MAX_IN_FLIGHT: u64 = 1024;

/// A request as it was posted.
pub(crate) struct Send {
    pub(crate) id: u64,
    pub(crate) work: Work,
    pub(crate) payload: Payload,
    pub(crate) datagram: Option<Datagram>,
    pub(crate) is_signalled: bool,
    pub(crate) is_solicited: bool,
    pub(crate) is_fenced: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Work {
    Remote(Verb),
    Bind(Bind),
    Invalidate(u32),
}

pub(crate) enum Payload {
    /// The only bytes that are copied at the post.
    Inline(Vec<u8>),
    Segments(Vec<ibv_sge>),
}

/// Where a datagram goes.
#[derive(Clone, Copy)]
pub(crate) struct Datagram {
    pub(crate) address_handle: Handle,
    pub(crate) queue_pair: u32,
    pub(crate) queue_key: u32,
}

impl Send {
    pub(super) fn len(&self) -> u64 {
        match &self.payload {
            Payload::Inline(bytes) => bytes.len() as u64,
            Payload::Segments(segments) => crate::sys::sim::receives::total_len(segments),
        }
    }

    pub(super) fn segments(&self) -> &[ibv_sge] {
        match &self.payload {
            Payload::Inline(_) => &[],
            Payload::Segments(segments) => segments,
        }
    }

    /// Whether it is a READ or an atomic.
    pub(super) fn reads(&self) -> bool {
        matches!(self.work, Work::Remote(verb) if !verb.carries_bytes())
    }

    /// The opcode of its completion.
    pub(super) fn opcode(&self) -> u32 {
        match self.work {
            Work::Remote(Verb::Send { .. }) => IBV_WC_SEND,
            Work::Remote(Verb::Write { .. }) => IBV_WC_RDMA_WRITE,
            Work::Remote(Verb::Read(_)) => IBV_WC_RDMA_READ,
            Work::Remote(Verb::FetchAndAdd { .. }) => IBV_WC_FETCH_ADD,
            Work::Remote(Verb::CompareAndSwap { .. }) => IBV_WC_COMP_SWAP,
            Work::Bind(_) => IBV_WC_BIND_MW,
            Work::Invalidate(_) => IBV_WC_LOCAL_INV,
        }
    }
}

/// A request that the device has begun.
pub(super) struct Begun {
    pub(super) send: Send,
    /// The positions of its packets among all of its queue pair's.
    pub(super) packets: std::ops::Range<u64>,
    /// The READs and atomics that were outstanding once it had begun.
    pub(super) reads: u8,
    /// How many of its packets are on a link. Only UC and UD count them, since they get no replies.
    pub(super) travelling: usize,
    /// The status that it will end with, once all before it have ended.
    pub(super) failure: Option<u32>,
}

impl Begun {
    pub(super) fn part(&self, position: u64, mtu: usize) -> Part {
        let total = self.send.len() as usize;
        let offset = (position - self.packets.start) as usize * mtu;
        Part { offset, len: mtu.min(total - offset), total }
    }
}

/// A send queue, and how far its requests have got.
///
/// Packets are counted by their position, which starts at `origin` and never wraps.
/// `origin <= answered <= next <= end` always holds.
#[derive(Default)]
pub(super) struct Requester {
    pub(super) waiting: VecDeque<Send>,
    pub(super) begun: VecDeque<Begun>,
    /// The position that has the queue pair's first sequence number.
    pub(super) origin: u64,
    /// On RC, the first packet that has had no reply.
    pub(super) answered: u64,
    /// The packet to send next.
    pub(super) next: u64,
    /// The end of the requests that have begun.
    pub(super) end: u64,
    /// By how much the window is narrowed. After a retry it opens one packet at a time, so little is sent in vain.
    pub(super) narrowing: u64,
    /// The READs and atomics that have begun.
    pub(super) reads: u8,
    /// The packets of UC or UD that are on a link.
    pub(super) travelling: u64,
    /// The retries of each kind since the last progress.
    pub(super) timeouts: u8,
    pub(super) not_ready: u8,
    /// Whether it waits out a receiver that was not ready.
    pub(super) is_paused: bool,
    /// The places in the queue that are taken. A request keeps its place until a completion for it has been polled.
    pub(super) occupied: u32,
    /// The unsignalled requests that have ended since the last completion.
    pub(super) unreported: u32,
}

impl Requester {
    /// An empty one. Its positions go on from this one's, so that a late packet is never taken for a new one.
    pub(super) fn successor(&self) -> Self {
        Self { origin: self.end, answered: self.end, next: self.end, end: self.end, ..Self::default() }
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.begun.is_empty()
    }

    /// The place of the request that has this packet, unless that request has ended.
    pub(super) fn find(&self, position: u64) -> Option<usize> {
        let index = self.begun.partition_point(|begun| begun.packets.end <= position);
        self.begun.get(index).is_some_and(|begun| begun.packets.contains(&position)).then_some(index)
    }

    /// Reads what a packet carries. It is `None` if its request has ended, or a key does not open its memory.
    pub(super) fn bytes_at(&self, position: u64, domain: &Domain, mtu: usize) -> Option<Vec<u8>> {
        let begun = &self.begun[self.find(position)?];
        let part = begun.part(position, mtu);
        match &begun.send.payload {
            _ if begun.send.reads() => Some(Vec::new()),
            Payload::Inline(bytes) => Some(bytes[part.offset..part.end()].into()),
            Payload::Segments(segments) => domain.gather(segments, part),
        }
    }

    pub(super) fn fail_at(&mut self, position: u64, status: u32) {
        if let Some(index) = self.find(position) {
            self.begun[index].failure.get_or_insert(status);
        }
    }

    pub(super) fn go_back(&mut self) {
        self.next = self.answered;
        self.narrowing = MAX_IN_FLIGHT - 1;
    }
}
