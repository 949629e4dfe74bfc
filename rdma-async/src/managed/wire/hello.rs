//! What each end announces in its private data.

use rdma_core_safe::{Error, ErrorKind, Result};

use super::reader::Reader;

const MAGIC: [u8; 6] = *b"rdmamc";
const VERSION: u16 = 2;

/// The limits within which one end receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    /// The longest message that fits its first receives.
    pub(crate) small_len: u32,
    pub(crate) max_message_len: u32,
    pub(crate) message_window: u16,
    /// The most leases that it holds.
    pub(crate) max_leases: u16,
    pub(crate) byte_window: u32,
}

impl Hello {
    pub(crate) const LARGEST: u32 = 1 << 30;

    pub(crate) fn encode(&self) -> Vec<u8> {
        [
            &MAGIC[..],
            &VERSION.to_be_bytes(),
            &self.small_len.to_be_bytes(),
            &self.max_message_len.to_be_bytes(),
            &self.message_window.to_be_bytes(),
            &self.max_leases.to_be_bytes(),
            &self.byte_window.to_be_bytes(),
        ]
        .concat()
    }

    /// Ignores what follows, which is the connection manager's padding.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let foreign = |cause: &dyn std::fmt::Display| Error::new(ErrorKind::Protocol, cause);
        let mut reader = Reader(bytes);
        if reader.bytes().ok() != Some(MAGIC) {
            return Err(foreign(&"only one end speaks the managed protocol of rdma-async"));
        }
        let version = reader.u16()?;
        if version != VERSION {
            return Err(foreign(&format_args!(
                "one end speaks version {version} of the managed protocol, and the other version {VERSION}"
            )));
        }
        let hello = Self {
            small_len: reader.u32()?,
            max_message_len: reader.u32()?,
            message_window: reader.u16()?,
            max_leases: reader.u16()?,
            byte_window: reader.u32()?,
        };
        hello.check().map(|()| hello).map_err(|cause| foreign(&cause))
    }

    pub(crate) fn check(&self) -> Result<(), &'static str> {
        if !(64..=1 << 20).contains(&self.small_len) {
            Err("the small-message length must be from 64 bytes to 1 MiB")
        } else if !(1..=Self::LARGEST).contains(&self.max_message_len) {
            Err("the longest message must be from 1 byte to 1 GiB")
        } else if !(1..=4096).contains(&self.message_window) {
            Err("a window must be from 1 to 4096")
        } else if self.max_leases > 4096 {
            Err("the most leases must be at most 4096")
        } else if self.byte_window > Self::LARGEST {
            Err("the byte window must be at most 1 GiB")
        } else {
            Ok(())
        }
    }
}
