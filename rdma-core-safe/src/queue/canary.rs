//! Noticing a READ that Soft-RoCE cut short.
//!
//! If a READ of several packets is repeated while its earlier responses still arrive, that device can
//! fail the queue pair and yet report the half-filled READ as a success. It fills a buffer in order, so
//! a secret word at the buffer's end gives that away.

use crate::memory::Buffer;
use crate::values::Mtu;

#[derive(Clone, Copy)]
pub(crate) struct Canary(u64);

impl Canary {
    pub(crate) fn new() -> Self {
        Self(fastrand::u64(..))
    }

    /// It differs for each request, since a failed READ's buffer may find its way to the peer.
    fn word(self, id: u64) -> [u8; 8] {
        self.0.wrapping_add(id).to_ne_bytes()
    }

    /// Marks the buffer of the READ with this id, and tells whether it needed that.
    pub(super) fn plant(self, id: u64, buffer: &mut Buffer) -> bool {
        place(buffer).map(|word| *word = self.word(id)).is_some()
    }

    pub(super) fn survives(self, id: u64, buffer: &mut Buffer) -> bool {
        place(buffer).is_some_and(|word| *word == self.word(id))
    }
}

fn place(buffer: &mut Buffer) -> Option<&mut [u8; 8]> {
    let may_be_split = buffer.chain_len() > Mtu::MIN.bytes();
    buffer.last_segment().last_chunk_mut().filter(|_| may_be_split)
}
