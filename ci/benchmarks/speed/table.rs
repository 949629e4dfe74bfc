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
const SECTIONS: [(&str, &[Row]); 5] = [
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
        ("managed round trip, `Resources::block_on`", "round_trip/managed_directly", "round_trip/c", Ratio(1.08)),
        ("managed round trip, async-io", "round_trip/managed", "round_trip/c", Ratio(1.2)),
        ("a 64-byte write to a stream", "stream/small_writes", "", Absolute(4800.0)),
        ("1 MiB through the byte stream, throughput", "large/stream", "large/c", Throughput(0.9)),
        ("a 64 KiB page of `write_pages`, throughput", "large/pages", "large/pages_c", Throughput(0.97)),
    ]),
    ("Throughput of managed messages, against C's WRITEs", &[
        ("4 KiB", "large/4096", "large/4096_c", Throughput(0.0)),
        ("5 KiB", "large/5120", "large/5120_c", Throughput(0.0)),
        ("16 KiB", "large/16384", "large/16384_c", Throughput(0.0)),
        ("64 KiB", "large/65536", "large/65536_c", Throughput(0.0)),
        ("256 KiB", "large/262144", "large/262144_c", Throughput(0.0)),
        ("257 KiB", "large/263168", "large/263168_c", Throughput(0.0)),
        ("512 KiB", "large/524288", "large/524288_c", Throughput(0.0)),
        ("1 MiB", "large/messages", "large/c", Throughput(0.95)),
        ("C's own READs of 1 MiB, for comparison", "large/reads_c", "large/c", Throughput(0.0)),
    ]),
    ("What managed connections take", &[
        ("registrations for a warm message of 256 KiB", "registrations/message", "", Absolute(0.0)),
        ("connections in 8 MiB of locked memory", "crowd/default", "", AtLeast(45.0)),
        ("the same on a shared receive queue, up to 2,000", "crowd/shared", "", AtLeast(1000.0)),
        ("descriptors for a connection from new `Options`", "crowd/descriptors", "", Absolute(2.0)),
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
