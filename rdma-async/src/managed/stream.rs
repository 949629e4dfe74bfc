//! A byte stream over a managed connection.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::io::{AsyncBufRead, AsyncRead, AsyncWrite};
use rdma_core_safe::{Access, Buffer, ErrorKind};

use super::connection::Connection;
use super::engine::{Topic, Waiting};
use super::sending::expose_copy;
use crate::raw::Borrowed;

/// The most bytes that one write takes, and how many such chunks may be unfetched.
const CHUNK: usize = 1 << 20;
const CHUNKS: usize = 4;

/// A write goes as a large message only if it would take more small ones than this.
const SMALL_MESSAGES: usize = 4;

/// A managed connection as a stream of bytes, like a TCP socket.
///
/// Writes become messages, and reads join them, so the peer may use either form. Closing it ends
/// only this direction: the peer reads to the end, and can still write. It finishes once the peer's
/// library has all the bytes, or as for [`Connection::close`] if the peer has closed the whole connection.
/// Flushing has nothing to do.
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
#[derive(Debug)]
pub struct ByteStream {
    connection: Connection,
    /// The unread rest of a message.
    current: Option<Buffer>,
    reading: Waiting,
    writing: Waiting,
}

impl ByteStream {
    /// Wraps a connection. Its other clones may go on lending memory, but should not send or receive.
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            current: None,
            reading: Waiting::new(Topic::Receive),
            writing: Waiting::new(Topic::Send),
        }
    }

    /// The connection.
    pub fn get_ref(&self) -> &Connection {
        &self.connection
    }
}

impl AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let Self { connection, current, reading, .. } = self.get_mut();
        while current.is_none() {
            match ready!(reading.poll(&connection.session, context, |machine, wakeups| {
                Some((machine.take_message(wakeups)?, machine.peer_has_finished()))
            })) {
                (Ok(message), _) => {
                    *current = Some(message.into_buffer()).filter(|buffer| !buffer.is_empty())
                }
                // Our own closing gives this kind too, but cuts the stream short.
                (Err(error), true) if error.kind() == ErrorKind::Closed => break,
                (Err(error), _) => return Poll::Ready(Err(error.into())),
            }
        }
        Poll::Ready(Ok(current.as_deref().unwrap_or_default()))
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.current.take_if(|buffer| {
            let rest = buffer.selection();
            buffer.select(rest.start + count.min(rest.len())..rest.end);
            buffer.is_empty()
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
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self { connection, writing, .. } = self.get_mut();
        let session = &*connection.session;
        let (small_len, len) = (session.small_len, bytes.len().min(connection.peer_max_message_len()));
        if len == 0 {
            return Poll::Ready(Ok(0));
        }
        if len <= SMALL_MESSAGES * small_len || !session.options.raw.access.contains(Access::REMOTE_READ) {
            let bytes = &bytes[..len.min(small_len)];
            ready!(writing.poll(session, context, |machine, wakeups| {
                Some(machine.may_send()?.and_then(|()| {
                    machine.send_small(bytes.len(), |out| out.copy_from_slice(bytes), None, wakeups)
                }))
            }))?;
            return Poll::Ready(Ok(bytes.len()));
        }
        // Copying and registering are slow, so they happen outside the lock, once there is room.
        let bytes = &bytes[..len.min(CHUNK)];
        ready!(writing.poll(session, context, |machine, _| {
            machine.may_send().filter(|may| may.is_err() || machine.outbound.unfetched() < CHUNKS)
        }))?;
        let exposed = expose_copy(session, Borrowed::Bytes(bytes))?;
        session.update(|machine, _| {
            let key = machine.send_large(exposed, None);
            machine.outbound.detach(key)
        })?;
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { connection, writing, .. } = self.get_mut();
        let finished = writing.poll(&connection.session, context, |machine, wakeups| {
            machine.finish(wakeups);
            machine.finished()
        });
        finished.map_err(io::Error::from)
    }
}
