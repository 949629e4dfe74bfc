//! The client's side: greeting the server, pairing the NICs, and connecting each rail again when it has failed.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_io::Timer;
use futures::future::{join_all, select_ok};

use super::nics::{Nics, distance};
use super::peer::Peer;
use super::plan::Ends;
use super::session::{Session, Sessions};
use super::stats::RailState;
use super::task::{Slow, spawn, unless, within};
use super::wire::{Greeting, Hello, NO_SESSION};
use super::worker::Worker;
use crate::{Connection, Error, ErrorKind, Options, Result, ToSocketAddrs};

pub(super) async fn connect(sessions: &Sessions, address: impl ToSocketAddrs) -> Result<Peer> {
    let nics = &sessions.nics;
    let connection = reach(nics, &address).await?;
    Hello::decode(connection.peer_private_data())?;
    let server = connection.peer_addr().expect("the connection manager made it");
    let ours = nics.list.iter().map(|nic| (nic.address_near(server.ip()), 0).into()).collect();
    let greeting = Greeting { incarnation: nics.incarnation, session: 0, nics: ours };
    connection.send(&greeting.encode()).unsignalled().await?;
    let silent = || {
        Error::new(ErrorKind::TimedOut, format_args!("cannot connect to {server}: it has sent no greeting"))
    };
    let theirs = within(nics.options.attempt_timeout(), connection.recv()).await.ok_or_else(silent)??;
    drop(connection);

    let session = sessions.add(Greeting::decode(&theirs)?);
    let peer = Peer::new(session.clone(), None);
    spawn(Arc::new(Dialer { session: session.clone(), next_id: 0.into() }).find_rails()).detach();
    session.up().await.map(|()| peer)
}

/// Connects by the routing table, or if that way is dead, from whichever NIC gets through.
async fn reach(nics: &Nics, address: &impl ToSocketAddrs) -> Result<Slow<Connection>> {
    let options = nics.raw_options(Hello::default());
    let attempt = async |options| Connection::connect_with(address, &options).await.map(Slow::new);
    match attempt(options.clone()).await {
        Err(error)
            if !matches!(
                error.kind(),
                ErrorKind::Refused | ErrorKind::Rejected | ErrorKind::InvalidInput
            ) =>
        {
            let attempts = nics.list.iter().map(|nic| Box::pin(attempt(options.clone().device(nic.name()))));
            select_ok(attempts).await.map(|(connection, _)| connection).map_err(|_| error)
        }
        result => result,
    }
}

struct Dialer {
    session: Arc<Session>,
    next_id: AtomicU64,
}

impl Dialer {
    /// Keeps a rail for each NIC of either end. One whose likeliest partner is out of reach tries all the others too.
    async fn find_rails(self: Arc<Self>) {
        let theirs = self.session.theirs.nics.len();
        let all = (0..self.session.nics.list.len())
            .flat_map(|ours| (0..theirs).map(move |theirs| Ends { ours, theirs }));
        let mut others = Vec::from_iter(all.filter_map(|ends| {
            let (ours, theirs) = self.addresses(ends);
            Some((ends, distance(ours, theirs.ip())?))
        }));
        let likeliest = pair_up(&mut others, &[]);
        if likeliest.is_empty() {
            let message = "cannot connect any rail: our NICs and the peer's have no IP version in common";
            return self
                .session
                .update(|state| state.end(Error::from_static(ErrorKind::Unreachable, message)));
        }
        let start = async |ends| {
            self.session.update(|state| _ = state.stats_of(ends));
            let attempt = self.dial(ends).await;
            let reached = attempt.is_ok().then_some(ends);
            spawn(self.clone().keep(ends, attempt)).detach();
            reached
        };
        let reached = Vec::from_iter(join_all(likeliest.into_iter().map(start)).await.into_iter().flatten());

        others.retain(|&(ends, _)| is_needed(ends, &reached));
        let attempts = join_all(others.iter().map(|&(ends, _)| self.dial(ends))).await;
        let attempts =
            Vec::from_iter(others.into_iter().zip(attempts).filter(|(_, attempt)| attempt.is_ok()));
        let chosen = pair_up(&mut attempts.iter().map(|&(candidate, _)| candidate).collect(), &reached);
        for ((ends, _), attempt) in attempts.into_iter().filter(|((ends, _), _)| chosen.contains(ends)) {
            spawn(self.clone().keep(ends, attempt)).detach();
        }
    }

