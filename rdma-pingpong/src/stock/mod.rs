//! `rc-pingpong` and `ud-pingpong`, which speak the protocol of rdma-core's stock tools.

mod arguments;
mod contents;
mod handshake;
mod link;
mod polling;
mod rounds;
mod session;
mod sleeping;

use std::process::ExitCode;

use rdma_async::{Connection, DatagramSocket};
use rdma_core_safe::transport::{Rc, Ud};

use self::arguments::Arguments;
use self::polling::Idle;
use self::session::{Kind, run};
use crate::failure::exit_status;

/// Runs `rc-pingpong`.
pub fn rc_main() -> ExitCode {
    const PROGRAM: &str = "rc-pingpong";
    crate::logging::start();
    let arguments = Arguments::for_rc(PROGRAM);
    let run = if arguments.events { run::<Connection> } else { run::<Idle<Rc>> };
    exit_status(PROGRAM, run(Kind::Rc, &arguments))
}

/// Runs `ud-pingpong`.
pub fn ud_main() -> ExitCode {
    const PROGRAM: &str = "ud-pingpong";
    crate::logging::start();
    let arguments = Arguments::for_ud(PROGRAM);
    let run = if arguments.events { run::<DatagramSocket> } else { run::<Idle<Ud>> };
    exit_status(PROGRAM, run(Kind::Ud, &arguments))
}
