//! A queue pair with its place in a driver, and the effect of each edge on those who wait.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rdma_core_safe::internal::{ErrorExt, QueuePairBuilderExt};
use rdma_core_safe::state::{self, Known, State};
use rdma_core_safe::transport::{Transport, Ud};
use rdma_core_safe::{
    Buffer, Error, ErrorKind, PortState, QueuePair, QueuePairBuilder, QueuePairState, Result, Transition,
};

use super::options::Options;
use crate::driver::{self, Driver, Flow, Handle, Owner, Pair, Refill, SPARE_DATAGRAMS};
use crate::exit;
use crate::maybe;
use crate::resources::{ReceiveSharing, Resources};

/// The largest datagram on any port.
const LARGEST_MTU: usize = 4096;

pub(crate) struct Queue<T> {
    /// Dropped before `handle`, so that the driver sees its last completions.
    queue_pair: QueuePair<T, state::Any>,
    pub(crate) handle: Handle,
    /// Whether the program posts its receives.
    pub(super) receives_into_regions: bool,
    pub(crate) resources: Resources,
    /// For errors to name, once the connection manager has connected it.
    pub(super) peer: OnceLock<Arc<SocketAddr>>,
    /// How long to wait for a peer that takes nothing.
    pub(crate) timeout: Duration,
    /// Set if what its calls have said Ok for is delivered after a drop, and at the exit.
    pub(super) debtor: OnceLock<exit::Registration>,
    /// What a managed connection will send from, until its session takes that.
    pub(crate) first_frames: Mutex<Vec<Buffer>>,
    pub(super) spare_batches: driver::Spares,
}

