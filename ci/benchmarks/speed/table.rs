//! The figures against their targets, as Markdown.

use std::collections::HashMap;

use crate::harness::Figure;

use Target::*;

enum Target {
    /// The most that it may cost, as a multiple of the reference.
    Ratio(f64),
    /// The least throughput, as a multiple of the reference's.
    Throughput(f64),
    Absolute(f64),
    AtLeast(f64),
    Unset,
}

/// The work, our benchmark, the reference benchmark and the target.
type Row = (&'static str, &'static str, &'static str, Target);

#[rustfmt::skip]
const SECTIONS: [(&str, &[Row]); 7] = [
    ("Posting one WRITE and polling its completion, against C", &[
        ("raw", "post_and_poll/raw", "post_and_poll/c", Unset),
        ("safe, single owner", "post_and_poll/owned", "post_and_poll/c", Unset),
        ("safe, shared form", "post_and_poll/shared", "post_and_poll/c", Unset),
        ("`sideway`, extended verbs", "post_and_poll/sideway_extended", "post_and_poll/c", Unset),
        ("`sideway`, basic verbs", "post_and_poll/sideway_basic", "post_and_poll/c", Unset),
    ]),
    ("On the device, sleeping on events, against C", &[
        ("`rc-pingpong -e`", "pingpong/rc/ours", "pingpong/rc/c", Ratio(1.1)),
        ("`ud-pingpong -e`", "pingpong/ud/ours", "pingpong/ud/c", Ratio(1.1)),
        ("WRITE, `Resources::block_on`", "write/directly", "write/c", Ratio(1.15)),
        ("WRITE, async-io", "write/async_io", "write/c", Ratio(1.15)),
        ("WRITE, tokio", "write/tokio", "write/c", Ratio(1.15)),
        ("WRITE, tokio, with async-io's reactor", "write/tokio_with_async_io", "write/c", Unset),
        ("READ, `Resources::block_on`", "read/directly", "read/c", Ratio(1.15)),
        ("READ, async-io", "read/async_io", "read/c", Ratio(1.15)),
        ("READ, tokio", "read/tokio", "read/c", Ratio(1.15)),
        ("READ, tokio, with async-io's reactor", "read/tokio_with_async_io", "read/c", Unset),
        ("64 WRITEs in flight, `Resources::block_on`", "in_flight/directly", "in_flight/c", Ratio(1.08)),
        ("64 in flight, async-io", "in_flight/async_io", "in_flight/c", Ratio(1.08)),
        ("64 in flight, tokio", "in_flight/tokio", "in_flight/c", Ratio(1.08)),
        ("64 in flight, tokio, with async-io's reactor", "in_flight/tokio_with_async_io", "in_flight/c", Unset),
        ("managed round trip, `Resources::block_on`", "managed/round_trip/directly", "managed/round_trip/c", Ratio(1.08)),
        ("managed round trip, async-io", "managed/round_trip/async_io", "managed/round_trip/c", Ratio(1.2)),
        ("a 64-byte write to a stream", "managed/small_writes", "", Absolute(4800.0)),
        ("1 MiB through the byte stream, throughput", "managed/large/stream", "managed/large/1048576/c", Throughput(0.9)),
        ("a 64 KiB page of `write_pages`, throughput", "large/pages", "large/pages_c", Throughput(0.97)),
    ]),
    ("Throughput of managed messages, against C's WRITEs", &[
        ("4 KiB", "managed/large/4096/ours", "managed/large/4096/c", Throughput(0.0)),
        ("5 KiB", "managed/large/5120/ours", "managed/large/5120/c", Throughput(0.0)),
        ("16 KiB", "managed/large/16384/ours", "managed/large/16384/c", Throughput(0.0)),
        ("64 KiB", "managed/large/65536/ours", "managed/large/65536/c", Throughput(0.0)),
        ("256 KiB", "managed/large/262144/ours", "managed/large/262144/c", Throughput(0.0)),
        ("257 KiB", "managed/large/263168/ours", "managed/large/263168/c", Throughput(0.0)),
        ("512 KiB", "managed/large/524288/ours", "managed/large/524288/c", Throughput(0.0)),
        ("1 MiB", "managed/large/1048576/ours", "managed/large/1048576/c", Throughput(0.95)),
    ]),
    ("Under tokio, against the stream of `rdma-io`", &[
        ("a 64-byte echo through a stream", "managed/tokio/echo/ours", "managed/tokio/echo/rdma-io", Ratio(1.05)),
        ("a write of 4 KiB", "managed/tokio/4k/ours", "managed/tokio/4k/rdma-io", Ratio(1.05)),
        ("a write of 16 KiB", "managed/tokio/16k/ours", "managed/tokio/16k/rdma-io", Ratio(1.05)),
        ("a write of 64 KiB", "managed/tokio/64k/ours", "managed/tokio/64k/rdma-io", Ratio(1.05)),
        ("a write of 256 KiB", "managed/tokio/256k/ours", "managed/tokio/256k/rdma-io", Ratio(1.05)),
        ("a write of 1 MiB", "managed/tokio/1024k/ours", "managed/tokio/1024k/rdma-io", Ratio(1.05)),
        ("an echo, with 64 small messages in flight", "managed/tokio/in_flight", "", Absolute(15_000.0)),
    ]),
    ("The same stream, against whole calls of `ruapc`", &[
        ("a 64-byte echo", "managed/tokio/echo/ours", "managed/tokio/echo/ruapc", Unset),
        ("4 KiB", "managed/tokio/4k/ours", "managed/tokio/4k/ruapc", Unset),
        ("16 KiB", "managed/tokio/16k/ours", "managed/tokio/16k/ruapc", Unset),
        ("64 KiB", "managed/tokio/64k/ours", "managed/tokio/64k/ruapc", Unset),
        ("256 KiB", "managed/tokio/256k/ours", "managed/tokio/256k/ruapc", Unset),
        ("1 MiB", "managed/tokio/1024k/ours", "managed/tokio/1024k/ruapc", Unset),
    ]),
    ("What managed connections take", &[
        ("registrations for a warm message of 256 KiB", "managed/registrations", "", Absolute(0.0)),
        ("idle connections in 8 MiB of locked memory", "managed/crowd/default", "", AtLeast(47.0)),
        ("the same on a shared receive queue, up to 2,000", "managed/crowd/shared", "", AtLeast(2000.0)),
        ("descriptors for a connection from new `Options`", "managed/crowd/descriptors", "", Absolute(2.0)),
    ]),
    ("Growth, 10,000 against 10", &[
        ("tasks that wait for one send queue", "senders/10000", "senders/10", Ratio(1.1)),
        ("bytes per idle connection on a shared receive queue", "memory/idle_connection", "", Absolute(16384.0)),
    ]),
];

/// Prints the rows that were measured.
pub fn print(figures: &HashMap<String, Figure>) {
    println!("\n| work | ours | reference | ratio | target | allocations |");
    println!("| --- | ---: | ---: | ---: | --- | ---: |");
    for (title, rows) in SECTIONS {
        println!("| **{title}** | | | | | |");
        for (work, ours, reference, target) in rows {
            if let Some(ours) = figures.get(*ours) {
                print_row(work, ours, figures.get(*reference).map(|figure| figure.cost), target);
            }
        }
    }
}

fn print_row(work: &str, ours: &Figure, reference: Option<f64>, target: &Target) {
    let ratio = reference.map(|reference| match target {
        Throughput(_) => reference / ours.cost,
        _ => ours.cost / reference,
    });
    let (target, missed) = match *target {
        Ratio(most) => (format!("≤ {most}×"), ratio.is_some_and(|ratio| ratio > most)),
        Throughput(0.0) => (String::new(), false),
        Throughput(least) => (format!("≥ {least}×"), ratio.is_some_and(|ratio| ratio < least)),
        Absolute(most) => (format!("≤ {}", whole(most)), ours.cost > most),
        AtLeast(least) => (format!("≥ {}", whole(least)), ours.cost < least),
        Unset => (String::new(), false),
    };
    let cells = [
        Some(whole(ours.cost)),
        reference.map(whole),
        ratio.map(|ratio| format!("{ratio:.2}×")),
        Some(target + if missed { ", **missed**" } else { "" }),
        ours.allocations.map(|count| ((count * 1e3).round() / 1e3).to_string()),
    ];
    println!("| {work} | {} |", cells.map(Option::unwrap_or_default).join(" | "));
}

/// Rounds it, and separates the thousands.
fn whole(number: f64) -> String {
    match number.round() as u64 {
        number @ ..1000 => number.to_string(),
        number => format!("{},{:03}", whole((number / 1000) as f64), number % 1000),
    }
}
