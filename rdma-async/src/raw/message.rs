//! Received messages.

use std::ops::{Deref, DerefMut};
use std::sync::Weak;

use rdma_core_safe::{Buffer, Completion, Error, ErrorKind, Operation, Result};

use crate::upkeep::Upkeep;

/// A received message, in a registered buffer. It derefs to its bytes.
///
/// Dropping it returns the buffer to the pool. Keeping it holds up nothing.
#[derive(Debug)]
pub struct Message {
    pub(crate) buffer: Buffer,
    pub(crate) immediate: Option<u32>,
    pub(crate) written_len: Option<u32>,
    /// A managed message has no more memory than it needs, so that a program can keep thousands. This is where
    /// to get a buffer of a receive's size, and that size.
    pub(crate) full_size: Option<(Weak<Upkeep>, usize)>,
}

impl Message {
    #[inline]
    pub(crate) fn new(completion: Completion) -> Result<Self> {
        completion.result()?;
        let written_len =
            completion.received_len().filter(|_| completion.operation() == Operation::ReceiveWrite);
        let (immediate, written_len) = (completion.immediate(), written_len.map(|len| len as u32));
        let buffer = completion
            .into_buffer()
            .ok_or(Error::from_static(ErrorKind::Other, "a receive came back with no buffer"))?;
        Ok(Self { buffer, immediate, written_len, full_size: None })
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

    /// The buffer, with the message selected, ready to be sent on. It has room for any message that fits a
    /// receive, unless memory is short or a managed connection has gone.
    #[inline]
    pub fn into_buffer(self) -> Buffer {
        let Some(mut full) =
            self.full_size.and_then(|(upkeep, len)| upkeep.upgrade()?.pool.with_capacity(len).ok())
        else {
            return self.buffer;
        };
        full.select_to_overwrite(self.buffer.len()).copy_from_slice(&self.buffer);
        full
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
