//! Where the control path's events wait for a task, or go to an observer.
//!
//! `async-channel` would not do. It runs wakers under a lock of its own, and wakes only one receiver for each item, so
//! one that is never polled again stalls the rest.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::mem;
use std::sync::Arc;
use std::task::Poll;

use futures::FutureExt;
use futures::channel::oneshot;
use parking_lot::{Mutex, MutexGuard};
use rdma_core_safe::internal::Process;
use rdma_core_safe::{Error, Result};

use crate::wake::Wakeups;

pub(crate) struct Mailbox<T> {
    state: Mutex<MailboxState<T>>,
    process: Process,
}

struct MailboxState<T> {
    items: VecDeque<T>,
    /// It comes after the items, and is repeated to all who ask.
    failure: Option<Error>,
    /// One for each future that waits. Dropping it wakes that future, so it is never dropped under the lock.
    sleepers: Vec<oneshot::Sender<()>>,
    observer: Option<Arc<dyn Fn(Result<T>) + Send + Sync>>,
}

impl<T> Mailbox<T> {
    pub(crate) fn new() -> Arc<Self> {
        let state =
            MailboxState { items: VecDeque::new(), failure: None, sleepers: Vec::new(), observer: None };
        Arc::new(Self { state: Mutex::new(state), process: Process::current() })
    }

    /// The next item. Cancelling it loses none.
    pub(crate) async fn next(&self) -> Result<T> {
        let mut woken: Option<oneshot::Receiver<()>> = None;
        poll_fn(|context| {
            self.process.check()?;
            while woken.as_mut().is_none_or(|woken| woken.poll_unpin(context).is_ready()) {
                let mut state = self.state.lock();
                if let Some(item) = state.items.pop_front() {
                    return Poll::Ready(Ok(item));
                }
                if let Some(error) = &state.failure {
                    return Poll::Ready(Err(error.clone()));
                }
                let cancelled =
                    Vec::from_iter(state.sleepers.extract_if(.., |sleeper| sleeper.is_canceled()));
                let (sender, receiver) = oneshot::channel();
                state.sleepers.push(sender);
                drop(state);
                drop(cancelled);
                woken = Some(receiver);
            }
            Poll::Pending
        })
        .await
    }

    /// How many items wait.
    pub(crate) fn len(&self) -> usize {
        self.state.lock().items.len()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.state.lock().failure.is_some()
    }

    /// Hands every item and failure, past and future, to `observer`, on the thread that delivers it.
    pub(crate) fn observe(&self, observer: impl Fn(Result<T>) + Send + Sync + 'static) {
        let observer = Arc::new(observer);
        let mut state = self.state.lock();
        state.observer = Some(observer.clone());
        let items = mem::take(&mut state.items);
        let failure = state.failure.clone();
        drop(state);
        items.into_iter().map(Ok).chain(failure.map(Err)).for_each(&*observer);
    }

    /// Adds an item, or fails the mailbox for good.
    pub(crate) fn deliver(&self, item: Result<T>) {
        let mut state = self.state.lock();
        if let Some(observer) = state.observer.clone() {
            drop(state);
            return observer(item);
        }
        match item {
            Ok(item) => state.items.push_back(item),
            Err(error) => _ = state.failure.get_or_insert(error),
        }
        Self::wake_all(state);
    }

    /// Adds an item, in place of the oldest if `most` wait already.
    pub(crate) fn deliver_latest(&self, item: T, most: usize)
    where
        T: Copy,
    {
        let mut state = self.state.lock();
        if state.items.len() == most {
            state.items.pop_front();
        }
        state.items.push_back(item);
        Self::wake_all(state);
    }

    fn wake_all(mut state: MutexGuard<'_, MailboxState<T>>) {
        let sleepers = mem::take(&mut state.sleepers);
        drop(state);
        let mut wakeups = Wakeups::default();
        for sleeper in sleepers {
            wakeups.run(|| drop(sleeper));
        }
    }
}
