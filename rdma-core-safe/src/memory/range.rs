//! Checking a caller's range against a length.

use std::ops::{Bound, Range, RangeBounds};

use crate::error::{Error, Result};

/// Resolves bounds against a length, or fails unless they are within it.
#[inline]
pub(super) fn within(range: impl RangeBounds<u64>, len: u64) -> Result<Range<u64>> {
    let overflow = || Error::invalid("the range overflows");
    let start = match range.start_bound().cloned() {
        Bound::Included(start) => start,
        Bound::Excluded(start) => start.checked_add(1).ok_or_else(overflow)?,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound().cloned() {
        Bound::Included(end) => end.checked_add(1).ok_or_else(overflow)?,
        Bound::Excluded(end) => end,
        Bound::Unbounded => len,
    };
    if end > len {
        return Err(Error::limit(&"the end of the range", end, len));
    }
    if start > end {
        return Err(Error::limit(&"the start of the range", start, end));
    }
    Ok(start..end)
}

/// As [`within`], for local memory.
#[inline]
pub(super) fn within_len(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let widen = |bound: Bound<&usize>| bound.map(|&at| at as u64);
    let range = within((widen(range.start_bound()), widen(range.end_bound())), len as u64)?;
    Ok(range.start as usize..range.end as usize)
}

/// As [`within_len`], for a call that panics as slicing does.
#[inline]
#[track_caller]
pub(super) fn expect_within(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    match within_len(range, len) {
        Ok(range) => range,
        Err(error) => panic!("cannot select those bytes: {error}"),
    }
}
