//! Receiving straight into the program's own memory.

use rdma_core_safe::transport::Connected;
use rdma_core_safe::{Error, ErrorKind, Operation, Result, Span};

use super::connection::Connection;
use super::receive::Receive;

/// The news that a message has been placed in a span, from [`Connection::recv_placed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placed {
    /// The tag that the span was posted with.
    pub tag: u32,
    /// How many bytes the message has, from the span's start.
    pub len: usize,
    /// The immediate, if it came with one.
    pub immediate: Option<u32>,
    /// If this announces a WRITE with an immediate, how many bytes that wrote. The span is then untouched.
    pub written_len: Option<usize>,
}

impl<T: Connected> Connection<T> {
    /// Posts a span for one incoming message, on a connection that
    /// [receives into regions](crate::Options::receive_into_regions). Messages fill the spans in the order of
    /// posting, and one that is longer than its span fails the connection.
    ///
    /// ```
    /// use rdma_async::{Access, Connection, Options, Region, transport::Rc};
    ///
    /// # async_io::block_on(async {
    /// let connection = Connection::<Rc>::unconnected(&Options::new().receive_into_regions(true))?;
    /// connection.connect_to(&connection.endpoint()?)?;
    /// let region = Region::from_vec(connection.resources().domain(), vec![b'.'; 8], Access::empty())?;
    ///
    /// connection.post_receive_into(region.span(2..)?, 1)?;
    /// connection.send("mine").await?;
    /// let placed = connection.recv_placed().await?;
    /// assert_eq!((placed.tag, placed.len), (1, 4));
    /// assert_eq!(region.into_owner::<Vec<u8>>()?, b"..mine..");
    /// # Ok::<(), rdma_async::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    ///
    /// [`QueueFull`](ErrorKind::QueueFull) beyond the [`receive_depth`](crate::Options::receive_depth), and those
    /// of [`post_receive_into`](crate::verbs::QueuePair::post_receive_into).
    pub fn post_receive_into<'a>(&self, span: impl Into<Span<'a>>, tag: u32) -> Result<()> {
        let span = span.into();
        self.check_receives(true)?;
        self.queue.handle.with(|pair, scope| pair.post_receive(scope, span, tag))
    }

    /// Waits until a message has filled one of the spans from [`post_receive_into`](Self::post_receive_into).
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no message.
    pub async fn recv_placed(&self) -> Result<Placed> {
        self.check_receives(true)?;
        let completion = Receive::new(&self.queue).await?;
        let tag = completion.tag() as u32;
        let immediate = completion.immediate();
        let len = completion.received_len();
        Ok(match completion.operation() {
            Operation::ReceiveWrite => Placed { tag, len: 0, immediate, written_len: len },
            _ => Placed { tag, len: len.unwrap_or(0), immediate, written_len: None },
        })
    }

    /// Fails unless its options chose this way of receiving.
    #[inline]
    pub(super) fn check_receives(&self, into_regions: bool) -> Result<()> {
        self.queue.driver().check_process()?;
        let message = match (self.queue.receives_into_regions, into_regions) {
            (true, false) => "this connection receives into regions; use `recv_placed`",
            (false, true) => "this connection receives into its pool; see `Options::receive_into_regions`",
            _ => return Ok(()),
        };
        Err(Error::from_static(ErrorKind::InvalidState, message))
    }
}
