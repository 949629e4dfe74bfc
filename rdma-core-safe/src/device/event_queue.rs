//! Reading a context's events, for the program and for a queue pair that waits for one of its own.
//!
//! The kernel gives each event to one reader. So a queue pair that waits keeps the others for the program, and the
//! descriptor that the program watches is readable for those too.

use std::collections::{HashSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

use super::event::{DeviceEvent, DeviceEventKind, EventSubject};
use crate::values::QueuePairNumber;

/// The most events that are kept for a program which reads none. The oldest go first.
const MOST_KEPT: usize = 1024;

pub(crate) struct EventQueue {
    /// It holds the kernel's descriptor and `has_kept`.
    readiness: Epoll,
    has_kept: EventFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    kept: VecDeque<DeviceEvent>,
    /// The queue pairs in ERR that have finished with their shared receive queue.
    finished: HashSet<QueuePairNumber>,
}

/// Takes one of the kernel's events without waiting.
type Read<'a> = &'a dyn Fn() -> Result<Option<DeviceEvent>, Errno>;

impl State {
    fn read(&mut self, read: Read<'_>) -> Result<Option<DeviceEvent>, Errno> {
        let event = read()?;
        if let Some(DeviceEvent { kind: DeviceEventKind::LastReceiveReached, subject }) = event
            && let EventSubject::QueuePair(number) = subject
        {
            self.finished.insert(number);
        }
        Ok(event)
    }
}

impl EventQueue {
    pub(super) fn new(kernels: BorrowedFd<'_>) -> Result<Self, Errno> {
        let readiness = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let has_kept = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        readiness.add(kernels, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        readiness.add(&has_kept, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        Ok(Self { readiness, has_kept, state: Mutex::default() })
    }

    /// The next event for the program.
    pub(super) fn take(&self, read: Read<'_>) -> Result<Option<DeviceEvent>, Errno> {
        let mut state = self.state.lock();
        let Some(event) = state.kept.pop_front() else { return state.read(read) };
        self.show(&state);
        Ok(Some(event))
    }

    /// Waits until the queue pair has finished with its shared receive queue, the device has failed, or time is up.
    pub(super) fn await_last_receive(
        &self,
        number: QueuePairNumber,
        patience: Duration,
        kernels: BorrowedFd<'_>,
        read: Read<'_>,
    ) {
        let deadline = Instant::now() + patience;
        while Instant::now() < deadline {
            let mut state = self.state.lock();
            if state.finished.contains(&number) {
                return;
            }
            match state.read(read) {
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
                    let _ = poll(&mut [PollFd::new(kernels, PollFlags::POLLIN)], 1_u8);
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
