//! A byte stream over a managed connection.

use std::fmt;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::io::{AsyncBufRead, AsyncRead, AsyncWrite};
use rdma_core_safe::{ErrorKind, Result};

use super::connection::Connection;
use super::engine::Unread;
use super::receive::Receiver;
use super::session::Session;
use crate::budget;
use crate::driver::{Io, Key, Parked, Pending};

/// A managed connection as a stream of bytes, like a TCP socket.
///
/// Small writes are gathered while earlier ones are in flight, and go out by themselves. Flushing waits until the device
/// has them all. The writer is held back by the number of unread bytes, whatever the size of its writes.
///
/// The peer may use a stream too, or `recv`, which gives the bytes as messages of any length. Reads join the
/// messages that it sends. Closing a stream ends only this direction: the peer reads to the end, and can still
/// write. That finishes once the peer's library has all the bytes, or as for [`Connection::close`] if the peer
/// has closed the whole connection.
///
/// ```
/// use futures::{AsyncReadExt, AsyncWriteExt};
/// use rdma_async::managed::{ByteStream, Connection, Listener};
///
/// # async_io::block_on(async {
/// # let host = rdma_async::Resources::open()?.port().ip().unwrap();
/// # let listener = Listener::bind((host, 0)).await?;
/// let (client, (server, _)) = futures::try_join!(Connection::connect(listener.local_addr()), listener.accept())?;
/// let (mut client, mut server) = (ByteStream::new(client), ByteStream::new(server));
/// client.write_all(b"hello").await?;
/// client.close().await?;
///
/// let mut text = String::new();
/// server.read_to_string(&mut text).await?;
/// assert_eq!(text, "hello");
/// # Ok::<(), std::io::Error>(()) }).unwrap();
/// ```
pub struct ByteStream {
    connection: Connection,
    /// What is being read, and how much of it has been consumed.
    current: Option<Unread>,
    consumed: usize,
    receiver: Receiver,
    /// What a write, a flush or closing waits for.
    writer: Option<Parked>,
}

impl ByteStream {
    /// Wraps a connection. Its other clones may go on lending memory, but should not send or receive.
    pub fn new(connection: Connection) -> Self {
        let receiver = Receiver::new(&connection.handle, true);
        Self { connection, current: None, consumed: 0, receiver, writer: None }
    }

    /// The connection.
    pub fn get_ref(&self) -> &Connection {
        &self.connection
    }

    #[inline]
    fn unread(&self) -> &[u8] {
        self.current.as_ref().map_or(&[], |unread| &unread.buffer[self.consumed..])
    }

    /// Returns what `check` finds. Until then that gives the key of an entry to wait for.
    fn poll_writer<R>(
        &mut self,
        context: &mut Context<'_>,
        mut check: impl FnMut(&mut Session, &mut Io<'_>) -> Result<Result<R>, Key>,
    ) -> Poll<io::Result<R>> {
        let queue = &self.connection.handle.raw.queue;
        queue.driver().check_process()?;
        // The last wait may have been that of another call, which was given up.
        let mut earlier = self.writer.take().map(|parked| Pending::resume(&queue.handle, parked));
        loop {
            let mut pending = match self.connection.handle.update_and_poll(&mut check) {
                Ok(found) => return Poll::Ready(found.map_err(|error| queue.locate(error).into())),
                Err(key) => Pending::of(&queue.handle, key),
            };
            if let Some(earlier) = earlier.take() {
                pending.continue_spin(earlier);
            }
            if Pin::new(&mut pending).poll(context).is_pending() {
                self.writer = Some(pending.park());
                return Poll::Pending;
            }
        }
    }
}

impl AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        let handle = &this.connection.handle;
        while this.unread().is_empty() {
            match ready!(this.receiver.poll(handle, context)) {
                Ok(unread) => {
                    this.current = Some(unread);
                    this.consumed = 0;
                }
                // Our own closing gives this kind too, but cuts the stream short.
                Err(error)
                    if error.kind() == ErrorKind::Closed
                        && handle.update(|session, _| session.has_peer_finished()) =>
                {
                    break;
                }
                Err(error) => return Poll::Ready(Err(error.into())),
            }
        }
        Poll::Ready(Ok(this.unread()))
    }

    /// The session hears of every byte, so that a slow reader can be told from one that has stopped.
    fn consume(self: Pin<&mut Self>, count: usize) {
        let this = self.get_mut();
        let count = count.min(this.unread().len());
        this.consumed += count;
        let is_counted = this.current.as_ref().is_some_and(|unread| unread.is_stream);
        // A receive that it came in goes back to the pool, to replace the next.
        this.current.take_if(|unread| unread.buffer.len() == this.consumed);
        if is_counted {
            let _ = this.connection.handle.try_update(|session, _| session.consume(count));
        }
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if out.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let count = io::Read::read(&mut ready!(self.as_mut().poll_fill_buf(context))?, out)?;
        self.consume(count);
        Poll::Ready(Ok(count))
    }
}

impl AsyncWrite for ByteStream {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if slices.iter().all(|slice| slice.is_empty()) {
            return Poll::Ready(Ok(0));
        }
        ready!(budget::poll(context));
        budget::spend();
        self.get_mut().poll_writer(context, |session, io| {
            session.write(io, slices).ok_or_else(|| session.stream_room.watch(io))
        })
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_writer(context, |session, io| {
            session.flush_stream(io).ok_or_else(|| session.stream_room.watch(io))
        })
    }

    fn poll_close(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut()
            .poll_writer(context, |session, io| session.finish(io).ok_or_else(|| session.news.watch(io)))
    }
}

impl Drop for ByteStream {
    fn drop(&mut self) {
        // What it has taken and not consumed is lost, and must not go on counting against the peer's window.
        Pin::new(&mut *self).consume(usize::MAX);
        let handle = &self.connection.handle;
        self.receiver.leave(handle);
        drop(self.writer.take().map(|parked| Pending::resume(&handle.raw.queue.handle, parked)));
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ByteStream").field(&self.connection).finish()
    }
}
