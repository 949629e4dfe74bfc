//! Frames: one in each SEND.

use rdma_core_safe::{Access, RemoteRegion, Result};

use super::credits::Class;
use super::reader::{Reader, violation};

pub(crate) const HEADER_LEN: usize = 8;

/// The longest frame, not counting a message's payload.
pub(crate) const LONGEST_FIXED: usize = 48;

/// A lease, as its owner describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) lease: u32,
    pub(crate) access: Access,
    pub(crate) term_millis: u64,
    pub(crate) region: RemoteRegion,
}

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Rights = 1,
    Bytes = 2,
    Leases = 3,
    Memory = 4,
    Expired = 5,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// The payload follows the header.
    Message,
    /// A message for the receiver to READ.
    Large(RemoteRegion),
    Credits,
    /// So many more large messages have been read.
    Fetched(u32),
    /// No more messages will follow.
    Finish,
    Ping,
    Pong,
    /// `request` is 0 unless this answers one.
    Lend {
        request: u16,
        grant: Grant,
    },
    Request {
        request: u16,
        access: Access,
        align_log2: u8,
        len: u64,
    },
    Renew {
        request: u16,
        lease: u32,
    },
    Renewed {
        request: u16,
    },
    Refuse {
        request: u16,
        reason: Refusal,
    },
    Release {
        lease: u32,
        handed_back: bool,
    },
    Revoked {
        lease: u32,
    },
    /// As `Finish`; and its sender wants nothing more, and will disconnect.
    Close,

    // The rest belong to the bulk extension.
    /// A message of this length, whose body follows those of earlier ones.
    Start(u32),
    /// The payload is the next part of a body.
    Part,
    /// The next part of a body, for the receiver to READ.
    Piece(RemoteRegion),
    /// The message whose body would come next is withdrawn.
    Abort,
    /// The payload is bytes of a stream.
    Bytes,
    /// So many more bytes have been consumed by the program, and read from pieces.
    Progress {
        consumed: u32,
        read: u32,
    },
    /// The immediate of the next message, on a device that carries none.
    Immediate(u32),
    /// The immediate of a WRITE that has been sent, on a device that carries none.
    Notice(u32),
}

impl Frame {
    /// The credit that it costs.
    #[inline]
    pub(crate) fn class(&self) -> Option<Class> {
        match self {
            Self::Message | Self::Large(_) | Self::Start(_) => Some(Class::Message),
            Self::Credits => None,
            _ => Some(Class::Control),
        }
    }

