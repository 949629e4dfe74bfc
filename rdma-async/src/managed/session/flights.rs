//! What a connection has posted, and how much of that the peer is known to have.

use std::collections::VecDeque;
use std::time::Instant;

use rdma_core_safe::internal::RequestExt;
use rdma_core_safe::{Buffer, Failed};

use crate::driver::{Io, Request};
use crate::managed::engine::Pace;

/// A request, or a chain of them, whose completion is still to come.
#[derive(Clone, Copy, Default)]
pub(super) struct Flight {
    pub(super) len: usize,
    /// The program's work that it is a piece of, unless it is a frame.
    pub(super) work: Option<usize>,
    /// For a chain, how many pieces of its batch it has.
    pub(super) pieces: usize,
    /// For a SEND, its number.
    pub(super) send: u64,
    /// Whether its buffer is one of the connection's frames.
    pub(super) has_frame: bool,
    /// For a frame, whether it has anything of the program's.
    pub(super) has_data: bool,
    pub(super) is_signalled: bool,
}

pub(super) struct Flights {
    queue: VecDeque<Flight>,
    pub(super) pace: Pace,
    /// How many of them are signalled.
    signalled: usize,
    /// The bytes of those after the last signalled one.
    unsignalled_len: usize,
    /// Whether a completion shows that a request has arrived, and not only that it has left.
    completes_on_delivery: bool,
    /// The newest SEND that the peer is known to have.
    confirmed: u64,
    /// The newest SEND for which that is sure to become known.
    confirmable: u64,
}

impl Flights {
    pub(super) fn new(pace: Pace, completes_on_delivery: bool) -> Self {
        let queue = VecDeque::new();
        Self {
            queue,
            pace,
            signalled: 0,
            unsignalled_len: 0,
            completes_on_delivery,
            confirmed: 0,
            confirmable: 0,
        }
    }

    /// A failure leaves no flight behind.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn post(
        &mut self,
        io: &mut Io<'_>,
        request: &mut Request<'_>,
        mut flight: Flight,
    ) -> Result<(), Failed<Option<Buffer>>> {
        self.unsignalled_len += flight.len;
        flight.is_signalled |= self.pace.on_post(flight.len, Instant::now);
        flight.is_signalled |= 2 * self.unsignalled_len >= self.pace.piece();
        if !flight.is_signalled {
            request.set_unsignalled();
        }
        io.post(request).inspect_err(|_| self.pace.on_completion(flight.len, Instant::now))?;
        self.push(flight);
        Ok(())
    }

    /// Notes a chain that has been posted. Its last request is signalled.
    pub(super) fn on_chain(&mut self, flight: Flight) {
        self.pace.on_post(flight.len, Instant::now);
        self.push(Flight { is_signalled: true, ..flight });
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn push(&mut self, flight: Flight) {
        if flight.is_signalled {
            self.signalled += 1;
            self.unsignalled_len = 0;
            if self.completes_on_delivery {
                self.confirmable = self.confirmable.max(flight.send);
            }
        }
        self.queue.push_back(flight);
    }

    /// Takes the oldest. There is none for a request that the device has refused and then flushed all the same.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn on_completion(&mut self, has_succeeded: bool) -> Option<Flight> {
        let flight = self.queue.pop_front()?;
        self.pace.on_completion(flight.len, Instant::now);
        self.signalled -= usize::from(flight.is_signalled);
        if has_succeeded && self.completes_on_delivery {
            self.confirm(flight.send);
        }
        Some(flight)
    }

    /// Whether a completion is sure to come, unless the peer stalls.
    #[inline]
    pub(super) fn awaits_completion(&self) -> bool {
        self.signalled != 0
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    #[inline]
    pub(super) fn completes_on_delivery(&self) -> bool {
        self.completes_on_delivery
    }

    /// Notes that the peer has all SENDs up to this one, and so all that was posted before that.
    #[inline]
    pub(super) fn confirm(&mut self, send: u64) {
        self.confirmed = self.confirmed.max(send);
    }

    /// Notes that this SEND carries a Ping.
    pub(super) fn on_ping(&mut self, send: u64) {
        if !self.completes_on_delivery {
            self.confirmable = send;
        }
    }

    #[inline]
    pub(super) fn is_confirmed(&self, send: u64) -> bool {
        self.confirmed >= send
    }

    /// Whether a completion or a Pong has shown or will show that the peer has this SEND.
    #[inline]
    pub(super) fn is_confirmable(&self, send: u64) -> bool {
        self.confirmed.max(self.confirmable) >= send
    }
}
