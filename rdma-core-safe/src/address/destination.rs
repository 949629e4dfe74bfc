//! Address handles.

use std::ffi::c_void;
use std::fmt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::endpoint::Endpoint;
use crate::device::{GidEntry, Port, ProtectionDomain};
use crate::error::{Error, Result};
use crate::memory::Leftover;
use crate::sys;

/// An address handle, with the queue pair and key that datagrams to it carry.
///
/// Making one is a system call, so keep it for as long as you talk to that peer. Clones share it,
/// and a posted send keeps it alive.
///
/// A link that flaps moves its addresses to other slots of the GID table. Once
/// [`Context::wait_event`](crate::Context::wait_event) has reported that, the next
/// [`Request::send_to`](crate::Request::send_to) makes the handle again, which blocks as [`new`](Self::new) does. While
/// the source address is gone, sends are refused.
///
/// ```
/// use rdma_core_safe::{transport::Ud, *};
///
/// let context = Context::open()?;
/// let (port, domain) = (context.default_port()?, ProtectionDomain::new(&context)?);
/// let (completions, pool) = (CompletionQueue::new(&context)?, BufferPool::new(&domain));
/// let socket = QueuePair::<Ud>::builder(&domain, &completions)
///     .build()?
///     .modify(Transition::reset_to_init(&port, QueueKey(7)))?
///     .modify(Transition::init_to_rtr_unconnected())?
///     .modify(Transition::rtr_to_rts())?;
/// socket.post_receive(pool.with_capacity(Ud::HEADER_LEN + 64)?, 1)?;
///
/// let to_itself = Destination::new(&domain, &port, &socket.endpoint()?)?;
/// socket.post_send(Request::send_to(b"hello", &to_itself), 2)?;
/// let mut done = Vec::new();
/// while done.len() < 2 {
///     completions.wait(&mut done, None)?;
/// }
/// let received = done.into_iter().find(|completion| completion.tag() == 1).unwrap();
/// assert_eq!(received.sender(QueueKey(7)).unwrap().id(), to_itself.endpoint().id());
/// assert_eq!(&received.into_result()?.unwrap()[..], b"hello");
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "ibv_ah", alias = "AddressHandle")]
pub struct Destination(Arc<Inner>);

struct Inner {
    raw: NonNull<sys::ibv_ah>,
    endpoint: Endpoint,
    domain: ProtectionDomain,
    /// The port, with the GID selected that the handle leaves from.
    port: Port,
    /// The context's count of address changes when the handle was last known to be right.
    checked_at: AtomicU32,
    /// The handle that replaces this one, since the source address has moved to another slot.
    successor: OnceLock<Destination>,
}

// SAFETY: libibverbs calls are thread-safe.
unsafe impl Send for Inner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Inner {}

impl Destination {
    /// Resolves the route from `port` to `endpoint`, for queue pairs of `domain`.
    ///
    /// An answer to a datagram leaves from the address that the datagram came to. Anything else leaves
    /// from the port's selected GID, or if that is of the other IP version, from the best fitting one.
    /// On RoCE this blocks for up to a second while the kernel looks for a peer that is new to it.
    #[doc(alias = "ibv_create_ah", alias = "ibv_create_ah_from_wc")]
    pub fn new(domain: &ProtectionDomain, port: &Port, endpoint: &Endpoint) -> Result<Self> {
        let context = domain.context();
        let path = endpoint.path;
        let checked_at = context.events().address_changes();
        let fresh = context.snapshot_like(port)?;
        let source = match path.asked_entry(&fresh) {
            None if fresh.has_lost_address_of(port) => return Err(port.lost_address()),
            asked => asked.or_else(|| fresh.gid_towards(path.gid)),
        };
        Self::create(domain, fresh.leaving_from(source), endpoint, checked_at)
    }

    fn create(domain: &ProtectionDomain, port: Port, endpoint: &Endpoint, checked_at: u32) -> Result<Self> {
        domain.context().process().check()?;
        let path = endpoint.path;
        let mut vector = path.completed(domain.context(), &port)?.to_raw(&port)?;
        // SAFETY: the domain is alive, and `vector` is valid for the call.
        let raw =
            sys::pointer(|| unsafe { sys::ibv_create_ah(domain.raw(), &mut vector) }).map_err(|errno| {
                Error::os(format_args!("address {} from {port}", path.gid.to_ip()), errno)
                    .with_device(domain.context())
            })?;
        let endpoint = *endpoint;
        let domain = domain.clone();
        let checked_at = checked_at.into();
        Ok(Self(Arc::new(Inner { raw, endpoint, domain, port, checked_at, successor: OnceLock::new() })))
    }

    /// The handle to send by. A stale one would leave from whichever address has its slot now.
    #[inline]
    pub(crate) fn current(&self) -> Result<&Self> {
        let changes = self.0.domain.context().events().address_changes();
        if self.0.checked_at.load(Relaxed) == changes { Ok(self) } else { self.renew(changes) }
    }

    /// Whether [`current`](Self::current) would have to ask the device.
    #[inline]
    pub(crate) fn is_stale(&self) -> bool {
        self.newest().0.checked_at.load(Relaxed) != self.0.domain.context().events().address_changes()
    }

    #[inline]
    fn newest(&self) -> &Self {
        std::iter::successors(Some(self), |each| each.0.successor.get()).last().unwrap_or(self)
    }

    #[cold]
    fn renew(&self, changes: u32) -> Result<&Self> {
        let newest = self.newest();
        let Inner { endpoint, domain, port, checked_at, successor, .. } = &*newest.0;
        if checked_at.load(Relaxed) == changes {
            return Ok(newest);
        }
        let fresh = domain.context().refresh_port(port)?;
        let slot = |port: &Port| port.gid().map(|entry: GidEntry| entry.index);
        if slot(&fresh) == slot(port) {
            checked_at.store(changes, Relaxed);
            return Ok(newest);
        }
        let renewed = Self::create(domain, fresh, endpoint, changes)?;
        Ok(successor.get_or_init(|| renewed))
    }

    /// The endpoint that this leads to.
    #[inline]
    pub fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }

    /// The `ibv_ah` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw.as_ptr().cast()
    }

    /// Drops it, or returns it if it is the last clone.
    pub(crate) fn recycle(self) -> Option<Leftover> {
        Arc::into_inner(self.0).map(Leftover::new)
    }

    #[inline]
    pub(crate) fn domain(&self) -> &ProtectionDomain {
        &self.0.domain
    }

    #[inline]
    pub(crate) fn to_raw(&self) -> sys::ud_t {
        let endpoint = self.endpoint();
        sys::ud_t {
            ah: self.0.raw.as_ptr(),
            remote_qpn: endpoint.queue_pair.0,
            remote_qkey: endpoint.queue_key.0,
        }
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Destination").field(self.endpoint()).finish()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: every posted send holds a handle, so none is left.
        let destroy = || sys::returned(unsafe { sys::ibv_destroy_ah(self.raw.as_ptr()) });
        if !self.domain.context().process().destroys("address handle", destroy) {
            std::mem::forget(self.domain.clone());
        }
    }
}
