//! What the checks send, and how they judge what arrives.

use std::fmt::{Debug, Display};

use rdma_core_safe::{Error, ErrorKind, Exposed, Region, Result};

/// This takes several packets at the largest MTU, and the last of them is not full.
pub(super) const LONG: usize = 10_000;
/// Its bytes all differ, so that a wrong byte order shows.
pub(super) const IMMEDIATE: u32 = 0x0102_0304;

/// No byte is zero, so that memory that was never written shows. The period is a prime, so that
/// misplaced packets do too.
pub(super) fn sample(len: usize) -> Vec<u8> {
    (1..=251).cycle().take(len).collect()
}

/// The device did something other than what was asked, without reporting an error.
pub(super) fn wrong(what: impl Display) -> Error {
    let remedy = "suspect the driver or the firmware, and do not rely on this operation";
    Error::new(ErrorKind::Other, format_args!("{what}; {remedy}"))
}

pub(super) fn expect<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Result<()> {
    if found == expected {
        Ok(())
    } else {
        Err(wrong(format_args!("{what}: found {found:?}, not {expected:?}")))
    }
}

pub(super) fn expect_bytes(what: &str, found: &[u8], expected: &[u8]) -> Result<()> {
    expect(&format!("the length of {what}"), found.len(), expected.len())?;
    crate::pattern::compare(found, |offset| expected[offset])
        .map_err(|cause| wrong(format_args!("{what}: {cause}")))
}

pub(super) fn expect_contents(memory: &Exposed, expected: &[u8]) -> Result<()> {
    let mut found = vec![0; memory.len()];
    memory.read_at(&mut found, 0)?;
    expect_bytes("the exposed memory", &found, expected)
}

pub(super) fn expect_region(region: &Region, expected: &[u8]) -> Result<()> {
    let mut found = vec![0; region.len()];
    region.read_at(&mut found, 0)?;
    expect_bytes("the region", &found, expected)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_or_damaged_data_is_a_failure_that_says_where() {
        let mut found = sample(600);
        let expected = sample(600);
        expect_bytes("it", &found, &expected).unwrap();
        let short = expect_bytes("it", &found[..599], &expected).unwrap_err();
        assert!(short.to_string().contains("found 599, not 600"), "{short}");
        found[599] = 0;
        let damaged = expect_bytes("it", &found, &expected).unwrap_err();
        assert!(damaged.kind() == ErrorKind::Other && damaged.to_string().contains("byte 599"), "{damaged}");
    }
}
