//! What a transfer takes, and what it gives back.

use rdma_core_safe::{Buffer, Error, ErrorKind, Failed, Payload, Region, Result, SharedBuffer, Span};

use super::message::Message;
use crate::driver::Outcome;

/// Bytes to send or write: a [`Buffer`], which the future gives back, or a borrowed [`SharedBuffer`],
/// `[u8]`, `str` or [`Message`].
///
/// Those last three travel inline if they fit, and are otherwise copied to a buffer from the pool. It can also
/// be a [`Span`] or a borrowed [`Region`], which is never copied. A buffer is copied only if it is of another domain.
pub trait Data<'a>: sealed::Data<'a> {
    /// `Buffer` for a buffer, and `()` for what is borrowed.
    type Returned: Returned;
}

/// What a [`Transfer`](crate::Transfer) yields on success: a [`Buffer`], `()`, or an atomic's `u64`.
pub trait Returned: sealed::Returned {
    /// [`Failed`] with the buffer for a `Buffer`, and otherwise [`Error`].
    ///
    /// The buffer is missing only if the device has failed so badly that it will not let go of it.
    type Error: Into<Error> + std::error::Error + Send + 'static;

    #[doc(hidden)]
    fn from_outcome(outcome: Result<Option<Buffer>, Failed<Option<Buffer>>>) -> Result<Self, Self::Error>;
}

pub(crate) mod sealed {
    use super::*;

    pub trait Data<'a>: Sized {
        fn into_payload(self) -> Payload<'a>;
    }

    pub trait Returned: Sized {
        /// Whether the request's buffer is the program's, and not one of the library's.
        const IS_BUFFER: bool = false;
    }
}

impl<'a> sealed::Data<'a> for Buffer {
    #[inline]
    fn into_payload(self) -> Payload<'a> {
        self.into()
    }
}

impl Data<'_> for Buffer {
    type Returned = Buffer;
}

macro_rules! borrowed {
    ($([$($generics:tt)*] $source:ty, |$this:ident| $payload:expr;)*) => {$(
        impl<'a, $($generics)*> sealed::Data<'a> for $source {
            #[inline]
            fn into_payload(self) -> Payload<'a> {
                let $this = self;
                $payload.into()
            }
        }

        impl<'a, $($generics)*> Data<'a> for $source {
            type Returned = ();
        }
    )*};
}

borrowed! {
    [] &'a SharedBuffer, |shared| shared;
    [] &'a [u8], |bytes| bytes;
    [const N: usize] &'a [u8; N], |bytes| bytes;
    [] &'a Vec<u8>, |bytes| bytes.as_slice();
    [] &'a str, |text| text.as_bytes();
    [] &'a String, |text| text.as_bytes();
    [] &'a Message, |message| &message[..];
    [] &'a Region, |region| region;
    [] Span<'a>, |span| span;
}

#[cfg(feature = "bytes")]
borrowed! {
    [] &'a bytes::Bytes, |bytes| &bytes[..];
}

#[cold]
#[inline(never)]
fn no_buffer() -> Error {
    Error::from_static(ErrorKind::Other, "a request came back without its buffer")
}

impl sealed::Returned for Buffer {
    const IS_BUFFER: bool = true;
}

impl Returned for Buffer {
    type Error = Failed<Option<Buffer>>;

    #[inline]
    fn from_outcome(outcome: Outcome) -> Result<Self, Self::Error> {
        match outcome {
            Ok(Some(buffer)) => Ok(buffer),
            Ok(None) => Err(Failed::new(no_buffer(), None)),
            Err(failed) => Err(failed),
        }
    }
}

impl sealed::Returned for () {}
impl Returned for () {
    type Error = Error;

    #[inline]
    fn from_outcome(outcome: Outcome) -> Result<()> {
        outcome.map(drop).map_err(Error::from)
    }
}

impl sealed::Returned for u64 {}
impl Returned for u64 {
    type Error = Error;

    #[inline]
    fn from_outcome(outcome: Outcome) -> Result<u64> {
        outcome?
            .and_then(|buffer| buffer.first_chunk().copied())
            .map(u64::from_ne_bytes)
            .ok_or_else(no_buffer)
    }
}
