//! What the world tells an engine: the peer's frames, completions, finished jobs and the time.

use std::mem;
use std::time::Instant;

use rdma_core_safe::{Error, ErrorKind, Result};

use super::ending::{CLOSED, End};
use super::framer::Receipt;
use super::{Done, Engine, Host, Memory, Returned, TIDY_PERIOD, Topic};
use crate::managed::protocol::{Class, Frame, HEADER_LEN, Refusal, violation};

impl<M: Memory> Engine<M> {
    /// Takes a SEND. Its receive must be posted again before the next `flush`, which may return its credit.
    #[inline]
    pub(crate) fn on_frame(&mut self, host: &mut impl Host<M>, bytes: &[u8], immediate: Option<u32>) {
        if self.failure.is_none() {
            self.hear();
            self.take_frame(host, bytes, immediate).unwrap_or_else(|error| self.fail(host, error));
        }
    }

    /// Takes the immediate of a WRITE.
    pub(crate) fn on_notice(&mut self, host: &mut impl Host<M>, value: u32) {
        if self.failure.is_none() {
            self.hear();
            self.take_notice(host, value).unwrap_or_else(|error| self.fail(host, error));
        }
    }

    #[inline]
    fn hear(&mut self) {
        self.keep_alive.heard();
        self.framer.is_mute = false;
    }

    fn take_notice(&mut self, host: &mut impl Host<M>, value: u32) -> Result<()> {
        self.framer.credits.charge(Class::Notice)?;
        self.notices.push_back(value);
        host.wake(Topic::Other);
        Ok(())
    }

    #[inline]
    fn take_frame(&mut self, host: &mut impl Host<M>, bytes: &[u8], immediate: Option<u32>) -> Result<()> {
        let (is_bulk, credits) = (self.settings.is_bulk(), &mut self.framer.credits);
        let (frame, returned) = Frame::decode(bytes, is_bulk)?;
        credits.earn(returned)?;
        self.ending.has_progressed |= returned[Class::Message as usize] != 0;
        if returned[Class::Notice as usize] != 0 {
            host.wake(Topic::Send);
        }
        let Some(class) = frame.class() else { return Ok(()) };
        if class == Class::Message {
            credits.charge(class)?;
        }
        if class == Class::Control || is_bulk {
            credits.charge(Class::Control)?;
            credits.free(Class::Control);
        }
        let payload = &bytes[HEADER_LEN..];
        match frame {
            Frame::Message => {
                let immediate = self.check_message(payload.len() as u64, immediate)?;
                self.inbound.on_message(host, payload, immediate);
            }
            Frame::Bytes => {
                self.check_message(payload.len() as u64, None)?;
                self.inbound.on_bytes(host, payload)?;
            }
            Frame::Part => self.inbound.on_part(host, payload)?,
            Frame::Start(len) => {
                let immediate = self.check_message(len.into(), immediate)?;
                self.inbound.on_start(len as usize, immediate)?;
            }
            Frame::Large(region) => {
                let immediate = self.check_message(region.len(), immediate)?;
                self.inbound.on_large(region, immediate);
            }
            control => return self.take_control(host, control),
        }
        self.note_use(host);
        Ok(())
    }

    /// Returns the message's immediate.
    #[inline]
    fn check_message(&mut self, len: u64, immediate: Option<u32>) -> Result<Option<u32>> {
        let limit = self.settings.own.max_message_len;
        if len > limit.into() {
            return Err(violation(format_args!(
                "it sent a message of {len} bytes, but the limit is {limit}"
            )));
        }
        if self.ending.peer_has_finished() {
            return Err(violation("it sent a message after its last one"));
        }
        Ok(self.next_immediate.take().or(immediate))
    }

