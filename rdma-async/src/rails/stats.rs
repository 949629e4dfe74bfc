//! What a program can learn of each rail.

use std::net::IpAddr;

use crate::Error;

/// One rail's state, and what this end has moved over it.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct RailStats {
    /// Our NIC.
    pub device: String,
    /// The address of the peer's.
    pub peer: IpAddr,
    /// Whether it carries slices.
    pub state: RailState,
    /// The bytes of our WRITEs that have landed.
    pub bytes_written: u64,
    /// The bytes of our READs that have landed.
    pub bytes_read: u64,
    /// How often it has gone down.
    pub failures: u64,
    /// Why it last went down or could not be connected. It is serialised as its text.
    #[cfg_attr(feature = "serde", serde(serialize_with = "as_text"))]
    pub last_error: Option<Error>,
}

#[cfg(feature = "serde")]
fn as_text<S: serde::Serializer>(error: &Option<Error>, serializer: S) -> Result<S::Ok, S::Error> {
    serde::Serialize::serialize(&error.as_ref().map(Error::to_string), serializer)
}

/// Whether a rail carries slices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub enum RailState {
    /// It is being connected for the first time.
    Connecting,
    /// It carries them.
    Up,
    /// It has failed or could not be connected. It is tried again for as long as the peer lasts.
    Down,
}
