//! `rdma-bandwidth`, which speaks the protocol of perftest's `ib_write_bw`, `ib_read_bw` and `ib_send_bw`.

mod arguments;
mod control;
mod credits;
mod queue;
mod receiver;
mod results;
mod sender;
mod session;
mod set_up;
mod traffic;
mod wire;

use std::process::ExitCode;

use self::arguments::{Arguments, PROGRAM};
use crate::failure::exit_status;

/// Runs `rdma-bandwidth`.
pub fn main() -> ExitCode {
    crate::logging::start();
    exit_status(PROGRAM, session::run(&Arguments::read()))
}
