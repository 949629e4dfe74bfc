//! The line of WRITEs, READs and atomics: the program's own, and those that fetch pieces.
//!
//! A send queue is first in, first out, so a ping that follows a gigabyte waits for all of it. The line therefore
//! keeps only a *window* of bytes posted, and cuts longer operations up. The window follows the link's speed, so
//! that it drains in a small part of any deadline.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdma_core_safe::{Access, Error, ErrorKind, Result};

use super::borrower::Lease;
use super::host::{Host, Memory, Settings};
use crate::lists::{List, Lists, Position};

const FIRST_WINDOW: usize = 64 << 10;
const SMALLEST_WINDOW: usize = 4 << 10;
/// Soft-RoCE on Linux 6.1 takes no longer request.
const LARGEST_WINDOW: usize = 8 << 20;

/// A place in the order of operations. It comes after those that had been started when it was taken.
pub(super) type Mark = u64;

pub(crate) struct Operation<W> {
    pub(crate) work: W,
    pub(crate) len: usize,
    /// Whether it may be posted a range at a time.
    pub(crate) is_divisible: bool,
    /// An immediate for the peer, whose credit has been spent.
    pub(crate) notice: Option<u32>,
    /// The lease and the right that it needs, which are checked as each range is posted.
    pub(crate) lease: Option<(Arc<Lease>, Access)>,
}

/// Whose an operation is, and what follows its end.
#[derive(Clone, Copy)]
pub(super) struct Origin {
    /// `None` for a fetch.
    pub(super) id: Option<usize>,
    pub(super) notice: Option<u32>,
    serial: Mark,
}

/// An operation that has left the line.
pub(super) struct Ended<W> {
    pub(super) origin: Origin,
    pub(super) work: W,
    pub(super) result: Result<()>,
}

struct Waiting<W> {
    origin: Origin,
    /// Its work is `None` while the device has an earlier range.
    operation: Operation<Option<W>>,
    posted: usize,
}

struct Posted {
    origin: Origin,
    len: usize,
    is_last: bool,
    /// When it was posted, and how many bytes were then in flight. Too few bytes say nothing of the link's speed.
    timing: Option<(Instant, usize)>,
}

pub(super) struct Line<W> {
    waiting: Lists<Waiting<W>>,
    list: List,
    posted: VecDeque<Posted>,
    in_flight: usize,
    window: usize,
    /// How long a window should take.
    target: Duration,
    next_serial: Mark,
    mark: Mark,
    depth: usize,
    carries_immediates: bool,
}

impl<W> Line<W> {
    pub(super) fn new(settings: &Settings) -> Self {
        let shortest = settings.keep_alive.unwrap_or(Duration::MAX).min(settings.timeout);
        Self {
            waiting: Lists::default(),
            list: List::default(),
            posted: VecDeque::new(),
            in_flight: 0,
            window: FIRST_WINDOW,
            target: shortest.min(Duration::from_secs(2)) / 8,
            next_serial: 0,
            mark: 0,
            depth: settings.send_depth,
            carries_immediates: settings.carries_immediates,
        }
    }

    /// The place after the program's operations so far.
    #[inline]
    pub(super) fn mark(&self) -> Mark {
        self.mark
    }

    #[inline]
    pub(super) fn has_posted(&self, mark: Mark) -> bool {
        self.waiting.front(&self.list).is_none_or(|next| next.origin.serial >= mark)
    }

    pub(super) fn has_finished(&self, mark: Mark) -> bool {
        self.has_posted(mark) && self.posted.front().is_none_or(|oldest| oldest.origin.serial >= mark)
    }

    #[inline]
    pub(super) fn is_due(&self) -> bool {
        !self.list.is_empty()
    }

    /// How many operations are posted, and how many wait.
    pub(super) fn load(&self) -> (usize, usize) {
        (self.posted.len(), self.waiting.len())
    }

    pub(super) fn push(&mut self, id: Option<usize>, operation: Operation<W>) -> Position {
        let Operation { work, len, is_divisible, notice, lease } = operation;
        let origin = Origin { id, notice, serial: self.next_serial };
        self.next_serial += 1;
        self.mark = if id.is_some() { self.next_serial } else { self.mark };
        let operation = Operation { work: Some(work), len, is_divisible, notice, lease };
        self.waiting.push_back(&mut self.list, Waiting { origin, operation, posted: 0 })
    }

