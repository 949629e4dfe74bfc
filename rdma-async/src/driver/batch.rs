//! A list of WRITEs or READs, checked and merged, and how far it has been posted.

use rdma_core_safe::transport::{Erased, Rc};
use rdma_core_safe::{Error, ErrorKind, Operation, Region, RemoteKey, RemoteRegion, Request, Result, Span};

use crate::wake::Wakeups;

/// The longest request that a batch makes. Every port allows this much, and a request of another task
/// waits behind at most a send queue of them.
const LONGEST: usize = 1 << 20;

pub(crate) struct Batch {
    /// WRITE or READ.
    operation: Operation,
    /// A region is held once for each run of pieces that use it, and not for each piece.
    ends: Vec<(Region, RemoteKey)>,
    pieces: Vec<Piece>,
    posted: usize,
    /// If it goes out [a front at a time](Self::split_off_front): the piece that the latest front starts in, and
    /// how many pieces the device has had some of.
    front_start: usize,
    begun: usize,
    pub(crate) immediate: Option<u32>,
}

/// One request.
#[derive(Clone, Copy, Default)]
struct Piece {
    offset: usize,
    address: u64,
    len: u32,
    /// Its index in `ends`.
    ends: u32,
}

impl Batch {
    pub(crate) fn of_list<'a>(
        operation: Operation,
        list: impl Iterator<Item = (Span<'a>, RemoteRegion)>,
    ) -> Result<Self> {
        let mut batch = Self::new(operation, list.size_hint().0);
        let mut open = Piece::default();
        for (index, (span, remote)) in list.enumerate() {
            let (range, limit) = (span.range(), remote.len());
            if range.len() as u64 > limit {
                let message = format_args!(
                    "cannot start a batch: entry {index} has {} bytes, but its remote region has {limit}",
                    range.len()
                );
                return Err(Error::new(ErrorKind::LimitExceeded, message));
            }
            let ends = batch.use_ends(span.region(), remote.key());
            batch.add(&mut open, range.start, remote.address(), range.len(), ends);
        }
        batch.close(open);
        Ok(batch)
    }

