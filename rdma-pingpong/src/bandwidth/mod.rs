//! `rdma-bandwidth`, which speaks the protocol of perftest's `ib_write_bw`, `ib_read_bw` and `ib_send_bw`.

mod arguments;
mod control;
mod credits;
mod manager;
mod queue;
mod results;
mod session;
mod set_up;
mod traffic;
mod wire;

use std::process::ExitCode;

use clap::Parser;

use crate::failure::exit_status;

const PROGRAM: &str = "rdma-bandwidth";

/// The protocol carries none of these options, so a difference shows only as some later failure.
const SAME_OPTIONS: &str = "give both ends the same --op, --size, --iters and --all";

/// Runs `rdma-bandwidth`.
pub fn main() -> ExitCode {
    crate::logging::start();
    exit_status(PROGRAM, session::run(&arguments::Arguments::parse()))
}
