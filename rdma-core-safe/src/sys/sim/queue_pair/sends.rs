//! The requests in a send queue.

use crate::sys::ibv_sge;
use crate::sys::ibv_wc_opcode::*;
use crate::sys::sim::Handle;
use crate::sys::sim::memory::Bind;
use crate::sys::sim::packet::{Part, Verb};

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
