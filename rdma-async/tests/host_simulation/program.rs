//! A program at one end: a few tasks that follow a random script, and sleep until the engine wakes them.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use rdma_core_safe::{Access, Error, ErrorKind, Result};

use crate::engine::{Contents, Engine, Lease, Operation, Settings, Topic};
use crate::host::{Fake, FakeHost, Source, Work};
use crate::lists::Position;
use crate::protocol::Frame;

/// The byte at this place of a stream, or of the message whose number is `salt`.
fn pattern(start: usize, len: usize, salt: usize) -> Vec<u8> {
    (start..start + len).map(|place| (place ^ place >> 8 ^ salt.wrapping_mul(31)) as u8).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    Write,
    Read,
    Notify,
    TakeImmediate,
    Lend,
    Borrow,
    Close,
}

pub const TASKS: [Task; 7] =
    [Task::Write, Task::Read, Task::Notify, Task::TakeImmediate, Task::Lend, Task::Borrow, Task::Close];

/// What has become of a send or an operation.
#[derive(Clone, Debug)]
pub enum Fate {
    Pending(Position),
    Done(Result<()>),
}

pub struct Program {
    rng: Rng,
    settings: Settings,
    longest: usize,
    pub writes_stream: bool,
    pub reads_stream: bool,
    /// Whether it closes without waiting for the peer's messages.
    pub is_hasty: bool,
    /// How many more turns the first, third and fifth tasks take.
    left: HashMap<usize, usize>,
    /// For each task: `None` once it has ended, and the topic and count of news that it sleeps on, if any.
    tasks: [Option<Option<(Topic, u64)>>; 7],
    /// By id: each one's fate, and the length of a message or `None` for an operation.
    pub started: Vec<(Fate, Option<usize>)>,
    pub written: usize,
    /// The ids of the peer's messages that have been read, or else the bytes of its stream.
    pub messages: Vec<(usize, usize)>,
    pub read: usize,
    unconsumed: usize,
    pub end_of_input: Option<Error>,
    pub notified: Vec<usize>,
    pub immediates: Vec<usize>,
    leases: VecDeque<Arc<Lease>>,
    question: Option<usize>,
    pub verdict: Option<Result<()>>,
    /// Whether the world has found everything at rest, and lets it close.
    pub may_close: bool,
}

type Step = Option<Result<()>>;

impl Program {
    pub fn new(
        mut rng: Rng,
        settings: Settings,
        (writes_stream, reads_stream): (bool, bool),
        longest: usize,
    ) -> Self {
        let left = [(Task::Write, 40), (Task::Notify, 12), (Task::Lend, 6), (Task::Borrow, 12)];
        Self {
            left: left.map(|(task, most)| (task as usize, rng.usize(..most))).into(),
            is_hasty: rng.u8(..6) == 0,
            rng,
            settings,
            longest,
            writes_stream,
            reads_stream,
            tasks: [Some(None); 7],
            started: Vec::new(),
            written: 0,
            messages: Vec::new(),
            read: 0,
            unconsumed: 0,
            end_of_input: None,
            notified: Vec::new(),
            immediates: Vec::new(),
            leases: VecDeque::new(),
            question: None,
            verdict: None,
            may_close: false,
        }
    }

    pub fn can_run(&self, task: Task, host: &FakeHost) -> bool {
        let may_close = self.tasks[Task::Write as usize].is_none() && (self.is_hasty || self.may_close);
        let is_awake =
            |sleep: Option<(Topic, u64)>| sleep.is_none_or(|(topic, seen)| host.news[topic as usize] != seen);
        self.tasks[task as usize].is_some_and(is_awake) && (task != Task::Close || may_close)
    }

    pub fn has_ended(&self) -> bool {
        self.tasks.iter().all(Option::is_none) && !self.has_pending()
    }

    pub fn has_pending(&self) -> bool {
        self.started.iter().any(|(fate, _)| matches!(fate, Fate::Pending(_)))
    }

    /// Whether every task that has a script has come to its end.
    pub fn has_finished_scripts(&self) -> bool {
        [Task::Write, Task::Notify].iter().all(|&task| self.tasks[task as usize].is_none())
            && !self.has_pending()
            && self.question.is_none()
    }

    pub fn take_outcomes(&mut self, host: &mut FakeHost) {
        for (id, result) in host.outcomes.drain(..) {
            let old = std::mem::replace(&mut self.started[id].0, Fate::Done(result));
            assert!(matches!(old, Fate::Pending(_)), "something finished twice");
        }
    }

