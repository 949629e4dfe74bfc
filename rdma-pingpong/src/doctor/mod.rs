//! `rdma-doctor`.

mod checks;
mod counters;
mod loopback;
mod self_test;
mod suite;
mod survey;
mod text;

use std::process::ExitCode;
use std::time::Duration;

use clap::{ArgAction, Parser};

use crate::arguments::seconds;
use crate::failure::{Failure, Result, exit_status, say};

const PROGRAM: &str = "rdma-doctor";

/// Shows this machine's RDMA devices, tests them, and says how to fix what is wrong
#[derive(Parser, Debug)]
#[command(name = PROGRAM, version, args_override_self = true)]
struct Arguments {
    /// Print the findings as one JSON object
    #[arg(long)]
    json: bool,
    /// Print the counters of each port, the hardware's own too, and send nothing
    #[arg(long, conflicts_with = "self_test")]
    counters: bool,
    /// Try every operation on each active port, and report pass, fail or unsupported for each
    #[arg(long)]
    self_test: bool,
    /// The time limit of each check of the self-test
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds, requires = "self_test")]
    timeout: Duration,
    /// The self-test starts this program with this option for each check. It is not for users.
    #[arg(long, hide = true, num_args = 3, value_names = ["CHECK", "DEVICE", "PORT"], action = ArgAction::Set)]
    run_check: Option<Vec<String>>,
}

/// Runs `rdma-doctor`.
pub fn main() -> ExitCode {
    crate::logging::start();
    exit_status(PROGRAM, run(&Arguments::parse()))
}

fn run(arguments: &Arguments) -> Result<()> {
    if let Some(words) = &arguments.run_check {
        return suite::run_one(words);
    }
    if arguments.counters {
        return counters::run(arguments.json);
    }
    if arguments.self_test {
        return suite::run(arguments.json, arguments.timeout);
    }
    let findings = survey::findings();
    if arguments.json { say(&findings) } else { text::print(&findings) }?;
    match findings["problem"]["cause"].as_str() {
        Some(cause) => Err(Failure::new("no usable device", cause)),
        None => Ok(()),
    }
}
