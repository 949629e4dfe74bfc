//! The seam to whatever watches file descriptors.

mod source;
mod with_async_io;
#[cfg(feature = "tokio")]
mod with_tokio;

pub use source::Reactor;
pub(crate) use source::{RuntimeId, Source, reactor_error};
