//! Both sides of the connection manager's handshake.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use nix::errno::Errno;
use parking_lot::Mutex;
use rdma_core_safe::cm::{EventKind, Offer, Parameters, Service};
use rdma_core_safe::internal::ErrorExt;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Error, ErrorKind, Qos, Result};

use super::connection::Connection;
use super::options::{Options, Tuning};
use super::queue::Queue;
use crate::clock::Alarm;
use crate::cm::{Link, Notice, ToSocketAddrs, try_each};
use crate::driver::{Flow, Pair};
use crate::resources::QueueCache;
use crate::slow::{Guard, Runner};
use crate::time::Deadline;
use crate::wake::{callback, in_background};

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
    /// Dropping it abandons the attempt and frees all that it made, in the background.
    pub async fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Self::connect_with(address, &Options::new()).await
    }

    /// As [`connect`](Self::connect), with these options.
    pub async fn connect_with(address: impl ToSocketAddrs, options: &Options) -> Result<Self> {
        options.check::<Rc>()?;
        let deadline = Deadline::after(options.timeout);
        let attempt = |peer, deadline| async move {
            loop {
                match Self::attempt(peer, options, deadline).await {
                    // Our host has restarted, and repeats the number of a queue pair that the server was still connected
                    // to. The server ends that connection over this, and the next queue pair has another number. A server
                    // that answers so for ever meets the deadline.
                    Err(error)
                        if error.raw_os_error() == Some(Errno::ESTALE as i32) && !deadline.has_passed() => {}
                    connected => return connected.map_err(|error| error.with_peer(peer)),
                }
            }
        };
        try_each(address, deadline, attempt).await
    }

    async fn attempt(peer: SocketAddr, options: &Options, deadline: Deadline) -> Result<Self> {
        let link = options.origin().resolve(Service::Connection, peer, deadline).await?;
        let (queue, tuning, parameters) = Runner::Background
            .run({
                let link = link.clone();
                let options = options.clone();
                move || {
                    let (queue, tuning) = prepare(&link, &options, QueueCache::of_process())?;
                    let parameters = tuning.announce(Parameters::new(queue.queue_pair()));
                    Ok::<_, Error>((queue, tuning, parameters))
                }
            })
            .await?;
        let queue = Runner::Background.guard(queue);
        if let Some(timeout) = tuning.ack_timeout {
            link.id.set_ack_timeout(timeout)?;
        }
        link.resolve_route(options.qos.class, peer, deadline).await?;
        let request = request(link.clone(), queue, parameters, options.private_data.clone());
        let answer = link.limit(deadline, format!("connect to {peer}"), request);
        // The request must hold the link alone, since it chooses the thread that destroys it.
        drop(link);
        let (link, queue, EventKind::ConnectResponse(offer)) = answer.await? else {
            return Err(Error::new(
                ErrorKind::Protocol,
                format_args!("cannot connect to {peer}: its answer was out of order"),
            ));
        };
        let options = options.clone();
        let establish = move || {
            let queue = queue.into_inner();
            let tuning = agree(tuning, &offer, &queue).with_route(&link.id)?;
            // The route has the class already.
            queue.modify(tuning.to_rtr(link.id.init_to_rtr()?).qos(Qos { class: None, ..options.qos }))?;
            queue.modify(tuning.to_rts(link.id.rtr_to_rts()?))?;
            link.id.establish()?;
            queue.trace(format_args!("connected to {peer}"));
            Monitor::start(&queue, &link);
            Ok(Self::new(queue, &options, Some(link), offer.private_data))
        };
        Runner::Background.run(establish).await
    }

    /// Accepts at once. Sends are held until the client confirms, so no client can hold up a server. This is slow.
    pub(super) fn accept(
        link: Arc<Link>,
        offer: Offer,
        options: &Options,
        queues: &QueueCache,
        listeners_class: Option<u8>,
    ) -> Result<Self> {
        let (queue, tuning) = prepare(&link, options, queues)?;
        let mut qos = options.qos;
        if queue.resources.context().quirks().needs_connection_manager()
            && qos.class.take().is_some_and(|class| Some(class) != listeners_class)
        {
            let message = "cannot accept with another type of service than the listener's on iWARP; set it when binding";
            return Err(queue.locate(Error::from_static(ErrorKind::Unsupported, message)));
        }
        let tuning = agree(tuning, &offer, &queue).with_route(&link.id)?;
        queue.modify(tuning.to_rtr(link.id.init_to_rtr()?).qos(qos)).inspect_err(|error| {
            // The client has proposed an MTU above ours, and only it can put that right.
            if error.kind() == ErrorKind::LimitExceeded {
                let reason = error.to_string();
                let _ = link.id.reject(&reason.as_bytes()[..reason.len().min(148)]);
            }
        })?;
        queue.modify_to_flow(tuning.to_rts(link.id.rtr_to_rts()?), Flow::Held)?;
        let peer = link.id.peer_addr().map_or("the client".into(), |peer| peer.to_string());
        queue.trace(format_args!("accepting {peer}"));
        Monitor::start(&queue, &link).expect_confirmation(&queue, Deadline::after(options.timeout), &peer);
        let parameters = tuning.announce(Parameters::new(queue.queue_pair()));
        let connection = Self::new(queue, options, Some(link.clone()), offer.private_data);
        link.id.accept(&parameters.private_data(&options.private_data))?;
        Ok(connection)
    }
}

