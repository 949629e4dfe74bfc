//! Waiting for completions by polling without pause.

use std::{future, thread};

use rdma_core_safe::{Completion, CompletionQueue, Result};

use crate::watchdog::Progress;

/// Empty polls between offers of the CPU. A software device needs it to deliver anything.
const POLLS_PER_YIELD: u32 = 1024;

/// Spins until something completes. It is pending only once the watchdog has ended the run.
#[inline]
pub(crate) async fn until_completion(
    queue: &CompletionQueue,
    completions: &mut Vec<Completion>,
    progress: &Progress,
) -> Result<()> {
    let mut polls = 0u32;
    while queue.poll(completions)? == 0 {
        polls = polls.wrapping_add(1);
        if polls.is_multiple_of(POLLS_PER_YIELD) {
            if progress.has_stalled() {
                return future::pending().await;
            }
            thread::yield_now();
        }
    }
    Ok(())
}
