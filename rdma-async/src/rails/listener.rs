//! The server's side: greeting clients on one address, and accepting their rails on each NIC.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use async_task::Task;
use futures::{Stream, StreamExt, stream};

use super::handles::Owner;
use super::peer::Peer;
use super::plan::Ends;
use super::session::Sessions;
use super::task::{Slow, spawn, within};
use super::wire::{Greeting, Hello, NO_SESSION};
use super::worker::Worker;
use crate::{ConnectRequest, Error, ErrorKind, Result, ToSocketAddrs};

/// The most peers that wait for `accept`. More are closed.
const BACKLOG: usize = 1024;
/// The most clients that are greeted at once, and the most rails that are accepted at once on each NIC.
const HANDSHAKES: usize = 64;

/// Accepts [`Peer`]s. They connect in the background, and up to 1,024 wait for [`accept`](Self::accept).
///
/// Peers outlive their listener, and their rails can still return.
pub struct Listener {
    address: SocketAddr,
    peers: async_channel::Receiver<Result<Peer>>,
    _greeter: Task<()>,
}

impl Listener {
    pub(super) async fn bind(sessions: &Arc<Sessions>, address: impl ToSocketAddrs) -> Result<Self> {
        let first = crate::Listener::bind(address).await?;
        let address = first.local_addr();
        let mut nics = Vec::new();
        let mut acceptors = Vec::new();
        for (index, nic) in sessions.nics.list.iter().enumerate() {
            let own =
                if address.ip().is_unspecified() { nic.addresses[0] } else { nic.address_like(address.ip()) };
            let listener = Slow::new(crate::Listener::bind((own, 0)).await?);
            nics.push(listener.local_addr());
            let sessions = sessions.clone();
            acceptors.push(spawn(async move {
                let accept = async |request: Result<ConnectRequest>| {
                    if let Err(error) = async { accept_rail(&sessions, index, request?).await }.await {
                        tracing::info!("cannot accept a rail: {error}");
                    }
                };
                requests(&listener).for_each_concurrent(HANDSHAKES, accept).await;
            }));
        }
        let (sender, peers) = async_channel::bounded(BACKLOG);
        let (sessions, acceptors) = (sessions.clone(), Arc::new(acceptors));
        let greeter = spawn(async move {
            let accept = async |request: Result<ConnectRequest>| match async {
                greet(&sessions, request?, &nics, &acceptors).await
            }
            .await
            {
                Err(error) if !is_ours(&error) => tracing::info!("cannot accept a peer: {error}"),
                result => _ = sender.try_send(result),
            };
            requests(&first).for_each_concurrent(HANDSHAKES, accept).await;
        });
        Ok(Self { address, peers, _greeter: greeter })
    }

    /// The address that clients connect to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next peer that has had a rail up. A client that fails by its own fault is passed over.
    ///
    /// An error, such as running out of locked memory, has cost one client and leaves the listener usable.
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no peer.
    pub async fn accept(&self) -> Result<Peer> {
        const GONE: Error = Error::from_static(ErrorKind::Closed, "the listener's address has gone");
        self.peers.recv().await.unwrap_or(Err(GONE))
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

/// Whether only this program can put it right.
fn is_ours(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), OutOfResources | InvalidInput | Unsupported | DeviceRemoved | AddressNotAvailable)
}

/// It ends after an error, since a raw listener has then failed for good.
fn requests(listener: &crate::Listener) -> impl Stream<Item = Result<ConnectRequest>> {
    stream::unfold(Some(listener), async |listener| {
        let request = listener?.next_request().await;
        let next = listener.filter(|_| request.is_ok());
        Some((request, next))
    })
}

/// Rejects a client that speaks another protocol or version, and tells it why.
fn read_hello(request: ConnectRequest) -> Result<(ConnectRequest, Hello)> {
    match Hello::decode(request.private_data()) {
        Ok(hello) => Ok((request, hello)),
        Err(error) => request.reject(error.to_string().as_bytes()).and(Err(error)),
    }
}

async fn greet(
    sessions: &Sessions,
    request: ConnectRequest,
    ours: &[SocketAddr],
    acceptors: &Arc<Vec<Task<()>>>,
) -> Result<Peer> {
    let nics = &sessions.nics;
    let (request, hello) = read_hello(request)?;
    if hello.session != 0 {
        // It is a rail of an earlier process, whose port we now have.
        return request
            .reject(NO_SESSION.as_bytes())
            .and(Err(Error::from_static(ErrorKind::Rejected, NO_SESSION)));
    }
    let connection = Slow::new(request.accept_async(&nics.raw_options(hello)).await?);
    let silent = Error::from_static(ErrorKind::TimedOut, "the client has sent no greeting");
    let theirs = within(nics.options.attempt_timeout(), connection.recv()).await.ok_or(silent)??;
    let session = sessions.add(Greeting::decode(&theirs)?);
    let peer = Peer(Owner { session: session.clone(), _acceptors: Some(acceptors.clone()) }.into());
    let greeting = Greeting { incarnation: nics.incarnation, session: session.key, nics: ours.into() };
    // The client may leave before its device has acknowledged this. Its first rail tells that it has come.
    connection.send(&greeting.encode()).unsignalled().await?;
    session.up().await.map(|()| peer)
}

async fn accept_rail(sessions: &Sessions, nic: usize, request: ConnectRequest) -> Result<()> {
    let (request, hello) = read_hello(request)?;
    let ends = Ends { ours: nic, theirs: hello.nic.into() };
    let Some(session) =
        sessions.find(hello.session).filter(|session| ends.theirs < session.theirs.nics.len())
    else {
        return request.reject(NO_SESSION.as_bytes());
    };
    let accept = async |options| request.accept_async(&options).await;
    let worker = Worker::new(&session, hello, ends, accept).await?;
    spawn(async move { worker.run(&session, false).await }).detach();
    Ok(())
}
