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
use crate::time::Deadline;

/// A link with the addresses of `shared`, on a channel of its own.
pub(super) async fn resolve_alone(shared: &Link, peer: SocketAddr, deadline: Deadline) -> Result<Arc<Link>> {
    let link = Link::alone(Service::Connection)?;
    let source = shared.id.local_addr().map(|source| source.ip());
    link.resolve_address(source, shared.id.peer_addr().unwrap_or(peer), deadline).await?;
    Ok(link)
}

/// Connects, and gives the link and the queue back with the server's answer.
pub(super) async fn request(
    link: Arc<Link>,
    queue: Arc<Queue<Rc>>,
    parameters: Parameters<'static>,
    private_data: Vec<u8>,
) -> Result<(Arc<Link>, Arc<Queue<Rc>>, EventKind)> {
    let attempt = Attempt(Some((link, queue)));
    let connect =
        move || attempt.link().id.connect(&parameters.private_data(&private_data)).map(|()| attempt);
    let mut attempt = blocking::unblock(connect).await?;
    let answer = attempt.link().progress().await?;
    let (link, queue) = attempt.0.take().expect("only this takes them");
    Ok((link, queue, answer))
}

/// Wherever this is dropped, what it holds is destroyed on the blocking pool.
struct Attempt(Option<(Arc<Link>, Arc<Queue<Rc>>)>);

impl Attempt {
    fn link(&self) -> &Link {
        &self.0.as_ref().expect("it is whole until the answer has come").0
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if let Some(ends) = self.0.take() {
            blocking::unblock(move || drop(ends)).detach();
        }
    }
}
