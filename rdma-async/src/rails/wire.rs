//! What rails say to each other. All numbers are big-endian, and `docs/rails-format.md` describes each field.

use std::fmt::Display;
use std::net::{Ipv6Addr, SocketAddr};

use crate::verbs::Gid;
use crate::{Error, ErrorKind, Result};

const MAGIC: [u8; 6] = *b"rdmarl";
const VERSION: u16 = 1;

pub(super) const MOST_NICS: usize = 32;
pub(super) const LONGEST_FRAME: usize = 4096;
/// The most frames that may await an answer on one rail.
pub(super) const FRAME_WINDOW: u64 = 4;
/// So an end never has more than this on its way: a window of its own, and an answer to each of the peer's.
pub(super) const FRAMES_UNDER_WAY: usize = 2 * FRAME_WINDOW as usize;
pub(super) const LONGEST_MESSAGE: usize = 1 << 20;
pub(super) const LONGEST_NOTICE: usize = 4096;
pub(super) const MOST_TICKETS: usize = 1 << 16;
/// A message is sent only while the unread ones cost less than this.
pub(super) const MESSAGE_WINDOW: usize = 1 << 20;
/// The reason with which a listener rejects a rail whose session has ended.
pub(super) const NO_SESSION: &str = "the peer has closed or restarted";

/// What a message counts against [`MESSAGE_WINDOW`].
pub(super) fn cost(message: &[u8]) -> usize {
    message.len() + 64
}

pub(super) fn violation(what: impl Display) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("the peer broke the protocol of rails: {what}"))
}

/// Takes a field off the front.
pub(super) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

pub(super) fn take_u64(bytes: &mut &[u8]) -> Option<u64> {
    take(bytes).map(u64::from_be_bytes)
}

/// The private data of every connection. On a first connection its fields are 0, and a server repeats the client's.
#[derive(Clone, Copy, Default)]
pub(super) struct Hello {
    pub(super) session: u64,
    pub(super) rail: u64,
    /// The client's NIC and the server's, each by its place in its end's greeting.
    pub(super) nics: [u8; 2],
}

impl Hello {
    pub(super) fn encode(&self) -> Vec<u8> {
        let Self { session, rail, nics } = *self;
        [&MAGIC[..], &VERSION.to_be_bytes(), &session.to_be_bytes(), &rail.to_be_bytes(), &nics].concat()
    }

    pub(super) fn decode(mut bytes: &[u8]) -> Result<Self> {
        let bytes = &mut bytes;
        let foreign =
            || Error::from_static(ErrorKind::Protocol, "only one end speaks the rails of rdma-async");
        let version = take(bytes).filter(|&magic| magic == MAGIC).and_then(|_| take(bytes));
        let version = u16::from_be_bytes(version.ok_or_else(foreign)?);
        if version != VERSION {
            let message =
                format_args!("one end speaks version {version} of rails, and the other version {VERSION}");
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        let mut rest =
            || Some(Self { session: take_u64(bytes)?, rail: take_u64(bytes)?, nics: take(bytes)? });
        rest().ok_or_else(foreign)
    }
}

/// The one message that each end sends on the first connection.
pub(super) struct Greeting {
    pub(super) incarnation: u64,
    /// The server chooses it, and the client's is 0.
    pub(super) session: u64,
    /// An address of each NIC. The server's have the ports on which it accepts rails.
    pub(super) nics: Vec<SocketAddr>,
}

impl Greeting {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = [self.incarnation.to_be_bytes(), self.session.to_be_bytes()].concat();
        for nic in &self.nics {
            bytes.extend(Gid::from(nic.ip()).0);
            bytes.extend(nic.port().to_be_bytes());
        }
        bytes
    }

