//! Delivering what was sent before a connection ends, also once the program has let go of it.

use std::future;
use std::pin::pin;
use std::sync::Arc;

use async_io::Timer;
use futures::FutureExt;
use futures::future::{BoxFuture, Either, select};
use rdma_core_safe::transport::Connected;
use rdma_core_safe::{Error, ErrorKind, Result};

use super::queue::Queue;
use super::receive::Receive;
use crate::cm::Link;
use crate::driver::{Flow, Pair, Pending, Topic};
use crate::exit::Debtor;
use crate::wake::detach;

impl<T: Connected> Queue<T> {
    /// Resolves when all that was started before its first poll has finished, with whether all was delivered.
    pub(super) async fn drain(&self) -> Result<()> {
        self.driver().check_process()?;
        let barrier = Pending::of(&self.handle, self.handle.with_current(Pair::submit_barrier::<T>));
        let drained = match barrier.await {
            Ok(_) => self.handle.with(|pair, _| pair.check_confirmable()),
            Err(failed) if self.handle.with(|pair, _| pair.sends.flow()) == Flow::Open => Err(failed.into()),
            // The connection has ended, but perhaps only after the peer had it all.
            Err(_) => self.handle.until(Topic::Delivery, Pair::delivered).await,
        };
        drained.map_err(|error| self.locate(error))
    }

    /// Waits until the peer has what has completed, on a device where that is still to be shown.
    /// A protocol waits for that by itself.
    pub(super) async fn confirm(&self) -> Result<()> {
        if self.resources.context().quirks().sends_complete_before_delivery() && !self.handle.has_protocol() {
            self.drain().await
        } else {
            self.await_marker_reads().await
        }
    }

    /// A READ that was withdrawn may have had a marker ahead of it, which reads the same memory.
    pub(super) async fn await_marker_reads(&self) -> Result<()> {
        self.driver().check_process()?;
        if self.handle.with(|pair, _| pair.has_marker_read()) { self.drain().await } else { Ok(()) }
    }

    /// As `drain`, but gives up once the peer cannot have taken a request for a whole timeout. No completion tells of an
    /// unsignalled one, so each of those gets a timeout of its own.
    pub(super) async fn deliver(&self) -> Result<()> {
        let progress = || self.handle.with(|pair, scope| pair.progress(scope));
        let mut drain = pin!(self.drain());
        loop {
            let (before, unseen) = progress();
            let patience = self.timeout.saturating_mul(unseen.max(1));
            match select(&mut drain, Timer::after(patience)).await {
                Either::Left((drained, _)) => return drained,
                Either::Right(_) if progress().0 != before => {}
                Either::Right(_) => {
                    let message = format_args!(
                        "cannot deliver what was sent: no request has finished for {patience:?}"
                    );
                    return Err(self.locate(Error::new(ErrorKind::TimedOut, message)));
                }
            }
        }
    }

    /// Whether a call has said Ok for something that the peer may still lack.
    pub(super) fn owes(&self) -> bool {
        self.driver().is_ours() && self.handle.with_current(|pair, scope| pair.owes(scope))
    }

    /// Keeps it and its link in the background, until it owes nothing.
    pub(super) fn linger(self: Arc<Self>, link: Option<Arc<Link>>) {
        detach(async move {
            // Nobody will read these. If the peer lingers too, each end would otherwise wait for the other.
            let discard = async {
                while Receive::new(&self).await.is_ok() {}
                future::pending::<()>().await
            };
            select(self.clone().settle(), Box::pin(discard)).await;
            drop(self);
            drop(link);
        });
    }
}

impl<T: Connected> Debtor for Queue<T> {
    fn settle(self: Arc<Self>) -> BoxFuture<'static, ()> {
        async move {
            if self.owes()
                && let Err(error) = self.deliver().await
            {
                let queue_pair = self.queue_pair().number().get();
                tracing::warn!(
                    queue_pair,
                    "the last sends of a dropped connection may not have arrived: {error}"
                );
            }
        }
        .boxed()
    }
}
