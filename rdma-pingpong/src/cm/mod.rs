//! `cm-pingpong`.

mod arguments;
mod client;
mod server;
mod wire;

use std::process::ExitCode;

use self::arguments::{Arguments, PROGRAM};
use crate::failure::exit_status;

/// Runs `cm-pingpong`.
pub fn main() -> ExitCode {
    crate::logging::start();
    let (arguments, plan) = Arguments::read();
    let outcome = match (&arguments.listen, &arguments.server) {
        (Some(address), _) => async_io::block_on(server::run(address, &arguments)),
        (None, server) => client::run(server.as_deref().unwrap_or_default(), plan, &arguments),
    };
    exit_status(PROGRAM, outcome)
}
