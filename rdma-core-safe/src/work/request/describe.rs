//! Checking a request, and putting it in the device's terms.

use std::{hint, ptr};

use super::{Data, MISMATCHED, Request, UNADDRESSED, Verb, extended};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Header, Region};
use crate::status::Operation;
use crate::sys::{self, ibv_send_flags as flag};
use crate::work::segments::{Limits, Segments};

/// A request's local memory, whoever owns it.
enum Source<'a> {
    Buffer(&'a Header),
    Bytes(&'a [u8]),
    Span(&'a Region, usize, usize),
}

impl<T> Request<'_, T> {
    /// Checks the request, and sets each field of `raw` that its verb reads, but for the id and the link.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn describe(
        &self,
        limits: &Limits,
        raw: &mut sys::ibv_send_wr,
        segments: &mut Segments,
    ) -> Result<()> {
        let Verb { opcode, flags, word, remote, operands } = self.verb;
        if opcode >= UNADDRESSED || self.transport != limits.transport {
            return Err(refusal_of(opcode));
        }
        let datagram = u32::from(self.transport) == sys::ibv_qp_type::IBV_QPT_UD;
        let mut may_inline = matches!(self.operation, Operation::Send | Operation::Write);
        let buffer = match &self.data {
            Data::Owned(buffer) => Source::Buffer(buffer.header()),
            Data::Shared(buffer) => Source::Buffer(buffer.header()),
            Data::Borrowed(bytes) => Source::Bytes(bytes),
            Data::Span(region, offset, len) => Source::Span(region, *offset, *len),
        };
        // These two are neighbours, so setting them together takes one store.
        (raw.num_sge, raw.opcode) = (1, opcode);
        let len = match buffer {
            Source::Span(region, offset, len) => {
                limits.check_len(len)?;
                segments[0] =
                    region.segment(offset, len as u32, limits.domain, self.operation == Operation::Read)?;
                (raw.sg_list, raw.num_sge) = (segments.as_mut_ptr(), i32::from(len != 0));
                // The provider would copy it with the CPU.
                may_inline = false;
                len as u64
            }
            Source::Buffer(buffer) => match limits.ready(buffer, datagram) {
                Some(segment) => {
                    raw.sg_list = ptr::from_ref(segment).cast_mut();
                    segment.length.into()
                }
                None => describe_chain(buffer, self.operation, remote.len, limits, raw, segments)?,
            },
            Source::Bytes(bytes) if bytes.len() > limits.inline as usize => {
                return Err(Error::limit(
                    &"the inline payload's length",
                    bytes.len() as u64,
                    limits.inline.into(),
                ));
            }
            Source::Bytes(bytes) => {
                limits.check_len(bytes.len())?;
                let addr = bytes.as_ptr().expose_provenance() as u64;
                segments[0] = sys::ibv_sge { addr, length: bytes.len() as u32, lkey: 0 };
                (raw.sg_list, raw.num_sge) = (segments.as_mut_ptr(), i32::from(!bytes.is_empty()));
                bytes.len() as u64
            }
        };

        match self.operation {
            Operation::Write | Operation::Read => {
                (raw.wr.rdma.remote_addr, raw.wr.rdma.rkey) = (remote.address, remote.key.0);
            }
            Operation::CompareAndSwap | Operation::FetchAndAdd => {
                if !limits.atomics {
                    return Err(Error::from_static(
                        ErrorKind::Unsupported,
                        "atomics are unsupported by this device",
                    ));
                }
                if len != 8 || !remote.address.is_multiple_of(8) {
                    return Err(Error::invalid(
                        "an atomic needs 8 selected bytes, and a remote address aligned to 8",
                    ));
                }
                let [compare_add, swap] = operands;
                raw.wr.atomic =
                    sys::atomic_t { remote_addr: remote.address, compare_add, swap, rkey: remote.key.0 };
            }
            // The queue pair's adapter picks these out by their opcodes, and finds their operands here.
            Operation::AtomicWrite | Operation::Flush => {
                extended::check(self.operation, limits, remote.address, remote.len)?;
                let [compare_add, swap] = operands;
                raw.wr.atomic =
                    sys::atomic_t { remote_addr: remote.address, compare_add, swap, rkey: remote.key.0 };
            }
            _ => {}
        }
        if self.operation != Operation::Send && len > remote.len {
            return Err(Error::limit(&"the length to access in the remote region", len, remote.len));
        }
        if datagram && let Some(destination) = &self.destination {
            if destination.domain().id() != limits.domain {
                return Err(Error::invalid("cannot send to a destination from another protection domain"));
            }
            raw.wr.ud = destination.to_raw();
        }
        // A borrowed payload is always inline, so the device never keeps its address.
        raw.send_flags = if may_inline { flags | flag::IBV_SEND_INLINE.0 } else { flags };
        // Some versions of irdma take inline data from the first segment only.
        if may_inline && (len as u32 > limits.inline || raw.num_sge > 1) {
            // Small requests are the ones whose cost shows.
            hint::cold_path();
            raw.send_flags = flags;
        }
        if let Some(word) = word {
            if u32::from(limits.lacking_opcodes).wrapping_shr(opcode) & 1 != 0 {
                return Err(lack_of(self.operation));
            }
            raw.imm_data_invalidated_rkey_union.imm_data = word;
        }
        Ok(())
    }
}

#[cold]
fn refusal_of(opcode: u32) -> Error {
    match opcode {
        UNADDRESSED => Error::from_static(
            ErrorKind::AddressNotAvailable,
            "cannot send a datagram: its source address is gone, or no longer reaches the peer; restore it",
        ),
        MISMATCHED => Error::invalid(
            "cannot post it: only a SEND or WRITE takes an immediate, and only a plain SEND invalidates",
        ),
        _ => Error::invalid("cannot post a request of another transport than the queue pair's"),
    }
}

#[cold]
fn lack_of(operation: Operation) -> Error {
    let message = match operation {
        Operation::Invalidate => "cannot invalidate a key: memory windows are unsupported by this device",
        _ => "immediates are unsupported on iWARP; put the value in a SEND, or use a managed connection",
    };
    Error::from_static(ErrorKind::Unsupported, message)
}

/// Lists the segments of a buffer that is not [ready](Limits::ready), and returns their length.
#[cold]
fn describe_chain(
    first: &Header,
    operation: Operation,
    remote_len: u64,
    limits: &Limits,
    raw: &mut sys::ibv_send_wr,
    segments: &mut Segments,
) -> Result<u64> {
    let most = match operation {
        Operation::Read => limits.read_segments,
        Operation::CompareAndSwap | Operation::FetchAndAdd => 1,
        _ => limits.segments,
    };
    let (count, len) = limits.gather(first, false, most, segments)?;
    if operation == Operation::Read && len == 0 && remote_len != 0 && first.segment(true).1 != 0 {
        return Err(Error::invalid(
            "cannot READ into a buffer with nothing selected; take it from `zeroed`, or `select` the bytes to fill",
        ));
    }
    (raw.sg_list, raw.num_sge) = (segments.as_mut_ptr(), count as i32);
    Ok(len as u64)
}
