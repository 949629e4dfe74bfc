//! The I/O that an engine asks for: posting through the driver, waking tasks, setting the timer and starting jobs.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use rdma_core_safe::internal::{BufferExt, RegionExt, RequestExt, ended};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Buffer, Error, Failed, Operation, Request, Result};

use super::engine::{Engine, Host, Job, Returned, Topic};
use super::memory::{Local, Real, Source, Verb, Work};
use super::outcomes::Outcomes;
use super::session::Session;
use super::sleepers::Sleepers;
use crate::clock::Alarm;
use crate::driver::{Handle, Key, Locked, Outcome, Reader};
use crate::wake::Wakeups;
use crate::{Stats, is_traced, maybe};

/// The longest frame that is built on the stack, to be sent inline.
const STACK_FRAME: usize = 256;

/// How many copies of long messages are kept for reuse, and the longest of them.
const SPARE_COPIES: usize = 4;
pub(super) const LONGEST_SPARE: usize = 1 << 20;

/// What the session's lock covers, beside the engine.
#[derive(Default)]
pub(super) struct Io {
    pub(super) outcomes: Outcomes,
    pub(super) sleepers: Sleepers,
    pub(super) alarm: Option<Alarm>,
    pub(super) stats: Stats,
    pub(super) spare_copies: Vec<Vec<u8>>,
    /// Keeps a session with no handles alive while it closes.
    pub(super) lingering: Option<Arc<Session>>,
    /// The driver's keys of signalled frames, and of work, oldest first. Only the oldest of each is watched.
    frames: VecDeque<Key>,
    work: VecDeque<(Key, Work, usize)>,
    /// The buffer of the frame that has been reserved, unless that goes inline.
    reserved: Option<Buffer>,
    /// Unsignalled frames that wait for the end of the update, to share a doorbell.
    chain: Vec<Request<'static, Rc>>,
    /// How many more requests are known to go straight to the device.
    room: usize,
    unposted: usize,
    /// The buffers of the frames that have been read, until they are posted again together.
    emptied: Vec<Buffer>,
    reader: Reader,
}

/// An engine's host, for the length of one update.
pub(crate) struct Shell<'a> {
    pub(super) session: &'a Session,
    pub(super) io: &'a mut Io,
    pub(super) wakeups: &'a mut Wakeups,
}

