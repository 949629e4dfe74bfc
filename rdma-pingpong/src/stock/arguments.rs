//! The command lines of `ibv_rc_pingpong` and `ibv_ud_pingpong`, and our additions.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches};
use rdma_core_safe::{Mtu, Port};

use crate::arguments::{mtu, number, positive, size};
use crate::common::Common;

/// The memory for posted receives. The stock tools post one buffer many times, which is a data race.
const RECEIVE_BUDGET: usize = 2 << 20;

#[derive(clap::Parser, Debug)]
#[command(version, args_override_self = true)]
pub(super) struct Arguments {
    /// The server's name or address. Without it, be the server
    pub(super) host: Option<String>,
    /// The TCP port of the handshake
    #[arg(short, long, default_value = "18515", value_parser = positive::<u16>)]
    pub(super) port: u16,
    /// The RDMA device [default: the first with an active port that has an address]
    #[arg(short = 'd', long, value_name = "DEVICE")]
    pub(super) ib_dev: Option<String>,
    /// The device's port [default: the first active one that has an address]
    #[arg(short, long, value_name = "PORT", value_parser = positive::<u8>)]
    pub(super) ib_port: Option<u8>,
    /// The local GID [default: the port's best]
    #[arg(short, long, value_name = "INDEX", value_parser = number::<u8>)]
    pub(super) gid_idx: Option<u8>,
    /// The size of a message, such as 64 or 4K
    #[arg(short, long, required = false, value_parser = size)]
    pub(super) size: usize,
    /// The path MTU [default: 1024, or the port's if that is less]
    #[arg(short, long, value_parser = mtu)]
    mtu: Option<Mtu>,
    /// The most receives to keep posted
    #[arg(short, long, value_name = "DEPTH", default_value = "500", value_parser = positive::<u32>)]
    rx_depth: u32,
    /// Sleep on completion events instead of polling
    #[arg(short, long)]
    pub(super) events: bool,
    /// Check the received bytes
    #[arg(short, long)]
    pub(super) chk: bool,
    #[command(flatten)]
    pub(super) common: Common,
}

/// The options of `ibv_rc_pingpong` that we lack.
const REFUSED: [(char, &str, &str); 6] = [
    ('o', "odp", "on-demand paging"),
    ('O', "iodp", "implicit on-demand paging"),
    ('P', "prefetch", "prefetching of on-demand memory"),
    ('t', "ts", "completion timestamps"),
    ('j', "dm", "device memory"),
    ('N', "new_send", "the extended posting API"),
];

impl Arguments {
    pub(super) fn for_rc(program: &'static str) -> Self {
        let flag = |(short, long, _)| Arg::new(long).short(short).long(long).action(ArgAction::SetTrue);
        let command = Self::command()
            .about("Measures RC round trips, with itself or with ibv_rc_pingpong")
            .mut_arg("size", |size| size.default_value("4096"))
            .args(REFUSED.map(|option| flag(option).hide(true)));
        Self::read(command.name(program), &REFUSED)
    }

    pub(super) fn for_ud(program: &'static str) -> Self {
        let command = Self::command()
            .about("Measures UD round trips, with itself or with ibv_ud_pingpong")
            .mut_arg("size", |size| size.default_value("1024"))
            .mut_arg("mtu", |mtu| mtu.hide(true));
        Self::read(command.name(program), &[('m', "mtu", "a path MTU; datagrams use the port's")])
    }

    fn read(command: clap::Command, refused: &[(char, &str, &str)]) -> Self {
        let mut command = command.mut_arg("sl", |level| level.short('l').visible_short_alias('S'));
        let matches = command.get_matches_mut();
        let given = |name| matches.value_source(name) == Some(clap::parser::ValueSource::CommandLine);
        if let Some((short, long, what)) = refused.iter().find(|(_, long, _)| given(long)) {
            let message = format!("-{short} (--{long}) is not supported: it asks for {what}");
            command.error(ErrorKind::UnknownArgument, message).exit();
        }
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }

    pub(super) fn mtu(&self, port: &Port) -> Mtu {
        self.mtu.unwrap_or_else(|| port.mtu().min(Mtu::new(1024).expect("it is an MTU")))
    }

    /// How many receives of `len` bytes to keep posted.
    pub(super) fn receive_depth(&self, len: usize) -> usize {
        (RECEIVE_BUDGET / len.max(1)).clamp(1, self.rx_depth as usize)
    }
}
