//! The command line, whose options have the names and defaults of perftest's.

use std::time::Duration;

use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, Parser, ValueEnum};
use rdma_core_safe::{Access, Mtu};

use crate::arguments::{mtu, number, positive, seconds, size};
use crate::class::Class;

pub(super) const PROGRAM: &str = "rdma-bandwidth";

/// The protocol carries none of these options, so a difference shows only as some later failure.
pub(super) const SAME_OPTIONS: &str = "give both ends the same --op, --size, --iters, --all, -D, -q and -b";

/// The largest size of `--all`, which starts at 2 bytes and doubles.
const LARGEST_OF_ALL: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Operation {
    Write,
    Read,
    Send,
}

impl Operation {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Write => "write",
            Self::Read => "read",
            Self::Send => "send",
        }
    }

    /// What the end that starts it must be allowed to do to the other's memory.
    pub(super) fn access(self) -> Access {
        match self {
            Self::Write => Access::REMOTE_WRITE,
            Self::Read => Access::REMOTE_READ,
            Self::Send => Access::empty(),
        }
    }
}

/// Measures RC bandwidth, with itself or with ib_write_bw, ib_read_bw and ib_send_bw
#[derive(Parser, Debug)]
#[command(name = PROGRAM, version, args_override_self = true, infer_long_args = true)]
pub(super) struct Arguments {
    /// The server's name or address. Without it, be the server
    pub(super) host: Option<String>,
    /// What the client does
    #[arg(long, default_value = "write", ignore_case = true)]
    pub(super) op: Operation,
    /// The port of the handshake: TCP's, or with -R the connection manager's
    #[arg(short, long, default_value = "18515", value_parser = positive::<u16>)]
    pub(super) port: u16,
    /// The RDMA device [default: the first with an active port that has an address]
    #[arg(short = 'd', long, value_name = "DEVICE")]
    pub(super) ib_dev: Option<String>,
    /// The device's port [default: the first active one that has an address]
    #[arg(short, long, value_name = "PORT", value_parser = positive::<u8>)]
    pub(super) ib_port: Option<u8>,
    /// The local GID [default: the port's best]
    #[arg(short = 'x', long, value_name = "INDEX", value_parser = number::<u8>)]
    pub(super) gid_index: Option<u8>,
    /// The size of a message, such as 64 or 4K
    #[arg(short, long, default_value = "64K", value_parser = message_size)]
    size: usize,
    /// Run every power of two from 2 bytes to 8 MiB
    #[arg(short, long, conflicts_with = "size")]
    pub(super) all: bool,
    /// The number of messages of each size, on each queue pair [default: 5000 for write, and otherwise 1000]
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = positive::<u32>)]
    iters: Option<u32>,
    /// Run for so long, instead of for a number of messages
    #[arg(short = 'D', long, value_name = "SECONDS", value_parser = seconds, conflicts_with = "all")]
    pub(super) duration: Option<Duration>,
    /// The number of queue pairs
    #[arg(short = 'q', long = "qp", value_name = "COUNT", default_value = "1", value_parser = positive::<u16>)]
    pub(super) queue_pairs: u16,
    /// Let the server do the same at once, and report the sum
    #[arg(short, long)]
    pub(super) bidirectional: bool,
    /// The largest MTU to use [default: the port's]. With -R the route decides
    #[arg(short, long, value_parser = mtu)]
    pub(super) mtu: Option<Mtu>,
    /// The transport, which can only be RC
    #[arg(short, long, value_name = "RC", value_parser = transport)]
    connection: Option<()>,
    /// This has no effect, since no clock is calibrated
    #[arg(short = 'F', long = "CPU-freq")]
    cpu_freq: bool,
    #[command(flatten)]
    pub(super) class: Class,
    /// The most requests that a queue pair has outstanding
    #[arg(short, long, value_name = "DEPTH", default_value = "128", value_parser = positive::<u16>)]
    pub(super) tx_depth: u16,
    /// Connect through the connection manager, without TCP
    #[arg(short = 'R', long = "rdma_cm", alias = "rdma-cm")]
    pub(super) rdma_cm: bool,
    /// The longest wait for a peer that is expected to answer, or for a completion
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub(super) timeout: Duration,
    /// The longest wait for the peer to finish its traffic, which this end may not see
    #[arg(long, value_name = "SECONDS", default_value = "3600", value_parser = seconds)]
    pub(super) traffic_timeout: Duration,
    /// Show Gbit a second in place of MiB
    #[arg(long = "report_gbits", alias = "report-gbits")]
    pub(super) report_gbits: bool,
    /// Print the results as one JSON object
    #[arg(long)]
    pub(super) json: bool,
}

fn message_size(text: &str) -> Result<usize, String> {
    Some(size(text)?).filter(|&bytes| bytes != 0).ok_or_else(|| "it must be at least 1".into())
}

fn transport(text: &str) -> Result<(), String> {
    if text.eq_ignore_ascii_case("RC") {
        Ok(())
    } else {
        Err(format!("{PROGRAM} lacks every transport but RC"))
    }
}

impl Arguments {
    /// Exits if the command line is bad.
    pub(super) fn read() -> Self {
        Self::try_parse().unwrap_or_else(|error| match error.get(ContextKind::InvalidArg) {
            Some(option)
                if error.kind() == ErrorKind::UnknownArgument && option.to_string().starts_with('-') =>
            {
                let message =
                    format!("{PROGRAM} lacks the option {option}; of perftest's, it has those in --help");
                Self::command().error(error.kind(), message).exit()
            }
            _ => error.exit(),
        })
    }

    pub(super) fn is_client(&self) -> bool {
        self.host.is_some()
    }

    /// Whether this end starts operations.
    pub(super) fn is_active(&self) -> bool {
        self.is_client() || self.bidirectional
    }

    /// Whether the other end does.
    pub(super) fn is_passive(&self) -> bool {
        !self.is_client() || self.bidirectional
    }

    /// The number of messages for one queue pair and direction. A run for a time never reaches it.
    pub(super) fn iters(&self) -> u64 {
        match self.duration {
            Some(_) => u64::MAX / 2,
            None => self.iters.unwrap_or(if self.op == Operation::Write { 5000 } else { 1000 }).into(),
        }
    }

    pub(super) fn largest_size(&self) -> usize {
        if self.all { LARGEST_OF_ALL } else { self.size }
    }

    pub(super) fn sizes(&self) -> impl Iterator<Item = usize> {
        let first = if self.all { 2 } else { self.size };
        std::iter::successors(Some(first), |&size| (size < self.largest_size()).then(|| 2 * size))
    }
}
