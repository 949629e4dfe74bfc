//! What each of the peer's frames does, and handing its messages to the program.

use rdma_core_safe::{Error, ErrorKind, Result};

use super::ending::End;
use super::machine::{Machine, Topic};
use crate::Message;
use crate::managed::protocol::{Class, Frame, HEADER_LEN, Refusal, violation};
use crate::wake::Wakeups;

impl Machine {
    pub(super) fn take_frames(&mut self, wakeups: &mut Wakeups) -> Result<()> {
        loop {
            let (queue, lane) = (&self.raw.queue, self.raw.queue.lane());
            let mut driver = queue.driver().lock();
            let Some(completion) = driver.receive(lane) else {
                driver.watch_receives(lane, &mut self.ticket, &self.waker);
                return Ok(());
            };
            drop(driver);
            self.keep_alive.heard();
            self.on_message(Message::new(completion?)?, wakeups)?;
        }
    }

    /// Collects the large messages that have been read, and starts on the next.
    #[inline]
    pub(super) fn take_fetches(&mut self, wakeups: &mut Wakeups) -> Result<()> {
        if self.inbound.has_unfetched() {
            if let Some(count) = self.inbound.collect(&self.raw.queue, &self.waker, wakeups)? {
                self.keep_alive.heard();
                self.outbox.extend((count != 0).then_some(Frame::Fetched(count)));
            }
            // A reader is told if there is no memory, and tries again.
            let _ = self.inbound.fetch(&self.raw.queue, &self.waker, wakeups);
        }
        Ok(())
    }

    #[inline]
    fn on_message(&mut self, mut message: Message, wakeups: &mut Wakeups) -> Result<()> {
        if let (Some(_), Some(immediate)) = (message.written_len, message.immediate) {
            self.credits.charge(Class::Notice)?;
            self.notices.push_back(immediate);
            self.wake(Topic::Other, wakeups);
            return Ok(());
        }
        let (frame, returned) = Frame::decode(&message)?;
        self.credits.earn(returned)?;
        if returned != [0; 3] {
            self.wake(Topic::Send, wakeups);
        }
        frame.class().map_or(Ok(()), |class| self.credits.charge(class))?;
        match frame {
            Frame::Message => {
                self.check_message((message.len() - HEADER_LEN) as u64)?;
                message.buffer.select(HEADER_LEN..message.len());
                self.inbound.push(message);
            }
            Frame::Large(region) => {
                self.check_message(region.len())?;
                self.inbound.announce(region, message.immediate);
            }
            Frame::Credits => {}
            control => {
                self.credits.free(Class::Control);
                self.on_control(control, wakeups)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn check_message(&self, len: u64) -> Result<()> {
        let limit = self.own.max_message_len;
        if len > limit.into() {
            return Err(violation(format_args!(
                "it sent a message of {len} bytes, but the limit is {limit}"
            )));
        }
        if self.ending.peer_has_finished() {
            Err(violation("it sent a message after its last one"))
        } else {
            Ok(())
        }
    }

    #[inline(never)]
    fn on_control(&mut self, frame: Frame, wakeups: &mut Wakeups) -> Result<()> {
        self.wake(if matches!(frame, Frame::Fetched(_)) { Topic::Send } else { Topic::Other }, wakeups);
        let outbox = &mut self.outbox;
        match frame {
            Frame::Fetched(count) => self.outbound.on_fetched(count, wakeups)?,
            Frame::Finish => self.ending.peer = self.ending.peer.max(End::Finished),
            Frame::Close => self.ending.peer = End::Closed,
            Frame::Ping => outbox.push_back(Frame::Pong),
            Frame::Lend { request, grant } => self.borrower.on_lend(request, grant, outbox)?,
            Frame::Request { request: 0, .. } | Frame::Renew { request: 0, .. } => {
                return Err(violation("a request has no number"));
            }
            Frame::Request { request, access, align_log2, len } => {
                outbox.push_back(match self.lender.grant(self.raw.resources(), len, align_log2, access) {
                    Ok(grant) => Frame::Lend { request, grant },
                    Err(reason) => Frame::Refuse { request, reason },
                });
            }
            Frame::Renew { request, lease } => outbox.push_back(match self.lender.renew(lease)? {
                true => Frame::Renewed { request },
                false => Frame::Refuse { request, reason: Refusal::Expired },
            }),
            Frame::Renewed { request } => self.borrower.on_renewed(request, outbox)?,
            Frame::Refuse { request, reason } => self.borrower.on_refuse(request, reason, outbox)?,
            Frame::Release { lease, handed_back } => self.lender.release(lease, handed_back)?,
            Frame::Revoked { lease } => self.borrower.on_revoked(lease),
            Frame::Pong | Frame::Message | Frame::Large(_) | Frame::Credits => {}
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn take_message(&mut self, wakeups: &mut Wakeups) -> Option<Result<Message>> {
        let message = self.inbound.pop();
        let mut fetching = Ok(());
        if self.inbound.has_unfetched() && self.failure.is_none() {
            fetching = self.inbound.fetch(&self.raw.queue, &self.waker, wakeups);
        }
        if message.is_some() {
            self.credits.free(Class::Message);
            return message.map(Ok);
        }
        if self.ending.peer_has_finished() && self.inbound.is_empty() {
            return Some(Err(Error::from_static(ErrorKind::Closed, "the peer has sent its last message")));
        }
        match &self.failure {
            // A message that we never fetched must not pass for a clean end.
            Some(error) if error.kind() == ErrorKind::Closed && !self.inbound.is_empty() => Some(Err(
                Error::from_static(ErrorKind::Disconnected, "the connection was closed with messages unread"),
            )),
            failure => failure.clone().or(fetching.err()).map(Err),
        }
    }

    pub(crate) fn take_notice(&mut self) -> Option<u32> {
        self.notices.pop_front().inspect(|_| self.credits.free(Class::Notice))
    }
}
