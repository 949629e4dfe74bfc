//! The description of a queue pair that peers exchange.

use super::path::Path;
use crate::device::Gid;
use crate::error::{Error, ErrorKind, Result};
use crate::values::{Lid, Mtu, QueueKey, QueuePairNumber, SequenceNumber};

/// In version 2, the bit of the MTU's byte that says that the responder depth is known.
const HAS_DEPTH: u8 = 0x80;

/// All that is needed to connect or send to a queue pair.
///
/// Get your own from [`QueuePair::endpoint`](crate::QueuePair::endpoint) and pass it to the peer
/// by any means. For a peer with a handshake of its own, fill one in with [`new`](Self::new).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Endpoint {
    /// The route to its port.
    pub path: Path,
    /// Its number.
    pub queue_pair: QueuePairNumber,
    /// The sequence number of the first packet that it will send.
    pub sequence: SequenceNumber,
    /// The key that its datagrams must carry (UD only).
    pub queue_key: QueueKey,
    /// Its port's MTU, if known. A connection uses the smaller of the two ends'.
    pub mtu: Option<Mtu>,
    /// How many READs and atomics it serves at once, if known.
    pub responder_depth: Option<u8>,
}

/// Which queue pair an [`Endpoint`] leads to, whatever its route and settings. Use it as a map's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointId(Lid, Gid, QueuePairNumber);

impl Endpoint {
    /// The length of the encoding.
    pub const ENCODED_LEN: usize = 32;

    /// Describes a queue pair, with sequence number and Q_Key 0.
    pub fn new(path: Path, queue_pair: QueuePairNumber) -> Self {
        Self {
            path,
            queue_pair,
            sequence: SequenceNumber(0),
            queue_key: QueueKey(0),
            mtu: None,
            responder_depth: None,
        }
    }

    /// Describes a multicast group.
    pub fn multicast(path: Path, queue_key: QueueKey) -> Self {
        Self { queue_key, ..Self::new(path, QueuePairNumber(0xff_ffff)) }
    }

    /// What its queue pair's own endpoint, a lookup's and a datagram's sender have in common.
    ///
    /// On RoCE a queue pair has one for each IP address of its port.
    pub fn id(&self) -> EndpointId {
        // A datagram from within an InfiniBand subnet carries no GID.
        let gid = if self.path.lid == Lid(0) { self.path.gid } else { Gid::default() };
        EndpointId(self.path.lid, gid, self.queue_pair)
    }

    /// Encodes it. Of the path, only the LID, the GID and the traffic class are included; the rest is the sender's choice.
    ///
    /// | bytes | field, big-endian |
    /// | --- | --- |
    /// | 0 | version, 1 |
    /// | 1–3 | queue-pair number |
    /// | 4 | MTU: 1 to 5 for 256 to 4096, or 0 if unknown |
    /// | 5–7 | sequence number |
    /// | 8–11 | Q_Key |
    /// | 12–13 | LID |
    /// | 14 | 1 if the responder depth is known, else 0 |
    /// | 15 | responder depth |
    /// | 16–31 | GID |
    ///
    /// A traffic class other than 0 makes it version 2. Byte 14 is then the class, and the top bit of byte 4 says that the
    /// responder depth is known.
    pub fn to_bytes(&self) -> [u8; Self::ENCODED_LEN] {
        let mtu = self.mtu.map_or(0, Mtu::code);
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[0..4].copy_from_slice(&(1 << 24 | self.queue_pair.0).to_be_bytes());
        bytes[4..8].copy_from_slice(&(mtu << 24 | self.sequence.0).to_be_bytes());
        bytes[8..12].copy_from_slice(&self.queue_key.0.to_be_bytes());
        bytes[12..14].copy_from_slice(&self.path.lid.0.to_be_bytes());
        bytes[14] = self.responder_depth.is_some().into();
        bytes[15] = self.responder_depth.unwrap_or(0);
        bytes[16..].copy_from_slice(&self.path.gid.0);
        if self.path.traffic_class != 0 {
            bytes[0] = 2;
            bytes[4] |= bytes[14] * HAS_DEPTH;
            bytes[14] = self.path.traffic_class;
        }
        bytes
    }

    /// Decodes exactly what [`to_bytes`](Self::to_bytes) made.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let malformed = |cause: String| {
            Error::new(ErrorKind::Protocol, format_args!("cannot decode an endpoint: {cause}"))
        };
        let Ok::<[u8; Self::ENCODED_LEN], _>(mut bytes) = bytes.try_into() else {
            return Err(malformed(format!("it has {} bytes, not {}", bytes.len(), Self::ENCODED_LEN)));
        };
        let traffic_class = match (bytes[0], bytes[14]) {
            (1, _) => 0,
            (2, 0) => return Err(malformed("its version is 2, but it has no traffic class".into())),
            (2, class) => {
                bytes[14] = (bytes[4] & HAS_DEPTH != 0).into();
                bytes[4] &= !HAS_DEPTH;
                class
            }
            (version, _) => return Err(malformed(format!("its version is {version}, not 1 or 2"))),
        };
        let word = |at: usize| u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]]);
        let mtu = Mtu::from_code(bytes[4].into());
        let responder_depth = (bytes[14] == 1).then_some(bytes[15]);
        if (mtu.is_none() && bytes[4] != 0) || (responder_depth.is_none() && bytes[14..16] != [0, 0]) {
            return Err(malformed("its MTU or responder depth is invalid".into()));
        }
        let gid = Gid(std::array::from_fn(|index| bytes[16 + index]));
        let mut path = Path::new(Lid(u16::from_be_bytes([bytes[12], bytes[13]])), gid);
        path.traffic_class = traffic_class;
        Ok(Self {
            path,
            queue_pair: QueuePairNumber(word(0) & 0xff_ffff),
            sequence: SequenceNumber(word(4) & 0xff_ffff),
            queue_key: QueueKey(word(8)),
            mtu,
            responder_depth,
        })
    }
}
