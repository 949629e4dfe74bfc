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
use crate::exit::Debtor;
use crate::wake::detach;

impl<T: Connected> Queue<T> {
    /// As `drain`, but gives up once the peer cannot have taken a request for a whole timeout. No completion tells of an
    /// unsignalled one, so each of those gets a timeout of its own.
    pub(super) async fn deliver(&self) -> Result<()> {
        let progress = || self.driver().with(|locked| locked.progress(self.pair()));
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
        self.driver().is_ours() && self.driver().with(|locked| locked.owes(self.pair()))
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
                self.trace(format_args!("the last sends may not have arrived: {error}"));
            }
        }
        .boxed()
    }
}
