//! Buffers as the `bytes` crate's `Bytes`.

use bytes::Bytes;

use super::{Buffer, SharedBuffer};

/// The selected bytes, with no copy. The buffer goes back to its pool when the last clone or slice of the `Bytes` is
/// dropped. A chain's segments are copied together.
impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        if buffer.is_chain() { join(&buffer) } else { Self::from_owner(buffer) }
    }
}

/// As for a [`Buffer`]. It stays shared until the last clone or slice of the `Bytes` is dropped.
impl From<SharedBuffer> for Bytes {
    fn from(buffer: SharedBuffer) -> Self {
        if buffer.is_chain() { join(&buffer) } else { Self::from_owner(buffer) }
    }
}

fn join(chain: &Buffer) -> Bytes {
    Vec::from_iter(chain.segments().map(|segment| &segment[..])).concat().into()
}
