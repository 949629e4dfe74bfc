//! The single-owner form of a completion queue and its queue pairs.

use std::any::Any;
use std::collections::HashMap;
use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::address::Endpoint;
use crate::cm::Parameters;
use crate::device::{Context, ProtectionDomain, Timestamp};
use crate::error::{Error, Result};
use crate::queue::{
    CompletionChannel, CompletionQueue, CompletionQueueBuilder, QueuePairKey, Queues, ReceiveKey,
    SharedReceiveQueue,
};
use crate::queue_pair::{Capacities, QueuePair, QueuePairAttributes, QueuePairBuilder, Transition};
use crate::state::{self, Known, State};
use crate::transport::Transport;
use crate::work::Completion;

/// A completion queue that owns its queue pairs, for one thread at a time. It needs no lock.
///
/// It derefs to [`Queues`], which posts. Keys name the queue pairs and shared receive queues, which live
/// until they are destroyed or this is dropped. A [thread domain](CompletionQueueBuilder::thread_domain) does away
/// with the provider's locks too.
///
/// ```
/// use rdma_core_safe::{transport::Rc, *};
///
/// let context = Context::open()?;
/// let (port, domain) = (context.default_port()?, ProtectionDomain::new(&context)?);
/// let mut queue = OwnedCompletionQueue::new(&context)?;
/// let key = queue.create_queue_pair(QueuePairBuilder::<Rc>::new(&domain), None)?;
///
/// let queue_pair = queue.queue_pair(key)?;
/// queue_pair.modify(Transition::reset_to_init(&port, Access::empty()))?;
/// queue_pair.modify(Transition::init_to_rtr(&queue_pair.endpoint()?))?;
/// queue_pair.modify(Transition::rtr_to_rts())?;
///
/// queue.post_receive(key, BufferPool::new(&domain).with_capacity(64)?, 1)?;
/// queue.post_send(key, Request::send(b"to myself"), 2)?;
/// let mut message = None;
/// while message.is_none() {
///     queue.poll(|_, completion| message = message.take().or(completion.into_result().unwrap()))?;
/// }
/// assert_eq!(&message.unwrap()[..], b"to myself");
/// # Ok::<(), Error>(())
/// ```
// Invariant: every handle that can lock the table is in here, and none is ever given out. Each method that
// uses one takes `&mut self`. So a borrow of `self` stands in for the lock.
pub struct OwnedCompletionQueue {
    /// Its queue pairs and shared receive queues, by the identity in their keys.
    members: HashMap<u64, Box<dyn Any + Send + Sync>>,
    completions: CompletionQueue,
}

impl CompletionQueueBuilder {
    /// Creates the queue in its single-owner form.
    pub fn build_owned(self) -> Result<OwnedCompletionQueue> {
        // SAFETY: by its invariant, an owned queue and its members are used only under a mutable borrow of it. An
        // `OwnedQueuePair` may be shared meanwhile, but its calls that touch a queue take the queue pair's own lock.
        let completions = unsafe { self.build_for_owner() }?;
        Ok(OwnedCompletionQueue { members: HashMap::new(), completions })
    }
}

impl OwnedCompletionQueue {
    /// A queue with the default settings and a channel of its own. For others, see
    /// [`build_owned`](CompletionQueueBuilder::build_owned).
    pub fn new(context: &Context) -> Result<Self> {
        CompletionQueue::builder(context).channel(&CompletionChannel::new(context)?).build_owned()
    }