    #[inline(never)]
    fn take_control(&mut self, host: &mut impl Host<M>, frame: Frame) -> Result<()> {
        let outbox = &mut self.framer.outbox;
        match frame {
            Frame::Piece(region) => return self.inbound.on_piece(region),
            Frame::Abort => return self.inbound.on_abort(host),
            Frame::Fetched(count) => {
                self.ending.has_progressed |= count != 0;
                return self.outbound.bodies.on_fetched(host, count);
            }
            Frame::Progress { consumed, read } => {
                self.ending.has_progressed |= self.outbound.bodies.on_progress(consumed, read)?;
                return Ok(());
            }
            Frame::Immediate(value) => self.next_immediate = Some(value),
            Frame::Notice(value) => self.take_notice(host, value)?,
            Frame::Finish | Frame::Close => {
                self.ending.peer =
                    self.ending.peer.max(if frame == Frame::Close { End::Closed } else { End::Finished });
                host.trace(if frame == Frame::Close { "closed by the peer" } else { "finished by the peer" });
                host.wake(Topic::Receive);
                host.wake(Topic::Send);
            }
            Frame::Ping => {
                outbox.push_back(Frame::Pong);
                self.inbound.window.on_ping();
            }
            Frame::Pong => {
                self.framer.on_pong().into_iter().for_each(|receipt| self.on_receipt(host, receipt))
            }
            Frame::Request { request: 0, .. } | Frame::Renew { request: 0, .. } => {
                return Err(violation("a request has no number"));
            }
            Frame::Request { request, access, align_log2, len } => {
                outbox.extend(self.lender.on_request(host, request, (len, align_log2), access)?);
            }
            Frame::Renew { request, lease } => outbox.push_back(match self.lender.renew(host, lease)? {
                true => Frame::Renewed { request },
                false => Frame::Refuse { request, reason: Refusal::Expired },
            }),
            Frame::Release { lease, handed_back } => self.lender.release(host, lease, handed_back)?,
            Frame::Lend { request, grant } => self.borrower.on_lend(request, grant, outbox, host.now())?,
            Frame::Renewed { request } => self.borrower.on_renewed(request, outbox)?,
            Frame::Refuse { request, reason } => self.borrower.on_refuse(request, reason, outbox)?,
            Frame::Revoked { lease } => self.borrower.on_revoked(lease),
            Frame::Message
            | Frame::Bytes
            | Frame::Part
            | Frame::Start(_)
            | Frame::Large(_)
            | Frame::Credits => {
                unreachable!("`take_frame` deals with these")
            }
        }
        host.wake(Topic::Other);
        Ok(())
    }

    /// Takes the completion of the oldest signalled frame.
    pub(crate) fn on_sent(&mut self, host: &mut impl Host<M>, result: Result<()>) {
        match result {
            Ok(()) => self.framer.on_sent().into_iter().for_each(|receipt| self.on_receipt(host, receipt)),
            Err(error) => self.fail(host, error),
        }
    }

    fn on_receipt(&mut self, host: &mut impl Host<M>, receipt: Receipt) {
        self.ending.has_progressed |= receipt != Receipt::Nothing;
        match receipt {
            Receipt::Nothing => {}
            Receipt::Gathering => self.outbound.on_short_chunk_sent(),
            Receipt::Body(body) => self.outbound.bodies.on_delivered(host, body),
            Receipt::Landing => {
                self.landings.on_answer();
                self.take_landed(host);
            }
            Receipt::End(end) => {
                self.ending.delivered = end;
                host.wake(Topic::Send);
                if end == End::Closed {
                    self.fail(host, CLOSED);
                }
            }
        }
    }

    /// Takes back the oldest work that was posted.
    pub(crate) fn on_transferred(&mut self, host: &mut impl Host<M>, work: M::Work, result: Result<()>) {
        if self.settings.completes_on_delivery {
            return self.take_back(host, work, result);
        }
        self.landings.hold(work, result);
        self.take_landed(host);
    }

    #[cold]
    pub(super) fn take_landed(&mut self, host: &mut impl Host<M>) {
        while let Some((work, result)) = self.landings.take(self.failure.as_ref()) {
            self.take_back(host, work, result);
        }
        if self.failure.is_none() {
            self.landings.ask(&mut self.framer);
        }
    }

