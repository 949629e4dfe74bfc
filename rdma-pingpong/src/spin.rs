//! Waiting for completions by polling without pause.

use std::{future, thread};

use rdma_core_safe::{Completion, CompletionQueue, Result};

use crate::watchdog::Progress;

/// Empty polls between offers of the CPU. A software device needs it to deliver anything.
const POLLS_PER_YIELD: u32 = 1024;

/// Spins until something completes, or it has offered the CPU once. It is pending only once the watchdog has ended the run.
#[inline]
pub(crate) async fn poll_for_a_while(
    queue: &CompletionQueue,
    completions: &mut Vec<Completion>,
    progress: &Progress,
) -> Result<()> {
    for _ in 0..POLLS_PER_YIELD {
        if queue.poll(completions)? != 0 {
            return Ok(());
        }
    }
    if progress.has_stalled() {
        return future::pending().await;
    }
    thread::yield_now();
    Ok(())
}
