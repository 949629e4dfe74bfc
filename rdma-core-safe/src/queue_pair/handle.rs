//! The queue-pair handle and its destruction.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::address::{Endpoint, Path};
use crate::device::{Context, Gid, Port, ProtectionDomain};
use crate::error::{ErrorKind, Result, destroyed};
use crate::memory::{Claim, OwnedWindow};
use crate::queue::ring::Fault;
use crate::queue::{Attached, CompletionQueue, QueuePairKey, ReceiveKey, SharedReceiveQueue};
use crate::state::{Any, QueuePairState};
use crate::sys;
use crate::transport::Transport;
use crate::values::{Lid, QueueKey, QueuePairNumber, SequenceNumber};

/// A send queue and a receive queue with transport `T`, in [`state`](crate::state) `S`.
///
/// `modify` takes a [`Transition`](crate::Transition). With a state in the type, it consumes the
/// queue pair and an illegal edge does not compile. After [`erase`](Self::erase) it takes `&self`,
/// checks the edge at run time, and the handle can be cloned.
///
/// Dropping it stops the device and releases the buffers still posted. Requests that had finished still
/// appear at the next poll. The rest get no completion, or with a shared receive queue may be `Flushed`.
///
/// ```
/// use rdma_core_safe::{transport::Rc, *};
///
/// let context = Context::open()?;
/// let (port, domain) = (context.default_port()?, ProtectionDomain::new(&context)?);
/// let (completions, pool) = (CompletionQueue::new(&context)?, BufferPool::new(&domain));
/// let new = || -> Result<_> {
///     let queue_pair = QueuePair::<Rc>::builder(&domain, &completions).build()?;
///     Ok(queue_pair.modify(Transition::reset_to_init(&port, Access::empty()))?)
/// };
/// let (a, b) = (new()?, new()?);
/// b.post_receive(pool.with_capacity(64)?, 1)?;
///
/// // Two programs would exchange these by any means.
/// let (to_a, to_b) = (a.endpoint()?, b.endpoint()?);
/// let a = a.modify(Transition::init_to_rtr(&to_b))?.modify(Transition::rtr_to_rts())?;
/// let b = b.modify(Transition::init_to_rtr(&to_a))?;
///
/// a.post_send(Request::send(b"hello"), 2)?;
/// let mut done = Vec::new();
/// while done.len() < 2 {
///     completions.wait(&mut done, None)?;
/// }
/// let received = done.into_iter().find(|completion| completion.tag() == 1).unwrap();
/// received.result()?;
/// assert_eq!(&received.into_buffer().unwrap()[..], b"hello");
/// # Ok::<(), Error>(())
/// ```
#[doc(alias = "ibv_qp", alias = "QP")]
pub struct QueuePair<T, S = crate::state::Reset>(pub(super) Arc<Inner<T>>, pub(super) PhantomData<S>);

/// The sizes of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_qp_cap")]
#[non_exhaustive]
pub struct Capacities {
    /// The most outstanding sends.
    pub send_depth: usize,
    /// The most outstanding receives; 0 with a shared receive queue.
    pub receive_depth: usize,
    /// The longest chain of buffers in a send.
    pub send_segments: usize,
    /// The longest chain of buffers in a receive.
    pub receive_segments: usize,
    /// The longest payload that is copied during the post.
    pub inline_len: usize,
}

pub(super) struct Inner<T> {
    pub(super) raw: NonNull<sys::ibv_qp>,
    /// `T`'s code, which a destructor cannot ask of `T`.
    pub(super) transport: u32,
    pub(super) sends: Attached,
    /// With a shared receive queue, a ring of depth 0.
    pub(super) receives: Attached,
    pub(super) shared: Option<SharedReceiveQueue<T>>,
    pub(super) domain: ProtectionDomain,
    pub(super) number: QueuePairNumber,
    pub(super) capacities: Capacities,
    pub(super) fault: Fault,
    /// Taken before a completion queue's lock, and held across each modification.
    pub(super) control: Mutex<Control>,
}

// SAFETY: a provider's calls are thread-safe, and `control` serialises those that write its state. Where it lacks its locks,
// the ring is reached only through its single owner.
unsafe impl<T: Send + Sync> Send for Inner<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send + Sync> Sync for Inner<T> {}

/// What earlier edges chose, and later ones need.
#[derive(Default)]
pub(super) struct Control {
    pub(super) port: Option<Port>,
    pub(super) sequence: u32,
    /// The peer's rights, as bits.
    pub(super) access: u32,
    /// The other rights, where the device ignores that they are missing.
    pub(super) withheld: Option<Claim>,
    pub(super) queue_key: QueueKey,
    pub(super) responder_depth: Option<u8>,
    pub(super) peer_responder_depth: Option<u8>,
    pub(super) initiator_depth: Option<u8>,
    /// The state of the last edge on iWARP, where the device is not told of it.
    pub(super) recalled_state: Option<QueuePairState>,
    pub(super) groups: Vec<(Gid, Lid)>,
    pub(super) windows: Vec<OwnedWindow>,
}

