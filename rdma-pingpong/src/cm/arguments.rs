//! The command line.

use std::net::IpAddr;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use super::wire::{Operation, Plan, WORD};
use crate::arguments::size;
use crate::common::Common;

pub(super) const PROGRAM: &str = "cm-pingpong";

/// Measures the round trips of an RDMA operation, through the connection manager
#[derive(Parser, Debug)]
#[command(name = PROGRAM, version, args_override_self = true)]
pub(super) struct Arguments {
    /// The server to connect to
    #[arg(value_name = "ADDR:PORT", required_unless_present = "listen")]
    pub(super) server: Option<String>,
    /// Be the server, on this address
    #[arg(long, value_name = "ADDR:PORT")]
    #[arg(conflicts_with_all = ["server", "source", "op", "size", "iters", "each", "histogram", "json"])]
    pub(super) listen: Option<String>,
    /// Serve one client, and exit
    #[arg(long, conflicts_with = "server")]
    pub(super) once: bool,
    /// The local address to connect from
    #[arg(long, value_name = "IP")]
    pub(super) source: Option<IpAddr>,
    /// The operation
    #[arg(long, default_value = "send", ignore_case = true)]
    op: Operation,
    /// The size of a message, up to 1M [default: 64; always 8 for atomics]
    #[arg(short, long, value_parser = size)]
    size: Option<usize>,
    /// Print every round trip, in nanoseconds
    #[arg(long)]
    pub(super) each: bool,
    #[command(flatten)]
    pub(super) common: Common,
}

impl Arguments {
    pub(super) fn read() -> (Self, Plan) {
        let arguments = Self::parse();
        let size = arguments.size.unwrap_or(if arguments.op.is_atomic() { WORD } else { 64 });
        match Plan::new(arguments.op, size) {
            Ok(plan) => (arguments, plan),
            Err(cause) => Self::command().error(ErrorKind::ValueValidation, cause).exit(),
        }
    }
}
