//! Requests for a send queue.

use std::borrow::Cow;
use std::marker::PhantomData;

use crate::address::Destination;
use crate::memory::{Buffer, Region, RemoteKey, RemoteRegion, SharedBuffer, Span};
use crate::status::Operation;
use crate::sys::{ibv_send_flags as flag, ibv_wr_opcode as opcode};
use crate::transport::{Connected, Rc, Transport, Ud};

mod describe;
mod edit;
mod extended;

pub use edit::Erased;
pub use extended::FlushPlacement;

/// The bytes of a SEND or WRITE. Make it with `into()`, from:
///
/// - a [`Buffer`] or a chain of them, which the completion gives back;
/// - a `&`[`SharedBuffer`], of which the queue keeps a clone;
/// - a [`Span`] or a `&`[`Region`], of which the queue keeps the region alive;
/// - a `&[u8]` or `&str`, which is copied during the post and must fit the queue pair's inline limit.
#[derive(Debug)]
pub struct Payload<'a>(Data<'a>);

/// A request's local memory.
#[derive(Debug)]
#[repr(u8)]
pub(crate) enum Data<'a> {
    Owned(Buffer),
    Shared(SharedBuffer),
    Borrowed(&'a [u8]),
    /// A region, with the offset and length of a range that is within it.
    Span(Cow<'a, Region>, usize, usize),
}

impl<'a> From<Span<'a>> for Payload<'a> {
    #[inline]
    fn from(span: Span<'a>) -> Self {
        Self(Data::Span(Cow::Borrowed(span.region), span.offset, span.len))
    }
}

impl<'a> From<&'a Region> for Payload<'a> {
    #[inline]
    fn from(region: &'a Region) -> Self {
        Span::from(region).into()
    }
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
/// Stands for a datagram whose destination could not be made again after its port's addresses changed.
const UNADDRESSED: u32 = MISMATCHED - 1;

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
/// assert_eq!(queue_pair.post_send_batch(&mut [(write, 1), (read, 2)].into_iter())?, 2);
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
    pub(crate) destination: Option<Destination>,
    pub(crate) operation: Operation,
    verb: Verb,
    /// The code of the transport that it was made for.
    transport: u8,
    marker: PhantomData<T>,
}

/// In this order, no gap comes before the zeros of a new one. A copy that spanned both would stall the CPU.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
struct Verb {
    operands: [u64; 2],
    remote: RemoteRegion,
    opcode: u32,
    flags: u32,
    /// The immediate, in network byte order, or the key to invalidate.
    word: Option<u32>,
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

impl<'a> Request<'a, Rc> {
    /// A READ that fills the selected bytes of `buffer` from the start of `remote`. One that has room but nothing
    /// selected, as from [`with_capacity`](crate::BufferPool::with_capacity), is refused.
    ///
    /// After a failure, those bytes may hold anything.
    #[inline]
    pub fn read(buffer: Buffer, remote: RemoteRegion) -> Self {
        Self::new(Operation::Read, opcode::IBV_WR_RDMA_READ, Data::Owned(buffer)).at(remote, [0; 2])
    }

    /// A READ that fills a [`Span`] or a whole [`Region`] from the start of `remote`.
    #[inline]
    pub fn read_into(span: impl Into<Span<'a>>, remote: RemoteRegion) -> Self {
        Self::new(Operation::Read, opcode::IBV_WR_RDMA_READ, Payload::from(span.into()).0).at(remote, [0; 2])
    }

    /// A READ of nothing, which needs no memory at either end. The peer answers it only once it has all that
    /// was posted before, so it confirms delivery where [a completion does not](crate::Quirks::sends_complete_before_delivery).
    ///
    /// A Soft-iWARP peer ends the connection if any empty READ arrives while it is sending.
    #[inline]
    pub fn empty_read() -> Self {
        Self::new(Operation::Read, opcode::IBV_WR_RDMA_READ, Data::Borrowed(&[]))
    }

    /// Replaces the `u64` at the start of `remote` with `new` if it equals `expected`.
    ///
    /// `remote` must be aligned to 8 bytes. `old` must have 8 bytes selected, and receives the
    /// earlier value either way; read it with `u64::from_ne_bytes`.
    #[inline]
    pub fn compare_and_swap(old: Buffer, remote: RemoteRegion, expected: u64, new: u64) -> Self {
        Self::compare_and_swap_unpinned(remote, expected, new).with_data(Data::Owned(old))
    }

