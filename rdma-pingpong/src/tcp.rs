//! The TCP connection of a handshake, on which every wait but a server's first has a limit.

use std::fmt::Display;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::failure::{During, Failure, Result};

pub(crate) struct Listener {
    listener: TcpListener,
    stage: String,
}

impl Listener {
    /// Listens on every address.
    pub(crate) fn bind(port: u16) -> Result<Self> {
        let stage = format!("listening on TCP port {port}");
        let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).or_else(|error| match error.kind() {
            ErrorKind::AddrInUse => Err(error),
            _ => TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)),
        });
        Ok(Self { listener: listener.during(&stage)?, stage })
    }

    /// Waits for a client without limit. `timeout` is the limit on each later send.
    pub(crate) fn accept(&self, timeout: Duration, advice: &'static str) -> Result<Stream> {
        let (stream, mut peer) = self.listener.accept().during(&self.stage)?;
        peer.set_ip(peer.ip().to_canonical());
        Stream::new(stream, peer, timeout, advice).during(&self.stage)
    }
}

pub(crate) struct Stream {
    stream: TcpStream,
    pub(crate) peer: SocketAddr,
    /// What to suspect if the peer hangs up, or falls silent.
    advice: &'static str,
}

impl Stream {
    fn new(stream: TcpStream, peer: SocketAddr, timeout: Duration, advice: &'static str) -> io::Result<Self> {
        stream.set_write_timeout(Some(timeout)).map(|()| Self { stream, peer, advice })
    }

    pub(crate) fn connect(host: &str, port: u16, timeout: Duration, advice: &'static str) -> Result<Self> {
        let stage = format!("connecting to {host} on TCP port {port}");
        let mut error = io::Error::other("it has no address");
        for peer in resolve(host, port, timeout).during(&stage)? {
            match TcpStream::connect_timeout(&peer, timeout) {
                Ok(stream) => return Self::new(stream, peer, timeout, advice).during(stage),
                Err(latest) => error = latest,
            }
        }
        let advice =
            if error.kind() == ErrorKind::ConnectionRefused { "; start the server first" } else { "" };
        Err(Failure::new(stage, format_args!("{error}{advice}")))
    }

    pub(crate) fn send(&mut self, bytes: &[u8]) -> Result<()> {
        self.stream.write_all(bytes).map_err(|error| self.failure(error))
    }

    /// Fills `bytes` with the message that `what` names. The timeout covers all of it, however it is split.
    pub(crate) fn receive(&mut self, bytes: &mut [u8], what: &str, timeout: Duration) -> Result<()> {
        let mut filled = 0;
        let deadline = Instant::now() + timeout;
        while filled < bytes.len() {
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
                    format!("timed out after {timeout:?} waiting for {what}; {}", self.advice)
                }
                Err(error) => format!("{error}; {}", self.advice),
            };
            return Err(match filled {
                0 => self.failure(cause),
                _ => self.failure(format!("{cause} (it sent only \"{}\")", bytes[..filled].escape_ascii())),
            });
        }
        Ok(())
    }

    pub(crate) fn failure(&self, cause: impl Display) -> Failure {
        Failure::new(format_args!("handshake with {}", self.peer), cause)
    }
}

/// Users may write an IPv6 address as it stands in a URL.
pub(crate) fn without_brackets(host: &str) -> &str {
    host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host)
}

/// The system's resolver has no deadline, so it runs on a thread that can be left behind.
fn resolve(host: &str, port: u16, timeout: Duration) -> io::Result<impl Iterator<Item = SocketAddr> + use<>> {
    let host = without_brackets(host).to_owned();
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send((host, port).to_socket_addrs()).is_ok())?;
    receiver.recv_timeout(timeout).map_err(|_| io::Error::other("timed out looking up the name"))?
}
