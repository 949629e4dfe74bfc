//! The bodies of long messages, from their commitment until the peer has them.
//!
//! A body goes in one of two ways. *Parts* are copied into frames, and need no registration. *Pieces* are ranges
//! that each get a key, which the peer READs with no copy. A short body goes in parts, and so does the rest of any
//! body whose next piece cannot be registered, so that a sender seldom has to wait for memory. Without the bulk
//! extension a body is always one piece, which its announcement names.

use std::collections::VecDeque;
use std::mem;

use rdma_core_safe::{Access, Error, ErrorKind, RemoteRegion, Result};
use slab::Slab;

use super::framer::{Framer, Receipt};
use super::host::{Host, Job, Memory, Returned, Settings, Shortage, Topic};
use super::retry::{GRACE, Retry};
use crate::managed::protocol::{Frame, MAX_UNFETCHED, admits, violation};

/// The most pieces to have exposed with the bulk extension.
const PIECES: usize = 8;

struct Body<S> {
    id: Option<usize>,
    source: S,
    len: usize,
    /// `None` until the peer's byte window admits it.
    way: Option<Way>,
    /// The bytes that have been sent as parts, or exposed as pieces.
    offered: usize,
    /// The bytes that the peer is not known to have.
    undelivered: usize,
    /// Its places in queues, its keys, its jobs and its receipt. The source goes back with the last of them.
    holds: u32,
    /// Without the bulk extension, its one piece.
    piece: Option<RemoteRegion>,
    error: Option<Error>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Parts,
    Pieces,
}

pub(super) enum Announcement {
    Ready(Frame),
    Pending,
    /// It could not be exposed, and is never announced.
    Failed,
}

pub(super) struct Bodies<M: Memory> {
    bodies: Slab<Body<M::Source>>,
    /// Those that are announced and not wholly offered, oldest first.
    started: VecDeque<usize>,
    /// The unfetched pieces, oldest first: each one's body, key and length.
    pieces: VecDeque<(usize, M::Key, usize)>,
    /// How many keys exist, counting those that are being revoked.
    keys: usize,
    pub(super) exposure: Retry,
    /// Whether the next piece waits for one of those keys to give its memory back.
    awaits_key: bool,
    /// The bytes that count against the peer's byte window.
    held: usize,
    /// The bytes of pieces that the peer has not reported as read.
    unread: u64,
    stream_len: usize,
    part_len: usize,
    settings: Settings,
}

