//! Posting frames, as credit allows.

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Buffer, Exposed, Request, Result};

use super::machine::Machine;
use super::outbound::{Body, Next};
use crate::managed::protocol::{Class, Credits, Frame, HEADER_LEN, LONGEST_FIXED, MAX_REQUESTS, violation};
use crate::raw::maybe;
use crate::wake::Wakeups;

/// The longest frame that is built on the stack, to be sent inline.
const STACK_FRAME: usize = 256;

impl Machine {
    /// Whether a message can go now; `None` while it would have to wait.
    #[inline]
    pub(crate) fn may_send(&self) -> Option<Result<()>> {
        Some(self.check_open()).filter(|open| open.is_err() || self.is_clear())
    }

    #[inline]
    fn is_clear(&self) -> bool {
        self.credits.can_spend(Class::Message) && !self.outbound.has_backlog()
    }

    /// Sends `len` bytes, which `fill` copies into place. If they must wait, returns their key in
    /// `outbound`.
    #[inline]
    pub(crate) fn send_small(
        &mut self,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
        immediate: Option<u32>,
        wakeups: &mut Wakeups,
    ) -> Result<Option<usize>> {
        self.check_open()?;
        let (sender, len, clear) = (&self.raw.queue.sender, HEADER_LEN + len, self.is_clear());
        if clear && len <= STACK_FRAME.min(sender.queue_pair.capacities().inline_len) {
            let frame = &mut [0; STACK_FRAME][..len];
            fill(&mut frame[HEADER_LEN..]);
            self.stamp(frame);
            self.submit(Request::send(&*frame), immediate, wakeups);
            return Ok(None);
        }
        let mut frame = sender.pool.with_capacity(len)?;
        frame.select(0..len);
        fill(&mut frame[HEADER_LEN..]);
        if !clear {
            return Ok(Some(self.outbound.push(Body::Small(frame), immediate)));
        }
        self.post_small(frame, immediate, wakeups);
        Ok(None)
    }

    /// Queues a large message, and returns its key in `outbound`.
    pub(crate) fn send_large(&mut self, exposed: Exposed, immediate: Option<u32>) -> usize {
        match self.check_open() {
            Ok(()) => self.outbound.push(Body::Large(exposed), immediate),
            Err(error) => self.outbound.refuse(exposed, &error),
        }
    }

    /// Sends all that is due and has credit. It follows every change.
    #[inline]
    pub(super) fn flush(&mut self, wakeups: &mut Wakeups) {
        if !self.outbox.is_empty()
            || self.credits.is_due()
            || self.outbound.has_backlog()
            || self.ending.is_due()
            || self.unsent != 0
        {
            self.flush_now(wakeups);
        }
    }

    #[inline(never)]
    fn flush_now(&mut self, wakeups: &mut Wakeups) {
        if self.failure.is_some() {
            return self.outbox.clear();
        }
        while let Some(frame) = self.outbox.pop_front_if(|_| self.credits.spend(Class::Control)) {
            self.post(frame, None, wakeups);
        }
        while self.credits.can_spend(Class::Message)
            && let Some((next, immediate)) = self.outbound.next(wakeups)
        {
            match next {
                Next::Small(frame) => self.post_small(frame, immediate, wakeups),
                Next::Large(region) => {
                    self.credits.spend(Class::Message);
                    self.post(Frame::Large(region), immediate, wakeups);
                }
            }
        }
        if self.ending.is_due() {
            self.post_end(wakeups);
        }
        if self.credits.is_due() {
            self.post(Frame::Credits, None, wakeups);
        }
        if let Err(error) = self.check_queues() {
            self.fail(error, wakeups);
        }
    }

    /// Bounds what a peer can make us queue. The protocol's limits keep an honest one well below both.
    fn check_queues(&self) -> Result<()> {
        let (leases, frames) =
            (usize::from(self.own.max_leases + self.peer.max_leases), Credits::receives(self.own.windows));
        if self.outbox.len() > 4 * MAX_REQUESTS + 2 * leases + frames {
            return Err(violation("it keeps asking, and takes no answers"));
        }
        // It cannot honestly return a credit for a frame that has not left.
        if self.unsent > frames {
            return Err(violation("it keeps sending, and receives nothing"));
        }
        Ok(())
    }

    /// Spends a credit on a small message, and writes its header.
    #[inline]
    fn stamp(&mut self, frame: &mut [u8]) {
        self.credits.spend(Class::Message);
        Frame::Message.encode(self.credits.take_freed(), frame);
    }

    #[inline]
    fn post_small(&mut self, mut frame: Buffer, immediate: Option<u32>, wakeups: &mut Wakeups) {
        self.stamp(&mut frame);
        self.submit(Request::send(frame), immediate, wakeups);
    }

    /// Posts a frame with no payload, whose credit is spent.
    fn post(&mut self, frame: Frame, immediate: Option<u32>, wakeups: &mut Wakeups) {
        let mut bytes = [0; LONGEST_FIXED];
        let len = frame.encode(self.credits.take_freed(), &mut bytes);
        let request = Request::send(&bytes[..len]);
        // The owner must not revoke the key under a READ whose future was dropped.
        let request = if matches!(frame, Frame::Release { .. }) { request.fenced() } else { request };
        self.submit(request, immediate, wakeups);
    }

    #[inline]
    fn submit(&mut self, request: Request<'_, Rc>, immediate: Option<u32>, wakeups: &mut Wakeups) {
        let (queue, request) = (&self.raw.queue, maybe(request, immediate, Request::immediate));
        let mut driver = queue.driver().lock();
        driver.submit_detached(&queue.sender, request, wakeups);
        self.unsent = driver.parked_detached(queue.lane());
    }
}
