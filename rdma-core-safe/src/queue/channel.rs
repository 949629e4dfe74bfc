//! Completion channels.

use std::ffi::c_void;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;

use crate::device::{Context, QueueId};
use crate::error::{Error, Result};
use crate::{sys, wait};

/// Lets a program sleep until one of its completion queues has something. Clones share it.
///
/// Its [`AsFd`] descriptor is non-blocking, and readable while an event is pending. To sleep
/// without missing a completion: [`arm`](crate::CompletionQueue::arm) each queue, poll each again,
/// and only then [`wait`](Self::wait).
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
/// # let remote = Exposed::new(&domain, pool.zeroed(4)?, Access::REMOTE)?;
/// # queue_pair.post_send(Request::write(b"work", remote.remote()), 0)?;
/// let (channel, mut done) = (completions.channel().unwrap(), Vec::new());
/// while completions.poll(&mut done)? == 0 {
///     completions.arm()?;
///     if completions.poll(&mut done)? != 0 {
///         break;
///     }
///     channel.wait(None)?;
/// }
/// assert!(done[0].is_success());
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "ibv_comp_channel")]
pub struct CompletionChannel(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    raw: NonNull<sys::ibv_comp_channel>,
    context: Context,
}

// SAFETY: libibverbs calls are thread-safe.
unsafe impl Send for Inner {}
// SAFETY: as for `Send`.
unsafe impl Sync for Inner {}

impl CompletionChannel {
    /// Creates a channel, which takes one file descriptor.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn new(context: &Context) -> Result<Self> {
        context.process().check()?;
        // SAFETY: the context is open.
        let raw = sys::pointer(|| unsafe { sys::ibv_create_comp_channel(context.raw()) })
            .map_err(|errno| context.refused("create a completion channel", errno))?;
        let channel = Self(Arc::new(Inner { raw, context: context.clone() }));
        wait::set_nonblocking(channel.as_fd())?;
        Ok(channel)
    }

    /// Takes and acknowledges one event, waiting up to `timeout`, or for ever if that is `None`.
    ///
    /// Returns the queue that fired, which is then no longer armed. A zero timeout costs one `read`.
    #[doc(alias = "ibv_get_cq_event", alias = "ibv_ack_cq_events")]
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<QueueId>> {
        self.context().process().check()?;
        wait::until_taken(self.as_fd(), timeout, || self.take_event())
    }

    fn take_event(&self) -> Result<Option<QueueId>> {
        let mut queue = ptr::null_mut();
        // SAFETY: the channel is alive, and both outputs are valid for the call.
        match sys::minus_one(|| unsafe {
            sys::ibv_get_cq_event(self.raw(), &mut queue, &mut ptr::null_mut())
        }) {
            // SAFETY: the queue is alive, because its destroy call blocks until we acknowledge.
            Ok(()) => unsafe {
                let id = QueueId((*queue).handle);
                sys::ibv_ack_cq_events(queue, 1);
                Ok(Some(id))
            },
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(None),
            Err(errno) => Err(Error::os("read a completion event", errno)),
        }
    }

    /// The `ibv_comp_channel` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw().cast()
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_comp_channel {
        self.0.raw.as_ptr()
    }

    pub(super) fn context(&self) -> &Context {
        &self.0.context
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).fd) }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: every queue holds a handle, so none is left.
        let destroy = || sys::returned(unsafe { sys::ibv_destroy_comp_channel(self.raw.as_ptr()) });
        if !self.context.process().destroys("completion channel", destroy) {
            std::mem::forget(self.context.clone());
        }
    }
}
