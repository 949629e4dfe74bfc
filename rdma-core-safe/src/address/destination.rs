//! Address handles.

use std::ffi::c_void;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use super::endpoint::Endpoint;
use crate::device::{Port, ProtectionDomain};
use crate::error::{Error, Result, destroyed};
use crate::sys;

/// An address handle, with the queue pair and key that datagrams to it carry.
///
/// Making one is a system call, so keep it for as long as you talk to that peer. Clones share it,
/// and a posted send keeps it alive.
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
}

// SAFETY: libibverbs calls are thread-safe.
unsafe impl Send for Inner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Inner {}

impl Destination {
    /// Resolves the route from `port` to `endpoint`, for queue pairs of `domain`.
    ///
    /// If the port's selected GID is of the other IP version, the best fitting one is used. On RoCE it
    /// blocks for up to a second while the kernel looks for a peer that it has not talked to.
    #[doc(alias = "ibv_create_ah", alias = "ibv_create_ah_from_wc")]
    pub fn new(domain: &ProtectionDomain, port: &Port, endpoint: &Endpoint) -> Result<Self> {
        domain.context().check_port(port)?;
        let path = endpoint.path;
        let mut vector = path.to_raw(port, port.gid_towards(path.gid))?;
        // SAFETY: the domain is alive, and `vector` is valid for the call.
        let raw = sys::pointer(|| unsafe { sys::ibv_create_ah(domain.raw(), &mut vector) })
            .map_err(|errno| Error::os(format_args!("address {} from {port}", path.gid.to_ip()), errno))?;
        Ok(Self(Arc::new(Inner { raw, endpoint: *endpoint, domain: domain.clone() })))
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
        if !destroyed("address handle", sys::returned(unsafe { sys::ibv_destroy_ah(self.raw.as_ptr()) })) {
            std::mem::forget(self.domain.clone());
        }
    }
}
