//! WRITEs and READs on the device, sleeping on events.

use std::cell::Cell;
use std::rc::Rc;

use futures::channel::oneshot;
use rdma_async::{Access, Options, Reactor, Region, Resources};
use smol::LocalExecutor;
use tokio::runtime::{self, Runtime};

use crate::c::Baseline;
use crate::ends::{DEPTH, End, SMALL, connection, connection_to};
use crate::harness::Harness;

pub fn run(harness: &mut Harness) {
    let c = |name, len, depth| move || Baseline::new(End::to_memory(len), len, depth).workload(name);
    for (verb, function) in [("write", "await_writes"), ("read", "await_reads")] {
        harness.c(&format!("{verb}/c"), 1, c(function, SMALL, 1));
        for (name, executor) in EXECUTORS {
            harness.rust(&format!("{verb}/{name}"), 1, || singly(executor(), verb == "read"));
        }
    }
    harness.c("in_flight/c", LONG_TURN, || in_long_turns(c("await_writes", SMALL, DEPTH)()));
    for (name, executor) in EXECUTORS {
        harness.rust(&format!("in_flight/{name}"), LONG_TURN, || from_tasks(executor(), DEPTH, DEPTH));
    }
    for count in [10, 10_000] {
        harness.rust(&format!("senders/{count}"), LONG_TURN, || from_tasks(Executor::AsyncIo, count, 4));
    }
    harness.c("large/pages_c", PAGES, c("write_pages", PAGES * PAGE_LEN, DEPTH));
    harness.rust("large/pages", PAGES, pages);
}

/// The shape of a paged transfer. `baseline.c` has the same.
const PAGES: usize = 256;
const PAGE_LEN: usize = 64 << 10;

fn pages() -> impl FnMut(u64) {
    let (connection, target) = connection_to(&Options::new().send_depth(DEPTH), PAGES * PAGE_LEN);
    let region =
        Region::anonymous(connection.resources().domain(), PAGES * PAGE_LEN, Access::empty()).unwrap();
    let [ours, theirs] =
        [7, 13].map(|step| Vec::from_iter((0..PAGES).map(|index| (index * step % PAGES) as u32)));
    move |count| {
        let (remote, _whole) = (target.memory.remote(), &target);
        connection.resources().block_on(async {
            for _ in 0..count {
                connection.write_pages(PAGE_LEN, &region, &ours, remote, &theirs).await.unwrap();
            }
        });
    }
}

/// The operations in a turn where they finish in bursts. A sample must span many of those.
const LONG_TURN: usize = 2000;

fn in_long_turns(mut workload: impl FnMut(u64)) -> impl FnMut(u64) {
    move |count| workload(count * LONG_TURN as u64)
}

type NewExecutor = fn() -> Executor;

const EXECUTORS: [(&str, NewExecutor); 4] = [
    ("directly", || Executor::Direct(Resources::open().unwrap())),
    ("async_io", || Executor::AsyncIo),
    ("tokio", || Executor::tokio(Reactor::Tokio)),
    ("tokio_with_async_io", || Executor::tokio(Reactor::AsyncIo)),
];

enum Executor {
    /// `Resources::block_on`.
    Direct(Resources),
    AsyncIo,
    Tokio(Runtime, Reactor),
}

impl Executor {
    fn tokio(reactor: Reactor) -> Self {
        Self::Tokio(runtime::Builder::new_current_thread().enable_io().build().unwrap(), reactor)
    }

    fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        match self {
            Self::Direct(resources) => resources.block_on(work),
            Self::AsyncIo => async_io::block_on(work),
            Self::Tokio(runtime, _) => runtime.block_on(work),
        }
    }

    fn options(&self) -> Options {
        if let Self::Direct(resources) = self {
            return Options::new().resources(resources);
        }
        let reactor = if let Self::Tokio(_, reactor) = self { *reactor } else { Reactor::AsyncIo };
        let resources = self.block_on(async { Resources::builder().reactor(reactor).open() });
        Options::new().resources(&resources.unwrap())
    }
}

fn singly(executor: Executor, read: bool) -> impl FnMut(u64) {
    let (connection, target) = connection(&executor.options().send_depth(DEPTH));
    move |count| {
        let (mut buffer, remote) = (connection.pool().zeroed(SMALL).unwrap(), target.memory.remote());
        let _whole = &target;
        executor.block_on(async {
            for _ in 0..count {
                let transfer =
                    if read { connection.read(buffer, remote) } else { connection.write(buffer, remote) };
                buffer = transfer.await.unwrap();
            }
        });
    }
}

/// Tasks that write for ever through one send queue. A run lasts until `count` more have finished.
fn from_tasks(executor: Executor, tasks: usize, depth: usize) -> impl FnMut(u64) {
    let (connection, target) = connection(&executor.options().send_depth(depth));
    let (local, remote) = (LocalExecutor::new(), target.memory.remote());
    let run = Rc::new((Cell::new(0_i64), Cell::new(None::<oneshot::Sender<()>>)));
    for _ in 0..tasks {
        let (connection, run) = (connection.clone(), run.clone());
        let task = local.spawn(async move {
            let (left, finished) = &*run;
            let mut buffer = connection.pool().zeroed(SMALL).unwrap();
            loop {
                buffer = connection.write(buffer, remote).await.unwrap();
                if left.replace(left.get() - 1) == 1 {
                    finished.take().unwrap().send(()).unwrap();
                }
            }
        });
        task.detach();
    }
    let workload = move |count: u64| {
        let ((left, finished), _whole) = (&*run, &target);
        // The last run's surplus counts, so that the total is exact.
        left.set(left.get() + count as i64);
        if left.get() > 0 {
            let (sender, receiver) = oneshot::channel();
            finished.set(Some(sender));
            executor.block_on(local.run(receiver)).unwrap();
        }
    };
    workload(2 * tasks as u64);
    in_long_turns(workload)
}
