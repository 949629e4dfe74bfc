//! A list of WRITEs or READs, checked and merged, and how far it has been posted.

use parking_lot::Mutex;
use rdma_core_safe::internal::{Erased, ErrorExt, RegionExt, RequestExt};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{
    Error, ErrorKind, Operation, QueuePairKey, Queues, Region, RemoteKey, RemoteRegion, Request, Result, Span,
};

use super::tag::Tag;
use crate::wake::Wakeups;

/// The longest request that a batch makes. Every port allows this much, and a cancelled batch moves at most a send
/// queue of them more.
const LONGEST: usize = 1 << 20;

/// The length of a batch's pages, and how far apart they start at each end.
///
/// A plain length stands for pages that follow each other with no gap.
///
/// ```
/// use rdma_async::PageLayout;
///
/// // Each of our blocks has 32 KiB, of which the peer takes the first 4 KiB.
/// let layout = PageLayout::new(4096).local_stride(32 << 10);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct PageLayout {
    len: usize,
    local_stride: usize,
    remote_stride: u64,
}

impl PageLayout {
    /// Pages of `len` bytes, with no gaps.
    pub fn new(len: usize) -> Self {
        Self { len, local_stride: len, remote_stride: len as u64 }
    }

    /// Local page `n` starts `n * bytes` into its span. This may not be less than a page's length.
    pub fn local_stride(mut self, bytes: usize) -> Self {
        self.local_stride = bytes;
        self
    }

    /// The same for the peer's pages.
    pub fn remote_stride(mut self, bytes: u64) -> Self {
        self.remote_stride = bytes;
        self
    }

    /// The length of a page.
    pub fn page_len(&self) -> usize {
        self.len
    }

    /// The local and the remote stride.
    pub fn strides(&self) -> (usize, u64) {
        (self.local_stride, self.remote_stride)
    }

    /// Checks two lists of pages against each other and the lengths of their memory, as a batch does before it starts.
    pub fn check(
        &self,
        local_len: usize,
        local_pages: &[u32],
        remote_len: u64,
        remote_pages: &[u32],
    ) -> Result<()> {
        let page_len = self.len;
        if page_len == 0 || local_pages.len() != remote_pages.len() {
            let (ours, theirs) = (local_pages.len(), remote_pages.len());
            let message =
                format_args!("cannot pair {ours} local with {theirs} remote pages of {page_len} bytes");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        check_pages("local", local_pages, page_len, self.local_stride as u64, local_len as u64)?;
        check_pages("remote", remote_pages, page_len, self.remote_stride, remote_len)
    }
}

impl From<usize> for PageLayout {
    fn from(len: usize) -> Self {
        Self::new(len)
    }
}

pub(crate) struct Batch {
    /// WRITE or READ.
    operation: Operation,
    /// A region is held once for each run of pieces that use it, and not for each piece.
    ends: Vec<(Region, RemoteKey)>,
    pieces: Vec<Piece>,
    posted: usize,
    /// The program counts its progress in pages of this length, or else in `totals`.
    page_len: Option<usize>,
    /// The bytes up to the end of each entry of a list.
    totals: Vec<usize>,
    /// How many pieces each of its chains has, but for the last.
    pub(super) chain_len: usize,
    /// How many of the first pieces have completed with success.
    moved: usize,
    /// Whether a piece that has completed is known to have reached the peer.
    pub(super) completes_on_delivery: bool,
    pub(crate) immediate: Option<u32>,
}

/// A connection's finished batches, whose memory its next ones use, so that a run of short batches allocates nothing.
///
/// Nobody waits for the lock, which a forked child may find taken for good.
#[derive(Default)]
#[expect(clippy::vec_box, reason = "the boxes are what is kept")]
pub(crate) struct Spares(Mutex<Vec<Box<Batch>>>);

impl Spares {
    const MOST: usize = 8;
    /// A longer batch's allocations count for little beside its requests.
    const MOST_PIECES: usize = 512;

    pub(crate) fn keep(&self, mut batch: Box<Batch>) {
        if batch.ends.is_empty()
            && batch.pieces.capacity().max(batch.totals.capacity()) <= Self::MOST_PIECES
            && let Some(mut spares) = self.0.try_lock().filter(|spares| spares.len() < Self::MOST)
        {
            batch.pieces.clear();
            batch.totals.clear();
            spares.push(batch);
        }
    }

