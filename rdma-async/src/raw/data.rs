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
        fn into_parts(self) -> Parts<'a>;
    }

    /// Data that has not been made into a request.
    #[derive(Debug)]
    pub enum Parts<'a> {
        Buffer(Buffer),
        Shared(&'a SharedBuffer),
        Borrowed(&'a [u8]),
        #[cfg(feature = "bytes")]
        Bytes(&'a bytes::Bytes),
        /// The CPU must not touch this.
        Span(Span<'a>),
    }

    pub trait Returned: Sized {
        /// Whether the request's buffer is the program's, and not one of the library's.
        const IS_BUFFER: bool = false;
    }
}

impl Default for sealed::Parts<'_> {
    fn default() -> Self {
        Self::Borrowed(&[])
    }
}

impl sealed::Parts<'_> {
    /// Its bytes, unless they are a chain or a span.
    #[inline]
    pub(crate) fn as_slice(&self) -> Option<&[u8]> {
        match self {
            Self::Borrowed(bytes) => Some(bytes),
            #[cfg(feature = "bytes")]
            Self::Bytes(bytes) => Some(bytes),
            _ => self.chain().filter(|chain| chain.segments().nth(1).is_none()).map(|buffer| &buffer[..]),
        }
    }

    #[inline]
    fn chain(&self) -> Option<&Buffer> {
        match self {
            Self::Buffer(buffer) => Some(buffer),
            Self::Shared(shared) => Some(shared),
            _ => None,
        }
    }

    /// Visits its bytes in order, unless it is a span.
    pub(crate) fn for_each_slice(&self, mut visit: impl FnMut(&[u8])) {
        match self.chain() {
            Some(chain) => chain.segments().for_each(|segment| visit(segment)),
            None => self.as_slice().into_iter().for_each(visit),
        }
    }

    pub(crate) fn len(&self) -> usize {
        let mut len = if let Self::Span(span) = self { span.range().len() } else { 0 };
        self.for_each_slice(|bytes| len += bytes.len());
        len
    }

    #[inline]
    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        if let Self::Buffer(buffer) = self { Some(buffer) } else { None }
    }
}

impl<'a> sealed::Data<'a> for Buffer {
    #[inline]
    fn into_payload(self) -> Payload<'a> {
        self.into()
    }

    #[inline]
    fn into_parts(self) -> sealed::Parts<'a> {
        sealed::Parts::Buffer(self)
    }
}

impl Data<'_> for Buffer {
    type Returned = Buffer;
}

macro_rules! borrowed {
    ($([$($generics:tt)*] $source:ty, $variant:ident, |$this:ident| $payload:expr;)*) => {$(
        impl<'a, $($generics)*> sealed::Data<'a> for &'a $source {
            #[inline]
            fn into_payload(self) -> Payload<'a> {
                let $this = self;
                $payload.into()
            }

            #[inline]
            fn into_parts(self) -> sealed::Parts<'a> {
                let $this = self;
                sealed::Parts::$variant($payload)
            }
        }

        impl<'a, $($generics)*> Data<'a> for &'a $source {
            type Returned = ();
        }
    )*};
}

borrowed! {
    [] SharedBuffer, Shared, |shared| shared;
    [] [u8], Borrowed, |bytes| bytes;
    [const N: usize] [u8; N], Borrowed, |bytes| bytes;
    [] Vec<u8>, Borrowed, |bytes| bytes.as_slice();
    [] str, Borrowed, |text| text.as_bytes();
    [] String, Borrowed, |text| text.as_bytes();
    [] Message, Borrowed, |message| &message[..];
}

/// A managed connection sends a long one with no copy.
#[cfg(feature = "bytes")]
impl<'a> Data<'a> for &'a bytes::Bytes {
    type Returned = ();
}

#[cfg(feature = "bytes")]
impl<'a> sealed::Data<'a> for &'a bytes::Bytes {
    #[inline]
    fn into_payload(self) -> Payload<'a> {
        self[..].into()
    }

    #[inline]
    fn into_parts(self) -> sealed::Parts<'a> {
        sealed::Parts::Bytes(self)
    }
}

macro_rules! in_place {
    ($($source:ty),*) => {$(
        impl<'a> sealed::Data<'a> for $source {
            #[inline]
            fn into_payload(self) -> Payload<'a> {
                self.into()
            }

            fn into_parts(self) -> sealed::Parts<'a> {
                sealed::Parts::Span(self.into())
            }
        }

        impl<'a> Data<'a> for $source {
            type Returned = ();
        }
    )*};
}

in_place!(Span<'a>, &'a Region);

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
