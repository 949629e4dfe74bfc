//! The messages of `--peer` and `--listen`. Each is JSON, behind its length in four bytes.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::Result;
use crate::tcp::Stream;

const NAME: &[u8; 11] = b"rdma-doctor";
const VERSION: u8 = 1;
const LONGEST_MESSAGE: usize = 64 << 10;
pub(super) const MOST_NICS: usize = 64;
pub(super) const MOST_ADDRESSES: usize = 16;
/// The memory that a listener lends to one trial.
pub(super) const MEMORY_LEN: usize = 256 << 10;
/// How long a trial measures latency, and the bandwidth of each direction.
pub(super) const MEASUREMENT: Duration = Duration::from_millis(400);
pub(super) const ADVICE: &str = "see its output, and give both ends the same --timeout";

/// The limit on one trial.
pub(super) fn trial_limit(timeout: Duration) -> Duration {
    timeout + 3 * MEASUREMENT
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Fabric {
    InfiniBand,
    #[serde(rename = "RoCE")]
    Roce,
    #[serde(rename = "iWARP")]
    Iwarp,
}

/// A port of a device. A listener's first message is a list of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Nic {
    pub(super) device: String,
    pub(super) port: u8,
    pub(super) fabric: Fabric,
    pub(super) mtu: usize,
    pub(super) addresses: Vec<IpAddr>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Request {
    /// Starts a trial with the listener's NIC of this index. The answer is an [`Offer`] or a [`Refusal`].
    Try {
        nic: usize,
        way: Way,
    },
    /// Ends the trial. The answer is the listener's [`Moved`].
    End,
    Leave,
}

/// How to reach a queue pair.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Way {
    /// Through the connection manager. A request leaves the port to the listener.
    Address(SocketAddr),
    /// By hand, with the bytes of an `Endpoint`.
    Endpoint(Vec<u8>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Offer {
    pub(super) way: Way,
    /// The bytes of a `RemoteRegion`.
    pub(super) memory: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Refusal {
    pub(super) cause: String,
    /// By hand, the listener is the first to look for the other end.
    pub(super) is_unreachable: bool,
}

/// By how much the counters of trouble have risen.
pub(super) type Moved = BTreeMap<String, u64>;

pub(super) struct Channel {
    pub(super) stream: Stream,
}

impl Channel {
    /// Each end starts with the name and the version.
    pub(super) fn greet(mut stream: Stream, timeout: Duration) -> Result<Self> {
        stream.send(&[&NAME[..], &[VERSION]].concat())?;
        let mut greeting = [0; NAME.len() + 1];
        stream.receive(&mut greeting, "its greeting", timeout)?;
        let cause = match greeting {
            [name @ .., _] if &name != NAME => {
                format!("\"{}\" is not rdma-doctor's greeting", greeting.escape_ascii())
            }
            [.., VERSION] => return Ok(Self { stream }),
            [.., version] => format!("it has version {version} of the protocol, and we have {VERSION}"),
        };
        Err(stream.failure(cause))
    }

    pub(super) fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(message).expect("all maps have text for keys");
        self.stream.send(&[&(json.len() as u32).to_be_bytes()[..], &json].concat())
    }

    pub(super) fn receive<T: DeserializeOwned>(&mut self, what: &str, timeout: Duration) -> Result<T> {
        let mut len = [0; 4];
        self.stream.receive(&mut len, what, timeout)?;
        let len = u32::from_be_bytes(len) as usize;
        if len > LONGEST_MESSAGE {
            return Err(self
                .stream
                .failure(format_args!("{what} has {len} bytes; the limit is {LONGEST_MESSAGE}")));
        }
        let mut json = vec![0; len];
        self.stream.receive(&mut json, what, timeout)?;
        serde_json::from_slice(&json)
            .map_err(|error| self.stream.failure(format_args!("{what} is damaged: {error}")))
    }
}
