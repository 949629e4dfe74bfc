//! Buffers as the `bytes` crate's `Bytes`.

use bytes::Bytes;

use super::{Buffer, SharedBuffer};

/// The selected bytes, with no copy. Of a chain, those are only its first segment's. The buffer goes back to
/// its pool when the last clone or slice of the `Bytes` is dropped.
impl From<Buffer> for Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}

/// The selected bytes, with no copy. The buffer stays shared until the last clone or slice of the `Bytes` is
/// dropped.
impl From<SharedBuffer> for Bytes {
    fn from(buffer: SharedBuffer) -> Self {
        Self::from_owner(buffer)
    }
}
