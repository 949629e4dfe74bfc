//! Tests that need a device and change nothing outside their own context.

#[path = "../support/imitation.rs"]
mod imitation;
#[path = "../support/mod.rs"]
mod support;

#[cfg(feature = "bytes")]
mod buf_mut;
mod cm;
mod counters;
mod datagrams;
mod errors;
mod extended_polling;
mod extended_posting;
mod faults;
#[cfg(feature = "bytes")]
mod into_bytes;
#[cfg(not(feature = "rdma-sys"))]
mod loading;
mod memory;
mod owned;
mod providers;
mod queues;
mod random;
mod regions;
mod setup;
mod states;
mod teardown;
mod verbs;
