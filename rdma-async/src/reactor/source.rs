//! Choosing a reactor, and registering a descriptor with it.

use std::io;
use std::os::fd::AsFd;
use std::task::Waker;

use async_io::Async;
use nix::errno::Errno;
use rdma_core_safe::internal::Process;
use rdma_core_safe::{Error, ErrorKind, Result};

use super::with_async_io;
#[cfg(feature = "tokio")]
use super::with_tokio;

/// What watches the completion channel. Futures run on any executor with each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reactor {
    /// With the `tokio` feature, that of the tokio runtime in which a connection is made. Elsewhere, and in a runtime
    /// that has no I/O, it is async-io's.
    ///
    /// If the runtime is idle or blocked, async-io stands in for it after 50 ms, until it runs again.
    #[default]
    Auto,
    /// async-io's, which runs inside its `block_on` and smol, and otherwise on a thread of its own.
    AsyncIo,
    /// That of the tokio runtime in which a connection is made, which must have I/O enabled. So must the one in which
    /// the [`Resources`](crate::Resources) are opened. Nothing stands in while the runtime is idle, but async-io takes
    /// its connections over when it shuts down. Needs the `tokio` feature.
    #[cfg(feature = "tokio")]
    Tokio,
}

#[cfg(feature = "tokio")]
pub(crate) type RuntimeId = tokio::runtime::Id;
#[cfg(not(feature = "tokio"))]
pub(crate) type RuntimeId = std::convert::Infallible;

impl Reactor {
    /// The tokio runtime that this choice stands for in the calling code.
    pub(crate) fn runtime(self) -> Option<RuntimeId> {
        #[cfg(feature = "tokio")]
        if self != Self::AsyncIo {
            return tokio::runtime::Handle::try_current().ok().map(|runtime| runtime.id());
        }
        None
    }

    /// Whether the calling code can have it. tokio's needs a runtime.
    pub(crate) fn is_at_hand(self) -> bool {
        matches!(self, Self::Auto | Self::AsyncIo) || self.runtime().is_some()
    }
}

/// A non-blocking descriptor, registered with a reactor.
pub(crate) struct Source<T: AsFd> {
    /// `None` only while it is dropped.
    registration: Option<Registration<T>>,
    process: Process,
}

enum Registration<T: AsFd> {
    AsyncIo(Async<T>),
    #[cfg(feature = "tokio")]
    Tokio(with_tokio::TokioSource<T>),
}

impl<T: AsFd + Clone + Send + Sync + 'static> Source<T> {
    pub(crate) fn new(descriptor: T, reactor: Reactor) -> Result<Self> {
        let registration = match reactor {
            #[cfg(feature = "tokio")]
            Reactor::Tokio => with_tokio::TokioSource::new(descriptor, false).map(Registration::Tokio),
            #[cfg(feature = "tokio")]
            Reactor::Auto if let Ok(source) = with_tokio::TokioSource::new(descriptor.clone(), true) => {
                Ok(Registration::Tokio(source))
            }
            _ => Async::new_nonblocking(descriptor).map(Registration::AsyncIo),
        };
        Ok(Self { registration: Some(registration.map_err(reactor_error)?), process: Process::current() })
    }

    /// Whether this process made it. A forked child must leave its owner alone: the queues are shared with
    /// the parent, and any lock may have been held at the fork.
    #[inline]
    pub(crate) fn is_ours(&self) -> bool {
        self.process.is_current()
    }

    /// Fails unless it [is ours](Self::is_ours).
    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        self.process.check()
    }

    /// Wakes `waker` when the descriptor is readable, and never during this call. Every call must pass the same
    /// waker, which may also be woken early, or more than once.
    ///
    /// Returns `false` if it did not register, because the descriptor may be readable now.
    pub(crate) fn watch(&self, waker: &Waker) -> Result<bool> {
        let is_watched = match self.registration.as_ref().expect("it is not being dropped") {
            Registration::AsyncIo(source) => with_async_io::watch(source, waker).map(|()| true),
            #[cfg(feature = "tokio")]
            Registration::Tokio(source) => source.watch(waker),
        };
        is_watched.map_err(reactor_error)
    }

    /// Forgets the readiness seen so far. Call it before reading.
    pub(crate) fn clear(&self) {
        #[cfg(feature = "tokio")]
        if let Some(Registration::Tokio(source)) = &self.registration {
            source.clear();
        }
    }
}

impl<T: AsFd> Drop for Source<T> {
    fn drop(&mut self) {
        // A child shares the reactor's epoll set, so it would deregister the parent's descriptor.
        if !self.process.is_current() {
            std::mem::forget(self.registration.take());
        }
    }
}

pub(crate) fn reactor_error(error: io::Error) -> Error {
    use ErrorKind::{InvalidState, OutOfResources};
    let (kind, remedy) = match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EMFILE | Errno::ENFILE) => {
            (OutOfResources, "; raise the limit with `ulimit -n` or LimitNOFILE=")
        }
        Some(Errno::ENOSPC) => (OutOfResources, "; raise fs.epoll.max_user_watches"),
        Some(_) => (OutOfResources, ""),
        None => (InvalidState, ""),
    };
    Error::new(kind, format_args!("cannot watch for RDMA events: {error}{remedy}"))
}
