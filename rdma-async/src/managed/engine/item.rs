//! One entry of the inbound queue: a message at any stage of arriving, or some of a stream.

use std::mem;
use std::ops::Deref;

/// A whole message, or some of a stream.
pub(crate) enum Contents<B> {
    Pinned(B),
    Heap(Vec<u8>),
}

impl<B: Deref<Target = [u8]>> Deref for Contents<B> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Pinned(buffer) => buffer,
            Self::Heap(bytes) => bytes,
        }
    }
}

pub(super) enum Storage<B> {
    Missing,
    Here(Contents<B>),
    /// The device or a job has it.
    Away,
}

pub(super) struct Item<B> {
    pub(super) kind: Kind,
    pub(super) storage: Storage<B>,
    pub(super) len: usize,
    pub(super) immediate: Option<u32>,
    /// What it counts against the byte window.
    pub(super) charge: usize,
    /// The bytes that have come as parts, or have been offered as pieces.
    pub(super) offered: usize,
    pub(super) unfetched_pieces: usize,
    /// Whether it was already waiting for the program at the last look.
    pub(super) is_stale: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Message,
    Stream,
    /// A message that its sender has withdrawn.
    Aborted,
}

impl<B> Item<B> {
    pub(super) fn new(kind: Kind, storage: Storage<B>, len: usize, immediate: Option<u32>) -> Self {
        let offered = if matches!(storage, Storage::Missing) { 0 } else { len };
        Self { kind, storage, len, immediate, charge: 0, offered, unfetched_pieces: 0, is_stale: false }
    }

    #[inline]
    pub(super) fn is_whole(&self) -> bool {
        self.offered == self.len && self.unfetched_pieces == 0
    }

    pub(super) fn take_contents(&mut self) -> Option<Contents<B>> {
        match mem::replace(&mut self.storage, Storage::Away) {
            Storage::Here(contents) => Some(contents),
            other => {
                self.storage = other;
                None
            }
        }
    }
}
