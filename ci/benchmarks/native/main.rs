//! The library against plain C in nanoseconds, on the null device of `ci/null-device`.
//!
//! `ci/bench --native` runs it, and `docs/performance.md` explains it. `rows.rs` lists what it measures.

mod awaited;
mod c;
mod c_peers;
mod census;
mod crowds;
mod device;
mod ends;
mod link;
mod measure;
mod messages;
mod owned;
mod pages;
mod rails;
mod row;
mod rows;
mod table;
mod threads;
mod usage;
mod verbs;

use std::process::ExitCode;

use row::Row;

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    if !device::is_loaded() {
        eprintln!("the null device is not loaded; run `ci/bench --native` for these rows");
        // Plain `cargo bench` passes this, and should go on to the other benchmarks.
        return if arguments.contains(&"--bench") { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    device::check();
    match run(&arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("{message}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[&str]) -> Result<(), String> {
    let (mode, filter) = match *arguments {
        [mode] => (mode, ""),
        [mode, filter] => (mode, filter),
        _ => return Err("expected a mode and a filter; see `ci/bench --help`".into()),
    };
    let mut rows = rows::timed();
    if mode != "--native" {
        rows.extend(rows::growth());
    }
    rows.extend(rows::crowds());
    rows.extend(rows::on_link());
    rows.extend(rows::rails());
    let (selected, unknown) =
        (select(&rows, filter), format!("no row matches '{filter}'; see `ci/bench --list`"));
    match mode {
        "--list" => selected.iter().for_each(|row| println!("{}", row.name)),
        "--loop" => measure::repeat(rows.iter().find(|row| row.name == filter).ok_or(unknown)?),
        "--native" | "--count" if selected.is_empty() => return Err(unknown),
        "--native" | "--count" => measure_and_print(&selected, mode == "--count"),
        _ => return Err(format!("unknown mode '{mode}'; see `ci/bench --help`")),
    }
    Ok(())
}

fn measure_and_print(rows: &[&Row], count_instructions: bool) {
    let (rails, rows): (Vec<&Row>, Vec<&Row>) = rows.iter().partition(|row| row.cpu_reference.is_some());
    let (on_link, timed): (Vec<&Row>, Vec<&Row>) = rows.iter().partition(|row| row.len_on_link.is_some());
    // A crowd's sample is so long that the other managed rows would give their receives back meanwhile.
    let (crowds, others): (Vec<&Row>, Vec<&Row>) = timed.iter().partition(|row| row.name.contains("/many/"));
    if !timed.is_empty() {
        let mut figures = measure::in_turns(&others, count_instructions);
        figures.extend(measure::in_turns(&crowds, false));
        table::print(&timed, &figures);
    }
    if !on_link.is_empty() {
        table::print_shares(&on_link, &measure::one_by_one(&on_link));
    }
    if !rails.is_empty() {
        table::print_rails(&rails, &measure::with_usage(&rails));
    }
}

/// The rows whose names contain `filter`, and the rows that their figures depend on. `^` is a name's start.
fn select<'a>(rows: &'a [Row], filter: &str) -> Vec<&'a Row> {
    let matches = |name: &&str| format!("^{name}").contains(filter);
    let mut names: Vec<_> = rows.iter().map(|row| row.name).filter(matches).collect();
    // A row depends only on rows above it, so one pass upwards finds them all.
    for row in rows.iter().rev() {
        if names.contains(&row.name) {
            names.extend(row.reference.into_iter().chain(row.less).chain(row.cpu_reference));
        }
    }
    rows.iter().filter(|row| names.contains(&row.name)).collect()
}
