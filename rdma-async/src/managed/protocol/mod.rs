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

/// The most pieces or large messages that one end may have offered and not heard of as fetched.
pub(super) const MAX_UNFETCHED: usize = 64;

/// Whether the body of a message of `len` bytes may start, with `held` bytes unconsumed at its receiver.
#[inline]
pub(super) fn admits(held: usize, len: usize, window: usize) -> bool {
    held == 0 || held + len <= window
}

#[cfg(test)]
mod tests;
