//! Learning whether the peer has what a pair has sent.

use rdma_core_safe::internal::RequestExt;
use rdma_core_safe::transport::Connected;
use rdma_core_safe::{Error, ErrorKind, Request, Result};

use super::order::SIGNAL_EVERY;
use super::pair::Pair;
use super::scope::Scope;
use super::send_queue::Flow;
use super::table::{Key, Work};
use super::tag::Kind;

/// Each of these needs all that the device has completed to have been taken in.
impl Pair {
    /// Starts a barrier, and returns its entry's key. It fails if the pair ends first.
    ///
    /// Where no completion would show that the peer has all that came before, a request of ours goes ahead of it.
    pub(crate) fn submit_barrier<T: Connected>(&mut self, scope: &mut Scope<'_>) -> Key {
        let key = scope.common.table.insert(self.index);
        let order = &self.sends.order;
        let needs_read = order.confirms_by_read() && (order.is_unconfirmed() || !self.sends.line.is_empty());
        if self.sends.flow() == Flow::Stopped {
            scope.common.table.fail_early(key, self.health.refusal(), scope.wakeups);
            return key;
        } else if needs_read {
            // The peer answers this only once it has all that came before.
            self.sends.enqueue_own(scope, Request::empty_read().erase_transport(), Kind::Marker);
        } else if self.is_idle(scope.queues) && self.doubt.is_none() {
            scope.common.table.settle(key, None, scope.wakeups);
            return key;
        } else if self.sends.ends_unsignalled(scope.queues) {
            self.sends.enqueue_marker::<T>(scope);
        }
        self.sends.enqueue(scope, key, Work::Barrier);
        self.post_line(scope);
        key
    }

    /// Submits a marker, unless a signalled request is under way, which tests the peer just as well.
    pub(crate) fn probe<T: Connected>(&mut self, scope: &mut Scope<'_>) {
        let is_quiet = self.is_idle(scope.queues) || self.sends.ends_unsignalled(scope.queues);
        if self.sends.flow() == Flow::Open && is_quiet {
            self.sends.enqueue_marker::<T>(scope);
            self.post_line(scope);
        }
    }

    /// For a pair that has stopped: once the device has given back all that it will, whether all was delivered.
    pub(crate) fn delivered(&mut self, scope: &mut Scope<'_>) -> Option<Result<()>> {
        if self.doubt.is_some() {
            return None;
        } else if self.is_idle(scope.queues) {
            let is_whole = !self.has_lost && !self.sends.order.is_unconfirmed();
            return Some(if is_whole { Ok(()) } else { Err(self.health.refusal()) });
        }
        // Unsignalled sends that have succeeded are never flushed, and no request can follow them now to show it.
        let is_unknowable = self.health.has_ended() && self.sends.ends_unsignalled(scope.queues);
        (is_unknowable && scope.common.table.keys_in_flight(self.index).is_empty())
            .then(|| Err(self.health.refusal()))
    }

    /// Fails if a barrier could not show that the peer has what was sent.
    pub(crate) fn check_confirmable(&self) -> Result<()> {
        const NO_READS: Error = Error::from_static(
            ErrorKind::Unsupported,
            "cannot confirm delivery: on iWARP that takes a READ, and this connection's READ depth is 0",
        );
        let order = &self.sends.order;
        if order.is_unconfirmed() && !order.confirms_by_read() { Err(NO_READS) } else { Ok(()) }
    }

    /// Whether a call has said Ok for something that the peer may still lack.
    pub(crate) fn owes(&self, scope: &Scope<'_>) -> bool {
        self.sends.flow() != Flow::Stopped && self.sends.order.owes(self.sends.outstanding(scope.queues))
    }

    /// How many of its requests have finished, and how many may finish unseen before the next completion shows it.
    pub(crate) fn progress(&self, scope: &Scope<'_>) -> (u64, u32) {
        let outstanding = self.sends.outstanding(scope.queues);
        let depth = outstanding + scope.queues.send_room(self.sends.key);
        // The ring signals a request in each half of its depth.
        let unseen =
            self.sends.order.promised(outstanding).min(depth.div_ceil(2) as u64).min(SIGNAL_EVERY.into());
        (self.sends.order.finished(outstanding), unseen as u32)
    }

    /// Whether a marker that reads the peer's memory may be under way.
    pub(crate) fn has_marker_read(&self) -> bool {
        self.sends.marker_reads != 0
    }
}
