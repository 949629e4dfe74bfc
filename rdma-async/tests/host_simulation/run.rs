//! Carrying out a plan on two hosts, and telling the models all that happens.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;
use std::{io, thread};

use fastrand::Rng;
use futures::channel::mpsc;
use futures::future::LocalBoxFuture;
use futures::{AsyncReadExt, AsyncWriteExt, FutureExt, StreamExt, poll};
use rdma_async::managed::{ByteStream, Connection};
use rdma_async::{Access, Error, ErrorKind, Region, Resources};
use test_support::connections::{self, soon, until};

use crate::job::Job;
use crate::model::{Model, Outcome, POISON, UNTOUCHED, contents, tag_of};
use crate::plan::{ARENA_LEN, Action, Leaving, Plan, Step};
use crate::{Hosts, all, leases, pause};

/// Panics unless the library keeps the contract under `plan`. Returns the kinds of event that the run had.
pub fn check(plan: &Plan) -> BTreeSet<&'static str> {
    connections::run(async {
        let hosts = Hosts::new(plan.seed, plan.ends.each_ref().map(|end| end.settings.lock_limit));
        let ends = soon(hosts.connect([&plan.options(0), &plan.options(1)])).await;
        let run = Run::new(plan, &hosts, &ends);
        soon(run.play(ends)).await;
        let events = run.finish();
        until(|| (0..2).all(|end| plan.ends[end].forgets() || hosts.hosts[end].locked_memory() == 0)).await;
        events
    })
}

pub struct Run<'a> {
    pub plan: &'a Plan,
    pub hosts: &'a Hosts,
    /// Of each end's program.
    models: [RefCell<Model<'a>>; 2],
    pub arenas: [Region; 2],
    pub other_domains: [Resources; 2],
    /// Regions that a cancelled READ has finished with, and the range whose poison they hold.
    pub poisoned: RefCell<Vec<(Region, Range<usize>)>>,
    /// Whether an end has begun to close, or has dropped its connection.
    pub is_closing: Cell<bool>,
}

pub fn bytes_of(region: &Region, range: Range<usize>) -> Vec<u8> {
    let mut bytes = vec![0; range.len()];
    region.read_at(&mut bytes, range.start).unwrap();
    bytes
}

impl<'a> Run<'a> {
    fn new(plan: &'a Plan, hosts: &'a Hosts, ends: &[Connection; 2]) -> Self {
        let arena = |end: &Connection| {
            let region = Region::anonymous(end.resources().domain(), ARENA_LEN + 8, Access::REMOTE).unwrap();
            region.write_at(&contents(UNTOUCHED, 0..ARENA_LEN), 0).unwrap();
            region
        };
        Self {
            plan,
            hosts,
            models: [0, 1].map(|end| RefCell::new(Model::new(plan, end))),
            arenas: ends.each_ref().map(arena),
            other_domains: ends.each_ref().map(|end| end.resources().with_own_domain().unwrap()),
            poisoned: RefCell::default(),
            is_closing: Cell::new(false),
        }
    }

    pub fn model(&self, end: usize) -> RefMut<'_, Model<'a>> {
        self.models[end].borrow_mut()
    }

    /// Fails unless the error is one that the plan explains, and of the kind that says so.
    #[track_caller]
    pub fn expect<T>(&self, result: Result<T, impl Into<Error>>) -> Option<T> {
        let error: Error = match result {
            Ok(value) => return Some(value),
            Err(error) => error.into(),
        };
        match error.kind() {
            ErrorKind::Closed if self.is_closing.get() => {}
            // A drain says so if the peer has closed without taking all.
            ErrorKind::Disconnected if self.is_closing.get() && self.plan.has(Action::Close) => {}
            ErrorKind::Unreachable | ErrorKind::TimedOut | ErrorKind::Disconnected
                if self.plan.has(Action::Cut) =>
            {
                self.model(0).events.insert("a connection failed");
            }
            kind => panic!("{kind:?}: {error}"),
        }
        None
    }

    /// As `expect`, for a stream's result.
    #[track_caller]
    fn expect_io<T>(&self, result: io::Result<T>) -> Option<T> {
        self.expect(result.map_err(|error| match error.downcast::<Error>() {
            Ok(error) => error,
            Err(error) => panic!("a stream's error is not the library's: {error:?}"),
        }))
    }

    async fn play(&self, ends: [Connection; 2]) {
        let lend =
            |end: usize| leases::lend_all(self, end, ends[end].clone(), ends[1 - end].clone()).boxed_local();
        let leases = all([lend(0), lend(1)]).shared();
        let live = |(end, connection)| self.live(end, connection, leases.clone()).boxed_local();
        all(ends.into_iter().enumerate().map(live).chain([self.disturb_link().boxed_local()])).await;
    }

    async fn disturb_link(&self) {
        let (link, mut rng) = (&self.hosts.link, Rng::with_seed(self.plan.seed));
        for _ in 0..self.plan.link_changes {
            match rng.u8(..3) {
                0 => link.set_delay(Duration::from_micros(rng.choice([0, 20, 300]).unwrap())),
                1 => link.set_rate(rng.choice([None, Some(1 << 30), Some(1 << 33)]).unwrap()),
                _ => {
                    link.hold();
                    for _ in 0..rng.u8(..20) {
                        pause(50).await;
                        link.pass(rng.usize(1..8));
                    }
                    link.release();
                }
            }
            pause(rng.u64(..2000)).await;
        }
    }

