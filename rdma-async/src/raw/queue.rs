//! A queue pair with its lane in a driver, and the effect of each edge on those who wait.

use std::any::{Any, TypeId};
use std::sync::Arc;

use rdma_core_safe::state::{self, Known, State};
use rdma_core_safe::transport::{Transport, Ud};
use rdma_core_safe::{Error, ErrorKind, QueuePair, QueuePairBuilder, Result, Transition};

use super::options::{Options, maybe};
use crate::driver::{Driver, Flow, Lane, Receives, Sender, Supply};
use crate::resources::Resources;
use crate::wake::Wakeups;

/// The largest datagram on any port.
const LARGEST_MTU: usize = 4096;

pub(crate) struct Queue<T> {
    /// Dropped first, so that the lane holds the last handle of the queue pair.
    pub(crate) sender: Sender<T>,
    place: Place,
    pub(crate) resources: Resources,
}

struct Place {
    driver: Arc<Driver>,
    lane: usize,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.driver.remove_lane(self.lane);
    }
}

fn same<A: 'static, B: 'static>() -> bool {
    TypeId::of::<A>() == TypeId::of::<B>()
}

impl<T: Transport> Queue<T> {
    /// Creates it in RESET.
    pub(super) fn new(resources: Resources, options: &Options) -> Result<Arc<Self>> {
        if options.send_depth == 0 || options.receive_depth == 0 {
            return Err(Error::from_static(
                ErrorKind::InvalidInput,
                "the send and receive depths must be at least 1",
            ));
        }
        let shared = resources.shared_receive_queue().filter(|_| options.may_share_receives);
        let shared = shared.and_then(|queue| (queue as &dyn Any).downcast_ref());
        let (queue_pair, driver) =
            resources.with_room(options.send_depth.saturating_add(options.receive_depth), |completions| {
                let builder = QueuePair::<T>::builder(resources.domain(), completions)
                    .send_depth(options.send_depth)
                    .send_segments(options.send_segments)
                    .receive_depth(options.receive_depth);
                let builder = maybe(builder, options.inline_len, QueuePairBuilder::inline_len);
                maybe(builder, shared, QueuePairBuilder::shared_receive_queue).build()
            })?;
        let (queue_pair, pool, datagram) = (queue_pair.erase(), resources.pool().clone(), same::<T, Ud>());
        let len = if datagram { Ud::HEADER_LEN + LARGEST_MTU } else { options.receive_len };
        let receives = match shared {
            Some(_) => Receives::Shared { quota: options.receive_depth },
            None => Receives::Own(Supply::new(pool.clone(), len, options.receive_depth)),
        };
        let lane = driver.add_lane(Lane::new(queue_pair.clone(), pool.clone(), receives, datagram))?;
        Ok(Arc::new(Self {
            sender: Sender { lane, queue_pair, pool },
            place: Place { driver, lane },
            resources,
        }))
    }

    #[inline]
    pub(crate) fn driver(&self) -> &Driver {
        &self.place.driver
    }

    #[inline]
    pub(crate) fn lane(&self) -> usize {
        self.sender.lane
    }

    pub(super) fn queue_pair(&self) -> &QueuePair<T, state::Any> {
        &self.sender.queue_pair
    }

    /// Takes an edge, and tells the lane what it means.
    pub(super) fn modify<From: State, To: Known>(&self, edge: Transition<T, From, To>) -> Result<()> {
        self.modify_to_flow(edge, Flow::Open)
    }

    /// As `modify`, with the flow that sends get on reaching RTS.
    pub(super) fn modify_to_flow<From: State, To: Known>(
        &self,
        edge: Transition<T, From, To>,
        flow: Flow,
    ) -> Result<()> {
        let stopped = match () {
            () if same::<To, state::Reset>() => Some("the queue pair was reset"),
            () if same::<To, state::Error>() => Some("the queue pair was moved to ERR"),
            () => None,
        };
        if let Some(message) = stopped {
            return self.stop(Error::from_static(ErrorKind::Cancelled, message), edge);
        }
        self.queue_pair().modify(edge)?;
        let mut wakeups = Wakeups::default();
        let mut state = self.driver().lock();
        if same::<From, state::Reset>() || same::<From, state::Sqe>() {
            self.driver().drain(&mut state, &mut wakeups);
            state.renew(self.lane(), same::<From, state::Reset>())?;
        }
        if same::<From, state::Rtr>() || same::<From, state::Sqe>() {
            state.start(self.lane(), flow);
        }
        Ok(())
    }

    /// Takes an edge to ERR or RESET. All that is pending fails with `error`, after the messages
    /// that have arrived.
    fn stop<From: State, To: Known>(&self, error: Error, edge: Transition<T, From, To>) -> Result<()> {
        self.driver().lock().stop(self.lane(), error);
        let result = self.queue_pair().modify(edge);
        let mut wakeups = Wakeups::default();
        let mut state = self.driver().lock();
        self.driver().drain(&mut state, &mut wakeups);
        state.end(self.lane(), &mut wakeups);
        result
    }

    /// Fails it, because its connection has ended or its device is going.
    pub(crate) fn shut_down(&self, error: Error) {
        let removed = error.kind() == ErrorKind::DeviceRemoved;
        if removed || self.stop(error.clone(), Transition::to_error()).is_err() {
            let mut wakeups = Wakeups::default();
            self.driver().abort(&mut self.driver().lock(), self.lane(), &error, &mut wakeups);
        }
    }
}