    /// Writes the frame, which returns `credits`, and gives its length. `out` must be long enough.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn encode(&self, credits: [u16; 3], out: &mut [u8]) -> usize {
        let mut len = HEADER_LEN;
        let mut put = |kind: u8, fields: &[&[u8]]| {
            for field in fields {
                out[len..][..field.len()].copy_from_slice(field);
                len += field.len();
            }
            kind
        };
        let kind = match *self {
            Self::Message => 1,
            Self::Large(region) => put(2, &[&region.to_bytes()]),
            Self::Credits => 3,
            Self::Fetched(count) => put(4, &[&count.to_be_bytes()]),
            Self::Finish => 5,
            Self::Ping => 6,
            Self::Pong => 7,
            Self::Lend { request, grant: Grant { lease, access, term_millis, region } } => put(
                8,
                &[
                    &request.to_be_bytes(),
                    &lease.to_be_bytes(),
                    &[access.bits() as u8],
                    &term_millis.to_be_bytes(),
                    &region.to_bytes(),
                ],
            ),
            Self::Request { request, access, align_log2, len } => {
                put(9, &[&request.to_be_bytes(), &[access.bits() as u8, align_log2], &len.to_be_bytes()])
            }
            Self::Renew { request, lease } => put(10, &[&request.to_be_bytes(), &lease.to_be_bytes()]),
            Self::Renewed { request } => put(11, &[&request.to_be_bytes()]),
            Self::Refuse { request, reason } => put(12, &[&request.to_be_bytes(), &[reason as u8]]),
            Self::Release { lease, handed_back } => put(13, &[&lease.to_be_bytes(), &[handed_back.into()]]),
            Self::Revoked { lease } => put(14, &[&lease.to_be_bytes()]),
            Self::Close => 15,
            Self::Start(len) => put(16, &[&len.to_be_bytes()]),
            Self::Part => 17,
            Self::Piece(region) => put(18, &[&region.to_bytes()]),
            Self::Abort => 19,
            Self::Bytes => 20,
            Self::Progress { consumed, read } => put(21, &[&consumed.to_be_bytes(), &read.to_be_bytes()]),
            Self::Immediate(value) => put(22, &[&value.to_be_bytes()]),
            Self::Notice(value) => put(23, &[&value.to_be_bytes()]),
        };
        let [messages, notices, controls] = credits.map(u64::from);
        let header = u64::from(kind) << 56 | messages << 32 | notices << 16 | controls;
        out[..HEADER_LEN].copy_from_slice(&header.to_be_bytes());
        len
    }

    /// Reads a frame, and the credits that it returns. `bulk` says whether both ends speak that extension.
    #[inline]
    pub(crate) fn decode(bytes: &[u8], bulk: bool) -> Result<(Self, [u16; 3])> {
        let mut reader = Reader(bytes);
        let header = u64::from_be_bytes(reader.bytes()?);
        let credits = [(header >> 32) as u16, (header >> 16) as u16, header as u16];
        match (header >> 48) as u16 {
            0x0100 => Ok((Self::Message, credits)),
            0x1100 if bulk => Ok((Self::Part, credits)),
            0x1400 if bulk => Ok((Self::Bytes, credits)),
            kind => Ok((Self::decode_fixed(kind, reader, bulk)?, credits)),
        }
    }

    /// `kind` is the kind's byte, then a byte that must be 0.
    fn decode_fixed(kind: u16, mut reader: Reader<'_>, bulk: bool) -> Result<Self> {
        let frame = match kind.to_be_bytes() {
            [2, 0] if !bulk => Self::Large(reader.region()?),
            [3, 0] => Self::Credits,
            [4, 0] => Self::Fetched(reader.u32()?),
            [5, 0] => Self::Finish,
            [6, 0] => Self::Ping,
            [7, 0] => Self::Pong,
            [8, 0] => Self::Lend {
                request: reader.u16()?,
                grant: Grant {
                    lease: reader.u32()?,
                    access: reader.access()?,
                    term_millis: reader.u64()?,
                    region: reader.region()?,
                },
            },
            [9, 0] => Self::Request {
                request: reader.u16()?,
                access: reader.access()?,
                align_log2: reader.u8()?,
                len: reader.u64()?,
            },
            [10, 0] => Self::Renew { request: reader.u16()?, lease: reader.u32()? },
            [11, 0] => Self::Renewed { request: reader.u16()? },
            [12, 0] => {
                let (request, code) = (reader.u16()?, reader.u8()?);
                let reasons =
                    [Refusal::Rights, Refusal::Bytes, Refusal::Leases, Refusal::Memory, Refusal::Expired];
                let reason = reasons.into_iter().find(|&reason| reason as u8 == code);
                Self::Refuse {
                    request,
                    reason: reason.ok_or_else(|| violation("a refusal has an unknown reason"))?,
                }
            }
            [13, 0] => match (reader.u32()?, reader.u8()?) {
                (lease, flag @ (0 | 1)) => Self::Release { lease, handed_back: flag == 1 },
                _ => return Err(violation("a release has an unknown flag")),
            },
            [14, 0] => Self::Revoked { lease: reader.u32()? },
            [15, 0] => Self::Close,
            [16, 0] if bulk => Self::Start(reader.u32()?),
            [18, 0] if bulk => Self::Piece(reader.region()?),
            [19, 0] if bulk => Self::Abort,
            [21, 0] if bulk => Self::Progress { consumed: reader.u32()?, read: reader.u32()? },
            [22, 0] if bulk => Self::Immediate(reader.u32()?),
            [23, 0] if bulk => Self::Notice(reader.u32()?),
            _ => return Err(violation(format_args!("a frame starts with the unknown kind {kind:#06x}"))),
        };
        if reader.0.is_empty() { Ok(frame) } else { Err(violation("a frame is too long")) }
    }
}