pub(super) const BY_HAND: &str = "connecting by hand is unsupported on iWARP; use the connection manager";

impl<T> Inner<T> {
    pub(super) fn context(&self) -> &Context {
        self.domain.context()
    }

    #[inline]
    pub(super) fn check_process(&self) -> Result<()> {
        self.sends.queue.check_process()
    }

    /// The ring that its receives are posted to.
    #[inline]
    pub(super) fn receive_ring(&self) -> &Attached {
        self.shared.as_ref().map_or(&self.receives, SharedReceiveQueue::ring)
    }

    /// "QP 0x11 on rxe0".
    pub(super) fn name(&self) -> String {
        format!("QP {} on {}", self.number, self.context().name())
    }
}

impl<T: Transport, S> QueuePair<T, S> {
    /// Its number on the device.
    pub fn number(&self) -> QueuePairNumber {
        self.0.number
    }

    /// The description to give to the peer. It is new after each move from RESET to INIT, and there
    /// is none in RESET, nor on [iWARP](crate::Quirks::needs_connection_manager).
    pub fn endpoint(&self) -> Result<Endpoint> {
        if self.0.is_iwarp() {
            let message = format_args!("{} has no endpoint: {BY_HAND}", self.0.name());
            return Err(self.0.context().error(ErrorKind::Unsupported, message));
        }
        let control = self.0.control.lock();
        let Some(port) = &control.port else {
            let message = format!("{} has no endpoint in RESET; move it to INIT first", self.0.name());
            return Err(self.0.context().error(ErrorKind::InvalidState, message));
        };
        Ok(Endpoint {
            path: Path::new(port.lid(), port.gid().map(|entry| entry.gid).unwrap_or_default()),
            queue_pair: self.number(),
            sequence: SequenceNumber(control.sequence),
            queue_key: control.queue_key,
            mtu: Some(port.mtu()),
            responder_depth: T::RELIABLE.then(|| {
                control.responder_depth.unwrap_or(self.0.context().attributes().default_responder_depth())
            }),
        })
    }

    /// Its sizes.
    #[inline]
    pub fn capacities(&self) -> &Capacities {
        &self.0.capacities
    }

    /// The name by which [`Queues`](crate::Queues) knows it.
    pub fn key(&self) -> QueuePairKey<T> {
        let receives = ReceiveKey(self.0.receive_ring().identity);
        QueuePairKey { sends: self.0.sends.identity, receives, number: self.number(), transport: PhantomData }
    }

    /// Its protection domain.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.0.domain
    }

    /// Where its sends complete.
    pub fn send_completions(&self) -> &CompletionQueue {
        &self.0.sends.queue
    }

    /// Where its receives complete.
    pub fn receive_completions(&self) -> &CompletionQueue {
        &self.0.receives.queue
    }

    /// Takes the state out of the type. [`try_into_state`](QueuePair::try_into_state) puts it back.
    pub fn erase(self) -> QueuePair<T, Any> {
        self.cast()
    }

    /// The `ibv_qp` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn raw(&self) -> *mut sys::ibv_qp {
        self.0.raw.as_ptr()
    }

    pub(super) fn cast<Other>(self) -> QueuePair<T, Other> {
        QueuePair(self.0, PhantomData)
    }

    pub(crate) fn uses_shared_receive_queue(&self) -> bool {
        self.0.shared.is_some()
    }
}

impl<T> Clone for QueuePair<T, Any> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T: Transport, S> fmt::Debug for QueuePair<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", T::NAME, self.0.name())
    }
}

impl<T> Drop for Inner<T> {
    fn drop(&mut self) {
        if !self.context().process().is_current() {
            return self.leak();
        }
        self.sends.withdraw_keys();
        self.receives.withdraw_keys();
        let raw = self.raw.as_ptr();
        for (gid, lid) in self.control.get_mut().groups.drain(..) {
            // SAFETY: the queue pair is alive, and the GID is valid for the call.
            destroyed(
                "multicast attachment",
                sys::returned(unsafe { sys::ibv_detach_mcast(raw, &gid.to_raw(), lid.0) }),
            );
        }
        let Control { windows, port, withheld: _until_destroyed, .. } =
            std::mem::take(self.control.get_mut());
        if !self.prepare_to_destroy(port.as_ref(), windows) {
            return self.leak();
        }
        // SAFETY: this is the last handle, and we acknowledge each event at once.
        if destroyed("queue pair", sys::returned(unsafe { sys::ibv_destroy_qp(raw) })) {
            self.sends.in_use = false;
            self.receives.in_use = false;
            self.context().events().forget(self.number);
        } else {
            self.leak();
        }
    }
}

impl<T> Inner<T> {
    /// Keeps its parents for good. Its rings stay too, since they are still marked as in use.
    fn leak(&mut self) {
        std::mem::forget((self.shared.take(), self.domain.clone(), std::mem::take(self.control.get_mut())));
    }
}
