//! The queue pairs that carry the traffic, and their memory. Each of them is a *lane*.

use rdma_core_safe::{
    Access, Buffer, BufferPool, CompletionQueue, Context, Endpoint, Exposed, Gid, Lid, Path,
    ProtectionDomain, QueuePair, Result, Transition,
};

use super::arguments::{Arguments, Operation};
use super::wire::{Key, Layout};
use crate::wiring::{self, End};

/// The most receives that a lane keeps posted, which is perftest's default.
pub(super) const RECEIVE_DEPTH: usize = 512;

/// The memory for outstanding READs or receives. perftest lets them all share one buffer, which is a
/// data race, so here each has its own.
const BUFFER_BUDGET: usize = 32 << 20;

/// What a completion is of. A tag holds this and the lane.
#[derive(Clone, Copy)]
pub(super) enum Work {
    Request,
    Receive,
    Credit,
}

impl Work {
    pub(super) fn tag(self, lane: usize) -> u64 {
        (lane as u64) << 2 | self as u64
    }

    pub(super) fn of(tag: u64) -> (Self, usize) {
        ([Self::Request, Self::Receive, Self::Credit][tag as usize & 3], (tag >> 2) as usize)
    }
}

pub(super) struct Queues {
    pub(super) lanes: Vec<End>,
    pub(super) completions: CompletionQueue,
    pub(super) pool: BufferPool,
    pub(super) receive_depth: usize,
    /// What the peer may do to `exposed`.
    access: Access,
    /// What the queue pairs allow. On iWARP that includes the WRITEs into a READ's destination.
    pub(super) rights: Access,
    /// The memory that the peer's WRITEs or READs reach, or a word of credits for each lane.
    pub(super) exposed: Option<Exposed>,
    /// Whether it is a send test on a device that needs [credits](super::credits).
    pub(super) uses_credits: bool,
}

impl Queues {
    pub(super) fn new(arguments: &Arguments, device: &Context) -> Result<Self> {
        arguments.class.qos().check(device)?;
        let Arguments { op, tx_depth, queue_pairs, .. } = *arguments;
        let uses_credits = op == Operation::Send && !device.quirks().retries_when_receiver_not_ready();
        let sends = if arguments.is_active() { usize::from(tx_depth) + usize::from(uses_credits) } else { 1 };
        let receives = if arguments.is_passive() && op == Operation::Send { RECEIVE_DEPTH } else { 1 };
        let receives = receives.min(device.attributes().max_queue_depth);

        let mut access = if arguments.is_passive() { op.access() } else { Access::empty() };
        if uses_credits {
            access |= Access::REMOTE_WRITE;
        }
        let mut rights = access;
        if arguments.is_active() && op == Operation::Read && device.quirks().registers_read_destinations() {
            rights |= Access::REMOTE_WRITE;
        }

        let domain = ProtectionDomain::new(device)?;
        let capacity = (sends + receives) * usize::from(queue_pairs);
        let completions = CompletionQueue::builder(device).capacity(capacity).build()?;
        let lane = |_| {
            let builder = QueuePair::builder(&domain, &completions).send_depth(sends).receive_depth(receives);
            Ok(builder.build()?.erase())
        };
        Ok(Self {
            lanes: (0..queue_pairs).map(lane).collect::<Result<_>>()?,
            // Nobody reads what is written here, except for credits.
            pool: BufferPool::builder(&domain).relaxed_ordering(!uses_credits).build(),
            completions,
            receive_depth: receives,
            access,
            rights,
            exposed: None,
            uses_credits,
        })
    }

    pub(super) fn device(&self) -> &Context {
        self.pool.domain().context()
    }

    /// Opens memory for messages of up to `size` bytes, if the peer is to reach any.
    pub(super) fn expose(&mut self, size: usize, layout: Layout) -> Result<()> {
        if !self.access.is_empty() {
            let len = if self.uses_credits { 4 * self.lanes.len() } else { size.max(layout.page as usize) };
            self.exposed = Some(Exposed::new(self.pool.domain(), self.pool.zeroed(len)?, self.access)?);
        }
        Ok(())
    }

    /// A lane's key, once its queue pair has left RESET.
    pub(super) fn key(&self, lane: usize, with_gid: bool) -> Result<Key> {
        let memory = self.exposed.as_ref().map(Exposed::remote);
        let offset = if self.uses_credits { 4 * lane as u64 } else { 0 };
        let endpoint = match self.device().quirks().needs_connection_manager() {
            // With `-R` the peer makes no use of these fields.
            true => Endpoint::new(Path::new(Lid(0), Gid::default()), self.lanes[lane].number()),
            false => self.lanes[lane].endpoint()?,
        };
        Ok(Key {
            lid: endpoint.path.lid.0,
            // A stock peer starts as many READs as we say that we serve, without checking its own limit.
            reads: wiring::reads_at_once(self.device()).into(),
            queue_pair: endpoint.queue_pair.get(),
            sequence: endpoint.sequence.get(),
            remote_key: memory.map_or(0, |memory| memory.key().0),
            address: memory.map_or(0, |memory| memory.address() + offset),
            gid: with_gid.then_some(endpoint.path.gid),
        })
    }

    /// Lets the peer's WRITEs and READs in, or keeps them out. Where the device cannot, they always get in.
    pub(super) fn admit(&self, is_open: bool) -> Result<()> {
        if !self.device().quirks().fences_by_access() {
            return Ok(());
        }
        let rights = if is_open { self.rights } else { Access::empty() };
        self.lanes.iter().try_for_each(|lane| lane.modify(Transition::rts_to_rts().access(rights)))
    }

    /// Up to `most` buffers for each lane: as many as the budget and the limit on locked memory allow, and at least one.
    pub(super) fn buffers(&self, size: usize, most: usize) -> Result<Vec<Vec<Buffer>>> {
        // With two, one message can be under way while the other's buffer is posted again.
        let wanted = (BUFFER_BUDGET / size / self.lanes.len()).max(2).min(most);
        let first = self.lanes.iter().map(|_| Ok(vec![self.pool.zeroed(size)?]));
        let mut buffers = first.collect::<Result<Vec<_>>>()?;
        let more = (self.lanes.len()..wanted * self.lanes.len()).map_while(|_| self.pool.zeroed(size).ok());
        for (buffer, lane) in more.zip((0..self.lanes.len()).cycle()) {
            buffers[lane].push(buffer);
        }
        Ok(buffers)
    }
}
