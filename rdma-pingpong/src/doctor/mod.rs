//! `rdma-doctor`.

mod checks;
mod counters;
mod network;
mod ports;
mod suite;
mod survey;
mod text;

use std::process::ExitCode;
use std::time::Duration;

use clap::{ArgAction, ArgGroup, Parser};

use crate::arguments::{positive, seconds};
use crate::class::Class;
use crate::failure::{Failure, Result, exit_status, say};

const PROGRAM: &str = "rdma-doctor";

/// Shows this machine's RDMA devices, tests them, and says how to fix what is wrong
#[derive(Parser, Debug)]
#[command(name = PROGRAM, version, args_override_self = true)]
#[command(group = ArgGroup::new("mode").args(["counters", "self_test", "peer", "listen"]))]
#[command(group = ArgGroup::new("network").args(["peer", "listen"]))]
#[command(mut_group("Class", |class| class.requires("network")))]
struct Arguments {
    /// Print the findings as one JSON object
    #[arg(long)]
    json: bool,
    /// Print the counters of each port, the hardware's own too, and send nothing
    #[arg(long)]
    counters: bool,
    /// Try every operation on each active port, and report pass, fail or unsupported for each
    #[arg(long)]
    self_test: bool,
    /// Try the network between every NIC here and every NIC of this host, which runs --listen
    #[arg(long, value_name = "HOST")]
    peer: Option<String>,
    /// Answer other hosts' --peer, until interrupted
    #[arg(long, conflicts_with = "json")]
    listen: bool,
    /// Answer one of them, and exit
    #[arg(long, requires = "listen")]
    once: bool,
    /// The TCP port of --peer and --listen
    #[arg(short, long, default_value = "18516", value_parser = positive::<u16>, requires = "network")]
    port: u16,
    /// The devices for --peer or --listen, with commas between them [default: all]
    #[arg(short = 'd', long, value_name = "DEVICES", value_delimiter = ',', requires = "network")]
    ib_dev: Vec<String>,
    #[command(flatten)]
    class: Class,
    /// The time limit of each check, and of each pair of NICs
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds, conflicts_with = "counters")]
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
    let Arguments { ref ib_dev, port, class, timeout, .. } = *arguments;
    let settings = network::Settings { devices: ib_dev, port, class, timeout };
    if let Some(host) = &arguments.peer {
        return network::examine(host, &settings, arguments.json);
    }
    if arguments.listen {
        return network::serve(&settings, arguments.once, |failure| failure.print(PROGRAM));
    }
    let findings = survey::findings(timeout);
    if arguments.json { say(&findings) } else { text::print(&findings) }?;
    match findings["problem"]["cause"].as_str() {
        Some(cause) => Err(Failure::new("RDMA does not work", cause)),
        None => Ok(()),
    }
}
