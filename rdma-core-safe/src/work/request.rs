//! Requests for a send queue.

use std::marker::PhantomData;
use std::{hint, ptr};

use super::segments::{Limits, Segments};
use crate::address::Destination;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, BufferPool, Header, RemoteKey, RemoteRegion, SharedBuffer};
use crate::raw::with_immediate;
use crate::status::Operation;
use crate::sys::{self, ibv_send_flags as flag, ibv_wr_opcode as opcode};
use crate::transport::{Connected, Rc, Transport, Ud};

/// The bytes of a SEND or WRITE. Make it with `into()`, from:
///
/// - a [`Buffer`] or a chain of them, which the completion gives back;
/// - a `&`[`SharedBuffer`], of which the queue keeps a clone;
/// - a `&[u8]` or `&str`, which is copied during the post and must fit the queue pair's inline limit.
#[derive(Debug)]
pub struct Payload<'a>(Data<'a>);

#[derive(Debug)]
enum Data<'a> {
    Owned(Buffer),
    Shared(SharedBuffer),
    Borrowed(&'a [u8]),
}

impl From<Buffer> for Payload<'_> {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self(Data::Owned(buffer))
    }
}

impl From<&SharedBuffer> for Payload<'_> {
    #[inline]
    fn from(buffer: &SharedBuffer) -> Self {
        Self(Data::Shared(buffer.clone()))
    }
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self(Data::Borrowed(bytes))
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Payload<'a> {
    #[inline]
    fn from(bytes: &'a [u8; N]) -> Self {
        Self(Data::Borrowed(bytes))
    }
}

impl<'a> From<&'a Vec<u8>> for Payload<'a> {
    #[inline]
    fn from(bytes: &'a Vec<u8>) -> Self {
        Self(Data::Borrowed(bytes))
    }
}

impl<'a> From<&'a str> for Payload<'a> {
    #[inline]
    fn from(text: &'a str) -> Self {
        Self(Data::Borrowed(text.as_bytes()))
    }
}

/// Stands for a request that was given an option that its verb lacks.
const MISMATCHED: u32 = u32::MAX;

/// A request for the send queue of a queue pair with transport `T`.
///
/// A verb that the transport lacks does not compile. Lengths and options are checked when it is
/// [posted](crate::QueuePair::post_send).
///
/// ```
/// # use rdma_core_safe::{transport::Rc, *};
/// # let context = Context::open()?;
/// # let domain = ProtectionDomain::new(&context)?;
/// # let (completions, pool) = (CompletionQueue::new(&context)?, BufferPool::new(&domain));
/// # let queue_pair = QueuePair::<Rc>::builder(&domain, &completions).build()?;
/// # let queue_pair = queue_pair.modify(Transition::reset_to_init(&context.default_port()?, Access::REMOTE))?;
/// # let itself = queue_pair.endpoint()?;
/// # let queue_pair = queue_pair.modify(Transition::init_to_rtr(&itself))?.modify(Transition::rtr_to_rts())?;
/// # let memory = Exposed::new(&domain, pool.zeroed(16)?, Access::REMOTE)?;
/// # let remote = memory.remote();
/// // Write a record and read it back, with one doorbell and one completion from the device.
/// let write = Request::write(b"a record", remote).unsignalled();
/// let read = Request::read(pool.zeroed(8)?, remote);
/// assert_eq!(queue_pair.post_send_batch([(write, 1), (read, 2)])?, 2);
///
/// let mut done = Vec::new();
/// while done.len() < 2 {
///     completions.wait(&mut done, None)?;
/// }
/// assert_eq!(&done.remove(1).into_result()?.unwrap()[..], b"a record");
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[doc(alias = "ibv_send_wr")]
#[must_use]
pub struct Request<'a, T> {
    data: Data<'a>,
    destination: Option<Destination>,
    pub(crate) operation: Operation,
    verb: Verb,
    transport: PhantomData<T>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Verb {
    opcode: u32,
    flags: u32,
    /// The immediate, in network byte order, or the key to invalidate.
    word: Option<u32>,
    remote: RemoteRegion,
    operands: [u64; 2],
}

impl<'a, T: Connected> Request<'a, T> {
    /// A SEND, which consumes one of the peer's receives.
    #[inline]
    pub fn send(payload: impl Into<Payload<'a>>) -> Self {
        Self::new(Operation::Send, opcode::IBV_WR_SEND, payload.into().0)
    }

    /// A WRITE to the start of `remote`, which must be long enough.
    #[inline]
    pub fn write(payload: impl Into<Payload<'a>>, remote: RemoteRegion) -> Self {
        Self::new(Operation::Write, opcode::IBV_WR_RDMA_WRITE, payload.into().0).at(remote, [0; 2])
    }