    /// As [`Queues::poll`]. It then drops what the finished requests were the last to hold.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll(&mut self, each: impl FnMut(&mut Queues, Completion)) -> Result<usize> {
        let count = (**self).poll(each)?;
        drop(self.take_leftover());
        Ok(count)
    }

    /// As [`Queues::poll_timed`]. It then drops what the finished requests were the last to hold.
    pub fn poll_timed(
        &mut self,
        each: impl FnMut(&mut Queues, Completion, Option<Timestamp>),
    ) -> Result<usize> {
        let polled = (**self).poll_timed(each);
        drop(self.take_leftover());
        polled
    }

    /// As [`CompletionQueue::arm`].
    pub fn arm(&mut self) -> Result<()> {
        self.completions.arm()
    }

    /// Its channel, if it has one.
    pub fn channel(&self) -> Option<&CompletionChannel> {
        self.completions.channel()
    }

    /// Creates a queue pair in RESET, from [`QueuePairBuilder::new`]. It draws its receives from `shared`,
    /// if that is given.
    #[doc(alias = "ibv_create_qp")]
    pub fn create_queue_pair<T: Transport>(
        &mut self,
        settings: QueuePairBuilder<T>,
        shared: Option<ReceiveKey>,
    ) -> Result<QueuePairKey<T>> {
        let shared = shared.map(|key| self.member::<SharedReceiveQueue<T>>(key.0).cloned()).transpose()?;
        let queue_pair = settings.build_privately(&self.completions, shared)?.erase();
        let key = queue_pair.key();
        self.members.insert(key.sends, Box::new(queue_pair));
        Ok(key)
    }

    /// As [`SharedReceiveQueue::new`]. It lives as long as this queue does.
    #[doc(alias = "ibv_create_srq")]
    pub fn create_shared_receive_queue<T: Transport>(
        &mut self,
        domain: &ProtectionDomain,
        depth: usize,
        segments: usize,
    ) -> Result<ReceiveKey> {
        let shared = SharedReceiveQueue::<T>::new(domain, &self.completions, depth, segments)?;
        let key = shared.key();
        self.members.insert(key.0, Box::new(shared));
        Ok(key)
    }

    /// One of its queue pairs, to move or to ask about.
    pub fn queue_pair<T: Transport>(&mut self, key: QueuePairKey<T>) -> Result<OwnedQueuePair<'_, T>> {
        self.member(key.sends).map(OwnedQueuePair)
    }

    /// Destroys a queue pair, as dropping a [`QueuePair`] does.
    #[doc(alias = "ibv_destroy_qp")]
    pub fn destroy_queue_pair<T: Transport>(&mut self, key: QueuePairKey<T>) -> Result<()> {
        self.members.remove(&key.sends).map(drop).ok_or_else(unknown)
    }

    fn member<M: Any>(&mut self, identity: u64) -> Result<&M> {
        self.members.get(&identity).and_then(|member| member.downcast_ref()).ok_or_else(unknown)
    }
}

fn unknown() -> Error {
    Error::invalid("the key's queue is gone, or is of another kind or completion queue")
}

impl Deref for OwnedCompletionQueue {
    type Target = Queues;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref(&self) -> &Queues {
        // SAFETY: by the type's invariant, nothing changes the table while `self` is borrowed.
        unsafe { &*Queues::cast(self.completions.table()) }
    }
}

impl DerefMut for OwnedCompletionQueue {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn deref_mut(&mut self) -> &mut Queues {
        // SAFETY: by the type's invariant, nothing else reaches the table while `self` is borrowed mutably.
        unsafe { &mut *Queues::cast(self.completions.table()) }
    }
}

impl fmt::Debug for OwnedCompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OwnedCompletionQueue").field(&self.completions.id()).finish()
    }
}

/// A queue pair of an [`OwnedCompletionQueue`], borrowed for the calls that are not on the data path.
pub struct OwnedQueuePair<'a, T>(&'a QueuePair<T, state::Any>);

impl<T: Transport> OwnedQueuePair<'_, T> {
    /// Takes an edge, which must start in the device's real state.
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify<From: State, To: Known>(&self, edge: Transition<T, From, To>) -> Result<()> {
        self.0.modify(edge)
    }

    /// As [`QueuePair::fence`].
    pub fn fence(&self) -> Result<()> {
        self.0.fence()
    }

    /// As [`QueuePair::query`].
    pub fn query(&self) -> Result<QueuePairAttributes> {
        self.0.query()
    }

    /// As [`QueuePair::endpoint`].
    pub fn endpoint(&self) -> Result<Endpoint> {
        self.0.endpoint()
    }

    /// Its sizes.
    pub fn capacities(&self) -> &Capacities {
        self.0.capacities()
    }

    /// As [`Parameters::new`], for the connection manager.
    pub fn parameters(&self) -> Parameters<'static> {
        Parameters::new(self.0)
    }

    /// The `ibv_qp` pointer, valid until it is destroyed.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        self.0.as_raw()
    }
}

impl<T: Transport> fmt::Debug for OwnedQueuePair<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
