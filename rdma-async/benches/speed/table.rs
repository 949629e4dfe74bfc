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
    Unset,
}

/// The work, our benchmark, the reference benchmark and the target.
type Row = (&'static str, &'static str, &'static str, Target);

#[rustfmt::skip]
const SECTIONS: [(&str, &[Row]); 3] = [
    ("Device stubbed, against C", &[
        ("raw post and poll", "stubbed/single/raw", "stubbed/single/c", Ratio(1.2)),
        ("raw, in batches of 16", "stubbed/batch/raw", "stubbed/batch/c", Ratio(1.2)),
        ("safe post and poll", "stubbed/single/safe", "stubbed/single/c", Ratio(2.0)),
        ("safe, in batches of 16", "stubbed/batch/safe", "stubbed/batch/c", Ratio(2.0)),
        ("awaited, completion ready", "stubbed/awaited", "stubbed/single/c", Absolute(450.0)),
        ("awaited, completion ready one poll later", "stubbed/awaited_later", "stubbed/single/c", Unset),
    ]),
    ("On the device, sleeping on events, against C", &[
        ("`rc-pingpong -e`", "pingpong/rc/ours", "pingpong/rc/c", Ratio(1.1)),
        ("`ud-pingpong -e`", "pingpong/ud/ours", "pingpong/ud/c", Ratio(1.1)),
        ("WRITE, `Resources::block_on`", "write/directly", "write/c", Ratio(1.15)),
        ("WRITE, async-io", "write/async_io", "write/c", Ratio(1.15)),
        ("WRITE, tokio", "write/tokio", "write/c", Ratio(1.15)),
        ("WRITE, tokio without the feature", "write/tokio_without_feature", "write/c", Unset),
        ("READ, `Resources::block_on`", "read/directly", "read/c", Ratio(1.15)),
        ("READ, async-io", "read/async_io", "read/c", Ratio(1.15)),
        ("READ, tokio", "read/tokio", "read/c", Ratio(1.15)),
        ("READ, tokio without the feature", "read/tokio_without_feature", "read/c", Unset),
        ("64 WRITEs in flight, `Resources::block_on`", "in_flight/directly", "in_flight/c", Ratio(1.08)),
        ("64 in flight, async-io", "in_flight/async_io", "in_flight/c", Ratio(1.08)),
        ("64 in flight, tokio", "in_flight/tokio", "in_flight/c", Ratio(1.08)),
        ("64 in flight, tokio without the feature", "in_flight/tokio_without_feature", "in_flight/c", Unset),
        ("managed round trip, `Resources::block_on`", "round_trip/managed_directly", "round_trip/c", Ratio(1.25)),
        ("managed round trip, async-io", "round_trip/managed", "round_trip/c", Ratio(1.25)),
        ("1 MiB managed message, throughput", "large/messages", "large/c", Throughput(0.9)),
        ("1 MiB through the byte stream, throughput", "large/stream", "large/c", Throughput(0.75)),
    ]),
    ("Growth, 10,000 against 10", &[
        ("queue pairs, each with a waiting task; stubbed", "stubbed/queue_pairs/10000", "stubbed/queue_pairs/10", Ratio(1.1)),
        ("tasks that wait for one send queue", "senders/10000", "senders/10", Ratio(1.1)),
        ("bytes per idle connection on a shared receive queue", "memory/idle_connection", "", Absolute(16384.0)),
    ]),
];

/// Prints the rows that were measured.
pub fn print(figures: &HashMap<String, Figure>) {
    println!("\n| work | ours | reference | ratio | target | allocations | locks | atomics |");
    println!("| --- | ---: | ---: | ---: | --- | ---: | ---: | ---: |");
    for (title, rows) in SECTIONS {
        println!("| **{title}** | | | | | | | |");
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
        Throughput(least) => (format!("≥ {least}×"), ratio.is_some_and(|ratio| ratio < least)),
        Absolute(most) => (format!("≤ {}", whole(most)), ours.cost > most),
        Unset => (String::new(), false),
    };
    let count = |count: Option<f64>| count.map(|count| ((count * 1e3).round() / 1e3).to_string());
    let cells = [
        Some(whole(ours.cost)),
        reference.map(whole),
        ratio.map(|ratio| format!("{ratio:.2}×")),
        Some(target + if missed { ", **missed**" } else { "" }),
        count(ours.allocations),
        count(ours.locks),
        count(ours.atomics),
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
