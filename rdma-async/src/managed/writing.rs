//! The WRITEs and READs of a managed connection, and their public futures.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use rdma_core_safe::{Buffer, Failed, Operation as Verb, RemoteRegion, Result, Span};

use super::connection::Connection;
use super::operation::Operation;
use crate::{Data, PageLayout, Returned, driver};

/// WRITEs and READs of memory that the peer has [exposed](crate::Resources::expose) or registered by itself, with
/// no lease. They are as for a [raw connection](crate::Connection), and an access that the peer's device refuses
/// fails the connection likewise.
///
/// A long operation is posted a part at a time, so that it never holds up the connection's own traffic.
impl Connection {
    /// Writes to the start of `remote`. See [`Writing`] for telling the peer, and for cancel safety.
    pub fn write<'a, D: Data<'a>>(&'a self, data: D, remote: RemoteRegion) -> Writing<'a, D::Returned> {
        Writing::new(Operation::write(&self.session, data.into_parts(), remote.into()))
    }

    /// Fills the selected bytes of `buffer` from the start of `remote`. Cancel safety is as for [`Writing`].
    pub async fn read(&self, buffer: Buffer, remote: RemoteRegion) -> Result<Buffer, Failed<Option<Buffer>>> {
        Operation::read(&self.session, buffer, remote.into()).await
    }

    /// Fills a [`Span`] or a whole [`Region`](crate::Region) from the start of `remote`.
    pub async fn read_into<'a>(&self, span: impl Into<Span<'a>>, remote: RemoteRegion) -> Result<()> {
        Operation::read_into(&self.session, span.into(), remote.into()).await
    }

    /// As [`crate::Connection::write_pages`].
    pub fn write_pages<'a>(
        &'a self,
        layout: impl Into<PageLayout>,
        local: impl Into<Span<'a>>,
        local_pages: &[u32],
        remote: RemoteRegion,
        remote_pages: &[u32],
    ) -> Batch<'a> {
        self.batch(driver::Batch::of_pages(
            Verb::Write,
            layout.into(),
            (local.into(), local_pages),
            (remote, remote_pages),
        ))
    }

    /// As [`crate::Connection::read_pages`].
    pub fn read_pages<'a>(
        &'a self,
        layout: impl Into<PageLayout>,
        local: impl Into<Span<'a>>,
        local_pages: &[u32],
        remote: RemoteRegion,
        remote_pages: &[u32],
    ) -> Batch<'a> {
        self.batch(driver::Batch::of_pages(
            Verb::Read,
            layout.into(),
            (local.into(), local_pages),
            (remote, remote_pages),
        ))
    }

    /// Writes each span to the start of its remote region, in order.
    pub fn write_batch<'a>(&'a self, list: impl IntoIterator<Item = (Span<'a>, RemoteRegion)>) -> Batch<'a> {
        self.batch(driver::Batch::of_list(Verb::Write, list.into_iter()))
    }

    /// Fills each span from the start of its remote region.
    pub fn read_batch<'a>(&'a self, list: impl IntoIterator<Item = (Span<'a>, RemoteRegion)>) -> Batch<'a> {
        self.batch(driver::Batch::of_list(Verb::Read, list.into_iter()))
    }

    fn batch(&self, batch: Result<driver::Batch>) -> Batch<'_> {
        Batch(Writing::new(Operation::batch(&self.session, batch)))
    }
}

/// A WRITE, from [`RemoteMemory::write`](super::RemoteMemory::write) or [`Connection::write`]. It yields `R`
/// once the peer's device has the data, on iWARP too.
///
/// # Cancel safety
///
/// If none of it had been posted, dropping it withdraws it. Otherwise **it still takes effect**, and its
/// buffer then goes to the pool. Forgetting it holds up nobody.
#[must_use = "futures do nothing unless you `.await` or poll them"]
pub struct Writing<'a, R> {
    operation: Operation<'a>,
    returned: PhantomData<fn() -> R>,
}

impl<'a, R> Writing<'a, R> {
    pub(super) fn new(operation: Operation<'a>) -> Self {
        Self { operation, returned: PhantomData }
    }

    /// Adds an immediate, which the peer gets from [`recv_immediate`](Connection::recv_immediate) once the
    /// data is in place. It may wait while the peer has more than 4 unread.
    pub fn immediate(mut self, value: u32) -> Self {
        self.operation.immediate = Some(value);
        self
    }
}

impl<R: Returned> Future for Writing<'_, R> {
    type Output = Result<R, R::Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().operation.poll(context).map(R::from_outcome)
    }
}

impl<R> fmt::Debug for Writing<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writing").finish_non_exhaustive()
    }
}

/// Any number of WRITEs or READs on a managed connection, as for a [raw one](crate::Batch). Cancel safety is as
/// for [`Writing`].
#[derive(Debug)]
#[must_use = "futures do nothing unless you `.await` or poll them"]
pub struct Batch<'a>(Writing<'a, ()>);

impl Batch<'_> {
    /// Adds an immediate, which the peer gets from [`recv_immediate`](Connection::recv_immediate) once all the
    /// data has moved. The peer's connection must allow WRITEs, even if the batch reads.
    pub fn immediate(self, value: u32) -> Self {
        Self(self.0.immediate(value))
    }
}

impl Future for Batch<'_> {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.get_mut().0).poll(context)
    }
}