    pub(super) fn decode(mut bytes: &[u8]) -> Result<Self> {
        let bytes = &mut bytes;
        let mut parse = || {
            let mut greeting =
                Self { incarnation: take_u64(bytes)?, session: take_u64(bytes)?, nics: Vec::new() };
            while !bytes.is_empty() {
                let ip = Ipv6Addr::from(take::<16>(bytes)?).to_canonical();
                greeting.nics.push((ip, u16::from_be_bytes(take(bytes)?)).into());
            }
            Some(greeting)
        };
        let greeting = parse().ok_or_else(|| violation("its greeting is cut short"))?;
        match greeting.nics.len() {
            1..=MOST_NICS => Ok(greeting),
            count => Err(violation(format_args!("it has {count} NICs, and not 1 to {MOST_NICS}"))),
        }
    }
}

/// The start of each SEND on a rail. Bytes of the control stream follow it.
pub(super) struct Frame {
    pub(super) wants_answer: bool,
    /// How many of the peer's frames on this rail it answers.
    pub(super) answers: u8,
    /// How much of the peer's stream has been received.
    pub(super) received: u64,
    /// Where its own bytes start in our stream.
    pub(super) offset: u64,
}

impl Frame {
    pub(super) const LEN: usize = 18;

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.extend([self.wants_answer.into(), self.answers]);
        out.extend(self.received.to_be_bytes());
        out.extend(self.offset.to_be_bytes());
    }

    pub(super) fn decode(bytes: &mut &[u8]) -> Option<Self> {
        let [wants_answer, answers] = take(bytes)?;
        Some(Self {
            wants_answer: wants_answer != 0,
            answers,
            received: take_u64(bytes)?,
            offset: take_u64(bytes)?,
        })
    }
}

/// What a record of the control stream says. Each has a number and a payload, which mean nothing unless they are named here.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// The payload is for `recv`.
    Message,
    /// Messages of this cost have been read.
    Read,
    /// A transfer with this ticket is expected. Exactly one `Done` or `Stopped` answers that.
    Expect,
    /// The transfer with this ticket is no longer wanted.
    Cancel,
    /// Asks for a `Cancel`, for a transfer that has failed before the `Expect` of its ticket came.
    Abandon,
    /// All of the transfer with this ticket has moved. The payload is its notice.
    Done,
    /// Nothing more of the transfer with this ticket moves.
    Stopped,
    /// Asks that the rail with this number be fenced.
    Fence,
    /// The rail with this number has been fenced.
    Fenced,
    /// Asks whether the payload is the keys of live memory.
    Check,
    /// Answers a `Check` with 1 for yes.
    Verdict,
    Close,
}

pub(super) struct Record {
    pub(super) kind: Kind,
    pub(super) number: u64,
    pub(super) payload: Vec<u8>,
}

impl Record {
    pub(super) fn encode(kind: Kind, number: u64, payload: &[u8], out: &mut impl for<'a> Extend<&'a u8>) {
        out.extend(&[kind as u8]);
        out.extend(&number.to_be_bytes());
        out.extend(&(payload.len() as u32).to_be_bytes());
        out.extend(payload);
    }

    /// Takes a record off the front, if all of it is there.
    pub(super) fn decode(bytes: &mut &[u8]) -> Result<Option<Self>> {
        use Kind::*;
        const KINDS: [Kind; 12] =
            [Message, Read, Expect, Cancel, Abandon, Done, Stopped, Fence, Fenced, Check, Verdict, Close];
        let mut rest = *bytes;
        let (Some([code]), Some(number), Some(len)) = (take(&mut rest), take_u64(&mut rest), take(&mut rest))
        else {
            return Ok(None);
        };
        let kind =
            *KINDS.get(usize::from(code)).ok_or_else(|| violation("a record is of an unknown kind"))?;
        let len = u32::from_be_bytes(len) as usize;
        let limit = match kind {
            Message | Check => LONGEST_MESSAGE,
            Done => LONGEST_NOTICE,
            _ => 0,
        };
        if len > limit {
            return Err(violation(format_args!(
                "a {kind:?} record has {len} bytes, but the limit is {limit}"
            )));
        }
        let Some(payload) = rest.split_off(..len) else { return Ok(None) };
        *bytes = rest;
        Ok(Some(Self { kind, number, payload: payload.into() }))
    }
}
