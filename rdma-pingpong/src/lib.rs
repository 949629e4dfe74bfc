//! The code that this package's binaries share. It is not an API, and any release may change it.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod arguments;
pub mod bandwidth;
mod class;
pub mod cm;
mod common;
pub mod doctor;
mod failure;
mod hex;
mod logging;
mod pattern;
mod port;
mod report;
mod spin;
mod statistics;
pub mod stock;
mod tcp;
#[cfg(test)]
mod testing;
mod watchdog;
mod wiring;
