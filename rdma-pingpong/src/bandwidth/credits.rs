//! perftest's flow control for a send test on iWARP, where a SEND that finds no receive ends the connection.
//!
//! Each key names a word. The receiver WRITEs to the sender's how many messages it has taken, in its own byte order,
//! and the sender stays less than a window ahead of that.

use rdma_core_safe::{Exposed, RemoteRegion, Request, Result};

use super::queue::{RECEIVE_DEPTH, Work};
use crate::wiring::End;

/// How many messages may be on their way, of `total`. perftest keeps that many receives posted, and one more.
fn window(total: u64) -> u64 {
    (total.min(RECEIVE_DEPTH as u64) - 1).max(1)
}

/// The sender's side, for one queue pair.
pub(super) struct Allowance<'a> {
    words: &'a Exposed,
    offset: usize,
    window: u64,
}

impl<'a> Allowance<'a> {
    pub(super) fn new(words: &'a Exposed, lane: usize, total: u64) -> Result<Self> {
        words.write_at(&[0; 4], 4 * lane)?;
        Ok(Self { words, offset: 4 * lane, window: window(total) })
    }

    /// How many messages may have been sent by now, given that `posted` have.
    pub(super) fn limit(&self, posted: u64) -> Result<u64> {
        let mut bytes = [0; 4];
        self.words.read_at(&mut bytes, self.offset)?;
        // The count wraps around. A stock peer's last one for a size can land after the next size has begun.
        let behind = (posted as u32).wrapping_sub(u32::from_ne_bytes(bytes));
        Ok(posted.saturating_sub(behind.into()) + self.window)
    }
}

/// The receiver's side, for one queue pair.
pub(super) struct Grants {
    word: RemoteRegion,
    total: u64,
    told: u64,
}

impl Grants {
    pub(super) fn new(word: RemoteRegion, total: u64) -> Self {
        Self { word, total, told: 0 }
    }

    /// Tells the sender that `taken` messages have had their receives replaced, if that is worth a WRITE.
    ///
    /// It sends no count that the sender could finish without, so none lands during the next size.
    pub(super) fn update(&mut self, end: &End, taken: u64) -> Result<()> {
        let window = window(self.total);
        let is_due = self.told + window < self.total && taken - self.told >= window.div_ceil(3);
        if is_due && end.send_room() != 0 {
            end.post_send(Request::write(&(taken as u32).to_ne_bytes(), self.word), Work::Credit.tag(0))?;
            self.told = taken;
        }
        Ok(())
    }
}
