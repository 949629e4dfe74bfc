//! Running a future on a thread that sleeps on the completion channel itself.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Wake, Waker};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::Driver;

const RUNNING: u8 = 0;
const WOKEN: u8 = 1;
const SLEEPING: u8 = 2;

/// The keys of the two descriptors.
const CHANNEL: u64 = 0;
const BELL: u64 = 1;

/// The future's waker. It makes a system call only while the thread sleeps.
struct ThreadWaker {
    state: AtomicU8,
    bell: EventFd,
}

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, SeqCst) == SLEEPING {
            // This fails only if the counter is full, which wakes the thread as well.
            let _ = self.bell.write(1);
        }
    }
}

/// A thread that stands in for the driver's reactor, until this is dropped.
struct BlockedThread<'a> {
    driver: &'a Driver,
    epoll: Epoll,
    signal: Arc<ThreadWaker>,
}

impl<'a> BlockedThread<'a> {
    fn new(driver: &'a Driver) -> nix::Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        // Each arming raises one event, which is taken before the next. So edges will do, and they cost the kernel less.
        epoll.add(&driver.channel, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, CHANNEL))?;
        epoll.add(&bell, EpollEvent::new(EpollFlags::EPOLLIN, BELL))?;
        driver.with(|locked| locked.guard.sleep.add_blocked_thread());
        Ok(Self { driver, epoll, signal: Arc::new(ThreadWaker { state: RUNNING.into(), bell }) })
    }

    /// Handles the channel's events until the future is woken. It looks at the channel even if that
    /// has already happened, so that a future which keeps yielding cannot starve those that sleep.
    fn wait(&self) {
        let ThreadWaker { state, bell } = &*self.signal;
        loop {
            // A waker that comes after this finds `SLEEPING`, and rings. One that came before has left `WOKEN`.
            let sleeps = state.compare_exchange(RUNNING, SLEEPING, SeqCst, SeqCst).is_ok();
            let mut events = [EpollEvent::empty(); 2];
            let count = match self
                .epoll
                .wait(&mut events, if sleeps { EpollTimeout::NONE } else { EpollTimeout::ZERO })
            {
                Err(Errno::EINTR) => 0,
                result => result.expect("the descriptor and the array are valid"),
            };
            let _ = state.compare_exchange(SLEEPING, RUNNING, SeqCst, SeqCst);
            for event in &events[..count] {
                if event.data() == BELL {
                    let _ = bell.read();
                } else if !self.take_event() {
                    // A failed channel would stay ready for ever.
                    let _ = self.epoll.delete(&self.driver.channel);
                }
            }
            if state.swap(RUNNING, SeqCst) == WOKEN {
                return;
            }
        }
    }

    /// Tells whether the queue still works.
    fn take_event(&self) -> bool {
        self.driver.with(|locked| {
            locked.on_readable(false);
            locked.guard.failure.is_none()
        })
    }
}

impl Drop for BlockedThread<'_> {
    fn drop(&mut self) {
        // If tasks still sleep, unlocking hands the channel back to the reactor.
        self.driver.with(|locked| locked.guard.sleep.remove_blocked_thread());
    }
}

impl Driver {
    pub(crate) fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        // With no descriptors to spare, the reactor keeps its job.
        let Ok(thread) = BlockedThread::new(self) else { return async_io::block_on(future) };
        let waker = Waker::from(thread.signal.clone());
        let mut future = pin!(future);
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return output;
            }
            thread.wait();
        }
    }
}
