//! The connection that carries the handshake. In each step the client speaks first, and the server
//! answers with as many bytes.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use async_io::block_on;
use rdma_async::{Connection, ErrorKind, Listener, Message};
use rdma_core_safe::Context;

use super::arguments::{Arguments, SAME_OPTIONS};
use super::wire::Key;
use crate::failure::{During, Failure, Result};
use crate::tcp::{self, Stream, without_brackets};
use crate::watchdog::within;

const BOTH_OR_NEITHER: &str = "give -R to both ends or to neither";

enum Carrier {
    Tcp(Stream),
    /// With `-R`, each message is a SEND.
    Rdma {
        connection: Connection,
        local: SocketAddr,
        peer: SocketAddr,
    },
}

pub(super) struct Control {
    carrier: Carrier,
    is_client: bool,
    timeout: Duration,
    /// Another limit, for the next message alone.
    pub(super) next_timeout: Option<Duration>,
}

impl Control {
    /// A server waits for its client without limit.
    pub(super) fn over_tcp(arguments: &Arguments) -> Result<Self> {
        let stream = match &arguments.host {
            Some(host) => Stream::connect(host, arguments.port, arguments.timeout, SAME_OPTIONS)
                .map_err(|failure| failure.advising(BOTH_OR_NEITHER))?,
            None => tcp::Listener::bind(arguments.port)?.accept(arguments.timeout, SAME_OPTIONS)?,
        };
        Ok(Self::new(Carrier::Tcp(stream), arguments))
    }

    /// As `over_tcp`. A client connects from `source`, if there is one.
    pub(super) fn over_rdma(arguments: &Arguments, source: Option<IpAddr>) -> Result<Self> {
        let port = arguments.port;
        let mut options = arguments.class.options().timeout(arguments.timeout).send_depth(2).receive_depth(2);
        let connection = match &arguments.host {
            Some(host) => {
                if let Some(source) = source {
                    options = options.source(source);
                }
                let address = (without_brackets(host), port);
                let connected = block_on(Connection::connect_with(address, &options));
                connected.during("connecting").map_err(|failure| failure.advising(BOTH_OR_NEITHER))?
            }
            None => {
                let wildcards: [SocketAddr; 2] =
                    [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
                let accept = async { Listener::bind_with(&wildcards[..], &options).await?.accept().await };
                block_on(accept).during(format_args!("listening on RDMA port {port}"))?.0
            }
        };
        let (local, peer) = connection
            .local_addr()
            .zip(connection.peer_addr())
            .ok_or("it has no address")
            .during("connecting")?;
        Ok(Self::new(Carrier::Rdma { connection, local, peer }, arguments))
    }

    fn new(carrier: Carrier, arguments: &Arguments) -> Self {
        Self { carrier, is_client: arguments.is_client(), timeout: arguments.timeout, next_timeout: None }
    }

    /// With `-R`, the device and the two addresses, local and remote, that the traffic must use too.
    pub(super) fn route(&self) -> Option<(&Context, SocketAddr, SocketAddr)> {
        match &self.carrier {
            Carrier::Tcp(_) => None,
            Carrier::Rdma { connection, local, peer } => {
                Some((connection.resources().context(), *local, *peer))
            }
        }
    }

    pub(super) fn exchange<const LEN: usize>(&mut self, ours: [u8; LEN], what: &str) -> Result<[u8; LEN]> {
        let mut theirs = [0; LEN];
        if self.is_client {
            self.send(&ours)?;
        }
        self.receive(&mut theirs, what)?;
        if !self.is_client {
            self.send(&ours)?;
        }
        Ok(theirs)
    }

    pub(super) fn exchange_keys(&mut self, ours: &Key) -> Result<Key> {
        if self.is_client {
            self.send_key(ours)?;
        }
        let theirs = self.receive_key("its key")?;
        if !self.is_client {
            self.send_key(ours)?;
        }
        Ok(theirs)
    }

    pub(super) fn send_key(&mut self, key: &Key) -> Result<()> {
        match self.carrier {
            Carrier::Tcp(_) => self.send(key.to_text().as_bytes()),
            Carrier::Rdma { .. } => self.send(&key.to_binary()),
        }
    }

    pub(super) fn receive_key(&mut self, what: &str) -> Result<Key> {
        if let Carrier::Rdma { .. } = self.carrier {
            let message = self.receive_message(what)?;
            return Key::from_binary(&message).ok_or_else(|| self.wrong_length(&message, what));
        }
        let mut bytes = [0; Key::LONG_TEXT_LEN];
        let (start, rest) = bytes.split_at_mut(Key::SHORT_TEXT_LEN);
        self.receive(start, what)?;
        let len = if start.ends_with(&[0]) {
            Key::SHORT_TEXT_LEN
        } else {
            self.receive(rest, "the rest of its key")?;
            Key::LONG_TEXT_LEN
        };
        Key::from_text(&bytes[..len]).map_err(|cause| self.failure(cause))
    }

    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        match &mut self.carrier {
            Carrier::Tcp(stream) => stream.send(bytes),
            Carrier::Rdma { connection, .. } => {
                let sent =
                    block_on(within(self.timeout, "the peer to take a message", connection.send(bytes)));
                sent.map_err(|error| self.failure(format_args!("{error}; {SAME_OPTIONS}")))
            }
        }
    }

    fn receive(&mut self, bytes: &mut [u8], what: &str) -> Result<()> {
        if let Carrier::Tcp(stream) = &mut self.carrier {
            return stream.receive(bytes, what, self.next_timeout.take().unwrap_or(self.timeout));
        }
        let message = self.receive_message(what)?;
        if message.len() != bytes.len() {
            return Err(self.wrong_length(&message, what));
        }
        bytes.copy_from_slice(&message);
        Ok(())
    }

    fn receive_message(&mut self, what: &str) -> Result<Message> {
        let Carrier::Rdma { connection, .. } = &self.carrier else { unreachable!("TCP has no messages") };
        let timeout = self.next_timeout.take().unwrap_or(self.timeout);
        block_on(within(timeout, what, connection.recv())).map_err(|error| match error.kind() {
            ErrorKind::Disconnected => {
                self.failure(format_args!("the peer hung up instead of sending {what}; {SAME_OPTIONS}"))
            }
            _ => self.failure(format_args!("{error}; {SAME_OPTIONS}")),
        })
    }

    fn wrong_length(&self, message: &[u8], what: &str) -> Failure {
        self.failure(format_args!(
            "the peer sent {} bytes, which is not {what}; {SAME_OPTIONS}",
            message.len()
        ))
    }

    pub(super) fn failure(&self, cause: impl Display) -> Failure {
        match &self.carrier {
            Carrier::Tcp(stream) => stream.failure(cause),
            Carrier::Rdma { peer, .. } => Failure::new(format_args!("handshake with {peer}"), cause),
        }
    }
}
