//! The pieces that the peer has offered, until it has been told that they are fetched.

use std::collections::VecDeque;

use rdma_core_safe::RemoteRegion;

/// What is left to read of a piece.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    /// The number of its message, and its place there.
    pub(super) number: u64,
    pub(super) offset: usize,
    pub(super) region: RemoteRegion,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Waiting,
    Reading,
    Read,
}

/// READs end in the order in which they start. But one that is refused starts again, so pieces can be finished
/// out of their order, and the peer hears only how many are finished from the oldest on.
#[derive(Default)]
pub(super) struct Pieces {
    all: VecDeque<(Piece, Stage)>,
    /// The places in `all` of those that are being read, in the order of their READs.
    reading: VecDeque<usize>,
    waiting: usize,
}

impl Pieces {
    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    #[inline]
    pub(super) fn has_waiting(&self) -> bool {
        self.waiting != 0
    }

    pub(super) fn push(&mut self, piece: Piece) {
        self.all.push_back((piece, Stage::Waiting));
        self.waiting += 1;
    }

    /// The oldest that waits, with its place.
    pub(super) fn next(&self) -> Option<(usize, Piece)> {
        let place = self.all.iter().position(|(_, stage)| *stage == Stage::Waiting)?;
        Some((place, self.all[place].0))
    }

    pub(super) fn start(&mut self, place: usize) {
        (self.all[place].1, self.waiting) = (Stage::Reading, self.waiting - 1);
        self.reading.push_back(place);
    }

    /// Notes that the oldest READ has brought `len` more bytes.
    pub(super) fn advance(&mut self, len: usize) {
        let (piece, _) = &mut self.all[self.reading[0]];
        piece.offset += len;
        piece.region = piece.region.slice(len as u64..).expect("a READ stays within its piece");
    }

    /// Ends the oldest READ. Returns its message's number, and how many pieces the peer can now be told of.
    pub(super) fn end(&mut self, is_whole: bool) -> (u64, u32) {
        let (piece, stage) = &mut self.all[self.reading.pop_front().expect("each READ has its piece")];
        *stage = if is_whole { Stage::Read } else { Stage::Waiting };
        self.waiting += usize::from(!is_whole);
        let number = piece.number;
        let count = std::iter::from_fn(|| self.all.pop_front_if(|(_, stage)| *stage == Stage::Read)).count();
        self.reading.iter_mut().for_each(|place| *place -= count);
        (number, count as u32)
    }
}
