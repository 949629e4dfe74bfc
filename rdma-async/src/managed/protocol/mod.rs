//! The wire format and its credit rules, with no I/O. `docs/wire-format.md` specifies both.

mod credits;
mod frame;
mod hello;
mod reader;

pub(super) use credits::{Class, Credits};
pub(super) use frame::{Frame, Grant, HEADER_LEN, LONGEST_FIXED, Refusal};
pub(super) use hello::Hello;
pub(super) use reader::violation;

/// The most requests for memory or renewal that one end may have unanswered.
pub(super) const MAX_REQUESTS: usize = 64;

#[cfg(test)]
mod tests;
