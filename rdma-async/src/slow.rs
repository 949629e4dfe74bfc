//! Making slow calls, and dropping what is slow to destroy, off the thread that polls futures.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use futures::channel::oneshot;
use rdma_core_safe::internal::{Process, on_callers_host};

use crate::wake::in_background;

/// Runs a slow call on a thread pool, so that the executor is not held up.
///
/// This is the async form of each call that has none of its own: making a [`Region`](crate::Region), reserving a pool's
/// memory, revoking a key, or dropping the last handle of something. Unlike with other thread pools, `work` is in
/// the caller's tokio runtime and on the caller's simulated host, so what it makes gets the same reactor and device.
///
/// ```
/// use rdma_async::{Access, Region, Resources, unblock};
///
/// # async_io::block_on(async {
/// let domain = Resources::builder().open_async().await?.domain().clone();
/// let region = unblock(move || Region::anonymous(&domain, 1 << 20, Access::REMOTE_WRITE)).await?;
/// unblock(move || region.deregister()).await?;
/// # Ok::<(), rdma_async::Error>(()) }).unwrap();
/// ```
///
/// # Cancel safety
///
/// Once it has been polled, `work` runs to its end. If nobody takes the result, that is dropped on the pool.
pub async fn unblock<R: Send + 'static>(work: impl FnOnce() -> R + Send + 'static) -> R {
    Runner::Pool.run(work).await
}

/// Where slow work runs.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Runner {
    /// On the calling thread, for work that must be over when the call returns.
    Caller,
    /// On the few threads of [`in_background`]. The work must not wait for a peer.
    Background,
    /// On the blocking pool, which starts a thread for each job that waits.
    Pool,
}

impl Runner {
    /// Starts work that nobody awaits.
    pub(crate) fn start(self, work: impl FnOnce() + Send + 'static) {
        match self {
            Self::Caller => work(),
            Self::Background => in_background(work),
            Self::Pool => blocking::unblock(work).detach(),
        }
    }

    /// Runs `work` as [`unblock`] describes. All that `work` owns has been dropped when this returns.
    pub(crate) async fn run<R: Send + 'static>(self, work: impl FnOnce() -> R + Send + 'static) -> R {
        let work = on_callers_host(work);
        #[cfg(feature = "tokio")]
        let runtime = tokio::runtime::Handle::try_current().ok();
        let span = tracing::Span::current();
        let (sender, receiver) = oneshot::channel();
        self.start(move || {
            #[cfg(feature = "tokio")]
            let _entered = runtime.as_ref().map(tokio::runtime::Handle::enter);
            let outcome = catch_unwind(AssertUnwindSafe(|| span.in_scope(work)));
            let _ = sender.send(self.guard(outcome));
        });
        let outcome = receiver.await.expect("every job runs").into_inner();
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Makes this runner drop `value`, wherever the guard is dropped.
    pub(crate) fn guard<T: Send + 'static>(self, value: T) -> Guard<T> {
        Guard { value: Some(value), runner: self, process: Process::current() }
    }
}

/// A value that is slow to destroy, from [`Runner::guard`].
pub(crate) struct Guard<T: Send + 'static> {
    /// `None` only while the guard is dropped.
    value: Option<T>,
    pub(crate) runner: Runner,
    process: Process,
}

impl<T: Send + 'static> Guard<T> {
    pub(crate) fn into_inner(mut self) -> T {
        self.value.take().expect("it is not being dropped")
    }
}

impl<T: Send + 'static> Deref for Guard<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("it is not being dropped")
    }
}

impl<T: Send + 'static> Drop for Guard<T> {
    fn drop(&mut self) {
        // A forked child has no pool, and destroys nothing of its parent's, so it drops the value here.
        if let Some(value) = self.value.take()
            && self.process.is_current()
        {
            self.runner.start(move || drop(value));
        }
    }
}
