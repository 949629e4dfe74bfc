//! What travels on a link.
//!
//! The transport is InfiniBand's, made simpler: every packet of a request has a sequence number, and on RC gets one
//! reply with that number. A READ asks for each of its packets by itself.
//!
//! A packet leaves with no bytes, and takes them from its sender's memory as it is delivered. If its sender stops
//! before that, it takes them then, which is the last moment at which a device may.

use std::net::IpAddr;

use super::Handle;
use super::message::Message;
use crate::sys;

/// The Ethernet, IPv4, UDP and transport headers with their checksums.
const HEADERS_LEN: u64 = 62;

/// Sequence numbers have 24 bits.
pub(super) const SEQUENCE_MASK: u32 = 0xff_ffff;

#[derive(Clone, Copy)]
pub(super) struct Path {
    pub(super) source: IpAddr,
    pub(super) destination: IpAddr,
    pub(super) traffic_class: u8,
}

impl Path {
    pub(super) fn reversed(self) -> Self {
        Self { source: self.destination, destination: self.source, ..self }
    }
}

/// An address as a GID.
pub(super) fn gid(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// The way to an address, from the first GID of the port.
pub(super) fn address_vector(destination: IpAddr, traffic_class: u8) -> sys::ibv_ah_attr {
    let dgid = sys::ibv_gid { raw: gid(destination) };
    let grh = sys::ibv_global_route { dgid, flow_label: 0, sgid_index: 0, hop_limit: 64, traffic_class };
    sys::ibv_ah_attr { grh, is_global: 1, port_num: 1, ..sys::zeroed() }
}

#[derive(Clone)]
pub(super) struct Packet {
    pub(super) path: Path,
    /// The queue pair or the id that sent it.
    pub(super) sender: Handle,
    pub(super) body: Body,
}

#[derive(Clone)]
pub(super) enum Body {
    Request(Request),
    Reply(Reply),
    Manager(Box<Message>),
}

/// Packets that keep their order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flow {
    Requests(Handle),
    Replies(Handle),
    Manager,
}

impl Packet {
    pub(super) fn flow(&self) -> Flow {
        match self.body {
            Body::Request(_) => Flow::Requests(self.sender),
            Body::Reply(_) => Flow::Replies(self.sender),
            Body::Manager(_) => Flow::Manager,
        }
    }

    pub(super) fn wire_len(&self) -> u64 {
        let payload = match &self.body {
            Body::Request(request) if request.verb.carries_bytes() => request.part.len,
            Body::Reply(Reply { answer: Answer::Unread { part, .. }, .. }) => part.len,
            Body::Reply(Reply { answer: Answer::Bytes(bytes), .. }) => bytes.len(),
            Body::Manager(_) => 256,
            _ => 0,
        };
        HEADERS_LEN + payload as u64
    }
}

/// The bytes of a message that one packet stands for.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub(super) offset: usize,
    pub(super) len: usize,
    /// The length of the whole message.
    pub(super) total: usize,
}

impl Part {
    pub(super) fn end(self) -> usize {
        self.offset + self.len
    }

    pub(super) fn is_last(self) -> bool {
        self.end() == self.total
    }
}

/// Memory of the responder.
#[derive(Clone, Copy)]
pub(super) struct Remote {
    pub(super) address: u64,
    pub(super) key: u32,
}

/// What a request asks of its responder.
#[derive(Clone, Copy)]
pub(super) enum Verb {
    Send { immediate: Option<u32>, invalidate: Option<u32> },
    Write { remote: Remote, immediate: Option<u32> },
    Read(Remote),
    FetchAndAdd { remote: Remote, addend: u64 },
    CompareAndSwap { remote: Remote, expected: u64, new: u64 },
}

impl Verb {
    /// Whether bytes go out with it. If not, they come back.
    pub(super) fn carries_bytes(self) -> bool {
        matches!(self, Self::Send { .. } | Self::Write { .. })
    }
}

#[derive(Clone)]
pub(super) struct Request {
    /// The numbers of the two queue pairs.
    pub(super) from: u32,
    pub(super) to: u32,
    pub(super) transport: u32,
    pub(super) queue_key: u32,
    pub(super) sequence: u32,
    /// How its sender knows it. Unlike a sequence number, that never comes round again.
    pub(super) position: u64,
    pub(super) verb: Verb,
    pub(super) part: Part,
    pub(super) is_solicited: bool,
    /// The READs and atomics that its sender had outstanding when it began this one, which counts too.
    pub(super) reads: u8,
    /// `None` until they have been taken from the sender's memory.
    pub(super) bytes: Option<Vec<u8>>,
}

#[derive(Clone)]
pub(super) struct Reply {
    pub(super) to: u32,
    pub(super) sequence: u32,
    pub(super) answer: Answer,
}

#[derive(Clone)]
pub(super) enum Answer {
    Done,
    /// What was read, or what an atomic found.
    Bytes(Vec<u8>),
    /// Bytes that are still to be taken from the responder's memory.
    Unread {
        remote: Remote,
        part: Part,
    },
    /// There is no receive. It holds the code of the time to wait.
    NotReady(u8),
    /// It holds the status for the requester's completion.
    Refused(u32),
}
