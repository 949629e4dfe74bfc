//! Links that poll without pause, by `rdma-core-safe` alone.

use std::collections::VecDeque;

use rdma_core_safe::state::{Init, Rts};
use rdma_core_safe::transport::{Rc, Transport, Ud};
use rdma_core_safe::{
    Access, Buffer, BufferPool, Completion, CompletionQueue, Context, Destination, Endpoint, Mtu, Port,
    ProtectionDomain, QueuePair, Request, Result, Transition,
};

use super::arguments::Arguments;
use super::link::{Link, QUEUE_KEY, Unconnected};
use crate::spin::until_completion;
use crate::watchdog::Progress;

const SEND: u64 = 0;
const RECEIVE: u64 = 1;

pub(super) struct Idle<T> {
    queue_pair: QueuePair<T, Init>,
    pool: BufferPool,
    receive_len: usize,
    port: Port,
    mtu: Mtu,
}

pub(super) struct Poller<T: Transport, R> {
    queue_pair: QueuePair<T, Rts>,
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
        let queue_pair = queue_pair.build()?.modify(Transition::reset_to_init(port, admission))?;
        let pool = BufferPool::new(&domain);
        for _ in 0..depth {
            queue_pair.post_receive(pool.with_capacity(receive_len)?, RECEIVE)?;
        }
        Ok(Self { queue_pair, pool, receive_len, port: port.clone(), mtu: arguments.mtu })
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
        let queue_pair = self.queue_pair.modify(Transition::init_to_rtr(peer).mtu(self.mtu))?;
        Ok(Poller::new(queue_pair.modify(Transition::rtr_to_rts())?, self.pool, self.receive_len, ()))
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
        let route = Destination::new(self.pool.domain(), &self.port, peer)?;
        let queue_pair = self.queue_pair.modify(Transition::init_to_rtr_unconnected())?;
        Ok(Poller::new(queue_pair.modify(Transition::rtr_to_rts())?, self.pool, self.receive_len, route))
    }
}

impl<T: Transport, R> Poller<T, R> {
    fn new(queue_pair: QueuePair<T, Rts>, pool: BufferPool, receive_len: usize, route: R) -> Self {
        let (completions, arrived) = (Vec::with_capacity(CompletionQueue::BATCH), VecDeque::with_capacity(2));
        Self { queue_pair, pool, receive_len, route, completions, arrived, sending: false }
    }

    /// Waits until something completes, and takes note of it.
    async fn poll(&mut self, progress: &Progress) -> Result<()> {
        until_completion(self.queue_pair.send_completions(), &mut self.completions, progress).await?;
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
