//! Ending our messages, and ending the connection, in good order.

use rdma_core_safe::{Error, ErrorKind, Request, Result};

use super::ending::{End, PEER_CLOSED};
use super::machine::{Machine, Topic};
use crate::managed::protocol::{Class, Frame, HEADER_LEN};
use crate::time::Deadline;
use crate::wake::Wakeups;

const CLOSED: Error = Error::from_static(ErrorKind::Closed, "the connection was closed");
const FINISHED: Error = Error::from_static(ErrorKind::Closed, "cannot send after closing");

impl Machine {
    /// Fails unless messages may still be sent.
    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        match &self.failure {
            Some(error) => Err(error.clone()),
            None if self.ending.wanted != End::Open => Err(FINISHED),
            None if self.ending.peer == End::Closed => Err(PEER_CLOSED),
            None => Ok(()),
        }
    }

    pub(crate) fn peer_has_finished(&self) -> bool {
        self.ending.peer_has_finished()
    }

    /// Ends our messages.
    pub(crate) fn finish(&mut self, wakeups: &mut Wakeups) {
        if self.ending.wanted == End::Open {
            self.ending.wanted = End::Finished;
            self.wake(Topic::Send, wakeups);
        }
    }

    /// Ends our messages, and the connection once they have arrived or `deadline` has passed.
    pub(crate) fn close(&mut self, deadline: Deadline, wakeups: &mut Wakeups) {
        self.finish(wakeups);
        self.ending.wanted = End::Closed;
        self.ending.deadline.get_or_insert(deadline);
    }

    /// Once it is known: whether all our messages reached a peer that still wanted them.
    pub(crate) fn finished(&self) -> Option<Result<()>> {
        let delivered = self.ending.delivered != End::Open;
        let Some(error) = &self.failure else {
            return (delivered && self.outbound.is_empty()).then_some(Ok(()));
        };
        Some(match (error.kind(), self.ending.lost_messages) {
            (ErrorKind::Closed, true) => Err(Error::from_static(
                ErrorKind::Disconnected,
                "the peer closed the connection before it had taken all our messages",
            )),
            (ErrorKind::Closed, false) => Ok(()),
            (_, false) if delivered => Ok(()),
            _ => Err(error.clone()),
        })
    }

    /// Posts the frame that is due, once it can be the last of what it ends.
    pub(super) fn post_end(&mut self, wakeups: &mut Wakeups) {
        let (frame, ready) = match self.ending.wanted {
            End::Closed => (Frame::Close, self.outbound.is_empty() && self.outbox.is_empty()),
            _ => (Frame::Finish, !self.outbound.has_backlog()),
        };
        if ready && self.credits.spend(Class::Control) {
            let (queue, mut bytes) = (&self.raw.queue, [0; HEADER_LEN]);
            frame.encode(self.credits.take_freed(), &mut bytes);
            // Its completion proves that all before it has arrived.
            let mut driver = queue.driver().lock();
            let key = driver.submit(&queue.sender, Request::send(&bytes), wakeups);
            driver.watch_or_wake(key, &self.waker, wakeups);
            self.ending.posted = Some((self.ending.wanted, key));
        }
    }

    /// Takes that frame's completion. The connection ends with the last one.
    #[inline]
    pub(super) fn take_end(&mut self, wakeups: &mut Wakeups) -> Result<()> {
        let Some((end, key)) = self.ending.posted else { return Ok(()) };
        let Some(outcome) = self.raw.queue.driver().lock().collect(key) else { return Ok(()) };
        self.ending.posted = None;
        outcome?;
        self.ending.delivered = end;
        self.wake(Topic::Send, wakeups);
        if end == End::Closed {
            self.fail(CLOSED, wakeups);
        }
        Ok(())
    }
}
