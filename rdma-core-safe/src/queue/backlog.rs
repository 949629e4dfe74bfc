//! Completions that wait for the next poll: those that a reset or a drop has drained, and those of cancelled requests.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::device::Timestamp;
use crate::raw;
use crate::work::Completion;

#[derive(Default)]
pub(crate) struct Backlog {
    entries: VecDeque<Entry>,
    /// Set while it may hold a raw request's, for a raw poll to read without the lock.
    pub(super) has_raw: Arc<AtomicBool>,
}

struct Entry {
    completion: Completion,
    timestamp: Option<Timestamp>,
    /// For a raw request, what the device wrote.
    raw: Option<raw::Completion>,
}

impl Backlog {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Adds the completion of a request that the device has not completed.
    pub(super) fn push(&mut self, completion: Completion) {
        self.entries.push_back(Entry { completion, timestamp: None, raw: None });
    }

    /// Adds a completion that the device's `proof` has brought about.
    pub(super) fn push_proven(
        &mut self,
        completion: Completion,
        proof: &raw::Completion,
        timestamp: Option<Timestamp>,
    ) {
        let raw = (proof.tag() <= raw::MAX_TAG).then(|| proof.clone());
        if raw.is_some() {
            self.has_raw.store(true, Relaxed);
        }
        // An unsignalled send gets the timestamp of the completion that proved it finished, if that succeeded.
        let timestamp = timestamp.filter(|_| completion.is_success() && proof.is_success());
        self.entries.push_back(Entry { completion, timestamp, raw });
    }

    pub(super) fn pop(&mut self) -> Option<(Completion, Option<Timestamp>)> {
        self.entries.pop_front().map(|entry| (entry.completion, entry.timestamp))
    }

    /// Moves the raw requests' completions to `out`, and returns how many.
    pub(super) fn take_raw(&mut self, out: &mut [raw::Completion]) -> usize {
        let mut count = 0;
        self.entries.retain(|entry| {
            let (Some(raw), Some(place)) = (&entry.raw, out.get_mut(count)) else { return true };
            *place = raw.clone();
            count += 1;
            false
        });
        self.has_raw.store(count == out.len(), Relaxed);
        count
    }
}