    pub(crate) fn of_pages(
        operation: Operation,
        page_len: usize,
        (local, local_pages): (Span<'_>, &[u32]),
        (remote, remote_pages): (RemoteRegion, &[u32]),
    ) -> Result<Self> {
        if page_len == 0 || local_pages.len() != remote_pages.len() {
            let (ours, theirs) = (local_pages.len(), remote_pages.len());
            let message =
                format_args!("cannot pair {ours} local with {theirs} remote pages of {page_len} bytes");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        check_pages("local", local_pages, page_len, local.range().len() as u64)?;
        check_pages("remote", remote_pages, page_len, remote.len())?;
        let mut batch = Self::new(operation, local_pages.len());
        let (ends, mut open) = (batch.use_ends(local.region(), remote.key()), Piece::default());
        let (offset, address) = (local.range().start, remote.address());
        for (&ours, &theirs) in local_pages.iter().zip(remote_pages) {
            let (offset, address) =
                (offset + ours as usize * page_len, address + u64::from(theirs) * page_len as u64);
            batch.add(&mut open, offset, address, page_len, ends);
        }
        batch.close(open);
        Ok(batch)
    }

    fn new(operation: Operation, pieces: usize) -> Self {
        let pieces = Vec::with_capacity(pieces);
        Self { operation, ends: Vec::new(), pieces, posted: 0, front_start: 0, begun: 0, immediate: None }
    }

    fn use_ends(&mut self, region: &Region, key: RemoteKey) -> u32 {
        if self.ends.last().is_none_or(|last| (&last.0, last.1) != (region, key)) {
            self.ends.push((region.clone(), key));
        }
        self.ends.len() as u32 - 1
    }

    /// Adds a range, as part of the `open` piece if it follows that at both ends. Otherwise it opens another.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn add(&mut self, open: &mut Piece, mut offset: usize, mut address: u64, mut len: usize, ends: u32) {
        let end = (open.offset + open.len as usize, open.address + u64::from(open.len), open.ends);
        if end == (offset, address, ends) && open.len as usize + len <= LONGEST {
            open.len += len as u32;
            return;
        }
        self.close(*open);
        while len > LONGEST {
            self.close(Piece { offset, address, len: LONGEST as u32, ends });
            (offset, address, len) = (offset + LONGEST, address + LONGEST as u64, len - LONGEST);
        }
        *open = Piece { offset, address, len: len as u32, ends };
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn close(&mut self, piece: Piece) {
        if piece.len != 0 {
            self.pieces.push(piece);
        }
    }

    pub(crate) fn operation(&self) -> Operation {
        self.operation
    }

    /// The bytes that are still to be posted.
    pub(crate) fn bytes(&self) -> usize {
        self.bytes_of_next(self.remaining())
    }

    pub(super) fn bytes_of_next(&self, count: usize) -> usize {
        self.pieces[self.posted..][..count].iter().map(|piece| piece.len as usize).sum()
    }

    /// Makes a batch of its next `len` bytes. That has all its regions, so that they are checked from the start.
    pub(crate) fn split_off_front(&mut self, mut len: usize, immediate: Option<u32>) -> Self {
        let mut front = Self { ends: self.ends.clone(), immediate, ..Self::new(self.operation, 0) };
        self.front_start = self.posted;
        while len != 0 {
            let rest = &mut self.pieces[self.posted];
            let taken = len.min(rest.len as usize);
            front.pieces.push(Piece { len: taken as u32, ..*rest });
            (rest.offset, rest.address, rest.len) =
                (rest.offset + taken, rest.address + taken as u64, rest.len - taken as u32);
            (self.posted, len) = (self.posted + usize::from(rest.len == 0), len - taken);
        }
        front
    }

    /// Notes that the latest front has ended, with `count` of its pieces posted.
    pub(crate) fn on_front_ended(&mut self, count: usize) {
        self.begun = self.begun.max(self.front_start + count);
    }

    /// How many pieces the fronts have posted, in whole or in part.
    pub(crate) fn begun(&self) -> usize {
        self.begun
    }

    /// How many requests are still to be posted, without the immediate's.
    pub(super) fn remaining(&self) -> usize {
        self.pieces.len() - self.posted
    }

    /// The peer's side of its first request, which is empty if it has none.
    pub(super) fn first_remote(&self) -> RemoteRegion {
        let remote = |first: &Piece| {
            RemoteRegion::new(first.address, first.len.into(), self.ends[first.ends as usize].1).ok()
        };
        self.pieces.first().and_then(remote).unwrap_or_default()
    }

    /// A request on each of its regions, and its immediate's, by which the queue can tell whether it would take them all.
    pub(super) fn samples(&self) -> impl Iterator<Item = Request<'_, Rc>> {
        let spans = self.ends.iter().filter_map(|(region, _)| region.span(..0).ok());
        let samples = spans.map(|span| match self.operation {
            Operation::Read => Request::read_into(span, RemoteRegion::default()),
            _ => Request::write(span, RemoteRegion::default()),
        });
        samples
            .chain(self.immediate.map(|value| Request::write(b"", RemoteRegion::default()).immediate(value)))
    }

    /// The next `count` pieces, which then count as posted.
    #[inline]
    pub(super) fn take(&mut self, count: usize) -> impl ExactSizeIterator<Item = (Span<'_>, RemoteRegion)> {
        self.posted += count;
        let ends = &self.ends[..];
        self.pieces[self.posted - count..self.posted].iter().map(
            #[cfg_attr(not(debug_assertions), inline(always))]
            move |&Piece { offset, address, len, ends: index }| {
                const CHECKED: &str = "a batch's ranges have been checked";
                let (region, key) = &ends[index as usize];
                let span = region.span(offset..offset + len as usize).expect(CHECKED);
                (span, RemoteRegion::new(address, len.into(), *key).expect(CHECKED))
            },
        )
    }

    /// Lets go of the regions, and returns the request that carries the immediate, if there is one.
    ///
    /// This happens under the lock, so that a task that is told of the end finds its region free.
    pub(super) fn finish(&mut self, wakeups: &mut Wakeups) -> Option<Request<'static, Erased>> {
        self.release(wakeups);
        let request = Request::<Rc>::write(b"", RemoteRegion::default()).immediate(self.immediate?);
        // A WRITE never passes an earlier one, but it does pass a READ.
        Some(if self.operation == Operation::Read { request.fenced() } else { request }.erase_transport())
    }

    pub(crate) fn release(&mut self, wakeups: &mut Wakeups) {
        self.ends.drain(..).for_each(|(region, _)| wakeups.drop_slowly(region.recycle()));
    }
}

fn check_pages(side: &str, pages: &[u32], page_len: usize, len: u64) -> Result<()> {
    let count = len / page_len as u64;
    match pages.iter().copied().max().filter(|&last| u64::from(last) >= count) {
        None => Ok(()),
        Some(last) => Err(Error::new(
            ErrorKind::LimitExceeded,
            format_args!(
                "cannot start a batch: {side} page {last} is out of bounds, as that memory has {count} pages of {page_len} bytes"
            ),
        )),
    }
}
