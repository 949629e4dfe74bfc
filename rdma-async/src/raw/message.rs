//! Received messages.

use std::ops::{Deref, DerefMut};

use rdma_core_safe::{Buffer, Completion, Error, ErrorKind, Operation, Result};

/// A received message. It derefs to its bytes.
///
/// Dropping it returns the buffer to the pool. Keeping it holds up nothing.
#[derive(Debug)]
pub struct Message {
    pub(crate) buffer: Buffer,
    pub(crate) immediate: Option<u32>,
    pub(crate) written_len: Option<u32>,
}

impl Message {
    #[inline]
    pub(crate) fn new(completion: Completion) -> Result<Self> {
        completion.result()?;
        let written_len =
            completion.received_len().filter(|_| completion.operation() == Operation::ReceiveWrite);
        let written_len = written_len.map(|len| len as u32);
        let immediate = completion.immediate();
        let Some(buffer) = completion.into_buffer() else {
            return Err(Error::from_static(ErrorKind::Other, "a receive came back with no buffer"));
        };
        Ok(Self { buffer, immediate, written_len })
    }

    /// The immediate, if it came with one.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.immediate
    }

    /// If this announces a WRITE with an immediate, how many bytes that wrote. It is then empty itself.
    #[inline]
    pub fn written_len(&self) -> Option<usize> {
        self.written_len.map(|len| len as usize)
    }

    /// The buffer, with the message selected, ready to be sent on. That of a raw connection or a socket has room for
    /// any message that fits a receive. That of a managed connection is only about as large as its message, and unless
    /// that is long it is ordinary memory, which connections copy as they do a buffer of another domain.
    #[inline]
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buffer
    }
}

impl DerefMut for Message {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// The message's bytes, with no copy. Its buffer goes back to the pool with the last clone or slice.
#[cfg(feature = "bytes")]
impl From<Message> for bytes::Bytes {
    fn from(message: Message) -> Self {
        message.buffer.into()
    }
}
