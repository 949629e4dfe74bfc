//! The control stream: records that arrive once and in order, whichever rails fail.
//!
//! One rail carries it at a time. The next starts again from what the peer has acknowledged, so the peer sees some bytes
//! twice but never a gap.

use std::collections::VecDeque;

use futures::channel::oneshot;

use super::wire::{Kind, Record, violation};
use crate::{Error, Result};

/// The end of a transfer, an expected one or a message.
#[derive(Clone)]
pub(super) enum Outcome {
    /// It has an expected transfer's notice.
    Done(Vec<u8>),
    Failed(Error),
    /// It has failed, and our device would not say that its pages are quiet.
    Unfenced(Error),
}

pub(super) type Promise = oneshot::Sender<Outcome>;

#[derive(Default)]
pub(super) struct Control {
    /// Our stream, from the offset `acknowledged` on.
    outbox: VecDeque<u8>,
    acknowledged: u64,
    /// The rail that carries the stream, and the offset up to which it has done so.
    carrier: Option<u64>,
    sent: u64,
    /// Promises that are kept once the stream is acknowledged up to an offset.
    receipts: VecDeque<(u64, Promise)>,
    /// How much of the peer's stream has come, and the start of a record with which that ends.
    pub(super) received: u64,
    partial: Vec<u8>,
    /// Telling the program runs its wakers, so that waits until the lock is free.
    pub(super) finished: Vec<(Promise, Outcome)>,
}

impl Control {
    pub(super) fn push(&mut self, kind: Kind, number: u64, payload: &[u8]) {
        Record::encode(kind, number, payload, &mut self.outbox);
    }

    /// Keeps a promise once the peer has all that has been pushed.
    pub(super) fn await_receipt(&mut self, promise: Promise) {
        self.receipts.push_back((self.end(), promise));
    }

    /// The bytes that the peer has not acknowledged.
    pub(super) fn backlog(&self) -> usize {
        self.outbox.len()
    }

    fn end(&self) -> u64 {
        self.acknowledged + self.outbox.len() as u64
    }

    /// Changes the carrier, unless it is one of these rails.
    pub(super) fn choose_carrier(&mut self, live: impl Iterator<Item = u64> + Clone) {
        if !live.clone().any(|rail| self.carrier == Some(rail)) {
            self.carrier = live.min();
            self.sent = self.acknowledged;
        }
    }

    pub(super) fn has_bytes_for(&self, rail: u64) -> bool {
        self.carrier == Some(rail) && self.sent < self.end()
    }

    /// The next bytes to send, with their offset.
    pub(super) fn take(&mut self, most: usize) -> (u64, impl Iterator<Item = &u8>) {
        let offset = self.sent;
        let start = (offset - self.acknowledged) as usize;
        let len = most.min(self.outbox.len() - start);
        self.sent += len as u64;
        (offset, self.outbox.range(start..start + len))
    }

    /// Returns whether the peer has got further.
    pub(super) fn acknowledge(&mut self, offset: u64) -> Result<bool> {
        if offset > self.end() {
            return Err(violation("it acknowledges what was not sent"));
        } else if offset <= self.acknowledged {
            return Ok(false);
        }
        self.outbox.drain(..(offset - self.acknowledged) as usize);
        self.acknowledged = offset;
        self.sent = self.sent.max(offset);
        while let Some((_, promise)) = self.receipts.pop_front_if(|(end, _)| *end <= offset) {
            self.finished.push((promise, Outcome::Done(Vec::new())));
        }
        Ok(true)
    }

    /// Takes in bytes of the peer's stream, and returns the records that they complete.
    pub(super) fn receive(&mut self, offset: u64, bytes: &[u8]) -> Result<Vec<Record>> {
        let seen = self.received.checked_sub(offset).ok_or_else(|| violation("its stream has a gap"))?;
        let new = &bytes[seen.min(bytes.len() as u64) as usize..];
        self.received += new.len() as u64;
        self.partial.extend(new);
        let mut rest = &self.partial[..];
        let records = std::iter::from_fn(|| Record::decode(&mut rest).transpose()).collect();
        self.partial.drain(..self.partial.len() - rest.len());
        records
    }

    pub(super) fn fail_all(&mut self, outcome: &Outcome) {
        self.finished.extend(self.receipts.drain(..).map(|(_, promise)| (promise, outcome.clone())));
    }
}
