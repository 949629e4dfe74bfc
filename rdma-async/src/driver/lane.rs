//! What the driver keeps for one queue pair.

use std::any::Any;
use std::collections::VecDeque;

use rdma_core_safe::state::Any as AnyState;
use rdma_core_safe::transport::{Rc, Transport};
use rdma_core_safe::{
    Buffer, BufferPool, Completion, Error, ErrorKind, Failed, QueuePair, QueuePairNumber, QueuePairState,
    Request, Result, Transition,
};

use super::read_guard::{ReadGuard, Verb};
use crate::wake::Waiters;

/// A refused or failed request, with its buffer.
pub(crate) type Refused = Failed<Option<Buffer>>;

/// An attempt to post a request.
pub(super) struct Post {
    pub(super) tag: u64,
    pub(super) verb: Verb,
    pub(super) result: Result<(), Refused>,
}

impl Post {
    #[inline(always)]
    pub(super) fn on<T: Transport>(
        queue_pair: &QueuePair<T, AnyState>,
        request: Request<'_, T>,
        tag: u64,
    ) -> Self {
        Self { tag, verb: Verb::of(&request), result: queue_pair.post_send(request, tag) }
    }
}

/// Whether a lane's sends reach the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    /// They fail: the queue pair is not in RTS yet, or has failed.
    Stopped,
    /// They wait: the client has not confirmed that it can receive.
    Held,
    Open,
}

/// Keeps receives of one size posted.
pub(crate) struct Supply {
    pub(super) pool: BufferPool,
    pub(super) len: usize,
    pub(super) depth: usize,
    /// How many are missing.
    pub(super) owed: usize,
}

impl Supply {
    pub(crate) fn new(pool: BufferPool, len: usize, depth: usize) -> Self {
        Self { pool, len, depth, owed: depth }
    }

    /// Whether no receive is posted, so that waiting would never end.
    #[inline]
    pub(super) fn is_exhausted(&self) -> bool {
        self.owed >= self.depth
    }

    /// Posts what is owed. A failure leaves the rest owed, unless the queue is full: messages from
    /// before a reset were replaced when it was reused.
    #[inline]
    pub(super) fn refill(&mut self, mut post: impl FnMut(Buffer) -> Result<(), Refused>) -> Result<()> {
        while self.owed != 0 {
            match post(self.pool.with_capacity(self.len)?) {
                Ok(()) => self.owed -= 1,
                Err(refused) if refused.error().kind() == ErrorKind::QueueFull => self.owed = 0,
                Err(refused) => return Err(refused.into()),
            }
        }
        Ok(())
    }
}

/// Where a lane's receives come from.
pub(crate) enum Receives {
    Own(Supply),
    /// The driver's shared queue. A lane with more than `quota` unread messages has their buffers
    /// replaced only as it reads them, which bounds its memory.
    Shared {
        quota: usize,
    },
}

pub(crate) struct Lane {
    pub(super) number: QueuePairNumber,
    /// `None` while the queue pair is being destroyed.
    pub(super) outlet: Option<Box<dyn Outlet>>,
    pub(super) flow: Flow,
    pub(super) depth: usize,
    pub(super) posted: usize,
    pub(super) parked: usize,
    /// Whether the newest posted one may be unsignalled, so that waiting for it needs a further request.
    pub(super) ends_quietly: bool,
    pub(super) guard: ReadGuard,
    /// Its entries in the table of transfers.
    pub(super) transfers: usize,
    pub(super) receives: Receives,
    pub(super) datagram: bool,
    pub(super) inbox: VecDeque<Completion>,
    /// The messages taken since the device was last known to hold all its receives.
    pub(super) streak: usize,
    pub(super) receivers: Waiters,
    /// Those who wait for the last send to finish.
    pub(super) closers: Waiters,
    /// Why it has failed or is about to.
    pub(super) cause: Option<Error>,
    /// Whether every message that arrived before the failure is in the inbox.
    pub(super) ended: bool,
    /// Whether a send has failed.
    pub(super) undelivered: bool,
    /// Counts reuses after a failure.
    pub(super) epoch: u32,
}

impl Lane {
    pub(crate) fn new<T: Transport>(
        queue_pair: QueuePair<T, AnyState>,
        pool: BufferPool,
        receives: Receives,
        datagram: bool,
    ) -> Self {
        let capacities = *queue_pair.capacities();
        let guard = ReadGuard::new(queue_pair.domain().context().attributes().is_soft_roce());
        Self {
            number: queue_pair.number(),
            outlet: Some(Box::new(Parked { queue_pair, pool, requests: VecDeque::new() })),
            flow: Flow::Stopped,
            depth: capacities.send_depth,
            posted: 0,
            parked: 0,
            ends_quietly: false,
            guard,
            transfers: 0,
            receives,
            datagram,
            inbox: VecDeque::with_capacity(capacities.receive_depth),
            streak: 0,
            receivers: Waiters::default(),
            closers: Waiters::default(),
            cause: None,
            ended: false,
            undelivered: false,
            epoch: 0,
        }
    }

