//! The server's side: greeting clients on one address, and accepting their rails on a port of its own.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::{fmt, mem};

use async_task::Task;
use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;

use super::news::Watchers;
use super::peer::Peer;
use super::plan::Ends;
use super::session::{Session, Sessions};
use super::task::{Slow, spawn, within};
use super::wire::{Greeting, Hello, NO_SESSION};
use super::worker::Worker;
use crate::{ConnectRequest, Error, ErrorKind, Result, ToSocketAddrs};

/// The most peers that wait for `accept`. More are closed.
const BACKLOG: usize = 1024;
/// The most clients that are greeted at once, and the most rails that are accepted at once.
const HANDSHAKES: usize = 64;
const NO_MEMORY: &str = "the server cannot lock a rail's memory; see its `ulimit -l`";

/// Accepts [`Peer`]s. They connect in the background, and up to 1,024 wait for [`accept`](Self::accept).
///
/// Peers outlive their listener, and their rails can still return.
pub struct Listener {
    address: SocketAddr,
    backlog: Arc<Mutex<Backlog>>,
    _greeter: Task<()>,
}

#[derive(Default)]
struct Backlog {
    peers: VecDeque<Result<Peer>>,
    is_closed: bool,
    watchers: Watchers,
}

impl Backlog {
    /// A peer that does not fit is closed. With no peer, it closes the backlog.
    fn add(this: &Mutex<Self>, peer: Option<Result<Peer>>) {
        let mut this = this.lock();
        match peer {
            Some(peer) if this.peers.len() < BACKLOG => this.peers.push_back(peer),
            Some(_) => return,
            None => this.is_closed = true,
        }
        let watchers = mem::take(&mut this.watchers);
        drop(this);
        watchers.tell_all();
    }
}

/// Accepts the rails of one IP version on every NIC. It lasts while the listener or one of its peers does.
struct Acceptor {
    address: SocketAddr,
    _task: Task<()>,
}

impl Acceptor {
    async fn start(sessions: Arc<Sessions>, wildcard: IpAddr) -> Result<Self> {
        let listener =
            Slow::new(crate::Listener::bind_with((wildcard, 0), &sessions.nics.listener_options()).await?);
        let address = listener.local_addr();
        let task = spawn(async move {
            let accept = async |request| {
                if let Err(error) = accept_rail(&sessions, request).await {
                    tracing::info!("cannot accept a rail: {error}");
                }
            };
            requests(&listener).for_each_concurrent(HANDSHAKES, accept).await;
        });
        Ok(Self { address, _task: task })
    }
}

impl Listener {
    pub(super) async fn bind(sessions: &Arc<Sessions>, address: impl ToSocketAddrs) -> Result<Self> {
        let first = crate::Listener::bind_with(address, &sessions.nics.listener_options()).await?;
        let address = first.local_addr();
        let mut acceptors = Vec::new();
        for wildcard in [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()] {
            if sessions.nics.list.iter().any(|nic| nic.address_near(wildcard).is_ipv4() == wildcard.is_ipv4())
            {
                acceptors.push(Acceptor::start(sessions.clone(), wildcard).await?);
            }
        }
        let backlog = Arc::<Mutex<Backlog>>::default();
        let sessions = sessions.clone();
        let acceptors = Arc::new(acceptors);
        let greeted = backlog.clone();
        let greeter = spawn(async move {
            let accept = async |request| match greet(&sessions, request, &acceptors).await {
                Err(error) if !is_ours(&error) => tracing::info!("cannot accept a peer: {error}"),
                result => Backlog::add(&greeted, Some(result)),
            };
            requests(&first).for_each_concurrent(HANDSHAKES, accept).await;
            Backlog::add(&greeted, None);
        });
        Ok(Self { address, backlog, _greeter: greeter })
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
        loop {
            let news = {
                let mut backlog = self.backlog.lock();
                match backlog.peers.pop_front() {
                    Some(peer) => return peer,
                    None if backlog.is_closed => return Err(GONE),
                    None => backlog.watchers.add(),
                }
            };
            _ = news.await;
        }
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
    request: Result<ConnectRequest>,
    acceptors: &Arc<Vec<Acceptor>>,
) -> Result<Peer> {
    let nics = &sessions.nics;
    let (request, hello) = read_hello(request?)?;
    if hello.session != 0 {
        // It is a rail of an earlier process, whose port we now have.
        return request
            .reject(NO_SESSION.as_bytes())
            .and(Err(Error::from_static(ErrorKind::Rejected, NO_SESSION)));
    }
    // The client has reached this address, so it is likeliest to reach those that are near it.
    let ours = Vec::from_iter(nics.list.iter().map(|nic| {
        let ip = nic.address_near(request.local_addr().ip());
        let acceptor = acceptors.iter().find(|acceptor| acceptor.address.is_ipv4() == ip.is_ipv4());
        SocketAddr::new(ip, acceptor.expect("each IP version of a NIC has one").address.port())
    }));
    let connection = Slow::new(request.accept_async(&nics.raw_options(hello)).await?);
    let silent = Error::from_static(ErrorKind::TimedOut, "the client has sent no greeting");
    let theirs = within(nics.options.attempt_timeout(), connection.recv()).await.ok_or(silent)??;
    let session = sessions.add(Greeting::decode(&theirs)?);
    let peer = Peer::new(session.clone(), Some(acceptors.clone()));
    let greeting = Greeting { incarnation: nics.incarnation, session: session.key, nics: ours };
    // The client may leave before its device has acknowledged this. Its first rail tells that it has come.
    connection.send(&greeting.encode()).unsignalled().await?;
    session.up().await.map(|()| peer)
}

async fn accept_rail(sessions: &Sessions, request: Result<ConnectRequest>) -> Result<()> {
    let (request, hello) = read_hello(request?)?;
    let [theirs, ours] = hello.nics.map(usize::from);
    let has_nics =
        |session: &Arc<Session>| ours < session.nics.list.len() && theirs < session.theirs.nics.len();
    let Some(session) = sessions.find(hello.session).filter(has_nics) else {
        return request.reject(NO_SESSION.as_bytes());
    };
    let frames = match Worker::frames(&session, ours).await {
        Ok(frames) => frames,
        Err(error) => return request.reject(NO_MEMORY.as_bytes()).and(Err(error)),
    };
    let accept = async |options| request.accept_async(&options).await;
    let worker = Worker::new(&session, hello, Ends { ours, theirs }, frames, accept).await?;
    spawn(async move { worker.run(&session, false).await }).detach();
    Ok(())
}
