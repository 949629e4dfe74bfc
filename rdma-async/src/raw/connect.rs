//! Both sides of the connection manager's handshake.

use std::net::SocketAddr;
use std::sync::Arc;

use rdma_core_safe::cm::{EventKind, Offer, Parameters, Service};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Error, ErrorKind, Result, Transition};

use super::connection::{Connection, Details};
use super::options::{Options, Tuning, maybe};
use super::queue::Queue;
use crate::cm::{Link, Notice, ToSocketAddrs, try_each};
use crate::driver::Flow;
use crate::resources::Resources;
use crate::time::Deadline;
use crate::wake::Wakeups;

/// Picks the resources for a connection, given those that the options provide.
pub(crate) type Choose = fn(Resources) -> Result<Resources>;

impl Connection<Rc> {
    /// Connects to a listener through the connection manager, with the default [`Options`].
    ///
    /// # Errors
    ///
    /// [`Refused`](ErrorKind::Refused), [`Rejected`](ErrorKind::Rejected),
    /// [`Unreachable`](ErrorKind::Unreachable) or [`TimedOut`](ErrorKind::TimedOut). Loopback
    /// addresses have no device; use the RDMA interface's own address instead.
    ///
    /// # Cancel safety
    ///
    /// Dropping it abandons the attempt and frees all that it made.
    pub async fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Self::connect_with(address, &Options::new()).await
    }

    /// As [`connect`](Self::connect), with these options.
    pub async fn connect_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        Self::connect_choosing(address, options, Ok).await
    }

    pub(crate) async fn connect_choosing(
        address: impl ToSocketAddrs,
        options: &Options,
        choose: Choose,
    ) -> Result<Self> {
        let deadline = Deadline::after(options.timeout);
        try_each(address, deadline, |peer| Self::attempt(peer, options, choose, deadline)).await
    }

    async fn attempt(
        peer: SocketAddr,
        options: &Options,
        choose: Choose,
        deadline: Deadline,
    ) -> Result<Self> {
        let link = options.hub.link(Service::Connection)?;
        link.resolve_address(options.source, peer, deadline).await?;
        let (queue, tuning) = prepare(&link, options, choose)?;
        options.type_of_service.map_or(Ok(()), |value| link.id.set_type_of_service(value))?;
        tuning.ack_timeout.map_or(Ok(()), |timeout| link.id.set_ack_timeout(timeout))?;
        link.resolve_route(peer, deadline).await?;

        link.id.connect(
            &tuning.announce(Parameters::new(queue.queue_pair())).private_data(&options.private_data),
        )?;
        let EventKind::ConnectResponse(offer) =
            deadline.limit(format!("connect to {peer}"), link.progress()).await?
        else {
            return Err(Error::new(
                ErrorKind::Protocol,
                format_args!("cannot connect to {peer}: its answer was out of order"),
            ));
        };
        let tuning = agree(tuning, &offer);
        queue.modify(tuning.to_rtr(link.id.init_to_rtr()?))?;
        queue.modify(tuning.to_rts(link.id.rtr_to_rts()?))?;
        link.id.establish()?;
        Ok(Self::watch(queue, link, options, offer))
    }

    /// Accepts at once. Sends are held until the client confirms, so no client can hold up a server.
    pub(super) fn accept(link: Arc<Link>, offer: Offer, options: &Options, choose: Choose) -> Result<Self> {
        let (queue, tuning) = prepare(&link, options, choose)?;
        let tuning = agree(tuning, &offer);
        queue.modify(maybe(
            tuning.to_rtr(link.id.init_to_rtr()?),
            options.type_of_service,
            Transition::traffic_class,
        ))?;
        queue.modify_to_flow(tuning.to_rts(link.id.rtr_to_rts()?), Flow::Held)?;
        let connection = Self::watch(queue, link.clone(), options, offer);
        let peer = link.id.peer_addr().map_or("the client".into(), |peer| peer.to_string());
        link.expect(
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
        let watched = Arc::downgrade(&queue);
        link.observe(move |link, notice| {
            let Some(queue) = watched.upgrade() else { return };
            let mut wakeups = Wakeups::default();
            let mut state = queue.driver().lock();
            match notice {
                Notice::Progress(EventKind::Established) => {
                    state.release(queue.lane(), &mut wakeups);
                    // A disconnect from before the confirmation was never sent.
                    if state.cause(queue.lane()).is_some_and(|cause| cause.kind() != ErrorKind::Cancelled) {
                        drop(state);
                        let _ = link.id.disconnect();
                    }
                }
                Notice::Failed(error) => {
                    // A peer that leaves before the confirmation does so by a rejection.
                    if error.kind() == ErrorKind::Rejected {
                        drop(state);
                        return queue.shut_down(link.disconnected());
                    }
                    queue.driver().drain(&mut state, &mut wakeups);
                    // A message is as good as the confirmation.
                    if error.kind() != ErrorKind::TimedOut || state.flow(queue.lane()) == Flow::Held {
                        drop(state);
                        queue.shut_down(error);
                        // This answers a disconnect, and fails harmlessly where there was none.
                        let _ = link.id.disconnect();
                    }
                }
                _ => {}
            }
        });
        Self { queue, details: Details::new(options, Some(link), offer.private_data) }
    }
}

/// Makes the queue pair on the link's device, in INIT with its receives posted.
fn prepare(link: &Link, options: &Options, choose: Choose) -> Result<(Arc<Queue<Rc>>, Tuning)> {
    let resources = choose(options.provider.get(link.id.device_name().as_deref())?)?;
    let tuning = options.tuning.with_defaults(&resources)?;
    let queue = Queue::new(resources, options)?;
    queue.modify(link.id.reset_to_init(queue.resources.context(), options.access)?)?;
    Ok((queue, tuning))
}

fn agree(mut tuning: Tuning, offer: &Offer) -> Tuning {
    tuning.initiator_depth = tuning.initiator_depth.min(Some(offer.initiator_depth));
    tuning.responder_depth = tuning.responder_depth.min(Some(offer.responder_depth));
    tuning
}