    fn take_back(&mut self, host: &mut impl Host<M>, work: M::Work, result: Result<()>) {
        let has_succeeded = result.is_ok();
        let (origin, len, ended) = self.line.on_transferred(host, work, result, self.failure.as_ref());
        self.note_use(host);
        if origin.id.is_some() {
            self.ending.has_progressed |= has_succeeded;
            return ended.into_iter().for_each(|ended| self.end_operation(host, ended));
        }
        if has_succeeded && self.failure.is_none() {
            // A first-release peer's pong may be waiting behind its answers to these.
            self.keep_alive.heard();
            self.inbound.on_read(len);
        }
        let Some(ended) = ended else { return };
        let kept = Error::from_static(ErrorKind::Other, "a READ came back without its buffer");
        match (M::fetched(ended.work), ended.result.and(self.failure.clone().map_or(Ok(()), Err))) {
            (Some(buffer), Ok(())) => {
                let count = self.inbound.on_fetched(host, buffer);
                self.framer.outbox.extend((count != 0).then_some(Frame::Fetched(count)));
            }
            (Some(buffer), Err(error))
                if error.kind() == ErrorKind::OutOfResources && self.failure.is_none() =>
            {
                self.inbound.on_fetch_refused(host, buffer, error);
            }
            (buffer, result) => {
                host.finish(None, Ok(()), buffer.map_or(Returned::Nothing, Returned::Buffer));
                self.fail(host, result.err().unwrap_or(kept));
            }
        }
    }

    pub(crate) fn on_done(&mut self, host: &mut impl Host<M>, done: Done<M>) {
        match done {
            Done::Grown(Ok(())) => self.framer.growth.reset(),
            Done::Grown(Err(shortage)) => {
                self.framer.recall_buffers();
                if self.framer.growth.fail(host, shortage.outlook, self.settings.timeout) {
                    self.fail(host, shortage.error);
                }
            }
            Done::Allocated { number, buffer, contents } => {
                self.inbound.on_allocated(host, number, buffer, contents);
                self.note_use(host);
                if self.failure.is_some() {
                    self.inbound.fail(host);
                }
            }
            Done::Unpinned(items) => self.inbound.on_unpinned(host, items),
            Done::Exposed { body, key } => {
                let result = self.outbound.bodies.on_exposed((host, &mut self.framer), body, key);
                result.unwrap_or_else(|error| self.fail(host, error));
            }
            Done::Revoked { body } => self.outbound.bodies.on_revoked(host, body),
            Done::Granted(memory) => {
                self.lender.on_granted(host, memory, &mut self.framer.outbox);
                self.on_lender_settling(host);
            }
            Done::LeaseEnded { lease, unclaimed } => {
                self.framer.outbox.extend(self.lender.on_ended(host, lease, unclaimed));
                self.on_lender_settling(host);
            }
            Done::Disconnected => {
                self.is_disconnected = true;
                host.wake(Topic::Send);
            }
        }
    }

    fn on_lender_settling(&mut self, host: &mut impl Host<M>) {
        self.note_use(host);
        host.wake(Topic::Other);
        if self.failure.is_some() {
            host.wake(Topic::Send);
        }
    }

    /// Does what is due by now, and asks for every tick that is still to come.
    pub(crate) fn tick(&mut self, host: &mut impl Host<M>) {
        let now = host.now();
        // Unread messages outlive the connection, and so do the timers that serve them.
        self.inbound.tick(host, now);
        self.tidy(host, now);
        if self.failure.is_some() {
            return;
        }
        self.lender.tick(host, now);
        self.framer.growth.tick(host, now);
        self.outbound.bodies.exposure.tick(host, now);
        self.ending.has_progressed |= mem::take(&mut self.outbound.has_moved);
        let is_silent = self.keep_alive.check(now);
        match is_silent.and_then(|is_silent| Ok(self.ending.look(now, self.settings.timeout)? || is_silent)) {
            Ok(true) => self.framer.ping(Receipt::Nothing),
            Ok(false) => {}
            Err(error) => return self.fail(host, error),
        }
        [self.keep_alive.next, self.ending.next_look].into_iter().flatten().for_each(|at| host.tick_at(at));
    }

    fn tidy(&mut self, host: &mut impl Host<M>, now: Instant) {
        if self.next_tidy.take_if(|at| *at <= now).is_some() {
            let is_quiet = !mem::take(&mut self.is_used);
            if is_quiet {
                self.framer.recall_buffers();
                self.outbound.shrink();
                self.inbound.shrink();
            }
            let has_unread = self.inbound.unpin_stale(host);
            let stall = self.inbound.check_stall(now).map_err(|error| self.fail(host, error));
            self.next_tidy = (has_unread || stall == Ok(true) || !is_quiet).then(|| now + TIDY_PERIOD);
            host.tidy(is_quiet);
        }
        self.next_tidy.into_iter().for_each(|at| host.tick_at(at));
    }
}
