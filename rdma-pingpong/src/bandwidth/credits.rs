//! perftest's flow control for a send test on iWARP, where a SEND that finds no receive ends the connection.
//!
//! Each end's key names a word. The server WRITEs to the client's how many messages it has taken, in its own
//! byte order, and the client stays less than a window ahead of that.

use rdma_core_safe::{Exposed, RemoteRegion, Request, Result};

use super::queue::{Queue, RECEIVE_DEPTH};

/// How many messages may be on their way, of `total`. perftest keeps that many receives posted, and one more.
fn window(total: usize) -> usize {
    (RECEIVE_DEPTH.min(total) - 1).max(1)
}

/// The client's side.
pub(super) struct Allowance<'a> {
    word: &'a Exposed,
    window: usize,
}

impl<'a> Allowance<'a> {
    pub(super) fn new(word: &'a Exposed, total: usize) -> Result<Self> {
        word.write_at(&[0; 4], 0)?;
        Ok(Self { word, window: window(total) })
    }

    /// How many messages may have been sent by now, given that `posted` have.
    pub(super) fn limit(&self, posted: usize) -> Result<usize> {
        let mut bytes = [0; 4];
        self.word.read_at(&mut bytes, 0)?;
        // A stock server's last count for one size can land after the next size has begun.
        let taken = Some(u32::from_ne_bytes(bytes) as usize).filter(|&taken| taken <= posted);
        Ok(taken.unwrap_or(0) + self.window)
    }
}

/// The server's side.
pub(super) struct Grants {
    word: RemoteRegion,
    total: usize,
    told: usize,
}

impl Grants {
    pub(super) fn new(word: RemoteRegion, total: usize) -> Self {
        Self { word, total, told: 0 }
    }

    /// Tells the client that `taken` messages have had their receives replaced, if that is worth a WRITE.
    ///
    /// It sends no count that the client could finish without, so none lands during the next size.
    pub(super) fn update(&mut self, queue: &Queue, taken: usize) -> Result<()> {
        let window = window(self.total);
        let is_due = self.told + window < self.total && taken - self.told >= window.div_ceil(3);
        if is_due && queue.pair.send_room() != 0 {
            queue.pair.post_send(Request::write(&(taken as u32).to_ne_bytes(), self.word), 0)?;
            self.told = taken;
        }
        Ok(())
    }
}
