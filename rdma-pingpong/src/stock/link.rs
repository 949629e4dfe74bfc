//! What a run needs of a queue pair, whichever its transport and its way to wait.

use rdma_async::Resources;
use rdma_core_safe::{Buffer, BufferPool, Endpoint, Port, QueueKey, Result};

use super::arguments::Arguments;
use crate::watchdog::Progress;

/// The key that `ibv_ud_pingpong` uses.
pub(super) const QUEUE_KEY: QueueKey = QueueKey(0x1111_1111);

/// A queue pair with its receives posted, whose peer is not yet known.
pub(super) trait Unconnected: Sized {
    type Link: Link;

    fn open(arguments: &Arguments, device: &rdma_core_safe::Context, port: &Port) -> Result<Self>;
    fn endpoint(&self) -> Result<Endpoint>;
    fn connect(self, peer: &Endpoint) -> Result<Self::Link>;
}

pub(super) trait Link {
    fn pool(&self) -> &BufferPool;
    /// What it sleeps on, unless it polls.
    fn resources(&self) -> Option<Resources> {
        None
    }
    /// Sends, and waits for the completion.
    async fn send(&mut self, message: Buffer, progress: &Progress) -> Result<()>;
    /// Sends a message that the peer will answer, so its completion need not be waited for.
    async fn ask(&mut self, message: Buffer, progress: &Progress) -> Result<()> {
        self.send(message, progress).await
    }
    /// Takes the next message. Another receive is posted in its place by then.
    async fn receive(&mut self, progress: &Progress) -> Result<Buffer>;
}
