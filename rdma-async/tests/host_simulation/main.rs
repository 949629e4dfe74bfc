//! Two managed engines against each other in memory, from a seed, with no device.
//!
//! A run picks both ends' settings and a script for each program. It then takes the world's possible steps in a
//! random order until both ends have closed, and checks the protocol's promises as it goes. `RDMA_TEST_SEED` is
//! the first run's seed, and `RDMA_TEST_SCALE` multiplies the number of runs.

#[allow(dead_code)]
#[path = "../../src/managed/engine/mod.rs"]
mod engine;
#[allow(dead_code)]
#[path = "../../src/lists.rs"]
mod lists;
#[path = "../../src/managed/protocol/mod.rs"]
mod protocol;

/// Where the engine expects its protocol.
mod managed {
    pub(crate) use crate::protocol;
}

mod end;
mod host;
mod hostile;
mod program;
mod world;

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

fn setting(name: &str) -> u64 {
    std::env::var(name).map_or(1, |text| text.parse().expect(name))
}

/// Makes the runs of one half of the seeds, and checks that they reached every kind of event.
fn simulate(half: u64) {
    let (first, mut seen) = (setting("RDMA_TEST_SEED"), BTreeSet::new());
    for seed in (half..10_000 * setting("RDMA_TEST_SCALE")).step_by(2).map(|run| first.wrapping_add(run)) {
        let run = catch_unwind(AssertUnwindSafe(|| seen.extend(world::World::new(seed).run())));
        assert!(run.is_ok(), "RDMA_TEST_SEED={seed} starts with the run that failed");
    }
    for event in [
        "Large",
        "Start",
        "Part",
        "Piece",
        "Abort",
        "Bytes",
        "Progress",
        "Immediate",
        "Notice",
        "Revoked",
        "Refuse",
        "Renewed",
        "withdrawn",
        "unpinned",
        "part after piece",
        "divided",
        "reader short",
        "writer waits",
        "cut",
        "fetch refused",
    ] {
        assert!(seen.contains(event), "no run had {event:?}");
    }
}

#[test]
fn engines_keep_their_promises_from_even_seeds() {
    simulate(0);
}

#[test]
fn engines_keep_their_promises_from_odd_seeds() {
    simulate(1);
}

#[test]
fn no_frames_make_an_engine_panic_or_hold_too_much() {
    let first = setting("RDMA_TEST_SEED");
    let longest = (0..20_000 * setting("RDMA_TEST_SCALE")).map(|run| first.wrapping_add(run)).map(|seed| {
        catch_unwind(|| hostile::run(seed))
            .unwrap_or_else(|_| panic!("RDMA_TEST_SEED={seed} starts with the run that failed"))
    });
    // Frames that were all refused at once would show nothing.
    assert!(longest.max() > Some(30));
}
