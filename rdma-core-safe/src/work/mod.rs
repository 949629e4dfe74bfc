//! What goes into a queue, and what comes out.

mod completion;
mod request;
mod segments;

pub use completion::Completion;
pub(crate) use completion::{Arrival, Cause, Outcome};
pub(crate) use request::Data;
pub use request::{Erased, FlushPlacement, Payload, Request};
pub(crate) use segments::{ExtendedVerbs, Limits, MAX_LEN, MAX_SEGMENTS, Segments};
