//! The rows of the table, in order.
//!
//! To add one, write a function that sets up its queues and returns a closure that does `count`
//! operations, and list it here, below the rows that it names. `count` is a multiple of
//! [`UNIT`](crate::measure::UNIT).

use crate::row::Row;
use crate::row::Target::{AtMost, InstructionsAtMost, Throughput, ThroughputAtLeast, Unset};
use crate::{awaited, c, owned, verbs};

#[rustfmt::skip]
pub fn timed() -> Vec<Row> {
    vec![
        Row::new("c/single", "C, one at a time", c::singly),
        Row::new("raw/single", "raw post and poll", verbs::raw::<1>).against("c/single", AtMost(1.2)),
        Row::new("owned/single", "safe post and poll, single owner", owned::singly).against("c/single", AtMost(1.2)),
        Row::new("safe/single", "safe post and poll, shared form", verbs::singly).against("c/single", Unset),
        Row::new("awaited/single", "awaited, one at a time, spinning", awaited::singly).against("c/single", AtMost(2.5)),
        Row::new("pool", "take a pool buffer, fill it and drop it", verbs::pool).posting_nothing().against("c/single", AtMost(0.4)),

        Row::new("c/batch", "C, in batches of 16", c::in_batches),
        Row::new("raw/batch", "raw, in batches of 16", verbs::raw::<16>).against("c/batch", AtMost(1.2)),
        Row::new("owned/batch", "safe, in batches of 16, single owner", owned::in_batches).against("c/batch", AtMost(1.4)),
        Row::new("safe/batch", "safe, in batches of 16, shared form", verbs::in_batches).against("c/batch", Unset),

        Row::new("c/in_flight", "C, 64 in flight", c::in_flight),
        Row::new("tasks/idle", "waking 64 idle tokio tasks", awaited::idle_tasks).posting_nothing(),
        Row::new("tasks/writing", "64 tokio tasks on one connection", awaited::writing_tasks).less("tasks/idle").against("c/in_flight", AtMost(3.5)),

        Row::new("c/pages", "C, a 4 KiB page of a transfer of 4,096", c::pages),
        Row::new("awaited/pages", "a page of `write_pages`, spinning", awaited::pages).against("c/pages", AtMost(2.0)),

        Row::on_two_threads("threads/c", "two threads with a queue each, C", c::singly).against("c/single", Throughput),
        Row::on_two_threads("threads/owned", "two threads, safe, single owner", owned::singly).against("owned/single", ThroughputAtLeast(1.8)),
        Row::on_two_threads("threads/safe", "two threads, safe, shared form", verbs::singly).against("safe/single", ThroughputAtLeast(1.8)),
        Row::on_two_threads("threads/awaited", "two threads, awaited", awaited::singly).against("awaited/single", ThroughputAtLeast(1.8)),
    ]
}

/// These are judged by instructions, and sweep the caches, so they run only when those are counted.
#[rustfmt::skip]
pub fn growth() -> Vec<Row> {
    vec![
        Row::new("growth/10", "awaited, round 10 queue pairs with a waiting task each", awaited::among_receivers::<10>),
        Row::new("growth/10000", "the same round 10,000", awaited::among_receivers::<10_000>).against("growth/10", InstructionsAtMost(1.1)),
    ]
}
