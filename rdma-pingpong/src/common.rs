//! The options that the pingpongs have in common.

use std::time::Duration;

use crate::arguments::{positive, seconds};
use crate::class::Class;
use crate::watchdog::Schedule;

#[derive(clap::Args, Debug)]
pub(crate) struct Common {
    /// The number of round trips
    #[arg(short = 'n', long, value_name = "COUNT", default_value = "1000", value_parser = positive::<u32>)]
    pub(crate) iters: u32,
    /// The longest wait for a peer that is expected to answer
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    pub(crate) timeout: Duration,
    /// Show how the round-trip times are distributed
    #[arg(long)]
    pub(crate) histogram: bool,
    /// Print the results as one JSON object
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) class: Class,
}

impl Common {
    pub(crate) fn schedule(&self) -> Schedule {
        Schedule { unit: "round trip", count: Some(self.iters.into()), timeout: self.timeout }
    }
}
