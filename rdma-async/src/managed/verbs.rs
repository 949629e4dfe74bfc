//! The raw layer's one-sided verbs, on a managed connection.

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Buffer, RemoteRegion, Result, Span};

use super::connection::Connection;
use crate::raw::AnyConnection;
use crate::{Batch, Data, ImmediateCounter, PageLayout, Transfer, driver};

/// WRITEs, READs and atomics on memory that the peer has [exposed](crate::Resources::expose) or registered by itself, with
/// no lease. They are as for a [raw connection](crate::Connection), and an access that the peer's device refuses
/// fails the connection likewise.
///
/// A long operation is posted a piece at a time, so that it never holds up the connection's own traffic. If it is dropped
/// half way, the rest and its immediate are withdrawn.
impl Connection {
    /// Writes to the start of `remote`. It finishes once the peer's device has the data, on iWARP too.
    ///
    /// Its [`immediate`](Transfer::immediate) reaches [`recv_immediate`](Self::recv_immediate) or a counter once the data is
    /// in place. While the peer has a [window](super::Options::window) of those unread, the WRITE waits, and so does all behind it.
    #[inline]
    pub fn write<'a, D: Data<'a>>(&'a self, data: D, remote: RemoteRegion) -> Transfer<'a, Rc, D::Returned> {
        self.handle.raw.write(data, remote)
    }

    /// As [`crate::Connection::read`].
    #[inline]
    pub fn read(&self, buffer: Buffer, remote: RemoteRegion) -> Transfer<'_, Rc, Buffer> {
        self.handle.raw.read(buffer, remote)
    }

    /// As [`crate::Connection::read_into`].
    #[inline]
    pub fn read_into<'a>(&'a self, span: impl Into<Span<'a>>, remote: RemoteRegion) -> Transfer<'a, Rc, ()> {
        self.handle.raw.read_into(span, remote)
    }

    /// As [`crate::Connection::compare_and_swap`].
    pub fn compare_and_swap(&self, remote: RemoteRegion, expected: u64, new: u64) -> Transfer<'_, Rc, u64> {
        self.handle.raw.compare_and_swap(remote, expected, new)
    }

    /// As [`crate::Connection::fetch_and_add`].
    pub fn fetch_and_add(&self, remote: RemoteRegion, addend: u64) -> Transfer<'_, Rc, u64> {
        self.handle.raw.fetch_and_add(remote, addend)
    }

    /// As [`crate::Connection::write_pages`].
    pub fn write_pages<'a, 'b>(
        &'a self,
        layout: impl Into<PageLayout>,
        local: impl Into<Span<'b>>,
        local_pages: &[u32],
        remote: RemoteRegion,
        remote_pages: &[u32],
    ) -> Batch<'a> {
        self.handle.raw.write_pages(layout, local, local_pages, remote, remote_pages)
    }

    /// As [`crate::Connection::read_pages`].
    pub fn read_pages<'a, 'b>(
        &'a self,
        layout: impl Into<PageLayout>,
        local: impl Into<Span<'b>>,
        local_pages: &[u32],
        remote: RemoteRegion,
        remote_pages: &[u32],
    ) -> Batch<'a> {
        self.handle.raw.read_pages(layout, local, local_pages, remote, remote_pages)
    }

    /// As [`crate::Connection::write_batch`].
    pub fn write_batch<'a, 'b>(
        &'a self,
        list: impl IntoIterator<Item = (Span<'b>, RemoteRegion)>,
    ) -> Batch<'a> {
        self.handle.raw.write_batch(list)
    }

    /// As [`crate::Connection::read_batch`].
    pub fn read_batch<'a, 'b>(
        &'a self,
        list: impl IntoIterator<Item = (Span<'b>, RemoteRegion)>,
    ) -> Batch<'a> {
        self.handle.raw.read_batch(list)
    }

    /// Receives the immediate of the peer's next WRITE that has one. Its data is then in place.
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no immediate.
    pub async fn recv_immediate(&self) -> Result<u32> {
        self.handle.news(|session| session.take_immediate()).await
    }

    /// As [`crate::Connection::count_immediates`], for those that [`recv_immediate`](Self::recv_immediate) would give. It works on
    /// iWARP too.
    pub fn count_immediates(&self, immediate: u32) -> Result<ImmediateCounter> {
        self.handle.try_update(|session, io| session.add_counter(io, immediate))??;
        Ok(ImmediateCounter::new(Box::new(self.clone()), immediate))
    }
}

impl AnyConnection for Connection {
    fn handle(&self) -> &driver::Handle {
        &self.handle.raw.queue.handle
    }
}
