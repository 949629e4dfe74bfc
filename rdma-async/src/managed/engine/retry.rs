//! Asking for memory again, while a shortage lasts.
//!
//! Nothing announces that locked memory has come free: the program may drop a buffer or a region at any time.
//! So this asks again on a timer, less and less often.

use std::time::{Duration, Instant};

use super::host::{Host, Memory, Outlook};

/// How long a shortage may last, with no transfer moving, before a task is told of it. Unread messages of other
/// connections take up to two seconds to give their memory back.
pub(super) const GRACE: Duration = Duration::from_secs(3);

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Retry {
    is_running: bool,
    paused_until: Option<Instant>,
    /// Whether only `hurry` lets it start again. Each attempt makes every pool give its idle memory back.
    is_hopeless: bool,
    pause: Duration,
    stalled_since: Option<Instant>,
}

impl Retry {
    /// Whether to start the job now. It then counts as running.
    pub(super) fn start(&mut self) -> bool {
        !self.is_paused() && !std::mem::replace(&mut self.is_running, true)
    }

    pub(super) fn is_paused(&self) -> bool {
        self.paused_until.is_some() || self.is_hopeless
    }

    /// Starts the patience again, because what it serves has moved on without it.
    #[inline]
    pub(super) fn note_progress(&mut self) {
        self.stalled_since = None;
    }

    /// Ends the job, and forgets any shortage.
    pub(super) fn reset(&mut self) {
        *self = Self::default();
    }

    /// Ends the job and pauses. Returns whether the shortage has outlasted `patience`.
    pub(super) fn fail<M: Memory>(
        &mut self,
        host: &mut impl Host<M>,
        outlook: Outlook,
        patience: Duration,
    ) -> bool {
        if outlook == Outlook::Hopeless {
            *self = Self { is_hopeless: true, ..Self::default() };
            return true;
        }
        let now = host.now();
        let since = self.stalled_since.filter(|_| outlook != Outlook::Easing).unwrap_or(now);
        let pause = (2 * self.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        *self = Self {
            is_running: false,
            paused_until: Some(now + pause),
            pause,
            stalled_since: Some(since),
            is_hopeless: false,
        };
        host.tick_at(now + pause);
        now - since >= patience
    }

    /// Makes the next `start` succeed unless the job is running, and starts the patience again.
    pub(super) fn hurry(&mut self) {
        *self = Self { is_running: self.is_running, ..Self::default() };
    }

    /// Returns whether a pause has just ended.
    pub(super) fn tick<M: Memory>(&mut self, host: &mut impl Host<M>, now: Instant) -> bool {
        let has_ended = self.paused_until.take_if(|until| *until <= now).is_some();
        self.paused_until.into_iter().for_each(|until| host.tick_at(until));
        has_ended
    }
}
