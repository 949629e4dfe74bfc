//! Watching a descriptor with async-io.

use std::io;
use std::task::{Context, Poll, Waker};

use async_io::Async;

/// Wakes `waker` once, when the descriptor is readable, and never during this call.
pub(super) fn watch<T>(source: &Async<T>, waker: &Waker) -> io::Result<()> {
    // The registration is level-triggered, so the readiness of the last round can be ignored.
    while let Poll::Ready(result) = source.poll_readable(&mut Context::from_waker(waker)) {
        result?;
    }
    Ok(())
}
