//! Watching a descriptor with a tokio runtime's reactor, and with async-io's while that runtime does not run.

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use async_io::{Async, Timer};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{self, Handle};
use tokio::task::JoinHandle;

use super::with_async_io;
use crate::wake::callback;

/// How long a runtime has to show that it runs, once the descriptor is readable.
const GRACE: Duration = Duration::from_millis(50);

pub(super) struct TokioSource<T: AsFd> {
    registered: AsyncFd<Descriptor<T>>,
    standby: Arc<Standby<T>>,
    /// Whether async-io stands in for a runtime that is idle, and not only for one that has shut down.
    covers_idleness: bool,
}

struct Descriptor<T>(T);

impl<T: AsFd> AsRawFd for Descriptor<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

impl<T: AsFd + Clone + Send + Sync + 'static> TokioSource<T> {
    pub(super) fn new(descriptor: T, covers_idleness: bool) -> io::Result<Self> {
        let runtime = Handle::try_current().map_err(io::Error::other)?;
        let registered = register(descriptor.clone(), runtime.id())?;
        let source = Async::new_nonblocking(descriptor)?;
        let standby = Arc::new_cyclic(|this| Standby {
            source,
            runtime,
            on_ready: callback(this.clone(), Standby::on_ready),
            state: Mutex::default(),
        });
        Ok(Self { registered, standby, covers_idleness })
    }

    pub(super) fn watch(&self, waker: &Waker) -> io::Result<bool> {
        // With the calling task's budget spent, tokio would wake our waker at once.
        let ready =
            tokio::task::coop::unconstrained(poll_fn(|context| self.registered.poll_read_ready(context)));
        match pin!(ready).poll(&mut Context::from_waker(waker)) {
            Poll::Ready(Ok(_)) => return Ok(false),
            Poll::Pending if self.covers_idleness => self.standby.watch(waker, false)?,
            Poll::Pending => {}
            // Watching fails only if the runtime has shut down, which also wakes the waker that it held.
            Poll::Ready(Err(_)) => self.standby.watch(waker, true)?,
        }
        Ok(true)
    }

    pub(super) fn clear(&self) {
        let _ =
            self.registered.try_io(Interest::READABLE, |_| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
    }
}

/// Registers with the current runtime. tokio tells that a runtime has no I/O only by a panic.
fn register<T: AsFd>(descriptor: T, runtime: runtime::Id) -> io::Result<AsyncFd<Descriptor<T>>> {
    /// The latest such runtime. Remembering it keeps the panic's message from being printed for each queue.
    static WITHOUT_IO: Mutex<Option<runtime::Id>> = Mutex::new(None);
    if *WITHOUT_IO.lock() != Some(runtime) {
        // The replacement is `unsafe`. Its contract holds: `Descriptor` owns one fixed descriptor.
        #[allow(deprecated)]
        let register = || AsyncFd::with_interest(Descriptor(descriptor), Interest::READABLE);
        match catch_unwind(AssertUnwindSafe(register)) {
            Ok(registered) => return registered,
            Err(_) => *WITHOUT_IO.lock() = Some(runtime),
        }
    }
    Err(io::Error::other("the tokio runtime has no I/O; call `enable_io` on its builder"))
}

/// async-io's watch on the same descriptor.
///
/// A current-thread runtime runs its reactor only inside `block_on`, and nothing tells when it has left that. So when the
/// descriptor becomes readable, this spawns an empty task on the runtime, and waits for `GRACE`. Then it wakes the
/// waker, in case the runtime has not. For as long as that task has not run, it passes each event on at once.
///
/// A busy runtime thus shares only one event in each `GRACE` with async-io's thread, and a quiet descriptor costs nothing.
struct Standby<T> {
    source: Async<T>,
    runtime: Handle,
    on_ready: Waker,
    state: Mutex<StandbyState>,
}

#[derive(Default)]
struct StandbyState {
    /// It is set exactly while async-io holds `on_ready`, for the descriptor or for the timer.
    waker: Option<Waker>,
    grace: Option<Timer>,
    empty_task: Option<JoinHandle<()>>,
    has_shut_down: bool,
}

impl<T> Standby<T> {
    fn watch(&self, waker: &Waker, has_shut_down: bool) -> io::Result<()> {
        let mut state = self.state.lock();
        state.has_shut_down = has_shut_down;
        if state.waker.is_none() {
            with_async_io::watch(&self.source, &self.on_ready)?;
            state.waker = Some(waker.clone());
        }
        Ok(())
    }

    /// Runs when the descriptor is readable, and when the grace is over.
    fn on_ready(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let was_running =
            !state.has_shut_down && state.empty_task.as_ref().is_none_or(JoinHandle::is_finished);
        if state.grace.take().is_none() && was_running {
            // Spawning can run the program's hooks, so it needs the lock released. `waker` stays set meanwhile.
            drop(state);
            let empty_task = self.runtime.spawn(async {});
            state = self.state.lock();
            state.empty_task = Some(empty_task);
            let mut grace = Timer::after(GRACE);
            if grace.poll_unpin(&mut Context::from_waker(&self.on_ready)).is_pending() {
                state.grace = Some(grace);
                return;
            }
        }
        let waker = state.waker.take();
        drop(state);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}
