//! Tasks that need no executor, and dropping what is slow to destroy.
//!
//! A task runs on the thread that wakes it. That is the program's when it starts a transfer, and the reactor's when a
//! slice completes, so neither waits for another thread.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::iter;
use std::ops::Deref;
use std::pin::pin;
use std::time::Duration;

use async_io::Timer;
use async_task::{Runnable, Task};
use futures::future::{Either, select};

/// How many polls in a row a thread makes for these tasks, before it leaves the rest to the blocking pool.
const POLLS: usize = 256;

thread_local! {
    /// Whether this thread is within `hold`. The tasks that it wakes meanwhile wait in `WOKEN`.
    static IS_HOLDING: Cell<bool> = const { Cell::new(false) };
    static WOKEN: RefCell<VecDeque<Runnable>> = const { RefCell::new(VecDeque::new()) };
}

/// Starts a task, which ends if the result is dropped and not detached. It stays on the caller's simulated host.
pub(super) fn spawn(future: impl Future<Output = ()> + Send + 'static) -> Task<()> {
    #[cfg(feature = "sim")]
    let future = match crate::sim::Host::current() {
        Some(host) => Either::Left(host.scope(future)),
        None => Either::Right(future),
    };
    let (runnable, task) = async_task::spawn(future, schedule);
    runnable.schedule();
    task
}

fn schedule(runnable: Runnable) {
    // A thread that is exiting may have lost its list.
    match WOKEN.try_with(|_| ()) {
        Ok(()) => hold(|| WOKEN.with_borrow_mut(|woken| woken.push_back(runnable))),
        Err(_) => blocking::unblock(|| schedule(runnable)).detach(),
    }
}

/// Runs `work`, and only then the tasks that it has woken. So it may wake them under a lock, and no task runs within
/// another.
pub(super) fn hold<R>(work: impl FnOnce() -> R) -> R {
    struct Release;
    impl Drop for Release {
        fn drop(&mut self) {
            IS_HOLDING.set(false);
        }
    }
    if IS_HOLDING.replace(true) {
        return work();
    }
    let _release = Release;
    let result = work();
    run_woken();
    result
}

fn run_woken() {
    let next = || WOKEN.try_with(|woken| woken.borrow_mut().pop_front()).ok().flatten();
    for runnable in iter::from_fn(next).take(POLLS) {
        runnable.run();
    }
    let rest = Vec::from_iter(iter::from_fn(next));
    if !rest.is_empty() {
        blocking::unblock(|| hold(|| rest.into_iter().for_each(schedule))).detach();
    }
}

/// Drops `work` unless it finishes before `rival`.
pub(super) async fn unless<T>(rival: impl Future, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(work), pin!(rival)).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}

pub(super) async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    unless(Timer::after(limit), work).await
}

/// A value that is dropped on the blocking pool, because that is slow and a task may be on a reactor's thread.
pub(super) struct Slow<T: Send + 'static>(Option<T>);

impl<T: Send> Slow<T> {
    pub(super) fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for Slow<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is not being dropped")
    }
}

impl<T: Send> Drop for Slow<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        blocking::unblock(|| drop(value)).detach();
    }
}
