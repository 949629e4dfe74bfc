//! `--peer` and `--listen`: the network between two machines, one pair of NICs at a time.
//!
//! The two talk over TCP, which works when RDMA does not. The listener starts no RDMA operation of its own.

mod causes;
mod client;
mod nics;
mod probe;
mod server;
mod text;
mod wire;

pub(super) use client::examine;
pub(super) use nics::Settings;
pub(super) use server::serve;
