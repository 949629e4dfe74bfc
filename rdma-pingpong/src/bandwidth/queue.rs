//! The queue pair that carries the traffic.

use rdma_core_safe::state::Any;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{
    Access, BufferPool, CompletionQueue, Context, Endpoint, Exposed, Gid, Lid, Mtu, Path, Port,
    ProtectionDomain, QueuePair, Result, Transition,
};

use super::arguments::{Arguments, Operation};
use super::wire::{Key, Layout};

/// The most receives that a send server keeps posted, which is perftest's default.
pub(super) const RECEIVE_DEPTH: usize = 512;

pub(super) struct Queue {
    pub(super) pair: QueuePair<Rc, Any>,
    pub(super) pool: BufferPool,
    /// The most requests that this end has outstanding: sends on a client, and receives on a server.
    pub(super) depth: usize,
    /// The most READs that this end starts or serves at once.
    pub(super) reads: u8,
    /// What the peer may do to `exposed`. A client allows nothing but the WRITEs of credits.
    access: Access,
    /// What the queue pair allows. On iWARP that includes the WRITEs into a READ's destination.
    pub(super) rights: Access,
    /// The memory of a write or read server, or the word for credits.
    pub(super) exposed: Option<Exposed>,
    /// Whether it is a send test on a device that needs [credits](super::credits).
    pub(super) uses_credits: bool,
}

impl Queue {
    pub(super) fn new(arguments: &Arguments, device: &Context) -> Result<Self> {
        let limits = device.attributes();
        let (sends, receives, access) = match arguments.op {
            _ if arguments.is_client() => (arguments.tx_depth.into(), 1, Access::empty()),
            Operation::Send => (1, RECEIVE_DEPTH.min(limits.max_queue_depth), Access::empty()),
            operation => (1, 1, operation.access()),
        };
        let uses_credits =
            arguments.op == Operation::Send && !device.quirks().retries_when_receiver_not_ready();
        let access = if uses_credits { Access::REMOTE_WRITE } else { access };
        let reads_into_region = arguments.is_client()
            && arguments.op == Operation::Read
            && device.quirks().registers_read_destinations();
        let rights = if reads_into_region { Access::REMOTE_WRITE } else { access };
        let domain = ProtectionDomain::new(device)?;
        let completions = CompletionQueue::builder(device).capacity(sends + receives).build()?;
        let pair = QueuePair::builder(&domain, &completions).send_depth(sends).receive_depth(receives);
        // A stock peer starts as many READs as we say that we serve, without checking its own limit.
        let reads = limits.max_initiator_depth.min(limits.max_responder_depth).try_into().unwrap_or(u8::MAX);
        Ok(Self {
            pair: pair.build()?.erase(),
            pool: BufferPool::new(&domain),
            depth: sends.max(receives),
            reads: if arguments.op == Operation::Read { reads } else { reads.min(1) },
            access,
            rights,
            exposed: None,
            uses_credits,
        })
    }

    /// Opens memory for messages of up to `size` bytes, if the peer is to reach any.
    pub(super) fn expose(&mut self, size: usize, layout: Layout) -> Result<()> {
        if !self.access.is_empty() {
            let buffer =
                self.pool.zeroed(if self.uses_credits { 4 } else { size.max(layout.page as usize) })?;
            self.exposed = Some(Exposed::new(self.pool.domain(), buffer, self.access)?);
        }
        Ok(())
    }

    /// This end's key, once the queue pair has left RESET.
    pub(super) fn key(&self, with_gid: bool) -> Result<Key> {
        let memory = self.exposed.as_ref().map(Exposed::remote);
        let endpoint = match self.pool.domain().context().quirks().needs_connection_manager() {
            // With `-R` the peer makes no use of these fields.
            true => Endpoint::new(Path::new(Lid(0), Gid::default()), self.pair.number()),
            false => self.pair.endpoint()?,
        };
        Ok(Key {
            lid: endpoint.path.lid.0,
            reads: self.reads.into(),
            queue_pair: endpoint.queue_pair.get(),
            sequence: endpoint.sequence.get(),
            remote_key: memory.map_or(0, |memory| memory.key().0),
            address: memory.map_or(0, |memory| memory.address()),
            gid: with_gid.then_some(endpoint.path.gid),
        })
    }

    pub(super) fn bind(&self, port: &Port) -> Result<()> {
        self.pair.modify(Transition::reset_to_init(port, self.rights))
    }

    /// Connects without the connection manager, after `bind`.
    pub(super) fn connect(&self, peer: &Key, mtu: Mtu) -> Result<()> {
        self.pair.modify(Transition::init_to_rtr(&peer.endpoint()?).mtu(mtu).responder_depth(self.reads))?;
        let reads = self.reads.min(peer.reads.try_into().unwrap_or(u8::MAX));
        self.pair.modify(Transition::rtr_to_rts().initiator_depth(reads))
    }
}
