//! The rows of the table, in order.
//!
//! To add one, write a function that sets up its queues and returns a closure that does `count`
//! operations, and list it here, below the rows that it names. `count` is a multiple of
//! [`UNIT`](crate::measure::UNIT), or else of the row's own size of sample.

use crate::ends::SMALL;
use crate::pages::{MEMORY_LEN, PAGE};
use crate::row::Row;
use crate::row::Target::{AtMost, InstructionsAtMost, Throughput, ThroughputAtLeast, Unset};
use crate::{awaited, c, c_peers, crowds, link, messages, owned, rails, verbs};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[rustfmt::skip]
pub fn timed() -> Vec<Row> {
    vec![
        Row::new("c/single", "C, one at a time", c::singly),
        Row::new("raw/single", "raw post and poll", verbs::raw::<1>).against("c/single", AtMost(1.2)),
        Row::new("owned/single", "safe post and poll, single owner", owned::singly).against("c/single", AtMost(1.2)),
        Row::new("safe/single", "safe post and poll, shared form", verbs::singly).against("c/single", AtMost(2.0)),
        Row::new("awaited/single", "awaited, one at a time, spinning", awaited::singly).against("c/single", AtMost(2.1)),
        Row::new("pool", "take a pool buffer, fill it and drop it", verbs::pool).posting_nothing().against("c/single", AtMost(0.4)),

        Row::new("c/batch", "C, in batches of 16", c::in_batches),
        Row::new("raw/batch", "raw, in batches of 16", verbs::raw::<16>).against("c/batch", AtMost(1.2)),
        Row::new("owned/batch", "safe, in batches of 16, single owner", owned::in_batches).against("c/batch", AtMost(1.4)),
        Row::new("safe/batch", "safe, in batches of 16, shared form", verbs::in_batches).against("c/batch", Unset),

        Row::new("c/in_flight", "C, 64 in flight", c::in_flight),
        Row::new("tasks/idle", "waking 64 idle tokio tasks", awaited::idle_tasks).posting_nothing(),
        Row::new("tasks/writing", "64 tokio tasks on one connection", awaited::writing_tasks).less("tasks/idle").against("c/in_flight", AtMost(4.5)),

        Row::new("c/doorbells", "C, 64 in flight, with 150 ns doorbells", c::in_flight).with_doorbell_ns(150),
        Row::new("tasks/doorbells", "64 tokio tasks, with 150 ns doorbells", awaited::writing_tasks).with_doorbell_ns(150).against("c/doorbells", AtMost(1.0)).doorbells_at_most(0.25),

        Row::new("c/pages", "C, a 4 KiB page of a transfer of 4,096", c::pages),
        Row::new("awaited/pages", "a page of `write_pages`, spinning", awaited::pages).against("c/pages", AtMost(2.0)),

        Row::between_peers("c/round_trip", "C, a round trip of messages, both ends", c_peers::round_trips),
        Row::between_peers("raw/round_trip", "a raw round trip", messages::raw_round_trips).against("c/round_trip", AtMost(3.5)),
        Row::between_peers("managed/round_trip", "a managed round trip", messages::managed_round_trips).against("c/round_trip", AtMost(6.0)).with_no_interrupts(),

        Row::between_peers("c/one_way", "C, a message one way, both ends", c_peers::one_way::<SMALL>),
        Row::between_peers("raw/one_way", "a raw message", messages::raw_one_way).against("c/one_way", Unset),
        Row::between_peers("managed/one_way", "a managed message", messages::managed_borrowed::<SMALL>).against("c/one_way", AtMost(5.0)).with_no_interrupts(),

        Row::between_peers("c/16k", "C, a message of 16 KiB", c_peers::one_way::<{ 16 * KIB }>).in_samples_of(512),
        Row::between_peers("managed/16k", "a managed message of 16 KiB, borrowed", messages::managed_borrowed::<{ 16 * KIB }>).in_samples_of(512).against("c/16k", AtMost(6.0)).with_no_interrupts(),

        Row::between_peers("c/1m", "C, a message of 1 MiB", c_peers::one_way::<MIB>).in_samples_of(16),
        Row::between_peers("managed/1m", "a managed message of 1 MiB, in a `Buffer`", messages::managed_buffer::<MIB>).in_samples_of(16).against("c/1m", AtMost(1.3)).with_no_interrupts(),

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

/// Ten times as many items at once must not cost more for each.
#[rustfmt::skip]
pub fn crowds() -> Vec<Row> {
    const FEW: u64 = 2_000;
    const MANY: u64 = 20_000;
    let rows = [
        Row::between_peers("managed/many/entries/2k", "an entry of a managed batch of 2,000, from two regions in turn", crowds::entries::<FEW>),
        Row::between_peers("managed/many/entries/20k", "the same of 20,000", crowds::entries::<MANY>).against("managed/many/entries/2k", AtMost(1.3)),
        Row::between_peers("managed/many/immediates/2k", "2,000 tasks that each WRITE with an immediate", crowds::immediates::<FEW>),
        Row::between_peers("managed/many/immediates/20k", "the same with 20,000", crowds::immediates::<MANY>).against("managed/many/immediates/2k", AtMost(1.3)),
        Row::between_peers("managed/many/loans/2k", "2,000 tasks that each lend", crowds::loans::<FEW>),
        Row::between_peers("managed/many/loans/20k", "the same with 20,000", crowds::loans::<MANY>).against("managed/many/loans/2k", AtMost(1.3)),
    ];
    rows.map(|row| row.in_samples_of(MANY)).into()
}

/// These have a table of their own, of the share of the link that each fills.
#[rustfmt::skip]
pub fn on_link() -> Vec<Row> {
    vec![
        pages::<KIB>("link/pages/1k", "`write_pages`, 16 MiB in pages of 1 KiB").filling_at_least(75.0),
        pages::<PAGE>("link/pages/4k", "`write_pages`, 16 MiB in pages of 4 KiB").filling_at_least(95.0),

        in_flight("link/c/8", "C, 8 WRITEs of 4 KiB in flight", 8, c_peers::writes::<8>),
        in_flight("link/tasks/8", "8 tokio tasks that each await one", 8, link::tasks::<8>).against("link/c/8", Throughput),
        in_flight("link/c/16", "C, 16 WRITEs of 4 KiB in flight", 16, c_peers::writes::<16>),
        in_flight("link/tasks/16", "16 tokio tasks that each await one", 16, link::tasks::<16>).against("link/c/16", Throughput),
        in_flight("link/c/64", "C, 64 WRITEs of 4 KiB in flight", 64, c_peers::writes::<64>),
        in_flight("link/tasks/64", "64 tokio tasks that each await one", 64, link::tasks::<64>).against("link/c/64", Throughput),

        eight::<{ 4 * KIB }>("link/managed/eight/4k", "managed messages of 4 KiB, eight under way"),
        eight::<{ 5 * KIB }>("link/managed/eight/5k", "managed messages of 5 KiB, eight under way"),
        eight::<{ 16 * KIB }>("link/managed/eight/16k", "managed messages of 16 KiB, eight under way"),
        eight::<{ 33 * KIB }>("link/managed/eight/33k", "managed messages of 33 KiB, eight under way"),
        eight::<{ 64 * KIB }>("link/managed/eight/64k", "managed messages of 64 KiB, eight under way"),
        eight::<{ 256 * KIB }>("link/managed/eight/256k", "managed messages of 256 KiB, eight under way"),
        eight::<{ 300 * KIB }>("link/managed/eight/300k", "managed messages of 300 KiB, eight under way"),
        eight::<MIB>("link/managed/eight/1m", "managed messages of 1 MiB, eight under way"),
        eight::<{ MIB + 1 }>("link/managed/eight/1m+1", "managed messages of 1 MiB and a byte, eight under way"),
        eight::<{ 4 * MIB }>("link/managed/eight/4m", "managed messages of 4 MiB, eight under way"),

        each::<{ 4 * KIB }>("link/managed/each/4k", "managed messages of 4 KiB, awaiting each"),
        each::<{ 5 * KIB }>("link/managed/each/5k", "managed messages of 5 KiB, awaiting each"),
        each::<{ 16 * KIB }>("link/managed/each/16k", "managed messages of 16 KiB, awaiting each"),
        each::<{ 33 * KIB }>("link/managed/each/33k", "managed messages of 33 KiB, awaiting each"),
        each::<{ 64 * KIB }>("link/managed/each/64k", "managed messages of 64 KiB, awaiting each"),
        each::<{ 256 * KIB }>("link/managed/each/256k", "managed messages of 256 KiB, awaiting each"),
        each::<{ 300 * KIB }>("link/managed/each/300k", "managed messages of 300 KiB, awaiting each"),
        each::<MIB>("link/managed/each/1m", "managed messages of 1 MiB, awaiting each"),
        each::<{ MIB + 1 }>("link/managed/each/1m+1", "managed messages of 1 MiB and a byte, awaiting each"),
        each::<{ 4 * MIB }>("link/managed/each/4m", "managed messages of 4 MiB, awaiting each"),

        stream::<{ 4 * KIB }>("link/managed/stream/4k", "a byte stream, in writes of 4 KiB"),
        stream::<{ 33 * KIB }>("link/managed/stream/33k", "a byte stream, in writes of 33 KiB"),
        stream::<{ 64 * KIB }>("link/managed/stream/64k", "a byte stream, in writes of 64 KiB"),
        stream::<MIB>("link/managed/stream/1m", "a byte stream, in writes of 1 MiB"),
        stream::<{ 4 * MIB }>("link/managed/stream/4m", "a byte stream, in writes of 4 MiB"),
    ]
}

/// The slow rail and the three others have 325% of one link's rate, and 90% of that is wanted.
#[rustfmt::skip]
pub fn rails() -> Vec<Row> {
    vec![
        of_rails("rails/64m/connection", "64 MiB by `write_pages` on one connection", 4096, rails::one_connection::<4096>).beside("rails/64m/connection"),
        of_rails("rails/64m/one", "over one rail", 4096, rails::one::<4096>).beside("rails/64m/connection"),
        of_rails("rails/64m/four", "over four", 4096, rails::four::<4096>).beside("rails/64m/connection").against("rails/64m/one", ThroughputAtLeast(3.6)),
        of_rails("rails/64m/slow", "over four, one at a quarter of the rate", 4096, rails::four_with_a_slow_one::<4096>).beside("rails/64m/connection").filling_at_least(292.5),

        of_rails("rails/8m/connection", "8 MiB by `write_pages` on one connection", 2048, rails::one_connection::<512>).beside("rails/8m/connection"),
        of_rails("rails/8m/one", "over one rail", 2048, rails::one::<512>).beside("rails/8m/connection"),
        of_rails("rails/8m/four", "over four", 2048, rails::four::<512>).beside("rails/8m/connection").against("rails/8m/one", Throughput),
        of_rails("rails/8m/slow", "over four, one at a quarter of the rate", 2048, rails::four_with_a_slow_one::<512>).beside("rails/8m/connection"),

        of_rails("rails/no_link/connection", "64 MiB with no link, on one connection", 1 << 20, rails::one_connection::<4096>).slowed(0).beside("rails/no_link/connection"),
        of_rails("rails/no_link/one", "over one rail", 1 << 20, rails::one::<4096>).slowed(0).beside("rails/no_link/connection"),
        of_rails("rails/no_link/four", "over four", 1 << 20, rails::four::<4096>).slowed(0).beside("rails/no_link/connection"),
    ]
}

fn of_rails<W: FnMut(u64) + 'static>(
    name: &'static str,
    work: &'static str,
    pages: u64,
    prepare: fn() -> W,
) -> Row {
    Row::on_link(name, work, rails::PAGE_LEN, prepare).in_samples_of(pages)
}

fn pages<const LEN: usize>(name: &'static str, work: &'static str) -> Row {
    Row::on_link(name, work, LEN, link::pages::<LEN>).in_samples_of((MEMORY_LEN / LEN) as u64)
}

fn eight<const LEN: usize>(name: &'static str, work: &'static str) -> Row {
    Row::on_link(name, work, LEN, link::messages::<LEN, 8>).filling_at_least(70.0)
}

fn each<const LEN: usize>(name: &'static str, work: &'static str) -> Row {
    Row::on_link(name, work, LEN, link::messages::<LEN, 1>).filling_at_least(50.0)
}

fn stream<const LEN: usize>(name: &'static str, work: &'static str) -> Row {
    Row::on_link(name, work, LEN, link::stream::<LEN>).filling_at_least(70.0)
}

/// A sample lasts for 32 round trips.
fn in_flight<W: FnMut(u64) + 'static>(
    name: &'static str,
    work: &'static str,
    count: u64,
    prepare: fn() -> W,
) -> Row {
    Row::on_link(name, work, PAGE, prepare).slowed(link::SLOWDOWN_BESIDE_C).in_samples_of(32 * count)
}
