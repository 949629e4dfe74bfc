//! A client's request on iWARP, where the connection manager's calls can block.
//!
//! `connect` may make a TCP connection before it returns, and from then until the server answers, destroying
//! the id or the queue pair waits for that answer. Both hold the lock of the id's channel. So the id gets a
//! channel of its own, and those calls run on the blocking pool.

use std::net::SocketAddr;
use std::sync::Arc;

use rdma_core_safe::Result;
use rdma_core_safe::cm::{EventKind, Parameters, Service};
use rdma_core_safe::transport::Rc;

use super::queue::Queue;
use crate::cm::Link;
use crate::slow::{Guard, Runner};
use crate::time::Deadline;

/// A link with the addresses of `shared`, on a channel of its own.
pub(super) async fn resolve_alone(shared: &Link, peer: SocketAddr, deadline: Deadline) -> Result<Arc<Link>> {
    let source = shared.id.local_addr().map(|source| source.ip());
    let peer = shared.id.peer_addr().unwrap_or(peer);
    Link::resolved(|| Link::alone(Service::Connection), source, peer, deadline).await
}

/// Connects, and gives the link and the queue back with the server's answer.
pub(super) async fn request(
    link: Arc<Link>,
    queue: Guard<Arc<Queue<Rc>>>,
    parameters: Parameters<'static>,
    private_data: Vec<u8>,
) -> Result<(Arc<Link>, Guard<Arc<Queue<Rc>>>, EventKind)> {
    let attempt = Runner::Pool.guard((link, queue.into_inner()));
    let connect = move || attempt.0.id.connect(&parameters.private_data(&private_data)).map(|()| attempt);
    let attempt = Runner::Pool.run(connect).await?;
    let answer = attempt.0.progress().await?;
    let (link, queue) = attempt.into_inner();
    Ok((link, Runner::Background.guard(queue), answer))
}
