//! The stock tools' exchange of addresses over TCP.
//!
//! The client sends its address, the server answers with its own, and the client says `done`.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rdma_core_safe::{Endpoint, Gid, Lid, Path, QueuePairNumber, SequenceNumber};

use crate::failure::{During, Failure, Result};

const ADDRESS_LEN: usize = 52;
const DONE: &[u8; 5] = b"done\0";

fn encode(endpoint: &Endpoint) -> String {
    let (lid, gid) = (endpoint.path.lid.0, u128::from_be_bytes(endpoint.path.gid.0));
    format!("{lid:04x}:{:06x}:{:06x}:{gid:032x}\0", endpoint.queue_pair.get(), endpoint.sequence.get())
}

fn decode(bytes: &[u8; ADDRESS_LEN]) -> Option<Endpoint> {
    let mut fields = str::from_utf8(bytes).ok()?.strip_suffix('\0')?.split(':');
    let mut field = |digits: usize| {
        let hex = |text: &&str| text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        u128::from_str_radix(fields.next().filter(hex)?, 16).ok()
    };
    let (lid, number, sequence, gid) = (field(4)?, field(6)?, field(6)?, field(32)?);
    let path = Path::new(Lid(lid as u16), Gid(gid.to_be_bytes()));
    let mut endpoint = Endpoint::new(path, QueuePairNumber::new(number as u32).ok()?);
    endpoint.sequence = SequenceNumber::new(sequence as u32).ok()?;
    Some(endpoint)
}

pub(super) struct Handshake {
    stream: TcpStream,
    peer: SocketAddr,
    timeout: Duration,
    /// What to suspect if the peer hangs up.
    advice: &'static str,
}

impl Handshake {
    /// Waits, without limit, for one client on any address.
    pub(super) fn accept(port: u16, timeout: Duration) -> Result<Self> {
        let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
            .or_else(|error| match error.kind() {
                ErrorKind::AddrInUse => Err(error),
                _ => TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)),
            })
            .and_then(|listener| listener.accept());
        let (stream, mut peer) = listener.during(format_args!("listening on TCP port {port}"))?;
        peer.set_ip(peer.ip().to_canonical());
        Ok(Self { stream, peer, timeout, advice: "see its output" })
    }

    pub(super) fn connect(host: &str, port: u16, timeout: Duration) -> Result<Self> {
        let stage = format!("connecting to {host} on TCP port {port}");
        let mut error = io::Error::other("it has no address");
        for peer in resolve(host, port, timeout).during(&stage)? {
            let advice =
                "see its output; on RoCE both ends need GIDs of one IP version, and a stock server needs -g";
            match TcpStream::connect_timeout(&peer, timeout) {
                Ok(stream) => return Ok(Self { stream, peer, timeout, advice }),
                Err(latest) => error = latest,
            }
        }
        let advice =
            if error.kind() == ErrorKind::ConnectionRefused { "; start the server first" } else { "" };
        Err(Failure::new(stage, format_args!("{error}{advice}")))
    }

    pub(super) fn send_address(&mut self, endpoint: &Endpoint) -> Result<()> {
        self.stream.write_all(encode(endpoint).as_bytes()).map_err(|error| self.failure(error))
    }

    pub(super) fn receive_address(&mut self) -> Result<Endpoint> {
        let bytes = self.receive("its address")?;
        decode(&bytes).ok_or_else(|| self.unexpected(&bytes, "a pingpong's address"))
    }

    pub(super) fn send_done(mut self) -> Result<()> {
        self.stream.write_all(DONE).map_err(|error| self.failure(error))
    }

    pub(super) fn receive_done(mut self) -> Result<()> {
        let bytes = self.receive("\"done\"")?;
        if &bytes == DONE { Ok(()) } else { Err(self.unexpected(&bytes, "\"done\"")) }
    }

    /// The timeout covers the whole message, however it is split.
    fn receive<const LEN: usize>(&mut self, what: &str) -> Result<[u8; LEN]> {
        let (mut bytes, mut filled, deadline) = ([0; LEN], 0, Instant::now() + self.timeout);
        while filled < LEN {
            let left = deadline.saturating_duration_since(Instant::now()).max(Duration::from_micros(1));
            let limited = self.stream.set_read_timeout(Some(left));
            let cause = match limited.and_then(|()| self.stream.read(&mut bytes[filled..])) {
                Ok(0) => format!("the peer hung up instead of sending {what}; {}", self.advice),
                Ok(count) => {
                    filled += count;
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    format!("timed out after {:?} waiting for {what}", self.timeout)
                }
                Err(error) => error.to_string(),
            };
            return Err(match filled {
                0 => self.failure(cause),
                _ => self.failure(format!("{cause} (it sent only \"{}\")", bytes[..filled].escape_ascii())),
            });
        }
        Ok(bytes)
    }

    fn unexpected(&self, bytes: &[u8], what: &str) -> Failure {
        self.failure(format_args!("the peer sent \"{}\", which is not {what}", bytes.escape_ascii()))
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::new(format_args!("handshake with {}", self.peer), cause)
    }
}

/// The system's resolver has no deadline, so it runs on a thread that can be left behind.
fn resolve(host: &str, port: u16, timeout: Duration) -> io::Result<impl Iterator<Item = SocketAddr>> {
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host).to_owned();
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send((host, port).to_socket_addrs()).is_ok())?;
    receiver.recv_timeout(timeout).map_err(|_| io::Error::other("timed out looking up the name"))?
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