    /// Invalidates the key of a local type 2 window.
    pub fn invalidate(key: RemoteKey) -> Self {
        let mut request = Self::new(Operation::Invalidate, opcode::IBV_WR_LOCAL_INV, Data::Borrowed(&[]));
        request.verb.word = Some(key.0);
        request
    }
}

impl Request<'_, Rc> {
    /// A READ that fills the selected bytes of `buffer` from the start of `remote`. A buffer from
    /// [`with_capacity`](BufferPool::with_capacity) has none selected yet.
    ///
    /// After a failure, those bytes may hold anything.
    #[inline]
    pub fn read(buffer: Buffer, remote: RemoteRegion) -> Self {
        Self::new(Operation::Read, opcode::IBV_WR_RDMA_READ, Data::Owned(buffer)).at(remote, [0; 2])
    }

    /// Replaces the `u64` at the start of `remote` with `new` if it equals `expected`.
    ///
    /// `remote` must be aligned to 8 bytes. `old` must have 8 bytes selected, and receives the
    /// earlier value either way; read it with `u64::from_ne_bytes`.
    #[inline]
    pub fn compare_and_swap(old: Buffer, remote: RemoteRegion, expected: u64, new: u64) -> Self {
        Self::new(Operation::CompareAndSwap, opcode::IBV_WR_ATOMIC_CMP_AND_SWP, Data::Owned(old))
            .at(remote, [expected, new])
    }

    /// Adds to the `u64` at the start of `remote`, wrapping. Otherwise as
    /// [`compare_and_swap`](Self::compare_and_swap).
    #[inline]
    pub fn fetch_and_add(old: Buffer, remote: RemoteRegion, addend: u64) -> Self {
        Self::new(Operation::FetchAndAdd, opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, Data::Owned(old))
            .at(remote, [addend, 0])
    }

    /// Makes a plain SEND invalidate the key of one of the peer's type 2 windows.
    #[doc(alias = "IBV_WR_SEND_WITH_INV")]
    pub fn invalidating(mut self, key: RemoteKey) -> Self {
        let plain = self.verb.opcode == opcode::IBV_WR_SEND;
        self.verb.opcode = if plain { opcode::IBV_WR_SEND_WITH_INV } else { MISMATCHED };
        self.verb.word = Some(key.0);
        self
    }

    /// Starts only after all earlier READs and atomics have finished.
    #[inline]
    #[doc(alias = "IBV_SEND_FENCE")]
    pub fn fenced(mut self) -> Self {
        self.verb.flags |= flag::IBV_SEND_FENCE.0;
        self
    }
}

impl<'a> Request<'a, Ud> {
    /// A datagram of up to one MTU.
    #[inline]
    pub fn send_to(payload: impl Into<Payload<'a>>, destination: &Destination) -> Self {
        Self {
            destination: Some(destination.clone()),
            ..Self::new(Operation::Send, opcode::IBV_WR_SEND, payload.into().0)
        }
    }
}

impl<T: Transport> Request<'_, T> {
    /// Adds an immediate to a SEND or WRITE. It travels in network byte order, and makes a WRITE
    /// consume one of the peer's receives.
    #[inline]
    pub fn immediate(mut self, value: u32) -> Self {
        self.verb.opcode = with_immediate(self.verb.opcode).unwrap_or(MISMATCHED);
        self.verb.word = Some(value.to_be());
        self
    }

    /// Wakes a receiver that [armed](crate::CompletionQueue::arm_solicited) for such messages only.
    #[inline]
    #[doc(alias = "IBV_SEND_SOLICITED")]
    pub fn solicited(mut self) -> Self {
        self.verb.flags |= flag::IBV_SEND_SOLICITED.0;
        self
    }

    /// Spares the device a completion. This request's then comes with the next signalled one's.
    ///
    /// The queue still signals the last request of a batch, and one in every half of its depth.
    #[inline]
    #[doc(alias = "IBV_SEND_SIGNALED")]
    pub fn unsignalled(mut self) -> Self {
        self.verb.flags &= !flag::IBV_SEND_SIGNALED.0;
        self
    }

    /// Its verb.
    #[inline]
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// Whether it waits for earlier READs and atomics.
    #[inline]
    pub fn is_fenced(&self) -> bool {
        self.verb.flags & flag::IBV_SEND_FENCE.0 != 0
    }

    /// The peer's memory, for a WRITE, READ or atomic.
    pub fn remote(&self) -> Option<RemoteRegion> {
        (!matches!(self.operation, Operation::Send | Operation::Invalidate)).then_some(self.verb.remote)
    }

    /// The number of bytes that it moves.
    pub fn payload_len(&self) -> usize {
        match &self.data {
            Data::Owned(chain) => chain.chain_len(),
            Data::Shared(chain) => chain.chain_len(),
            Data::Borrowed(bytes) => bytes.len(),
        }
    }

    /// The length of the payload if it is borrowed, and otherwise 0.
    #[inline]
    pub fn borrowed_len(&self) -> usize {
        match self.data {
            Data::Borrowed(bytes) => bytes.len(),
            _ => 0,
        }
    }

    /// Copies a borrowed payload into a buffer from `pool`, so that the request can be kept, or can
    /// exceed the inline limit. Nothing else can fail.
    pub fn into_owned(self, pool: &BufferPool) -> Result<Request<'static, T>> {
        let data = match self.data {
            Data::Owned(buffer) => Data::Owned(buffer),
            Data::Shared(buffer) => Data::Shared(buffer),
            Data::Borrowed([]) => Data::Borrowed(&[]),
            Data::Borrowed(bytes) => Data::Owned(pool.copy_from(bytes)?),
        };
        Ok(Request {
            data,
            destination: self.destination,
            operation: self.operation,
            verb: self.verb,
            transport: PhantomData,
        })
    }

    /// Gives back the buffer of a request that will not be posted.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        match self.data {
            Data::Owned(buffer) => Some(buffer),
            _ => None,
        }
    }
}

