//! The stock tools' exchange of addresses over TCP.
//!
//! The client sends its address, the server answers with its own, and the client says `done`.

use std::time::Duration;

use rdma_core_safe::{Endpoint, Gid, Lid, Path, QueuePairNumber, SequenceNumber};

use crate::failure::{Failure, Result};
use crate::hex::Fields;
use crate::tcp::{Listener, Stream};

const ADDRESS_LEN: usize = 52;
const DONE: &[u8; 5] = b"done\0";

fn encode(endpoint: &Endpoint) -> String {
    let (lid, gid) = (endpoint.path.lid.0, u128::from_be_bytes(endpoint.path.gid.0));
    format!("{lid:04x}:{:06x}:{:06x}:{gid:032x}\0", endpoint.queue_pair.get(), endpoint.sequence.get())
}

fn decode(bytes: &[u8; ADDRESS_LEN]) -> Option<Endpoint> {
    let mut fields = Fields::new(bytes, "\0")?;
    let (lid, number, sequence) = (fields.take(4)?, fields.take(6)?, fields.take(6)?);
    let path = Path::new(Lid(lid), Gid(u128::to_be_bytes(fields.take(32)?)));
    let mut endpoint = Endpoint::new(path, QueuePairNumber::new(number).ok()?);
    endpoint.sequence = SequenceNumber::new(sequence).ok()?;
    Some(endpoint)
}

pub(super) struct Handshake {
    stream: Stream,
    timeout: Duration,
}

impl Handshake {
    /// Waits, without limit, for one client on any address.
    pub(super) fn accept(port: u16, timeout: Duration) -> Result<Self> {
        Ok(Self { stream: Listener::bind(port)?.accept(timeout, "see its output")?, timeout })
    }

    pub(super) fn connect(host: &str, port: u16, timeout: Duration) -> Result<Self> {
        let advice =
            "see its output; on RoCE both ends need GIDs of one IP version, and a stock server needs -g";
        Ok(Self { stream: Stream::connect(host, port, timeout, advice)?, timeout })
    }

    pub(super) fn send_address(&mut self, endpoint: &Endpoint) -> Result<()> {
        self.stream.send(encode(endpoint).as_bytes())
    }

    pub(super) fn receive_address(&mut self) -> Result<Endpoint> {
        let bytes = self.receive("its address")?;
        decode(&bytes).ok_or_else(|| self.unexpected(&bytes, "a pingpong's address"))
    }

    pub(super) fn send_done(mut self) -> Result<()> {
        self.stream.send(DONE)
    }

    pub(super) fn receive_done(mut self) -> Result<()> {
        let bytes = self.receive("\"done\"")?;
        if &bytes == DONE { Ok(()) } else { Err(self.unexpected(&bytes, "\"done\"")) }
    }

    fn receive<const LEN: usize>(&mut self, what: &str) -> Result<[u8; LEN]> {
        let mut bytes = [0; LEN];
        self.stream.receive(&mut bytes, what, self.timeout).map(|()| bytes)
    }

    fn unexpected(&self, bytes: &[u8], what: &str) -> Failure {
        self.stream.failure(format_args!("the peer sent \"{}\", which is not {what}", bytes.escape_ascii()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{damage, fuzz};

    const SAMPLE: &[u8; ADDRESS_LEN] = b"0102:000011:abcdef:00000000000000000000ffffc0000201\0";

    #[test]
    fn an_address_decodes_to_its_fields() {
        let endpoint = decode(SAMPLE).unwrap();
        assert_eq!((endpoint.path.lid, endpoint.queue_pair.get()), (Lid(0x102), 0x11));
        assert_eq!(endpoint.sequence.get(), 0xab_cdef);
        assert_eq!(endpoint.path.gid.to_ip().to_string(), "192.0.2.1");
    }

    #[test]
    fn a_damaged_address_is_refused_or_means_what_it_says() {
        fuzz(|random| {
            let mut bytes = *SAMPLE;
            damage(random, &mut bytes);
            if let Some(endpoint) = decode(&bytes) {
                assert_eq!(encode(&endpoint).as_bytes(), bytes.to_ascii_lowercase());
            }
        });
    }
}