    pub fn run(&mut self, task: Task, engine: &mut Engine<Fake>, host: &mut FakeHost) {
        let left = self.left.get(&(task as usize)).copied();
        let (topic, step) = match task {
            Task::Write | Task::Notify | Task::Lend if left == Some(0) => {
                return self.tasks[task as usize] = None;
            }
            Task::Write if self.writes_stream => (Topic::Send, self.write(engine, host)),
            Task::Write => (Topic::Send, Some(self.send(engine, host))),
            Task::Read => (Topic::Receive, self.receive(engine, host)),
            Task::Notify => (Topic::Send, self.notify(engine)),
            Task::TakeImmediate => {
                let found = engine.take_immediate().map(|value| self.immediates.push(value as usize));
                (Topic::Other, engine.or_failure(found))
            }
            Task::Lend => (Topic::Other, engine.may_lend().map(|may| may.map(|()| self.lend(engine, host)))),
            Task::Borrow => (Topic::Other, self.borrow(engine, host)),
            Task::Close => {
                engine.close(host);
                self.verdict = engine.closed();
                (Topic::Send, self.verdict.as_ref().map(|_| Err(Error::from_static(ErrorKind::Closed, ""))))
            }
        };
        self.tasks[task as usize] = match step {
            None => Some(Some((topic, host.news[topic as usize]))),
            Some(Ok(())) => Some(None),
            Some(Err(_)) => None,
        };
        if step_counts(task, self.tasks[task as usize]) {
            self.left.entry(task as usize).and_modify(|left| *left -= 1);
        }
    }

    fn len(&mut self, most: usize) -> usize {
        let most = [8, self.settings.small_len(), 4 * self.settings.small_len(), most][self.rng.usize(..4)]
            .min(most);
        self.rng.usize(..=most)
    }

    pub fn try_send_empty(&mut self, engine: &mut Engine<Fake>, host: &mut FakeHost) -> bool {
        let is_sent = engine.try_send(host, &[], Some(self.started.len() as u32)).unwrap();
        self.started.extend(is_sent.then_some((Fate::Done(Ok(())), Some(0))));
        is_sent
    }

    fn send(&mut self, engine: &mut Engine<Fake>, host: &mut FakeHost) -> Result<()> {
        let earlier = self.started.get(self.rng.usize(..=4 * self.started.len()));
        match earlier {
            Some(&(Fate::Pending(position), Some(_))) => engine.withdraw_message(host, position),
            Some(&(Fate::Pending(position), None)) => engine.withdraw_operation(host, position),
            _ => {}
        }
        let (id, len) = (self.started.len(), self.len(self.longest));
        let (bytes, immediate) = (pattern(0, len, id), Some(id as u32));
        let is_readable =
            len == 0 || self.rng.u8(..8) != 0 || !self.settings.access.contains(Access::REMOTE_READ);
        let fate = if len <= self.settings.small_len() && is_readable {
            match engine.try_send(host, &bytes, immediate)? {
                true => Fate::Done(Ok(())),
                false => Fate::Pending(engine.queue_small(id, &bytes, immediate)),
            }
        } else {
            engine.check_long(len, is_readable)?;
            Fate::Pending(engine.queue_long(
                host,
                Some(id),
                (Source { bytes: Rc::new(bytes), is_readable }, len),
                immediate,
            ))
        };
        self.started.push((fate, Some(len)));
        Ok(())
    }

    fn write(&mut self, engine: &mut Engine<Fake>, host: &mut FakeHost) -> Step {
        let room = engine.stream_room();
        host.seen.extend(room.is_none().then_some("writer waits"));
        Some(room?.map(|room| {
            let len = self.len(self.longest).max(1);
            // With a first-release peer, a shortage that outlasts its grace would rightly end the connection.
            let is_long = len > self.settings.eager_len && self.settings.is_bulk() && self.rng.bool();
            let bytes = pattern(self.written, if is_long { len } else { len.min(room) }, 0);
            self.written += bytes.len();
            match bytes.len() {
                len if is_long => drop(engine.queue_long(
                    host,
                    None,
                    (Source { bytes: Rc::new(bytes), is_readable: true }, len),
                    None,
                )),
                _ => engine.write(host, &bytes),
            }
            if self.rng.u8(..8) == 0 {
                engine.push();
            }
        }))
    }

