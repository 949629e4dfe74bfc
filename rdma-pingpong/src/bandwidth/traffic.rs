//! The timed loop.

use std::time::Instant;

use rdma_core_safe::{Error, ErrorKind, Result};

use super::arguments::{Arguments, Operation};
use super::queue::{Queues, Work};
use super::receiver::Receiver;
use super::sender::Sender;
use super::wire::{Key, Layout, Measurement};
use crate::spin::poll_for_a_while;
use crate::watchdog::Progress;

/// All that this end sends and receives of one size.
pub(super) struct Traffic<'a> {
    arguments: &'a Arguments,
    queues: &'a Queues,
    size: usize,
    senders: Vec<Sender<'a>>,
    receivers: Vec<Receiver<'a>>,
}

impl<'a> Traffic<'a> {
    /// The peer's lanes have these keys.
    pub(super) fn new(
        arguments: &'a Arguments,
        queues: &'a Queues,
        size: usize,
        layout: Layout,
        keys: &[Key],
    ) -> Result<Self> {
        let mut traffic = Self { arguments, queues, size, senders: Vec::new(), receivers: Vec::new() };
        // The receivers take what locked memory is left.
        if arguments.is_active() {
            traffic.senders = Sender::all(arguments, queues, size, layout, keys)?;
        }
        if arguments.is_passive() && arguments.op == Operation::Send {
            traffic.receivers = Receiver::all(queues, size, arguments.iters(), keys)?;
        }
        Ok(traffic)
    }

    /// How many messages it sends and receives, unless it runs for a time.
    pub(super) fn count(&self) -> Option<u64> {
        let halves = (self.senders.len() + self.receivers.len()) as u64;
        self.arguments.duration.is_none().then(|| halves * self.arguments.iters())
    }

    /// Keeps the queues full until all are done, or the time is up.
    pub(super) async fn run(mut self, progress: &Progress) -> Result<Measurement> {
        let Arguments { op, duration, .. } = *self.arguments;
        // On iWARP the client must speak first.
        let waits_for_client = !self.arguments.is_client() && op == Operation::Send;
        let mut completions = Vec::with_capacity(self.queues.completions.capacity());
        let mut total = self.count().unwrap_or(u64::MAX);
        let mut finished = 0;
        let start = Instant::now();
        while finished < total {
            if finished != 0 || !waits_for_client {
                self.senders.iter_mut().try_for_each(Sender::fill)?;
            }
            poll_for_a_while(&self.queues.completions, &mut completions, progress).await?;
            for completion in completions.drain(..) {
                match Work::of(completion.tag()) {
                    (Work::Request, lane) => self.senders[lane].complete(completion)?,
                    (Work::Receive, lane) => self.receivers[lane].complete(completion)?,
                    (Work::Credit, _) => {
                        completion.result()?;
                        continue;
                    }
                }
                finished += 1;
            }
            self.receivers.iter_mut().try_for_each(Receiver::fill)?;
            progress.set_finished(finished);

            if duration.is_some_and(|duration| start.elapsed() >= duration) {
                // A peer whose own time is up takes no more SENDs, so those that are under way may never finish.
                total =
                    if op == Operation::Send { 1 } else { self.senders.iter_mut().map(Sender::stop).sum() };
            }
        }
        let time = start.elapsed();
        if self.senders.iter().any(|lane| lane.finished == 0)
            || self.receivers.iter().any(|lane| lane.finished == 0)
        {
            return Err(Error::from_static(
                ErrorKind::TimedOut,
                "the time is up, and a queue pair has moved nothing one way",
            ));
        }
        Ok(Measurement { size: self.size as u64, iters: finished, seconds: time.as_secs_f64() })
    }
}
