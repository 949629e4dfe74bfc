//! Many WRITEs or READs under one future.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::{fmt, future, mem};

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Operation, RemoteRegion, Result, Span};

use super::connection::Connection;
use super::queue::Queue;
use crate::driver::{self, Locked, PageLayout, Spin, Wait};

impl Connection<Rc> {
    /// Writes page `local_pages[i]` of `local` to page `remote_pages[i]` of `remote`, for every `i`.
    ///
    /// `layout` is the length of a page, or a [`PageLayout`] with a stride for each end. [`Batch`] has an example, and the cancel safety.
    pub fn write_pages<'a>(
        &'a self,
        layout: impl Into<PageLayout>,
        local: impl Into<Span<'a>>,
        local_pages: &[u32],
        remote: RemoteRegion,
        remote_pages: &[u32],
    ) -> Batch<'a> {
        let (local, remote) = ((local.into(), local_pages), (remote, remote_pages));
        Batch::new(self, driver::Batch::of_pages(Operation::Write, layout.into(), local, remote))
    }

    /// As [`write_pages`](Self::write_pages), but reads the remote pages into the local ones.
    pub fn read_pages<'a>(
        &'a self,
        layout: impl Into<PageLayout>,
        local: impl Into<Span<'a>>,
        local_pages: &[u32],
        remote: RemoteRegion,
        remote_pages: &[u32],
    ) -> Batch<'a> {
        let (local, remote) = ((local.into(), local_pages), (remote, remote_pages));
        Batch::new(self, driver::Batch::of_pages(Operation::Read, layout.into(), local, remote))
    }

    /// Writes each span to the start of its remote region, in order. See [`Batch`].
    pub fn write_batch<'a>(&'a self, list: impl IntoIterator<Item = (Span<'a>, RemoteRegion)>) -> Batch<'a> {
        Batch::new(self, driver::Batch::of_list(Operation::Write, list.into_iter()))
    }

    /// Fills each span from the start of its remote region. See [`Batch`].
    pub fn read_batch<'a>(&'a self, list: impl IntoIterator<Item = (Span<'a>, RemoteRegion)>) -> Batch<'a> {
        Batch::new(self, driver::Batch::of_list(Operation::Read, list.into_iter()))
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
    progress: Progress<'a>,
    spin: Spin,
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

struct Progress<'a> {
    queue: &'a Queue<Rc>,
    stage: Stage,
}

enum Stage {
    New(Result<driver::Batch>),
    /// With its key in the driver.
    Submitted(usize),
    Finished,
}

impl<'a> Batch<'a> {
    fn new(connection: &'a Connection<Rc>, batch: Result<driver::Batch>) -> Self {
        Self {
            progress: Progress { queue: &connection.queue, stage: Stage::New(batch) },
            spin: Spin::default(),
        }
    }

    /// Ends it with an empty WRITE that carries `value`, which arrives after all its data has moved.
    ///
    /// The peer [counts](Connection::count_immediates) it, or receives it as an empty [`Message`](crate::Message).
    /// Its queue pair must allow WRITEs, even if the batch reads.
    pub fn immediate(mut self, value: u32) -> Self {
        if let Stage::New(Ok(batch)) = &mut self.progress.stage {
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
        let queue = self.progress.queue;
        let is_complete =
            matches!(self.progress.stage, Stage::Submitted(key) if queue.withdraw(key).is_none());
        async move {
            if matches!(self.progress.stage, Stage::New(_)) {
                return Ok(Moved::default());
            }
            let batch = future::poll_fn(|context| self.poll_end(context)).await?;
            queue.confirm().await.map_err(|error| batch.locate(error))?;
            let bytes = batch.completed_bytes();
            Ok(Moved { count: batch.entries_within(bytes), bytes, is_complete })
        }
    }

    fn poll_end(&mut self, context: &mut Context<'_>) -> Poll<Result<Box<driver::Batch>>> {
        let Self { progress, spin } = self;
        let queue = progress.queue;
        queue.driver().check_process()?;
        queue.driver().poll(progress, spin, context.waker()).map_err(|error| queue.locate(error))
    }
}

impl Wait for Progress<'_> {
    type Output = Result<Box<driver::Batch>>;

    fn is_new(&self) -> bool {
        matches!(self.stage, Stage::New(Ok(_)))
    }

    fn start(&mut self, locked: &mut Locked<'_>) {
        if let Stage::New(Ok(batch)) = mem::replace(&mut self.stage, Stage::Finished) {
            self.stage = Stage::Submitted(locked.submit_batch(&self.queue.sender, batch));
        }
    }

    fn check(&mut self, locked: &mut Locked<'_>) -> Option<Self::Output> {
        let result = match &self.stage {
            Stage::Submitted(key) => {
                let batch = locked.take_batch(*key)?;
                match locked.collect(*key).expect("it has its outcome") {
                    Ok(_) => Ok(batch),
                    Err(failed) => Err(batch.locate(failed.into())),
                }
            }
            Stage::New(Err(invalid)) => Err(invalid.clone().with_posted(0)),
            _ => panic!("a batch was polled after it had finished"),
        };
        self.stage = Stage::Finished;
        Some(result)
    }

    fn watch(&mut self, locked: &mut Locked<'_>, waker: Waker) {
        if let Stage::Submitted(key) = self.stage {
            locked.watch_transfer(key, waker);
        }
    }
}

impl Future for Batch<'_> {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        self.get_mut().poll_end(context).map_ok(drop)
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        if let Stage::Submitted(key) = self.progress.stage {
            self.progress.queue.abandon(key);
        }
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").finish_non_exhaustive()
    }
}
