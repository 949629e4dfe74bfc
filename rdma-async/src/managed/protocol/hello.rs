//! What each end announces in its private data.

use rdma_core_safe::{Error, ErrorKind, Result};

use super::reader::Reader;

const MAGIC: [u8; 6] = *b"rdmamc";
const VERSION: u16 = 1;

/// The bit that announces the bulk extension.
const BULK: u32 = 1 << 24;

/// The limits within which one end receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    /// The longest message that travels in a frame.
    pub(crate) small_len: u32,
    pub(crate) max_message_len: u32,
    /// The credits of each class.
    pub(crate) windows: [u16; 3],
    /// The most leases that it holds.
    pub(crate) max_leases: u16,
    /// The byte window, if it speaks the bulk extension.
    pub(crate) byte_window: Option<u32>,
}

impl Hello {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = [
            &MAGIC[..],
            &VERSION.to_be_bytes(),
            &self.small_len.to_be_bytes(),
            &self.max_message_len.to_be_bytes(),
        ]
        .concat();
        bytes.extend(self.windows.into_iter().chain([self.max_leases]).flat_map(u16::to_be_bytes));
        bytes.extend(
            self.byte_window.into_iter().flat_map(|window| [BULK, window]).flat_map(u32::to_be_bytes),
        );
        bytes
    }

    /// Ignores what follows, which is the connection manager's padding, or a later extension.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let foreign = |cause: &dyn std::fmt::Display| Error::new(ErrorKind::Protocol, cause);
        let mut reader = Reader(bytes);
        if reader.bytes().ok() != Some(MAGIC) {
            return Err(foreign(&"only one end speaks rdma-async's managed protocol"));
        }
        let version = reader.u16()?;
        if version != VERSION {
            return Err(foreign(&format_args!(
                "managed protocol version {version} is unknown; version {VERSION} is needed"
            )));
        }
        let hello = Self {
            small_len: reader.u32()?,
            max_message_len: reader.u32()?,
            windows: [reader.u16()?, reader.u16()?, reader.u16()?],
            max_leases: reader.u16()?,
            byte_window: reader
                .u32()
                .ok()
                .filter(|bits| bits & BULK != 0)
                .map(|_| reader.u32())
                .transpose()?,
        };
        hello.check().map(|()| hello).map_err(|cause| foreign(&cause))
    }

    /// The windows that apply: the smaller of each pair, so that no peer decides how much we queue for it.
    pub(crate) fn windows_with(&self, peer: &Self) -> [u16; 3] {
        std::array::from_fn(|class| self.windows[class].min(peer.windows[class]))
    }

    /// The most unconsumed bytes that a stream's frames may bring it to.
    pub(crate) fn stream_window(&self) -> usize {
        self.byte_window.unwrap_or(0).max(64 << 10).max(2 * self.small_len) as usize
    }

    pub(crate) fn check(&self) -> Result<(), &'static str> {
        if !(64..=1 << 20).contains(&self.small_len) {
            Err("the small-message length must be from 64 bytes to 1 MiB")
        } else if !(1..=1 << 30).contains(&self.max_message_len) {
            Err("the longest message must be from 1 byte to 1 GiB")
        } else if self.windows.iter().any(|window| !(1..=4096).contains(window)) {
            Err("a window must be from 1 to 4096")
        } else if self.max_leases > 4096 {
            Err("the most leases must be at most 4096")
        } else {
            Ok(())
        }
    }
}