    /// All that one end does.
    async fn live(&self, end: usize, connection: Connection, leases: impl Future<Output = ()>) {
        let (sender, started) = mpsc::unbounded();
        all([
            self.start_steps(end, &connection, sender).boxed_local(),
            started.for_each_concurrent(None, |step| step).boxed_local(),
            self.read_messages(1 - end, &connection).boxed_local(),
            self.read_immediates(1 - end, &connection).boxed_local(),
            leases.boxed_local(),
        ])
        .await;
        let (own, is_whole) = (&self.plan.ends[end], self.plan.is_whole());
        if is_whole {
            self.model(end).deliver(own.program.len());
        }
        if own.leaving == Leaving::AwaitPeer {
            self.expect(connection.recv().await.map(|extra| panic!("{extra:?} came after the last message")));
        }
        self.is_closing.set(true);
        if own.leaving == Leaving::Close {
            let closed = connection.close().await;
            assert!(closed.is_ok() || !is_whole, "{closed:?}");
            self.expect(closed);
        }
    }

    /// Gives each step its first poll, in order, and leaves the rest of it to `started`.
    async fn start_steps<'b>(
        &'b self,
        end: usize,
        connection: &'b Connection,
        started: mpsc::UnboundedSender<LocalBoxFuture<'b, ()>>,
    ) {
        let (own, mut stream) = (&self.plan.ends[end], ByteStream::new(connection.clone()));
        for (index, step) in own.program.iter().enumerate() {
            pause(step.delay).await;
            let job = Job { run: self, connection, end, index, step };
            if step.action == Action::Stream {
                let written = self.expect_io(stream.write_all(&job.contents()).await);
                job.settle(if written.is_some() { Outcome::Done } else { Outcome::Failed });
            } else {
                let mut rest = job.perform().boxed_local();
                if poll!(&mut rest).is_pending() {
                    started.unbounded_send(rest).unwrap();
                }
            }
            let registered = connection.pool().registered_bytes();
            assert!(
                own.settings.pool_limit.is_none_or(|limit| registered <= limit),
                "{registered} bytes in the pool"
            );
        }
    }

    /// Reads what the end `from` sends, up to its last message.
    async fn read_messages(&self, from: usize, connection: &Connection) {
        let (steps, mut rng) = (&self.plan.ends[from].program, Rng::with_seed(self.plan.seed));
        let mut stream = ByteStream::new(connection.clone());
        let mut stream_writes = (0..steps.len()).filter(|&index| steps[index].action == Action::Stream);
        loop {
            pause(rng.u64(..=self.plan.ends[1 - from].slowness)).await;
            let (index, bytes, immediate) = if let Some(index) = stream_writes.next() {
                let mut bytes = vec![0; steps[index].range.len()];
                let result = stream.read_exact(&mut bytes).await;
                let has_ended =
                    result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::UnexpectedEof);
                if (has_ended && self.is_closing.get()) || self.expect_io(result).is_none() {
                    return;
                }
                (index, bytes, None)
            } else {
                let Some(message) = self.expect(connection.recv().await) else { return };
                let by_tag =
                    message.first().map(|byte| u32::from(byte ^ contents(0, 0..1)[0]).wrapping_sub(1));
                let index = by_tag.or(message.immediate()).expect("an empty message has an immediate");
                (index as usize, message.to_vec(), message.immediate())
            };
            self.model(from).receive(index, Step::is_message);
            assert!(
                bytes == contents(tag_of(index), steps[index].range.clone()),
                "message {index} has other bytes"
            );
            assert_eq!(immediate, steps[index].has_immediate.then_some(index as u32));
            self.look_for_writes(from, index);
            if index == steps.len() - 1 {
                return;
            }
        }
    }

    async fn read_immediates(&self, from: usize, connection: &Connection) {
        let (last, mut rng) = (self.plan.ends[from].program.len() - 2, Rng::with_seed(!self.plan.seed));
        while let Some(immediate) = self.expect(connection.recv_immediate().await) {
            self.model(from).receive(immediate as usize, Step::has_notice);
            self.look_for_writes(from, immediate as usize);
            if immediate as usize == last {
                return;
            }
            pause(rng.u64(..=4 * self.plan.ends[1 - from].slowness)).await;
        }
    }

    /// A message or an immediate proves the WRITEs before it.
    fn look_for_writes(&self, from: usize, index: usize) {
        let mut model = self.model(from);
        for range in model.last_written(index) {
            model.see(index, range.start, &bytes_of(&self.arenas[1 - from], range));
        }
    }

    fn finish(self) -> BTreeSet<&'static str> {
        for (region, range) in self.poisoned.take() {
            assert!(bytes_of(&region, 0..range.len()) == contents(POISON, range), "a cancelled READ went on");
        }
        let mut events = BTreeSet::new();
        for end in 0..2 {
            self.model(end).finish(&bytes_of(&self.arenas[1 - end], 0..ARENA_LEN));
            events.append(&mut self.model(end).events);
        }
        events
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            for (end, model) in self.plan.ends.iter().zip(&self.models) {
                eprintln!("seed {}: {:?}, {:?}, {:?}", self.plan.seed, end.settings, end.leaving, end.leases);
                eprintln!("{}", model.borrow());
            }
        }
    }
}