    /// As [`compare_and_swap`](Self::compare_and_swap), with borrowed bytes that a buffer must replace before the post.
    #[inline]
    pub(crate) fn compare_and_swap_unpinned(remote: RemoteRegion, expected: u64, new: u64) -> Self {
        Self::new(Operation::CompareAndSwap, opcode::IBV_WR_ATOMIC_CMP_AND_SWP, Data::Borrowed(&[0; 8]))
            .at(remote, [expected, new])
    }

    /// Adds to the `u64` at the start of `remote`, wrapping. Otherwise as
    /// [`compare_and_swap`](Self::compare_and_swap).
    #[inline]
    pub fn fetch_and_add(old: Buffer, remote: RemoteRegion, addend: u64) -> Self {
        Self::fetch_and_add_unpinned(remote, addend).with_data(Data::Owned(old))
    }

    /// As [`fetch_and_add`](Self::fetch_and_add), with borrowed bytes that a buffer must replace before the post.
    #[inline]
    pub(crate) fn fetch_and_add_unpinned(remote: RemoteRegion, addend: u64) -> Self {
        Self::new(Operation::FetchAndAdd, opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, Data::Borrowed(&[0; 8]))
            .at(remote, [addend, 0])
    }

    /// A READ of one byte, which is borrowed until a buffer replaces it.
    pub(crate) fn read_unpinned(remote: RemoteRegion) -> Self {
        Self::new(Operation::Read, opcode::IBV_WR_RDMA_READ, Data::Borrowed(&[0])).at(remote, [0; 2])
    }

    /// Makes a plain SEND invalidate the key of one of the peer's type 2 windows.
    #[doc(alias = "IBV_WR_SEND_WITH_INV")]
    pub fn invalidating(mut self, key: RemoteKey) -> Self {
        self.set_invalidating(key);
        self
    }

    /// Starts only after all earlier READs and atomics have finished.
    #[inline]
    #[doc(alias = "IBV_SEND_FENCE")]
    pub fn fenced(mut self) -> Self {
        self.set_fenced();
        self
    }
}

impl<'a> Request<'a, Ud> {
    /// A datagram of up to one MTU.
    #[inline]
    pub fn send_to(payload: impl Into<Payload<'a>>, destination: &Destination) -> Self {
        let (destination, opcode) = match destination.current() {
            Ok(current) => (current, opcode::IBV_WR_SEND),
            Err(_) => (destination, UNADDRESSED),
        };
        Self {
            destination: Some(destination.clone()),
            ..Self::new(Operation::Send, opcode, payload.into().0)
        }
    }

    /// As `send_to`, for a caller that will [replace](Self::set_destination) the destination by its current form.
    pub(crate) fn send_to_stale(payload: Payload<'a>, destination: &Destination) -> Self {
        Self {
            destination: Some(destination.clone()),
            ..Self::new(Operation::Send, opcode::IBV_WR_SEND, payload.0)
        }
    }
}

impl<'a, T: Transport> Request<'a, T> {
    /// Adds an immediate to a SEND or WRITE. It travels in network byte order, and makes a WRITE
    /// consume one of the peer's receives.
    #[inline]
    pub fn immediate(mut self, value: u32) -> Self {
        self.set_immediate(value);
        self
    }

    /// Wakes a receiver that [armed](crate::CompletionQueue::arm_solicited) for such messages only.
    #[inline]
    #[doc(alias = "IBV_SEND_SOLICITED")]
    pub fn solicited(mut self) -> Self {
        self.set_solicited();
        self
    }

    /// Spares the device a completion. This request's then comes with the next signalled one's.
    ///
    /// The queue still signals the last request of a batch, and one in every half of its depth.
    #[inline]
    #[doc(alias = "IBV_SEND_SIGNALED")]
    pub fn unsignalled(mut self) -> Self {
        self.set_unsignalled();
        self
    }
}

impl<'a, T> Request<'a, T> {
    /// Its verb.
    #[inline]
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The number of bytes that it moves.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn payload_len(&self) -> usize {
        match &self.data {
            Data::Owned(chain) => chain.chain_len(),
            Data::Shared(chain) => chain.chain_len(),
            Data::Borrowed(bytes) => bytes.len(),
            Data::Span(_, _, len) => *len,
        }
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
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn new(operation: Operation, opcode: u32, data: Data<'a>) -> Self {
        let verb = Verb { opcode, flags: flag::IBV_SEND_SIGNALED.0, ..Verb::default() };
        Self { data, destination: None, operation, verb, transport: T::CODE as u8, marker: PhantomData }
    }
}

impl<T> Request<'_, T> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn at(mut self, remote: RemoteRegion, operands: [u64; 2]) -> Self {
        self.verb.remote = remote;
        self.verb.operands = operands;
        self
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn is_signalled(&self) -> bool {
        self.verb.flags & flag::IBV_SEND_SIGNALED.0 != 0
    }
}
