//! Listening for managed connections.

use std::net::SocketAddr;
use std::sync::Arc;

use rdma_core_safe::Result;

use super::connection::Connection;
use super::options::Options;
use super::wire::Hello;
use crate::raw::Acceptor;
use crate::{Incoming, ListenerStats, ToSocketAddrs, unblock};

/// Accepts managed connections, as the [raw listener](crate::Listener) does raw ones.
///
/// A client that speaks another protocol or version is rejected with the reason, which is also
/// logged, and is never seen by the program.
#[derive(Debug)]
pub struct Listener {
    raw: crate::Listener,
    options: Options,
    acceptor: Acceptor<Connection>,
}

impl Listener {
    /// Listens with the default [`Options`], which give each client a protection domain of its own.
    pub async fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(address, &Options::new()).await
    }

    /// As [`bind`](Self::bind). [`accept`](Self::accept) gives each connection these options.
    pub async fn bind_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        let raw = crate::Listener::bind_with(address, &options.for_raw()?).await?;
        Ok(Self { raw, options: options.clone(), acceptor: Acceptor::new() })
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.raw.local_addr()
    }

    /// Accepts the next client, and returns it with its address. Dropping the future loses none.
    pub async fn accept(&self) -> Result<(Connection, SocketAddr)> {
        let next = || async {
            let request = self.next_request().await?;
            let options = self.options.clone();
            Ok((request.peer_addr(), move || request.accept(&options)))
        };
        self.acceptor.accept(next).await
    }

    /// The connections that [`accept`](Self::accept) would return, without end.
    pub fn incoming(&self) -> Incoming<'_, Connection> {
        Incoming::new(self, |listener| async { Ok(listener.accept().await?.0) })
    }

    /// As [`incoming`](Self::incoming), for a stream that owns the listener.
    pub fn into_incoming(self) -> Incoming<'static, Connection> {
        Incoming::new(Arc::new(self), |listener| async move { Ok(listener.accept().await?.0) })
    }

    /// What it has done so far.
    pub fn stats(&self) -> ListenerStats {
        self.raw.stats()
    }

    /// The next request, to accept with options of its own or to reject. Dropping the future loses none.
    pub async fn next_request(&self) -> Result<ConnectRequest> {
        loop {
            let raw = self.raw.next_request().await?;
            match Hello::decode(raw.private_data()) {
                Ok(peer) => return Ok(ConnectRequest { raw, peer }),
                Err(error) => {
                    tracing::warn!("rejecting {}: {error}", raw.peer_addr());
                    // This fails only if the client has left.
                    let _ = raw.reject(error.to_string().as_bytes());
                }
            }
        }
    }
}

/// A managed client that waits for an answer. Dropping it rejects the client, with no reason.
#[derive(Debug)]
pub struct ConnectRequest {
    raw: crate::ConnectRequest,
    peer: Hello,
}

impl ConnectRequest {
    /// The client's address.
    pub fn peer_addr(&self) -> SocketAddr {
        self.raw.peer_addr()
    }

    /// The address that the client connects to.
    pub fn local_addr(&self) -> SocketAddr {
        self.raw.local_addr()
    }

    /// Accepts, as [`crate::ConnectRequest::accept`] does.
    pub fn accept(self, options: &Options) -> Result<Connection> {
        let raw = self.raw.accept(&options.for_raw()?)?;
        Ok(Connection::start(raw, options, self.peer, false))
    }

    /// As [`accept`](Self::accept), on a thread pool. Dropping the future rejects the client, or closes its connection.
    pub async fn accept_async(self, options: &Options) -> Result<Connection> {
        let options = options.clone();
        unblock(move || self.accept(&options)).await
    }

    /// Rejects with up to 148 bytes of reason.
    pub fn reject(self, reason: &[u8]) -> Result<()> {
        self.raw.reject(reason)
    }
}
