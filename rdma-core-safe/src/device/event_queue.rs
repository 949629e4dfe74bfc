//! Reading a context's events, for the program and for a queue pair that waits for one of its own.
//!
//! The kernel gives each event to one reader. So a queue pair that waits keeps the others for the program, and the
//! descriptor that the program watches is readable for those too.

use std::collections::{HashSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

use super::event::{DeviceEvent, DeviceEventKind, EventSubject};
use crate::sys;
use crate::values::QueuePairNumber;

/// The most events that are kept for a program which reads none. The oldest go first.
const MOST_KEPT: usize = 1024;

pub(crate) struct EventQueue {
    context: NonNull<sys::ibv_context>,
    /// It holds the kernel's descriptor and `has_kept`.
    readiness: Epoll,
    has_kept: EventFd,
    state: Mutex<State>,
    /// Counts the events that told of a change in a GID table.
    address_changes: AtomicU32,
}

#[derive(Default)]
struct State {
    kept: VecDeque<DeviceEvent>,
    /// The queue pairs in ERR that have finished with their shared receive queue.
    finished: HashSet<QueuePairNumber>,
}

impl EventQueue {
    /// # Safety
    ///
    /// The context is open whenever a method of the result is called.
    pub(super) unsafe fn new(context: NonNull<sys::ibv_context>) -> Result<Self, Errno> {
        let this = Self {
            context,
            readiness: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
            has_kept: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            state: Mutex::default(),
            address_changes: 0.into(),
        };
        for descriptor in [this.kernels(), this.has_kept.as_fd()] {
            this.readiness.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        }
        Ok(this)
    }

    /// The descriptor on which the kernel's events arrive.
    pub(super) fn kernels(&self) -> BorrowedFd<'_> {
        // SAFETY: the promise of `new`, and the descriptor stays open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.context.as_ptr()).async_fd) }
    }

    /// A number that changes whenever an event tells that a GID may have moved to another slot.
    #[inline]
    pub(crate) fn address_changes(&self) -> u32 {
        self.address_changes.load(Relaxed)
    }

    /// Takes one of the kernel's events without waiting, and notes what the library must know of it.
    fn read(&self, state: &mut State) -> Result<Option<DeviceEvent>, Errno> {
        // SAFETY: the promise of `new`.
        let event = unsafe { DeviceEvent::read(self.context.as_ptr()) }?;
        match event.map(|event| (event.kind, event.subject)) {
            Some((DeviceEventKind::GidsChanged, _)) => _ = self.address_changes.fetch_add(1, Relaxed),
            Some((DeviceEventKind::LastReceiveReached, EventSubject::QueuePair(number))) => {
                _ = state.finished.insert(number)
            }
            _ => {}
        }
        Ok(event)
    }

    /// The next event for the program.
    pub(super) fn take(&self) -> Result<Option<DeviceEvent>, Errno> {
        let mut state = self.state.lock();
        let Some(event) = state.kept.pop_front() else { return self.read(&mut state) };
        self.show(&state);
        Ok(Some(event))
    }

    /// Waits until the queue pair has finished with its shared receive queue, the device has failed, or time is up.
    /// The program still gets every event.
    pub(crate) fn await_last_receive(&self, number: QueuePairNumber, patience: Duration) {
        let deadline = Instant::now() + patience;
        while Instant::now() < deadline {
            let mut state = self.state.lock();
            if state.finished.contains(&number) {
                return;
            }
            match self.read(&mut state) {
                Ok(Some(event)) => {
                    if state.kept.len() == MOST_KEPT {
                        state.kept.pop_front();
                    }
                    state.kept.push_back(event);
                    self.show(&state);
                }
                Ok(None) => {
                    drop(state);
                    // The wait is short, since another thread may read the event before this one has seen it come.
                    let _ = poll(&mut [PollFd::new(self.kernels(), PollFlags::POLLIN)], 1_u8);
                }
                Err(_) => return,
            }
        }
        tracing::warn!(
            "QP {number} has not said that it has left its shared receive queue, so a receive may be lost"
        );
    }

    /// Call this when the queue pair has left ERR.
    pub(crate) fn forget_last_receive(&self, number: QueuePairNumber) {
        self.state.lock().finished.remove(&number);
    }

    /// Discards the events of a queue pair that was destroyed, as the kernel does.
    pub(crate) fn forget(&self, number: QueuePairNumber) {
        let mut state = self.state.lock();
        state.finished.remove(&number);
        if !state.kept.is_empty() {
            state.kept.retain(|event| event.subject != EventSubject::QueuePair(number));
            self.show(&state);
        }
    }

    /// Makes `has_kept` readable exactly while an event is kept. Neither call fails but for having nothing to do.
    fn show(&self, state: &State) {
        let _ = if state.kept.is_empty() {
            self.has_kept.read().map(drop)
        } else {
            self.has_kept.write(1).map(drop)
        };
    }
}

impl AsFd for EventQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readiness.0.as_fd()
    }
}
