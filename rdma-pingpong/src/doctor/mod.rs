//! `rdma-doctor`.

mod self_test;
mod survey;
mod text;

use std::process::ExitCode;

use clap::Parser;

use crate::failure::{Failure, Result, exit_status, say};

const PROGRAM: &str = "rdma-doctor";

/// Shows this machine's RDMA devices, tests them, and says how to fix what is wrong
#[derive(Parser, Debug)]
#[command(name = PROGRAM, version, args_override_self = true)]
struct Arguments {
    /// Print the findings as one JSON object
    #[arg(long)]
    json: bool,
}

/// Runs `rdma-doctor`.
pub fn main() -> ExitCode {
    exit_status(PROGRAM, run(&Arguments::parse()))
}

fn run(arguments: &Arguments) -> Result<()> {
    let findings = survey::findings();
    if arguments.json { say(&findings) } else { text::print(&findings) }?;
    match findings["problem"]["cause"].as_str() {
        Some(cause) => Err(Failure::new("no usable device", cause)),
        None => Ok(()),
    }
}
