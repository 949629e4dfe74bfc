//! Checking a request, and putting it in the device's terms.

use std::ptr;

use super::{Data, MISMATCHED, Request, UNADDRESSED, Verb, extended};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Header, RemoteRegion};
use crate::status::Operation;
use crate::sys::{self, ibv_send_flags as flag};
use crate::work::segments::{Limits, Segments};

impl<T> Request<'_, T> {
    /// Checks the request, and sets each field of `raw` that its verb reads, but for the id and the link. Returns its length.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn describe(
        &self,
        limits: &Limits,
        raw: &mut sys::ibv_send_wr,
        segments: &mut Segments,
    ) -> Result<usize> {
        // The device never keeps the address of borrowed bytes, since it copies those during the post.
        if let Data::Borrowed(bytes) = self.data {
            let most = if self.may_be_inline() { limits.inline } else { 0 };
            if bytes.len() > most as usize {
                return Err(Error::limit(&"the inline payload's length", bytes.len() as u64, most.into()));
            }
        }
        self.check(limits, raw, segments)
    }

    #[inline]
    fn may_be_inline(&self) -> bool {
        matches!(self.operation, Operation::Send | Operation::Write)
    }

    /// As `describe`, but takes borrowed bytes for a buffer. So what it leaves in `raw` must not be posted.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn check(
        &self,
        limits: &Limits,
        raw: &mut sys::ibv_send_wr,
        segments: &mut Segments,
    ) -> Result<usize> {
        let Verb { opcode, flags, word, remote, operands } = &self.verb;
        let opcode = *opcode;
        if opcode >= UNADDRESSED || self.transport != limits.transport {
            return Err(refusal_of(opcode));
        }
        raw.opcode = opcode;
        raw.num_sge = 1;
        // Whether the device may be told to copy it during the post.
        let mut is_copyable = true;
        let len = match &self.data {
            Data::Owned(buffer) => {
                self.describe_buffer(buffer.header(), limits, raw, segments, &mut is_copyable)?
            }
            Data::Shared(buffer) => {
                self.describe_buffer(buffer.header(), limits, raw, segments, &mut is_copyable)?
            }
            &Data::Span(ref region, offset, len) => {
                limits.check_len(len)?;
                segments[0] =
                    region.segment(offset, len as u32, limits.domain, self.operation == Operation::Read)?;
                raw.sg_list = segments.as_mut_ptr();
                raw.num_sge = i32::from(len != 0);
                // The provider would copy it with the CPU.
                is_copyable = false;
                len as u64
            }
            Data::Borrowed(bytes) => {
                limits.check_len(bytes.len())?;
                let addr = bytes.as_ptr().expose_provenance() as u64;
                segments[0] = sys::ibv_sge { addr, length: bytes.len() as u32, lkey: 0 };
                raw.sg_list = segments.as_mut_ptr();
                raw.num_sge = i32::from(!bytes.is_empty());
                bytes.len() as u64
            }
        };

        if matches!(self.operation, Operation::Write | Operation::Read) {
            remote.check_room(len)?;
            raw.wr.rdma.remote_addr = remote.address;
            raw.wr.rdma.rkey = remote.key.0;
        } else if self.operation != Operation::Send {
            describe_operands(self.operation, len, *remote, *operands, limits, raw)?;
        } else if self.is_datagram() {
            // A post takes the destination out of a request that it leaves in place.
            let Some(destination) = &self.destination else {
                return Err(Error::invalid("cannot send a datagram twice"));
            };
            if destination.domain().id() != limits.domain {
                return Err(Error::invalid("cannot send to a destination from another protection domain"));
            }
            raw.wr.ud = destination.to_raw();
        }
        let is_inline = is_copyable && self.may_be_inline() && len as u32 <= limits.inline;
        raw.send_flags = if is_inline { flags | flag::IBV_SEND_INLINE.0 } else { *flags };
        if let Some(word) = *word {
            if u32::from(limits.lacking_opcodes).wrapping_shr(opcode) & 1 != 0 {
                return Err(lack_of(self.operation));
            }
            raw.imm_data_invalidated_rkey_union.imm_data = word;
        }
        Ok(len as usize)
    }

    #[inline]
    fn is_datagram(&self) -> bool {
        u32::from(self.transport) == sys::ibv_qp_type::IBV_QPT_UD
    }

    /// Returns its length.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn describe_buffer(
        &self,
        buffer: &Header,
        limits: &Limits,
        raw: &mut sys::ibv_send_wr,
        segments: &mut Segments,
        is_copyable: &mut bool,
    ) -> Result<u64> {
        match limits.ready(buffer, self.is_datagram()) {
            Some(segment) => {
                raw.sg_list = ptr::from_ref(segment).cast_mut();
                Ok(segment.length.into())
            }
            None => {
                let len =
                    describe_chain(buffer, self.operation, self.verb.remote.len, limits, raw, segments)?;
                // Some versions of irdma take inline data from the first segment only.
                *is_copyable = raw.num_sge <= 1;
                Ok(len)
            }
        }
    }
}

/// Checks and describes an atomic, a flush or an invalidation, whose local memory has `len` bytes.
#[inline(never)]
fn describe_operands(
    operation: Operation,
    len: u64,
    remote: RemoteRegion,
    [compare_add, swap]: [u64; 2],
    limits: &Limits,
    raw: &mut sys::ibv_send_wr,
) -> Result<()> {
    match operation {
        Operation::CompareAndSwap | Operation::FetchAndAdd if !limits.atomics => {
            return Err(Error::from_static(ErrorKind::Unsupported, "atomics are unsupported by this device"));
        }
        Operation::CompareAndSwap | Operation::FetchAndAdd
            if len != 8 || !remote.address.is_multiple_of(8) =>
        {
            return Err(Error::invalid(
                "an atomic needs 8 selected bytes, and a remote address aligned to 8",
            ));
        }
        // `Poster` picks these out by their opcodes, and finds their operands where an atomic's are.
        Operation::AtomicWrite | Operation::Flush => {
            extended::check(operation, limits, remote.address, remote.len)?
        }
        _ => {}
    }
    raw.wr.atomic = sys::atomic_t { remote_addr: remote.address, compare_add, swap, rkey: remote.key.0 };
    remote.check_room(len)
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
    raw.sg_list = segments.as_mut_ptr();
    raw.num_sge = count as i32;
    Ok(len as u64)
}
