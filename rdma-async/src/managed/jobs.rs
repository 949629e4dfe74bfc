//! A connection's slow work: registering, deregistering and disconnecting. It runs on the blocking pool.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rdma_core_safe::internal::BufferExt;
use rdma_core_safe::{Access, Error, ErrorKind, Region, RemoteRegion, Result};

use super::engine::{Done, Job, Outlook, Shortage};
use super::lent::{Exposure, Lent};
use super::memory::{Loaned, Real, Source};
use super::session::Session;
use crate::wake::Wakeups;

/// The longest piece of a message under one key.
const LONGEST_PIECE: usize = 8 << 20;

/// The bytes of all the pieces that the process has exposed.
static EXPOSED: AtomicUsize = AtomicUsize::new(0);

/// The peer's key to a piece of a message.
pub(crate) struct Key(Region);

impl Drop for Key {
    fn drop(&mut self) {
        EXPOSED.fetch_sub(self.0.len(), Relaxed);
    }
}

impl Session {
    pub(super) fn run(self: &Arc<Self>, job: Job<Real>) {
        let resources = self.raw.resources();
        let done = match job {
            Job::Grow(len) => Done::Grown(
                self.attempt(len, self.raw.pool().with_capacity(self.capacity_for(len)).map(drop)),
            ),
            Job::Allocate { number, len, mut contents } => {
                let buffer = self.raw.pool().with_capacity(self.capacity_for(len)).map(|mut buffer| {
                    // The contents fill it, or else the message that it is for.
                    buffer.select_to_overwrite(len);
                    contents
                        .as_mut()
                        .map(std::mem::take)
                        .into_iter()
                        .for_each(|bytes| buffer.copy_from_slice(&bytes));
                    buffer
                });
                Done::Allocated { number, buffer: self.attempt(len, buffer), contents }
            }
            Job::Unpin(buffers) => {
                self.note_step();
                Done::Unpinned(
                    buffers.into_iter().map(|(number, buffer)| (number, buffer.to_vec())).collect(),
                )
            }
            Job::Expose { body, source, range, whole } => {
                Done::Exposed { body, key: self.attempt(0, self.expose(source, range, whole)) }
            }
            Job::Grant { layout, access } => {
                let exposed = resources
                    .pool()
                    .zeroed_layout(layout)
                    .and_then(|buffer| Ok(resources.expose(buffer, access)?));
                let exposed = exposed
                    .inspect_err(|error| tracing::warn!("refusing a peer's request for memory: {error}"));
                Done::Granted(exposed.ok().map(|exposed| {
                    let region = exposed.remote();
                    (Loaned(Lent::new(Exposure::Buffer(exposed), false)), region)
                }))
            }
            Job::Revoke { body, key } => {
                drop(key);
                self.note_step();
                Done::Revoked { body }
            }
            Job::EndLease { lease, loan: Loaned(lent), end } => {
                lent.revoke(end);
                // A `Loan` that is dropped meanwhile looks for the buffer too, so the lock decides who finds it.
                return self.update(|engine, shell| {
                    let unclaimed = shell.keep_if_handed_back(lent.take_unclaimed());
                    engine.on_done(shell, Done::LeaseEnded { lease, unclaimed });
                });
            }
            Job::Disconnect(error) => {
                self.raw.shut_down(error);
                Done::Disconnected
            }
        };
        self.update(|engine, shell| engine.on_done(shell, done));
    }

    fn expose(&self, source: Source, mut range: Range<usize>, whole: bool) -> Result<(Key, RemoteRegion)> {
        let limit = self.raw.resources().context().locked_memory_limit().filter(|_| !whole);
        if !whole {
            let longest = limit.map_or(LONGEST_PIECE, |limit| (limit / 8).clamp(1, LONGEST_PIECE));
            range.end = range.end.min(range.start + longest);
        }
        // Pieces take at most a quarter of the limit. If they could take it all, two processes that send to each
        // other would have nothing left to fetch into, and each would wait for the other.
        let (len, domain) = (range.len(), self.raw.resources().domain());
        let exposed = EXPOSED.fetch_add(len, Relaxed) + len;
        let region = match source {
            _ if limit.is_some_and(|limit| exposed > limit / 4) => Err(Error::from_static(
                ErrorKind::OutOfResources,
                "messages have their share of locked memory",
            )),
            Source::Span(region, span) => {
                region.span(span).and_then(|span| span.register_at_fresh_address(domain, Access::REMOTE_READ))
            }
            bytes => Region::from_shared(domain, Arc::new(bytes), range, Access::REMOTE_READ),
        };
        let region = region.inspect_err(|_| _ = EXPOSED.fetch_sub(len, Relaxed))?;
        let remote = region.remote();
        Ok((Key(region), remote))
    }

    /// Judges the prospects of what has failed to get `len` bytes from the pool, or to register other memory.
    fn attempt<T>(&self, len: usize, result: Result<T>) -> Result<T, Shortage> {
        result.map_err(|error| {
            let steps = self.upkeep.steps().load(Relaxed);
            let lockable = self.raw.resources().context().locked_memory_limit();
            let limit = lockable.into_iter().chain(self.upkeep.pool_limit).min();
            // The pool rounds up to an eighth of a doubling, and the receives never go.
            let len = len.next_multiple_of((len.next_power_of_two() / 16).max(1)) + self.upkeep.receives_len;
            let outlook = match self.steps_seen.swap(steps, Relaxed) {
                _ if error.kind() != ErrorKind::OutOfResources || limit.is_some_and(|limit| len > limit) => {
                    Outlook::Hopeless
                }
                seen if seen == steps => Outlook::Stalled,
                _ => Outlook::Easing,
            };
            tracing::debug!(connection = %self.name, "waiting for memory: {error}");
            Shortage { error, outlook }
        })
    }

    /// Tells whoever is short of memory that a transfer has moved on.
    pub(super) fn note_step(&self) {
        self.upkeep.steps().fetch_add(1, Relaxed);
    }
}

type Task = Box<dyn FnOnce() + Send>;

/// Runs tasks on the blocking pool, one at a time and in order.
#[derive(Clone, Default)]
pub(super) struct Serial(Arc<Mutex<Option<VecDeque<Task>>>>);

impl Serial {
    pub(super) fn push(&self, wakeups: &mut Wakeups, task: impl FnOnce() + Send + 'static) {
        // There is a queue exactly while a thread is working through it.
        let mut queue = self.0.lock();
        if queue.is_none() {
            let this = self.clone();
            wakeups.run_slow(move || {
                std::iter::from_fn(|| this.next()).for_each(|task| Wakeups::default().run(task))
            });
        }
        queue.get_or_insert_default().push_back(Box::new(task));
    }

    fn next(&self) -> Option<Task> {
        let mut queue = self.0.lock();
        queue.take_if(|queue| queue.is_empty());
        queue.as_mut()?.pop_front()
    }
}
