//! The seam to whatever watches file descriptors.

use std::io;
use std::os::fd::AsFd;
use std::task::{Context, Poll, Waker};

use async_io::Async;
use nix::errno::Errno;
use rdma_core_safe::{Error, ErrorKind, Process, Result};

/// What watches the completion channel. Futures run on any executor with either.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reactor {
    /// async-io's, which runs inside its `block_on` and smol, and otherwise on a thread of its own.
    #[default]
    AsyncIo,
    /// That of the tokio runtime in which a connection is made, which must have I/O enabled. So must
    /// the one in which the [`Resources`](crate::Resources) are opened. It spares tokio programs a hop through a second
    /// thread for each wake-up. When a runtime shuts down, async-io takes its connections over. Needs the `tokio` feature.
    #[cfg(feature = "tokio")]
    Tokio,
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
    /// With async-io's, once the runtime has shut down.
    Tokio(with_tokio::Source<T>, std::sync::OnceLock<Async<T>>),
}

impl<T: AsFd + Clone> Source<T> {
    pub(crate) fn new(descriptor: T, reactor: Reactor) -> Result<Self> {
        let registration = match reactor {
            Reactor::AsyncIo => Async::new_nonblocking(descriptor).map(Registration::AsyncIo),
            #[cfg(feature = "tokio")]
            Reactor::Tokio => with_tokio::Source::new(descriptor)
                .map(|source| Registration::Tokio(source, Default::default())),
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

    /// Whether its reactor is the one that the calling code would get. Another tokio runtime may be idle or gone.
    pub(crate) fn serves_caller(&self) -> bool {
        match &self.registration {
            #[cfg(feature = "tokio")]
            Some(Registration::Tokio(source, _)) => source.serves_caller(),
            _ => true,
        }
    }

    /// Wakes `waker` once, when the descriptor is readable, and never during this call.
    ///
    /// Call it only when the previous call's waker has fired: async-io would wake that one under its
    /// own lock. Returns `false` if it did not register, because the descriptor may be readable now.
    pub(crate) fn watch(&self, waker: &Waker) -> Result<bool> {
        let mut context = Context::from_waker(waker);
        #[cfg_attr(not(feature = "tokio"), expect(clippy::infallible_destructuring_match))]
        let source = match self.registration.as_ref().expect("it is not being dropped") {
            Registration::AsyncIo(source) => source,
            #[cfg(feature = "tokio")]
            Registration::Tokio(source, successor) => match successor.get() {
                Some(successor) => successor,
                // Watching fails only if the runtime has shut down.
                None => match source.watch(&mut context) {
                    Ok(is_watched) => return Ok(is_watched),
                    Err(_) => {
                        let new =
                            Async::new_nonblocking(source.descriptor().clone()).map_err(reactor_error)?;
                        successor.get_or_init(|| new)
                    }
                },
            },
        };
        // Its registration is level-triggered, so the readiness of the last round can be ignored.
        loop {
            match source.poll_readable(&mut context) {
                Poll::Pending => return Ok(true),
                Poll::Ready(result) => result.map_err(reactor_error)?,
            }
        }
    }

    /// Forgets the readiness seen so far. Call it before reading.
    pub(crate) fn clear(&self) {
        #[cfg(feature = "tokio")]
        if let Some(Registration::Tokio(source, _)) = &self.registration {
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

#[cfg(feature = "tokio")]
mod with_tokio {
    use std::future::poll_fn;
    use std::io;
    use std::os::fd::{AsFd, AsRawFd, RawFd};
    use std::pin::pin;
    use std::task::{Context, Poll};

    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;
    use tokio::runtime;

    pub(crate) struct Source<T: AsFd>(AsyncFd<Descriptor<T>>, runtime::Id);

    struct Descriptor<T>(T);

    impl<T: AsFd> AsRawFd for Descriptor<T> {
        fn as_raw_fd(&self) -> RawFd {
            self.0.as_fd().as_raw_fd()
        }
    }

    impl<T: AsFd> Source<T> {
        pub(super) fn new(descriptor: T) -> io::Result<Self> {
            let runtime = runtime::Handle::try_current().map_err(io::Error::other)?.id();
            // The replacement is `unsafe`. Its contract holds: `Descriptor` owns one fixed descriptor.
            #[allow(deprecated)]
            AsyncFd::with_interest(Descriptor(descriptor), Interest::READABLE)
                .map(|source| Self(source, runtime))
        }

        pub(super) fn descriptor(&self) -> &T {
            &self.0.get_ref().0
        }

        pub(super) fn serves_caller(&self) -> bool {
            runtime::Handle::try_current().ok().is_none_or(|current| current.id() == self.1)
        }

        pub(super) fn watch(&self, context: &mut Context<'_>) -> io::Result<bool> {
            // With the calling task's budget spent, tokio would wake our waker at once.
            let ready = tokio::task::coop::unconstrained(poll_fn(|context| self.0.poll_read_ready(context)));
            match pin!(ready).poll(context) {
                Poll::Pending => Ok(true),
                Poll::Ready(guard) => guard.map(|_| false),
            }
        }

        pub(super) fn clear(&self) {
            let _ = self.0.try_io(Interest::READABLE, |_| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
        }
    }
}
