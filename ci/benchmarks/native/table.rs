//! The figures against their targets, as Markdown.

use std::collections::HashMap;
use std::{fs, thread};

use crate::link;
use crate::measure::{Figure, Usage};
use crate::row::{Row, Target};

pub fn print(rows: &[&Row], figures: &HashMap<&str, Figure>) {
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    println!("\nOn the null device, with {cpus} CPUs: {}.\n", cpu().unwrap_or("an unknown model".into()));
    let is_counted = figures.values().any(|figure| figure.instructions.is_some());
    let (titles, rules) = if is_counted { (" instructions | atomics |", " ---: | ---: |") } else { ("", "") };
    println!("| work | ns | over C | ratio | target | doorbells | completion entries | interrupts |{titles}");
    println!("| --- | ---: | ---: | ---: | --- | ---: | ---: | ---: |{rules}");
    for row in rows {
        let (own, reference) = (&figures[row.name], row.reference.map(|name| &figures[name]));
        match row.less {
            None => print_line(row.work, own, reference, Some(row)),
            Some(name) => {
                let other = rows.iter().find(|row| row.name == name).unwrap().work;
                print_line(row.work, own, reference, None);
                let work = format!("the same, less {other}");
                print_line(&work, &difference(own, &figures[name]), reference, Some(row));
            }
        }
    }
    print_warnings(rows, figures);
}

/// Prints how much of the link each row fills.
pub fn print_shares(rows: &[&Row], figures: &HashMap<&str, Figure>) {
    println!("\nOn its link of 400 Gb/s, with a round trip of 5 µs.\n");
    println!("| work | share of the link | against C | target | doorbells | interrupts | registrations |");
    println!("| --- | ---: | ---: | --- | ---: | ---: | ---: |");
    for row in rows {
        let own = &figures[row.name];
        let percent = 100.0 * link::share(row.len_on_link.unwrap(), own.nanoseconds, row.costs.slowdown);
        let ratio = row.reference.map(|name| figures[name].nanoseconds / own.nanoseconds);
        let target = match row.target {
            Target::ShareAtLeast(least) => judged(format!("≥ {least}%"), percent < least),
            _ => String::new(),
        };
        let cells = [
            format!("{percent:.1}%"),
            ratio.map(|ratio| format!("{ratio:.2}×")).unwrap_or_default(),
            target,
            rounded(own.doorbells, 1e3),
            rounded(own.interrupts, 1e3),
            rounded(own.registrations, 1e3),
        ];
        println!("| {} | {} |", row.work, cells.join(" | "));
    }
}

/// Prints how many links each row fills, and what a page costs the process.
pub fn print_rails(rows: &[&Row], usages: &HashMap<&str, Usage>) {
    const MOST_CPU: f64 = 1.5;
    println!("\nOn several such links, in pages of 16 KiB. The counts are for each page.\n");
    println!(
        "| work | share of one link | against one rail | target | CPU ns | against one connection, ≤ {MOST_CPU}× | \
         doorbells | interrupts | allocations | registrations |"
    );
    println!("| --- | ---: | ---: | --- | ---: | --- | ---: | ---: | ---: | ---: |");
    for row in rows {
        let Usage { figure, cpu_nanoseconds, allocations } = &usages[row.name];
        let percent = 100.0 * link::share(row.len_on_link.unwrap(), figure.nanoseconds, row.costs.slowdown);
        let ratio = row.reference.map(|name| usages[name].figure.nanoseconds / figure.nanoseconds);
        let cpu = cpu_nanoseconds / usages[row.cpu_reference.unwrap()].cpu_nanoseconds;
        let cells = [
            if row.costs.slowdown == 0 { String::new() } else { format!("{percent:.1}%") },
            ratio.map(|ratio| format!("{ratio:.2}×")).unwrap_or_default(),
            match row.target {
                Target::ShareAtLeast(least) => judged(format!("≥ {least}%"), percent < least),
                Target::ThroughputAtLeast(least) => judged(format!("≥ {least}×"), ratio < Some(least)),
                _ => String::new(),
            },
            format!("{cpu_nanoseconds:.0}"),
            judged(format!("{cpu:.2}×"), cpu > MOST_CPU),
            rounded(figure.doorbells, 1e3),
            rounded(figure.interrupts, 1e3),
            rounded(*allocations, 1e3),
            rounded(figure.registrations, 1e3),
        ];
        println!("| {} | {} |", row.work, cells.join(" | "));
    }
}

fn judged(target: String, is_missed: bool) -> String {
    if is_missed { target + ", **missed**" } else { target }
}

fn rounded(count: f64, scale: f64) -> String {
    ((count * scale).round() / scale).to_string()
}

fn print_warnings(rows: &[&Row], figures: &HashMap<&str, Figure>) {
    let names = |is_affected: fn(&Figure) -> bool| {
        let affected = rows.iter().filter(|row| is_affected(&figures[row.name]));
        Some(affected.map(|row| row.name).collect::<Vec<_>>().join(", ")).filter(|names| !names.is_empty())
    };
    if let Some(names) = names(|figure| figure.registrations > 0.0) {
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

/// Prints a figure, and judges it by the targets of the row `judged_by`.
fn print_line(work: &str, own: &Figure, reference: Option<&Figure>, judged_by: Option<&Row>) {
    let target = judged_by.map_or(Target::Unset, |row| row.target);
    let ratio = reference.and_then(|reference| match target {
        Target::Unset | Target::AtMost(_) => Some(own.nanoseconds / reference.nanoseconds),
        Target::InstructionsAtMost(_) => Some(own.instructions? / reference.instructions?),
        Target::Throughput | Target::ThroughputAtLeast(_) => Some(reference.nanoseconds / own.nanoseconds),
        Target::ShareAtLeast(_) => None,
    });
    // Only the rows that are compared by time have C for their reference.
    let c = reference.filter(|_| matches!(target, Target::Unset | Target::AtMost(_)));
    let (target, missed) = match target {
        Target::Unset | Target::ShareAtLeast(_) => (String::new(), false),
        Target::AtMost(most) => (format!("≤ {most}×"), ratio.is_some_and(|ratio| ratio > most)),
        Target::InstructionsAtMost(most) => {
            (format!("instructions ≤ {most}×"), ratio.is_some_and(|ratio| ratio > most))
        }
        Target::Throughput => ("throughput".into(), false),
        Target::ThroughputAtLeast(least) => {
            (format!("throughput ≥ {least}×"), ratio.is_some_and(|ratio| ratio < least))
        }
    };
    let mut target = judged(target, missed);
    if let Some(most) = judged_by.and_then(|row| row.most_doorbells) {
        target += &judged(format!("; doorbells ≤ {most}"), own.doorbells > most);
    }
    if judged_by.is_some_and(|row| row.forbids_interrupts) {
        // It is judged as it is printed. A thread that is kept from running has stopped spinning.
        target += &judged("; no interrupts".into(), rounded(own.interrupts, 1e3) != "0");
    }
    let cells = [
        Some(format!("{:.1}", own.nanoseconds)),
        c.map(|c| format!("{:+.1}", own.nanoseconds - c.nanoseconds)),
        ratio.map(|ratio| format!("{ratio:.2}×")),
        Some(target),
        Some(rounded(own.doorbells, 1e3)),
        Some(rounded(own.entries, 1e3)),
        Some(rounded(own.interrupts, 1e3)),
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