    /// Our address and the peer's.
    fn addresses(&self, ends: Ends) -> (IpAddr, SocketAddr) {
        let theirs = self.session.theirs.nics[ends.theirs];
        (self.session.nics.list[ends.ours].address_near(theirs.ip()), theirs)
    }

    async fn dial(&self, ends: Ends) -> Result<Worker> {
        const ENDED: Error = Error::from_static(ErrorKind::Closed, "the peer has ended");
        let session = &*self.session;
        let rail = self.next_id.fetch_add(1, Relaxed);
        let hello =
            Hello { session: session.theirs.session, rail, nics: [ends.ours as u8, ends.theirs as u8] };
        let (source, address) = self.addresses(ends);
        let connect =
            async |options: Options| Connection::connect_with(address, &options.source(source)).await;
        let frames = Worker::frames(session, ends.ours).await?;
        unless(session.given_up(), Worker::new(session, hello, ends, frames, connect)).await.ok_or(ENDED)?
    }

    /// Runs one rail after another between two NICs, until the peer ends.
    async fn keep(self: Arc<Self>, ends: Ends, mut attempt: Result<Worker>) {
        let session = &*self.session;
        let options = &session.nics.options;
        let mut has_connected = false;
        let mut rest = Duration::ZERO;
        loop {
            match attempt {
                Ok(worker) => {
                    let start = Instant::now();
                    has_connected = true;
                    worker.run(session, true).await;
                    if start.elapsed() > 4 * options.stall_timeout {
                        rest = Duration::ZERO;
                    }
                }
                Err(error) => self.on_unreachable(ends, error, has_connected),
            }
            // A rail that connects but loses long packets costs a stall each time, so it rests longer and longer. That
            // ends early if no other is left.
            let pause = async {
                Timer::after(rest.min(options.tick())).await;
                within(rest, session.until(|state| (!state.is_up()).then_some(()))).await;
            };
            if unless(pause, session.given_up()).await.is_some() {
                return;
            }
            rest = (2 * rest).clamp(options.tick(), options.timeout);
            attempt = self.dial(ends).await;
        }
    }

    fn on_unreachable(&self, ends: Ends, error: Error, has_connected: bool) {
        let (device, peer) = self.session.names(ends);
        tracing::debug!(device, %peer, "rail still down: {error}");
        let is_disowned = error.kind() == ErrorKind::Refused
            || error.rejection().is_some_and(|reason| reason.starts_with(NO_SESSION.as_bytes()));
        self.session.update(|state| {
            if state.is_ending() {
                return;
            } else if is_disowned && has_connected && !state.is_up() {
                state.end(Error::from_static(
                    ErrorKind::Disconnected,
                    "the peer has exited, closed or restarted",
                ));
            }
            let stats = state.stats_of(ends);
            stats.state = RailState::Down;
            // A server that has waited in vain gives up just before we do. That does not say why the rail never came up.
            if !is_disowned || has_connected || stats.last_error.is_none() {
                stats.last_error = Some(error);
            }
        });
    }
}

/// Whether one of its NICs has none of these rails.
fn is_needed(ends: Ends, rails: &[Ends]) -> bool {
    rails.iter().all(|rail| rail.ours != ends.ours) || rails.iter().all(|rail| rail.theirs != ends.theirs)
}

/// Takes pairs out of `candidates` until each NIC has a rail, if it can. It prefers NICs that have few, then the least
/// distance, and then the same place in both lists.
fn pair_up(candidates: &mut Vec<(Ends, u32)>, existing: &[Ends]) -> Vec<Ends> {
    let mut rails = existing.to_vec();
    loop {
        let uses = |ends: Ends| {
            rails.iter().filter(|rail| rail.ours == ends.ours || rail.theirs == ends.theirs).count()
        };
        let needed = candidates.iter().enumerate().filter(|(_, (ends, _))| is_needed(*ends, &rails));
        match needed
            .min_by_key(|&(_, &(ends, distance))| (uses(ends), distance, ends.ours.abs_diff(ends.theirs)))
        {
            Some((index, _)) => rails.push(candidates.remove(index).0),
            None => return rails.split_off(existing.len()),
        }
    }
}
