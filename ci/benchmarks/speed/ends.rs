//! Connected queue pairs to measure on.

use rdma_async::verbs::state::Any;
use rdma_async::verbs::transport::Rc;
use rdma_async::verbs::{CompletionQueue, Context, ProtectionDomain, QueuePair, Transition};
use rdma_async::{Access, BufferPool, Connection, Endpoint, Exposed, Options, RemoteRegion};

/// The size of an operation, unless it is about throughput.
pub const SMALL: usize = 64;
pub const LARGE: usize = 1 << 20;
/// How many large operations are in flight.
pub const LARGE_DEPTH: usize = 4;
/// The send depth of C and of the rows that are compared with it.
pub const DEPTH: usize = 64;

/// A queue pair in INIT.
pub struct End {
    pub queue_pair: QueuePair<Rc, Any>,
    pub pool: BufferPool,
    pub remote: RemoteRegion,
    _target: Option<Target>,
}

impl End {
    pub fn new() -> Self {
        let context = Context::open().unwrap();
        let domain = ProtectionDomain::new(&context).unwrap();
        let builder = QueuePair::builder(&domain, &CompletionQueue::new(&context).unwrap());
        let queue_pair = builder.send_depth(DEPTH).receive_depth(32).build().unwrap().erase();
        queue_pair
            .modify(Transition::reset_to_init(&context.default_port().unwrap(), Access::empty()))
            .unwrap();
        Self { queue_pair, pool: BufferPool::new(&domain), remote: RemoteRegion::default(), _target: None }
    }

    pub fn connect(&self, peer: &Endpoint) {
        self.queue_pair.modify(Transition::init_to_rtr(peer)).unwrap();
        self.queue_pair.modify(Transition::rtr_to_rts()).unwrap();
    }

    /// One that is connected to `len` bytes of memory.
    pub fn to_memory(len: usize) -> Self {
        let mut end = Self::new();
        let target = Target::new(&end.queue_pair.endpoint().unwrap(), len);
        end.connect(&target.endpoint());
        end.remote = target.memory.remote();
        end._target = Some(target);
        end
    }
}

/// The passive end of WRITEs and READs, with resources of its own.
pub struct Target {
    connection: Connection,
    pub memory: Exposed,
}

impl Target {
    pub fn new(peer: &Endpoint, len: usize) -> Self {
        let connection = Connection::unconnected(&Options::new()).unwrap();
        connection.connect_to(peer).unwrap();
        let memory = connection.resources().expose(connection.pool().zeroed(len).unwrap(), Access::REMOTE);
        Self { connection, memory: memory.unwrap() }
    }

    pub fn endpoint(&self) -> Endpoint {
        self.connection.endpoint().unwrap()
    }
}

/// A connection to [`SMALL`] bytes of memory.
pub fn connection(options: &Options) -> (Connection, Target) {
    connection_to(options, SMALL)
}

pub fn connection_to(options: &Options, len: usize) -> (Connection, Target) {
    let connection: Connection = Connection::unconnected(options).unwrap();
    let target = Target::new(&connection.endpoint().unwrap(), len);
    connection.connect_to(&target.endpoint()).unwrap();
    (connection, target)
}

/// A connection to itself, which is the cheapest way to RTS.
pub fn looped(options: &Options) -> Connection {
    let connection: Connection = Connection::unconnected(options).unwrap();
    connection.connect_to(&connection.endpoint().unwrap()).unwrap();
    connection
}
