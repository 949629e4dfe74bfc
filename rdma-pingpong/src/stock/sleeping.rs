//! Links that sleep on completion events, by `rdma-async`.

use rdma_async::{Connection, DatagramSocket, Message, Options, Resources};
use rdma_core_safe::{Access, Buffer, BufferPool, Context, Destination, Endpoint, Port, Result};

use super::arguments::Arguments;
use super::link::{Link, QUEUE_KEY, Unconnected};
use crate::watchdog::Progress;

/// Unsignalled sends keep their buffers for half the queue's depth, so larger ones get a depth of 1.
const LARGEST_UNSIGNALLED: usize = 16 << 10;

fn options(arguments: &Arguments, device: &Context, port: &Port) -> Options {
    let mut resources = Resources::builder().device(device.name()).port(port.number());
    if let Some(entry) = port.gid() {
        resources = resources.gid_index(entry.index);
    }
    arguments
        .common
        .class
        .options()
        .resources_from(resources)
        .send_depth(if arguments.size <= LARGEST_UNSIGNALLED { 32 } else { 1 })
}

impl Unconnected for Connection {
    type Link = Self;

    fn open(arguments: &Arguments, device: &Context, port: &Port) -> Result<Self> {
        let options = options(arguments, device, port).access(Access::empty());
        let len = arguments.size.max(1);
        Self::unconnected(&options.receive_len(len).receive_depth(arguments.receive_depth(len)))
    }

    fn endpoint(&self) -> Result<Endpoint> {
        self.endpoint()
    }

    fn connect(self, peer: &Endpoint) -> Result<Self> {
        self.connect_to(peer).map(|()| self)
    }
}

impl Link for Connection {
    fn pool(&self) -> &BufferPool {
        self.pool()
    }

    fn resources(&self) -> Option<Resources> {
        Some(self.resources().clone())
    }

    async fn send(&mut self, message: Buffer, _: &Progress) -> Result<()> {
        Connection::send(self, message).await?;
        Ok(())
    }

    async fn ask(&mut self, message: Buffer, _: &Progress) -> Result<()> {
        Connection::send(self, message).unsignalled().await
    }

    async fn receive(&mut self, _: &Progress) -> Result<Buffer> {
        self.recv().await.map(Message::into_buffer)
    }
}

impl Unconnected for DatagramSocket {
    type Link = (Self, Destination);

    fn open(arguments: &Arguments, device: &Context, port: &Port) -> Result<Self> {
        let depth = arguments.receive_depth(port.mtu().bytes());
        Self::unbound(&options(arguments, device, port).queue_key(QUEUE_KEY).receive_depth(depth))
    }

    fn endpoint(&self) -> Result<Endpoint> {
        self.endpoint()
    }

    fn connect(self, peer: &Endpoint) -> Result<Self::Link> {
        async_io::block_on(self.destination(peer)).map(|destination| (self, destination))
    }
}

impl Link for (DatagramSocket, Destination) {
    fn pool(&self) -> &BufferPool {
        self.0.pool()
    }

    fn resources(&self) -> Option<Resources> {
        Some(self.0.resources().clone())
    }

    async fn send(&mut self, message: Buffer, _: &Progress) -> Result<()> {
        self.0.send_to(message, &self.1).await?;
        Ok(())
    }

    async fn ask(&mut self, message: Buffer, _: &Progress) -> Result<()> {
        self.0.send_to(message, &self.1).unsignalled().await
    }

    async fn receive(&mut self, _: &Progress) -> Result<Buffer> {
        Ok(self.0.recv_from().await?.0.into_buffer())
    }
}
