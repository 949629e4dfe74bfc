//! Queues of events, each behind a descriptor that a reactor can watch.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

/// Its descriptor is readable exactly while it holds an event.
///
/// It has a lock of its own, which is taken after a world's, because one connection-manager channel can serve the
/// ids of several networks.
pub(super) struct Events<T> {
    queue: Mutex<VecDeque<T>>,
    descriptor: EventFd,
}

impl<T> Events<T> {
    pub(super) fn new() -> Result<Arc<Self>, Errno> {
        let descriptor = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Arc::new(Self { queue: Mutex::default(), descriptor }))
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.descriptor.as_raw_fd()
    }

    pub(super) fn push(&self, event: T) {
        let mut queue = self.queue.lock();
        queue.push_back(event);
        // Each event is written, since an edge-triggered reactor needs an edge for each.
        self.descriptor.write(1).expect("the counter cannot overflow");
    }

    /// Fails as a non-blocking read does if there is none.
    pub(super) fn pop(&self) -> Result<T, Errno> {
        self.remove(VecDeque::pop_front).ok_or(Errno::EAGAIN)
    }

    /// Discards the unread events of an object that is destroyed.
    pub(super) fn discard(&self, concerns: impl Fn(&T) -> bool) {
        self.remove(|queue| queue.retain(|event| !concerns(event)));
    }

    fn remove<R>(&self, remove: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let mut queue = self.queue.lock();
        let was_readable = !queue.is_empty();
        let removed = remove(&mut queue);
        if was_readable && queue.is_empty() {
            // This fails only if the program has read the descriptor itself.
            let _ = self.descriptor.read();
        }
        removed
    }
}

/// An event of a context.
#[derive(Clone, Copy)]
pub(super) struct DeviceEvent {
    pub(super) code: u32,
    /// The address of the C object that it concerns, or `None` for the port and the device.
    pub(super) object: Option<usize>,
}

/// Where a queue reports its device events.
#[derive(Clone)]
pub(super) struct Reporter {
    pub(super) events: Arc<Events<DeviceEvent>>,
    /// The address of its C object.
    pub(super) object: usize,
}

impl Reporter {
    pub(super) fn raise(&self, code: u32) {
        self.events.push(DeviceEvent { code, object: Some(self.object) });
    }

    pub(super) fn discard_unread(&self) {
        self.events.discard(|event| event.object == Some(self.object));
    }
}