impl Shell<'_> {
    /// Gives the engine all that the driver has for it.
    #[inline]
    pub(super) fn step(&mut self, engine: &mut Engine<Real>) {
        let failure = self.take_frames(engine);
        // What finished before a failure still counts.
        if !self.io.frames.is_empty() || !self.io.work.is_empty() {
            self.collect(engine);
        }
        if let Some(error) = failure {
            engine.fail(self, error);
        }
    }

    /// Returns the queue pair's failure, once no frame is left.
    fn take_frames(&mut self, engine: &mut Engine<Real>) -> Option<Error> {
        let handle = &self.session.raw.queue.handle;
        loop {
            let mut driver = handle.driver().lock(self.wakeups);
            let (pair, mut scope) = driver.pair(handle.index());
            let Some(completion) = pair.receives.take(&mut scope) else {
                // Each receive gets its own buffer back, so a shortage of memory can never leave the queue empty.
                let reposted = match self.io.emptied.is_empty() {
                    true => Ok(true),
                    false => pair.receives.post(&mut scope, self.io.emptied.drain(..)),
                };
                let ended = pair.watch_or_end(&mut scope, &mut self.io.reader, &self.session.on_completion);
                return ended.or(reposted.err());
            };
            drop(driver);
            // A receive that fails ends its pair, and never comes here.
            let (immediate, is_notice) =
                (completion.immediate(), completion.operation() == Operation::ReceiveWrite);
            let Some(buffer) = completion.into_buffer() else { continue };
            match immediate.filter(|_| is_notice) {
                Some(value) => engine.on_notice(self, value),
                None => engine.on_frame(self, &buffer, immediate),
            }
            self.io.emptied.push(buffer);
        }
    }

    /// Splits an outcome. If it is a failure, the frames that another thread has routed just before it come first.
    fn split(&mut self, engine: &mut Engine<Real>, outcome: Outcome) -> (Result<()>, Option<Buffer>) {
        match outcome.map_err(Failed::into_parts) {
            Ok(buffer) => (Ok(()), buffer),
            Err((error, buffer)) => {
                self.take_frames(engine);
                (Err(error), buffer)
            }
        }
    }

    /// Takes an entry's outcome, with the bytes that its batch is known to have moved. Until it has one, it is watched.
    fn collect_or_watch(&mut self, key: Key) -> Option<(usize, Outcome)> {
        let handle = &self.session.raw.queue.handle;
        let mut driver = handle.driver().lock(self.wakeups);
        let (pair, mut scope) = driver.pair(handle.index());
        let collected = pair.collect_batch(&mut scope, key);
        if collected.is_none() {
            pair.watch(&mut scope, key, &self.session.on_completion);
        }
        collected.map(|(batch, outcome)| (batch.map_or(0, |front| front.known_bytes()), outcome))
    }

    fn collect(&mut self, engine: &mut Engine<Real>) {
        while let Some(&key) = self.io.frames.front()
            && let Some((_, outcome)) = self.collect_or_watch(key)
        {
            self.io.frames.pop_front();
            let (result, buffer) = self.split(engine, outcome);
            self.wakeups.recycle(buffer);
            engine.on_sent(self, result);
        }
        while let Some(&(key, ..)) = self.io.work.front()
            && let Some((moved, outcome)) = self.collect_or_watch(key)
        {
            let (_, mut work, len) = self.io.work.pop_front().expect("it was just seen");
            let (result, returned) = self.split(engine, outcome);
            match &mut work.local {
                Local::Buffer { buffer, .. } => *buffer = returned,
                Local::Batch(batch) => batch.on_front_ended(moved),
                _ => {}
            }
            if len > self.session.small_len && matches!(work.verb, Verb::Read) {
                self.session.note_step();
            }
            engine.on_transferred(self, work, result);
        }
    }

    /// Posts the chain, if there is one.
    #[inline]
    pub(super) fn ring(&mut self) {
        if !self.io.chain.is_empty() {
            self.with_driver(|_, _| ());
        }
    }

    /// Posts something, after the chain.
    #[inline]
    fn with_driver<R>(&mut self, post: impl FnOnce(&Handle, &mut Locked<'_>) -> R) -> R {
        let handle = &self.session.raw.queue.handle;
        let mut driver = handle.driver().lock(self.wakeups);
        if !self.io.chain.is_empty() {
            let (pair, mut scope) = driver.pair(handle.index());
            pair.submit_chain(&mut scope, self.io.chain.drain(..));
        }
        let result = post(handle, &mut driver);
        let (pair, scope) = driver.pair(handle.index());
        self.io.room = pair.sends.room(&scope);
        self.io.unposted = pair.sends.sure_to_post();
        result
    }

    /// Starts a transfer after the chain. With `is_oldest`, its outcome wakes the session.
    #[inline]
    fn submit(&mut self, is_oldest: bool, submit: impl FnOnce(&Handle, &mut Locked<'_>) -> Key) -> Key {
        let session = self.session;
        self.with_driver(|handle, driver| {
            let key = submit(handle, driver);
            if is_oldest {
                let (pair, mut scope) = driver.pair(handle.index());
                pair.watch(&mut scope, key, &session.on_completion);
            }
            key
        })
    }

    #[inline]
    fn submit_frame(&mut self, request: Request<'_, Rc>, signalled: bool) {
        let request = &mut Some(request.erase_transport());
        if signalled {
            let key =
                self.submit(self.io.frames.is_empty(), |handle, driver| handle.submit(driver, request).key);
            self.io.frames.push_back(key);
        } else {
            self.with_driver(|handle, driver| handle.submit_detached(driver, request, false));
        }
    }

    /// A subscriber is the program's code, so the event waits for the unlock.
    fn trace_with(&mut self, state: &'static str, cause: Option<Error>) {
        if is_traced() {
            let (connection, cause) = (self.session.name.clone(), cause.map(tracing::field::display));
            self.wakeups.run(move || tracing::debug!(connection, cause, "managed connection {state}"));
        }
    }

    /// Passes on a lease's buffer if it was handed back, and otherwise returns it to its pool.
    pub(super) fn keep_if_handed_back(&mut self, unclaimed: Option<(Buffer, bool)>) -> Option<Buffer> {
        let (buffer, is_handed_back) = unclaimed?;
        if is_handed_back {
            return Some(buffer);
        }
        self.wakeups.recycle(Some(buffer));
        None
    }

    /// Lets go of a message's bytes, and returns the buffer if they were in one that nobody else holds.
    pub(super) fn recycle(&mut self, source: Source) -> Option<Buffer> {
        match source {
            Source::Buffer(shared) => return shared.thaw().ok(),
            Source::Heap(bytes) => match Arc::into_inner(bytes) {
                Some(bytes) if bytes.capacity() > LONGEST_SPARE => self.wakeups.run_slow(|| drop(bytes)),
                Some(bytes) if self.io.spare_copies.len() < SPARE_COPIES => self.io.spare_copies.push(bytes),
                bytes => self.wakeups.run(|| drop(bytes)),
            },
            #[cfg(feature = "bytes")]
            Source::Bytes(bytes) => self.wakeups.run_slow(|| drop(bytes)),
            Source::Span(region, _) => self.wakeups.drop_slowly(region.recycle()),
        }
        None
    }
}

impl Host<Real> for Shell<'_> {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn tick_at(&mut self, at: Instant) {
        if self.io.alarm.as_ref().is_none_or(|alarm| at < alarm.at()) {
            self.io.alarm = Some(self.session.raw.resources().clock().alarm(at, &self.session.on_timer));
        }
    }

    #[inline]
    fn reserve_frame(&mut self, len: usize) -> bool {
        let queue = &self.session.raw.queue;
        if len <= STACK_FRAME.min(queue.queue_pair().capacities().inline_len) {
            // A frame that must wait for room needs a buffer after all, and the driver would grow the pool for it.
            if self.io.room <= self.io.chain.len() {
                self.with_driver(|_, _| ());
            }
            if self.io.room != 0 {
                return true;
            }
        }
        self.io.reserved = queue.handle.pool().take_idle(self.session.capacity_for(len));
        self.io.reserved.is_some()
    }

    #[inline]
    fn transmit(&mut self, head: &[u8], payload: &[u8], immediate: Option<u32>, signalled: bool) {
        let len = head.len() + payload.len();
        let fill = |frame: &mut [u8]| {
            let (start, rest) = frame.split_at_mut(head.len());
            start.copy_from_slice(head);
            rest.copy_from_slice(payload);
        };
        let Some(mut buffer) = self.io.reserved.take() else {
            let frame = &mut [0; STACK_FRAME][..len];
            fill(frame);
            return self
                .submit_frame(maybe(Request::send(&*frame), immediate, Request::immediate), signalled);
        };
        fill(buffer.select_to_overwrite(len));
        match maybe(Request::send(buffer), immediate, Request::immediate) {
            request if signalled => self.submit_frame(request, true),
            request => self.io.chain.push(request),
        }
    }

    #[inline]
    fn unposted_frames(&self) -> usize {
        self.io.unposted
    }

    fn post(&mut self, mut work: Work, range: Range<usize>, immediate: Option<u32>) {
        let len = range.len();
        let key = self.submit(self.io.work.is_empty(), |handle, driver| match &mut work.local {
            Local::Batch(batch) => {
                let (pair, mut scope) = driver.pair(handle.index());
                pair.submit_batch(&mut scope, batch.split_off_front(len, immediate), handle.pool())
            }
            _ => handle.submit(driver, &mut Some(work.request(range, immediate).erase_transport())).key,
        });
        self.io.work.push_back((key, work, len));
    }

    #[inline]
    fn idle_buffer(&mut self, len: usize) -> Option<Buffer> {
        let mut buffer = self.session.raw.pool().take_idle(self.session.capacity_for(len))?;
        buffer.select_to_overwrite(len);
        Some(buffer)
    }

    fn start(&mut self, job: Job<Real>) {
        let session = self.session.this.upgrade().expect("whoever updates it holds it");
        let is_ordered = matches!(job, Job::Revoke { .. } | Job::EndLease { .. } | Job::Disconnect(_));
        if let Job::Disconnect(error) = &job {
            self.trace_with("ended", Some(error.clone()));
            self.io.stats.errors += u64::from(error.kind() != crate::ErrorKind::Closed);
            // The job holds it from here on, so that it is destroyed on the job's thread.
            self.io.lingering = None;
        }
        match is_ordered {
            true => self.session.revocations.push(self.wakeups, move || session.run(job)),
            false => self.wakeups.run_slow(move || session.run(job)),
        }
    }

    fn tidy(&mut self, is_quiet: bool) {
        self.session.upkeep.trim_regularly();
        if is_quiet && !self.io.spare_copies.is_empty() {
            let copies = std::mem::take(&mut self.io.spare_copies);
            self.wakeups.run_slow(|| drop(copies));
        }
    }

    fn finish(&mut self, id: Option<usize>, mut result: Result<(), Error>, memory: Returned<Real>) {
        let buffer = match memory {
            Returned::Nothing => None,
            Returned::Buffer(buffer) => Some(buffer),
            Returned::Source(source) => {
                self.session.note_step();
                self.recycle(source)
            }
            Returned::Work(work) => {
                result = result.map_err(|error| work.local.count_posted(error));
                work.local.recycle(self.wakeups)
            }
        };
        let Some(id) = id else { return self.wakeups.recycle(buffer) };
        let outcome = match result {
            Ok(()) => Ok(buffer),
            Err(error) => Err(Failed::new(error, buffer)),
        };
        self.io.outcomes.finish(id, outcome, self.wakeups);
    }

    #[inline]
    fn wake(&mut self, topic: Topic) {
        self.io.sleepers.note(topic);
    }

    fn locate(&self, error: Error) -> Error {
        self.session.raw.queue.locate(ended(error))
    }

    fn trace(&mut self, state: &'static str) {
        self.trace_with(state, None);
    }
}