    /// Takes an operation out, unless some of it has been posted.
    pub(super) fn withdraw(&mut self, position: Position, error: &Error) -> Option<Ended<W>> {
        self.waiting.get(position).filter(|waiting| waiting.posted == 0)?;
        let Waiting { origin, operation, .. } = self.waiting.remove(&mut self.list, position)?;
        Some(Ended { origin, work: operation.work?, result: Err(error.clone()) })
    }

    /// Posts as much as the window takes. It stops to return an operation that its lease no longer allows.
    pub(super) fn flush<M: Memory<Work = W>>(&mut self, host: &mut impl Host<M>) -> Option<Ended<W>> {
        while self.posted.len() < self.depth {
            let Waiting { origin, operation, posted } = self.waiting.front_mut(&self.list)?;
            let (origin, left) = (*origin, operation.len - *posted);
            let len = if operation.is_divisible { left.min(self.window) } else { left };
            if self.in_flight != 0 && self.in_flight + len > self.window {
                return None;
            }
            let work = operation.work.take()?;
            if let Some(Err(error)) =
                operation.lease.as_ref().map(|(lease, right)| lease.check(*right, host.now()))
            {
                self.waiting.pop_front(&mut self.list);
                return Some(Ended { origin, work, result: Err(error) });
            }
            let is_last = len == left;
            host.post(
                work,
                *posted..*posted + len,
                origin.notice.filter(|_| is_last && self.carries_immediates),
            );
            (*posted, self.in_flight) = (*posted + len, self.in_flight + len);
            let timing = (self.in_flight >= self.window / 4).then(|| (host.now(), self.in_flight));
            self.posted.push_back(Posted { origin, len, is_last, timing });
            if is_last {
                self.waiting.pop_front(&mut self.list);
            }
        }
        None
    }

    /// Takes back the oldest posted range. Returns its origin and length, and the operation if that has ended.
    pub(super) fn on_transferred<M: Memory>(
        &mut self,
        host: &impl Host<M>,
        work: W,
        result: Result<()>,
        failure: Option<&Error>,
    ) -> (Origin, usize, Option<Ended<W>>) {
        let Posted { origin, len, is_last, timing } = self.posted.pop_front().expect("work comes back once");
        self.in_flight -= len;
        if let (Some((since, bytes)), Ok(())) = (timing, &result) {
            let fitting = bytes as u128 * self.target.as_nanos() / (host.now() - since).as_nanos().max(1);
            self.window =
                (fitting.min(4 * self.window as u128) as usize).clamp(SMALLEST_WINDOW, LARGEST_WINDOW);
        }
        // On iWARP a READ's destination is registered as it is posted, and a shorter one may fit.
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfResources) {
            self.window = (len / 4).clamp(SMALLEST_WINDOW, self.window);
        }
        if is_last {
            return (origin, len, Some(Ended { origin, work, result }));
        }
        // The rest of it is still at the front, where nothing can pass it.
        match result.and(failure.cloned().map_or(Ok(()), Err)) {
            Ok(()) => {
                self.waiting.front_mut(&self.list).expect("its rest waits").operation.work = Some(work);
                (origin, len, None)
            }
            result => {
                self.waiting.pop_front(&mut self.list);
                (origin, len, Some(Ended { origin, work, result }))
            }
        }
    }

    /// Takes out all that waits. One whose work the device has stays until that comes back.
    pub(super) fn fail(&mut self, error: &Error) -> Vec<Ended<W>> {
        let mut ended = Vec::new();
        for _ in 0..self.waiting.len() {
            match self
                .waiting
                .front_mut(&self.list)
                .and_then(|next| Some((next.origin, next.operation.work.take()?)))
            {
                Some((origin, work)) => {
                    self.waiting.pop_front(&mut self.list);
                    ended.push(Ended { origin, work, result: Err(error.clone()) });
                }
                None => self.waiting.rotate(&mut self.list),
            }
        }
        ended
    }
}
