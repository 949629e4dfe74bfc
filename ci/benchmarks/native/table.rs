//! The figures against their targets, as Markdown.

use std::collections::HashMap;
use std::{fs, thread};

use crate::measure::Figure;
use crate::row::{Row, Target};

pub fn print(rows: &[&Row], figures: &HashMap<&str, Figure>) {
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    println!("\nOn the null device, with {cpus} CPUs: {}.\n", cpu().unwrap_or("an unknown model".into()));
    let is_counted = figures.values().any(|figure| figure.instructions.is_some());
    let (titles, rules) = if is_counted { (" instructions | atomics |", " ---: | ---: |") } else { ("", "") };
    println!("| work | ns | ratio | target | doorbells | completion entries |{titles}");
    println!("| --- | ---: | ---: | --- | ---: | ---: |{rules}");
    for row in rows {
        let (own, reference) = (&figures[row.name], row.reference.map(|name| &figures[name]));
        match row.less {
            None => print_line(row.work, own, reference, row.target),
            Some(name) => {
                let other = rows.iter().find(|row| row.name == name).unwrap().work;
                print_line(row.work, own, reference, Target::Unset);
                let work = format!("the same, less {other}");
                print_line(&work, &difference(own, &figures[name]), reference, row.target);
            }
        }
    }
    print_warnings(rows, figures);
}

fn print_warnings(rows: &[&Row], figures: &HashMap<&str, Figure>) {
    let names = |is_affected: fn(&Figure) -> bool| {
        let affected = rows.iter().filter(|row| is_affected(&figures[row.name]));
        Some(affected.map(|row| row.name).collect::<Vec<_>>().join(", ")).filter(|names| !names.is_empty())
    };
    if let Some(names) = names(|figure| figure.has_registered) {
        println!("\nThese rows registered memory while they were timed, which is slow on a NIC: {names}.");
    }
    if let Some(names) = names(|figure| figure.median > 1.25 * figure.nanoseconds) {
        println!("\nThe machine was busy. The median was over 1.25 times the figure for: {names}.");
    }
}

fn difference(whole: &Figure, part: &Figure) -> Figure {
    let less = |whole: Option<f64>, part: Option<f64>| Some(whole? - part?);
    Figure {
        nanoseconds: whole.nanoseconds - part.nanoseconds,
        instructions: less(whole.instructions, part.instructions),
        atomics: less(whole.atomics, part.atomics),
        ..*whole
    }
}

fn print_line(work: &str, own: &Figure, reference: Option<&Figure>, target: Target) {
    let ratio = reference.and_then(|reference| match target {
        Target::Unset | Target::AtMost(_) => Some(own.nanoseconds / reference.nanoseconds),
        Target::InstructionsAtMost(_) => Some(own.instructions? / reference.instructions?),
        Target::Throughput | Target::ThroughputAtLeast(_) => Some(reference.nanoseconds / own.nanoseconds),
    });
    let (target, missed) = match target {
        Target::Unset => (String::new(), false),
        Target::AtMost(most) => (format!("≤ {most}×"), ratio.is_some_and(|ratio| ratio > most)),
        Target::InstructionsAtMost(most) => {
            (format!("instructions ≤ {most}×"), ratio.is_some_and(|ratio| ratio > most))
        }
        Target::Throughput => ("throughput".into(), false),
        Target::ThroughputAtLeast(least) => {
            (format!("throughput ≥ {least}×"), ratio.is_some_and(|ratio| ratio < least))
        }
    };
    let rounded = |count: f64, scale: f64| ((count * scale).round() / scale).to_string();
    let cells = [
        Some(format!("{:.1}", own.nanoseconds)),
        ratio.map(|ratio| format!("{ratio:.2}×")),
        Some(target + if missed { ", **missed**" } else { "" }),
        Some(rounded(own.doorbells, 1e3)),
        Some(rounded(own.entries, 1e3)),
    ];
    print!("| {work} | {} |", cells.map(Option::unwrap_or_default).join(" | "));
    if let Some((instructions, atomics)) = own.instructions.zip(own.atomics) {
        print!(" {} | {} |", rounded(instructions, 1.0), rounded(atomics, 1e2));
    }
    println!();
}

/// A hypervisor often hides the model's number, so this adds the family and model that identify it.
fn cpu() -> Option<String> {
    let text = fs::read_to_string("/proc/cpuinfo").ok()?;
    let field = |name| {
        let mut fields = text.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    };
    Some(format!("{} (family {}, model {})", field("model name")?, field("cpu family")?, field("model")?))
}
