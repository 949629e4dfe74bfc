//! Many WRITEs or READs under one future.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::{fmt, mem};

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Operation, RemoteRegion, Result, Span};

use super::connection::Connection;
use super::queue::Queue;
use crate::driver::{self, Locked, Spin, Wait};

impl Connection<Rc> {
    /// Writes page `local_pages[i]` of `local` to page `remote_pages[i]` of `remote`, for every `i`.
    ///
    /// Page `n` is the `page_len` bytes from `n * page_len`. [`Batch`] has an example, and the cancel safety.
    pub fn write_pages<'a>(
        &'a self,
        page_len: usize,
        local: impl Into<Span<'a>>,
        local_pages: &[u32],
        remote: RemoteRegion,
        remote_pages: &[u32],
    ) -> Batch<'a> {
        let (local, remote) = ((local.into(), local_pages), (remote, remote_pages));
        Batch::new(self, driver::Batch::of_pages(Operation::Write, page_len, local, remote))
    }

    /// As [`write_pages`](Self::write_pages), but reads the remote pages into the local ones.
    pub fn read_pages<'a>(
        &'a self,
        page_len: usize,
        local: impl Into<Span<'a>>,
        local_pages: &[u32],
        remote: RemoteRegion,
        remote_pages: &[u32],
    ) -> Batch<'a> {
        let (local, remote) = ((local.into(), local_pages), (remote, remote_pages));
        Batch::new(self, driver::Batch::of_pages(Operation::Read, page_len, local, remote))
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
/// rest go out in chains of up to 32, with one doorbell and one completion for each. Other tasks' requests take
/// turns with the chains, so they may pass the rest of a batch. After a failure,
/// [`Error::posted`](crate::Error::posted) says how many requests had been posted.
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
/// Dropping it withdraws what has not been posted, and the immediate. **What was posted still takes effect**,
/// and keeps its region alive until the device has finished. If it is forgotten, it goes on and holds up nobody.
#[must_use = "futures do nothing unless you `.await` or poll them"]
pub struct Batch<'a> {
    progress: Progress<'a>,
    spin: Spin,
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
}

impl Wait for Progress<'_> {
    type Output = Result<()>;

    fn is_new(&self) -> bool {
        matches!(self.stage, Stage::New(Ok(_)))
    }

    fn start(&mut self, locked: &mut Locked<'_>) {
        if let Stage::New(Ok(batch)) = mem::replace(&mut self.stage, Stage::Finished) {
            self.stage = Stage::Submitted(locked.submit_batch(&self.queue.sender, batch));
        }
    }

    fn check(&mut self, locked: &mut Locked<'_>) -> Option<Result<()>> {
        let result = match &self.stage {
            Stage::Submitted(key) => locked.collect_batch(*key)?,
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
        let Self { progress, spin } = self.get_mut();
        let queue = progress.queue;
        queue.driver().poll(progress, spin, context.waker()).map_err(|error| queue.locate(error))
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
