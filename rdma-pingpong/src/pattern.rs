//! The bytes of checked messages.

/// rdma-core's servers check that each page starts with a zero. No page is smaller than this.
pub(crate) const PAGE: usize = 4096;

/// Differs between neighbouring rounds and between packets, so that stale or misplaced data shows.
fn byte(round: u32, offset: usize) -> u8 {
    match offset % PAGE {
        0 => 0,
        _ => ((offset + 7 * (offset >> 8) + 13 * (offset >> 16)) as u8).wrapping_add(round as u8),
    }
}

pub(crate) fn fill(bytes: &mut [u8], round: u32) {
    for (offset, slot) in bytes.iter_mut().enumerate() {
        *slot = byte(round, offset);
    }
}

pub(crate) fn check(bytes: &[u8], round: u32) -> Result<(), String> {
    compare(bytes, |offset| byte(round, offset))
}

/// Names the first byte that is not as expected.
pub(crate) fn compare(bytes: &[u8], expected: impl Fn(usize) -> u8) -> Result<(), String> {
    match (0..bytes.len()).find(|&offset| bytes[offset] != expected(offset)) {
        Some(at) => Err(format!("invalid data: byte {at} is {:#04x}, not {:#04x}", bytes[at], expected(at))),
        None => Ok(()),
    }
}
