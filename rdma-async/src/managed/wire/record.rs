//! The records that frames are made of.

use rdma_core_safe::{Access, RemoteRegion, Result};

use super::reader::{Reader, violation};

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

/// What a window of flow control counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Window {
    Messages,
    Notices,
    /// The bytes of messages that are not small.
    LongBytes,
    StreamBytes,
}

impl Window {
    pub(crate) const ALL: [Self; 4] = [Self::Messages, Self::Notices, Self::LongBytes, Self::StreamBytes];
}

/// `docs/wire-format.md` says what each means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    Message(&'a [u8]),
    Start(u32),
    Part(&'a [u8]),
    Direct(u32),
    Abort,
    Bytes(&'a [u8]),
    Immediate(u32),
    Notice(u32),
    Credit { count: u16, len: u32 },
    Freed(Window, u32),
    Shrink,
    Ping,
    Pong(u32),
    Finish,
    Close(u32),
    Lend { request: u16, grant: Grant },
    Request { request: u16, access: Access, align_log2: u8, len: u64 },
    Renew { request: u16, lease: u32 },
    Renewed { request: u16 },
    Refuse { request: u16, reason: Refusal },
    Release { lease: u32, handed_back: bool },
    Recall(u32),
    Stopped(u32),
    Pad(&'a [u8]),
}

/// Writes `kind` and then `fields` to the start of `out`, and returns their length.
#[cfg_attr(not(debug_assertions), inline(always))]
fn write<const N: usize>(out: &mut [u8], kind: u8, fields: [&[u8]; N]) -> usize {
    out[0] = kind;
    let mut end = 1;
    for field in fields {
        out[end..][..field.len()].copy_from_slice(field);
        end += field.len();
    }
    end
}

#[inline]
fn write_payload(out: &mut [u8], kind: u8, payload: &[u8]) -> usize {
    write(out, kind, [&(payload.len() as u32).to_be_bytes(), payload])
}

impl<'a> Record<'a> {
    /// The length of a kind and one number, which is what stands before a payload.
    pub(crate) const HEAD_LEN: usize = 5;

    /// The length of Lend, which no other record exceeds but by its payload.
    pub(crate) const LONGEST_FIXED: usize = 36;

    /// Writes it to the start of `out`, which must have room, and returns its length.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn encode(&self, out: &mut [u8]) -> usize {
        match *self {
            Self::Message(payload) => write_payload(out, 1, payload),
            Self::Start(len) => write(out, 2, [&len.to_be_bytes()]),
            Self::Part(payload) => write_payload(out, 3, payload),
            Self::Direct(len) => write(out, 4, [&len.to_be_bytes()]),
            Self::Abort => write(out, 5, []),
            Self::Bytes(payload) => write_payload(out, 6, payload),
            Self::Immediate(value) => write(out, 7, [&value.to_be_bytes()]),
            Self::Notice(value) => write(out, 8, [&value.to_be_bytes()]),
            Self::Credit { count, len } => write(out, 9, [&count.to_be_bytes(), &len.to_be_bytes()]),
            Self::Freed(window, amount) => write(out, 10, [&[window as u8], &amount.to_be_bytes()]),
            Self::Shrink => write(out, 11, []),
            Self::Ping => write(out, 12, []),
            Self::Pong(sends) => write(out, 13, [&sends.to_be_bytes()]),
            Self::Finish => write(out, 14, []),
            Self::Close(sends) => write(out, 15, [&sends.to_be_bytes()]),
            Self::Lend { request, grant: Grant { lease, access, term_millis, region } } => {
                let rights = [access.bits() as u8];
                let term = term_millis.to_be_bytes();
                write(
                    out,
                    16,
                    [&request.to_be_bytes(), &lease.to_be_bytes(), &rights, &term, &region.to_bytes()],
                )
            }
            Self::Request { request, access, align_log2, len } => write(
                out,
                17,
                [&request.to_be_bytes(), &[access.bits() as u8, align_log2], &len.to_be_bytes()],
            ),
            Self::Renew { request, lease } => write(out, 18, [&request.to_be_bytes(), &lease.to_be_bytes()]),
            Self::Renewed { request } => write(out, 19, [&request.to_be_bytes()]),
            Self::Refuse { request, reason } => write(out, 20, [&request.to_be_bytes(), &[reason as u8]]),
            Self::Release { lease, handed_back } => {
                write(out, 21, [&lease.to_be_bytes(), &[handed_back.into()]])
            }
            Self::Recall(lease) => write(out, 22, [&lease.to_be_bytes()]),
            Self::Stopped(lease) => write(out, 23, [&lease.to_be_bytes()]),
            Self::Pad(filler) => write_payload(out, 24, filler),
        }
    }

    /// Takes one record from the start of `bytes`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn decode(bytes: &mut &'a [u8]) -> Result<Self> {
        use Refusal::{Bytes, Expired, Leases, Memory, Rights};
        let mut reader = Reader(bytes);
        let record = match reader.u8()? {
            1 => Self::Message(reader.payload()?),
            2 => Self::Start(reader.u32()?),
            3 => Self::Part(reader.payload()?),
            4 => Self::Direct(reader.u32()?),
            5 => Self::Abort,
            6 => Self::Bytes(reader.payload()?),
            7 => Self::Immediate(reader.u32()?),
            8 => Self::Notice(reader.u32()?),
            9 => Self::Credit { count: reader.u16()?, len: reader.u32()? },
            10 => Self::Freed(reader.choice("window", 0, &Window::ALL)?, reader.u32()?),
            11 => Self::Shrink,
            12 => Self::Ping,
            13 => Self::Pong(reader.u32()?),
            14 => Self::Finish,
            15 => Self::Close(reader.u32()?),
            16 => Self::Lend {
                request: reader.u16()?,
                grant: Grant {
                    lease: reader.u32()?,
                    access: reader.access()?,
                    term_millis: reader.u64()?,
                    region: reader.region()?,
                },
            },
            17 => Self::Request {
                request: reader.request()?,
                access: reader.access()?,
                align_log2: reader.u8()?,
                len: reader.u64()?,
            },
            18 => Self::Renew { request: reader.request()?, lease: reader.u32()? },
            19 => Self::Renewed { request: reader.u16()? },
            20 => Self::Refuse {
                request: reader.u16()?,
                reason: reader.choice("reason", 1, &[Rights, Bytes, Leases, Memory, Expired])?,
            },
            21 => {
                Self::Release { lease: reader.u32()?, handed_back: reader.choice("flag", 0, &[false, true])? }
            }
            22 => Self::Recall(reader.u32()?),
            23 => Self::Stopped(reader.u32()?),
            24 => Self::Pad(reader.payload()?),
            kind => return Err(violation(format_args!("a record has the unknown kind {kind:#04x}"))),
        };
        *bytes = reader.0;
        Ok(record)
    }
}
