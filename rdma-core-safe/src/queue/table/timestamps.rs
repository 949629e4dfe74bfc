//! Handing out completions with their timestamps.
//!
//! A [`Completion`] has no room for one, which would cost every queue a store. So they wait beside the batch, and
//! beside the backlog, which has one for each of its successful completions.

use super::{BATCH, POLL_FAILED, Table};
use crate::device::Timestamp;
use crate::error::{Error, ErrorKind, Result};
use crate::work::Completion;

impl Table {
    /// As [`poll`](Self::poll).
    pub(in crate::queue) fn poll_timed(
        &mut self,
        mut each: impl FnMut(&mut Self, Completion, Option<Timestamp>),
    ) -> Result<usize> {
        if !self.poller.as_ref().is_some_and(|poller| poller.state().has_timestamps()) {
            let message = "cannot poll for timestamps: the completion queue was built without `timestamps`";
            return Err(Error::from_static(ErrorKind::InvalidState, message));
        }
        let (mut count, mut may_have_more) = (0, true);
        loop {
            if let Some((completion, timestamp)) = self.next_of_backlog().or_else(|| self.route_next_timed())
            {
                each(self, completion, timestamp);
                count += 1;
            } else if may_have_more && count < BATCH {
                match self.fetch() {
                    None if count == 0 => return Err(POLL_FAILED),
                    fetched => may_have_more = fetched == Some(BATCH),
                }
            } else {
                return Ok(count);
            }
        }
    }

    /// An unsignalled send gets the timestamp of the completion that proved it finished, if that succeeded.
    pub(super) fn route_next_timed(&mut self) -> Option<(Completion, Option<Timestamp>)> {
        let mut index = 0;
        let completion = self.route_next(|proof| index = proof)?;
        let is_stamped = completion.is_success() && self.batch[index as usize].is_success();
        let poller = self.poller.as_ref().filter(|_| is_stamped);
        Some((completion, poller.and_then(|poller| poller.state().timestamp(index))))
    }
}
