//! Many WRITEs or READs under one future.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, future};

use rdma_core_safe::internal::ErrorExt;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Operation, RemoteRegion, Result, Span};

use super::connection::Connection;
use super::queue::Queue;
use crate::driver::{self, PageLayout, Pending};

impl Connection<Rc> {
    /// Writes page `local_pages[i]` of `local` to page `remote_pages[i]` of `remote`, for every `i`.
    ///
    /// `layout` is the length of a page, or a [`PageLayout`] with a stride for each end. [`Batch`] has an example, and the cancel safety.
    pub fn write_pages<'a, 'b>(
        &'a self,
        layout: impl Into<PageLayout>,
        local: impl Into<Span<'b>>,
        local_pages: &[u32],
        remote: RemoteRegion,
        remote_pages: &[u32],
    ) -> Batch<'a> {
        self.pages(Operation::Write, layout.into(), (local.into(), local_pages), (remote, remote_pages))
    }

    /// As [`write_pages`](Self::write_pages), but reads the remote pages into the local ones.
    pub fn read_pages<'a, 'b>(
        &'a self,
        layout: impl Into<PageLayout>,
        local: impl Into<Span<'b>>,
        local_pages: &[u32],
        remote: RemoteRegion,
        remote_pages: &[u32],
    ) -> Batch<'a> {
        self.pages(Operation::Read, layout.into(), (local.into(), local_pages), (remote, remote_pages))
    }

    /// Writes each span to the start of its remote region, in order. See [`Batch`].
    pub fn write_batch<'a, 'b>(
        &'a self,
        list: impl IntoIterator<Item = (Span<'b>, RemoteRegion)>,
    ) -> Batch<'a> {
        self.list(Operation::Write, list.into_iter())
    }

    /// Fills each span from the start of its remote region. See [`Batch`].
    pub fn read_batch<'a, 'b>(
        &'a self,
        list: impl IntoIterator<Item = (Span<'b>, RemoteRegion)>,
    ) -> Batch<'a> {
        self.list(Operation::Read, list.into_iter())
    }

    fn pages(
        &self,
        operation: Operation,
        layout: PageLayout,
        local: (Span<'_>, &[u32]),
        remote: (RemoteRegion, &[u32]),
    ) -> Batch<'_> {
        Batch::new(self, driver::Batch::of_pages(&self.queue.spare_batches, operation, layout, local, remote))
    }

    fn list<'b>(
        &self,
        operation: Operation,
        list: impl Iterator<Item = (Span<'b>, RemoteRegion)>,
    ) -> Batch<'_> {
        Batch::new(self, driver::Batch::of_list(&self.queue.spare_batches, operation, list))
    }
}

/// Any number of WRITEs or READs on [`Region`](crate::Region)s, which finishes when all have completed.
///
/// Every range is checked before anything is posted. Ranges that follow each other at both ends are merged. The
/// rest go out in chains of up to 32, with one doorbell and one completion for each. What is started later on the
/// connection waits for all of them to be posted. After a failure, [`Error::posted`](crate::Error::posted) says how
/// many of its first pages or entries are known to have moved.
///
/// ```
/// use rdma_async::{Access, Connection, Options, Region};
///
/// # async_io::block_on(async {
/// # let options = Options::new();
/// # let (sender, receiver): (Connection, Connection) = (Connection::unconnected(&options)?, Connection::unconnected(&options)?);
/// # sender.connect_to(&receiver.endpoint()?)?;
/// # receiver.connect_to(&sender.endpoint()?)?;
/// let source = Region::from_vec(sender.resources().domain(), b"aabbccdd".to_vec(), Access::empty())?;
/// let target = Region::from_vec(receiver.resources().domain(), b"......".to_vec(), Access::REMOTE_WRITE)?;
/// let mut arrivals = receiver.count_immediates(7)?;
///
/// // Pages of 2 bytes: the fourth and the second go to the first and the third.
/// sender.write_pages(2, &source, &[3, 1], target.remote(), &[0, 2]).immediate(7).await?;
/// arrivals.wait(1).await?;
/// assert_eq!(target.into_owner::<Vec<u8>>()?, b"dd..bb");
/// # Ok::<(), rdma_async::Error>(()) }).unwrap();
/// ```
///
/// # Cancel safety
///
/// Dropping it withdraws what has not been posted, and the immediate. What was posted still takes effect,
/// and keeps its region alive until the device has finished. To learn how far it got and when it is over,
/// [`cancel`](Self::cancel) it. If it is forgotten, it goes on.
#[must_use = "futures do nothing unless you `.await` or poll them"]
pub struct Batch<'a> {
    queue: &'a Queue<Rc>,
    /// Until it is submitted.
    list: Option<Result<Box<driver::Batch>>>,
    pending: Pending<'a>,
}