impl<T: Transport> Queue<T> {
    /// Creates it in RESET.
    pub(super) fn new(resources: Resources, options: &Options) -> Result<Arc<Self>> {
        let context = resources.context();
        let unread = options.receive_depth_on::<T>();
        let receives_into_regions = options.receives_into_regions && !T::DATAGRAM;
        let shares = options.receives::<T>() != ReceiveSharing::Own && resources.shared_receives().is_some();
        let receive_depth = match T::DATAGRAM {
            true => {
                unread.saturating_add(SPARE_DATAGRAMS).min(context.attributes().max_queue_depth.max(unread))
            }
            false => unread,
        };
        let builder = QueuePairBuilder::<T>::new(resources.domain())
            .send_depth(options.send_depth_on::<T>(context.attributes().max_queue_depth, shares))
            .send_segments(options.send_segments)
            .atomic_writes(options.atomic_writes && T::RELIABLE)
            .flushes(options.flushes && T::RELIABLE)
            .receive_depth(if shares { 0 } else { receive_depth });
        let builder = maybe(builder, options.inline_len, QueuePairBuilder::inline_len);
        let (queue_pair, driver) =
            resources.with_room(builder.completion_entries(), options.resources.reactor, |driver| {
                builder
                    .build_on_shared(driver.completions(), driver.shared_receive_queue().filter(|_| shares))
            })?;
        let queue_pair = queue_pair.erase();
        let pool = resources.pool().clone();
        let receives = if receives_into_regions {
            driver::Receives::Program
        } else if shares {
            driver::Receives::Shared { quota: unread }
        } else {
            let len =
                if T::DATAGRAM { Ud::HEADER_LEN + LARGEST_MTU } else { options.receive_len_or_default() };
            let depth = queue_pair.capacities().receive_depth;
            let mut refill = Refill::new(queue_pair.key().into(), pool.clone(), len, depth);
            refill.reserved = options.managed.map_or(0, |managed| depth - managed.first_receives);
            // A raw connection needs one buffer more, to replace the receive of its first message.
            refill.extra = options.managed.map_or(1, |managed| managed.frames);
            driver::Receives::Own(refill)
        };
        let waits_for_reads = !T::DATAGRAM && options.managed.is_none() && !options.overtakes_reads;
        Ok(Arc::new_cyclic(|this: &Weak<Self>| {
            let make = |index| Pair::new(index, &queue_pair, receives, this.clone(), waits_for_reads);
            Self {
                handle: Handle::new(driver, pool, resources.totals(), make),
                queue_pair,
                receives_into_regions,
                resources,
                peer: OnceLock::new(),
                timeout: options.timeout,
                debtor: OnceLock::new(),
                first_frames: Mutex::default(),
                spare_batches: driver::Spares::default(),
            }
        }))
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Driver {
        self.handle.driver()
    }

    /// Names a state that it has entered.
    pub(super) fn trace(&self, state: impl std::fmt::Display) {
        let device = self.resources.context().name();
        tracing::debug!(device, queue_pair = self.queue_pair.number().get(), "{state}");
    }

    pub(crate) fn queue_pair(&self) -> &QueuePair<T, state::Any> {
        &self.queue_pair
    }

    /// Takes an edge, and tells the driver what it means.
    pub(super) fn modify<From: State, To: Known>(&self, edge: Transition<T, From, To>) -> Result<()> {
        self.modify_to_flow(edge, Flow::Open)
    }

    /// As `modify`, with the flow that sends get on reaching RTS.
    pub(super) fn modify_to_flow<From: State, To: Known>(
        &self,
        edge: Transition<T, From, To>,
        flow: Flow,
    ) -> Result<()> {
        use QueuePairState::{Reset, Rtr, Sqe};
        self.driver().check_process()?;
        let stop = |message, edge| self.stop(Error::from_static(ErrorKind::Cancelled, message), edge);
        match To::VALUE {
            Some(Reset) => return stop("the queue pair was reset", edge),
            Some(QueuePairState::Error) => return stop("the queue pair was moved to ERR", edge),
            _ => self.queue_pair.modify(edge)?,
        }
        if let Some(state) = To::VALUE {
            self.trace(format_args!("queue pair in {state}"));
        }
        if let Some(from @ (Reset | Sqe)) = From::VALUE {
            self.handle.renew(from == Reset)?;
        }
        if let Some(Rtr | Sqe) = From::VALUE {
            self.handle.with(|pair, _| pair.start(flow));
        }
        Ok(())
    }

    /// Takes an edge to ERR or RESET. All that is pending fails with `error`, after the messages
    /// that have arrived.
    fn stop<From: State, To: Known>(&self, error: Error, edge: Transition<T, From, To>) -> Result<()> {
        self.stop_by(error, || {
            self.queue_pair.modify(edge)?;
            self.trace(format_args!("queue pair in {}", To::VALUE.expect("it is known")));
            Ok(())
        })
    }

    fn stop_by(&self, error: Error, stop_device: impl FnOnce() -> Result<()>) -> Result<()> {
        // First, so that nothing more is posted, and the flushes have their explanation.
        self.stop_posting(error);
        let result = stop_device();
        // A RESET's cancellations raise no event, so nobody else would poll for them.
        self.handle.with_current(Pair::end);
        result
    }

    /// Refuses all further requests with `error`, and posts none of those that wait.
    pub(super) fn stop_posting(&self, error: Error) {
        let error = self.locate(error);
        self.handle.with(|pair, scope| pair.stop_posting(scope, error));
    }

    /// Stops the device, so that nothing of the peer's lands or is read any more. This is slow.
    pub(super) fn fence(&self, error: Error) -> Result<()> {
        match self.stop_by(error, || self.queue_pair.fence()) {
            // The kernel has destroyed the queue pair, and the sends that it held never come back.
            Err(error) if error.kind() == ErrorKind::DeviceRemoved => self.handle.with(Pair::give_up),
            fenced => fenced?,
        }
        self.trace("fenced");
        Ok(())
    }

    /// Fails it, because its connection has ended or its device is going.
    pub(crate) fn shut_down(&self, error: Error) {
        if error.kind() == ErrorKind::DeviceRemoved
            || self.stop(error.clone(), Transition::to_error()).is_err()
        {
            self.abort(error);
        }
    }

    /// Names its device and its peer in an error. That allocates nothing.
    #[cold]
    #[inline(never)]
    pub(crate) fn locate(&self, error: Error) -> Error {
        maybe(error.with_device(self.resources.context()), self.peer.get().cloned(), Error::with_peer)
    }

    /// A device that cannot be asked is taken to have failed it.
    fn has_failed(&self) -> bool {
        self.queue_pair.query().map_or(true, |real| real.state == QueuePairState::Error)
    }
}

impl<T: Transport> Owner for Queue<T> {
    fn flush_if_failed(&self) {
        if self.has_failed()
            && let Err(error) = self.queue_pair.modify(Transition::to_error())
        {
            tracing::debug!("{error}");
        }
    }

    fn end_if_failed(&self, error: Error) {
        // It may have been reset and reused since the event, or may be while it is asked.
        let epoch = self.handle.with(|pair, _| pair.health.epoch());
        if self.has_failed() {
            self.handle.with_current(|pair, scope| {
                if pair.health.epoch() == epoch {
                    pair.on_failed(scope, error);
                }
            });
        }
    }

    fn end_doubt(&self) {
        let port = self.queue_pair.query().and_then(|real| self.resources.context().port(real.port));
        let is_port_down = port.is_ok_and(|port| port.state() != PortState::Active);
        self.handle.with_current(|pair, scope| pair.end_doubt(scope, is_port_down));
    }

    /// A reset gets the buffers back if anything can. iWARP has none.
    fn abort(&self, error: Error) {
        let stopped = match self.resources.context().quirks().needs_connection_manager() {
            true => self.stop(error, Transition::to_error()),
            false => self.stop(error, Transition::to_reset()),
        };
        if let Err(error) = stopped {
            tracing::warn!("{error}; its buffers stay posted until it is dropped");
        }
        self.handle.with(Pair::give_up);
    }
}
