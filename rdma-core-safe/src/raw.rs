//! The unchecked data path: the same structs that C passes, with tags of the caller's choice.
//!
//! Post with [`QueuePair::post_send_raw`](crate::QueuePair::post_send_raw) and
//! [`post_receive_raw`](crate::QueuePair::post_receive_raw). Poll with
//! [`CompletionQueue::poll_raw`](crate::CompletionQueue::poll_raw), or with
//! [`poll`](crate::CompletionQueue::poll) if the queue also serves the safe path.
//!
//! Tags have 63 bits. The top bit marks the safe path's requests, so no raw completion can release
//! one of its buffers.
//!
//! ```
//! # use rdma_core_safe::{transport::Rc, *};
//! # let context = Context::open()?;
//! # let domain = ProtectionDomain::new(&context)?;
//! # let (completions, pool) = (CompletionQueue::new(&context)?, BufferPool::new(&domain));
//! # let queue_pair = QueuePair::<Rc>::builder(&domain, &completions).build()?;
//! # let queue_pair = queue_pair.modify(Transition::reset_to_init(&context.default_port()?, Access::REMOTE))?;
//! # let itself = queue_pair.endpoint()?;
//! # let queue_pair = queue_pair.modify(Transition::init_to_rtr(&itself))?.modify(Transition::rtr_to_rts())?;
//! # let memory = Exposed::new(&domain, pool.zeroed(4)?, Access::REMOTE)?;
//! # let remote = memory.remote();
//! let buffer = pool.copy_from(b"work")?;
//! let segments = [raw::Segment::new(buffer.as_ptr(), 4, buffer.local_key())];
//! let mut done = [raw::Completion::default()];
//! // SAFETY: the buffer is left alone until the completion, and the queues serve nothing else.
//! unsafe {
//!     queue_pair.post_send_raw(&mut [raw::SendRequest::write(7, &segments, remote)])?;
//!     while completions.poll_raw(&mut done)? == 0 {}
//! }
//! assert!(done[0].is_success() && done[0].tag() == 7);
//! # Ok::<(), Error>(())
//! ```

use std::marker::PhantomData;
use std::{fmt, ptr};

use crate::address::Destination;
use crate::memory::{LocalKey, RemoteRegion};
use crate::status::{Operation, Status};
use crate::sys::{self, ibv_send_flags as flag, ibv_wc_flags, ibv_wc_opcode, ibv_wr_opcode as opcode};
use crate::values::QueuePairNumber;

/// The largest tag.
pub const MAX_TAG: u64 = u64::MAX >> 1;

#[inline]
#[track_caller]
fn checked(tag: u64) -> u64 {
    assert!(tag <= MAX_TAG, "a raw request's tag must fit in 63 bits");
    tag
}

/// A range of registered local memory.
#[derive(Clone, Copy)]
#[doc(alias = "ibv_sge")]
#[repr(transparent)]
pub struct Segment(sys::ibv_sge);

impl Segment {
    /// Describes `len` bytes at `start`.
    #[inline]
    pub fn new(start: *const u8, len: u32, key: LocalKey) -> Self {
        Self(sys::ibv_sge { addr: start.expose_provenance() as u64, length: len, lkey: key.0 })
    }
}

/// A request for a send queue. It is signalled unless you say otherwise.
///
/// The constructors panic if `tag` is above [`MAX_TAG`].
#[doc(alias = "ibv_send_wr")]
#[repr(transparent)]
pub struct SendRequest<'a>(pub(crate) sys::ibv_send_wr, PhantomData<&'a [Segment]>);

impl<'a> SendRequest<'a> {
    #[inline]
    #[track_caller]
    fn new(tag: u64, opcode: u32, segments: &'a [Segment]) -> Self {
        // Each union gets its smallest member, as no verb reads more without setting it. Zeroing all
        // would cost as much as the rest. The bindings write this struct by hand, so it does not grow.
        let raw = sys::ibv_send_wr {
            wr_id: checked(tag),
            next: ptr::null_mut(),
            sg_list: segments.as_ptr().cast_mut().cast(),
            num_sge: segments.len() as i32,
            opcode,
            send_flags: flag::IBV_SEND_SIGNALED.0,
            imm_data_invalidated_rkey_union: sys::imm_data_invalidated_rkey_union_t { imm_data: 0 },
            wr: sys::wr_t { rdma: sys::rdma_t { remote_addr: 0, rkey: 0 } },
            qp_type: sys::qp_type_t { xrc: sys::xrc_t { remote_srqn: 0 } },
            bind_mw_tso_union: sys::bind_mw_tso_union_t {
                tso: sys::tso_t { hdr: ptr::null_mut(), hdr_sz: 0, mss: 0 },
            },
        };
        Self(raw, PhantomData)
    }

