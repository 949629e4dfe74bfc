//! Asking about a request and changing it where it stands, as a layer does that keeps requests until they can be posted.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ptr;

use super::{Data, MISMATCHED, Request, UNADDRESSED};
use crate::address::Destination;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Leftover, RemoteKey, RemoteRegion, SharedBuffer, Span};
use crate::raw::with_immediate;
use crate::status::Operation;
use crate::sys::{ibv_send_flags as flag, ibv_wr_opcode as opcode};

/// Stands for a transport that is checked at run time.
#[derive(Clone, Copy, Debug)]
pub enum Erased {}

impl<'a, T> Request<'a, T> {
    /// Takes the transport out of its type, so that requests of all transports can wait in one line. A queue pair of
    /// another transport refuses it.
    #[inline]
    pub(crate) fn erase_transport(self) -> Request<'a, Erased> {
        let Self { data, destination, operation, verb, transport, .. } = self;
        Request { data, destination, operation, verb, transport, marker: PhantomData }
    }

    #[inline]
    pub(crate) fn is_fenced(&self) -> bool {
        self.verb.flags & flag::IBV_SEND_FENCE.0 != 0
    }

    pub(crate) fn set_destination(&mut self, destination: Destination) {
        self.destination = Some(destination);
    }

    #[inline]
    pub(crate) fn set_fenced(&mut self) {
        self.verb.flags |= flag::IBV_SEND_FENCE.0;
    }

    #[inline]
    pub(crate) fn set_unsignalled(&mut self) {
        self.verb.flags &= !flag::IBV_SEND_SIGNALED.0;
    }

    #[inline]
    pub(crate) fn set_solicited(&mut self) {
        self.verb.flags |= flag::IBV_SEND_SOLICITED.0;
    }

    #[inline]
    pub(crate) fn set_immediate(&mut self, value: u32) {
        self.verb.opcode = match self.verb.opcode {
            UNADDRESSED => UNADDRESSED,
            opcode => with_immediate(opcode).unwrap_or(MISMATCHED),
        };
        self.verb.word = Some(value.to_be());
    }

    pub(crate) fn set_invalidating(&mut self, key: RemoteKey) {
        let is_plain = self.verb.opcode == opcode::IBV_WR_SEND;
        self.verb.opcode = if is_plain { opcode::IBV_WR_SEND_WITH_INV } else { MISMATCHED };
        self.verb.word = Some(key.0);
    }

    /// The peer's memory, for a WRITE, READ, atomic or flush.
    pub(crate) fn remote(&self) -> Option<RemoteRegion> {
        (!matches!(self.operation, Operation::Send | Operation::Invalidate)).then_some(self.verb.remote)
    }

    /// Its payload if that is borrowed, and otherwise nothing.
    #[inline]
    pub(crate) fn borrowed(&self) -> &'a [u8] {
        match self.data {
            Data::Borrowed(bytes) => bytes,
            _ => &[],
        }
    }

    /// Moves all that it has to a request that borrows nothing, but for borrowed bytes, which that request lacks.
    #[inline]
    pub(crate) fn take_owned(&mut self) -> Request<'static, T> {
        let data = match self.take_data() {
            Data::Owned(buffer) => Data::Owned(buffer),
            Data::Shared(buffer) => Data::Shared(buffer),
            Data::Borrowed(_) => Data::Borrowed(&[]),
            Data::Span(region, offset, len) => Data::Span(Cow::Owned(region.into_owned()), offset, len),
        };
        let Self { operation, verb, transport, .. } = *self;
        Request {
            data,
            destination: self.destination.take(),
            operation,
            verb,
            transport,
            marker: PhantomData,
        }
    }

    /// Its buffer, whether its own or shared.
    #[inline]
    pub(crate) fn buffer(&self) -> Option<&Buffer> {
        match &self.data {
            Data::Owned(buffer) => Some(buffer),
            Data::Shared(shared) => Some(shared),
            _ => None,
        }
    }

    pub(crate) fn shared(&self) -> Option<&SharedBuffer> {
        if let Data::Shared(shared) = &self.data { Some(shared) } else { None }
    }

    #[inline]
    pub(crate) fn span(&self) -> Option<Span<'_>> {
        let &Data::Span(ref region, offset, len) = &self.data else { return None };
        Some(Span { region, offset, len })
    }

    /// The immediate of a SEND or WRITE. It fails for a request with an option that means anything else.
    #[inline]
    pub(crate) fn plain_immediate(&self) -> Result<Option<u32>> {
        if matches!(self.verb.opcode, MISMATCHED | opcode::IBV_WR_SEND_WITH_INV) {
            return Err(Error::invalid(
                "only a SEND or WRITE takes an immediate, and only a raw connection invalidates",
            ));
        }
        Ok(self.verb.word.map(u32::from_be))
    }

    /// Makes `buffer` its local memory, and returns the buffer that it owned.
    #[inline]
    pub(crate) fn replace_buffer(&mut self, buffer: Buffer) -> Option<Buffer> {
        let old = self.take_buffer();
        self.data = Data::Owned(buffer);
        old
    }

    /// Gives it borrowed bytes as its payload.
    #[inline]
    pub(crate) fn with_bytes(self, bytes: &[u8]) -> Request<'_, T> {
        self.with_data(Data::Borrowed(bytes))
    }

    /// Takes the buffer that it owns, if it does.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn take_buffer(&mut self) -> Option<Buffer> {
        let Data::Owned(buffer) = &self.data else { return None };
        // SAFETY: the original is overwritten at once, without being dropped. Moving all of the data would cost much more.
        unsafe {
            let buffer = ptr::read(buffer);
            ptr::write(&mut self.data, Data::Borrowed(&[]));
            Some(buffer)
        }
    }

    /// Whether its payload is anything but borrowed bytes.
    #[inline]
    pub(crate) fn holds_memory(&self) -> bool {
        !matches!(self.data, Data::Borrowed(_))
    }

    #[inline]
    pub(crate) fn take_data(&mut self) -> Data<'a> {
        std::mem::replace(&mut self.data, Data::Borrowed(&[]))
    }

    #[inline]
    pub(super) fn with_data<'b>(self, data: Data<'b>) -> Request<'b, T> {
        let Self { destination, operation, verb, transport, .. } = self;
        Request { data, destination, operation, verb, transport, marker: PhantomData }
    }

    /// As [`into_buffer`](Self::into_buffer), but what else it was the last to hold is left over, as by
    /// [`Buffer::recycle`].
    pub(crate) fn recycle(self) -> (Option<Buffer>, Option<Leftover>) {
        let (buffer, memory) = match self.data {
            Data::Owned(buffer) => (Some(buffer), None),
            Data::Shared(shared) => (None, shared.recycle()),
            Data::Span(Cow::Owned(region), ..) => (None, region.recycle()),
            _ => (None, None),
        };
        let rest = (memory, self.destination.and_then(Destination::recycle));
        (buffer, (rest.0.is_some() || rest.1.is_some()).then(|| Leftover::new(rest)))
    }
}
