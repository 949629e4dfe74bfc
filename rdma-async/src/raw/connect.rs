//! Both sides of the connection manager's handshake.

use std::net::SocketAddr;
use std::sync::Arc;

use futures::TryFutureExt;
use rdma_core_safe::cm::{EventKind, Offer, Parameters, Service};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Error, ErrorKind, Result, Transition};

use super::connection::Connection;
use super::iwarp;
use super::options::{Options, Tuning};
use super::queue::Queue;
use crate::cm::{Link, Notice, ToSocketAddrs, try_each};
use crate::driver::Flow;
use crate::maybe;
use crate::resources::Queues;
use crate::time::Deadline;
use crate::wake::in_background;

impl Connection<Rc> {
    /// Connects to a listener through the connection manager, with the default [`Options`].
    ///
    /// # Errors
    ///
    /// [`Refused`](ErrorKind::Refused), [`Rejected`](ErrorKind::Rejected),
    /// [`Unreachable`](ErrorKind::Unreachable) or [`TimedOut`](ErrorKind::TimedOut). A loopback or
    /// wildcard address stands for this machine's RDMA address.
    ///
    /// # Cancel safety
    ///
    /// Dropping it abandons the attempt and frees all that it made.
    pub async fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Self::connect_with(address, &Options::new()).await
    }

    /// As [`connect`](Self::connect), with these options.
    pub async fn connect_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        options.check::<Rc>()?;
        let deadline = Deadline::after(options.timeout);
        let attempt =
            |peer| Self::attempt(peer, options, deadline).map_err(move |error| error.with_peer(peer));
        try_each(address, deadline, attempt).await
    }

    async fn attempt(peer: SocketAddr, options: &Options, deadline: Deadline) -> Result<Self> {
        let mut link = options.origin().resolve(Service::Connection, peer, deadline).await?;
        let (queue, tuning) = prepare(&link, options, Queues::of_process())?;
        let is_iwarp = queue.resources.context().quirks().needs_connection_manager();
        if is_iwarp {
            link = iwarp::resolve_alone(&link, peer, deadline).await?;
        }
        options.type_of_service.map_or(Ok(()), |value| link.id.set_type_of_service(value))?;
        tuning.ack_timeout.map_or(Ok(()), |timeout| link.id.set_ack_timeout(timeout))?;
        link.resolve_route(peer, deadline).await?;

        let parameters = tuning.announce(Parameters::new(queue.queue_pair()));
        let request = async move {
            if is_iwarp {
                return iwarp::request(link, queue, parameters, options.private_data.clone()).await;
            }
            link.id.connect(&parameters.private_data(&options.private_data))?;
            let answer = link.progress().await?;
            Ok((link, queue, answer))
        };
        let (link, queue, EventKind::ConnectResponse(offer)) =
            deadline.limit(format!("connect to {peer}"), request).await?
        else {
            return Err(Error::new(
                ErrorKind::Protocol,
                format_args!("cannot connect to {peer}: its answer was out of order"),
            ));
        };
        let tuning = agree(tuning, &offer, &queue);
        let tuning = tuning.with_route(&link.id)?;
        queue.modify(tuning.to_rtr(link.id.init_to_rtr()?))?;
        queue.modify(tuning.to_rts(link.id.rtr_to_rts()?))?;
        link.id.establish()?;
        queue.trace(format_args!("connected to {peer}"));
        Ok(Self::watch(queue, link, options, offer))
    }

    /// Accepts at once. Sends are held until the client confirms, so no client can hold up a server.
    pub(super) fn accept(link: Arc<Link>, offer: Offer, options: &Options, queues: &Queues) -> Result<Self> {
        let (queue, tuning) = prepare(&link, options, queues)?;
        let tuning = agree(tuning, &offer, &queue);
        let tuning = tuning.with_route(&link.id)?;
        let edge =
            maybe(tuning.to_rtr(link.id.init_to_rtr()?), options.type_of_service, Transition::traffic_class);
        queue.modify(edge).inspect_err(|error| {
            // The client has proposed an MTU above ours, and only it can put that right.
            if error.kind() == ErrorKind::LimitExceeded {
                let reason = error.to_string();
                let _ = link.id.reject(&reason.as_bytes()[..reason.len().min(148)]);
            }
        })?;
        queue.modify_to_flow(tuning.to_rts(link.id.rtr_to_rts()?), Flow::Held)?;
        let connection = Self::watch(queue, link.clone(), options, offer);
        let peer = link.id.peer_addr().map_or("the client".into(), |peer| peer.to_string());
        connection.queue.trace(format_args!("accepting {peer}"));
        link.mailbox.expect(
            connection.resources().clock(),
            Deadline::after(options.timeout),
            format_args!("get a confirmation from {peer}"),
        );
        let parameters = tuning.announce(Parameters::new(connection.queue.queue_pair()));
        link.id.accept(&parameters.private_data(&options.private_data))?;
        Ok(connection)
    }

    /// Applies the link's events to the queue pair from now on, whether or not anybody waits.
    fn watch(queue: Arc<Queue<Rc>>, link: Arc<Link>, options: &Options, offer: Offer) -> Self {
        if let Some(peer) = link.id.peer_addr() {
            queue.peer.get_or_init(|| peer.into());
        }
        let watched = (Arc::downgrade(&queue), Arc::downgrade(&link));
        link.mailbox.observe(move |notice| {
            let (Some(queue), Some(link)) = (watched.0.upgrade(), watched.1.upgrade()) else { return };
            match notice {
                Notice::Progress(EventKind::Established) => {
                    queue.trace("connection confirmed");
                    let has_ended = queue.on_confirmed();
                    // A disconnect from before the confirmation was never sent.
                    if has_ended {
                        let _ = link.id.disconnect();
                    }
                }
                Notice::Failed(error) => {
                    // Stopping a queue pair takes firmware commands, and this is the reactor's thread.
                    let (queue, link) = watched.clone();
                    in_background(move || {
                        if let (Some(queue), Some(link)) = (queue.upgrade(), link.upgrade()) {
                            on_failure(&queue, &link, error);
                        }
                    });
                }
                _ => {}
            }
        });
        Self::new(queue, options, Some(link), offer.private_data)
    }
}

fn on_failure(queue: &Queue<Rc>, link: &Link, error: Error) {
    // A peer that leaves before the confirmation does so by a rejection.
    if error.kind() == ErrorKind::Rejected {
        return queue.shut_down(link.disconnected());
    }
    // A message is as good as the confirmation.
    if error.kind() != ErrorKind::TimedOut || queue.is_held() {
        queue.shut_down(error);
        // This answers a disconnect, and fails harmlessly where there was none.
        let _ = link.id.disconnect();
    }
}

/// Makes the queue pair on the link's device, in INIT with its receives posted.
fn prepare(link: &Link, options: &Options, queues: &Queues) -> Result<(Arc<Queue<Rc>>, Tuning)> {
    let resources = options.resources_for::<Rc>(link.id.device_name().as_deref(), queues)?;
    let tuning = options.tuning.with_defaults(&resources)?;
    let queue = Connection::new_queue(resources, options)?;
    queue.modify(link.id.reset_to_init(queue.resources.context(), options.access)?)?;
    Ok((queue, tuning))
}

fn agree(mut tuning: Tuning, offer: &Offer, queue: &Queue<Rc>) -> Tuning {
    tuning.initiator_depth = tuning.initiator_depth.min(Some(offer.initiator_depth));
    tuning.responder_depth = tuning.responder_depth.min(Some(offer.responder_depth));
    queue.on_handshake(tuning.initiator_depth.unwrap_or(0));
    tuning
}
