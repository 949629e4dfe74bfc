//! Making a task yield, if all that it awaits is always ready.
//!
//! Executors take turns only when a future returns `Pending`. tokio's own budget counts only tokio's futures.

use std::cell::Cell;
use std::task::{Context, Poll};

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

/// Yields once, if it is time to.
#[inline]
pub(crate) fn poll(context: &mut Context<'_>) -> Poll<()> {
    if !is_spent() {
        return Poll::Ready(());
    }
    SPENT.set(0);
    context.waker().wake_by_ref();
    Poll::Pending
}

/// Lets the task's other futures, and other tasks, run first.
pub(crate) async fn yield_now() {
    SPENT.set(RESULTS);
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) { Poll::Ready(()) } else { poll(context) }
    })
    .await
}