impl<'a, T: Transport> Request<'a, T> {
    #[inline(always)]
    fn new(operation: Operation, opcode: u32, data: Data<'a>) -> Self {
        let verb = Verb { opcode, flags: flag::IBV_SEND_SIGNALED.0, ..Verb::default() };
        Self { data, destination: None, operation, verb, transport: PhantomData }
    }

    #[inline(always)]
    fn at(mut self, remote: RemoteRegion, operands: [u64; 2]) -> Self {
        (self.verb.remote, self.verb.operands) = (remote, operands);
        self
    }

    #[inline(always)]
    pub(crate) fn is_signalled(&self) -> bool {
        self.verb.flags & flag::IBV_SEND_SIGNALED.0 != 0
    }

    /// Gives up all that it owns.
    #[inline(always)]
    pub(crate) fn into_parts(self) -> (Option<Buffer>, Option<SharedBuffer>, Option<Destination>) {
        match self.data {
            Data::Owned(buffer) => (Some(buffer), None, self.destination),
            Data::Shared(shared) => (None, Some(shared), self.destination),
            Data::Borrowed(_) => (None, None, self.destination),
        }
    }

    /// Checks the request, and sets each field of `raw` that its verb reads, but for the id and the link.
    #[inline(always)]
    pub(crate) fn describe(
        &self,
        limits: &Limits,
        raw: &mut sys::ibv_send_wr,
        segments: &mut Segments,
    ) -> Result<()> {
        let Verb { opcode, flags, word, remote, operands } = self.verb;
        if opcode == MISMATCHED {
            return Err(Error::invalid(
                "cannot post it: only a SEND or WRITE takes an immediate, and only a plain SEND invalidates",
            ));
        }
        let buffer = match &self.data {
            Data::Owned(buffer) => Ok(buffer.header()),
            Data::Shared(buffer) => Ok(buffer.header()),
            Data::Borrowed(bytes) => Err(*bytes),
        };
        // These two are neighbours, so setting them together takes one store.
        (raw.num_sge, raw.opcode) = (1, opcode);
        let len = match buffer {
            Ok(buffer) => match limits.ready(buffer, T::DATAGRAM) {
                Some(segment) => {
                    raw.sg_list = ptr::from_ref(segment).cast_mut();
                    segment.length.into()
                }
                None => describe_chain(buffer, self.operation, limits, raw, segments)?,
            },
            Err(bytes) if bytes.len() > limits.inline as usize => {
                return Err(Error::limit(
                    &"the inline payload's length",
                    bytes.len() as u64,
                    limits.inline.into(),
                ));
            }
            Err(bytes) => {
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
            _ => {}
        }
        if self.operation != Operation::Send && len > remote.len {
            return Err(Error::limit(&"the length to access in the remote region", len, remote.len));
        }
        if T::DATAGRAM
            && let Some(destination) = &self.destination
        {
            if destination.domain().id() != limits.domain {
                return Err(Error::invalid("cannot send to a destination from another protection domain"));
            }
            raw.wr.ud = destination.to_raw();
        }
        // A borrowed payload is always inline, so the device never keeps its address.
        let may_inline = matches!(self.operation, Operation::Send | Operation::Write);
        raw.send_flags = if may_inline { flags | flag::IBV_SEND_INLINE.0 } else { flags };
        if may_inline && len as u32 > limits.inline {
            // Small requests are the ones whose cost shows.
            hint::cold_path();
            raw.send_flags = flags;
        }
        if let Some(word) = word {
            raw.imm_data_invalidated_rkey_union.imm_data = word;
        }
        Ok(())
    }
}

/// Lists the segments of a buffer that is not [ready](Limits::ready), and returns their length.
#[cold]
fn describe_chain(
    first: &Header,
    operation: Operation,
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
    (raw.sg_list, raw.num_sge) = (segments.as_mut_ptr(), count as i32);
    Ok(len as u64)
}
