//! What a transfer moves, and making a batch of any slice of that.
//!
//! A slice is a range of the bytes that the transfer's pages or ranges would have if they were laid end to end.

use std::iter;
use std::ops::Range;

use super::descriptor::Descriptor;
use super::memory::Memory;
use crate::{Access, Batch, Connection, Error, ErrorKind, PageLayout, Result};

/// The most that one slice has on the fastest rail, but for the rest of a page. It takes 10 µs at 400 Gb/s.
pub(super) const LONGEST_SLICE: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    Write,
    Read,
}

/// The two NICs of a rail, each by its place in its own end's list.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ends {
    pub(super) ours: usize,
    pub(super) theirs: usize,
}

/// All its ranges are within both memories.
pub(super) struct Plan {
    pub(super) verb: Verb,
    pub(super) local: Memory,
    pub(super) remote: Descriptor,
    pub(super) len: usize,
    shape: Shape,
}

enum Shape {
    /// Both memories have one part, and slices are whole pages, so each is a batch of pages.
    Pages {
        layout: PageLayout,
        local: Box<[u32]>,
        remote: Box<[u32]>,
    },
    Ranges(Vec<Piece>),
}

/// A range that is not empty.
struct Piece {
    local: usize,
    remote: u64,
    /// Its place among the transfer's bytes.
    place: Range<usize>,
}

impl Plan {
    pub(super) fn of_pages(
        verb: Verb,
        layout: PageLayout,
        (local, ours): (&Memory, &[u32]),
        (remote, theirs): (&Descriptor, &[u32]),
    ) -> Result<Self> {
        layout.check(local.len(), ours, remote.len(), theirs)?;
        let page_len = layout.page_len();
        if page_len <= LONGEST_SLICE && local.parts_on(0).len() == 1 && remote.keys.parts_on(0).len() == 1 {
            let shape = Shape::Pages { layout, local: ours.into(), remote: theirs.into() };
            return Self::new(verb, local, remote, ours.len() * page_len, shape);
        }
        let (local_stride, remote_stride) = layout.strides();
        let ranges = ours.iter().zip(theirs).map(|(&ours, &theirs)| {
            let start = ours as usize * local_stride;
            (start..start + page_len, u64::from(theirs) * remote_stride)
        });
        Self::of_ranges(verb, local, remote, ranges)
    }

    pub(super) fn of_ranges(
        verb: Verb,
        local: &Memory,
        remote: &Descriptor,
        ranges: impl Iterator<Item = (Range<usize>, u64)>,
    ) -> Result<Self> {
        let mut pieces = Vec::with_capacity(ranges.size_hint().0);
        let mut total = 0;
        for (index, (range, offset)) in ranges.enumerate() {
            let (len, ours, theirs) = (range.len(), local.len(), remote.len());
            if range.start > range.end || range.end > ours || offset > theirs || len as u64 > theirs - offset
            {
                let message = format_args!(
                    "cannot start a transfer: entry {index} pairs {range:?} of our {ours} bytes with offset {offset} of \
                     the peer's {theirs}, which is out of bounds"
                );
                return Err(Error::new(ErrorKind::LimitExceeded, message));
            }
            if len != 0 {
                pieces.push(Piece { local: range.start, remote: offset, place: total..total + len });
                total += len;
            }
        }
        Self::new(verb, local, remote, total, Shape::Ranges(pieces))
    }

    fn new(verb: Verb, local: &Memory, remote: &Descriptor, len: usize, shape: Shape) -> Result<Self> {
        let (name, right) = match verb {
            Verb::Write => ("REMOTE_WRITE", Access::REMOTE_WRITE),
            Verb::Read => ("REMOTE_READ", Access::REMOTE_READ),
        };
        if !remote.keys.access.contains(right) {
            let message = format_args!("cannot start a transfer: the peer's memory lacks {name}");
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        if verb == Verb::Read && !local.parts_on(0)[0].access().contains(Access::LOCAL_WRITE) {
            return Err(Error::from_static(
                ErrorKind::InvalidInput,
                "cannot read into memory that lacks LOCAL_WRITE",
            ));
        }
        Ok(Self { verb, local: local.clone(), remote: remote.clone(), len, shape })
    }

    /// The shortest length of at least `len` that a slice may have.
    pub(super) fn round_up(&self, len: usize) -> usize {
        match &self.shape {
            Shape::Pages { layout, .. } => len.next_multiple_of(layout.page_len()),
            Shape::Ranges(_) => len,
        }
    }

    /// The descriptor must have keys for the peer's NIC.
    pub(super) fn batch<'a>(&self, connection: &'a Connection, ends: Ends, slice: Range<usize>) -> Batch<'a> {
        const CHECKED: &str = "a plan's ranges have been checked";
        let (ours, theirs) = (self.local.parts_on(ends.ours), self.remote.keys.parts_on(ends.theirs));
        let pieces = match &self.shape {
            Shape::Ranges(pieces) => pieces,
            Shape::Pages { layout, local, remote } => {
                let pages = slice.start / layout.page_len()..slice.end / layout.page_len();
                let (local, remote) = (&local[pages.clone()], &remote[pages]);
                let span = ours[0].span(self.local.start()..).expect(CHECKED);
                let region = theirs[0].slice(self.remote.range.start..).expect(CHECKED);
                return match self.verb {
                    Verb::Write => connection.write_pages(*layout, span, local, region, remote),
                    Verb::Read => connection.read_pages(*layout, span, local, region, remote),
                };
            }
        };
        let mut at = slice.start;
        let mut index = pieces.partition_point(|piece| piece.place.end <= at);
        // Each request ends with its piece, with the slice, or with a part of either memory.
        let list = iter::from_fn(|| {
            let piece = pieces.get(index).filter(|_| at < slice.end)?;
            let local = self.local.start() + piece.local + (at - piece.place.start);
            let remote = self.remote.range.start + piece.remote + (at - piece.place.start) as u64;
            let region = &ours[local / ours[0].len()];
            let start = local % ours[0].len();
            let target =
                theirs[(remote / theirs[0].len()) as usize].slice(remote % theirs[0].len()..).expect(CHECKED);
            let len = (piece.place.end.min(slice.end) - at).min(region.len() - start);
            let len = target.len().min(len as u64) as usize;
            at += len;
            index += usize::from(at == piece.place.end);
            Some((region.span(start..start + len).expect(CHECKED), target))
        });
        match self.verb {
            Verb::Write => connection.write_batch(list),
            Verb::Read => connection.read_batch(list),
        }
    }
}