    fn receive(&mut self, engine: &mut Engine<Fake>, host: &mut FakeHost) -> Step {
        if self.unconsumed != 0 {
            let len = self.rng.usize(1..=2 * self.unconsumed).min(self.unconsumed);
            self.unconsumed -= len;
            engine.consume(len);
            return Some(Ok(()));
        }
        let as_bytes = self.reads_stream && self.rng.u8(..4) != 0;
        let taken = match as_bytes {
            true => engine.take_bytes(host)?.map(|contents| (contents, None)),
            false => {
                engine.take_message(host)?.map(|(buffer, immediate)| (Contents::Pinned(buffer), immediate))
            }
        };
        match taken {
            Ok((bytes, _)) if self.reads_stream => {
                assert!(bytes[..] == pattern(self.read, bytes.len(), 0), "a stream's bytes are wrong");
                self.unconsumed = if as_bytes { bytes.len() } else { 0 };
                self.read += bytes.len();
            }
            Ok((bytes, immediate)) => {
                let id = immediate.expect("every message has its id") as usize;
                assert!(bytes[..] == pattern(0, bytes.len(), id), "a message's bytes are wrong");
                assert!(self.messages.last().is_none_or(|last| last.0 < id), "a message is out of order");
                self.messages.push((id, bytes.len()));
                self.read += bytes.len();
            }
            Err(error) if engine.end_of_messages().is_none() => {
                assert_eq!(error.kind(), ErrorKind::OutOfResources);
                host.seen.insert("reader short");
            }
            Err(error) => return Some(Err(self.end_of_input.insert(error).clone())),
        }
        Some(Ok(()))
    }

    fn submit(&mut self, engine: &mut Engine<Fake>, lease: Option<Arc<Lease>>, has_immediate: bool) {
        let (id, len) = (self.started.len(), [0, 100, 300_000][self.rng.usize(..3)]);
        let work = Work::Write(lease.as_ref().map(|lease| lease.grant.region.key()));
        let (notice, lease) =
            (has_immediate.then_some(id as u32), lease.map(|lease| (lease, Access::REMOTE_WRITE)));
        self.notified.extend(has_immediate.then_some(id));
        self.started.push((
            Fate::Pending(engine.submit(id, Operation { work, len, is_divisible: true, notice, lease })),
            None,
        ));
    }

    fn notify(&mut self, engine: &mut Engine<Fake>) -> Step {
        Some(engine.admit(true)?.map(|()| self.submit(engine, None, true)))
    }

    fn lend(&mut self, engine: &mut Engine<Fake>, host: &mut FakeHost) {
        let (region, expires) = (host.new_region(8), host.now.checked_add(self.settings.lease_term));
        host.leases.insert(region.key().0, expires);
        engine.lend(host, region.key().0, region, Access::REMOTE_WRITE);
    }

    fn borrow(&mut self, engine: &mut Engine<Fake>, host: &mut FakeHost) -> Step {
        if let Some(key) = self.question {
            match engine.take_answer(key) {
                Some(answer) => self
                    .leases
                    .extend(answer.ok().filter(|new| !self.leases.iter().any(|held| Arc::ptr_eq(held, new)))),
                None if engine.failure().is_some() || self.rng.u8(..8) == 0 => engine.abandon_request(key),
                None => return None,
            }
            self.question = None;
            return Some(Ok(()));
        }
        let left = self.left.get_mut(&(Task::Borrow as usize)).expect("it has a script");
        let (may_start, choice) = (*left != 0 && engine.failure().is_none(), self.rng.u8(..4));
        *left -= usize::from(may_start);
        self.leases.extend(engine.take_offered());
        while let Some(Ok(_)) = engine.take_handed_back() {}
        match self.leases.pop_front() {
            Some(lease) if may_start && choice != 0 => {
                let number = lease.grant.lease;
                match choice {
                    1 => self.question = engine.ask(host, |request| Frame::Renew { request, lease: number }),
                    _ => self.submit(engine, Some(lease.clone()), false),
                }
                self.leases.push_back(lease);
            }
            Some(lease) => engine.release(&lease, self.rng.bool()),
            None if may_start => {
                let (access, len) = (Access::REMOTE_WRITE, self.rng.u64(1..100));
                self.question =
                    engine.ask(host, |request| Frame::Request { request, access, align_log2: 0, len });
            }
            None => return engine.or_failure(None),
        }
        Some(Ok(()))
    }
}

/// Whether a task has just taken one of the turns of its script. The borrower counts its own.
fn step_counts(task: Task, state: Option<Option<(Topic, u64)>>) -> bool {
    task != Task::Borrow && state == Some(None)
}