    /// A SEND on a connection.
    #[inline]
    pub fn send(tag: u64, segments: &'a [Segment]) -> Self {
        Self::new(tag, opcode::IBV_WR_SEND, segments)
    }

    /// A SEND of a datagram.
    #[inline]
    pub fn send_to(tag: u64, segments: &'a [Segment], destination: &'a Destination) -> Self {
        let mut request = Self::send(tag, segments);
        request.0.wr.ud = destination.to_raw();
        request
    }

    /// A WRITE to the start of `remote`.
    #[inline]
    pub fn write(tag: u64, segments: &'a [Segment], remote: RemoteRegion) -> Self {
        let mut request = Self::new(tag, opcode::IBV_WR_RDMA_WRITE, segments);
        request.0.wr.rdma = sys::rdma_t { remote_addr: remote.address, rkey: remote.key.0 };
        request
    }

    /// A READ from the start of `remote`.
    #[inline]
    pub fn read(tag: u64, segments: &'a [Segment], remote: RemoteRegion) -> Self {
        let mut request = Self::write(tag, segments, remote);
        request.0.opcode = opcode::IBV_WR_RDMA_READ;
        request
    }

    /// A compare-and-swap on the first 8 bytes of `remote`.
    #[inline]
    pub fn compare_and_swap(
        tag: u64,
        old: &'a Segment,
        remote: RemoteRegion,
        expected: u64,
        new: u64,
    ) -> Self {
        let mut request = Self::new(tag, opcode::IBV_WR_ATOMIC_CMP_AND_SWP, std::slice::from_ref(old));
        request.0.wr.atomic = sys::atomic_t {
            remote_addr: remote.address,
            compare_add: expected,
            swap: new,
            rkey: remote.key.0,
        };
        request
    }

    /// A fetch-and-add on the first 8 bytes of `remote`.
    #[inline]
    pub fn fetch_and_add(tag: u64, old: &'a Segment, remote: RemoteRegion, addend: u64) -> Self {
        let mut request = Self::compare_and_swap(tag, old, remote, addend, 0);
        request.0.opcode = opcode::IBV_WR_ATOMIC_FETCH_AND_ADD;
        request
    }

    /// Adds an immediate to a SEND or WRITE. It travels in network byte order.
    #[inline]
    pub fn immediate(mut self, value: u32) -> Self {
        self.0.opcode = with_immediate(self.0.opcode).unwrap_or(self.0.opcode);
        self.0.imm_data_invalidated_rkey_union.imm_data = value.to_be();
        self
    }

    /// Copies the data during the post, so that it need not be registered.
    #[inline]
    pub fn inline(mut self) -> Self {
        self.0.send_flags |= flag::IBV_SEND_INLINE.0;
        self
    }

    /// Gives no completion unless it fails. Its slot stays taken until a later request completes.
    #[inline]
    pub fn unsignalled(mut self) -> Self {
        self.0.send_flags &= !flag::IBV_SEND_SIGNALED.0;
        self
    }

    /// Starts only after all earlier READs and atomics have finished.
    #[inline]
    pub fn fenced(mut self) -> Self {
        self.0.send_flags |= flag::IBV_SEND_FENCE.0;
        self
    }

