//! The preloaded null device: its counters, its costs, and a check that it behaves as the rows assume.

use std::ops::AddAssign;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::executor::block_on;
use futures::future::try_join;
use libloading::os::unix::Library;
use rdma_async::verbs::Request;
use rdma_async::{Options, managed};

use crate::ends::{self, DEPTH, SMALL, domain, managed_peers, peers, queue_pair, remote};

/// Mirrors `struct counts` in `device.h`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Counts {
    /// Those of the send queues of queue pairs that are connected to themselves.
    pub looped_requests: u64,
    /// Calls that post sends.
    pub doorbells: u64,
    /// Completion entries.
    pub entries: u64,
    /// Events that completion queues have raised.
    pub interrupts: u64,
    pub registrations: u64,
}

/// Mirrors `struct costs` in `device.h`. By default nothing takes time.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Costs {
    pub doorbell_ns: u32,
    /// How many times slower than life the link between peers runs, or 0 for no link.
    pub slowdown: u32,
    /// Whether WRITEs and READs between peers leave their bytes where they are.
    pub skips_copies: bool,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.looped_requests += other.looped_requests;
        self.doorbells += other.doorbells;
        self.entries += other.entries;
        self.interrupts += other.interrupts;
        self.registrations += other.registrations;
    }
}

static TOTALS: LazyLock<Option<extern "C" fn() -> Counts>> = LazyLock::new(|| {
    // SAFETY: `objects.c` gives it this signature, and a preloaded library stays loaded.
    unsafe { Library::this().get(b"null_device_counts") }.ok().map(|symbol| *symbol)
});

pub fn is_loaded() -> bool {
    TOTALS.is_some()
}

/// Runs `work`, and counts what all threads ask of the device meanwhile.
pub fn count<T>(work: impl FnOnce() -> T) -> (T, Counts) {
    let totals = TOTALS.expect("the null device is loaded");
    let (before, output, after) = (totals(), work(), totals());
    let counts = Counts {
        looped_requests: after.looped_requests - before.looped_requests,
        doorbells: after.doorbells - before.doorbells,
        entries: after.entries - before.entries,
        interrupts: after.interrupts - before.interrupts,
        registrations: after.registrations - before.registrations,
    };
    (output, counts)
}

/// Runs `make`. The queue pairs and domains that it makes have these costs for good.
pub fn with_costs<T>(costs: Costs, make: impl FnOnce() -> T) -> T {
    // SAFETY: `costs.c` gives it this signature, and a preloaded library stays loaded.
    let set: extern "C" fn(Costs) = *unsafe { Library::this().get(b"null_device_set_costs") }.unwrap();
    set(costs);
    let made = make();
    set(Costs::default());
    made
}

/// Panics unless the library reaches the null device, and that behaves as the rows assume.
pub fn check() {
    assert_eq!(domain().context().name(), "null0");
    check_looped();
    check_peers();
    check_link();
    check_connection_manager();
    check_rails();
}

fn check_looped() {
    let (queue_pair, mut done) = (queue_pair(DEPTH), Vec::new());
    let (completions, write) = (queue_pair.send_completions(), || Request::write(&[0; SMALL], remote(SMALL)));
    let mut poll = || completions.poll(&mut done).unwrap();
    let has_event = || completions.channel().unwrap().wait(Some(Duration::ZERO)).unwrap().is_some();

    let (_, counts) = count(|| {
        queue_pair.post_send_batch(&mut [(write().unsignalled(), 0), (write(), 1)].into_iter()).unwrap()
    });
    assert_eq!(counts, Counts { looped_requests: 2, doorbells: 1, entries: 1, ..Counts::default() });
    assert_eq!(poll(), 0, "a completion was ready at the poll that followed its post");

    completions.arm().unwrap();
    assert!(!has_event(), "a completion from before the arming raised an event");
    assert_eq!(poll(), 2);

    queue_pair.post_send(write(), 2).unwrap();
    assert_eq!(poll(), 0, "arming made a completion ready at the poll that followed its post");
    assert!(has_event(), "a post on an armed queue raised no event");
    assert_eq!(poll(), 1);

    queue_pair.post_send(write(), 3).unwrap();
    assert!(!has_event(), "one arming raised two events");
    completions.arm().unwrap();
    assert!(has_event(), "a request that was in flight at the arming raised no event");
    assert_eq!(poll(), 1, "an event came without its completion");
}

fn check_peers() {
    const SENDS: u8 = 8;
    let (client, server) = peers(&Options::new().receive_depth(1));
    let mut sends =
        Vec::from_iter((0..SENDS).map(|number| client.send(client.pool().copy_from(&[number]).unwrap())));
    sends.retain_mut(|send| send.now_or_never().is_none());
    assert!(!sends.is_empty(), "a SEND finished although the peer had no receive for it");
    for number in 0..SENDS {
        assert_eq!(
            block_on(server.recv()).unwrap()[..],
            [number],
            "a SEND that waited lost its place or bytes"
        );
    }
    for send in sends {
        block_on(send).unwrap();
    }

    block_on(client.send("").immediate(7)).unwrap();
    assert_eq!(block_on(server.recv()).unwrap().immediate(), Some(7));
}

fn check_link() {
    const SLOWDOWN: u32 = 10_000;
    const ROUND_TRIP: Duration = Duration::from_micros(5);
    let (client, server) = peers(&Options::new());
    drop(server);
    assert!(block_on(client.send("lost")).is_err(), "a SEND reached a peer that had gone");
    assert!(block_on(client.recv()).is_err(), "a queue pair that had failed kept its receives");

    // The domain is made first, so that registering takes no time.
    let options = Options::new().resources(&rdma_async::Resources::open().unwrap());
    let (client, _server) = with_costs(Costs { slowdown: SLOWDOWN, ..Costs::default() }, || peers(&options));
    let start = Instant::now();
    block_on(client.send("slow")).unwrap();
    assert!(start.elapsed() >= ROUND_TRIP * SLOWDOWN, "a SEND finished before its round trip");
}

fn check_connection_manager() {
    let (client, server) = managed_peers(&managed::Options::new());
    let bytes = Vec::from_iter((0..1 << 20).map(|index| (index % 251) as u8));
    let ((), message) = block_on(try_join(client.send(&bytes[..]), server.recv())).unwrap();
    assert!(message[..] == bytes, "a long message arrived with other bytes");
    block_on(client.close()).unwrap();
}

fn check_rails() {
    let [(_, client), (_, server)] = ends::rails(&["null1", "null5"]);
    block_on(client.send("over rails")).unwrap();
    assert_eq!(block_on(server.recv()).unwrap(), b"over rails");
    let rails = Vec::from_iter(server.stats().iter().map(|rail| format!("{} {}", rail.device, rail.peer)));
    assert_eq!(rails, ["null1 10.0.1.1", "null5 10.0.5.1"], "the rails join other devices");
}