    fn take(&self, operation: Operation, pieces: usize) -> Box<Batch> {
        let mut batch = match self.0.try_lock().and_then(|mut spares| spares.pop()) {
            Some(mut spare) => {
                let Batch { ends, pieces, totals, .. } = *spare;
                *spare = Batch { ends, pieces, totals, ..Batch::new(operation) };
                spare
            }
            None => Box::new(Batch::new(operation)),
        };
        batch.pieces.reserve_exact(pieces);
        batch
    }
}

/// One request.
#[derive(Clone, Copy)]
struct Piece {
    offset: usize,
    address: u64,
    len: u32,
    /// Its index in `ends`.
    ends: u32,
}

impl Batch {
    pub(crate) fn of_list<'a>(
        spares: &Spares,
        operation: Operation,
        list: impl Iterator<Item = (Span<'a>, RemoteRegion)>,
    ) -> Result<Box<Self>> {
        let mut batch = spares.take(operation, list.size_hint().0);
        batch.totals.reserve_exact(list.size_hint().0);
        for (index, (span, remote)) in list.enumerate() {
            let range = span.range();
            let limit = remote.len();
            if range.len() as u64 > limit {
                let message = format_args!(
                    "cannot start a batch: entry {index} has {} bytes, but its remote region has {limit}",
                    range.len()
                );
                return Err(Error::new(ErrorKind::LimitExceeded, message));
            }
            let ends = batch.use_ends(span.region(), remote.key());
            batch.add(range.start, remote.address(), range.len(), ends);
            batch.totals.push(batch.totals.last().unwrap_or(&0) + range.len());
        }
        batch.merge();
        Ok(batch)
    }

