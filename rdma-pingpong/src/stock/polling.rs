//! Links that poll without pause, by `rdma-core-safe` alone.

use std::collections::VecDeque;

use rdma_core_safe::transport::{Rc, Transport, Ud};
use rdma_core_safe::{
    Access, Buffer, BufferPool, Completion, CompletionQueue, Context, Destination, Endpoint, Port,
    ProtectionDomain, Qos, QueuePair, Request, Result,
};

use super::arguments::Arguments;
use super::link::{Link, QUEUE_KEY, Unconnected};
use crate::spin::poll_for_a_while;
use crate::watchdog::Progress;
use crate::wiring::{self, End};

const SEND: u64 = 0;
const RECEIVE: u64 = 1;

pub(super) struct Idle<T> {
    queue_pair: End<T>,
    pool: BufferPool,
    receive_len: usize,
    port: Port,
    qos: Qos,
}

pub(super) struct Poller<T: Transport, R> {
    queue_pair: End<T>,
    pool: BufferPool,
    receive_len: usize,
    route: R,
    completions: Vec<Completion>,
    arrived: VecDeque<Buffer>,
    sending: bool,
}

/// How a message is addressed.
pub(super) trait Route<T> {
    fn request(&self, message: Buffer) -> Request<'static, T>;
}

impl Route<Rc> for () {
    fn request(&self, message: Buffer) -> Request<'static, Rc> {
        Request::send(message)
    }
}

impl Route<Ud> for Destination {
    fn request(&self, message: Buffer) -> Request<'static, Ud> {
        Request::send_to(message, self)
    }
}

impl<T: Transport> Idle<T> {
    fn new(
        arguments: &Arguments,
        device: &Context,
        port: &Port,
        admission: T::Admission,
        receive_len: usize,
    ) -> Result<Self> {
        let (domain, depth) = (ProtectionDomain::new(device)?, arguments.receive_depth(receive_len));
        let completions = CompletionQueue::builder(device).capacity(depth + 1).build()?;
        let queue_pair = QueuePair::<T>::builder(&domain, &completions).send_depth(1).receive_depth(depth);
        let queue_pair = queue_pair.build()?.erase();
        wiring::bind(&queue_pair, port, admission)?;
        let pool = BufferPool::new(&domain);
        for _ in 0..depth {
            queue_pair.post_receive(pool.with_capacity(receive_len)?, RECEIVE)?;
        }
        Ok(Self { queue_pair, pool, receive_len, port: port.clone(), qos: arguments.common.class.qos() })
    }
}

impl Unconnected for Idle<Rc> {
    type Link = Poller<Rc, ()>;

    fn open(arguments: &Arguments, device: &Context, port: &Port) -> Result<Self> {
        Self::new(arguments, device, port, Access::empty(), arguments.size.max(1))
    }

    fn endpoint(&self) -> Result<Endpoint> {
        self.queue_pair.endpoint()
    }

    fn connect(self, peer: &Endpoint) -> Result<Self::Link> {
        wiring::connect(&self.queue_pair, peer, self.qos)?;
        Ok(Poller::new(self, ()))
    }
}

impl Unconnected for Idle<Ud> {
    type Link = Poller<Ud, Destination>;

    /// Receives take a whole MTU, so that a datagram of the wrong size can be reported.
    fn open(arguments: &Arguments, device: &Context, port: &Port) -> Result<Self> {
        Self::new(arguments, device, port, QUEUE_KEY, Ud::HEADER_LEN + port.mtu().bytes())
    }

    fn endpoint(&self) -> Result<Endpoint> {
        self.queue_pair.endpoint()
    }

    fn connect(self, peer: &Endpoint) -> Result<Self::Link> {
        let mut peer = *peer;
        peer.path = peer.path.with_qos(self.qos);
        let route = Destination::new(self.pool.domain(), &self.port, &peer)?;
        wiring::start(&self.queue_pair)?;
        Ok(Poller::new(self, route))
    }
}

impl<T: Transport, R> Poller<T, R> {
    fn new(Idle { queue_pair, pool, receive_len, .. }: Idle<T>, route: R) -> Self {
        let (completions, arrived) = (Vec::with_capacity(CompletionQueue::BATCH), VecDeque::with_capacity(2));
        Self { queue_pair, pool, receive_len, route, completions, arrived, sending: false }
    }

    /// Takes note of what completes in a while.
    async fn poll(&mut self, progress: &Progress) -> Result<()> {
        poll_for_a_while(self.queue_pair.send_completions(), &mut self.completions, progress).await?;
        for completion in self.completions.drain(..) {
            completion.result()?;
            match completion.tag() {
                SEND => self.sending = false,
                _ => self.arrived.extend(completion.into_buffer()),
            }
        }
        Ok(())
    }
}

impl<T: Transport, R: Route<T>> Link for Poller<T, R> {
    fn pool(&self) -> &BufferPool {
        &self.pool
    }

    async fn send(&mut self, message: Buffer, progress: &Progress) -> Result<()> {
        self.queue_pair.post_send(self.route.request(message), SEND)?;
        self.sending = true;
        while self.sending {
            self.poll(progress).await?;
        }
        Ok(())
    }

    async fn receive(&mut self, progress: &Progress) -> Result<Buffer> {
        loop {
            if let Some(message) = self.arrived.pop_front() {
                self.queue_pair.post_receive(self.pool.with_capacity(self.receive_len)?, RECEIVE)?;
                return Ok(message);
            }
            self.poll(progress).await?;
        }
    }
}
