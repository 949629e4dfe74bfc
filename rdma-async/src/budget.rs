//! Making a task yield, if all that it awaits is always ready.
//!
//! Executors take turns only when a future returns `Pending`. tokio's own budget counts only tokio's futures.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

/// How many results a thread gets before it yields. tokio's figure is the same.
const RESULTS: u32 = 128;

thread_local!(static SPENT: Cell<u32> = const { Cell::new(0) });

/// Counts a result that was handed to a task.
#[inline]
pub(crate) fn spend() {
    SPENT.set(SPENT.get().saturating_add(1));
}

/// Whether it is time to yield.
#[inline]
pub(crate) fn is_spent() -> bool {
    SPENT.get() >= RESULTS
}

/// Starts a new turn. The caller must return `Pending`.
pub(crate) fn renew(waker: &Waker) {
    SPENT.set(0);
    waker.wake_by_ref();
}

/// Yields once, if it is time to.
#[inline]
pub(crate) fn poll(context: &mut Context<'_>) -> Poll<()> {
    if !is_spent() {
        return Poll::Ready(());
    }
    renew(context.waker());
    Poll::Pending
}

/// Counts a result that the caller is about to look for, after yielding if it is time to.
pub(crate) async fn take() {
    poll_fn(poll).await;
    spend();
}