/// How far a [cancelled](Batch::cancel) batch got. Nothing more of it moves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Moved {
    /// How many of its first pages or entries have moved whole.
    pub count: usize,
    /// How many bytes have moved. They end within the next page or entry only if that is longer than 1 MiB.
    pub bytes: usize,
    /// Whether nothing was left to withdraw, so that its immediate has arrived too.
    pub is_complete: bool,
}

impl<'a> Batch<'a> {
    fn new(connection: &'a Connection<Rc>, list: Result<Box<driver::Batch>>) -> Self {
        Self { queue: &connection.queue, list: Some(list), pending: Pending::new(&connection.queue.handle) }
    }

    /// Ends it with an empty WRITE that carries `value`, which arrives after all its data has moved.
    ///
    /// The peer [counts](Connection::count_immediates) it, or receives it as an empty [`Message`](crate::Message).
    /// Its queue pair must allow WRITEs, even if the batch reads.
    pub fn immediate(mut self, value: u32) -> Self {
        if let Some(Ok(batch)) = &mut self.list {
            batch.immediate = Some(value);
        }
        self
    }

    /// Withdraws now what has not been posted, and waits until the rest has moved. To keep it for this while you race it
    /// against something else, await `&mut` it.
    ///
    /// # Errors
    ///
    /// Its own. If that has [ended the connection](crate::Error::ended_connection), our pages are free again, but packets
    /// may still be on their way to the peer's, which must [`fence`](Connection::fence).
    ///
    /// # Panics
    ///
    /// If it has already given its result.
    pub fn cancel(mut self) -> impl Future<Output = Result<Moved>> + use<'a> {
        let is_complete = self.pending.withdraw().is_none();
        async move {
            if self.list.is_some() {
                return Ok(Moved::default());
            }
            let batch = future::poll_fn(|context| self.poll_end(context)).await?;
            self.queue.confirm().await.map_err(|error| batch.locate(error))?;
            let bytes = batch.completed_bytes();
            Ok(Moved { count: batch.entries_within(bytes), bytes, is_complete })
        }
    }

    fn poll_end(&mut self, context: &mut Context<'_>) -> Poll<Result<Box<driver::Batch>>> {
        let handle = &self.queue.handle;
        handle.driver().check_process()?;
        if let Some(Err(invalid)) = &self.list {
            return Poll::Ready(Err(self.queue.locate(invalid.clone().with_posted(0))));
        }
        let submit = |locked: &mut driver::Locked<'_>| {
            let batch = self.list.take().and_then(Result::ok).expect("it is new and valid");
            let (pair, mut scope) = locked.pair(handle.index());
            pair.submit_batch(&mut scope, batch, handle.pool()).into()
        };
        let mut batch = None;
        let outcome = ready!(self.pending.poll_with(context.waker(), submit, Some(&mut batch)));
        let batch = batch.expect("its entry has kept it");
        Poll::Ready(match outcome {
            Ok(_) => Ok(batch),
            Err(()) => Err(self.queue.locate(batch.locate(self.pending.take_failure().into()))),
        })
    }
}

impl Future for Batch<'_> {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let this = self.get_mut();
        this.poll_end(context).map_ok(|batch| this.queue.spare_batches.keep(batch))
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").finish_non_exhaustive()
    }
}
