//! A byte stream over a managed connection.

use std::fmt;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::io::{AsyncBufRead, AsyncRead, AsyncWrite};
use rdma_core_safe::{Buffer, ErrorKind};

use super::connection::Connection;
use super::engine::{Contents, Topic};
use super::memory::EAGER_LEN;
use super::shell::LONGEST_SPARE;
use super::waiting::Waiting;
use crate::raw::Parts;

/// A managed connection as a stream of bytes, like a TCP socket.
///
/// Small writes are gathered while an earlier one is in flight, and go out by themselves. Flushing only spares
/// them that wait. The writer is held back by the number of unread bytes, whatever the size of its writes.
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
    current: Option<Contents<Buffer>>,
    consumed: usize,
    reading: Waiting,
    writing: Waiting,
}

impl ByteStream {
    /// Wraps a connection. Its other clones may go on lending memory, but should not send or receive.
    pub fn new(connection: Connection) -> Self {
        let (reading, writing) = (Waiting::new(Topic::Receive), Waiting::new(Topic::Send));
        Self { connection, current: None, consumed: 0, reading, writing }
    }

    /// The connection.
    pub fn get_ref(&self) -> &Connection {
        &self.connection
    }

    #[inline]
    fn unread(&self) -> &[u8] {
        self.current.as_ref().map_or(&[], |contents| &contents[self.consumed..])
    }

    /// Writes the start of a slice that is long enough to be worth registering.
    fn poll_write_long(&mut self, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let session = &*self.connection.session;
        let bytes = &bytes[..bytes.len().min(LONGEST_SPARE).min(self.connection.peer_max_message_len())];
        ready!(self.writing.poll(session, context, |engine, _| engine.stream_room()))?;
        // Copying is slow, so it happens outside the lock, once there is room.
        let source = session.copy(&Parts::Borrowed(bytes));
        session.update(|engine, shell| {
            engine.check_open()?;
            shell.io.stats.sent.add(bytes.len());
            engine.queue_long(shell, None, (source, bytes.len()), None);
            Poll::Ready(Ok(bytes.len()))
        })
    }
}

impl AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        while this.unread().is_empty() {
            let taken = ready!(this.reading.poll(&this.connection.session, context, |engine, shell| {
                let taken =
                    engine.take_bytes(shell)?.inspect(|contents| shell.io.stats.received.add(contents.len()));
                Some((taken, engine.peer_has_finished()))
            }));
            match taken {
                (Ok(contents), _) => (this.current, this.consumed) = (Some(contents), 0),
                // Our own closing gives this kind too, but cuts the stream short.
                (Err(error), true) if error.kind() == ErrorKind::Closed => break,
                (Err(error), _) => return Poll::Ready(Err(error.into())),
            }
        }
        Poll::Ready(Ok(this.unread()))
    }

    /// The engine hears of every byte, so that a slow reader can be told from one that has stopped.
    fn consume(self: Pin<&mut Self>, count: usize) {
        let this = self.get_mut();
        let count = count.min(this.unread().len());
        this.consumed += count;
        let finished = this.current.take_if(|contents| contents.len() == this.consumed);
        this.connection.session.update_on_drop(|engine, shell| {
            engine.consume(count);
            match finished {
                Some(Contents::Heap(bytes)) => engine.recycle(bytes),
                Some(Contents::Pinned(buffer)) => shell.wakeups.recycle(Some(buffer)),
                None => {}
            }
        });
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
        let this = self.get_mut();
        let session = &*this.connection.session;
        let is_long = |slice: &[u8]| slice.len() > EAGER_LEN && session.can_fetch_long_writes();
        match slices.iter().find(|slice| !slice.is_empty()) {
            None => return Poll::Ready(Ok(0)),
            Some(first) if is_long(first) => return this.poll_write_long(context, first),
            Some(_) => {}
        }
        let written = this.writing.poll(session, context, |engine, shell| {
            Some(engine.stream_room()?.map(|room| {
                // The copy is made under the lock, so one call takes only so much.
                let (most, mut written) = (room.min(EAGER_LEN), 0);
                for slice in slices.iter().take_while(|slice| !is_long(slice)) {
                    let taken = &slice[..slice.len().min(most - written)];
                    engine.write(shell, taken);
                    written += taken.len();
                }
                shell.io.stats.sent.add(written);
                written
            }))
        });
        written.map_err(io::Error::from)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.connection.session.update(|engine, _| engine.push());
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { connection, writing, .. } = self.get_mut();
        let finished = writing.poll_at_once(&connection.session, context, |engine, shell| {
            engine.finish(shell);
            engine.finished()
        });
        finished.map_err(io::Error::from)
    }
}

impl Drop for ByteStream {
    fn drop(&mut self) {
        // What it has taken and not consumed is lost, and must not go on counting against the peer's window.
        Pin::new(&mut *self).consume(usize::MAX);
        self.reading.leave(&self.connection.session);
        self.writing.leave(&self.connection.session);
    }
}

impl fmt::Debug for ByteStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ByteStream").field(&self.connection).finish()
    }
}