/// Sends a client's request, and gives the link and the queue back with the server's answer.
async fn request(
    link: Arc<Link>,
    queue: Guard<Arc<Queue<Rc>>>,
    parameters: Parameters<'static>,
    private_data: Vec<u8>,
) -> Result<(Arc<Link>, Guard<Arc<Queue<Rc>>>, EventKind)> {
    // On iWARP, `connect` may make a TCP connection before it returns. From then until the server answers, destroying the
    // id or the queue pair waits for that answer.
    let is_iwarp = queue.resources.context().quirks().needs_connection_manager();
    let runner = if is_iwarp { Runner::Pool } else { Runner::Background };
    link.awaits_server.store(is_iwarp, Relaxed);
    let attempt = runner.guard((link, queue.into_inner()));
    let connect = move || attempt.0.id.connect(&parameters.private_data(&private_data)).map(|()| attempt);
    let attempt = runner.run(connect).await?;
    let answer = attempt.0.progress().await?;
    let (link, queue) = attempt.into_inner();
    link.awaits_server.store(false, Relaxed);
    Ok((link, Runner::Background.guard(queue), answer))
}

/// Applies a link's events to its queue pair, whether or not anybody waits. The link's mailbox owns it.
struct Monitor {
    queue: Weak<Queue<Rc>>,
    link: Weak<Link>,
    /// On a server, the time by which the client must confirm, and the error if it does not. Any event cancels it.
    confirmation: Mutex<Option<(Alarm, Error)>>,
}

impl Monitor {
    fn start(queue: &Arc<Queue<Rc>>, link: &Arc<Link>) -> Arc<Self> {
        if let Some(peer) = link.id.peer_addr() {
            queue.peer.get_or_init(|| peer.into());
        }
        let monitor = Arc::new(Self {
            queue: Arc::downgrade(queue),
            link: Arc::downgrade(link),
            confirmation: None.into(),
        });
        let observer = monitor.clone();
        link.mailbox.observe(move |notice| observer.on_notice(notice));
        monitor
    }

    fn expect_confirmation(self: &Arc<Self>, queue: &Queue<Rc>, deadline: Deadline, peer: &str) {
        let Some(at) = deadline.instant() else { return };
        let waker = callback(Arc::downgrade(self), |monitor| {
            let missed = monitor.confirmation.lock().take();
            if let Some((_, error)) = missed {
                monitor.on_notice(Err(error));
            }
        });
        let error = deadline.missed(format_args!("get a confirmation from {peer}"));
        // The alarm may go off at once, so it is set under the lock.
        let mut confirmation = self.confirmation.lock();
        *confirmation = Some((queue.resources.clock().alarm(at, &waker), error));
    }

    fn on_notice(self: &Arc<Self>, notice: Result<Notice>) {
        *self.confirmation.lock() = None;
        match notice {
            Ok(Notice::Progress(EventKind::Established)) => self.with_ends(on_confirmed),
            Ok(_) => {}
            // Stopping a queue pair takes firmware commands, for which the other links' events must not wait.
            Err(error) => {
                let this = self.clone();
                in_background(move || this.with_ends(|queue, link| on_failure(queue, link, error)));
            }
        }
    }

    fn with_ends(&self, apply: impl FnOnce(&Queue<Rc>, &Link)) {
        // The link is bound first, so that it is dropped after the queue pair.
        if let Some(link) = self.link.upgrade()
            && let Some(queue) = self.queue.upgrade()
        {
            apply(&queue, &link);
        }
    }
}

fn on_confirmed(queue: &Queue<Rc>, link: &Link) {
    queue.trace("connection confirmed");
    queue.handle.with(Pair::release);
    link.on_confirmed();
}

fn on_failure(queue: &Queue<Rc>, link: &Link, error: Error) {
    // A peer that leaves before the confirmation does so by a rejection.
    if error.kind() == ErrorKind::Rejected {
        return queue.shut_down(link.disconnected());
    }
    // A message is as good as the confirmation, and taking it in releases the sends.
    let is_held = || queue.handle.with_current(|pair, _| pair.sends.flow() == Flow::Held);
    if error.kind() != ErrorKind::TimedOut || is_held() {
        queue.shut_down(error);
        link.disconnect();
    }
}

/// Makes the queue pair on the link's device, in INIT with its receives posted.
fn prepare(link: &Link, options: &Options, queues: &QueueCache) -> Result<(Arc<Queue<Rc>>, Tuning)> {
    let resources = options.resources_for::<Rc>(link.device(), queues)?;
    let tuning = options.tuning.with_defaults(&resources)?;
    let queue = Connection::new_queue(resources, options)?;
    queue.modify(link.id.reset_to_init(queue.resources.context(), options.access)?)?;
    // A connection that could not send is better refused.
    if let Some(managed) = options.managed {
        let (len, count) = match queue.queue_pair().capacities().receive_depth {
            0 => (managed.tiny_frame_len, 1),
            _ => (managed.receive_len, managed.frames),
        };
        let frames = (0..count).map(|_| queue.resources.pool().with_capacity(len));
        *queue.first_frames.lock() = frames.collect::<Result<_>>()?;
    }
    Ok((queue, tuning))
}

fn agree(mut tuning: Tuning, offer: &Offer, queue: &Queue<Rc>) -> Tuning {
    tuning.initiator_depth = tuning.initiator_depth.min(Some(offer.initiator_depth));
    tuning.responder_depth = tuning.responder_depth.min(Some(offer.responder_depth));
    queue.handle.with(|pair, _| pair.on_handshake(tuning.initiator_depth.unwrap_or(0)));
    tuning
}
