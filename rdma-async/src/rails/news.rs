//! Telling the program's tasks of a change. This runs their wakers, so it is done under no lock.

use std::panic::{AssertUnwindSafe, catch_unwind};

use futures::channel::oneshot;

/// The panic hook reports a waker that panics, and the caller goes on with its other work.
pub(super) fn tell<T>(receiver: oneshot::Sender<T>, value: T) {
    let _ = catch_unwind(AssertUnwindSafe(|| receiver.send(value)));
}

/// The tasks that wait for a change. All are told, since any one of them may have been forgotten.
#[derive(Default)]
pub(super) struct Watchers(Vec<oneshot::Sender<()>>);

impl Watchers {
    pub(super) fn add(&mut self) -> oneshot::Receiver<()> {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|watcher| !watcher.is_canceled());
        }
        let (watcher, news) = oneshot::channel();
        self.0.push(watcher);
        news
    }

    pub(super) fn tell_all(self) {
        for watcher in self.0 {
            tell(watcher, ());
        }
    }
}
