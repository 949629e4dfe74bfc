//! The preloaded null device: its counters, and a check that it behaves as the rows assume.

use std::ops::AddAssign;
use std::sync::LazyLock;
use std::time::Duration;

use libloading::os::unix::Library;
use rdma_async::verbs::Request;

use crate::ends::{DEPTH, SMALL, domain, queue_pair, remote};

/// Mirrors `struct counts` in `device.h`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Counts {
    /// Those of send queues.
    pub requests: u64,
    pub doorbells: u64,
    /// Completion entries.
    pub entries: u64,
    pub registrations: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.doorbells += other.doorbells;
        self.entries += other.entries;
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
        requests: after.requests - before.requests,
        doorbells: after.doorbells - before.doorbells,
        entries: after.entries - before.entries,
        registrations: after.registrations - before.registrations,
    };
    (output, counts)
}

/// Panics unless the library reaches the null device, and that delays completions and raises events.
pub fn check() {
    assert_eq!(domain().context().name(), "null0");
    let (queue_pair, mut done) = (queue_pair(DEPTH), Vec::new());
    let (completions, write) = (queue_pair.send_completions(), || Request::write(&[0; SMALL], remote(SMALL)));
    let mut poll = || completions.poll(&mut done).unwrap();
    let has_event = || completions.channel().unwrap().wait(Some(Duration::ZERO)).unwrap().is_some();

    let (_, counts) = count(|| {
        queue_pair.post_send_batch(&mut [(write().unsignalled(), 0), (write(), 1)].into_iter()).unwrap()
    });
    assert_eq!(counts, Counts { requests: 2, doorbells: 1, entries: 1, registrations: 0 });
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
