//! The bytes that managed connections exchange, and the numbers that both ends must agree on.
//!
//! `docs/wire-format.md` specifies them.

mod hello;
mod reader;
mod record;
#[cfg(test)]
mod tests;

pub(crate) use hello::Hello;
pub(crate) use reader::violation;
pub(crate) use record::{Grant, Record, Refusal, Window};

/// The room that a receive has beside the longest payload that it is meant for. The longest record with no payload fits it.
pub(crate) const SLACK: usize = 64;

/// The credits that each end starts with.
pub(crate) const FIRST_CREDITS: usize = 16;

/// The most requests for memory or renewal that one end may have unanswered.
pub(crate) const MAX_REQUESTS: usize = 64;