    pub(crate) fn of_pages(
        spares: &Spares,
        operation: Operation,
        layout: PageLayout,
        (local, local_pages): (Span<'_>, &[u32]),
        (remote, remote_pages): (RemoteRegion, &[u32]),
    ) -> Result<Box<Self>> {
        layout.check(local.range().len(), local_pages, remote.len(), remote_pages)?;
        let PageLayout { len: page_len, local_stride, remote_stride } = layout;
        let mut batch = spares.take(operation, local_pages.len());
        batch.page_len = Some(page_len);
        let ends = batch.use_ends(local.region(), remote.key());
        let offset = local.range().start;
        let address = remote.address();
        let starts = local_pages.iter().zip(remote_pages).map(move |(&ours, &theirs)| {
            (offset + ours as usize * local_stride, address + u64::from(theirs) * remote_stride)
        });
        if page_len <= LONGEST {
            let len = page_len as u32;
            batch.pieces.extend(starts.map(move |(offset, address)| Piece { offset, address, len, ends }));
        } else {
            starts.for_each(|(offset, address)| batch.add(offset, address, page_len, ends));
        }
        batch.merge();
        Ok(batch)
    }

    fn new(operation: Operation) -> Self {
        Self {
            operation,
            ends: Vec::new(),
            pieces: Vec::new(),
            posted: 0,
            page_len: None,
            totals: Vec::new(),
            chain_len: 0,
            moved: 0,
            completes_on_delivery: true,
            immediate: None,
        }
    }

    fn use_ends(&mut self, region: &Region, key: RemoteKey) -> u32 {
        if self.ends.last().is_none_or(|last| (&last.0, last.1) != (region, key)) {
            self.ends.push((region.clone(), key));
        }
        self.ends.len() as u32 - 1
    }

    /// Adds a range of any length.
    fn add(&mut self, offset: usize, address: u64, len: usize, ends: u32) {
        for start in (0..len).step_by(LONGEST) {
            let len = LONGEST.min(len - start) as u32;
            self.pieces.push(Piece { offset: offset + start, address: address + start as u64, len, ends });
        }
    }

    /// Joins the pieces that follow each other at both ends.
    fn merge(&mut self) {
        self.pieces.dedup_by(|next, piece| {
            let joins = piece.offset + piece.len as usize == next.offset
                && (piece.address + u64::from(piece.len), piece.ends) == (next.address, next.ends)
                && (piece.len + next.len) as usize <= LONGEST;
            if joins {
                piece.len += next.len;
            }
            joins
        });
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

    /// How many pieces make its next chain, if that may have so many `bytes`. A first piece that is longer is cut in two.
    pub(super) fn cut_chain(&mut self, mut bytes: usize) -> usize {
        let first = self.pieces[self.posted];
        if first.len as usize > bytes {
            let len = bytes as u32;
            let rest = Piece {
                offset: first.offset + bytes,
                address: first.address + u64::from(len),
                len: first.len - len,
                ..first
            };
            self.pieces.splice(self.posted..=self.posted, [Piece { len, ..first }, rest]);
        }
        let fits =
            |piece: &&Piece| bytes.checked_sub(piece.len as usize).inspect(|&left| bytes = left).is_some();
        self.pieces[self.posted..].iter().take(self.chain_len).take_while(fits).count()
    }

    /// Notes the success of its oldest chain. None follows a failure.
    pub(super) fn on_chain_moved(&mut self) {
        self.moved = self.posted.min(self.moved + self.chain_len);
    }

    /// Notes the success of so many more pieces.
    pub(crate) fn on_pieces_moved(&mut self, count: usize) {
        self.moved += count;
    }

    /// The bytes of the pieces that have completed with success.
    pub(crate) fn completed_bytes(&self) -> usize {
        self.pieces[..self.moved].iter().map(|piece| piece.len as usize).sum()
    }

    /// How many of its first bytes are known to have moved.
    fn known_bytes(&self) -> usize {
        if self.completes_on_delivery { self.completed_bytes() } else { 0 }
    }

    /// How many pages or entries lie wholly within its first `bytes`.
    pub(crate) fn entries_within(&self, bytes: usize) -> usize {
        match self.page_len {
            Some(len) => bytes / len,
            None => self.totals.partition_point(|&total| total <= bytes),
        }
    }

    /// Makes its error say how far it is known to have got.
    pub(crate) fn locate(&self, error: Error) -> Error {
        error.with_posted(self.entries_within(self.known_bytes()))
    }

    /// How many requests are still to be posted, without the immediate's.
    pub(crate) fn remaining(&self) -> usize {
        self.pieces.len() - self.posted
    }

    /// The peer's side of its first request, which is empty if it has none.
    pub(super) fn first_remote(&self) -> RemoteRegion {
        let remote = |first: &Piece| {
            RemoteRegion::new(first.address, first.len.into(), self.ends[first.ends as usize].1).ok()
        };
        self.pieces.first().and_then(remote).unwrap_or_default()
    }

    /// A request on each of its regions, and that of `immediate`, by which the queue can tell whether it would take them all.
    pub(super) fn samples(&self, immediate: Option<u32>) -> impl Iterator<Item = Request<'_, Erased>> {
        let spans = self.ends.iter().filter_map(|(region, _)| region.span(..0).ok());
        let samples = spans.map(|span| span_request(self.operation, span, RemoteRegion::default()));
        samples.chain(immediate.map(|value| immediate_request(value).erase_transport()))
    }

    /// Posts the next `count` pieces as one chain. They count as posted even if that fails.
    ///
    /// With one copy of this, the compiler keeps the pieces' iterator inline.
    #[inline(never)]
    pub(super) fn post(
        &mut self,
        queues: &mut Queues,
        key: QueuePairKey<Erased>,
        count: usize,
        tag: Tag,
    ) -> Result<()> {
        self.posted += count;
        let ends = &self.ends[..];
        let pieces = self.pieces[self.posted - count..self.posted].iter().map(
            #[cfg_attr(not(debug_assertions), inline(always))]
            move |&Piece { offset, address, len, ends: index }| {
                const CHECKED: &str = "a batch's ranges have been checked";
                let (region, key) = &ends[index as usize];
                let span = region.span(offset..offset + len as usize).expect(CHECKED);
                (span, RemoteRegion::new(address, len.into(), *key).expect(CHECKED))
            },
        );
        queues.post_chain(key, self.operation, pieces, tag.0)
    }

    /// Lets go of the regions, and returns the request that carries the immediate, if there is one.
    ///
    /// This happens under the lock, so that a task that is told of the end finds its region free.
    pub(super) fn finish(&mut self, wakeups: &mut Wakeups) -> Option<Request<'static, Erased>> {
        self.release(wakeups);
        let request = immediate_request(self.immediate?);
        // A WRITE never passes an earlier one, but it does pass a READ.
        Some(if self.operation == Operation::Read { request.fenced() } else { request }.erase_transport())
    }

    pub(super) fn release(&mut self, wakeups: &mut Wakeups) {
        self.ends.drain(..).for_each(|(region, _)| wakeups.drop_slowly(region.recycle()));
    }
}

/// The SEND, WRITE or READ of a span.
#[inline]
pub(crate) fn span_request(
    operation: Operation,
    span: Span<'_>,
    remote: RemoteRegion,
) -> Request<'_, Erased> {
    let request = match operation {
        Operation::Read => Request::read_into(span, remote),
        Operation::Send => Request::send(span),
        _ => Request::write(span, remote),
    };
    request.erase_transport()
}

fn immediate_request(value: u32) -> Request<'static, Rc> {
    Request::write(b"", RemoteRegion::default()).immediate(value)
}

fn check_pages(side: &str, pages: &[u32], page_len: usize, stride: u64, len: u64) -> Result<()> {
    if stride < page_len as u64 {
        let message = format_args!(
            "cannot start a batch: {side} pages of {page_len} bytes would overlap at a stride of {stride}"
        );
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    // The last page needs only its own length.
    let count = len.checked_sub(page_len as u64).map_or(0, |rest| rest / stride + 1);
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
