//! Tests that need a device and change nothing outside their own context.

#[path = "../support/mod.rs"]
mod support;

mod cm;
mod datagrams;
mod faults;
mod memory;
mod queues;
mod random;
mod setup;
mod states;
mod teardown;
mod verbs;