    /// Wakes a receiver that armed for solicited completions only.
    #[inline]
    pub fn solicited(mut self) -> Self {
        self.0.send_flags |= flag::IBV_SEND_SOLICITED.0;
        self
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn with_immediate(code: u32) -> Option<u32> {
    match code {
        opcode::IBV_WR_SEND | opcode::IBV_WR_SEND_WITH_IMM => Some(opcode::IBV_WR_SEND_WITH_IMM),
        opcode::IBV_WR_RDMA_WRITE | opcode::IBV_WR_RDMA_WRITE_WITH_IMM => {
            Some(opcode::IBV_WR_RDMA_WRITE_WITH_IMM)
        }
        _ => None,
    }
}

/// A request for a receive queue.
#[doc(alias = "ibv_recv_wr")]
#[repr(transparent)]
pub struct ReceiveRequest<'a>(pub(crate) sys::ibv_recv_wr, PhantomData<&'a [Segment]>);

impl<'a> ReceiveRequest<'a> {
    /// A receive into `segments`. Panics if `tag` is above [`MAX_TAG`].
    #[inline]
    pub fn new(tag: u64, segments: &'a [Segment]) -> Self {
        let raw = sys::ibv_recv_wr {
            wr_id: checked(tag),
            next: ptr::null_mut(),
            sg_list: segments.as_ptr().cast_mut().cast(),
            num_sge: segments.len() as i32,
        };
        Self(raw, PhantomData)
    }
}

/// A completion as the device wrote it. If it failed, only its tag, status and queue pair are valid.
#[doc(alias = "ibv_wc")]
#[repr(transparent)]
pub struct Completion(pub(crate) sys::ibv_wc);

impl Default for Completion {
    #[inline]
    fn default() -> Self {
        Self(sys::zeroed())
    }
}

impl Clone for Completion {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn clone(&self) -> Self {
        // SAFETY: it is plain data; the binding merely lacks `Copy`.
        unsafe { ptr::read(self) }
    }
}

impl Completion {
    /// The request's tag.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.0.wr_id
    }

    /// How the request ended.
    #[inline]
    pub fn status(&self) -> Status {
        Status::from_raw(self.0.status)
    }

    /// Whether the status is [`Status::Success`].
    #[inline]
    pub fn is_success(&self) -> bool {
        self.0.status == 0
    }

    /// The kind of request; [`Operation::Unknown`] if it failed.
    pub fn operation(&self) -> Operation {
        match self.0.opcode {
            _ if !self.is_success() => Operation::Unknown,
            ibv_wc_opcode::IBV_WC_SEND => Operation::Send,
            ibv_wc_opcode::IBV_WC_RDMA_WRITE => Operation::Write,
            ibv_wc_opcode::IBV_WC_RDMA_READ => Operation::Read,
            ibv_wc_opcode::IBV_WC_COMP_SWAP => Operation::CompareAndSwap,
            ibv_wc_opcode::IBV_WC_FETCH_ADD => Operation::FetchAndAdd,
            ibv_wc_opcode::IBV_WC_BIND_MW => Operation::BindWindow,
            ibv_wc_opcode::IBV_WC_LOCAL_INV => Operation::Invalidate,
            ibv_wc_opcode::IBV_WC_RECV => Operation::Receive,
            ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM => Operation::ReceiveWrite,
            sys::extended::IBV_WC_ATOMIC_WRITE => Operation::AtomicWrite,
            sys::extended::IBV_WC_FLUSH => Operation::Flush,
            _ => Operation::Unknown,
        }
    }

    /// The bytes that a receive took, a datagram's header included.
    #[inline]
    pub fn byte_len(&self) -> u32 {
        self.0.byte_len
    }

    /// The immediate that came with a receive.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        let received = self.is_success() && self.0.opcode & ibv_wc_opcode::IBV_WC_RECV != 0;
        (received && self.0.wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0)
            .then(|| u32::from_be(self.word()))
    }

    /// The local queue pair.
    #[inline]
    pub fn queue_pair(&self) -> QueuePairNumber {
        QueuePairNumber(self.0.qp_num)
    }

    /// The immediate or the invalidated key, as the flags say.
    #[inline]
    pub(crate) fn word(&self) -> u32 {
        // SAFETY: both members of the union are a plain `u32`.
        unsafe { self.0.imm_data_invalidated_rkey_union.imm_data }
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Segment({:#x}, {})", self.0.addr, self.0.length)
    }
}

impl fmt::Debug for SendRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SendRequest({})", self.0.wr_id)
    }
}

impl fmt::Debug for ReceiveRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ReceiveRequest({})", self.0.wr_id)
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Completion({}, {:?})", self.tag(), self.status())
    }
}