    /// Whether a new send may go straight to the device, without passing one that waits.
    #[inline]
    pub(super) fn is_clear(&self) -> bool {
        self.flow == Flow::Open && self.parked == 0 && self.posted < self.depth
    }

    /// Records a failure, unless a more telling one is known, and returns the one to report.
    #[cold]
    pub(super) fn explain(&mut self, error: Error) -> Error {
        let vague = |error: &Error| error.kind() == ErrorKind::Cancelled;
        self.flow = Flow::Stopped;
        if self.cause.as_ref().is_some_and(|cause| vague(cause) && !vague(&error)) {
            self.cause = None;
        }
        let cause = self.cause.get_or_insert_with(|| error.clone());
        if vague(&error) { cause.clone() } else { error }
    }

    #[cold]
    pub(super) fn refusal(&self) -> Error {
        const UNCONNECTED: Error =
            Error::from_static(ErrorKind::InvalidState, "cannot send before the queue pair is connected");
        self.cause.clone().unwrap_or(UNCONNECTED)
    }

    pub(super) fn park<T: Transport>(&mut self, serial: u64, tag: u64, request: Request<'static, T>) {
        let outlet: &mut dyn Any = self.outlet.as_deref_mut().expect("a lane in use has its queue pair");
        let parked = outlet.downcast_mut::<Parked<T>>().expect("a lane has one transport");
        parked.requests.push_back((serial, tag, request));
        self.parked += 1;
    }
}

/// A queue pair of any transport, with the requests that wait for room in it.
///
/// The driver posts those itself, so a future that is never polled again holds up nobody.
pub(super) trait Outlet: Any + Send {
    /// Posts the oldest waiting request, unless `guard` keeps it from following `posted` others.
    fn post_next(&mut self, guard: ReadGuard, posted: usize) -> Option<Post>;
    /// Posts a READ of the first byte that the oldest waiting request wants. Its completion brings
    /// those of the unsignalled requests before it.
    ///
    /// An empty one will not do: after it, Soft-RoCE fails any earlier READ that it must repeat.
    fn post_marker(&self, tag: u64) -> Post;
    /// Removes the oldest waiting request.
    fn take_next(&mut self) -> Option<(u64, Option<Buffer>)>;
    fn withdraw(&mut self, serial: u64);
    fn post_receive(&self, buffer: Buffer, tag: u64) -> Result<(), Refused>;
    fn takes_sends(&self) -> bool;
    /// Asks the device whether the queue pair is in ERR.
    fn has_failed(&self) -> bool;
    fn flush(&self) -> Result<()>;
    fn reset(&self) -> Result<()>;
}

struct Parked<T> {
    queue_pair: QueuePair<T, AnyState>,
    pool: BufferPool,
    /// Serial number, tag and request, oldest first.
    requests: VecDeque<(u64, u64, Request<'static, T>)>,
}

impl<T: Transport> Outlet for Parked<T> {
    fn post_next(&mut self, guard: ReadGuard, posted: usize) -> Option<Post> {
        let (_, tag, request) =
            self.requests.pop_front_if(|(_, _, request)| guard.admits(request, posted))?;
        Some(Post::on(&self.queue_pair, request, tag))
    }

    fn post_marker(&self, tag: u64) -> Post {
        let reliable: &QueuePair<Rc, AnyState> =
            (&self.queue_pair as &dyn Any).downcast_ref().expect("only a READ needs a marker");
        let remote = self.requests.front().and_then(|(_, _, request)| request.remote()).unwrap_or_default();
        match self.pool.zeroed(remote.len().min(1) as usize) {
            Ok(byte) => Post::on(reliable, Request::read(byte, remote), tag),
            Err(error) => Post { tag, verb: Verb::MARKER, result: Err(Refused::new(error, None)) },
        }
    }

    fn take_next(&mut self) -> Option<(u64, Option<Buffer>)> {
        self.requests.pop_front().map(|(_, tag, request)| (tag, request.into_buffer()))
    }

    fn withdraw(&mut self, serial: u64) {
        if let Ok(index) = self.requests.binary_search_by_key(&serial, |request| request.0) {
            self.requests.remove(index);
        }
    }

    fn post_receive(&self, buffer: Buffer, tag: u64) -> Result<(), Refused> {
        self.queue_pair.post_receive(buffer, tag)
    }

    fn takes_sends(&self) -> bool {
        self.queue_pair.send_room() != 0
    }

    fn has_failed(&self) -> bool {
        self.queue_pair.query().map_or(true, |real| real.state == QueuePairState::Error)
    }

    fn flush(&self) -> Result<()> {
        self.queue_pair.modify(Transition::to_error())
    }

    fn reset(&self) -> Result<()> {
        self.queue_pair.modify(Transition::to_reset())
    }
}
