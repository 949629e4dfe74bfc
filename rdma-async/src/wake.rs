//! Waking tasks outside locks, and slow work outside tasks.

use std::collections::VecDeque;
use std::iter;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};

use async_task::Runnable;
use parking_lot::Mutex;
use rdma_core_safe::internal::{BufferExt, Leftover};
use rdma_core_safe::{Buffer, Error, Failed};
use smallvec::SmallVec;

/// What must not run under a lock, and runs when this is dropped. Declare it before a lock's guard, so that
/// it outlives the guard.
///
/// A waker's `wake` and `drop` are the program's code. They may take our locks, drop the last handle of a
/// connection, or panic.
#[derive(Default)]
pub(crate) struct Wakeups(ManuallyDrop<SmallVec<[Deferred; 64]>>);

enum Deferred {
    Wake(Waker),
    Discard(Waker),
    Run(Job),
}

type Job = Box<dyn FnOnce() + Send>;

impl Wakeups {
    #[inline]
    pub(crate) fn push(&mut self, waker: Waker) {
        self.0.push(Deferred::Wake(waker));
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Drops a waker without waking it.
    #[inline]
    pub(crate) fn discard(&mut self, waker: Option<Waker>) {
        if let Some(waker) = waker {
            self.0.push(Deferred::Discard(waker));
        }
    }

    /// Runs `work` on this thread.
    pub(crate) fn run(&mut self, work: impl FnOnce() + Send + 'static) {
        self.0.push(Deferred::Run(Box::new(work)));
    }

    /// Runs `work` on the blocking pool, since this thread may be a reactor's.
    pub(crate) fn run_slow(&mut self, work: impl FnOnce() + Send + 'static) {
        self.run(|| in_background(work));
    }

    #[inline]
    pub(crate) fn drop_slowly(&mut self, leftover: Option<Leftover>) {
        if let Some(leftover) = leftover {
            self.run_slow(|| drop(leftover));
        }
    }

    /// Drops a buffer that nobody wants. That can mean deregistering its memory.
    #[inline]
    pub(crate) fn recycle(&mut self, buffer: Option<Buffer>) {
        self.drop_slowly(buffer.and_then(Buffer::recycle));
    }

    /// The same for the buffer of a refused post, whose error it returns.
    #[cold]
    pub(crate) fn recycle_from(&mut self, refused: Failed<Option<Buffer>>) -> Error {
        let (error, buffer) = refused.into_parts();
        self.recycle(buffer);
        error
    }

    #[inline(never)]
    fn flush(&mut self) {
        for deferred in self.0.drain(..) {
            // The panic hook has reported it. Going on keeps the other tasks' wake-ups, and the caller's work.
            let _ = catch_unwind(AssertUnwindSafe(|| match deferred {
                Deferred::Wake(waker) => waker.wake(),
                Deferred::Discard(waker) => drop(waker),
                Deferred::Run(work) => work(),
            }));
        }
        if self.0.spilled() {
            self.0.shrink_to_fit();
        }
    }
}

impl Drop for Wakeups {
    #[inline]
    fn drop(&mut self) {
        // An empty one owns nothing, so the common case is one comparison.
        if !self.is_empty() {
            self.flush();
        }
    }
}

/// The most threads of the blocking pool that background work takes at once. That pool would start one for each job.
const WORKERS: usize = 4;

/// The jobs that wait, and how many threads are working through them.
static BACKGROUND: Mutex<(VecDeque<Job>, usize)> = Mutex::new((VecDeque::new(), 0));

/// Starts slow work that nobody awaits. It must not wait for a peer, or for other such work.
pub(crate) fn in_background(work: impl FnOnce() + Send + 'static) {
    let mut background = BACKGROUND.lock();
    let (jobs, workers) = &mut *background;
    jobs.push_back(Box::new(work));
    if *workers < WORKERS {
        *workers += 1;
        drop(background);
        // The panic hook has reported a job's panic, and the others must still run.
        blocking::unblock(|| {
            iter::from_fn(next_job).for_each(|job| drop(catch_unwind(AssertUnwindSafe(job))))
        })
        .detach();
    }
}

fn next_job() -> Option<Job> {
    let (jobs, workers) = &mut *BACKGROUND.lock();
    let job = jobs.pop_front();
    if job.is_none() {
        *workers -= 1;
        jobs.shrink_to_fit();
    }
    job
}

/// Runs a future to its end, with each of its polls in the background.
pub(crate) fn detach(future: impl Future<Output = ()> + Send + 'static) {
    let (runnable, task) =
        async_task::spawn(future, |runnable: Runnable| in_background(|| _ = runnable.run()));
    runnable.schedule();
    task.detach();
}

/// Drops what was held for a moment. Its handles may have gone meanwhile. Destroying it is slow, and this may be a
/// reactor's thread.
pub(crate) fn release<T: Send + Sync + 'static>(held: Arc<T>) {
    if let Some(last) = Arc::into_inner(held) {
        in_background(|| drop(last));
    }
}

/// A waker that calls `run` on the waking thread, while `owner` lives.
///
/// This is how the library works with no task or thread of its own.
pub(crate) fn callback<T: Send + Sync + 'static>(owner: Weak<T>, run: fn(&Arc<T>)) -> Waker {
    struct Callback<T>(Weak<T>, fn(&Arc<T>));

    impl<T: Send + Sync + 'static> Wake for Callback<T> {
        fn wake(self: Arc<Self>) {
            self.wake_by_ref();
        }

        fn wake_by_ref(self: &Arc<Self>) {
            if let Some(owner) = self.0.upgrade() {
                self.1(&owner);
                release(owner);
            }
        }
    }

    Arc::new(Callback(owner, run)).into()
}