impl<M: Memory> Bodies<M> {
    pub(super) fn new(settings: &Settings, part_len: usize) -> Self {
        Self {
            bodies: Slab::new(),
            started: VecDeque::new(),
            pieces: VecDeque::new(),
            keys: 0,
            exposure: Retry::default(),
            awaits_key: false,
            held: 0,
            unread: 0,
            stream_len: 0,
            part_len,
            settings: *settings,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.bodies.len()
    }

    pub(super) fn has_room(&self) -> bool {
        self.bodies.len() < MAX_UNFETCHED
    }

    #[inline]
    pub(super) fn is_due(&self) -> bool {
        !self.started.is_empty()
    }

    pub(super) fn has_undelivered(&self) -> bool {
        self.bodies.iter().any(|(_, body)| body.undelivered != 0 && body.error.is_none())
    }

    /// The bytes of a stream that are here.
    #[inline]
    pub(super) fn stream_len(&self) -> usize {
        self.stream_len
    }

    fn can_go_in_parts(&self, source: &M::Source) -> bool {
        self.settings.is_bulk() && M::bytes(source).is_some()
    }

    /// Refuses a long message that could never be sent.
    pub(super) fn check(&self, len: usize, is_readable: bool) -> Result<()> {
        let limit = self.settings.peer.max_message_len;
        if len > limit as usize {
            let message = format_args!("cannot send a message of {len} bytes: the peer's limit is {limit}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let can_go_in_parts = self.settings.is_bulk() && is_readable;
        if !can_go_in_parts && !self.settings.access.contains(Access::REMOTE_READ) {
            let message = "cannot send this message: the peer fetches it, which this connection's access does not allow";
            return Err(Error::from_static(ErrorKind::PermissionDenied, message));
        }
        Ok(())
    }

    /// Returns its key, which is one hold.
    pub(super) fn insert(&mut self, id: Option<usize>, source: M::Source, len: usize) -> usize {
        self.stream_len += if id.is_none() { len } else { 0 };
        let (way, piece, error) = (None, None, None);
        self.bodies.insert(Body {
            id,
            source,
            len,
            way,
            offered: 0,
            undelivered: len,
            holds: 1,
            piece,
            error,
        })
    }

    pub(super) fn announcement(&mut self, host: &mut impl Host<M>, key: usize) -> Announcement {
        match &self.bodies[key] {
            Body { error: Some(_), .. } => Announcement::Failed,
            Body { len, .. } if self.settings.is_bulk() => Announcement::Ready(Frame::Start(*len as u32)),
            Body { piece: Some(piece), .. } => Announcement::Ready(Frame::Large(*piece)),
            _ => {
                self.expose(host, key);
                Announcement::Pending
            }
        }
    }

    pub(super) fn on_started(&mut self, key: usize) {
        self.bodies[key].holds += 1;
        self.started.push_back(key);
    }

    /// Whether a stream's frame may go. It must not take the room that an earlier message is waiting for, since
    /// the peer's program has to read that message first. The peer counts a body from its first frame.
    pub(super) fn admits_bytes(&self, len: usize) -> bool {
        self.started.back().is_none_or(|&key| self.bodies[key].offered != 0)
            && self.held + len <= self.settings.peer.stream_window()
    }

    pub(super) fn charge(&mut self, len: usize) {
        self.held += len;
    }

    /// Returns whether anything has moved.
    pub(super) fn on_progress(&mut self, consumed: u32, read: u32) -> Result<bool> {
        let more = || violation("it reported more progress than we had made possible");
        self.held = self.held.checked_sub(consumed as usize).ok_or_else(more)?;
        self.unread = self.unread.checked_sub(read.into()).ok_or_else(more)?;
        Ok(consumed != 0 || read != 0)
    }

    /// Offers the oldest bodies as far as it can, and tells whether it sent anything.
    pub(super) fn flush(&mut self, host: &mut impl Host<M>, framer: &mut Framer) -> bool {
        let mut has_moved = false;
        while let Some(&key) = self.started.front() {
            match self.admit(key) {
                None => break,
                Some(Way::Pieces) => {
                    self.expose(host, key);
                    break;
                }
                Some(Way::Parts) => {}
            }
            let body = &mut self.bodies[key];
            let rest = &M::bytes(&body.source).expect("only such a body goes in parts")[body.offered..];
            let part = &rest[..rest.len().min(self.part_len)];
            if !framer.can_send(host, &Frame::Part, part.len()) {
                break;
            }
            // With the last part, its hold passes from the queue to the receipt.
            let receipt = (part.len() == rest.len()).then_some(Receipt::Body(key));
            framer.send(host, (Frame::Part, part), None, receipt);
            (body.offered, has_moved) = (body.offered + part.len(), true);
            self.started.pop_front_if(|_| receipt.is_some());
        }
        has_moved
    }

    fn admit(&mut self, key: usize) -> Option<Way> {
        let (body, window) = (&self.bodies[key], self.settings.peer.byte_window.unwrap_or(0) as usize);
        if body.way.is_none() && admits(self.held, body.len, window) {
            let prefers_parts =
                body.len <= self.settings.eager_len || !self.settings.access.contains(Access::REMOTE_READ);
            let way =
                if prefers_parts && self.can_go_in_parts(&body.source) { Way::Parts } else { Way::Pieces };
            self.held += body.len;
            self.bodies[key].way = Some(way);
        }
        self.bodies[key].way
    }

    fn expose(&mut self, host: &mut impl Host<M>, key: usize) {
        let has_room = !self.settings.is_bulk() || self.pieces.len() < PIECES;
        if has_room && !self.awaits_key && self.exposure.start() {
            let whole = !self.can_go_in_parts(&self.bodies[key].source);
            let body = &mut self.bodies[key];
            body.holds += 1;
            host.start(Job::Expose {
                body: key,
                source: body.source.clone(),
                range: body.offered..body.len,
                whole,
            });
        }
    }

    /// An error means that a stream would have a gap, so that the connection must fail.
    pub(super) fn on_exposed(
        &mut self,
        (host, framer): (&mut impl Host<M>, &mut Framer),
        key: usize,
        exposed: Result<(M::Key, RemoteRegion), Shortage>,
    ) -> Result<()> {
        let (piece, region) = match exposed {
            Ok(exposed) => exposed,
            Err(shortage) => {
                let result = self.on_shortage(host, framer, key, shortage);
                self.release(host, key);
                return result;
            }
        };
        self.exposure.reset();
        self.keys += 1;
        // The job's hold passes to the piece.
        let (body, len) = (&mut self.bodies[key], region.len() as usize);
        if body.error.is_some() {
            host.start(Job::Revoke { body: key, key: piece });
            return Ok(());
        }
        self.pieces.push_back((key, piece, len));
        body.offered += len;
        self.unread += region.len();
        if !self.settings.is_bulk() {
            body.piece = Some(region);
            return Ok(());
        }
        framer.outbox.push_back(Frame::Piece(region));
        if body.offered == body.len {
            self.started.pop_front();
            self.release(host, key);
        }
        Ok(())
    }

    fn on_shortage(
        &mut self,
        host: &mut impl Host<M>,
        framer: &mut Framer,
        key: usize,
        shortage: Shortage,
    ) -> Result<()> {
        if self.bodies[key].error.is_some() {
            return Ok(());
        }
        if self.keys != 0 {
            self.awaits_key = true;
        } else if self.can_go_in_parts(&self.bodies[key].source) {
            // No piece is left unfetched, so the peer's buffer is in its hands and can take parts.
            self.bodies[key].way = Some(Way::Parts);
        } else if self.exposure.fail(host, shortage.outlook, GRACE) {
            let body = &mut self.bodies[key];
            if body.id.is_none() {
                return Err(shortage.error);
            }
            body.error = Some(shortage.error);
            if self.settings.is_bulk() {
                self.held = self.held.saturating_sub(body.len);
                framer.outbox.push_back(Frame::Abort);
                self.started.pop_front();
                self.release(host, key);
            }
        } else {
            return Ok(());
        }
        self.exposure.reset();
        Ok(())
    }

    pub(super) fn on_fetched(&mut self, host: &mut impl Host<M>, count: u32) -> Result<()> {
        for _ in 0..count {
            let oldest = self.pieces.pop_front();
            let (body, key, len) =
                oldest.ok_or_else(|| violation("it fetched more messages than we had announced"))?;
            // A peer can claim a piece whose body has already been confirmed, and harms only itself.
            self.bodies[body].undelivered = self.bodies[body].undelivered.saturating_sub(len);
            host.start(Job::Revoke { body, key });
        }
        Ok(())
    }

    pub(super) fn on_revoked(&mut self, host: &mut impl Host<M>, key: usize) {
        (self.keys, self.awaits_key) = (self.keys - 1, false);
        self.release(host, key);
    }

    /// Takes the receipt of a body's last part.
    pub(super) fn on_delivered(&mut self, host: &mut impl Host<M>, key: usize) {
        self.bodies[key].undelivered = 0;
        self.release(host, key);
    }

    /// Gives up one hold.
    pub(super) fn release(&mut self, host: &mut impl Host<M>, key: usize) {
        self.bodies[key].holds -= 1;
        if self.bodies[key].holds == 0 {
            let Body { id, source, len, undelivered, error, .. } = self.bodies.remove(key);
            debug_assert!(undelivered == 0 || error.is_some());
            self.stream_len -= if id.is_none() { len } else { 0 };
            host.finish(id, error.map_or(Ok(()), Err), Returned::Source(source));
            host.wake(Topic::Send);
        }
    }

    pub(super) fn fail(&mut self, host: &mut impl Host<M>, error: &Error) {
        for (_, body) in self.bodies.iter_mut().filter(|(_, body)| body.undelivered != 0) {
            body.error.get_or_insert_with(|| error.clone());
        }
        self.pieces.drain(..).for_each(|(body, key, _)| host.start(Job::Revoke { body, key }));
        mem::take(&mut self.started).into_iter().for_each(|key| self.release(host, key));
    }
}
